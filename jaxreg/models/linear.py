"""What all models with one coefficient for each column share."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.flow import each, if_any
from jaxreg.core.lanes import lane_inner
from jaxreg.core.linalg import contract, divide
from jaxreg.core.tree import Array, Index
from jaxreg.data.columns import Columns
from jaxreg.data.dataset import Dataset
from jaxreg.data.matrix import RowSharded
from jaxreg.data.training import at_rows, contiguous_chunks, response_at
from jaxreg.families import Family
from jaxreg.models.problem import Problem, Settings, Solution
from jaxreg.results.fit import Fit
from jaxreg.results.linear import LinearFit
from jaxreg.results.outputs import MultiOutputFit
from jaxreg.results.survival import SurvivalFit
from jaxreg.solvers.datafit import DataFit, GramDataFit
from jaxreg.solvers.row_datafit import RowDataFit
from jaxreg.solvers.softmax_datafit import SoftmaxDataFit

ROW_CHUNK_ENTRIES = 1 << 20


class Coefficients(Solution):
    coef: Array  # in the caller's units. Several outputs add a last axis here, and to each linear predictor
    eta_at_origin: Array  # the linear predictor there
    df: Array
    eta: Array | None = None  # the linear predictor at every row, if the solver had it anyway
    n_steps: Array | None = None
    kkt: Array | None = None
    test_eta: Array | None = None  # as `eta`, at each fold's test rows; only the last set then has coefficients


class LinearProblem(Problem):
    columns: Columns
    datafit: Any  # a GramDataFit or a RowDataFit

    def predict(self, solution: Coefficients, fold: Index, rows: Array | None) -> Array:
        if solution.test_eta is not None:
            return self.outputs_first(solution.test_eta)
        if solution.eta is not None:
            return at_rows(self.outputs_first(solution.eta), rows)
        coef, at_origin = self.outputs_first((solution.coef, solution.eta_at_origin))
        return self.data.X.times(coef, rows) + at_origin[..., None]

    def outputs_first[Tree](self, tree: Tree) -> Tree:
        """As solvers and families hold them. Results have them last."""
        return jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), tree) if self.model.family.has_outputs else tree

    def outputs_last[Tree](self, tree: Tree) -> Tree:
        return jax.tree.map(lambda a: jnp.moveaxis(a, 0, -1), tree) if self.model.family.has_outputs else tree

    def summarise(self, solution: Coefficients, settings: Settings) -> Fit:
        family = self.model.family
        fit_type = MultiOutputFit if family.has_outputs else LinearFit if family.separable else SurvivalFit
        return fit_type(**self.linear_fields(solution, settings))

    def measured_from_origin(
        self, coef: Array, at_centre: Array, fitted: Array | None, centre: Array
    ) -> tuple[Array, Array | None]:
        """`eta_at_origin` and `eta`, from the intercept and fitted values of centred columns."""
        at_origin = at_centre - lane_inner(coef, centre[:, None])
        if self.model.family.shift_invariant:  # it predicts `X @ coef`, uncentred
            uncentred = contract("kbp,op->kb", coef, self.data.origin)[..., None]
            at_centre, at_origin = at_centre + (uncentred - at_origin), uncentred
        return self.outputs_last((at_origin[..., 0], None if fitted is None else fitted + at_centre))

    def over_rows(self, function: Any, points: int) -> Any:
        """`function(rows)` for chunks of all rows, stacked."""
        n, p = self.data.X.shape
        whole = n * points <= ROW_CHUNK_ENTRIES or isinstance(self.data.X, RowSharded)
        return each(function, contiguous_chunks(n, n if whole else max(ROW_CHUNK_ENTRIES // max(points, p), 64)))

    def _eta(self, solution: Coefficients, rows: Array | None) -> Array:
        return self.with_offset(self.predict(solution, -1, rows), rows)

    def _eta_from_origin(self, solution: Coefficients) -> Array:
        return self._eta(solution, None) - solution.eta_at_origin[:, None]

    def deviance(self, solution: Coefficients) -> Array:
        family, weights = self.model.family, self.data.weights
        if not family.separable:
            return (
                2 * family.total(family.arrange(self.data.y, weights), self._eta_from_origin(solution), weights)[:, 0]
            )

        def part(rows: Array | None) -> Array:
            y = family.arrange(response_at(self.data.y, rows), weights)
            return family.total(y, self._eta(solution, rows), at_rows(weights, rows))

        return 2 * self.over_rows(part, len(solution.coef)).sum(0)[:, 0]

    def linear_fields(
        self, solution: Coefficients, settings: Settings, deviance: Array | None = None
    ) -> dict[str, Any]:
        family, data, model = self.model.family, self.data, self.model
        y = family.arrange(data.y, data.weights)
        deviance = self.deviance(solution) if deviance is None else deviance
        # Where y has no unknown scale, a weight is a count of trials or an exposure, so its size matters.
        scale = 1 if family.shifts_with_y else data.weight_scale
        null_eta = self.with_offset(self.datafit.null_intercept[..., -1, :, :] + jnp.zeros_like(data.weights), None)
        deviance, null_deviance = scale * deviance, 2 * scale * family.total(y, null_eta, data.weights)
        misfit = -2 * family.log_likelihood(y, deviance, scale * data.weights, data.count)
        parameters = solution.df + model.has_intercept * family.free_intercepts(y) + family.scale_parameters
        at_origin, intercept = solution.eta_at_origin, jnp.zeros_like(solution.eta_at_origin)
        if model.has_intercept:
            at_origin = at_origin + self.data.y_origin.sum(0)
            intercept = at_origin - contract("bp...,op->b...", solution.coef, data.origin)
        if model.has_intercept and family.couples_outputs:
            shift = intercept.mean(-1, keepdims=True)
            at_origin, intercept = at_origin - shift, intercept - shift
        shared = self.fit_fields(solution, settings)
        if not family.separable:
            baseline = family.baseline_hazard(y, self._eta_from_origin(solution), data.weights)
            shared |= baseline | {"time_origin": data.y_origin}
        return shared | {
            "df": solution.df.astype(at_origin.dtype),
            "coef": solution.coef,
            "intercept": intercept,
            "eta_at_origin": at_origin,
            "deviance": deviance,
            "null_deviance": null_deviance[0] + jnp.zeros_like(deviance),
            "aic": misfit + 2 * parameters,
            "bic": misfit + jnp.log(family.sample_size(y, data.weights, data.count)) * parameters,
            "count": jnp.full_like(deviance, data.count),
            "column_sd": self.columns.sd[-1],
            "n_steps": solution.n_steps,
            "kkt": solution.kkt,
        }


def make_datafit(columns: Columns, scale: Array, family: Family, data: Dataset, fast: Any = None) -> DataFit:
    """On the Gram matrices if `columns` has them, and else on the rows. `fast` is the float32 copy of either."""
    if columns.gram is None:
        return (SoftmaxDataFit if family.couples_outputs else RowDataFit).of(
            columns, scale, family, data.y, data.offset, fast
        )
    return GramDataFit.of(columns, scale, data.y_less_offset, fast)


def squares_by_gram(problem: LinearProblem, columns: Columns, datafit: DataFit, solution: Coefficients) -> Array:
    """The deviance on all rows, without a pass over them unless a near-perfect fit would cancel its digits."""
    if not isinstance(datafit, GramDataFit):
        return LinearProblem.deviance(problem, solution)
    unit = divide(problem.outputs_first(solution.coef), columns.inverse_scale[-1])
    total = datafit.mean_square[-1, 0]
    axes = (*range(unit.ndim - 2), -1)
    image = contract("...bp,pq->...bq", unit, datafit.gram[-1])
    left = total + (unit * (image - 2 * datafit.products[..., -1, :, :])).sum(axes)
    cancels = left < (1e-4 if left.dtype == np.float64 else 1e-2) * (total + (unit**2).sum(axes))
    return if_any(cancels, lambda: LinearProblem.deviance(problem, solution), lambda: problem.data.count * left)
