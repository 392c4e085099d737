"""Linear systems on the coefficients that are free to move, for Newton steps and for derivatives.

A solution is a fixed point of `prox(coef - step * gradient)`. With J the Jacobian of `prox` and H the
Hessian, both scaled by the root of the step, small changes obey `(I - J + J H) change = push`. Writing
`change = push + J w` makes the system in w symmetric, and confines it to the range of J: the active set.
"""

from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax

from jaxreg.core.flow import several_turns
from jaxreg.core.lanes import lane_max, lane_norm, lane_sum
from jaxreg.core.linalg import divide, epsilon
from jaxreg.core.tree import Array, Index, Numeric, select
from jaxreg.penalties.base import Penalty
from jaxreg.solvers.hessian import Hessian, LinearMap
from jaxreg.solvers.prox_newton import Iterate

_BACKTRACKS = 8


def conjugate_gradient(
    operator: LinearMap, target: Array, diagonal: Numeric, goal: Numeric, max_steps: Index
) -> tuple[Array, Array, Array]:
    """Solve in every lane until the residual's norm is at most `goal`. Returns that norm too, and the steps.

    `diagonal` preconditions the operator, and weights the norm. `target` should have norm 1.
    """

    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        solution, residual, direction, size, steps = state
        image = operator(direction)
        length = jnp.where(size > goal**2, divide(size, jnp.abs(lane_sum(direction * image))), 0)
        residual = residual - length * image
        new_size = lane_sum(residual**2 / diagonal)
        following = residual / diagonal + jnp.where(length > 0, divide(new_size, size), 0) * direction
        return solution + length * direction, residual, following, new_size, steps + 1

    start = (jnp.zeros_like(target), target, target / diagonal, lane_sum(target**2 / diagonal), 0)
    solution, _, _, size, steps = lax.while_loop(
        lambda s: (s[3] > goal**2).any() & (s[4] < max_steps), several_turns(advance), cast(Any, start)
    )
    return solution, jnp.sqrt(size), steps


class ActiveSystem(NamedTuple):
    jacobian: LinearMap
    hessian: LinearMap
    scale: Array
    diagonal: Array
    max_steps: Array

    @classmethod
    def at(cls, hessian: Hessian, penalty: Penalty, point: Array, step: Array, coef: Array) -> ActiveSystem:
        """The system where `scaled_prox(point, step)` is `coef`."""
        scale = jnp.sqrt(step)
        _, linear = jax.linearize(lambda point: penalty.scaled_prox(point, step, coef), point)

        def jacobian(v: Array) -> Array:
            return linear(scale * v) / scale

        diagonal = jnp.ones((), coef.dtype)
        if not penalty.screens:
            # One step serves columns of every scale. Where J averages neighbours, their curvatures are averaged too.
            own = step * hessian.strength * hessian.scale**2 + jnp.zeros_like(coef)
            averaged = jnp.abs(jacobian(own))
            diagonal = jnp.where(averaged > epsilon(coef) * own, averaged, 1)
        max_steps = 10 * lane_sum(coef != 0).max() + 100
        return cls(jacobian, lambda v: scale * hessian(scale * v), scale, diagonal, max_steps)

    def solve_active(self, force: Array, reduction: Array) -> tuple[Array, Array, Array]:
        """`J w` where `(J - J J + J H J) w = J force`; also whether it was reached, and the steps."""
        # Duplicated columns make the system singular. This much ridge picks the least-norm answer.
        ridge = (1e-11 if force.dtype == jnp.float64 else 1e-6) * self.diagonal

        def operator(w: Array) -> Array:
            moved = self.jacobian(w)
            return self.jacobian(self.hessian(moved) + (w - moved) + ridge * moved)

        target = self.jacobian(force)
        size = lane_norm(target / jnp.sqrt(self.diagonal))
        w, left, steps = conjugate_gradient(operator, divide(target, size), self.diagonal, reduction, self.max_steps)
        return size * self.jacobian(w), left <= 1e3 * reduction, steps


def newton_step(
    hessian: Hessian, penalty: Penalty, at: Iterate, step: Array, reduction: Array, wanted: Array
) -> tuple[Iterate, Array]:
    """Jump towards the optimum on the current active set, in the `wanted` lanes, if that lowers the objective."""
    residual = penalty.residual(at.coef, at.gradient, at.subgradient)
    point = at.coef + step * (residual - at.gradient)
    system = ActiveSystem.at(hessian, penalty, point, step, at.coef)
    change, _, steps = system.solve_active(jnp.where(wanted, -system.scale * residual, 0), reduction)
    change = system.scale * change
    point_change = change - step * (residual + hessian(change))
    to_zero = -lane_max(jnp.where(at.coef * change < 0, at.coef / change, -1))
    value = penalty.lane_value(at.coef)

    def attempt(state: tuple[Iterate, Array, Array, Array]) -> tuple[Iterate, Array, Array, Array]:
        best, length, searching, turn = state
        moved = point + length * point_change
        coef = penalty.scaled_prox(moved, step, at.coef)
        gradient_move = hessian(coef - at.coef)
        rise = lane_sum((at.gradient + gradient_move / 2) * (coef - at.coef)) + penalty.lane_value(coef) - value
        better = searching & (rise <= 16 * epsilon(value) * jnp.abs(value))
        best = select(better, Iterate(coef, at.gradient + gradient_move, (moved - coef) / step), best)
        # Near-duplicate columns give a huge step, which is useful up to where one of them reaches 0.
        length = jnp.where(turn == 1, jnp.minimum(to_zero * (1 + 1e-6), length / 4), length / 4)
        return best, length, searching & ~better, turn + 1

    state = (at, jnp.ones_like(value), wanted, 0)
    best, _, _, turns = lax.while_loop(lambda s: s[2].any() & (s[3] < _BACKTRACKS), cast(Any, attempt), state)
    return best, steps + turns
