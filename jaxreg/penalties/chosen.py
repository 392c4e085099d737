"""Least squares on chosen columns, written as a penalty so that it shares the one derivative rule."""

import jax.numpy as jnp

from jaxreg.core.tree import Array
from jaxreg.penalties.base import Penalty


class Chosen(Penalty):
    """Columns outside `mask` stay at 0. Those inside pay `lam * price` for each unit of coefficient."""

    mask: Array
    price: Array

    def scaled_prox(self, point: Array, step: Array, near: Array) -> Array:
        return jnp.where(self.mask, point - step * self.lam * self.price, 0)
