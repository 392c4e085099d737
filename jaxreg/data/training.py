"""Training sets as row weights, laid out so that one pass over X serves them all."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.flow import even_size
from jaxreg.core.linalg import divide
from jaxreg.core.padding import resized
from jaxreg.core.tree import Array, Index, Node, namespace, present, static


def at_rows(values: Array, rows: Array | None) -> Array:
    """Entries along the last axis, with 0 at the padding position n. None stands for all rows."""
    if rows is None:
        return values
    if namespace(values, rows) is np:
        return resized(values, values.shape[-1] + 1, -1)[..., rows]
    return jnp.asarray(values).at[..., rows].get(mode="fill", fill_value=0)


def response_at(y: Any, rows: Array | None) -> Any:
    """As `at_rows`, but padding repeats the last row: a loss may be undefined at 0, and no weight hides NaN."""
    return y if rows is None else jax.tree.map(lambda values: values.at[rows].get(mode="clip"), y)


def contiguous_chunks(n: int, limit: int) -> Array | None:
    """All rows as `(chunks, size)` positions padded with n, or None if one chunk holds them."""
    size = even_size(n, limit)
    return None if size == n else np.minimum(np.arange(-(-n // size) * size, dtype=np.int32), n).reshape(-1, size)


class Chunks(Node):
    """A pass over the rows. Each chunk adds to one block of sums, and each training set mixes the blocks."""

    rows: Array | None  # (M, m), or None if every chunk is all rows
    weights: Array  # (M, m)
    block: Array  # (M,)
    mix: Array  # (K, blocks), scaled so that each training set has weight 1


class Training(Node):
    """K training sets. Rows that every set treats alike form a cell; a set is a weight for each cell."""

    weights: Array  # (n,), of mean 1 over the rows that count
    cell: Array  # (n,)
    share: Array  # (K, cells)
    chunk_rows: Array | None  # (M, m), each within one cell; None if the cells are too many to be worth it
    chunk_cell: Array | None  # (M,)
    chunk_limit: int = static()

    @property
    def size(self) -> int:
        return len(self.share)

    def last(self) -> Self:
        return self._with(share=self.share[-1:])

    def of_set(self, position: Index) -> Self:
        return self._with(share=self.share[position][None])

    def row_weights(self) -> Array:
        """`(K, n)`, each set's summing to 1."""
        weights = self.unscaled_weights()
        return divide(weights, weights.sum(-1, keepdims=True))

    def unscaled_weights(self) -> Array:
        return self.weights * (self.share if self.share.shape[1] == 1 else self.share[:, self.cell])

    def counts(self) -> Array:
        """The number of rows in each set, `(K,)`."""
        if self.share.shape[1] == 1:  # the compiler would take seconds to fold a scatter of constants
            return (self.share[:, 0] > 0) * (self.weights > 0).sum()
        in_cell = jnp.zeros(self.share.shape[1], np.int32).at[self.cell].add((self.weights > 0).astype(np.int32))
        return ((self.share > 0) * in_cell).sum(-1)

    def chunks(self) -> Chunks:
        if self.chunk_rows is not None:
            weights = at_rows(self.weights, self.chunk_rows)
            totals = (self.share[:, self.chunk_cell] * weights.sum(-1)).sum(-1, keepdims=True)
            return Chunks(self.chunk_rows, weights, present(self.chunk_cell), divide(self.share, totals))
        rows = contiguous_chunks(len(self.weights), self.chunk_limit)
        weights = at_rows(self.row_weights(), rows)
        block = jnp.repeat(jnp.arange(self.size), 1 if rows is None else len(rows))
        rows = None if rows is None else jnp.tile(rows, (self.size, 1))
        return Chunks(rows, weights.reshape(len(block), -1), block, jnp.eye(self.size, dtype=weights.dtype))
