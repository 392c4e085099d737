"""Ordinary least squares."""

from typing import Any

import jax.numpy as jnp

from jaxreg.core.distributions import f_tail
from jaxreg.core.linalg import contract
from jaxreg.core.programs import compiled, frozen
from jaxreg.core.roots import tangent_of
from jaxreg.core.tree import Array, present
from jaxreg.data.columns import Columns
from jaxreg.data.dataset import Dataset
from jaxreg.data.training import at_rows
from jaxreg.direct.triangular import inverse_roots
from jaxreg.models.inference import InferenceModel, InferenceProblem
from jaxreg.models.least_squares import LeastSquaresModel, LeastSquaresProblem
from jaxreg.models.linear import Coefficients
from jaxreg.models.problem import Cost, Plan, Settings, lanes
from jaxreg.results.fit import Fit
from jaxreg.results.inference import OLSFit
from jaxreg.results.uncertain import Bread


class OLS(InferenceModel[OLSFit], LeastSquaresModel[OLSFit]):
    """Minimise `sum(w * (y - intercept - X @ coef)**2)`, with the inference of R's `lm`.

    Robust standard errors follow R's sandwich package.

    Args:
        intercept: Whether to fit an intercept.
        cov_type: "classical", or "HC0" to "HC3" for standard errors that are robust to unequal variances.
        clusters: A label for each row, or a column's name. Standard errors then allow for correlation within clusters.

    References:
        MacKinnon and White (1985), "Some heteroskedasticity-consistent covariance matrix estimators with improved
        finite sample properties".

    Examples:
        >>> fit = jr.fit(jr.OLS(), X, y)
        >>> np.flatnonzero(fit.p_value < 0.001).tolist(), fit.conf_int().shape, int(fit.df_residual)
        ([0, 1, 2], (10, 2), 189)
    """

    always_gram = True
    needs_rank = False

    @property
    def corrects_for_rank(self) -> bool:
        return self.cov_type != "HC0" if self.clusters is not None else super().corrects_for_rank

    def leaves_out_by_leverage(self, weighted: bool) -> bool:
        return True

    def problem_type(self) -> type[LeastSquaresProblem]:
        return OLSProblem

    def cost(self, plan: Plan) -> Cost:
        n, p = plan.n, plan.p
        operations = 4 * n * p * (p + plan.targets) + plan.sets * p**3
        return Cost(6 * p * p, 3 * (n + p) + self.sandwich_entries(plan) / plan.sets, operations, 2 * p * p + n)

    def factorise(self, columns: Columns, data: Dataset) -> Any:
        """W `(K, p, p)` with `W W'` the inverse Gram matrix of the independent columns."""
        inverse = inverse_roots(frozen(columns), columns.resolution(data))
        whitened = contract("kpr,kps->krs", inverse, contract("kpq,kqs->kps", present(columns.gram), inverse))
        return inverse - tangent_of(contract("kpr,krs->kps", inverse, whitened)) / 2


class OLSProblem(InferenceProblem, LeastSquaresProblem):
    @compiled
    def solve(self, settings: Settings, start: Array | None) -> Coefficients:
        inverse, columns = self.factors, self.columns
        weights = columns.training.row_weights()[:, None]

        def solved(products: Array) -> Array:
            return contract("kbr,kpr->kbp", contract("kbp,kpr->kbr", products, inverse), inverse)

        unit = solved(self.products[:, None])
        for _ in range(2):  # correcting against the rows wins back the digits that the Gram matrix squares away
            unit = frozen(unit)
            unit += solved(
                columns.transposed_times(
                    weights * (self.data.y_less_offset - self.null.intercept - columns.times(unit))
                )
            )
        df = (jnp.diagonal(inverse, axis1=1, axis2=2) != 0).sum(-1, keepdims=True)
        return self.coefficients(jnp.repeat(unit, lanes(settings), 1), df)

    def fit_type(self) -> type[OLSFit]:
        return OLSFit

    def p_values(self, fields: dict[str, Any], t: Array, dispersion: Array, df: Array) -> dict[str, Array]:
        """With the F test, so that the tail area is compiled once."""
        f = (fields["null_deviance"] - fields["deviance"]) / fields["df"] / dispersion
        f = jnp.where(fields["df"] > 0, f, jnp.nan)
        tails = f_tail(jnp.append(t**2, f), jnp.append(jnp.ones_like(t), fields["df"]), df)
        return {"intercept_p_value": tails[0], "p_value": tails[1:-1], "f": f, "f_p_value": tails[-1]}

    def summarise(self, solution: Coefficients, settings: Settings) -> Fit:
        (fields, shared), data, intercept = self.own_fields(solution, settings), self.data, self.model.intercept
        total = data.weight_scale * data.count
        root = self.factors[-1] * self.columns.inverse_scale[-1, :, None] / jnp.sqrt(total)
        bread = Bread(root, self.columns.centre[-1], intercept / total)
        fields |= self.wald_fields(fields, bread, self._eta(solution, None)[0], fields["deviance"])

        def leverage(rows: Array | None) -> Array:
            return at_rows(self.weights, rows) * (bread.whiten(data.X.rows(rows)) ** 2).sum(-1)

        fields["leverage"] = self.over_rows(leverage, len(root)).reshape(-1)[: len(data.weights)]
        fields["r2"] = 1 - fields["deviance"] / fields["null_deviance"]
        fields["adj_r2"] = 1 - fields["dispersion"] * (data.count - intercept) / fields["null_deviance"]
        return self.as_fit(fields, shared)
