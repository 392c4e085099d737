"""The elastic net, with a factor and limits for each column, and its special cases."""

from collections.abc import Callable
from dataclasses import KW_ONLY, field
from typing import Any, Self, cast

import jax.numpy as jnp

from jaxreg.core.lanes import lane_sum, take_columns
from jaxreg.core.linalg import divide
from jaxreg.core.tree import Array, Converted, Numeric, namespace, static
from jaxreg.penalties.base import Penalty, is_share, magnitude, soft_threshold

_RIDGE_AT_END = 10.0  # times the grid's usual ratio: the most that the ridge term may shrink its last point by


class ElasticNet(Penalty):
    """`lam * sum(factor * (l1_ratio * abs(x) + (1 - l1_ratio) * x**2 / 2))`, which is infinite outside any limits.

    Args:
        lam: The strength of the penalty, at least 0.
        l1_ratio: The share of the first term, from 0 to 1.
        factor: A multiplier for each entry of x.
        lower: The least value of x. It broadcasts against x, and may be infinite.
        upper: The largest value, likewise.

    References:
        Zou and Hastie (2005), "Regularization and variable selection via the elastic net".

    Examples:
        >>> jr.penalties.ElasticNet(2.0, 0.5).prox([3.0, -0.5], 1.0).tolist()
        [1.0, 0.0]
    """

    l1_ratio: Converted[Array] = cast(Any, 0.5)
    _: KW_ONLY
    factor: Converted[Array | None] = cast(Any, None)
    lower: Converted[Array | None] = cast(Any, None)
    upper: Converted[Array | None] = cast(Any, None)

    screens = True

    def value(self, x: Array) -> Array:
        x = jnp.asarray(x)
        flat = x.reshape(-1)
        return jnp.where((self.flattened(x.shape).feasible(flat) == flat).all(), super().value(x), jnp.inf)

    def map_columns(self, function: Callable[[Array], Array]) -> Self:
        given = {name: getattr(self, name) for name in ("factor", "lower", "upper")}
        return self._with(**{name: function(values) for name, values in given.items() if values is not None})

    def flattened(self, shape: tuple[int, ...]) -> Self:
        def flat(values: Array) -> Array:
            xp = namespace(values)
            return xp.broadcast_to(xp.asarray(values), shape).reshape(-1)

        return self.map_columns(flat)

    def take(self, columns: Array) -> Self:
        return self.map_columns(lambda values: take_columns(values, columns))

    @property
    def is_valid(self) -> Array:
        valid = super().is_valid & is_share(self.l1_ratio) & (self.factor is None or jnp.all(self.factor >= 0))
        lower, upper = self.limits
        return valid & jnp.all(lower <= upper)

    @property
    def limits(self) -> tuple[Numeric, Numeric]:
        return -jnp.inf if self.lower is None else self.lower, jnp.inf if self.upper is None else self.upper

    def weights(self) -> tuple[Array, Array]:
        """Of `abs(x)` and of `x**2 / 2`."""
        strength = self.lam if self.factor is None else self.lam * self.factor
        return strength * self.l1_ratio, strength * (1 - self.l1_ratio)

    def size(self, coef: Array) -> Array:
        terms = self.l1_ratio * magnitude(coef) + (1 - self.l1_ratio) * coef**2 / 2
        return lane_sum(terms if self.factor is None else self.factor * terms)

    def scaled_prox(self, point: Array, step: Array, near: Array) -> Array:
        l1, l2 = self.weights()
        return self.feasible(soft_threshold(point, step * l1) / (1 + step * l2))

    def feasible(self, coef: Array) -> Array:
        if self.lower is not None:
            coef = jnp.where(coef < self.lower, self.lower, coef)
        if self.upper is not None:
            coef = jnp.where(coef > self.upper, self.upper, coef)
        return coef

    def _unblocked(self, coef: Numeric, slope: Array) -> Array:
        """The part of a slope that no limit holds back."""
        if self.lower is not None:
            slope = jnp.where(coef <= self.lower, jnp.minimum(slope, 0), slope)
        if self.upper is not None:
            slope = jnp.where(coef >= self.upper, jnp.maximum(slope, 0), slope)
        return slope

    def slope(self, coef: Array) -> Array:
        l1, l2 = self.weights()
        return l1 * jnp.sign(coef) + l2 * coef

    def residual(self, coef: Array, gradient: Array, subgradient: Array | None) -> Array:
        at_zero = soft_threshold(gradient, self.weights()[0])
        return self._unblocked(coef, jnp.where(coef == 0, at_zero, gradient + self.slope(coef)))

    def active(self, coef: Array) -> Array:
        free = coef != 0
        for limit in (self.lower, self.upper):
            free = free if limit is None else free & (coef != limit)
        return free

    def screening_score(self, gradient: Array) -> Array:
        l1 = self.weights()[0]
        return jnp.where(l1 > 0, jnp.abs(self._unblocked(0, gradient)) * jnp.reciprocal(l1), jnp.inf)

    def responsive(self, coef: Array, gradient: Array) -> Array:
        """A column held at a limit of 0 moves with that limit."""
        return Penalty.responsive(self._with(lower=None, upper=None), coef, gradient)

    def lambda_range(self, null: Array, gradient: Array, metric: Array, ratio: Array) -> tuple[Array, Array]:
        factor = 1 if self.factor is None else self.factor
        top = divide(divide(jnp.abs(self._unblocked(null, gradient)), factor).max(), self.l1_ratio)
        # No lam zeroes a ridge fit: its grid runs from df near 0 to hardly any shrinkage.
        curvature = divide(metric, factor)
        least = jnp.where(curvature > 0, curvature, jnp.inf).min()
        # The ridge term does not scale with y as `top` does, so for a large y the grid must go further.
        mean = curvature.sum() / (curvature > 0).sum()
        sparse_end = jnp.fmin(top, _RIDGE_AT_END * mean / (1 - self.l1_ratio))
        sparse = self.l1_ratio > 0
        return jnp.where(sparse, top, 100 * curvature.sum()), ratio * jnp.where(sparse, sparse_end, least)


class L1(ElasticNet):
    """The lasso's penalty, `lam * sum(factor * abs(x))`, which is infinite outside any limits.

    Args:
        lam: The strength of the penalty, at least 0.
        factor: A multiplier for each entry of x.
        lower: The least value of x. It broadcasts against x, and may be infinite.
        upper: The largest value, likewise.

    References:
        Tibshirani (1996), "Regression shrinkage and selection via the lasso".

    Examples:
        >>> jr.penalties.L1(1.0).prox([3.0, -0.5], 1.0).tolist(), float(jr.penalties.L1(2.0).value([3.0, -0.5]))
        ([2.0, 0.0], 7.0)
    """

    l1_ratio: Converted[Array] = static(default=1.0, init=False)

    def scaled_prox(self, point: Array, step: Array, near: Array) -> Array:
        return self.feasible(soft_threshold(point, step * self.weights()[0]))


class Box(L1):
    """0 where `lower <= x <= upper`, and infinite elsewhere.

    Args:
        lower: The least value of x. It broadcasts against x, and may be infinite.
        upper: The largest value, likewise.
        factor: It has no effect on a box.

    Examples:
        >>> jr.penalties.Box(0.0, 1.0).prox([3.0, -0.5, 0.25], 1.0).tolist()
        [1.0, 0.0, 0.25]
    """

    lam: Converted[Array] = static(default=0.0, init=False)
    lower: Converted[Array | None] = field(default=cast(Any, None), kw_only=False)
    upper: Converted[Array | None] = field(default=cast(Any, None), kw_only=False)
