"""Accelerated proximal gradient on a quadratic plus a penalty, in every lane at once."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxreg.core.flow import if_any
from jaxreg.core.linalg import divide, epsilon, inner, largest
from jaxreg.core.tree import Array, Node, select
from jaxreg.penalties.base import Penalty
from jaxreg.solvers.spikes import Spikes

STEPS_PER_REVIEW = 4  # reductions cost as much as a step, and on a GPU each test waits for the host


class Quadratic(NamedTuple):
    """A Hessian, as `spread * unit(spread * direction)`, where `unit` acts on columns of mean square 1."""

    unit: Callable[[Array], Array]
    spread: Array  # (K, 1, m)
    strength: Array  # (K, B, 1), the typical diagonal entry of `unit`
    spikes: Spikes | None

    def __call__(self, direction: Array) -> Array:
        return self.spread * self.unit(self.spread * direction)


class Iterate(Node):
    coef: Array
    gradient: Array  # of the quadratic
    subgradient: Array  # of the penalty

    def violation(self, penalty: Penalty, spread: Array) -> Array:
        return largest(penalty.residual(self.coef, self.gradient, self.subgradient) / spread)


class _Run(Node):
    best: Iterate
    penalty_value: Array
    move: Array
    gradient_move: Array
    momentum_age: Array
    stiffness: Array
    done: Array
    steps: Array


def descend(
    hessian: Quadratic, penalty: Penalty, start: Iterate, stiffness: Array, tolerance: Array, max_steps: Array
) -> tuple[Iterate, Array, Array]:
    """Step until the violation is within `tolerance`. Returns the iterate, the stiffness and the step count.

    `stiffness` is each lane's inverse step size on unit columns. It follows the curvature that the steps meet.
    """
    spread, spikes, eps = hessian.spread, hessian.spikes, epsilon(start.coef)
    metric = penalty.pool(spread**2)
    pairs = None if spikes is None else spikes.pairs()
    rounding = (4 * eps) ** 2 * inner(start.coef * metric, start.coef)

    def steps_then_review(run: _Run) -> _Run:
        step = 1 / (run.stiffness * hessian.strength) * (1 / metric)
        if spikes is not None:
            mobility = jnp.where(penalty.moving(run.best.coef), step * spread, 0)
            response = spikes.response(pairs, mobility * spread, hessian.strength)

        def take_step(turn: Array, state: tuple[Iterate, Array, Array, Array]) -> tuple[Iterate, Array, Array, Array]:
            at, move, gradient_move, _ = state
            age = run.momentum_age + turn.astype(step.dtype)
            momentum = age / (age + 1.5)
            used = at.gradient + momentum * gradient_move
            if spikes is not None:
                plain = used
                used = if_any(
                    spikes.present,
                    lambda: plain - spread * spikes.push_back(response, mobility * (plain + at.subgradient)),
                    lambda: plain,
                )
            point = at.coef + momentum * move - step * used
            coef = penalty.prox(point, step, at.coef)
            gradient_move = hessian(coef - at.coef)
            following = Iterate(coef, at.gradient + gradient_move, (point - coef) / step)
            return following, coef - at.coef, gradient_move, used

        state = (run.best, run.move, run.gradient_move, run.best.gradient)
        at, move, gradient_move, used = lax.fori_loop(0, STEPS_PER_REVIEW, take_step, state)

        value = penalty.value(at.coef)
        rise = inner(at.gradient + run.best.gradient, at.coef - run.best.coef) / 2 + value - run.penalty_value
        worse = ~(rise <= 16 * eps * jnp.abs(value))
        pushed = used + at.subgradient
        length = inner(step * pushed, pushed)
        bend = jnp.where(penalty.moving(at.coef), at.gradient - used, 0)
        met = jnp.sqrt(divide(inner(step * bend, bend), length))
        above_rounding = length > rounding * run.stiffness * hessian.strength
        change = jnp.where(above_rounding, jnp.clip(1.3 * met, 0.93, 4), 1)
        change = jnp.where(worse & (run.momentum_age == 0), jnp.fmax(change, 2), change)
        restart = worse | run.done | (inner(pushed, move) > 0)
        best, value = select(worse | run.done, (run.best, run.penalty_value), (at, value))
        age = jnp.where(restart, 0, run.momentum_age + STEPS_PER_REVIEW)
        stiffness = jnp.where(run.done, run.stiffness, jnp.maximum(run.stiffness * change, penalty.least_stiffness))
        done = ~(best.violation(penalty, spread) > tolerance) | ~jnp.isfinite(stiffness)
        move, gradient_move = select(jnp.isfinite(rise), (move, gradient_move), (0, 0))
        return _Run(best, value, move, gradient_move, age, stiffness, done, run.steps + STEPS_PER_REVIEW)

    still = jnp.zeros_like(start.coef)
    done = ~(start.violation(penalty, spread) > tolerance)
    run = _Run(start, penalty.value(start.coef), still, still, jnp.zeros_like(stiffness), stiffness, done, 0)
    run = lax.while_loop(lambda run: ~run.done.all() & (run.steps < max_steps), steps_then_review, run)
    return run.best, run.stiffness, run.steps
