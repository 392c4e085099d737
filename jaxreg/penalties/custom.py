"""A user's penalty, written for one array and applied to every lane."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxreg.core.lanes import lane_sum
from jaxreg.core.tree import Array, Node, static
from jaxreg.penalties.base import Penalty, common_bound

_NEGLIGIBLE_STEP = 1e-30


class _Opaque(Node):
    """A penalty that is not a pytree is compiled in whole."""

    own: Any = static()

    def value(self, coef: Array) -> Array:
        return self.own.value(coef)

    def prox(self, v: Array, step: Array) -> Array:
        return self.own.prox(v, step)


def checked_penalty(penalty: Any) -> Any:
    """The user's penalty, as a pytree."""
    if not all(callable(getattr(penalty, method, None)) for method in ("value", "prox")):
        raise TypeError(f"penalty must have the methods value(coef) and prox(v, step); got {penalty!r}")
    return _Opaque(penalty) if jax.tree_util.all_leaves([penalty]) else penalty


class Custom(Penalty):
    own: Any
    shape: tuple[int, ...] = static()  # of the array that `own` takes

    links = True

    def size(self, coef: Array) -> Array:
        sizes = jax.vmap(self.own.value)(coef.reshape(-1, *self.shape))
        if sizes.ndim != 1:
            raise ValueError(f"penalty.value must return one number; got shape {sizes.shape[1:]}")
        return lane_sum(sizes.reshape(*coef.shape[:-1], 1).astype(coef.dtype))

    def prox_metric(self, curvature: Array) -> Array:
        return common_bound(curvature)

    def _prox(self, point: Array, weight: Array) -> Array:
        arrays = point.reshape(-1, *self.shape)
        result = jax.vmap(self.own.prox)(arrays, jnp.broadcast_to(weight[..., 0], point.shape[:-1]).reshape(-1))
        if result.shape != arrays.shape:
            raise ValueError(f"penalty.prox must return an array of shape {self.shape}; got {result.shape[1:]}")
        return result.reshape(point.shape).astype(point.dtype)

    def scaled_prox(self, point: Array, step: Array, near: Array) -> Array:
        return self._prox(point, self.lam * step[..., :1])

    def feasible(self, coef: Array) -> Array:
        """With next to no step, `prox` only enforces the penalty's constraints."""
        return self._prox(coef, jnp.full(1, _NEGLIGIBLE_STEP, coef.dtype))
