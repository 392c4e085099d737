"""The fused lasso: the size of each coefficient, and of each step between neighbours."""

import jax.numpy as jnp

from jaxreg.core.tree import Array
from jaxreg.penalties.base import Penalty, common_bound, magnitude, soft_threshold
from jaxreg.penalties.taut_string import total_variation_prox


def fused_sizes(coef: Array) -> tuple[Array, Array]:
    return magnitude(coef).sum(-1, keepdims=True), magnitude(jnp.diff(coef)).sum(-1, keepdims=True)


class Fused(Penalty):
    l1_ratio: Array

    def size(self, coef: Array) -> Array:
        levels, steps = fused_sizes(coef)
        return self.l1_ratio * levels + (1 - self.l1_ratio) * steps

    def pool(self, metric: Array) -> Array:
        return common_bound(metric)

    def prox(self, point: Array, step: Array, near: Array) -> Array:
        strength = self.lam * step[..., :1]
        return soft_threshold(
            total_variation_prox(point, strength * (1 - self.l1_ratio), near), strength * self.l1_ratio
        )

    def df(self, coef: Array) -> Array:
        """The number of runs of equal coefficients that are not 0."""
        return ((coef != 0) & (jnp.diff(coef, prepend=0) != 0)).sum(-1)
