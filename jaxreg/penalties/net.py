"""The elastic net, with a factor and limits for each column."""

from typing import Self

import jax.numpy as jnp

from jaxreg.core.linalg import divide
from jaxreg.core.tree import Array
from jaxreg.penalties.base import Penalty, magnitude, soft_threshold


class Net(Penalty):
    l1_ratio: Array | None  # None for the lasso, whose steps then need no division
    factor: Array | None = None
    lower: Array | None = None
    upper: Array | None = None

    screens = True

    @property
    def _mix(self) -> Array:
        return 1.0 if self.l1_ratio is None else self.l1_ratio

    @property
    def active_per_row(self) -> int:
        return 4 if self.l1_ratio is None else 6

    def _weights(self) -> tuple[Array, Array]:
        strength = self.lam if self.factor is None else self.lam * self.factor
        return strength * self._mix, strength * (1 - self._mix)

    def size(self, coef: Array) -> Array:
        terms = self._mix * magnitude(coef) + (1 - self._mix) * coef**2 / 2
        return (terms if self.factor is None else self.factor * terms).sum(-1, keepdims=True)

    def prox(self, point: Array, step: Array, near: Array) -> Array:
        l1, l2 = self._weights()
        shrunk = soft_threshold(point, step * l1)
        return self.feasible(shrunk if self.l1_ratio is None else shrunk / (1 + step * l2))

    def feasible(self, coef: Array) -> Array:
        if self.lower is not None:
            coef = jnp.where(coef < self.lower, self.lower, coef)
        if self.upper is not None:
            coef = jnp.where(coef > self.upper, self.upper, coef)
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

    def screening_score(self, gradient: Array) -> Array:
        l1 = self._weights()[0]
        return jnp.where(l1 > 0, jnp.abs(self._unblocked(0, gradient)) * (1 / l1), jnp.inf)

    def responsive(self, coef: Array, gradient: Array) -> Array:
        """A column held at a limit of 0 moves with that limit."""
        return Penalty.responsive(self._with(lower=None, upper=None), coef, gradient)

    def take(self, columns: Array) -> Self:
        per_column = {name: getattr(self, name) for name in ("factor", "lower", "upper")}
        return self._with(**{name: a[..., columns] for name, a in per_column.items() if a is not None})

    def lambda_range(self, null: Array, gradient: Array, metric: Array, ratio: Array) -> tuple[Array, Array]:
        factor = 1 if self.factor is None else self.factor
        top = divide(divide(jnp.abs(self._unblocked(null, gradient)), factor).max(), self._mix)
        # No lam zeroes a ridge fit: its grid runs from df near 0 to hardly any shrinkage.
        lipschitz = divide(metric, factor)
        softest = jnp.where(lipschitz > 0, lipschitz, jnp.inf).min()
        sparse = self._mix > 0
        return jnp.where(sparse, top, 100 * lipschitz.sum()), ratio * jnp.where(sparse, top, softest)
