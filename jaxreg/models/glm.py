"""Generalised linear models, and Cox's model, without a penalty."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxreg.core.failure import Status, status_where
from jaxreg.core.linalg import contract, inner
from jaxreg.core.programs import compiled, forwarding, frozen
from jaxreg.core.tree import Array
from jaxreg.data.columns import Columns
from jaxreg.data.dataset import Dataset
from jaxreg.families import as_family
from jaxreg.models.base import option
from jaxreg.models.likelihood import LikelihoodModel, LikelihoodProblem, whitening_of
from jaxreg.models.linear import Coefficients
from jaxreg.models.problem import Plan, Problem, lanes
from jaxreg.penalties.chosen import Chosen
from jaxreg.results import inference
from jaxreg.results.fit import Fit
from jaxreg.solvers.accuracy import Accuracy
from jaxreg.solvers.base import State
from jaxreg.solvers.damped_newton import DampedNewton
from jaxreg.solvers.hessian import inverted
from jaxreg.solvers.path import Objective, Settings, SolverResult
from jaxreg.solvers.softmax_datafit import with_shift_pinned


class GLM(LikelihoodModel[inference.GLMFit]):
    """Minimise the deviance of `family`, with the inference of R's `glm`, or of `coxph` for "cox".

    Weights are taken as given, so they count trials or exposures. A column that depends on earlier ones gets
    coefficient 0, and columns that separate the classes are an error.

    Args:
        family: The loss: a name such as "binomial", or one of `jr.families`.
        cov_type: "classical", or "HC0" to "HC3" for standard errors that are robust to unequal variances.
        clusters: A label for each row, or a column's name. Standard errors then allow for correlation within clusters.
        intercept: Whether to fit an intercept.

    References:
        McCullagh and Nelder (1989), "Generalized Linear Models".

    Examples:
        >>> fit = jr.fit(jr.GLM("binomial"), X[:, :4], y + X[:, 9] > 1)
        >>> (fit.p_value < 0.01).tolist(), fit.interval(X[:5, :4]).shape
        ([True, True, False, False], (5, 2))
    """

    family: Any = dataclasses.field(default=as_family("gaussian"))
    intercept: bool = option(default=True)

    def prepare(self, data: Dataset, plan: Plan) -> Any:
        columns = Columns.of(data.X, data.training, centred=self.centres, gram=True)
        return columns._with(gram=None), whitening_of(columns, data)

    def make_problem(self, prepared: Any, data: Dataset, accuracy: Accuracy, plan: Plan) -> Problem:
        columns, whitening = prepared
        datafit = self.make_datafit(columns, self.informative(columns, whitening, data), data)
        problem_type = MultinomialProblem if self.family.has_outputs else GLMProblem
        return problem_type(self, data, accuracy, plan, columns, datafit)


class GLMProblem(LikelihoodProblem):
    def solve(self, settings: Settings, start: Array | None) -> Coefficients:
        objective = self._objective()
        return self._finish(objective, objective.solve(objective.init_at(objective.null.point)), lanes(settings))

    @forwarding
    def _objective(self) -> Objective:
        datafit, zero = frozen(self.datafit), jnp.zeros_like(self.datafit.noise)
        no_penalty = Chosen(zero, datafit.whitening.independent[:, None], zero)
        solver = DampedNewton(hessian_cost=self.hessian_cost)
        return Objective(solver, datafit, no_penalty, SolverResult.at(datafit.at_null()), frozen(self.accuracy))

    @compiled
    def _finish(self, objective: Objective, state: State, points: int) -> Coefficients:
        return self.coefficients(objective.result(state), objective.penalty).repeated(points)

    def fit_type(self) -> type[inference.WaldFit]:
        return inference.GLMFit if self.model.family.separable else inference.CoxFit

    def summarise(self, solution: Coefficients, settings: Settings) -> Fit:
        (fields, shared), (eta, pearson) = self.own_fields(solution, settings), self.eta_and_pearson_squares(solution)
        return self.as_fit(fields | self.wald_fields(fields, self.bread(eta), eta, pearson), shared)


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
        columns = contract("pq,np->qn", self.whitening_of_x, data.X.dense() - frozen(self.columns.centre[-1]))
        columns = jnp.pad(columns, ((1, 0), (0, 0)), constant_values=model.has_intercept)
        matrix = with_shift_pinned(information.gram(columns), classes)
        cov, n_clusters = inverted(matrix[None], jnp.diagonal(matrix)[None] == 0)[0], None
        if model.is_robust:
            meat, n_clusters = self.meat(information.scores(columns, gradient).T, df_residual / (classes - 1))
            cov = contract("ab,bc,cd->ad", cov, meat, cov)
        cov = cov.reshape(classes, len(columns), classes, -1)

        def in_units_of_x(origin: Array) -> Array:
            """With the intercept at `origin`, and each coefficient measured from its mean over the classes."""
            whitening, contrasts = self.whitening_of_x, np.eye(classes, dtype=cov.dtype) - 1 / classes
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
