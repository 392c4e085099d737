"""Newton's method, for a data fit without a penalty."""

import jax.numpy as jnp

from jaxreg.core.linalg import epsilon
from jaxreg.core.tree import Array
from jaxreg.penalties.base import Penalty
from jaxreg.solvers.base import State
from jaxreg.solvers.hessian import Hessian, inverted, symmetric_times
from jaxreg.solvers.prox_newton import Iterate, ProxNewton, Subproblem
from jaxreg.solvers.softmax_datafit import with_shift_pinned


class DampedNewton(ProxNewton):
    """Each quadratic model is minimised by one product with the inverse Hessian. Columns of zeros stay at 0."""

    stores_hessian: bool = True

    def factorise(self, hessian: Hessian, penalty: Penalty, coef: Array) -> Array:
        matrix = hessian.unit_matrix(coef.dtype)
        if coef.ndim > hessian.scale.ndim:
            matrix = with_shift_pinned(matrix, len(coef))
        return inverted(matrix, jnp.diagonal(matrix, axis1=1, axis2=2) <= epsilon(matrix) * hessian.strength[:, 0])

    def minimize(self, subproblem: Subproblem, state: State) -> tuple[Iterate, State, Array]:
        start, scale = subproblem.start, subproblem.hessian.scale
        step = symmetric_times(state.factors.factorisation, start.gradient / scale) / scale
        return start._with(coef=start.coef - step), state, jnp.ones_like(state.n_steps)
