"""scikit-learn estimators around any suitable model."""

import dataclasses
from typing import Any, Self

import numpy as np

from jaxreg.core.tree import Array
from jaxreg.extras import require
from jaxreg.families import Binomial, Gaussian, Poisson
from jaxreg.models.base import Model
from jaxreg.models.net import Lasso
from jaxreg.models.ridge import Ridge
from jaxreg.verbs import cross_validate, fit

__all__ = ["Classifier", "Regressor"]

_base, _validation, _multiclass = (
    require(f"sklearn.{name}", "sklearn") for name in ("base", "utils.validation", "utils.multiclass")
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

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        params = super().get_params(deep)
        if deep and isinstance(self.model, Model):
            fields = dataclasses.fields(self.model)  # type: ignore[arg-type]
            params |= {f"model__{field.name}": getattr(self.model, field.name) for field in fields if field.init}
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

    def _fit(self, X: Array, y: Array, sample_weight: Any) -> Self:
        if self.rule not in ("min", "1se"):
            raise ValueError(f'rule must be "min" or "1se"; got {self.rule!r}')
        if sample_weight is not None:
            sample_weight = np.full(len(y), sample_weight) if np.isscalar(sample_weight) else np.asarray(sample_weight)
            if not sample_weight.any():
                raise ValueError("sample_weight is zero in every row; some weight must be non-zero")
        if self.cv is None:
            self.fit_ = fit(self._model(), X, y, weights=sample_weight)
        else:
            if len(y) < 2:
                raise ValueError("cv needs more than 1 sample")
            self.cv_ = cross_validate(
                self._model(), X, y, weights=sample_weight, folds=self.cv, grid=self.grid, loss=self.loss
            )
            self.fit_ = self.cv_.best if self.rule == "min" else self.cv_.best_1se
        self.model_ = self.fit_.model
        return self

    def _predict(self, X: Any, link: bool = False) -> Array:
        _validation.check_is_fitted(self)
        return np.array(self.fit_.predict(_validation.validate_data(self, X, reset=False, **_INPUT), link=link))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


class Regressor(_base.RegressorMixin, _Estimator):  # type: ignore[name-defined]
    """Fit `model`, by default a lasso with a small penalty. `cv`, any form of `folds`, first chooses its setting.

    `grid` and `loss` are those of `cross_validate`, and `rule` is "min" or "1se". After `fit`, `fit_` is the
    jaxreg fit, `model_` its model and `cv_` the sweep.

    >>> from jaxreg.sklearn import Regressor
    >>> Regressor(jr.Lasso(), cv=5).fit(X, y).score(X, y) > 0.9
    True
    """

    def _model(self) -> Model:
        return Lasso(0.01) if self.model is None else self.model

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y = _validation.validate_data(self, X, y, multi_output=True, y_numeric=True, **_INPUT)
        return self._fit(X, y, sample_weight)

    def predict(self, X: Any) -> Array:
        return self._predict(X)

    @property
    def coef_(self) -> Array:
        return self.fit_.coef.T  # type: ignore[attr-defined]

    @property
    def intercept_(self) -> Array:
        return self.fit_.intercept  # type: ignore[attr-defined]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.target_tags.positive_only = isinstance(getattr(self.model, "family", None), Poisson)
        return tags


class Classifier(_base.ClassifierMixin, _Estimator):  # type: ignore[name-defined]
    """Logistic regression with any penalised `model`; more than two classes are fitted one against the rest.

    A model left at the Gaussian family is made binomial. The other arguments are those of `Regressor`.

    >>> from jaxreg.sklearn import Classifier
    >>> labels = np.where(y > 1, "high", "low")
    >>> Classifier(jr.Lasso(0.01)).fit(X, labels).score(X, labels) > 0.9
    True
    """

    def _model(self) -> Model:
        model = Ridge(0.01) if self.model is None else self.model
        if not isinstance(getattr(model, "family", None), Gaussian | Binomial):
            raise ValueError(f"model must be a penalised model of the binomial family; got {model!r}")
        return model._with(family=Binomial())

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y = _validation.validate_data(self, X, y, **_INPUT)
        _multiclass.check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        weights = np.asarray(sample_weight)
        counted = codes[weights != 0] if weights.shape == codes.shape else codes
        if len(np.unique(counted)) == 1:
            raise ValueError("y has only one class among the rows that count; a classifier needs at least two classes")
        return self._fit(
            X,
            codes if len(self.classes_) == 2 else codes[:, None] == np.arange(len(self.classes_)),
            sample_weight,
        )

    def decision_function(self, X: Any) -> Array:
        return self._predict(X, link=True)

    def predict_proba(self, X: Any) -> Array:
        odds = self.decision_function(X)
        log_chance = -np.logaddexp(0, -(np.column_stack([-odds, odds]) if odds.ndim == 1 else odds))
        chance = np.exp(log_chance - log_chance.max(1, keepdims=True))
        return chance / chance.sum(1, keepdims=True)

    def predict(self, X: Any) -> Array:
        odds = self.decision_function(X)
        return self.classes_[(odds > 0).astype(int) if odds.ndim == 1 else odds.argmax(1)]

    @property
    def coef_(self) -> Array:
        return np.atleast_2d(self.fit_.coef.T)  # type: ignore[attr-defined]

    @property
    def intercept_(self) -> Array:
        return np.atleast_1d(self.fit_.intercept)  # type: ignore[attr-defined]
