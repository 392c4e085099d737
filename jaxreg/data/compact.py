"""A matrix of narrow integers, such as genotypes, widened one tile at a time."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.flow import even_size
from jaxreg.core.linalg import contract
from jaxreg.core.tree import Array, static
from jaxreg.data.matrix import Matrix, Scaled

_TILE_ENTRIES = 1 << 20


class Compact(Matrix):
    origin: Array  # (p,), in the same type; it is subtracted as each tile is widened
    wide_type: Any = static()

    is_dense = False

    @property
    def dtype(self) -> jnp.dtype:
        return self.wide_type

    def rows(self, rows: Array | None) -> Array:
        return super().rows(rows).astype(self.dtype) - self.origin.astype(self.dtype)

    def take(self, columns: Array) -> Matrix:
        return self._with(values=super().take(columns).values, origin=self.origin[columns])

    def _by_tiles(self, product: Callable[[Array, Array], Array], vectors: Array, summed: int) -> Array:
        """Contract `vectors` with axis `summed`. Tiles cut the longer axis; the last overlaps the one before."""
        axis = int(self.shape[1] > self.shape[0])
        length = self.shape[axis]
        size = even_size(length, max(_TILE_ENTRIES // self.shape[1 - axis], 64))

        def add_tile(tile: Array, total: Array) -> Array:
            start = jnp.minimum(tile * size, length - size)
            origin = lax.dynamic_slice_in_dim(self.origin, start, size) if axis else self.origin
            values = lax.dynamic_slice_in_dim(self.values, start, size, axis).astype(self.dtype)
            values = lax.optimization_barrier(values - origin.astype(self.dtype))
            if axis != summed:
                return lax.dynamic_update_slice_in_dim(total, product(vectors, values), start, -1)
            fresh = start + jnp.arange(size) >= tile * size
            return total + product(lax.dynamic_slice_in_dim(vectors, start, size, -1) * fresh, values)

        return lax.fori_loop(
            0, -(-length // size), add_tile, jnp.zeros((*vectors.shape[:-1], self.shape[1 - summed]), self.dtype)
        )

    def times(self, coef: Array, rows: Array | None = None) -> Array:
        matrix = self if rows is None else self._with(values=super().rows(rows))
        return matrix._by_tiles(lambda coef, tile: contract("...p,np->...n", coef, tile), coef, 1)

    def transposed_times(self, residual: Array, power: int = 1) -> Array:
        return self._by_tiles(lambda residual, tile: contract("...n,np->...p", residual, tile**power), residual, 0)

    def bad_cells(self) -> Array:
        return np.array(False)

    def single_precision(self, scale: Array) -> Scaled:
        return Scaled(self._with(wide_type=np.dtype(np.float32)), scale)
