"""Accelerated proximal gradient on a quadratic plus a penalty, in every lane at once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxreg.core.flow import if_any
from jaxreg.core.linalg import divide, epsilon, totals
from jaxreg.core.tree import Array, Node, select
from jaxreg.penalties.base import Penalty
from jaxreg.solvers.preconditioner import LowRankPreconditioner

_MOMENTUM_DELAY = 5.0
_LOOK_AHEAD = 0.5  # take the gradient halfway to Nesterov's point: steps half as long again stay stable
_CAUTION = 0.9  # the Lipschitz estimate follows this share of the curvature that the steps meet
_DECAY, _GROWTH = 0.95, 1.4  # and changes by no more than this at a review, unless the objective rose
_PROBING_STEPS = 48  # after these the Lipschitz estimate stops falling: each overshoot costs a long run its momentum
STEPS_PER_REVIEW = 4  # reductions cost as much as a step, and on a GPU each test waits for the host


class Quadratic(NamedTuple):
    """A Hessian, as `scale * unit(scale * direction)`, where `unit` acts on columns of mean square 1."""

    unit: Callable[[Array], Array]
    scale: Array  # (K, 1, m)
    strength: Array  # (K, B, 1), the typical diagonal entry of `unit`
    preconditioner: LowRankPreconditioner | None

    def __call__(self, direction: Array) -> Array:
        return self.scale * self.unit(self.scale * direction)


class Iterate(Node):
    coef: Array
    gradient: Array  # of the quadratic
    subgradient: Array  # of the penalty

    def kkt_residuals(self, penalty: Penalty, scale: Array) -> Array:
        """How far each unit column is from optimal."""
        return jnp.abs(penalty.residual(self.coef, self.gradient, self.subgradient)) * (1 / scale)


class _Run(Node):
    best: Iterate
    penalty_value: Array
    move: Array
    gradient_move: Array
    momentum_age: Array
    lipschitz: Array
    done: Array
    steps: Array


def fista(
    hessian: Quadratic,
    penalty: Penalty,
    start: Iterate,
    lipschitz: Array,
    tolerance: Array,
    noise: Array,
    max_steps: Array,
) -> tuple[Iterate, Array, Array, Array]:
    """Step until the violation is within `tolerance`. Returns the iterate, the Lipschitz estimate, the violation
    that rounding alone leaves, given the `noise` of the loss, and the step count.

    `lipschitz` is each lane's inverse step size on unit columns. It follows the curvature that the steps meet.
    """
    scale, preconditioner, eps = hessian.scale, hessian.preconditioner, epsilon(start.coef)
    metric = penalty.pool(scale**2)
    size, kkt_residual = totals([start.coef**2 * metric], [start.kkt_residuals(penalty, scale)])
    floor = eps * (noise + jnp.maximum(lipschitz, 1) * hessian.strength * jnp.sqrt(size))
    tolerance, rounding = jnp.maximum(tolerance, floor), (4 * eps) ** 2 * size

    def steps_then_review(run: _Run) -> _Run:
        inverse_step = run.lipschitz * hessian.strength * metric
        step = 1 / (run.lipschitz * hessian.strength) * (1 / metric)
        if preconditioner is not None:
            mobility = jnp.where(penalty.moving(run.best.coef), step * scale, 0)
            response = preconditioner.response(mobility * scale, hessian.strength)

        def take_step(turn: Array, state: tuple[Any, ...]) -> tuple[Any, ...]:
            at, move, gradient_move, _, _ = state
            age = run.momentum_age + turn.astype(step.dtype)
            momentum = age / (age + _MOMENTUM_DELAY)
            move, gradient_move = select(age > 0, (move, gradient_move), (0, 0))  # they may hold an overflow
            used = at.gradient + _LOOK_AHEAD * momentum * gradient_move
            if preconditioner is not None:
                plain = used
                used = if_any(
                    preconditioner.present,
                    lambda: plain - scale * preconditioner.push_back(response, mobility * (plain + at.subgradient)),
                    lambda: plain,
                )
            point = at.coef + momentum * move - step * used
            coef = penalty.prox(point, step, at.coef)
            probe = coef - at.coef - _LOOK_AHEAD * momentum * move
            gradient_move = hessian(coef - at.coef)
            following = Iterate(coef, at.gradient + gradient_move, (point - coef) * inverse_step)
            return following, coef - at.coef, gradient_move, used, probe

        state = (run.best, run.move, run.gradient_move, run.best.gradient, run.move)
        at, move, gradient_move, used, probe = lax.fori_loop(0, STEPS_PER_REVIEW, take_step, state)

        value = penalty.value(at.coef)
        curvature = jnp.where(move != 0, at.gradient - used, 0)
        climb = (at.gradient + run.best.gradient) * (at.coef - run.best.coef)
        sums = climb, probe**2 * inverse_step, curvature**2 * step, (used + at.subgradient) * move
        climb, length, curvature, uphill, kkt_residual = totals(sums, [at.kkt_residuals(penalty, scale)])
        rise = climb / 2 + value - run.penalty_value
        worse = ~(rise <= 16 * eps * jnp.abs(value))
        met = jnp.sqrt(divide(curvature, length))
        above_rounding = length > rounding * run.lipschitz * hessian.strength
        # Without convexity, too long a step can flip a coefficient on and off for ever.
        worse |= jnp.logical_not(penalty.is_convex) & (rise >= 0) & (kkt_residual > tolerance) & above_rounding
        change = jnp.where(above_rounding, jnp.clip(_CAUTION * met, _DECAY, _GROWTH), 1)
        change = jnp.where(worse & (run.momentum_age == 0), jnp.fmax(change, 2), change)
        least = jnp.maximum(jnp.where(penalty.is_convex, 0.02, 1), run.lipschitz * (run.steps >= _PROBING_STEPS))
        restart = worse | run.done | (uphill > 0)
        best, value = select(worse | run.done, (run.best, run.penalty_value), (at, value))
        age = jnp.where(restart, 0, run.momentum_age + STEPS_PER_REVIEW)
        lipschitz = jnp.where(run.done, run.lipschitz, jnp.maximum(run.lipschitz * change, least))
        done = run.done | (~worse & (kkt_residual <= tolerance)) | ~jnp.isfinite(lipschitz)
        return _Run(best, value, move, gradient_move, age, lipschitz, done, run.steps + STEPS_PER_REVIEW)

    still = jnp.zeros_like(start.coef)
    done = ~(kkt_residual > tolerance)
    run = _Run(start, penalty.value(start.coef), still, still, jnp.zeros_like(lipschitz), lipschitz, done, 0)
    run = lax.while_loop(lambda run: ~run.done.all() & (run.steps < max_steps), steps_then_review, run)
    return run.best, run.lipschitz, floor, run.steps
