"""A SciPy sparse matrix, as equal pieces of its columns: fixed shapes, however uneven the columns are."""

from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.boundary import aligned_empty
from jaxreg.core.tree import Array, static
from jaxreg.data.matrix import Matrix, Scaled
from jaxreg.data.training import at_rows

_BATCH_ENTRIES = 1 << 13


class Sparse(Matrix):
    """`values` and `positions` are `(pieces, width)`, padded with zeros."""

    positions: Array
    owner: Array  # (pieces,), each piece's column
    size: tuple[int, int] = static()
    in_use: tuple[Array, Array] | None = None  # the pieces that products visit, listed first, and their count

    is_dense = False
    is_sparse = True

    @classmethod
    def of(cls, matrix: Any, live: Array, dtype: Any, centre: bool) -> tuple[Self, Array]:
        """The matrix, and what was subtracted from each column: nothing, unless it has no zeros to lose."""
        matrix = matrix.tocsc()
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
        (n, p), counts = matrix.shape, np.diff(matrix.indptr)
        width = int(np.clip(2 ** np.floor(np.log2(max(matrix.nnz / p / 4, 1))), 2, 16))
        pieces = -(-counts // width)
        batch = _BATCH_ENTRIES // width
        grain = max(batch, 2 ** (int(pieces.sum()).bit_length() - 5))  # like matrices share one compiled program
        total = max(-(-int(pieces.sum()) // grain), 1) * grain
        owner = np.zeros(total, np.int32)
        owner[: pieces.sum()] = np.repeat(np.arange(p, dtype=np.int32), pieces)
        filled = np.zeros((total, width), bool)
        filled[: pieces.sum()] = True
        filled[np.cumsum(pieces)[counts > 0] - 1] = np.arange(width) <= (counts[counts > 0, None] - 1) % width
        data, origin = (matrix.data if live.all() else np.where(live[matrix.indices], matrix.data, 0), np.zeros(p))
        if centre and np.any(full := counts == n):
            origin[full] = (
                np.nan_to_num(data[matrix.indptr[:-1][full] + np.flatnonzero(live)[live.sum() // 2]])
                if live.any()
                else 0
            )
            data = data - np.repeat(origin, counts) * live[matrix.indices]
        values, positions = aligned_empty((total, width), dtype), aligned_empty((total, width), np.int32)
        values[...], positions[...] = 0, 0
        values[filled], positions[filled] = data, matrix.indices
        return cls(values, positions, owner, (n, p)), origin

    @property
    def shape(self) -> tuple[int, int]:
        return self.size

    def restricted(self, columns: Array) -> Self:
        """The same, with products that skip all but these columns, a mask `(p,)`."""
        wanted = columns[self.owner]
        return self._with(in_use=(jnp.nonzero(wanted, size=len(wanted))[0], wanted.sum()))

    def _over_pieces(self, add: Callable[[Array, Array, Array, Array], Array], total: Array) -> Array:
        batch = _BATCH_ENTRIES // self.values.shape[1]

        def add_batch(turn: Array, total: Array) -> Array:
            pieces = turn * batch + jnp.arange(batch)
            if self.in_use is None:
                return add(total, self.values[pieces], self.positions[pieces], self.owner[pieces])
            counted, pieces = pieces < self.in_use[1], self.in_use[0][pieces]
            return add(total, self.values[pieces] * counted[:, None], self.positions[pieces], self.owner[pieces])

        return lax.fori_loop(
            0, len(self.owner) // batch if self.in_use is None else -(-self.in_use[1] // batch), add_batch, total
        )

    def rows(self, rows: Array | None) -> Array:
        (n, p), count = self.size, self.size[0] if rows is None else len(rows)
        slot = jnp.arange(n) if rows is None else jnp.full(n, count).at[rows].set(jnp.arange(count), mode="drop")
        return self._over_pieces(
            lambda total, values, positions, owner: total.at[slot[positions], owner[:, None]].add(values, mode="drop"),
            jnp.zeros((count, p), self.dtype),
        )

    def column(self, j: Array) -> Array:
        return self.times((jnp.arange(self.size[1]) == j).astype(self.dtype))

    def times(self, coef: Array, rows: Array | None = None) -> Array:
        lanes = coef.reshape(-1, self.size[1]).T

        def add(total: Array, values: Array, positions: Array, owner: Array) -> Array:
            return total.at[positions].add(values[..., None] * lanes[owner][:, None], mode="promise_in_bounds")

        product = self._over_pieces(add, jnp.zeros((self.size[0], lanes.shape[1]), self.dtype))
        return at_rows(product.T.reshape(*coef.shape[:-1], -1), rows)

    def transposed_times(self, residual: Array, power: int = 1) -> Array:
        lanes = residual.reshape(-1, self.size[0]).T

        def add(total: Array, values: Array, positions: Array, owner: Array) -> Array:
            terms = (
                values[:, k, None] ** power * lanes.at[positions[:, k]].get(mode="promise_in_bounds")
                for k in range(values.shape[1])
            )
            return total.at[owner].add(sum(terms), mode="promise_in_bounds")

        product = self._over_pieces(add, jnp.zeros((self.size[1], lanes.shape[1]), self.dtype))
        return product.T.reshape(*residual.shape[:-1], -1)

    def bad_cells(self, locate: bool) -> Array:
        """By row alone, since cells would make it dense."""
        return super().bad_cells(False)

    def for_steps(self, scale: Array, single: bool) -> Scaled:
        return Scaled(self, scale)
