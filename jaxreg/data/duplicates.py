"""Columns that are copies of each other, up to sign, origin and units, on the rows of a training set."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.flow import if_any_on_cpu
from jaxreg.core.lanes import in_every_lane, take_columns
from jaxreg.core.linalg import contract, divide, epsilon, scrambled
from jaxreg.core.tree import Array, Node
from jaxreg.data.columns import Columns

_PROJECTIONS = 4  # that two columns must agree in
_RELATIVE_GAP = 1e-13  # or two roundings, if that is more


def _agree(a: Array, b: Array, size: Array) -> Array:
    return jnp.abs(a - b) <= max(_RELATIVE_GAP, 2 * epsilon(a)) * size


class Duplicates(Node):
    """Unit column j equals `sign[j]` times unit column `original[j]`, which may be itself. Both are `(K, 1, p)`."""

    original: Array
    sign: Array

    @classmethod
    def of(cls, columns: Columns) -> Self:
        """Copies have the same product with any vector, so sorting by one such product brings them together."""
        (n, p), dtype = columns.X.shape, columns.centre.dtype
        if columns.gram is None:
            roots = jnp.sqrt(columns.training.row_weights())[:, None]
            products = columns.transposed_times(roots * scrambled((_PROJECTIONS, n), dtype))
        else:
            products = contract("rp,kpq->krq", scrambled((_PROJECTIONS, p), dtype), columns.gram)
        sign = jnp.sign(products[:, :1])
        order = jnp.argsort(jnp.abs(products[:, :1])).astype(np.int32)
        ordered = take_columns(products * sign, order)
        size = jnp.abs(ordered[..., 1:]).max(1, keepdims=True)
        repeats = _agree(ordered[..., 1:], ordered[..., :-1], size).all(1, keepdims=True) & (size > 0)
        starts = jnp.where(jnp.pad(repeats, ((0, 0), (0, 0), (1, 0))), 0, jnp.arange(p, dtype=np.int32))
        first = take_columns(order, lax.cummax(starts, 2))
        original = jnp.zeros_like(order).at[in_every_lane(order.shape, order)].set(first)
        return cls(original, jnp.where(original == np.arange(p), 1, sign * take_columns(sign, original)))

    def interchangeable(self, factor: Array, gradient: Array, noise: Array) -> Self:
        """Only the copies that have their original's `factor`, and its `gradient`, a sum of terms of size `noise`."""
        equal = _agree(factor, take_columns(factor, self.original), factor)
        equal &= _agree(gradient, self.sign * take_columns(gradient, self.original), noise)
        return type(self)(jnp.where(equal, self.original, self._positions), jnp.where(equal, self.sign, 1))

    @property
    def _positions(self) -> Array:
        return jnp.arange(self.original.shape[-1], dtype=np.int32)

    @property
    def is_copy(self) -> Array:
        return self.original != self._positions

    def gathered(self, coef: Array) -> Array:
        """Coefficients with the same fit, in which each original takes over those of its copies."""
        return jnp.zeros_like(coef).at[in_every_lane(coef.shape, self.original)].add(coef * self.sign)

    def shared(self, coef: Array) -> Array:
        """Coefficients with the same fit, in which duplicates have equal parts."""
        coef = if_any_on_cpu(self.is_copy & (coef != 0), lambda: self.gathered(coef), lambda: coef)
        share = divide(self.sign, take_columns(self.gathered(self.sign), self.original))
        return take_columns(coef, self.original) * share
