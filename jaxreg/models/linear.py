"""What all models with one coefficient for each column share."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxreg.core.flow import each, if_any
from jaxreg.core.linalg import contract, divide
from jaxreg.core.tree import Array
from jaxreg.data.columns import Columns
from jaxreg.data.dataset import Target
from jaxreg.data.matrix import RowSharded
from jaxreg.data.training import at_rows, contiguous_chunks, response_at
from jaxreg.families import Cox, Family, Gaussian
from jaxreg.models.problem import Problem, Settings, Solution
from jaxreg.results.fit import Fit
from jaxreg.results.linear import CoxFit, LinearFit
from jaxreg.solvers.datafit import DataFit, GramDataFit
from jaxreg.solvers.row_datafit import RowDataFit

ROW_CHUNK_ENTRIES = 1 << 20


class Coefficients(Solution):
    coef: Array  # in the caller's units
    level: Array  # the linear predictor at the origin
    df: Array
    eta: Array | None = None  # the linear predictor at every row, if the solver had it anyway
    n_steps: Array | None = None
    kkt: Array | None = None


class LinearProblem(Problem):
    def predict(self, solution: Coefficients, fold: Array, rows: Array | None) -> Array:
        if solution.eta is not None:
            return at_rows(solution.eta, rows)
        return self.design.X.times(solution.coef, rows) + solution.level[:, None]

    def summarise(self, solution: Coefficients, settings: Settings) -> Fit:
        if isinstance(self.model.response, Cox):
            return self._summarise_cox(solution)
        return LinearFit(**self.linear_fields(solution))

    def over_rows(self, function: Any, points: int) -> Any:
        """`function(rows)` for chunks of all rows, stacked."""
        n, p = self.design.X.shape
        whole = n * points <= ROW_CHUNK_ENTRIES or isinstance(self.design.X, RowSharded)
        return each(function, contiguous_chunks(n, n if whole else max(ROW_CHUNK_ENTRIES // max(points, p), 64)))

    def _eta(self, solution: Coefficients, rows: Array | None) -> Array:
        eta = self.predict(solution, -1, rows)
        return eta if self.target.offset is None else eta + at_rows(self.target.offset, rows)

    def deviance(self, solution: Coefficients) -> Array:
        family, weights = self.model.response, self.design.weights

        def part(rows: Array | None) -> Array:
            return family.total(response_at(self.target.y, rows), self._eta(solution, rows), at_rows(weights, rows))

        return 2 * self.over_rows(part, len(solution.coef)).sum(0)[:, 0]

    def linear_fields(self, solution: Coefficients, deviance: Array | None = None) -> dict[str, Any]:
        family, design, model = self.model.response, self.design, self.model
        y = family.arrange(self.target.y)
        deviance = self.deviance(solution) if deviance is None else deviance
        # Where y has no unknown scale, a weight is a count of trials or an exposure, so its size matters.
        scale = 1 if family.shifts_with_y else design.weight_scale
        deviance = scale * deviance
        misfit = -2 * family.log_likelihood(y, deviance, scale * design.weights, design.count)
        parameters = solution.df + model.has_intercept + family.shifts_with_y
        level, intercept = solution.level, jnp.zeros_like(solution.level)
        if model.has_intercept:
            level = level + self.target.origin.sum(0)
            intercept = level - contract("bp,op->b", solution.coef, design.origin)
        total_squares = None
        if type(family) is Gaussian:
            mean = (design.weights * self.response).sum() / design.count * model.has_intercept
            total_squares = jnp.full_like(level, (design.weights * (self.response - mean) ** 2).sum())
        return {
            "status": solution.status,
            "df": solution.df.astype(level.dtype),
            "coef": solution.coef,
            "intercept": intercept,
            "level": level,
            "deviance": deviance,
            "aic": misfit + 2 * parameters,
            "bic": misfit + jnp.log(family.sample_size(y, design.weights, design.count)) * parameters,
            "count": jnp.full_like(level, design.count),
            "total_squares": total_squares,
            "n_steps": solution.n_steps,
            "kkt": solution.kkt,
        }

    def _summarise_cox(self, solution: Coefficients) -> CoxFit:
        family, weights = self.model.response, self.design.weights
        sets, eta = family.arrange(self.target.y), self._eta(solution, None) - solution.level[:, None]
        return CoxFit(
            **self.linear_fields(solution, 2 * family.total(sets, eta, weights)[:, 0]),
            log_hazard=family.log_hazard(sets, eta, weights),
            times=sets.time[::-1],
            time_origin=self.target.origin,
        )


def make_datafit(columns: Columns, scale: Array, family: Family, target: Target, fast: Any = None) -> DataFit:
    """On the Gram matrices if `columns` has them, and else on the rows. `fast` is the float32 copy of either."""
    if columns.gram is None:
        return RowDataFit.of(columns, scale, family, target.y, target.offset, fast)
    return GramDataFit.of(columns, scale, target.y if target.offset is None else target.y - target.offset, fast)


def squares_by_gram(problem: LinearProblem, columns: Columns, datafit: DataFit, solution: Coefficients) -> Array:
    """The deviance on all rows, without a pass over them unless a near-perfect fit would cancel its digits."""
    if not isinstance(datafit, GramDataFit):
        return LinearProblem.deviance(problem, solution)
    unit = divide(solution.coef, columns.inverse_scale[-1])
    total = datafit.mean_square[-1, 0]
    left = total + (unit * (contract("bp,pq->bq", unit, datafit.gram[-1]) - 2 * datafit.products[-1])).sum(-1)
    cancels = left < (1e-4 if left.dtype == np.float64 else 1e-2) * (total + (unit**2).sum(-1))
    return if_any(cancels, lambda: LinearProblem.deviance(problem, solution), lambda: problem.design.count * left)
