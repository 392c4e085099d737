"""The fused lasso: the size of each coefficient, and of each step between neighbours."""

from typing import Any, cast

import jax.numpy as jnp

from jaxreg.core.lanes import lane_sum
from jaxreg.core.tree import Array, Converted
from jaxreg.penalties.base import Penalty, common_bound, is_share, magnitude, soft_threshold
from jaxreg.penalties.taut_string import total_variation_prox


def fused_sizes(coef: Array) -> tuple[Array, Array]:
    return lane_sum(magnitude(coef)), lane_sum(magnitude(jnp.diff(coef)))


class Fused(Penalty):
    """`lam * (l1_ratio * sum(abs(x)) + (1 - l1_ratio) * sum(abs(diff(x))))`, for a vector x.

    Args:
        lam: The strength of the penalty, at least 0.
        l1_ratio: The share of the first term, from 0 to 1.

    References:
        Tibshirani, Saunders, Rosset, Zhu and Knight (2005), "Sparsity and smoothness via the fused lasso".

    Examples:
        >>> jr.penalties.Fused(1.0, 0.0).prox([0.0, 0.0, 3.0, 3.0], 1.0).tolist()
        [0.5, 0.5, 2.5, 2.5]
    """

    l1_ratio: Converted[Array] = cast(Any, 0.5)

    links = True

    def flattened(self, shape: tuple[int, ...]) -> Penalty:
        if len(shape) > 1:
            raise ValueError(f"the Fused penalty needs a vector, whose neighbours it links; got shape {shape}")
        return self

    @property
    def is_valid(self) -> Array:
        return super().is_valid & is_share(self.l1_ratio)

    def size(self, coef: Array) -> Array:
        levels, steps = fused_sizes(coef)
        return self.l1_ratio * levels + (1 - self.l1_ratio) * steps

    def prox_metric(self, curvature: Array) -> Array:
        return common_bound(curvature)

    def scaled_prox(self, point: Array, step: Array, near: Array) -> Array:
        strength = self.lam * step[..., :1]
        return soft_threshold(
            total_variation_prox(point, strength * (1 - self.l1_ratio), near), strength * self.l1_ratio
        )

    def df(self, coef: Array) -> Array:
        """The number of runs of equal coefficients that are not 0."""
        return ((coef != 0) & (jnp.diff(coef, prepend=0) != 0)).sum(-1)
