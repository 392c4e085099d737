"""What `GLM` and `GAM` share: a family's loss on whitened columns, Newton's method, and the inverse information."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular

from jaxreg.core.linalg import divide, epsilon, whitener
from jaxreg.core.programs import frozen
from jaxreg.core.tree import Array, Numeric, index
from jaxreg.data.columns import Columns
from jaxreg.data.dataset import Dataset
from jaxreg.direct.triangular import inverse_roots, loses_digits
from jaxreg.families import as_family
from jaxreg.models.inference import InferenceModel, InferenceProblem
from jaxreg.models.linear import Coefficients, make_datafit
from jaxreg.models.problem import Cost, Plan
from jaxreg.penalties.base import Penalty
from jaxreg.results.fit import Fit
from jaxreg.results.uncertain import Bread
from jaxreg.solvers.implicit import implicit_diff
from jaxreg.solvers.path import SolverResult
from jaxreg.solvers.row_hessian import Whitening

_HESSIAN_COST = 2.0, 4.0  # the least and most, in rounds of Newton's method
_COLUMNS_PER_ROUND = 25  # a Hessian costs as much as one round for each so many columns
_INFORMATION_EXPONENT = 0.6  # a column is dependent if its relative information is below epsilon to this power


class LikelihoodModel[FitType: Fit](InferenceModel[FitType]):
    takes_start = False

    def __post_init__(self) -> None:
        vars(self)["family"] = as_family(self.family)
        super().__post_init__()

    def iterates(self, plan: Plan) -> bool:
        return True

    def check_plan(self, plan: Plan) -> None:
        if plan.solver is not None:
            raise ValueError(f"{type(self).__name__} is always fitted by Newton's method, so leave solver out")

    def cost(self, plan: Plan) -> Cost:
        n, p = plan.n, plan.p * plan.outputs
        copies = 0 if self.family.separable and plan.outputs == 1 else 6
        operations = plan.sets * plan.targets * (8 * n * p * p + 10 * p**3 + 1000 * n)
        shared = copies * n * p + self.sandwich_entries(plan)
        cost = Cost(6 * p * p, n + p, operations, 2 * p * p + n, shared, 6 * p * p + 20 * n, shares_work=False)
        return cost._replace(batches_targets=n * p < 1e5)

    def make_datafit(self, columns: Columns, whitening: Whitening, data: Dataset) -> Any:
        """On the rows, with only the columns that the `whitening` keeps."""
        kept = columns._with(gram=None, inverse_scale=columns.inverse_scale * whitening.independent)
        return make_datafit(kept, jnp.ones_like(kept.centre)[:, None], self.family, data)._with(whitening=whitening)

    def informative(self, columns: Columns, whitening: Whitening, data: Dataset) -> Whitening:
        """Without the columns that the family's loss cannot tell from earlier ones."""
        if self.family.separable:
            return whitening
        return _without_uninformative(frozen(self.make_datafit(columns, whitening, data)))


def whitening_of(columns: Columns, data: Dataset) -> Whitening:
    matrix = inverse_roots(frozen(columns), columns.resolution(data))
    return Whitening(matrix, jax.vmap(loses_digits)(matrix))


def _without_uninformative(datafit: Any) -> Whitening:
    """Drop the columns that are collinear within every risk set, such as one that is constant within strata."""
    whitening, hessian = datafit.whitening, datafit.hessian(datafit.at_null())
    information = hessian.whitened_matrix(whitening, datafit.centre)
    least = epsilon(information) ** _INFORMATION_EXPONENT * hessian.strength[:, 0]
    tolerance = divide(least, jnp.diagonal(information, axis1=1, axis2=2))
    dropped = whitening.independent & (jnp.diagonal(whitener(information, tolerance), axis1=1, axis2=2) == 0)

    def eliminate(j: Array, matrix: Array) -> Array:
        """Combination j is subtracted from the later ones, so that none has a coefficient on column j."""
        ratios = divide(matrix[:, j], matrix[:, j, j, None])
        cleared = matrix - matrix[:, :, j, None] * ratios[:, None]
        is_j = jnp.arange(len(ratios[0])) == j
        return jnp.where(dropped[:, j, None, None], jnp.where(is_j | is_j[:, None], 0, cleared), matrix)

    return whitening._with(matrix=lax.fori_loop(0, dropped.shape[-1], eliminate, whitening.matrix))


class LikelihoodProblem(InferenceProblem):
    def last(self) -> Self:
        return self._with(columns=self.columns.last(), datafit=self.datafit.last())

    @property
    def hessian_cost(self) -> float:
        return float(np.clip(self.data.X.shape[1] / _COLUMNS_PER_ROUND, *_HESSIAN_COST))

    def coefficients(self, solved: SolverResult, penalty: Penalty) -> Coefficients:
        family = self.model.family
        unit, at_centre, fitted = implicit_diff(self.datafit, penalty, solved.point, solved.lipschitz)
        coef = unit * self.datafit.exact.scale
        coef -= coef.mean(0) if family.has_outputs else 0
        at_origin, eta = self.measured_from_origin(coef, at_centre, fitted, self.columns.centre)
        df = self.datafit.whitening.independent.sum(-1, keepdims=True) * family.free_intercepts(self.datafit.y)
        status, n_steps, kkt = index((solved.status, solved.n_steps, solved.kkt), np.s_[..., 0])
        return Coefficients(status, self.outputs_last(coef), at_origin, df, eta, n_steps, kkt)

    @property
    def whitening_of_x(self) -> Array:
        """The whitened columns of the last training set, as combinations of the caller's."""
        return self.datafit.whitening.matrix[-1] * self.datafit.exact.scale[-1, 0, :, None]

    def bread(self, eta: Array, ridge: Numeric = 0) -> Bread:
        """`ridge (p,)` is the curvature that a penalty adds on the whitened columns."""
        datafit, total = self.datafit.last(), self.weights.sum()
        hessian = datafit.hessian_of(self.model.family.information(datafit.y, eta[None, None], datafit.weights))
        matrix = total * hessian.whitened_matrix(datafit.whitening, datafit.centre)[0]
        lower = jnp.linalg.cholesky(matrix + jnp.diag(total * ridge + ~datafit.whitening.independent[0]))
        root = solve_triangular(lower, self.whitening_of_x.T, lower=True).T
        centre = self.columns.centre[-1]
        centre = centre if hessian.centre is None else centre + divide(hessian.centre, datafit.exact.scale)[0, 0]
        return Bread(root, centre, self.model.has_intercept / (total * hessian.strength[0, 0, 0]))

    def eta_and_pearson_squares(self, solution: Coefficients) -> tuple[Array, Array]:
        """At the first point. The second is 1 if the dispersion is known."""
        family, weights = self.model.family, self.weights
        y, eta = family.arrange(self.data.y, weights), jnp.where(weights > 0, self._eta(solution, None)[0], 0)
        pearson = jnp.ones(()) if family.known_dispersion else family.residuals("pearson", y, eta, weights)
        return eta, (pearson**2).sum()
