"""Every form of `folds`, reduced on the host to cells of rows and a weight for each cell in each fold."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxreg.core.boundary import Boundary
from jaxreg.core.flow import even_size
from jaxreg.core.padding import resized, size_class
from jaxreg.core.programs import compiled
from jaxreg.core.tree import Array, is_traced
from jaxreg.data.convert import as_labels
from jaxreg.data.splits import MAX_CELLS, Splits
from jaxreg.folds import Folds, shuffled

_MAX_FOLDS = 25_000


class Layout(NamedTuple):
    """How the rows of X are held."""

    length: int  # with the padding
    chunk_limit: int
    shards: int


class Cells(NamedTuple):
    """Folds before they are laid out. The first three are as in `Splits`."""

    cell: Array
    train: Array
    test: Array
    order: Array | None = None  # a traced shuffle: row `order[i]` takes the place of row i
    is_default: bool = False  # they follow from the counts of rows and folds alone


def read_folds(folds: Any, key: Any, X: Any, y: Any, n: int, boundary: Boundary) -> Cells:
    counted = isinstance(folds, int | np.integer) and not isinstance(folds, bool)
    if key is not None and not counted:
        raise ValueError("key shuffles the rows for a count of folds; leave it out when folds fixes the rows")
    if counted:
        if not 2 <= folds <= n:
            raise ValueError(f"folds must be from 2 to the number of rows, {n}; got {folds}")
        if key is None:
            return _default_cells(n, int(folds))
        order = boundary.run(_permutation, np.uint32(key % 2**32) if isinstance(key, int | np.integer) else key, n)
        labels = np.arange(n) % folds
        if is_traced(order):
            return _of_labels(labels, int(folds))._replace(order=order)
        return _of_labels(labels[np.argsort(np.asarray(order))], int(folds))
    if isinstance(folds, str):
        if folds != "loo":
            raise ValueError(f'folds must be a count, labels, "loo", a splitter or jr.Folds; got {folds!r}')
        folds = np.arange(n)
    if hasattr(folds, "split"):
        folds = _split(folds, n, X, y)
    if _holds_pairs(folds):
        folds = Folds(*(np.stack([_times_listed(rows, n) for rows in side]) for side in zip(*folds)))
    if isinstance(folds, Folds):
        return _of_weights(folds, n)
    distinct, labels = as_labels(folds, "folds")
    if len(labels) != n or len(distinct) < 2:
        raise ValueError(
            f"folds must give each of the {n} rows one of 2 or more labels; "
            f"got {len(labels)} entries and {len(distinct)} labels"
        )
    return _of_labels(labels, len(distinct))


def _holds_pairs(folds: Any) -> bool:
    """Whether it lists `(train, test)` pairs, and not a label for each row."""
    first = folds[0] if isinstance(folds, list | np.ndarray) and len(folds) else None
    return isinstance(first, tuple | list | np.ndarray) and len(first) == 2


def _times_listed(rows: Any, n: int) -> Array:
    try:
        positions = np.arange(n)[np.asarray(rows) if len(rows) else slice(0)]
    except (IndexError, TypeError) as error:
        raise ValueError(f"folds must list rows by their positions from 0 to {n - 1}, or by a mask ({error})") from None
    return np.bincount(np.asarray(positions, int), minlength=n).astype(np.int16)


@functools.lru_cache(maxsize=4)
def _default_cells(n: int, k: int) -> Cells:
    return _of_labels(shuffled(n) % k, k)._replace(is_default=True)


@compiled
def _permutation(key: Array, n: int) -> Array:
    is_seed = key.dtype == np.uint32 and not key.ndim
    return jax.random.permutation(jax.random.key(key) if is_seed else key, np.arange(n, dtype=np.int32))


def _of_labels(labels: Array, k: int) -> Cells:
    if k > _MAX_FOLDS:
        raise ValueError(
            f"folds asks for {k} refits, too many to finish; use fewer, or the `loo` of a ridge or spline fit"
        )
    # An identity matrix is a window that slides over one vector, so that n folds do not take n^2 bytes.
    spike = np.arange(2 * k - 1) == k - 1
    return Cells(labels, sliding_window_view(~spike, k)[::-1], sliding_window_view(spike, k)[::-1])


def _split(splitter: Any, n: int, X: Any, y: Any) -> list[tuple[Array, Array]]:
    known_y = None if any(map(is_traced, jax.tree.leaves(y))) else getattr(y, "event", y)
    try:
        return list(splitter.split(np.zeros((n, 1)) if is_traced(X) else X, known_y))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"folds could not split the rows ({error}); pass labels, or jr.folds.grouped(groups)"
        ) from error


def _of_weights(folds: Folds, n: int) -> Cells:
    train, test = folds.train, folds.test
    if train.shape != test.shape or train.shape[1:] != (n,) or not len(train):
        raise ValueError(
            f"folds.train and folds.test must both have shape (K, {n}); got {train.shape} and {test.shape}"
        )
    if is_traced(train) or is_traced(test):
        return Cells(np.arange(n), train, test)
    train, test = np.asarray(train), np.asarray(test)
    cell, first = np.zeros(n, np.int32), np.zeros(1, int)
    for weights in (*train, *test):
        # Split each cell whose rows disagree, until none does.
        while len(first) <= MAX_CELLS and len(odd := np.flatnonzero(weights != weights[first][cell])):
            _, firsts, codes = np.unique(cell[odd], return_index=True, return_inverse=True)
            cell[odd], first = len(first) + codes, np.append(first, odd[firsts])
    if len(first) > MAX_CELLS:
        return Cells(np.arange(n), train, test)
    return Cells(cell, train[:, first], test[:, first])


def lay_out(cells: Cells, layout: Layout) -> Splits:
    return _default_splits(len(cells.cell), len(cells.train), layout) if cells.is_default else _lay_out(cells, layout)


@functools.lru_cache(maxsize=4)
def _default_splits(n: int, k: int, layout: Layout) -> Splits:
    return _lay_out(_default_cells(n, k), layout)


def _lay_out(cells: Cells, layout: Layout) -> Splits:
    """With the rows of each test set, and those of each cell if one pass over X can serve all training sets."""
    cell, train, test, order, _ = cells
    n, cell, limit = layout.length, cell.astype(np.int32), layout.chunk_limit
    if is_traced(train) or is_traced(test):
        return Splits(cell, train, test, None, None, None, limit)
    sizes = np.bincount(cell)
    by_cell = np.argsort(cell.astype(np.min_scalar_type(len(sizes))), kind="stable").astype(np.int32)
    members = np.split(by_cell, np.cumsum(sizes)[:-1])
    tested = [np.concatenate([by_cell[:0], *(members[c] for c in np.flatnonzero(weights))]) for weights in test]
    test_rows, chunk_rows, chunk_cell = np.concatenate(_in_chunks(tested, layout, 2 * n)), None, None
    if len(sizes) <= min(MAX_CELLS, 3 * len(train) + 2) and len(train) <= MAX_CELLS // 2:
        chunks = _in_chunks(members, layout, min(limit, -(-2 * n // len(sizes))))
        chunk_rows = np.concatenate(chunks)
        chunk_cell = np.repeat(np.arange(len(sizes), dtype=np.int32), list(map(len, chunks)))
    elif len(sizes) == len(cell) > len(train):  # each row has weights of its own
        train, test = resized(train, n, 1), resized(test, n, 1)
    if order is not None:
        moved, cell = jnp.append(order, np.int32(n)), jnp.asarray(cell)[jnp.argsort(order)]
        test_rows, chunk_rows = jax.tree.map(lambda rows: moved[rows], (test_rows, chunk_rows))
    return Splits(resized(cell, n), train, test, test_rows, chunk_rows, chunk_cell, limit)


def _in_chunks(groups: list[Any], layout: Layout, limit: int) -> list[Any]:
    """Each group of rows as chunks `(count, size)` of one size, padded with n, with an equal part for each shard."""
    n, shards = layout.length, layout.shards
    parts = [
        [rows[rows // (n // shards) == shard] for shard in range(shards)] if shards > 1 else [rows] for rows in groups
    ]
    lengths = [max(1, *map(len, group)) for group in parts]
    if shards == 1 and max(lengths) <= -(-n // len(groups)) and len(groups) <= MAX_CELLS:
        lengths = [-(-n // len(groups))] * len(groups)  # their shapes then depend on the size class alone
    elif shards == 1:
        lengths = [size_class(length, 8) for length in lengths]
    size, chunks = even_size(max(lengths), limit // shards), []
    for group, length in zip(parts, lengths):
        padded = np.stack([resized(part, -(-length // size) * size, fill=n) for part in group])
        chunks.append(padded.reshape(shards, -1, size).swapaxes(0, 1).reshape(-1, shards * size))
    return chunks
