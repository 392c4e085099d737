"""Every form of `folds`, reduced on the host to cells of rows and a weight for each cell in each fold."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.boundary import is_traced, namespace
from jaxreg.core.flow import even_size
from jaxreg.core.tree import Array, Node, static
from jaxreg.data.convert import as_labels
from jaxreg.data.training import Training, at_rows
from jaxreg.folds import Folds, shuffled

_MAX_CELLS = 128  # each cell holds a p x p block
_MAX_SPLIT_ENTRIES = 1 << 29


class Cut(NamedTuple):
    rows: int  # the most in one chunk
    shards: int


class Splits(Node):
    cell: Array  # (n,)
    train: Array  # (K, cells)
    test: Array  # (K, cells)
    test_rows: Array | None  # (K, m), padded with n; None for all rows
    chunk_rows: Array | None
    chunk_cell: Array | None
    row_by_row: bool = static(default=False)  # one split of all rows, which stands for leaving out each in turn

    def __len__(self) -> int:
        return len(self.train)

    def used(self) -> Array:
        """The rows that are in some fold."""
        return self._rows_of(((self.train != 0) | (self.test != 0)).any(0))

    def trained_first(self) -> Array:
        return self._rows_of(self.train[0] != 0)

    def _rows_of(self, cells: Array) -> Array:
        return namespace(cells, self.cell).asarray(cells)[self.cell]

    def some(self, folds: Array, scored: Array) -> Self:
        """Some folds, of which only the `scored` have test rows. The one after the last trains on all rows."""
        known = jnp.minimum(folds, len(self) - 1)
        return self._with(
            train=jnp.where((folds == known)[:, None], self.train[known], True),
            test=self.test[known] * scored[:, None],
            test_rows=None if self.test_rows is None else self.test_rows[known],
        )

    def training(self, weights: Array, chunk_limit: int, with_all_rows: bool) -> Training:
        share = self.train.astype(weights.dtype)
        share = jnp.concatenate([share, jnp.ones_like(share[:1])]) if with_all_rows else share
        return Training(weights, self.cell, share, self.chunk_rows, self.chunk_cell, chunk_limit)

    def fold_weights(self, weights: Array) -> Array:
        """What each fold counts for in the mean."""
        return weights if self.row_by_row else self.test_weights(weights).sum(-1)

    def test_weights(self, weights: Array) -> Array:
        """`(K, m)`, in step with `test_rows`."""
        cells = at_rows(self.cell, self.test_rows) + jnp.zeros((len(self), 1), self.cell.dtype)
        return jnp.take_along_axis(self.test, cells, 1) * at_rows(weights, self.test_rows)


def reusable(folds: Any) -> Any:
    """Labels or splits that come as a generator or the like, as a list, since a verb may read them twice."""
    is_sequence = isinstance(folds, Iterable) and not isinstance(folds, str) and not hasattr(folds, "__array__")
    return list(folds) if is_sequence else folds


def make_splits(folds: Any, key: Any, n: int, cut: Cut, X: Any, y: Any, cheap_loo: bool) -> Splits:
    counted = isinstance(folds, int | np.integer) and not isinstance(folds, bool)
    if key is not None and not counted:
        raise ValueError("key shuffles the rows for a count of folds; leave it out when folds fixes the rows")
    if counted:
        if not 2 <= folds <= n:
            raise ValueError(f"folds must be from 2 to the number of rows, {n}; got {folds}")
        if key is None:
            return _default_splits(n, int(folds), cut)
        key = jax.random.key(key) if isinstance(key, int | np.integer) else key
        order, labels = jax.random.permutation(key, np.arange(n, dtype=np.int32)), np.arange(n) % folds
        if is_traced(order):
            return _reordered(_of_labels(labels, cut), order)
        return _of_labels(labels[np.argsort(np.asarray(order))], cut)
    if isinstance(folds, str):
        if folds != "loo":
            raise ValueError(f'folds must be a count, labels, "loo", a splitter or jr.Folds; got {folds!r}')
        if cheap_loo and n > 1:
            return Splits(np.zeros(n, np.int32), np.ones((1, 1), bool), np.ones((1, 1), bool), None, None, None, True)
        folds = np.arange(n)
    if hasattr(folds, "split"):
        folds = _split(folds, n, X, y)
    if _holds_pairs(folds):
        folds = Folds(*(np.stack([_times_listed(rows, n) for rows in side]) for side in zip(*folds)))
    if isinstance(folds, Folds):
        return _of_weights(folds, n, cut)
    distinct, labels = as_labels(folds, "folds")
    if len(labels) != n or len(distinct) < 2:
        raise ValueError(
            f"folds must give each of the {n} rows one of 2 or more labels; "
            f"got {len(labels)} entries and {len(distinct)} labels"
        )
    return _of_labels(labels, cut)


def _holds_pairs(folds: Any) -> bool:
    """Whether it lists `(train, test)` pairs, and not a label for each row."""
    first = folds[0] if isinstance(folds, list | np.ndarray) and len(folds) else None
    return isinstance(first, tuple | list | np.ndarray) and len(first) == 2


def _times_listed(rows: Any, n: int) -> Array:
    try:
        positions = np.arange(n)[np.asarray(rows)] if len(rows) else []
    except (IndexError, TypeError) as error:
        raise ValueError(f"folds must list rows by their positions from 0 to {n - 1}, or by a mask ({error})") from None
    return np.bincount(np.asarray(positions, int), minlength=n).astype(np.int16)


@functools.lru_cache(maxsize=4)
def _default_splits(n: int, k: int, cut: Cut) -> Splits:
    return _of_labels(shuffled(n) % k, cut)


def _reordered(splits: Splits, order: Array) -> Splits:
    """Row `order[i]` takes the place of row i."""
    moved = jnp.append(order, np.int32(len(order)))
    chunk_rows = None if splits.chunk_rows is None else moved[splits.chunk_rows]
    return splits._with(
        cell=jnp.asarray(splits.cell)[jnp.argsort(order)], test_rows=moved[splits.test_rows], chunk_rows=chunk_rows
    )


def _of_labels(labels: Array, cut: Cut) -> Splits:
    k = int(labels.max()) + 1
    if k * k > _MAX_SPLIT_ENTRIES:
        raise ValueError(
            f"folds asks for {k} refits, too many to finish; use fewer, or the `loo` of a ridge or spline fit"
        )
    test = np.eye(k, dtype=bool)
    return _of_cells(labels, ~test, test, cut)


def _split(splitter: Any, n: int, X: Any, y: Any) -> list[tuple[Array, Array]]:
    known_y = None if any(map(is_traced, jax.tree.leaves(y))) else getattr(y, "event", y)
    try:
        return list(splitter.split(np.zeros((n, 1)) if is_traced(X) else X, known_y))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"folds could not split the rows ({error}); pass labels, or jr.folds.grouped(groups)"
        ) from error


def _of_weights(folds: Folds, n: int, cut: Cut) -> Splits:
    train, test = folds.train, folds.test
    if train.shape != test.shape or train.shape[1:] != (n,) or not len(train):
        raise ValueError(
            f"folds.train and folds.test must both have shape (K, {n}); got {train.shape} and {test.shape}"
        )
    if is_traced(train) or is_traced(test):
        return Splits(np.arange(n, dtype=np.int32), train, test, None, None, None)
    train, test = np.asarray(train), np.asarray(test)
    cell, first = np.zeros(n, np.int32), np.zeros(1, int)
    for weights in (*train, *test):
        # Split each cell whose rows disagree, until none does.
        while len(first) <= _MAX_CELLS and len(odd := np.flatnonzero(weights != weights[first][cell])):
            _, firsts, codes = np.unique(cell[odd], return_index=True, return_inverse=True)
            cell[odd], first = len(first) + codes, np.append(first, odd[firsts])
    if len(first) > _MAX_CELLS:
        return _of_cells(np.arange(n), train, test, cut)
    return _of_cells(cell, train[:, first], test[:, first], cut)


def _of_cells(cell: Array, train: Array, test: Array, cut: Cut) -> Splits:
    n, cell = len(cell), cell.astype(np.int32)
    sizes = np.bincount(cell)
    members = np.split(
        np.argsort(cell.astype(np.min_scalar_type(len(sizes))), kind="stable").astype(np.int32), np.cumsum(sizes)[:-1]
    )
    tested = [np.concatenate([members[0][:0], *(members[c] for c in np.flatnonzero(weights))]) for weights in test]
    test_rows = np.concatenate(_in_chunks(tested, n, Cut(n, cut.shards)))
    if len(sizes) > min(_MAX_CELLS, 3 * len(train) + 2) or len(train) > _MAX_CELLS // 2:
        return Splits(cell, train, test, test_rows, None, None)
    chunks = _in_chunks(members, n, cut._replace(rows=min(cut.rows, -(-2 * n // len(sizes)))))
    chunk_cell = np.repeat(np.arange(len(sizes), dtype=np.int32), list(map(len, chunks)))
    return Splits(cell, train, test, test_rows, np.concatenate(chunks), chunk_cell)


def _in_chunks(groups: list[Array], n: int, cut: Cut) -> list[Array]:
    """Each group of rows as chunks `(count, size)` of one size, padded with n, with an equal part for each shard."""
    parts = [
        [rows[rows // (n // cut.shards) == shard] for shard in range(cut.shards)] if cut.shards > 1 else [rows]
        for rows in groups
    ]
    size = even_size(max(1, *(len(part) for group in parts for part in group)), cut.rows // cut.shards)
    chunks = []
    for group in parts:
        padded = np.full((cut.shards, max(-(-max(map(len, group)) // size), 1) * size), n, np.int32)
        for row, part in zip(padded, group):
            row[: len(part)] = part
        chunks.append(padded.reshape(cut.shards, -1, size).swapaxes(0, 1).reshape(-1, cut.shards * size))
    return chunks
