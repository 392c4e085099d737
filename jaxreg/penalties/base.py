"""What the solver needs to know about a penalty."""

import math
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxreg.core.lanes import lane_max
from jaxreg.core.linalg import divide, epsilon
from jaxreg.core.tree import Array, Converted, Node, present

_DECADES = 12  # searched on each side of the gradient's size for the top of the path
_BISECTIONS = 48
WIDE_END, TALL_END = 1e-2, 1e-4


class Penalty(Node):
    """`lam` times a function of the coefficients.

    `value` and `prox` take one array. The other methods are for solvers, and take lanes: see `core.lanes`.
    """

    lam: Converted[Array]

    # Columns at 0 can be left out of a solve, and the KKT residual can be worked out from the gradient alone.
    screens: ClassVar[bool] = False
    # A coefficient that the data say nothing about may be drawn away from 0 by the others.
    links: ClassVar[bool] = False

    def value(self, x: Array) -> Array:
        """The penalty at x, as one number."""
        x = _as_floats(x)
        return self.flattened(x.shape).lane_value(x.reshape(1, 1, -1)).sum()

    def prox(self, v: Array, step: Array) -> Array:
        """The x that minimises `norm(x - v)**2 / 2 + step * value(x)`."""
        v = _as_floats(v)
        lane = v.reshape(1, 1, -1)
        return self.flattened(v.shape).scaled_prox(lane, jnp.full_like(lane, step), lane).reshape(v.shape)

    def flattened(self, shape: tuple[int, ...]) -> Penalty:
        """The same penalty on an array of this shape that has been laid out as one vector."""
        return self

    @property
    def is_convex(self) -> Array | bool:
        return True

    @property
    def is_valid(self) -> Array:
        """Whether its fields are in range."""
        return jnp.asarray((self.lam >= 0) & (self.lam < jnp.inf)).all()

    def size(self, coef: Array) -> Array:
        """The penalty without `lam`, in each lane."""
        raise NotImplementedError

    def lane_value(self, coef: Array) -> Array:
        return self.lam * self.size(coef)

    def scaled_prox(self, point: Array, step: Array, near: Array) -> Array:
        """Minimise `sum((x - point)^2 / step) / 2 + lam * size(x)`. The answer is close to `near`."""
        raise NotImplementedError

    def prox_metric(self, curvature: Array) -> Array:
        """The least bound on each column's curvature whose inverse `scaled_prox` accepts as a step."""
        return curvature

    def feasible(self, coef: Array) -> Array:
        return coef

    def residual(self, coef: Array, gradient: Array, subgradient: Array | None) -> Array:
        """A subgradient of the whole objective, given one of the penalty: 0 proves `coef` optimal."""
        return gradient + present(subgradient)

    def slope(self, coef: Array) -> Array:
        """The penalty's gradient where it has one."""
        slope = jax.grad(lambda coef: self.lane_value(coef).sum())(coef)
        return jnp.where(jnp.isfinite(slope), slope, 0)

    def active(self, coef: Array) -> Array:
        """The coefficients that follow a small change in the gradient."""
        return coef != 0

    def df(self, coef: Array) -> Array:
        return (coef != 0).sum(-1)

    def screening_score(self, gradient: Array) -> Array:
        """For each column at 0, a measure that passes 1 where it must leave 0."""
        raise NotImplementedError

    def responsive(self, coef: Array, gradient: Array) -> Array:
        """The columns that a small change in the data or the settings can move."""
        return (coef != 0) | (self.screening_score(gradient) > 1)

    def take(self, columns: Array) -> Self:
        """The same penalty on some columns, in rising order, with the others at 0."""
        raise NotImplementedError

    def lambda_range(self, null: Array, gradient: Array, metric: Array, ratio: Array) -> tuple[Array, Array]:
        """The largest and smallest `lam` of the default grid, given the null model and its gradient.

        The largest is the first at which a proximal step from the null model goes nowhere. A penalty that
        never gets there starts where it cuts that step to a thousandth, and its grid is as much longer.
        """
        step = divide(1, self.prox_metric(metric))  # a constant column has no curvature
        point = null - step * gradient

        def moved(log_lam: Array) -> Array:
            lanes = point + jnp.zeros_like(log_lam)
            return self._with(lam=jnp.exp(log_lam)).scaled_prox(lanes, step, jnp.zeros_like(lanes))

        reach = _DECADES * math.log(10)
        middle = jnp.log(lane_max(jnp.abs(gradient))) + jnp.zeros((2, 1), point.dtype)
        rest = moved(middle + reach)
        allowed = lane_max(jnp.abs(step * gradient)) * jnp.array([[0], [1e-3]], point.dtype)

        def halve(turn: Array, high: Array) -> Array:
            trial = high - reach * 0.5 ** turn.astype(point.dtype)
            return jnp.where(lane_max(jnp.abs(moved(trial) - rest)) <= allowed, trial, high)

        found = lax.fori_loop(0, _BISECTIONS, halve, middle + reach)[0, :, 0]
        exact, nearly = jnp.exp(found + 256 * epsilon(found))
        zeroes = exact < 1e3 * nearly
        return jnp.where(zeroes, exact, nearly), ratio * jnp.where(zeroes, exact, 1e-3 * nearly)


def _as_floats(values: Array) -> Array:
    return jnp.asarray(values, jnp.result_type(jnp.asarray(values), float))


def is_share(value: Array) -> Array:
    return jnp.asarray((value >= 0) & (value <= 1)).all()


def soft_threshold(point: Array, threshold: Array) -> Array:
    return jnp.where(jnp.abs(point) < threshold, 0, point - jnp.sign(point) * threshold)


def kept_share(norms: Array, threshold: Array) -> Array:
    """What is left of a vector when its norm is soft-thresholded."""
    return jnp.where(norms > threshold, 1 - divide(threshold, norms), threshold == 0)


def magnitude(coef: Array) -> Array:
    """`abs`, with slope 0 at 0."""
    return coef * jnp.sign(coef)


def common_bound(metric: Array) -> Array:
    """For a proximal map that takes one step for all columns."""
    return jnp.broadcast_to(metric.max(-1, keepdims=True), metric.shape)
