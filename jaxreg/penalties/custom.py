"""A user's penalty, written for one coefficient vector and applied to every lane."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxreg.core.tree import Array
from jaxreg.penalties.base import Penalty, common_bound


class Custom(Penalty):
    own: Any

    def size(self, coef: Array) -> Array:
        sizes = jax.vmap(self.own.value)(coef.reshape(-1, coef.shape[-1]))
        if sizes.ndim != 1:
            raise ValueError(f"penalty.value must return one number; got shape {sizes.shape[1:]}")
        return sizes.reshape(*coef.shape[:-1], 1).astype(coef.dtype)

    def pool(self, metric: Array) -> Array:
        return common_bound(metric)

    def _prox(self, point: Array, weight: Array) -> Array:
        vectors = point.reshape(-1, point.shape[-1])
        result = jax.vmap(self.own.prox)(vectors, jnp.broadcast_to(weight[..., 0], point.shape[:-1]).reshape(-1))
        if result.shape != vectors.shape:
            raise ValueError(f"penalty.prox must return a vector of shape {vectors.shape[1:]}; got {result.shape[1:]}")
        return result.reshape(point.shape).astype(point.dtype)

    def prox(self, point: Array, step: Array, near: Array) -> Array:
        return self._prox(point, self.lam * step[..., :1])

    def feasible(self, coef: Array) -> Array:
        """With next to no step, `prox` only enforces the penalty's constraints."""
        return self._prox(coef, jnp.full(1, 1e-30, coef.dtype))
