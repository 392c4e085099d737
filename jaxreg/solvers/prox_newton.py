"""Minimise loss plus penalty in every lane.

Each round models the loss as a quadratic on a working set, minimises that, and then measures the true
optimality violation on all columns. Only that measure ends a solve.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core import progress
from jaxreg.core.failure import Status, status_where
from jaxreg.core.flow import batch_max, if_any
from jaxreg.core.linalg import epsilon, inner, largest
from jaxreg.core.tree import Array, Node, select
from jaxreg.penalties.base import Penalty
from jaxreg.solvers.accuracy import Accuracy
from jaxreg.solvers.datafit import DataFit, Point, QuadraticModel
from jaxreg.solvers.fista import Iterate, fista
from jaxreg.solvers.newton import newton_step
from jaxreg.solvers.working_set import Layout, WorkingSet

_MAX_ROUNDS = 300
_POOLED_ROUNDS = 5
_MARGIN = 0.98  # the pull at which a column joins the working set


class Solved(Node):
    point: Point
    lipschitz: Array
    status: Array


class _State(Node):
    point: Point
    subgradient: Array | None  # None where the penalty can work out the best one
    kkt_residual: Array
    lipschitz: Array
    damping: Array
    status: Array
    done: Array
    steps: Array
    round: Array


def prox_newton(
    loss: DataFit,
    penalty: Penalty,
    start: Solved,
    tolerance: Array,
    accuracy: Accuracy,
    forecast: tuple[Array, Array] | None = None,
) -> Solved:
    """Solve to `tolerance (K, B, 1)`, or as far as rounding allows. `forecast` guesses the answer and its gradient."""
    layouts = loss.layouts(penalty, accuracy.precise)
    shortcut = loss.shortcut(start.point, accuracy)
    guess, expected_gradient = forecast or (start.point.coef, start.point.gradient)

    def kkt_residual(point: Point, subgradient: Array | None) -> Array:
        worst = (
            Iterate(point.coef, point.gradient, subgradient).kkt_residuals(penalty, loss.scale).max(-1, keepdims=True)
        )
        return worst if point.intercept_kkt is None else worst + point.intercept_kkt

    def advance(s: _State) -> _State:
        progress.checkpoint()
        pooled = shortcut and shortcut._with(trusted=s.round < _POOLED_ROUNDS)
        quadratic_model = loss.around(s.point, accuracy.precise, s.damping, pooled)
        # A cold start admits columns gradually, since most early claims fade.
        claims = admitted = jnp.zeros((), int)
        if layouts:
            screening_score = penalty.screening_score(jnp.where(s.round == 0, expected_gradient, s.point.gradient))
            score = jnp.where(s.point.coef != 0, jnp.inf, screening_score / _MARGIN).astype(np.float32).max((0, 1))
            claims = (score > 1).sum()
            admitted = jnp.minimum(claims, 2 * jnp.isinf(score).sum() + 100)

        def work_on(working: WorkingSet) -> Any:
            ahead = None if forecast is None else guess
            return _improve(loss, penalty, quadratic_model, working, s, ahead, tolerance, claims > admitted, accuracy)

        def in_layout(layout: Layout) -> Any:
            return work_on(WorkingSet.of_best(score, admitted, layout))

        branches: list[Callable[[], Any]] = [partial(in_layout, layout) for layout in layouts]
        intercept = batch_max(sum(admitted > layout.capacity for layout in layouts))
        coef, subgradient, moved, lipschitz, resolution, steps = lax.switch(
            intercept, branches or [lambda: work_on(WorkingSet(guess.shape[-1]))]
        )
        point = quadratic_model.evaluate(coef, moved, tolerance)
        worst, damping, status = kkt_residual(point, subgradient), s.damping, s.status
        if not loss.is_quadratic:
            kept = s.done | _overshot(loss, penalty, s.point, point, subgradient)
            if loss.may_diverge:
                running = _diverges(loss, penalty, s.point, point, s.kkt_residual, resolution)
                status = jnp.maximum(status, status_where(running & ~kept, Status.UNBOUNDED))
            point, subgradient, worst = select(
                kept, (s.point, s.subgradient, s.kkt_residual), (point, subgradient, worst)
            )
            damping = jnp.where(kept & ~s.done, jnp.maximum(8 * damping, quadratic_model.strength / 2), damping / 16)
        stalled = (worst <= 64 * resolution) & (worst >= s.kkt_residual / 2)
        status = jnp.maximum(status, status_where(~jnp.isfinite(worst), Status.OVERFLOW))
        # A float32 fit has no digits to spare, so it goes on for as long as it gains.
        floor = resolution * (0.1 if accuracy.precise and worst.dtype == np.float32 else 2)
        done = s.done | (worst <= jnp.maximum(tolerance, floor)) | stalled | (status > 0)
        return _State(point, subgradient, worst, lipschitz, damping, status, done, s.steps + steps, s.round + 1)

    subgradient = None if penalty.screens else penalty.slope(start.point.coef)
    # A sweep on a quadratic aims straight at its tolerance, so it need not measure where it starts.
    tolerance = tolerance + jnp.zeros_like(start.lipschitz)
    worst = kkt_residual(start.point, subgradient) if accuracy.precise or not loss.is_quadratic else 1e3 * tolerance
    status = status_where(~loss.has_solution() | (start.status == Status.UNBOUNDED), Status.UNBOUNDED)
    state = _State(start.point, subgradient, worst, start.lipschitz, jnp.zeros_like(worst), status, status > 0, 0, 0)
    state = lax.while_loop(
        lambda s: ~s.done.all() & (s.steps < accuracy.max_steps) & (s.round < _MAX_ROUNDS), advance, state
    )
    status = jnp.maximum(state.status, status_where(~state.done, Status.OUT_OF_STEPS))
    return Solved(state.point, state.lipschitz, status)


def _improve(
    loss: DataFit,
    penalty: Penalty,
    quadratic_model: QuadraticModel,
    working: WorkingSet,
    s: _State,
    guess: Array | None,
    tolerance: Array,
    incomplete: Array,
    accuracy: Accuracy,
) -> tuple[Array, Array | None, Array | None, Array, Array, Array]:
    """Minimise the quadratic model on one working set, as far as is worth it."""
    hessian, fitted_move = quadratic_model.expand(working)
    penalty = penalty if working.columns is None else penalty.take(working.columns)
    coef = working.take(s.point.coef)
    at = Iterate(coef, working.take_in_use(s.point.gradient), penalty.slope(coef) if penalty.screens else s.subgradient)
    if guess is not None:
        before = at

        def jump() -> Iterate:
            ahead = working.take(guess)
            return Iterate(ahead, before.gradient + hessian(ahead - coef), penalty.slope(ahead))

        at = if_any(s.round == 0, jump, lambda: before)

    rough = accuracy.precise or not loss.is_quadratic
    goal = jnp.maximum(0.95 * tolerance, jnp.where(incomplete, 0.1, 0.01 * rough) * s.kkt_residual)
    budget, steps = jnp.minimum(accuracy.max_steps - s.steps, 1000), 0
    if accuracy.precise:
        budget = jnp.minimum(budget, 40 * (s.round + 1))
        step = 1 / (s.lipschitz * hessian.strength * penalty.pool(hessian.scale**2))
        enough = jnp.maximum(tolerance, epsilon(coef) * loss.noise) / s.kkt_residual
        reduction = jnp.maximum(0.3 * enough, jnp.where(s.round < 2, 1e-3, 1e-7 if loss.is_quadratic else 1e-4))
        at, steps = newton_step(hessian, penalty, at, step, reduction, ~s.done & ~incomplete & (s.round > 0))
    goal = jnp.where(s.done, jnp.inf, goal)
    at, lipschitz, resolution, more_steps = fista(hessian, penalty, at, s.lipschitz, goal, loss.noise, budget)
    subgradient = None if penalty.screens else at.subgradient
    moved = fitted_move(at.coef - coef)
    return working.put(at.coef), subgradient, moved, lipschitz, resolution, steps + more_steps


def _overshot(loss: DataFit, penalty: Penalty, before: Point, after: Point, subgradient: Array | None) -> Array:
    """Whether a step raised the objective. Where rounding hides the change, the slopes at its ends decide."""
    old = before.value + penalty.value(before.coef)
    rise = after.value + penalty.value(after.coef) - old
    rounding = 64 * epsilon(old) * (jnp.abs(old) + loss.noise * loss.may_diverge)
    move = after.coef - before.coef
    arrival = inner(penalty.residual(after.coef, after.gradient, subgradient), move)
    curvature = inner(after.gradient - before.gradient, move)
    finite = jnp.isfinite(rise + curvature)
    return ~finite | (rise > rounding) | ((rise > -rounding) & (curvature > 0) & (arrival > curvature / 2))


def _diverges(
    loss: Any, penalty: Penalty, before: Point, after: Point, kkt_residual: Array, resolution: Array
) -> Array:
    """Whether predictions still leap, at no cost in penalty, when the gradient has all but vanished."""
    leap = after.fitted + after.intercept - before.fitted - before.intercept
    leap = largest(jnp.where(loss.weights > 0, leap, 0))
    cost = penalty.value(after.coef) - penalty.value(before.coef)
    gain = kkt_residual * largest((after.coef - before.coef) * loss.scale)
    return (
        (kkt_residual < jnp.maximum(500 * resolution, 1e-9 * loss.noise)) & (leap > 0.5) & (jnp.abs(cost) <= 0.1 * gain)
    )
