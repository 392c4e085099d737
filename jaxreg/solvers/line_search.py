"""Shorten a Newton step that has overshot, and notice a loss that falls for ever."""

from typing import Any, NamedTuple, cast

import jax.numpy as jnp

from jaxreg.core.flow import batch_max, do_while, if_any_on_cpu
from jaxreg.core.lanes import lane_max, lane_sum
from jaxreg.core.linalg import epsilon
from jaxreg.core.tree import Array, present
from jaxreg.penalties.base import Penalty
from jaxreg.solvers.base import State, kkt_residual, rounding_level
from jaxreg.solvers.datafit import DataFit, Point

_MAX_TRIALS = 12
_TRUSTED_ROUNDS = 3  # these go by slopes alone, since the objective's value costs as much again as its gradient
_SHORTEST, _LONGEST = 0.1, 0.7  # a trial's share of the one before
_OVERSHOOT = 0.5  # the slope may turn upward by this share of its size at the start
_VANISHED_ROUNDINGS, _VANISHED_SHARE = 500, 1e-9  # a gradient under either has all but vanished
_LEAP = 0.5  # in the linear predictor; Newton's method moves it by about 1 towards a minimum at infinity


class Trial(NamedTuple):
    point: Point
    kkt: Array
    length: Array  # of the step, 1 for all of it


def line_search(
    datafit: DataFit, penalty: Penalty, state: State, coef: Array, intercept: Array, subgradient: Array
) -> Trial:
    """Step from the state's point towards `coef` and `intercept`. `subgradient` is the penalty's at `coef`."""
    start = state.point
    start_penalty = penalty.lane_value(start.coef)
    checks_value = (state.n_rounds >= _TRUSTED_ROUNDS) | jnp.logical_not(penalty.is_convex & datafit.is_convex)

    def slope(at: Point, end: Point) -> Array:
        total = lane_sum(at.gradient * (end.coef - start.coef))
        if at.intercept_gradient is None:
            return total
        return total + lane_sum(at.intercept_gradient * (end.intercept - start.intercept))

    def rose(point: Point, penalty_change: Array) -> Array:
        value = datafit.value(start)
        rounding = 64 * epsilon(value) * (jnp.abs(value) + start_penalty + datafit.noise * datafit.may_diverge)
        return ~(datafit.value(point) - value + penalty_change <= rounding)

    def try_length(carry: tuple[Trial, Array, Array]) -> tuple[Trial, Array, Array]:
        _, length, count = carry
        point = datafit.move(
            start, _between(start.coef, coef, length), _between(start.intercept, intercept, length), state.tolerance
        )
        kkt = kkt_residual(datafit, penalty, point, subgradient)
        if not penalty.screens:  # the subgradient holds only at the end of the step
            kkt = jnp.where(length == 1, kkt, state.kkt)
        penalty_change = penalty.lane_value(point.coef) - start_penalty
        before, after = slope(start, point) + penalty_change, slope(point, point) + penalty_change
        level = after <= -_OVERSHOOT * before + 64 * epsilon(after) * start_penalty
        gained = level | (kkt <= state.kkt / 2) | jnp.logical_not(penalty.is_convex)
        gained &= ~if_any_on_cpu(checks_value, lambda: rose(point, penalty_change), lambda: ~jnp.isfinite(kkt))
        accepted = gained | (kkt <= state.tolerance) | (length == 0)
        share = jnp.clip(jnp.nan_to_num(before / (before - after)), _SHORTEST, _LONGEST)
        worth_trying = ~(before >= 0) & penalty.is_convex & (count < _MAX_TRIALS)
        following = jnp.where(accepted, length, jnp.where(worth_trying, share * length, 0))
        return Trial(point, kkt, length), following, count + 1

    def searching(carry: tuple[Trial, Array, Array]) -> Array:
        return batch_max(carry[0].length != carry[1])

    full = jnp.where(state.done, 0, jnp.ones_like(state.kkt))
    return do_while(searching, try_length, cast(Any, (Trial(start, state.kkt, full - 1), full, 0)))[0]


def _between(start: Array, end: Array, length: Array) -> Array:
    return jnp.where(length == 1, end, jnp.where(length == 0, start, start + length * (end - start)))


def diverges(datafit: Any, penalty: Penalty, state: State, after: Point) -> Array:
    """Whether predictions still leap, at no cost in penalty, when the gradient has all but vanished."""
    before = state.point
    level = jnp.maximum(
        _VANISHED_ROUNDINGS * rounding_level(datafit, before, state.step_sizes), _VANISHED_SHARE * datafit.noise
    )
    vanished = (state.kkt < level) & ~state.done

    def leaps_for_free() -> Array:
        leap = present(after.fitted) + after.intercept - present(before.fitted) - before.intercept
        leap = lane_max(jnp.where(datafit.weights > 0, jnp.abs(leap), 0))
        cost = penalty.lane_value(after.coef) - penalty.lane_value(before.coef)
        gain = state.kkt * lane_max(jnp.abs(after.coef - before.coef) * datafit.scale)
        return vanished & (leap > _LEAP) & (jnp.abs(cost) <= 0.1 * gain)

    return if_any_on_cpu(vanished, leaps_for_free, lambda: vanished)
