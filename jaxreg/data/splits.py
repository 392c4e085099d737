"""Folds, as cells of rows that every fold treats alike and a weight for each cell in each fold."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from jaxreg.core.padding import resized
from jaxreg.core.tree import Array, Node, namespace, static
from jaxreg.data.training import Training, at_rows

MAX_CELLS = 128  # each cell holds a p x p block; with more cells than this, each training set takes its own pass


class Splits(Node):
    cell: Array  # (n,)
    train: Array  # (K, cells)
    test: Array  # (K, cells)
    test_rows: Array | None  # (K, m), padded with n; None for all rows
    chunk_rows: Array | None  # these three are as in `Training`
    chunk_cell: Array | None
    chunk_limit: int = static()
    with_all_rows: bool = static(default=True)  # all rows make one more training set, after the folds'
    row_by_row: bool = static(default=False)  # its one fold is all rows, and stands for leaving out each in turn

    @classmethod
    def without_folds(cls, n: int, chunk_limit: int) -> Self:
        return cls(np.zeros(n, np.int32), np.ones((0, 1), bool), np.ones((0, 1), bool), None, None, None, chunk_limit)

    def __len__(self) -> int:
        return len(self.train)

    def used(self) -> Array:
        """The rows that are in some fold, or all rows if there is no fold."""
        return self._rows_of(self.train.any(0) | self.test.any(0) | (not self))

    def trained_first(self) -> Array:
        return self._rows_of(self.train[:1].all(0))

    def _rows_of(self, cells: Any) -> Array:
        return namespace(cells, self.cell).asarray(cells)[self.cell]

    def lacks_rows(self, live: Array) -> tuple[Array, Array]:
        """Which folds have no `live` row to train on, and whether all have none to test on."""
        xp, cells = namespace(live, self.cell, self.train, self.test), self.train.shape[1]
        counts = np.bincount(self.cell, live, cells) if xp is np else jnp.bincount(self.cell, 1.0 * live, length=cells)
        occupied = xp.broadcast_to(counts > 0, self.train.shape)
        return ~xp.any(occupied, -1, where=self.train.astype(bool, copy=False)), ~xp.any(self.test.any(0) & occupied[0])

    def some(self, folds: Array, scored: Array) -> Self:
        """Some folds, of which only the `scored` have test rows. The one after the last trains on all rows."""
        xp, known = namespace(folds), namespace(folds).minimum(folds, len(self) - 1)
        train, test = xp.where((folds == known)[:, None], self.train[known], True), self.test[known] * scored[:, None]
        if xp is np and train.shape[1] > MAX_CELLS:  # so that the shapes depend on the size class alone
            train, test = resized(train, len(self.cell), 1), resized(test, len(self.cell), 1)
        test_rows = None if self.test_rows is None else self.test_rows[known]
        return self._with(train=train, test=test, test_rows=test_rows, with_all_rows=False)

    def training(self, weights: Array) -> Training:
        share = jnp.pad(self.train.astype(weights.dtype), ((0, int(self.with_all_rows)), (0, 0)), constant_values=1)
        return Training(weights, self.cell, share, self.chunk_rows, self.chunk_cell, self.chunk_limit)

    def fold_weights(self, weights: Array) -> Array:
        """What each fold counts for in the mean."""
        return weights if self.row_by_row else self.test_weights(weights).sum(-1)

    def test_weights(self, weights: Array) -> Array:
        """`(K, m)`, in step with `test_rows`."""
        cells = at_rows(self.cell, self.test_rows) + np.zeros((len(self), 1), np.int32)
        return namespace(cells, self.test).take_along_axis(self.test, cells, 1) * at_rows(weights, self.test_rows)
