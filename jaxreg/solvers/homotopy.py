"""One step along the piecewise-linear path of a quadratic plus an L1 penalty.

As `tau` falls, the L1 threshold of column j is `l1[j] + tau * slope[j]`. Between two knots the active coefficients
move in a straight line. At a knot one column enters, because its gradient has reached its threshold, or leaves,
because its coefficient has reached 0 or a limit. Osborne, Presnell and Turlach (2000), "A new approach to variable
selection in least squares problems"; Efron, Hastie, Johnstone and Tibshirani (2004), "Least angle regression".
"""

from typing import Literal, NamedTuple, Protocol

import jax.numpy as jnp

from jaxreg.core.tree import Array, Numeric, select

Leaving = Literal["at_zero", "never", "on_reversal"]  # the lasso; least angle regression; forward stagewise


class Factorisation(Protocol):
    """The Hessian H of one training set, factorised on the active columns A."""

    @property
    def active(self) -> Array: ...

    @property
    def rhs(self) -> Array: ...

    @property
    def solution(self) -> Array:
        """On A, the x that solves `H_AA x = rhs`; elsewhere `H x`. It is the change for each unit of `tau`."""


class Thresholds(NamedTuple):
    l1: Numeric
    slope: Array
    lower: Numeric = -jnp.inf
    upper: Numeric = jnp.inf
    slack: Numeric = 0.0  # a column stays out if its gradient would end no further than this past its threshold


class Position(NamedTuple):
    coef: Array
    gradient: Array  # of the quadratic
    sign: Array  # of an active coefficient, which may be 0 as it enters
    tau: Array


class Knot(NamedTuple):
    """The pivot that the factorisation must make before the next step, unless the step `stopped` short of it."""

    column: Array
    rhs: Array  # for a column that enters
    stopped: Array


def next_knot(
    at: Position,
    factors: Factorisation,
    thresholds: Thresholds,
    may_enter: Numeric,
    stop: Array,
    *,
    parallel: float,
    tie: Numeric = 0.0,
    leaving: Leaving = "at_zero",
) -> tuple[Position, Knot]:
    """Move to the next knot, or to `tau = stop` if that comes first.

    A gradient that nears its threshold by less than the share `parallel` of the slope never reaches it, which keeps
    out copies of active columns. Knots within `tie` of each other count as one.
    """
    direction, active, one = factors.solution, factors.active, jnp.ones_like(at.coef)
    sign_above, sign_below = jnp.where(at.coef >= 0, one, -one), jnp.where(at.coef > 0, one, -one)

    # Each distance is a gap over the speed at which it closes. They are compared first, and divided once.
    def to_enter(way: int, sign: Array, room: Array) -> tuple[Array, Array]:
        gap = way * (thresholds.l1 * sign + at.gradient) + at.tau * thresholds.slope
        speed = thresholds.slope - way * direction
        reaches = (
            may_enter
            & room
            & (speed > parallel * jnp.abs(thresholds.slope))
            & (at.tau * speed - gap > thresholds.slack)
        )
        return jnp.where(reaches, jnp.where(gap > tie * thresholds.slope, gap, 0), 1), jnp.where(reaches, speed, 0)

    above, below = (
        to_enter(1, sign_above, at.coef < thresholds.upper),
        to_enter(-1, sign_below, at.coef > thresholds.lower),
    )
    rises = (above[1] > 0) & (above[0] * below[1] <= below[0] * above[1])

    highest = jnp.where(at.sign < 0, jnp.minimum(thresholds.upper, 0), thresholds.upper)
    lowest = jnp.where(at.sign > 0, jnp.maximum(thresholds.lower, 0), thresholds.lower)
    end = jnp.where(direction > 0, highest, lowest)
    if leaving == "at_zero":
        to_leave = jnp.maximum(jnp.where(direction > 0, end - at.coef, at.coef - end), 0), jnp.abs(direction)
    else:
        to_leave = 0 * one, one * ((direction * factors.rhs < 0) & (leaving == "on_reversal"))

    gap, speed = select(active, to_leave, select(rises, above, below))
    distance = jnp.where(speed > 0, gap / jnp.where(speed > 0, speed, 1), jnp.inf)
    j = distance.argmin()
    stopped = ~(distance[j] < at.tau - stop - tie)
    length = jnp.where(stopped, at.tau - stop, distance[j])
    pivots = (jnp.arange(len(distance)) == j) & ~stopped
    coef = at.coef + length * jnp.where(active, direction, 0)
    coef = jnp.where(pivots & active, end, coef) if leaving == "at_zero" else coef
    gradient = at.gradient + length * jnp.where(active, factors.rhs, direction)
    way = jnp.where(rises, one, -one)[j]
    sign = jnp.where(pivots, jnp.where(way > 0, sign_above, sign_below), at.sign)
    knot = Knot(j, way * thresholds.slope[j], stopped)
    return Position(coef, gradient, sign, jnp.where(stopped, stop, at.tau - length)), knot
