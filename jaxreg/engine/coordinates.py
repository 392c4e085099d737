"""The flat vector that an optimiser moves, and the settings that it stands for."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxreg.core.tree import Array, Numeric
from jaxreg.models.base import Model
from jaxreg.models.problem import Settings

_LINEAR_UNIT = 0.25  # a setting with two ends moves by this share of its range where another moves by a factor e
_FURTHEST = 25.0


class Coordinates:
    """Positions are 0 at the model's own values, and logarithmic for a setting without an upper end."""

    def __init__(self, model: Model, zeros: Settings, blocks: dict[str, Array | None]) -> None:
        self.model, self.zeros, self.blocks = model, zeros, blocks
        self.origin, self.parts = ravel_pytree(zeros)
        self.low, self.high = (self.flat({name: self._ends(name)[side] for name in zeros}) for side in (0, 1))

    def flat(self, parts: Mapping[str, Numeric]) -> Array:
        """One vector from some settings' positions, with 0 for the rest."""
        return ravel_pytree({name: zero + parts.get(name, 0) for name, zero in self.zeros.items()})[0]

    def _ends(self, name: str) -> tuple[Numeric, Numeric]:
        within, start = self.model.ranges()[name], getattr(self.model, name)
        if within.high == np.inf:
            return -_FURTHEST, _FURTHEST
        unit = _LINEAR_UNIT * (within.high - within.low)
        return (max(within.low, within.tuned_above) - start) / unit, (within.high - start) / unit

    def settings(self, position: jax.Array) -> Settings:
        return {name: self._value(name, part) for name, part in self.parts(position).items()}

    def _value(self, name: str, part: Array) -> Array:
        within, start = self.model.ranges()[name], getattr(self.model, name)
        part = part if self.blocks.get(name) is None else part[self.blocks[name]]
        if within.high == np.inf:
            return start * jnp.exp(part)
        value = start + _LINEAR_UNIT * (within.high - within.low) * part
        return value - lax.stop_gradient(value - jnp.clip(value, within.low, within.high))  # undo rounding alone
