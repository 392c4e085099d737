"""Generalised linear models, and Cox's model, without a penalty."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular

from jaxreg.core.failure import Status, status_where
from jaxreg.core.linalg import contract, divide, epsilon, inner, whitener
from jaxreg.core.programs import compiled, forwarding, frozen
from jaxreg.core.tree import Array, index
from jaxreg.data.columns import Columns
from jaxreg.data.dataset import Dataset
from jaxreg.direct.triangular import inverse_roots, loses_digits
from jaxreg.families import as_family
from jaxreg.models.base import option
from jaxreg.models.inference import InferenceModel, InferenceProblem
from jaxreg.models.linear import Coefficients, make_datafit
from jaxreg.models.problem import Cost, Plan, Problem
from jaxreg.penalties.chosen import Chosen
from jaxreg.results import inference
from jaxreg.results.fit import Fit
from jaxreg.results.uncertain import Bread
from jaxreg.solvers.accuracy import Accuracy
from jaxreg.solvers.base import State
from jaxreg.solvers.damped_newton import DampedNewton
from jaxreg.solvers.hessian import inverted
from jaxreg.solvers.implicit import implicit_diff
from jaxreg.solvers.path import Objective, Settings, SolverResult
from jaxreg.solvers.row_hessian import Whitening
from jaxreg.solvers.softmax_datafit import with_shift_pinned

_HESSIAN_COST = 2.0, 4.0  # the least and most, in rounds of Newton's method
_COLUMNS_PER_ROUND = 25  # a Hessian costs as much as one round for each so many columns
_INFORMATION_EXPONENT = 0.6  # a column is dependent if its relative information is below epsilon to this power


class GLM(InferenceModel[inference.GLMFit]):
    """Minimise the deviance of `family`, with the inference of R's `glm`, or of `coxph` for "cox".

    Weights are taken as given, so they count trials or exposures. `cov_type` and `clusters` are those of `OLS`. A
    column that depends on earlier ones gets coefficient 0, and columns that separate the classes are an error.
    McCullagh and Nelder (1989), "Generalized Linear Models".

    >>> fit = jr.fit(jr.GLM("binomial"), X[:, :4], y + X[:, 9] > 1)
    >>> (fit.p_value < 0.01).tolist(), fit.interval(X[:5, :4]).shape
    ([True, True, False, False], (5, 2))
    """

    family: Any = dataclasses.field(default=as_family("gaussian"))
    intercept: bool = option(default=True)

    def __post_init__(self) -> None:
        vars(self)["family"] = as_family(self.family)
        super().__post_init__()

    def iterates(self, plan: Plan) -> bool:
        return True

    def check_plan(self, plan: Plan) -> None:
        if plan.solver is not None:
            raise ValueError("GLM is always fitted by Newton's method, so leave solver out")

    def cost(self, plan: Plan) -> Cost:
        n, p = plan.n, plan.p * plan.outputs
        copies = 0 if self.family.separable and plan.outputs == 1 else 6
        operations = plan.sets * plan.targets * (8 * n * p * p + 10 * p**3 + 1000 * n)
        shared = copies * n * p + self.sandwich_entries(plan)
        cost = Cost(6 * p * p, n + p, operations, 2 * p * p + n, shared, 6 * p * p + 20 * n, shares_work=False)
        return cost._replace(batches_targets=n * p < 1e5)

    def prepare(self, data: Dataset, plan: Plan) -> Any:
        columns = Columns.of(data.X, data.training, centred=self.centres, gram=True)
        matrix = inverse_roots(frozen(columns), columns.resolution(data))
        return columns._with(gram=None), Whitening(matrix, jax.vmap(loses_digits)(matrix))

    def make_problem(self, prepared: Any, data: Dataset, accuracy: Accuracy, plan: Plan) -> Problem:
        def datafit_on(whitening: Whitening) -> Any:
            kept = columns._with(inverse_scale=columns.inverse_scale * whitening.independent)
            return make_datafit(kept, jnp.ones_like(kept.centre)[:, None], self.family, data)._with(whitening=whitening)

        columns, whitening = prepared
        if not self.family.separable:
            whitening = _without_uninformative(frozen(datafit_on(whitening)))
        problem_type = MultinomialProblem if self.family.has_outputs else GLMProblem
        return problem_type(self, data, accuracy, plan, columns, datafit_on(whitening))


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


class GLMProblem(InferenceProblem):
    def last(self) -> Self:
        return self._with(columns=self.columns.last(), datafit=self.datafit.last())

    def solve(self, settings: Settings, start: Array | None) -> Coefficients:
        objective = self._objective()
        state = objective.solver.solve(objective.datafit, objective.penalty, objective.init_at(objective.null.point))
        return self._finish(objective, state)

    @forwarding
    def _objective(self) -> Objective:
        datafit, zero = frozen(self.datafit), jnp.zeros_like(self.datafit.noise)
        no_penalty = Chosen(zero, datafit.whitening.independent[:, None], zero)
        solver = DampedNewton(hessian_cost=float(np.clip(self.plan.p / _COLUMNS_PER_ROUND, *_HESSIAN_COST)))
        return Objective(solver, datafit, no_penalty, SolverResult.at(datafit.at_null()), frozen(self.accuracy))

    @compiled
    def _finish(self, objective: Objective, state: State) -> Coefficients:
        solved, family = objective.result(state), self.model.family
        unit, at_centre, fitted = implicit_diff(self.datafit, objective.penalty, solved.point, solved.lipschitz)
        coef = unit * self.datafit.exact.scale
        coef -= coef.mean(0) if family.has_outputs else 0
        at_origin, eta = self.measured_from_origin(coef, at_centre, fitted, self.columns.centre)
        df = self.datafit.whitening.independent.sum(-1, keepdims=True) * family.free_intercepts(self.datafit.y)
        status, n_steps, kkt = index((solved.status, solved.n_steps, solved.kkt), np.s_[..., 0])
        return Coefficients(status, self.outputs_last(coef), at_origin, df, eta, n_steps, kkt)

    def fit_type(self) -> type[inference.WaldFit]:
        return inference.GLMFit if self.model.family.separable else inference.CoxFit

    @property
    def basis(self) -> Array:
        """The whitened columns of the last training set, as combinations of the caller's."""
        return self.datafit.whitening.matrix[-1] * self.datafit.exact.scale[-1, 0, :, None]

    def _bread(self, eta: Array) -> Bread:
        datafit, total = self.datafit.last(), self.weights.sum()
        hessian = datafit.hessian_of(self.model.family.information(datafit.y, eta[None, None], datafit.weights))
        matrix = total * hessian.whitened_matrix(datafit.whitening, datafit.centre)[0]
        lower = jnp.linalg.cholesky(matrix + jnp.diag(~datafit.whitening.independent[0]))
        root = solve_triangular(lower, self.basis.T, lower=True).T
        centre = self.columns.centre[-1]
        centre = centre if hessian.centre is None else centre + divide(hessian.centre, datafit.exact.scale)[0, 0]
        return Bread(root, centre, self.model.has_intercept / (total * hessian.strength[0, 0, 0]))

    def summarise(self, solution: Coefficients, settings: Settings) -> Fit:
        (fields, shared), family, weights = self.own_fields(solution, settings), self.model.family, self.weights
        y, eta = family.arrange(self.data.y, weights), jnp.where(weights > 0, self._eta(solution, None)[0], 0)
        pearson = jnp.ones(()) if family.known_dispersion else family.residuals("pearson", y, eta, weights)
        return self.as_fit(fields | self.wald_fields(fields, self._bread(eta), eta, (pearson**2).sum()), shared)


