"""A fit on chosen columns, written as a penalty so that it shares the one derivative rule."""

import jax.numpy as jnp

from jaxreg.core.lanes import lane_sum
from jaxreg.core.tree import Array
from jaxreg.penalties.base import Penalty


class Chosen(Penalty):
    """Columns outside `mask` stay at 0. Those inside pay `lam * price` for each unit of coefficient."""

    mask: Array
    price: Array

    def size(self, coef: Array) -> Array:
        return lane_sum(self.price * coef)

    def scaled_prox(self, point: Array, step: Array, near: Array) -> Array:
        return jnp.where(self.mask, point - step * self.lam * self.price, 0)
