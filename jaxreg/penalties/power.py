"""The bridge penalty, `sum(abs(b)**q)`."""

from typing import Any, cast

import jax.numpy as jnp
from jax import lax

from jaxreg.core.lanes import lane_sum
from jaxreg.core.linalg import epsilon
from jaxreg.core.tree import Array, Converted
from jaxreg.penalties.base import Penalty, soft_threshold

_MAX_NEWTON_STEPS = 60


class Power(Penalty):
    q: Converted[Array]

    @property
    def is_convex(self) -> Array:
        return self.q >= 1

    def size(self, coef: Array) -> Array:
        return lane_sum(jnp.where(coef == 0, 0, jnp.abs(jnp.where(coef == 0, 1, coef)) ** self.q))

    def scaled_prox(self, point: Array, step: Array, near: Array) -> Array:
        q, weight = self.q, self.lam * step
        size = _shrunk_size(*lax.stop_gradient((jnp.abs(point), weight, q)))
        safe = jnp.where(size > 0, size, 1)
        # One more Newton step on x + weight q x^(q - 1) = |point| changes nothing, but carries the derivative.
        drag = weight * q * safe ** (q - 1)
        size = jnp.where(
            size > 0,
            safe - (safe + drag - jnp.abs(point)) * lax.stop_gradient(safe / (safe + (q - 1) * drag)),
            0,
        )
        return jnp.where(q == 1, soft_threshold(point, weight), jnp.sign(point) * size)


def _shrunk_size(size: Array, weight: Array, q: Array) -> Array:
    """The minimiser over x >= 0 of `(x - size)^2 / 2 + weight x^q`.

    In log x the stationarity condition is convex, so Newton's method from above falls straight to the root.
    """
    jump = (2 * weight * jnp.maximum(1 - q, 0)) ** (1 / (2 - jnp.minimum(q, 1)))
    survives = (size > jnp.where(q < 1, jump * (2 - q) / (2 * (1 - q)), 0)) & (q != 1)
    log_drag = jnp.log(weight * q) + (q - 2) * jnp.log(size)  # everything is relative to `size`

    def advance(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        log_x, _, turn = state
        own, drag = jnp.exp(log_x), jnp.exp(log_drag + (q - 1) * log_x)
        fall = jnp.where(survives, jnp.log(own + drag) * (own + drag) / (own + (q - 1) * drag), 0)
        return log_x - fall, ((fall > jnp.sqrt(epsilon(size)) / 4) & (own > 0)).any(), turn + 1

    start = jnp.where(q > 1, jnp.minimum(0, -log_drag / (q - 1)), 0)
    log_x = lax.while_loop(lambda s: s[1] & (s[2] < _MAX_NEWTON_STEPS), advance, cast(Any, (start, True, 0)))[0]
    return jnp.where(survives, size * jnp.exp(log_x), 0)
