"""scikit-learn estimators around any suitable model."""

import dataclasses
from typing import Any, Self

import numpy as np

from jaxreg import folds
from jaxreg.core.tree import Array
from jaxreg.data import frames
from jaxreg.data.survival import Survival
from jaxreg.extras import require
from jaxreg.families import Binomial, Gaussian
from jaxreg.families.log_link import LogLink
from jaxreg.families.outputs import Multinomial
from jaxreg.models.base import Model
from jaxreg.models.net import Lasso
from jaxreg.models.ridge import Ridge
from jaxreg.verbs import cross_validate, fit

__all__ = ["Classifier", "Regressor"]

_base, _metrics, _selection, _validation, _multiclass = (
    require(f"sklearn.{name}", "sklearn")
    for name in ("base", "metrics", "model_selection", "utils.validation", "utils.multiclass")
)
_INPUT = {"accept_sparse": ("csc", "csr"), "dtype": "numeric"}


class _Estimator(_base.BaseEstimator):  # type: ignore[name-defined]
    def __init__(
        self,
        model: Model | None = None,
        cv: Any = None,
        *,
        grid: Any = None,
        loss: Any = None,
        rule: str = "min",
    ) -> None:
        self.model, self.cv, self.grid, self.loss, self.rule = model, cv, grid, loss, rule

    def _model(self) -> Model:
        raise NotImplementedError

    @property
    def penalty(self) -> str | None:
        """`SelectFromModel` keeps the columns that are not 0 if this is "l1", and else those above the mean."""
        return "l1" if self._model().selects_columns else None

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        params = super().get_params(deep)
        if deep and isinstance(self.model, Model):
            fields = dataclasses.fields(self.model)  # type: ignore[arg-type]
            params |= {
                f"model__{field.name}": getattr(self.model, field.name) for field in fields if field.init and field.repr
            }
        return params

    def set_params(self, **params: Any) -> Self:
        """`model__lam` and the like swap in a changed copy of the model."""
        changes = {
            name.removeprefix("model__"): params.pop(name) for name in list(params) if name.startswith("model__")
        }
        super().set_params(**params)
        if changes:
            self.model = (self._model() if self.model is None else self.model).replace(**changes)
        return self

    def _folds_for_count(self, labels: Array, groups: Any) -> Any:
        return self.cv if groups is None else folds.grouped(groups, self.cv)

    def _folds(self, X: Array, labels: Array, groups: Any) -> Any:
        """A splitter sees the `labels` that the caller gave, whatever the model is fitted to."""
        if self.cv is not None and len(labels) < 2:
            raise ValueError("cv needs more than 1 sample")
        if isinstance(self.cv, int | np.integer):
            return self._folds_for_count(labels, groups)
        if hasattr(self.cv, "split") and not isinstance(self.cv, str):
            return self.cv.split(X, labels, *([] if groups is None else [groups]))
        if groups is not None:
            raise ValueError("groups needs cv to be a count or a splitter, such as GroupKFold; set cv or leave it out")
        return self.cv

    def _fit(self, X: Array, y: Any, splits: Any, sample_weight: Any, offset: Any = None) -> Self:
        if self.rule not in ("min", "1se"):
            raise ValueError(f'rule must be "min" or "1se"; got {self.rule!r}')
        if sample_weight is not None:
            sample_weight = np.full(len(y), sample_weight) if np.isscalar(sample_weight) else np.asarray(sample_weight)
            if not sample_weight.any():
                raise ValueError("sample_weight is zero in every row; some weight must be non-zero")
        per_row = {"weights": sample_weight, "offset": None if offset is None else np.asarray(offset)}
        if splits is None:
            self.__dict__.pop("cv_", None)
            self.fit_ = fit(self._model(), X, y, **per_row)
        else:
            self.cv_ = cross_validate(self._model(), X, y, **per_row, folds=splits, grid=self.grid, loss=self.loss)
            self.fit_ = self.cv_.best if self.rule == "min" else self.cv_.best_1se
        self.model_ = self.fit_.model
        return self

    def _checked(self, X: Any) -> Array:
        _validation.check_is_fitted(self)
        return _validation.validate_data(self, X, reset=False, **_INPUT)

    def _predict(self, X: Any, **options: Any) -> Array:
        X = self._checked(X)
        return self.fit_.predict(X, **options)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


