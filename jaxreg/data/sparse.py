"""A SciPy sparse matrix, as equal pieces of its columns: fixed shapes, however uneven the columns are."""

import math
from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.boundary import aligned_empty
from jaxreg.core.tree import Array, static
from jaxreg.data.matrix import Matrix, Scaled
from jaxreg.data.training import at_rows

# Entries in one batch. A scatter holds a term for each entry and lane; a gather sums them as it goes.
_SMALL_BATCH, _LARGE_BATCH = 1 << 14, 1 << 18
_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class Sparse(Matrix):
    """`values` and `positions` are `(pieces, width)`, padded with zeros. A choice of columns shares them."""

    positions: Array
    first: Array  # (p,), each column's first piece
    counts: Array  # (p,), of its pieces
    owner: Array | None  # (pieces,), each piece's column; None for a choice of columns
    n: int = static()

    is_dense = False
    is_sparse = True

    @classmethod
    def of(cls, matrix: Any, live: Array, typical: Array, dtype: Any) -> tuple[Self, Array]:
        """The matrix, and what was subtracted from each column: nothing, unless it has no zeros to lose."""
        matrix = matrix.tocsc()
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
        (n, p), entries = matrix.shape, np.diff(matrix.indptr)
        data, origin = _shifted(matrix, live, typical, entries == n)
        width = int(np.clip(2 ** np.floor(np.log2(max(matrix.nnz / p / 8, 1))), 2, 16))
        counts = (-(-entries // width)).astype(np.int32)
        ends = np.cumsum(counts, dtype=np.int32)
        used = int(ends[-1])
        grain = max(_SMALL_BATCH // width, 1 << max(used.bit_length() - 6, 0))  # like matrices share one program
        total = max(-(-used // grain), 1) * grain

        filled = np.zeros((total, width), bool)
        filled[:used] = True
        filled[ends[counts > 0] - 1] = np.arange(width) <= (entries[counts > 0, None] - 1) % width
        values, positions = aligned_empty((total, width), dtype), aligned_empty((total, width), np.int32)
        values[...], positions[...] = 0, 0
        values[filled], positions[filled] = data, matrix.indices
        owner = aligned_empty((total,), np.int32)
        owner[:used], owner[used:] = np.repeat(np.arange(p, dtype=np.int32), counts), 0
        return cls(values, positions, ends - counts, counts, owner, n), origin

    @property
    def shape(self) -> tuple[int, int]:
        return self.n, len(self.counts)

    def take(self, columns: Array) -> Self:
        return self._with(first=self.first[columns], counts=self.counts[columns], owner=None)

    def restricted(self, wanted: Array) -> Self:
        """With zeros in place of all but the `wanted` columns, a mask `(p,)`. Products skip them."""
        return self._with(counts=self.counts * wanted, owner=None)

    def _over_pieces(self, add: Callable[[Array, Array, Array, Array], Array], total: Array, entries: int) -> Array:
        """Fold `add(total, values, positions, columns)` over batches of pieces, of at most so many `entries`."""
        length, width = self.values.shape
        if self.owner is not None:
            batch, whole = math.gcd(length, entries // width), (self.values, self.positions, self.owner)

            def add_run(turn: Array, total: Array) -> Array:
                return add(total, *(lax.dynamic_slice_in_dim(part, turn * batch, batch) for part in whole))

            return lax.fori_loop(0, length // batch, add_run, total)

        batch, ends = _SMALL_BATCH // width, jnp.cumsum(self.counts, dtype=np.int32)
        skipped = self.first - (ends - self.counts)

        def add_chosen(turn: Array, total: Array) -> Array:
            place = turn * batch + jnp.arange(batch, dtype=np.int32)
            columns = jnp.minimum(jnp.searchsorted(ends, place, side="right"), len(ends) - 1)
            pieces = jnp.where(place < ends[-1], place + skipped[columns], 0)
            values = jnp.where(place[:, None] < ends[-1], self.values[pieces], 0)
            return add(total, values, self.positions[pieces], columns)

        return lax.fori_loop(np.int32(0), -(-ends[-1] // batch), add_chosen, total)

    def rows(self, rows: Array | None) -> Array:
        count = self.n if rows is None else len(rows)
        slot = jnp.arange(count)
        slot = slot if rows is None else jnp.full(self.n, count).at[rows].set(slot, mode="drop")

        def add(total: Array, values: Array, positions: Array, columns: Array) -> Array:
            return total.at[slot[positions], columns[:, None]].add(values, mode="drop")

        return self._over_pieces(add, jnp.zeros((count, self.shape[1]), self.dtype), _SMALL_BATCH)

    def times(self, coef: Array, rows: Array | None = None) -> Array:
        lanes = coef.reshape(-1, self.shape[1]).T

        def add(total: Array, values: Array, positions: Array, columns: Array) -> Array:
            return total.at[positions].add(values[..., None] * lanes[columns][:, None], **_IN_BOUNDS)

        product = self._over_pieces(add, jnp.zeros((self.n, lanes.shape[1]), self.dtype), _SMALL_BATCH)
        return at_rows(product.T.reshape(*coef.shape[:-1], -1), rows)

    def transposed_times(self, residual: Array, power: int = 1) -> Array:
        lanes = residual.reshape(-1, self.n).T

        def add(total: Array, values: Array, positions: Array, columns: Array) -> Array:
            # Written out, the sum is three times as fast as a reduction.
            terms = (
                values[:, k, None] ** power * lanes.at[positions[:, k]].get(**_IN_BOUNDS)
                for k in range(values.shape[1])
            )
            return total.at[columns].add(sum(terms), **_IN_BOUNDS)

        product = self._over_pieces(add, jnp.zeros((self.shape[1], lanes.shape[1]), self.dtype), _LARGE_BATCH)
        return product.T.reshape(*residual.shape[:-1], -1)

    def bad_cells(self, locate: bool) -> Array:
        """By row alone, since cells would make it dense."""
        return super().bad_cells(False)

    def for_steps(self, scale: Array, single: bool) -> Scaled:
        return Scaled(self, scale)


def _shifted(matrix: Any, live: Array, typical: Array, full: Array) -> tuple[Array, Array]:
    """The entries, 0 in deleted rows, with each `full` column measured from a `typical` row; and those origins."""
    data, origin = matrix.data, np.zeros(len(full))
    if full.any() and len(typical):
        origin[full] = np.nan_to_num(data[matrix.indptr[:-1][full] + typical[len(typical) // 2]])
        data = data - np.repeat(origin, np.diff(matrix.indptr))
    return (data if live.all() else np.where(live[matrix.indices], data, 0)), origin
