"""Accelerated proximal gradient on a quadratic plus a penalty, in every lane at once."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.flow import batch_max, if_any_on_cpu, several_turns
from jaxreg.core.lanes import lane_totals
from jaxreg.core.linalg import divide, epsilon
from jaxreg.core.tree import Array, Index, Node, present, select
from jaxreg.solvers.base import StepSizes
from jaxreg.solvers.prox_newton import Iterate, Subproblem

_MOMENTUM_DELAY = 5.0
_LOOK_AHEAD = 0.5  # take the gradient halfway to Nesterov's point: steps half as long again stay stable
_CAUTION = 0.9  # the Lipschitz estimate follows this share of the curvature that the steps meet
_DECAY, _GROWTH = 0.95, 1.4  # and changes by no more than this at a review, unless the objective rose
_LEAST_LIPSCHITZ = 0.02
_PROBING_STEPS = 48  # after these the estimate stops falling: each overshoot costs a long run its momentum
_STEPS_PER_REVIEW = 4  # its reductions cost as much as a step


class _Step(NamedTuple):
    coef: Array
    gradient: Array
    move: Array
    gradient_move: Array
    earlier_move: Array
    used_gradient: Array  # the one that the step followed
    subgradient: Array | None  # only the preconditioner needs it at every step


class _Run(Node):
    best: Iterate
    penalty_value: Array
    move: Array
    gradient_move: Array
    momentum_age: Array
    lipschitz: Array
    done: Array
    steps: Array  # in each lane
    count: Index


def fista(subproblem: Subproblem, step_sizes: StepSizes) -> tuple[Iterate, StepSizes, Array]:
    """Returns the iterate, the step sizes with a new Lipschitz estimate, and each lane's steps.

    Momentum restarts when it points uphill, as in O'Donoghue and Candes (2015), "Adaptive restart for accelerated
    gradient schemes".
    """
    datafit, hessian, penalty, start, goal, max_steps = subproblem
    hessian, preconditioner = hessian.for_many_products(), datafit.preconditioner if start.coef.ndim == 3 else None
    scale, eps = hessian.scale, epsilon(start.coef)
    # The derivative of a fit that is not convex must repeat the step, so only convex penalties get the true diagonal.
    metric = penalty.prox_metric(hessian.diagonal if penalty.screens else hessian.strength * scale**2)
    inverse_metric = 1 / metric
    size, kkt = lane_totals([start.coef**2 * metric], [start.kkt_residuals(penalty, scale)])
    rounding = (4 * eps) ** 2 * size

    def steps_then_review(run: _Run) -> _Run:
        inverse_step, step = run.lipschitz * metric, (1 / run.lipschitz) * inverse_metric
        if preconditioner is not None:
            mobility = jnp.where(penalty.active(run.best.coef), step * scale, 0)
            capacitance_inverse = preconditioner.capacitance_inverse(mobility * scale, hessian.strength)

        def momentum_at(turn: Index) -> Array:
            age = run.momentum_age + jnp.asarray(turn, step.dtype)
            return age / (age + _MOMENTUM_DELAY)

        def take_step(turn: Index, last: _Step) -> _Step:
            momentum = momentum_at(turn)
            plain = used = last.gradient + _LOOK_AHEAD * momentum * last.gradient_move
            if preconditioner is not None:

                def corrected() -> Array:
                    plain_step = mobility * (plain + present(last.subgradient))
                    return plain - scale * preconditioner.correction(capacitance_inverse, plain_step)

                used = if_any_on_cpu(preconditioner.present, corrected, lambda: plain)
            point = last.coef + momentum * last.move - step * used
            coef = penalty.scaled_prox(point, step, last.coef)
            subgradient = None if preconditioner is None else (point - coef) * inverse_step
            move = coef - last.coef
            gradient_move = hessian(move)
            return _Step(coef, last.gradient + gradient_move, move, gradient_move, last.move, used, subgradient)

        subgradient = None if preconditioner is None else run.best.subgradient
        first = _Step(run.best.coef, run.best.gradient, run.move, run.gradient_move, run.move, run.move, subgradient)
        coef, gradient, move, gradient_move, earlier_move, used, _ = lax.fori_loop(
            0, _STEPS_PER_REVIEW, take_step, first
        )
        carried = momentum_at(_STEPS_PER_REVIEW - 1) * earlier_move
        at, probe = Iterate(coef, gradient, (carried - move) * inverse_step - used), move - _LOOK_AHEAD * carried

        value = penalty.lane_value(at.coef)
        gradient_change: Array = jnp.where(move != 0, at.gradient - used, 0)
        climb = (at.gradient + run.best.gradient) * (at.coef - run.best.coef)
        sums = climb, probe**2 * inverse_step, gradient_change**2 * step, (used + at.subgradient) * move
        twice_climb, length, gradient_change, uphill, kkt = lane_totals(sums, [at.kkt_residuals(penalty, scale)])
        rise = twice_climb / 2 + value - run.penalty_value
        worse = ~(rise <= 16 * eps * jnp.abs(value))
        curvature = jnp.sqrt(divide(gradient_change, length))
        above_rounding = length > rounding * run.lipschitz
        # Without convexity, too long a step can flip a coefficient on and off for ever.
        worse |= jnp.logical_not(penalty.is_convex) & (rise >= 0) & (kkt > goal) & above_rounding
        change = jnp.where(above_rounding, jnp.clip(_CAUTION * curvature, _DECAY, _GROWTH), 1)
        change = jnp.where(worse & (run.momentum_age == 0), jnp.fmax(change, 2), change)
        least = jnp.where(penalty.is_convex, _LEAST_LIPSCHITZ, 1)
        least = jnp.maximum(least, run.lipschitz * (run.count >= _PROBING_STEPS))
        restart = worse | run.done | (uphill > 0)
        best, value = select(worse | run.done, (run.best, run.penalty_value), (at, value))
        # A rejected move may have overflowed, so it is replaced and not scaled by 0.
        move, gradient_move = (jnp.where(restart, 0, part) for part in (move, gradient_move))
        age = jnp.where(restart, 0, run.momentum_age + _STEPS_PER_REVIEW)
        lipschitz = jnp.where(run.done, run.lipschitz, jnp.maximum(run.lipschitz * change, least))
        done = run.done | (~worse & ((kkt <= goal) | (length == 0))) | ~jnp.isfinite(lipschitz)
        steps = run.steps + np.int32(_STEPS_PER_REVIEW) * ~run.done
        return _Run(best, value, move, gradient_move, age, lipschitz, done, steps, run.count + _STEPS_PER_REVIEW)

    still, zero = jnp.zeros_like(start.coef), jnp.zeros_like(kkt)
    value, done = penalty.lane_value(start.coef), ~(kkt > goal)
    run = _Run(start, value, still, still, zero, step_sizes.lipschitz, done, zero.astype(np.int32), 0)
    run = lax.while_loop(
        lambda run: batch_max(~run.done & (run.count < max_steps)), several_turns(steps_then_review), run
    )
    return run.best, step_sizes._with(lipschitz=run.lipschitz), run.steps