class Regressor(_base.RegressorMixin, _Estimator):  # type: ignore[name-defined]
    """A scikit-learn regressor around a model.

    After `fit`, `fit_` is the jaxreg fit, `model_` its model and `cv_` the sweep. `fit` passes `groups` to a splitter.
    For the Cox family, y is a `jr.Survival`, or a structured array or frame of an event flag and a time.

    Args:
        model: Any model; by default a lasso with a small penalty.
        cv: Any form of `folds`. If it is given, `fit` first chooses the model's setting by cross-validation.
        grid: As in `cross_validate`. It needs `cv`.
        loss: As in `cross_validate`. It needs `cv`.
        rule: "min" or "1se": which of the two chosen points to keep.

    Examples:
        >>> from jaxreg.sklearn import Regressor
        >>> Regressor(jr.Lasso(), cv=5).fit(X, y).score(X, y) > 0.9
        True
    """

    def _model(self) -> Model:
        return Lasso(0.01) if self.model is None else self.model

    @property
    def _is_censored(self) -> bool:
        return isinstance(self.model, Model) and "concordance" in self.model.family.losses

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, offset: Any = None) -> Self:
        if self._is_censored:
            X, y = _validation.validate_data(self, X, **_INPUT), _as_survival(y)
        else:
            X, y = _validation.validate_data(self, X, y, multi_output=True, y_numeric=True, **_INPUT)
        return self._fit(X, y, self._folds(X, y.event if self._is_censored else y, groups), sample_weight, offset)

    def predict(self, X: Any, offset: Any = None) -> Array:
        return self._predict(X, offset=offset)

    def score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> float:
        """R squared, or Harrell's concordance for the Cox family."""
        if not self._is_censored:
            return float(_metrics.r2_score(y, self.predict(X, offset), sample_weight=sample_weight))
        X, y = self._checked(X), _as_survival(y)._with(row_index=None)
        weights, offset = (None if values is None else np.asarray(values) for values in (sample_weight, offset))
        return 1 - float(self.fit_.score(X, y, "concordance", weights, offset=offset))

    @property
    def coef_(self) -> Array:
        return self.fit_.coef.T  # type: ignore[attr-defined]

    @property
    def intercept_(self) -> Array:
        return self.fit_.intercept  # type: ignore[attr-defined]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.target_tags.positive_only = isinstance(getattr(self.model, "family", None), LogLink)
        return tags


def _as_survival(y: Any) -> Survival:
    if isinstance(y, Survival):
        return y
    if frames.is_frame(y):
        parts = [frames.column_at(y, position) for position in range(len(frames.frame_names(y)))]
    else:
        parts = [y[name] for name in getattr(getattr(y, "dtype", None), "names", None) or ()]
    is_event = [set(np.asarray(part).tolist()) <= {0, 1} for part in parts]
    if sorted(is_event) != [False, True]:
        raise TypeError(
            'for family="cox", y must be jr.Survival(time, event), or have two fields or columns, of which one '
            "alone holds nothing but 0 and 1"
        )
    return Survival(parts[is_event.index(False)], parts[is_event.index(True)])


class Classifier(_base.ClassifierMixin, _Estimator):  # type: ignore[name-defined]
    """Logistic regression for scikit-learn: binomial for two classes, and otherwise multinomial.

    A count of folds is stratified by class. It has the fitted attributes of `Regressor`.

    Args:
        model: Any model that takes a family; by default a lasso with a small penalty.
        cv: Any form of `folds`. If it is given, `fit` first chooses the model's setting by cross-validation.
        grid: As in `cross_validate`. It needs `cv`.
        loss: As in `cross_validate`. It needs `cv`.
        rule: "min" or "1se": which of the two chosen points to keep.

    Examples:
        >>> from jaxreg.sklearn import Classifier
        >>> labels = np.where(y > 1, "high", "low")
        >>> Classifier(jr.Lasso(0.01)).fit(X, labels).score(X, labels) > 0.9
        True
    """

    def _model(self) -> Model:
        model = Ridge(0.01) if self.model is None else self.model
        if not isinstance(getattr(model, "__dict__", {}).get("family"), Gaussian | Binomial | Multinomial):
            raise ValueError(f"model must be one that can take the binomial or multinomial family; got {model!r}")
        is_binomial = len(getattr(self, "classes_", ())) <= 2 and not model.family.has_outputs
        return model._with(family=Binomial() if is_binomial else Multinomial())

    def _folds_for_count(self, labels: Array, groups: Any) -> Any:
        if groups is None:
            return folds.stratified(labels, self.cv)
        return _selection.StratifiedGroupKFold(self.cv).split(labels, labels, groups)

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        X, y = _validation.validate_data(self, X, y, **_INPUT)
        _multiclass.check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        weights = np.asarray(sample_weight)
        counted = codes[weights != 0] if weights.shape == codes.shape else codes
        if len(np.unique(counted)) == 1:
            raise ValueError("y has only one class among the rows that count; a classifier needs at least two classes")
        classes = np.arange(len(self.classes_))
        targets = codes[:, None] == classes if self._model().family.has_outputs else codes
        return self._fit(X, targets, self._folds(X, y, groups), sample_weight)

    def _as_log_odds(self, values: Array) -> Array:
        """scikit-learn gives two classes one linear predictor."""
        return (
            values[..., 1] - values[..., 0]
            if self.fit_.given.family.has_outputs and len(self.classes_) == 2
            else values
        )

    def decision_function(self, X: Any) -> Array:
        values = self._predict(X, link=True)
        return self._as_log_odds(values)

    def predict_proba(self, X: Any) -> Array:
        chance = self._predict(X)
        return np.column_stack([1 - chance, chance]) if chance.ndim == 1 else chance

    def predict(self, X: Any) -> Array:
        X = self._checked(X)
        return self.classes_[self.fit_.classify(X)]

    @property
    def coef_(self) -> Array:
        return np.atleast_2d(self._as_log_odds(self.fit_.coef).T)  # type: ignore[attr-defined]

    @property
    def intercept_(self) -> Array:
        return np.atleast_1d(self._as_log_odds(self.fit_.intercept))  # type: ignore[attr-defined]
