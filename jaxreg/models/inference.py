"""What `OLS` and `GLM` share: classical and sandwich covariances, and Wald tests."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.distributions import f_tail
from jaxreg.core.linalg import divide, gram, safe_sqrt
from jaxreg.core.padding import resized
from jaxreg.core.tree import Array, Numeric, index, is_traced
from jaxreg.data import frames
from jaxreg.data.convert import as_labels
from jaxreg.models.base import Model, option
from jaxreg.models.linear import Coefficients, LinearProblem
from jaxreg.models.problem import Plan, Settings
from jaxreg.results.fit import Fit
from jaxreg.results.inference import WaldFit, one_less_leverage
from jaxreg.results.uncertain import Bread

# Each score is divided by (1 - leverage) to this power.
_LEVERAGE_POWERS = {"classical": 0, "HC0": 0, "HC1": 0, "HC2": 0.5, "HC3": 1}


class InferenceModel[FitType: Fit](Model[FitType]):
    cov_type: str = option(default="classical")
    clusters: Any = dataclasses.field(default=None, kw_only=True)  # held as positions among the sorted labels

    pads_columns = True
    needs_columns = False
    row_index = None  # of the pandas column that `clusters` came from

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cov_type not in _LEVERAGE_POWERS:
            raise ValueError(f"cov_type must be one of {', '.join(map(repr, _LEVERAGE_POWERS))}; got {self.cov_type!r}")
        has_leverages = self.clusters is None and self.family.separable and not self.family.has_outputs
        if _LEVERAGE_POWERS[self.cov_type] and not has_leverages:
            raise ValueError(
                f'cov_type="{self.cov_type}" is not available with clusters, or for the Cox or multinomial family; '
                'use "HC0" or "HC1"'
            )
        if is_traced(self.clusters):
            vars(self)["clusters"] = jnp.unique(self.clusters, return_inverse=True, size=len(self.clusters))[1]
        elif not (self.clusters is None or isinstance(self.clusters, str)):
            labels, codes = as_labels(self.clusters, "clusters")
            if len(labels) < 2:
                raise ValueError("clusters must hold at least two different labels")
            vars(self).update(clusters=codes.astype(np.int32), row_index=frames.row_index(self.clusters))

    @property
    def is_robust(self) -> bool:
        return self.cov_type != "classical" or self.clusters is not None

    @property
    def corrects_for_rank(self) -> bool:
        """Whether a sandwich is scaled up for the degrees of freedom that the fit has used."""
        return self.cov_type == "HC1"

    def check(self, n: int, p: int) -> None:
        super().check(n, p)
        if self.clusters is not None and len(self.clusters) != n:
            raise ValueError(f"clusters must have one label for each of the {n} rows of X; got {len(self.clusters)}")

    def with_column_names(self, names: tuple[str, ...] | None) -> Self:
        if isinstance(self.clusters, str):
            raise TypeError("clusters can name a column only beside a formula; pass a label for each row")
        return self

    def padded_to(self, n: int, p: int) -> Self:
        return self if self.clusters is None else self._with(clusters=resized(self.clusters, n))

    def without_rows(self) -> Self:
        return self._with(clusters=None, row_index=None)

    def sandwich_entries(self, plan: Plan) -> int:
        return 3 * plan.n * plan.p * self.is_robust


class InferenceProblem(LinearProblem):
    """Its one fit does not depend on a setting. Weights count as they were given."""

    @property
    def weights(self) -> Array:
        return self.data.weights * self.data.weight_scale

    def own_fields(self, solution: Coefficients, settings: Settings) -> tuple[dict[str, Any], dict[str, Any]]:
        """The fields of a linear fit that have an axis of points, for the first point; and the others."""
        fields = self.linear_fields(index(solution, np.s_[:1]), settings) | self.fit_fields(solution, settings)
        shared = {name: fields.pop(name) for name in ("status", "settings", *self.fit_type().common)}
        fields = index(fields, 0)
        if self.model.family.shifts_with_y:
            fields |= {name: fields[name] * self.data.weight_scale for name in ("deviance", "null_deviance")}
        return fields, shared

    def fit_type(self) -> type[WaldFit]:
        raise NotImplementedError

    def as_fit(self, fields: dict[str, Any], shared: dict[str, Any]) -> WaldFit:
        points = len(shared["status"])
        return self.fit_type()(**shared, **jax.tree.map(lambda a: jnp.broadcast_to(a, (points, *a.shape)), fields))

    def wald_fields(
        self, fields: dict[str, Any], bread: Bread, eta: Array, pearson_squares: Array, prior: Numeric = 0
    ) -> dict[str, Any]:
        """The covariance and test fields of an `InferenceFit`.

        Only a sandwich reads `eta`, and `prior`, the part of the whitened information that comes from a penalty.
        """
        model, family, data = self.model, self.model.family, self.data
        rank, dependent = fields["df"] + model.has_intercept, jnp.diagonal(bread.root) == 0
        df_residual, dispersion = data.count - rank, jnp.ones_like(rank)
        if not family.known_dispersion:
            dispersion = jnp.where(df_residual >= 1, divide(pearson_squares, df_residual), jnp.nan)
        meat, n_clusters = None, None
        if model.is_robust:
            meat, n_clusters = self.meat(self._scores(bread, eta), df_residual)
            meat = divide(meat, dispersion) + prior
        if family.shift_invariant:  # it predicts `X @ coef`, which has no error where X is 0
            bread = bread._replace(centre=-data.origin.sum(0))
        own = bread.fields(safe_sqrt(dispersion), data.origin, model.has_intercept, meat)
        undefined = jnp.append(jnp.zeros(int(model.has_intercept), bool), dependent)
        own["cov"] = jnp.where(undefined | undefined[:, None], jnp.nan, own["cov"])
        tests = self.tests(fields, jnp.diagonal(own["cov"]), dependent, rank, df_residual, dispersion)
        return own | tests | {"n_clusters": n_clusters}

    def tests(
        self, fields: dict[str, Any], variances: Array, dependent: Array, rank: Array, df: Array, dispersion: Array
    ) -> dict[str, Any]:
        """The fields of `WaldFit`, from the `variances` of any intercept and the coefficients."""
        family, se = self.model.family, jnp.where(jnp.isnan(variances), jnp.nan, safe_sqrt(jnp.nan_to_num(variances)))
        se = se if self.model.has_intercept else jnp.insert(se, 0, jnp.nan, 0)
        t = jnp.concatenate([fields["intercept"][None], fields["coef"]]) / se
        return self.p_values(fields, t, dispersion, df + (jnp.inf if family.known_dispersion else 0)) | {
            "se": se[1:],
            "t": t[1:],
            "intercept_se": se[0],
            "dependent": dependent,
            "rank": rank.astype(np.int32),
            "df_residual": df.astype(np.int32),
            "loglik": rank + family.scale_parameters - fields["aic"] / 2,
            "dispersion": dispersion,
        }

    def p_values(self, fields: dict[str, Any], t: Array, dispersion: Array, df: Array) -> dict[str, Array]:
        """`t` starts with that of the intercept."""
        tails = f_tail(t**2, 1, df)
        return {"intercept_p_value": tails[0], "p_value": tails[1:]}

    def _scores(self, bread: Bread, eta: Array) -> Array:
        """The score of each row, `(n, 1 + p)`, in whitened coordinates."""
        family, data, weights = self.model.family, self.data, self.weights
        y, whitened = family.arrange(data.y, weights), bread.whiten(data.X.dense())
        information = family.information(y, eta, weights)
        scores = information.scores(whitened.T, family.derivatives(y, eta, weights)[0]).T
        if power := _LEVERAGE_POWERS[self.model.cov_type]:
            scores /= one_less_leverage(information.diagonal * (whitened**2).sum(-1))[:, None] ** power
        return scores

    def meat(self, scores: Array, df_residual: Array) -> tuple[Array, Array | None]:
        """The sum of squares of the scores of rows or clusters, and the count of clusters.

        Its corrections are those of `vcovHC` and `vcovCL` in R's sandwich package.
        """
        model, data, weights = self.model, self.data, self.weights
        if model.clusters is None:
            return gram(scores) * (data.count / df_residual if model.corrects_for_rank else 1), None
        count = (jnp.zeros_like(weights).at[model.clusters].add(weights) > 0).sum(dtype=np.int32)
        factor = count / (count - 1).astype(weights.dtype)
        factor *= (data.count - 1) / df_residual if model.corrects_for_rank else 1
        return gram(jnp.zeros_like(scores).at[model.clusters].add(scores)) * factor, count