class MultinomialProblem(GLMProblem):
    def fit_type(self) -> type[inference.WaldFit]:
        return inference.MultinomialFit

    def summarise(self, solution: Coefficients, settings: Settings) -> Fit:
        (fields, shared), model, data, weights = (
            self.own_fields(solution, settings),
            self.model,
            self.data,
            self.weights,
        )
        y, eta = model.family.arrange(data.y, weights)[:, 0], self._eta(solution, None)[:, 0]
        (gradient, information), classes = model.family.derivatives(y, eta, weights), len(y)
        rank = fields["df"] + model.has_intercept * (classes - 1)
        df_residual = data.count * (classes - 1) - rank

        # The covariance of the intercepts and whitened coefficients of all classes.
        columns = contract("pq,np->qn", self.basis, data.X.dense() - frozen(self.columns.centre[-1]))
        columns = jnp.pad(columns, ((1, 0), (0, 0)), constant_values=model.has_intercept)
        matrix = with_shift_pinned(information.gram(columns), classes)
        cov, n_clusters = inverted(matrix[None], jnp.diagonal(matrix)[None] == 0)[0], None
        if model.is_robust:
            meat, n_clusters = self.meat(information.scores(columns, gradient).T, df_residual / (classes - 1))
            cov = contract("ab,bc,cd->ad", cov, meat, cov)
        cov = cov.reshape(classes, len(columns), classes, -1)

        def in_units_of_x(origin: Array) -> Array:
            """With the intercept at `origin`, and each coefficient measured from its mean over the classes."""
            whitening, contrasts = self.basis, np.eye(classes, dtype=cov.dtype) - 1 / classes
            intercept = jnp.append(
                model.has_intercept, contract("p,pq->q", origin - frozen(self.columns.centre[-1]), whitening)
            )
            rows = jnp.concatenate([intercept[None], jnp.pad(whitening, ((0, 0), (1, 0)))])
            return contract("ia,ce,eafb,df,jb->icjd", rows, contrasts, cov, contrasts, rows)

        dependent = ~self.datafit.whitening.independent[-1]
        undefined, first = jnp.append(False, dependent)[:, None], int(not model.has_intercept)
        at_zero = jnp.where(undefined[..., None, None] | undefined, jnp.nan, in_units_of_x(-data.origin.sum(0)))[
            first:, :, first:
        ]
        variances = jnp.diagonal(at_zero.reshape(len(at_zero) * classes, -1)).reshape(-1, classes)
        fields |= self.tests(fields, variances, dependent, rank, df_residual, jnp.ones_like(rank))
        own = {"cov": at_zero, "cov_at_origin": in_units_of_x(0 * data.origin[0]), "n_clusters": n_clusters}
        # A class without rows has no finite intercept.
        status = jnp.maximum(shared["status"], status_where((inner(weights, y) == 0).any(), Status.UNBOUNDED))
        return self.as_fit(fields | own, shared | {"status": status})
