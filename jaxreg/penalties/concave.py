"""Folded concave penalties: they are the lasso's near 0, and level off so that large coefficients are not shrunk."""

from dataclasses import KW_ONLY
from typing import Any, ClassVar, Self, cast

import jax.numpy as jnp

from jaxreg.core.lanes import lane_sum
from jaxreg.core.linalg import divide
from jaxreg.core.tree import Array, Converted
from jaxreg.penalties.base import Penalty, magnitude
from jaxreg.penalties.elastic_net import L1


class FoldedConcave(Penalty):
    """Its slope in `abs(x)` is `lam` up to `knee * lam`, and then falls in a straight line to 0 at `gamma * lam`.

    `factor` multiplies `lam`, for each entry.
    """

    gamma: Converted[Array]
    _: KW_ONLY
    factor: Converted[Array | None] = cast(Any, None)

    knee: ClassVar[float]
    screens = True

    @property
    def lasso(self) -> L1:
        return L1(self.lam, factor=self.factor)

    @property
    def concavity(self) -> Array:
        return 1 / (self.gamma - self.knee)

    @property
    def is_convex(self) -> bool:
        return False

    @property
    def is_valid(self) -> Array:
        return self.lasso.is_valid & jnp.all((self.gamma > self.knee + 1) & (self.gamma < jnp.inf))

    def flattened(self, shape: tuple[int, ...]) -> Self:
        return self._with(factor=self.lasso.flattened(shape).factor)

    def take(self, columns: Array) -> Self:
        return self._with(factor=self.lasso.take(columns).factor)

    def _terms(self, size: Array) -> Array:
        lam = self.lasso.weights()[0]
        size = jnp.minimum(size, self.gamma * lam)
        return lam * size - self.concavity * jnp.maximum(size - self.knee * lam, 0) ** 2 / 2

    def _slopes(self, size: Array) -> Array:
        lam = self.lasso.weights()[0]
        return jnp.clip(self.concavity * (self.gamma * lam - size), 0, lam)

    def lane_value(self, coef: Array) -> Array:
        return lane_sum(self._terms(magnitude(coef)))

    def slope(self, coef: Array) -> Array:
        return jnp.sign(coef) * self._slopes(jnp.abs(coef))

    def tangent(self, coef: Array) -> L1:
        """The weighted lasso that has its slope at `coef`, and lies above it elsewhere."""
        return L1(self.lam, factor=divide(self._slopes(jnp.abs(coef)), self.lam))

    def prox_metric(self, curvature: Array) -> Array:
        """A step of half the longest that leaves `scaled_prox` continuous."""
        return jnp.maximum(curvature, 2 * self.concavity)

    def scaled_prox(self, point: Array, step: Array, near: Array) -> Array:
        lam, size = self.lasso.weights()[0], magnitude(point)
        knee, end, left = self.knee * lam, self.gamma * lam, 1 - step * self.concavity
        soft = jnp.where(size > step * lam, size - step * lam, 0)
        firm = jnp.where(size >= end, size, jnp.where(soft > knee, knee + divide(soft - knee, left), soft))
        # A longer step makes the middle piece concave, so the minimum is in one of the other two.
        low, high = jnp.minimum(soft, knee), jnp.maximum(size, end)
        low_cost, high_cost = ((x - size) ** 2 / 2 + step * self._terms(x) for x in (low, high))
        return jnp.sign(point) * jnp.where(left > 0, firm, jnp.where(low_cost <= high_cost, low, high))

    def residual(self, coef: Array, gradient: Array, subgradient: Array | None) -> Array:
        return self.tangent(coef).residual(coef, gradient, subgradient)

    def screening_score(self, gradient: Array) -> Array:
        return self.lasso.screening_score(gradient)

    def lambda_range(self, null: Array, gradient: Array, metric: Array, ratio: Array) -> tuple[Array, Array]:
        return self.lasso.lambda_range(null, gradient, metric, ratio)


class MCP(FoldedConcave):
    """The sum of `lam * t - t**2 / (2 * gamma)`, where t is `min(abs(x), gamma * lam)`.

    Args:
        lam: The strength of the penalty, at least 0.
        gamma: Above 1.
        factor: A multiplier of `lam` for each entry of x.

    References:
        Zhang (2010), "Nearly unbiased variable selection under minimax concave penalty".

    Examples:
        >>> jr.penalties.MCP(1.0, 3.0).prox([0.5, 2.0, 5.0], 1.0).round(4).tolist()
        [0.0, 1.5, 5.0]
    """

    gamma: Converted[Array] = cast(Any, 3.0)

    knee = 0.0


class SCAD(FoldedConcave):
    """The lasso's penalty up to `lam`, with a slope that then falls to 0 at `gamma * lam`.

    Args:
        lam: The strength of the penalty, at least 0.
        gamma: Above 2.
        factor: A multiplier of `lam` for each entry of x.

    References:
        Fan and Li (2001), "Variable selection via nonconcave penalized likelihood and its oracle properties".

    Examples:
        >>> jr.penalties.SCAD(1.0, 3.7).prox([0.5, 1.5, 5.0], 1.0).tolist()
        [0.0, 0.5, 5.0]
    """

    gamma: Converted[Array] = cast(Any, 3.7)

    knee = 1.0
