"""What the solver needs to know about a penalty."""

import math
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxreg.core.linalg import epsilon, largest
from jaxreg.core.tree import Array, Node

_DECADES = 12  # searched on each side of the gradient's size for the top of the path
_BISECTIONS = 48
WIDE_END, TALL_END = 1e-2, 1e-4


class Penalty(Node):
    """`lam` times a function of the last axis. Leading axes are lanes, and settings broadcast over them."""

    lam: Array  # (..., 1)

    screens: ClassVar[bool] = False  # has `screening_score`, `take` and an exact `residual`, so working sets apply

    @property
    def is_convex(self) -> Array:
        return True

    @property
    def active_per_row(self) -> int:
        """About the most columns that ten folds use between them on wide data, for each row of it."""
        return 10

    def size(self, coef: Array) -> Array:
        """The penalty without `lam`, `(..., 1)`."""
        raise NotImplementedError

    def prox(self, point: Array, step: Array, near: Array) -> Array:
        """Minimise `sum((x - point)^2 / step) / 2 + lam * size(x)`. The answer is close to `near`."""
        raise NotImplementedError

    def value(self, coef: Array) -> Array:
        return self.lam * self.size(coef)

    def pool(self, metric: Array) -> Array:
        """The least bound on each column's curvature whose inverse `prox` accepts as a step."""
        return metric

    def feasible(self, coef: Array) -> Array:
        return coef

    def residual(self, coef: Array, gradient: Array, subgradient: Array) -> Array:
        """A subgradient of the whole objective, given one of the penalty: 0 proves `coef` optimal."""
        return gradient + subgradient

    def slope(self, coef: Array) -> Array:
        """The penalty's gradient where it has one."""
        slope = jax.grad(lambda coef: self.value(coef).sum())(coef)
        return jnp.where(jnp.isfinite(slope), slope, 0)

    def moving(self, coef: Array) -> Array:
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
        """The same penalty on some columns, with the others at 0."""
        raise NotImplementedError

    def lambda_range(self, null: Array, gradient: Array, metric: Array, ratio: Array) -> tuple[Array, Array]:
        """The largest and smallest `lam` of the default grid, given the null model and its gradient.

        The largest is the first at which a proximal step from the null model goes nowhere. A penalty that
        never gets there starts where it cuts that step to a thousandth, and its grid is as much longer.
        """
        step = 1 / self.pool(metric)
        point = null - step * gradient

        def moved(log_lam: Array) -> Array:
            lanes = point + jnp.zeros_like(log_lam)
            return self._with(lam=jnp.exp(log_lam)).prox(lanes, step, jnp.zeros_like(lanes))

        reach = _DECADES * math.log(10)
        middle = jnp.log(largest(gradient)) + jnp.zeros((2, 1), point.dtype)
        rest = moved(middle + reach)
        allowed = largest(step * gradient) * jnp.array([[0], [1e-3]], point.dtype)

        def halve(turn: Array, high: Array) -> Array:
            trial = high - reach * 0.5 ** turn.astype(point.dtype)
            return jnp.where(largest(moved(trial) - rest) <= allowed, trial, high)

        found = lax.fori_loop(0, _BISECTIONS, halve, middle + reach)[0, :, 0]
        exact, nearly = jnp.exp(found + 256 * epsilon(found))
        zeroes = exact < 1e3 * nearly
        return jnp.where(zeroes, exact, nearly), ratio * jnp.where(zeroes, exact, 1e-3 * nearly)


def soft_threshold(point: Array, threshold: Array) -> Array:
    return jnp.where(jnp.abs(point) < threshold, 0, point - jnp.sign(point) * threshold)


def magnitude(coef: Array) -> Array:
    """`abs`, with slope 0 at 0."""
    return coef * jnp.sign(coef)


def common_bound(metric: Array) -> Array:
    """For a `prox` that takes one step for all columns."""
    return jnp.broadcast_to(metric.max(-1, keepdims=True), metric.shape)
