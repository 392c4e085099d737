"""Newton's method, for a data fit with a ridge penalty or none."""

from typing import Any, cast

import jax.numpy as jnp
import numpy as np

from jaxreg.core.lanes import join_outputs, lane_norm, split_outputs
from jaxreg.core.linalg import contract, divide, epsilon, inner, times_rows
from jaxreg.core.tree import Array, Node, Numeric
from jaxreg.penalties.base import Penalty
from jaxreg.solvers.base import State
from jaxreg.solvers.datafit import Point
from jaxreg.solvers.hessian import Hessian, inverted, symmetric_times
from jaxreg.solvers.prox_newton import Factors, Iterate, ProxNewton, Subproblem
from jaxreg.solvers.softmax_datafit import with_shift_pinned

_GRADIENT_RATIO = 0.03  # the Hessian is kept while each round shrinks the gradient to less than this share
_MAX_CURVATURE_RATIO = 10.0  # a BFGS update is skipped if the observed and predicted curvatures differ by more


class DampedNewton(ProxNewton):
    """For a `RowDataFit` with a `whitening`. It stores the inverse of the Hessian of the whitened columns.

    A new Hessian costs several passes over X, so quasi-Newton updates take its place while they converge quickly.
    """

    stores_hessian: bool = True

    def initial_factors(self, datafit: Any, penalty: Penalty, start: Point) -> Factors:
        """At the null model that Hessian is close to a multiple of the identity, so the first rounds need no other."""
        hessian = datafit.hessian(start)
        size = start.coef.size // len(datafit.scale)
        return _factors(hessian, jnp.eye(size, dtype=start.coef.dtype) / hessian.strength)

    def new_factors(self, datafit: Any, penalty: Penalty, point: Point, damping: Array, struggling: Numeric) -> Factors:
        hessian = datafit.hessian(point, damping)
        matrix = self.with_penalty(hessian.whitened_matrix(datafit.whitening, datafit.centre), penalty)
        if datafit.family.couples_outputs:
            matrix = with_shift_pinned(matrix, len(point.coef))
        is_flat = jnp.diagonal(matrix, axis1=1, axis2=2) <= epsilon(matrix) * hessian.strength[:, 0]
        return _factors(hessian, inverted(matrix, is_flat))

    def with_penalty(self, hessian: Array, penalty: Any) -> Array:
        return hessian

    def minimize(self, subproblem: Subproblem, state: State) -> tuple[Iterate, State, Array]:
        start, whitening = subproblem.start, cast(Any, subproblem.datafit).whitening.matrix
        whitened, last = contract("...kbp,kpq->...kbq", start.gradient, whitening), state.factors.factorisation
        gradient = whitened if whitened.ndim == whitening.ndim else join_outputs(whitened)
        inverse = last.updated(gradient)
        step = -symmetric_times(inverse, gradient)
        is_quick = (state.done | (lane_norm(gradient) < _GRADIENT_RATIO * lane_norm(last.gradient))).all()
        # Only true Newton steps reveal separation, so in the end any slow round renews the Hessian.
        waste = jnp.where(state.n_rounds >= 2 * self.hessian_cost, np.float32(self.hessian_cost), 0)
        factors = state.factors._with(
            factorisation=_Inverse(inverse, step, gradient),
            wasted_rounds=jnp.where(is_quick, 0, state.factors.wasted_rounds + waste),
        )
        step = split_outputs(step, whitening.shape[-1]).reshape(start.coef.shape)
        answer = start._with(coef=start.coef + times_rows(whitening, step))
        return answer, state._with(factors=factors), jnp.ones_like(state.n_steps)


class RidgeNewton(DampedNewton):
    """The same, for an `ElasticNet` whose `l1_ratio` is 0. The whitening must not mix the penalised columns."""

    def initial_factors(self, datafit: Any, penalty: Penalty, start: Point) -> Any:
        return ProxNewton.initial_factors(self, datafit, penalty, start)

    def with_penalty(self, hessian: Array, penalty: Any) -> Array:
        return hessian + penalty.weights()[1] * np.eye(hessian.shape[-1], dtype=hessian.dtype)

    def minimize(self, subproblem: Subproblem, state: State) -> tuple[Iterate, State, Array]:
        start = subproblem.start
        start = start._with(gradient=start.gradient + subproblem.penalty.slope(start.coef))
        return super().minimize(subproblem._replace(start=start), state)


class _Inverse(Node):
    """The inverse Hessian. The last step, and the gradient before it, are `(K, 1, m)`."""

    matrix: Array
    step: Array
    gradient: Array

    def updated(self, gradient: Array) -> Array:
        """By the BFGS formula, unless the curvature along the step is so unexpected that it may be rounding."""
        change = gradient - self.gradient
        seen, expected = inner(self.step, change), -inner(self.step, self.gradient)
        plausible = (seen > expected / _MAX_CURVATURE_RATIO) & (seen < expected * _MAX_CURVATURE_RATIO)
        step, image = divide(self.step, jnp.where(plausible, seen, 0)), symmetric_times(self.matrix, change)
        half = contract("kbi,kbj->kij", step, step * (seen + inner(change, image)) / 2 - image)
        return self.matrix + half + half.swapaxes(1, 2)


def _factors(hessian: Hessian, inverse: Array) -> Factors:
    """Of the Hessian itself, a step needs only what moves the intercept."""
    summary = Hessian(hessian.scale, hessian.coef_size, hessian.strength, hessian.unit_diagonal, hessian.centre)
    no_step = jnp.zeros_like(inverse[:, :1])
    return Factors(summary, _Inverse(inverse, no_step, no_step), np.array(0, np.float32))
