"""What `OLS` and `GLM` share: classical and sandwich covariances, and Wald tests."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.distributions import f_tail
from jaxreg.core.linalg import divide, epsilon, gram, safe_sqrt
from jaxreg.core.padding import resized
from jaxreg.core.tree import Array, index, is_traced
from jaxreg.data import frames
from jaxreg.data.convert import as_labels
from jaxreg.families.base import Curvature
from jaxreg.models.base import Model, option
from jaxreg.models.linear import Coefficients, LinearProblem
from jaxreg.models.problem import Plan, Settings
from jaxreg.results.fit import FitType
from jaxreg.results.inference import InferenceFit
from jaxreg.results.uncertain import Bread

_LEVERAGE_POWERS = {"classical": 0, "HC0": 0, "HC1": 0, "HC2": 0.5, "HC3": 1}  # of 1 - leverage, that divide a score


class InferenceModel(Model[FitType]):
    cov_type: str = option(default="classical")
    clusters: Any = dataclasses.field(default=None, kw_only=True)  # held as positions among the sorted labels

    pads_columns = True
    needs_columns = False
    row_index = None  # of the pandas column that `clusters` came from

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cov_type not in _LEVERAGE_POWERS:
            raise ValueError(f"cov_type must be one of {', '.join(map(repr, _LEVERAGE_POWERS))}; got {self.cov_type!r}")
        if _LEVERAGE_POWERS[self.cov_type] and (self.clusters is not None or not self.family.separable):
            raise ValueError(
                f'cov_type="{self.cov_type}" is not defined with clusters, nor for Cox; use "HC0" or "HC1"'
            )
        if not (self.clusters is None or isinstance(self.clusters, str) or is_traced(self.clusters)):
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

    def fit_type(self) -> type[InferenceFit]:
        raise NotImplementedError

    def as_fit(self, fields: dict[str, Any], shared: dict[str, Any]) -> InferenceFit:
        points = len(shared["status"])
        return self.fit_type()(**shared, **jax.tree.map(lambda a: jnp.broadcast_to(a, (points, *a.shape)), fields))

    def wald_fields(self, fields: dict[str, Any], bread: Bread, eta: Array, pearson_squares: Array) -> dict[str, Any]:
        """Those that `InferenceFit` adds to `fields`. `eta` is read only for a sandwich."""
        model, family, data = self.model, self.model.family, self.data
        rank, dependent = fields["df"] + model.has_intercept, jnp.diagonal(bread.root) == 0
        df_residual = data.count - rank
        sigma, test_df = jnp.ones_like(rank), jnp.full_like(rank, jnp.inf)
        if not family.known_dispersion:
            sigma = jnp.where(df_residual > 0, safe_sqrt(divide(pearson_squares, df_residual)), jnp.nan)
            test_df = df_residual
        meat, n_clusters = self._meat(bread, eta, df_residual) if model.is_robust else (None, None)
        if family.shift_invariant:  # it predicts `X @ coef`, which has no error where X is 0
            bread = bread._replace(centre=-data.origin.sum(0))
        own = bread.fields(sigma, data.origin, model.has_intercept, None if meat is None else divide(meat, sigma**2))
        undefined = jnp.append(jnp.zeros(int(model.has_intercept), bool), dependent)
        se = jnp.where(undefined, jnp.nan, safe_sqrt(jnp.diagonal(own["cov"])))
        se = se if model.has_intercept else jnp.append(jnp.nan, se)
        t = jnp.append(fields["intercept"], fields["coef"]) / se
        return (
            own
            | {
                "cov": jnp.where(undefined | undefined[:, None], jnp.nan, own["cov"]),
                "se": se[1:],
                "t": t[1:],
                "intercept_se": se[0],
                "dependent": dependent,
                "rank": rank.astype(np.int32),
                "df_residual": df_residual.astype(np.int32),
                "loglik": rank + family.scale_parameters - fields["aic"] / 2,
                "n_clusters": n_clusters,
            }
            | self.p_values(fields, t, sigma, test_df)
        )

    def p_values(self, fields: dict[str, Any], t: Array, sigma: Array, df: Array) -> dict[str, Array]:
        """`t` starts with that of the intercept."""
        tails = f_tail(t**2, 1, df)
        return {"intercept_p_value": tails[0], "p_value": tails[1:]}

    def _meat(self, bread: Bread, eta: Array, df_residual: Array) -> tuple[Array, Array | None]:
        """The sum of squares of the scores of rows or clusters, and the count of clusters.

        Its corrections are those of `vcovHC` and `vcovCL` in R's sandwich package.
        """
        model, family, data, weights = self.model, self.model.family, self.data, self.weights
        y, whitened = family.arrange(data.y, weights), bread.whiten(data.X.dense())
        information: Curvature = family.information(y, eta, weights)
        scores = information.scores(whitened.T, family.derivatives(y, eta, weights)[0]).T
        if power := _LEVERAGE_POWERS[model.cov_type]:
            slack = 1 - information.diagonal * (whitened**2).sum(-1)
            scores /= jnp.where(slack > epsilon(slack) ** 0.5, slack, jnp.nan)[:, None] ** power
        if model.clusters is None:
            return gram(scores) * (data.count / df_residual if model.corrects_for_rank else 1), None
        count = (jnp.zeros_like(weights).at[model.clusters].add(weights) > 0).sum(dtype=np.int32)
        factor = count / (count - 1).astype(weights.dtype)
        factor *= (data.count - 1) / df_residual if model.corrects_for_rank else 1
        return gram(jnp.zeros_like(scores).at[model.clusters].add(scores)) * factor, count
