"""Accelerated proximal gradient on a quadratic plus a penalty, in every lane at once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxreg.core.flow import if_any
from jaxreg.core.linalg import divide, epsilon, totals
from jaxreg.core.tree import Array, Node, select
from jaxreg.penalties.base import Penalty
from jaxreg.solvers.spikes import Spikes

_MOMENTUM_DELAY = 5.0
_LOOK_AHEAD = 0.5  # take the gradient halfway to Nesterov's point: steps half as long again stay stable
_CAUTION = 0.9  # the stiffness follows this share of the curvature that the steps meet
_DECAY, _GROWTH = 0.95, 1.4  # and changes by no more than this at a review, unless the objective rose
_PROBING_STEPS = 48  # after these the stiffness stops falling: each overshoot costs a long run its momentum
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

    def violations(self, penalty: Penalty, spread: Array) -> Array:
        """How far each unit column is from optimal."""
        return jnp.abs(penalty.residual(self.coef, self.gradient, self.subgradient)) * (1 / spread)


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
    hessian: Quadratic,
    penalty: Penalty,
    start: Iterate,
    stiffness: Array,
    tolerance: Array,
    noise: Array,
    max_steps: Array,
) -> tuple[Iterate, Array, Array, Array]:
    """Step until the violation is within `tolerance`. Returns the iterate, the stiffness, the violation
    that rounding alone leaves, given the `noise` of the loss, and the step count.

    `stiffness` is each lane's inverse step size on unit columns. It follows the curvature that the steps meet.
    """
    spread, spikes, eps = hessian.spread, hessian.spikes, epsilon(start.coef)
    metric = penalty.pool(spread**2)
    size, violation = totals([start.coef**2 * metric], [start.violations(penalty, spread)])
    floor = eps * (noise + jnp.maximum(stiffness, 1) * hessian.strength * jnp.sqrt(size))
    tolerance, rounding = jnp.maximum(tolerance, floor), (4 * eps) ** 2 * size

    def steps_then_review(run: _Run) -> _Run:
        inverse_step = run.stiffness * hessian.strength * metric
        step = 1 / (run.stiffness * hessian.strength) * (1 / metric)
        if spikes is not None:
            mobility = jnp.where(penalty.moving(run.best.coef), step * spread, 0)
            response = spikes.response(mobility * spread, hessian.strength)

        def take_step(turn: Array, state: tuple[Any, ...]) -> tuple[Any, ...]:
            at, move, gradient_move, _, _ = state
            age = run.momentum_age + turn.astype(step.dtype)
            momentum = age / (age + _MOMENTUM_DELAY)
            move, gradient_move = select(age > 0, (move, gradient_move), (0, 0))  # they may hold an overflow
            used = at.gradient + _LOOK_AHEAD * momentum * gradient_move
            if spikes is not None:
                plain = used
                used = if_any(
                    spikes.present,
                    lambda: plain - spread * spikes.push_back(response, mobility * (plain + at.subgradient)),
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
        bend = jnp.where(move != 0, at.gradient - used, 0)
        climb = (at.gradient + run.best.gradient) * (at.coef - run.best.coef)
        sums = climb, probe**2 * inverse_step, bend**2 * step, (used + at.subgradient) * move
        climb, length, bend, uphill, violation = totals(sums, [at.violations(penalty, spread)])
        rise = climb / 2 + value - run.penalty_value
        worse = ~(rise <= 16 * eps * jnp.abs(value))
        met = jnp.sqrt(divide(bend, length))
        above_rounding = length > rounding * run.stiffness * hessian.strength
        # Without convexity, too long a step can flip a coefficient on and off for ever.
        worse |= jnp.logical_not(penalty.is_convex) & (rise >= 0) & (violation > tolerance) & above_rounding
        change = jnp.where(above_rounding, jnp.clip(_CAUTION * met, _DECAY, _GROWTH), 1)
        change = jnp.where(worse & (run.momentum_age == 0), jnp.fmax(change, 2), change)
        least = jnp.maximum(jnp.where(penalty.is_convex, 0.02, 1), run.stiffness * (run.steps >= _PROBING_STEPS))
        restart = worse | run.done | (uphill > 0)
        best, value = select(worse | run.done, (run.best, run.penalty_value), (at, value))
        age = jnp.where(restart, 0, run.momentum_age + STEPS_PER_REVIEW)
        stiffness = jnp.where(run.done, run.stiffness, jnp.maximum(run.stiffness * change, least))
        done = run.done | (~worse & (violation <= tolerance)) | ~jnp.isfinite(stiffness)
        return _Run(best, value, move, gradient_move, age, stiffness, done, run.steps + STEPS_PER_REVIEW)

    still = jnp.zeros_like(start.coef)
    done = ~(violation > tolerance)
    run = _Run(start, penalty.value(start.coef), still, still, jnp.zeros_like(stiffness), stiffness, done, 0)
    run = lax.while_loop(lambda run: ~run.done.all() & (run.steps < max_steps), steps_then_review, run)
    return run.best, run.stiffness, floor, run.steps
