"""The elastic net, with a factor and limits for each column."""

from typing import Self

import jax.numpy as jnp

from jaxreg.core.linalg import divide
from jaxreg.core.tree import Array
from jaxreg.penalties.base import Penalty, magnitude, soft_threshold


class Net(Penalty):
    l1_ratio: Array
    factor: Array | None = None
    lower: Array | None = None
    upper: Array | None = None

    screens = True

    def _weights(self) -> tuple[Array, Array]:
        strength = self.lam if self.factor is None else self.lam * self.factor
        return strength * self.l1_ratio, strength * (1 - self.l1_ratio)

    def size(self, coef: Array) -> Array:
        terms = self.l1_ratio * magnitude(coef) + (1 - self.l1_ratio) * coef**2 / 2
        return (terms if self.factor is None else self.factor * terms).sum(-1, keepdims=True)

    def prox(self, point: Array, step: Array, near: Array) -> Array:
        l1, l2 = self._weights()
        return self.feasible(soft_threshold(point, step * l1) / (1 + step * l2))

    def feasible(self, coef: Array) -> Array:
        if self.lower is not None:
            coef = jnp.where(coef <= self.lower, self.lower, coef)
        if self.upper is not None:
            coef = jnp.where(coef >= self.upper, self.upper, coef)
        return coef

    def _unblocked(self, coef: Array, slope: Array) -> Array:
        """The part of a slope that no limit holds back."""
        if self.lower is not None:
            slope = jnp.where(coef <= self.lower, jnp.minimum(slope, 0), slope)
        if self.upper is not None:
            slope = jnp.where(coef >= self.upper, jnp.maximum(slope, 0), slope)
        return slope

    def slope(self, coef: Array) -> Array:
        l1, l2 = self._weights()
        return l1 * jnp.sign(coef) + l2 * coef

    def residual(self, coef: Array, gradient: Array, subgradient: Array) -> Array:
        at_zero = soft_threshold(gradient, self._weights()[0])
        return self._unblocked(coef, jnp.where(coef == 0, at_zero, gradient + self.slope(coef)))

    def moving(self, coef: Array) -> Array:
        free = coef != 0
        for limit in (self.lower, self.upper):
            free = free if limit is None else free & (coef != limit)
        return free

    def pull(self, gradient: Array) -> Array:
        l1 = self._weights()[0]
        return jnp.where(l1 > 0, jnp.abs(self._unblocked(0, gradient)) / l1, jnp.inf)

    def take(self, columns: Array) -> Self:
        per_column = {name: getattr(self, name) for name in ("factor", "lower", "upper")}
        return self._with(**{name: a[..., columns] for name, a in per_column.items() if a is not None})

    def ends(self, null: Array, gradient: Array, metric: Array, ratio: float) -> tuple[Array, Array]:
        factor = 1 if self.factor is None else self.factor
        top = divide(divide(jnp.abs(self._unblocked(null, gradient)), factor).max(), self.l1_ratio)
        # No lam zeroes a ridge fit: its grid runs from df near 0 to hardly any shrinkage.
        stiffness = divide(metric, factor)
        softest = jnp.where(stiffness > 0, stiffness, jnp.inf).min()
        sparse = self.l1_ratio > 0
        return jnp.where(sparse, top, 100 * stiffness.sum()), ratio * jnp.where(sparse, top, softest)
