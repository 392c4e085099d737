"""Ordinary least squares."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.distributions import f_tail
from jaxreg.core.flow import each
from jaxreg.core.linalg import contract, divide, safe_sqrt
from jaxreg.core.programs import compiled, frozen
from jaxreg.core.roots import tangent_of
from jaxreg.core.tree import Array, index, present
from jaxreg.data.columns import Columns
from jaxreg.data.dataset import Dataset
from jaxreg.data.training import at_rows
from jaxreg.direct.triangular import inverse_root
from jaxreg.models.least_squares import LeastSquaresModel, LeastSquaresProblem
from jaxreg.models.linear import Coefficients
from jaxreg.models.problem import Cost, Plan, Settings, lanes
from jaxreg.results.fit import Fit
from jaxreg.results.ols import OLSFit
from jaxreg.results.uncertain import covariance_fields


class OLS(LeastSquaresModel[OLSFit]):
    """Minimise `sum(w * (y - intercept - X @ coef)**2)`, with the inference of R's `lm`.

    >>> fit = jr.fit(jr.OLS(), X, y)
    >>> np.flatnonzero(fit.p_value < 0.001).tolist(), fit.conf_int().shape, int(fit.df_residual)
    ([0, 1, 2], (10, 2), 189)
    """

    always_gram = True
    needs_rank = False
    pads_columns = True
    needs_columns = False

    def leaves_out_by_leverage(self, weighted: bool) -> bool:
        return True

    def problem_type(self) -> type[LeastSquaresProblem]:
        return OLSProblem

    def cost(self, plan: Plan) -> Cost:
        n, p = plan.n, plan.p
        return Cost(6 * p * p, 3 * (n + p), 4 * n * p * (p + plan.targets) + plan.sets * p**3, 2 * p * p + n)

    def factorise(self, columns: Columns, data: Dataset) -> Any:
        """W `(K, p, p)` with `W W'` the inverse Gram matrix of the independent columns."""
        fixed, resolution = frozen(columns), columns.resolution(data)
        inverse = each(lambda fold: inverse_root(fixed, fold, resolution[fold]), jnp.arange(len(resolution)))
        whitened = contract("kpr,kps->krs", inverse, contract("kpq,kqs->kps", present(columns.gram), inverse))
        return inverse - tangent_of(contract("kpr,krs->kps", inverse, whitened)) / 2


class OLSProblem(LeastSquaresProblem):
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

    def summarise(self, solution: Coefficients, settings: Settings) -> Fit:
        data, intercept, lane_count = self.data, self.model.intercept, len(solution.coef)
        shared = self.fit_fields(solution, settings)
        fields = self.linear_fields(index(solution, np.s_[:1]), settings)
        fields = index({name: value for name, value in fields.items() if name not in shared}, 0)
        total, centre = data.weight_scale * data.count, self.columns.centre[-1]
        cov_root = self.factors[-1] * self.columns.inverse_scale[-1, :, None] / jnp.sqrt(total)
        df, dependent = fields["df"], jnp.diagonal(cov_root) == 0
        left = data.count - df - intercept
        variance = jnp.where(left > 0, divide(fields["deviance"], left), jnp.nan)
        sigma = safe_sqrt(jnp.where(left > 0, variance, 0) * data.weight_scale) + jnp.where(left > 0, 0, jnp.nan)
        fields |= covariance_fields(sigma, cov_root, centre, data.origin, 1 / total if intercept else None)
        undefined = jnp.append(jnp.zeros(int(intercept), bool), dependent)
        se = jnp.where(undefined, jnp.nan, safe_sqrt(jnp.diagonal(fields["cov"])))
        se = se if intercept else jnp.append(jnp.nan, se)
        t = jnp.append(fields["intercept"], fields["coef"]) / se
        f = (fields["total_squares"] - fields["deviance"]) / df / variance
        tails = f_tail(jnp.append(t**2, f), jnp.append(jnp.ones_like(t), df), left)

        def leverage(rows: Array | None) -> Array:
            whitened = contract("mp,pq->mq", data.X.rows(rows) - centre, cov_root)
            return at_rows(data.weights, rows) * data.weight_scale * ((whitened**2).sum(-1) + fields["centre_ratio"])

        fields |= {
            "cov": jnp.where(undefined | undefined[:, None], jnp.nan, fields["cov"]),
            "se": se[1:],
            "t": t[1:],
            "p_value": tails[1:-1],
            "intercept_se": se[0],
            "intercept_p_value": tails[0],
            "dependent": dependent,
            "rank": df.astype(np.int32) + intercept,
            "df_residual": left.astype(np.int32),
            "r2": 1 - fields["deviance"] / fields["total_squares"],
            "adj_r2": 1 - variance * (data.count - intercept) / fields["total_squares"],
            "f": f,
            "f_p_value": tails[-1],
            "loglik": df + intercept + 1 - fields["aic"] / 2,
            "leverage": self.over_rows(leverage, len(centre)).reshape(-1)[: len(data.weights)],
            "deviance": fields["deviance"] * data.weight_scale,
            "total_squares": fields["total_squares"] * data.weight_scale,
        }
        return OLSFit(
            **shared, **jax.tree.map(lambda value: jnp.broadcast_to(value, (lane_count, *value.shape)), fields)
        )
