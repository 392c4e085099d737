"""Compressed sparse rows with a fixed number of entries, and their product with many vectors at once."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
lazy from jax.experimental.sparse import BCSR

from jaxreg.core.device import current_device
from jaxreg.core.flow import in_chunks
from jaxreg.core.tree import Array, Node, Numeric, present

VECTORS_PER_BATCH = 16  # the CPU kernel is three to five times slower on any count that is not a multiple of this
_TERMS_PER_SUM = 32  # terms that an accelerator sums at a time
_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class CSR(Node):
    """Entries past `indptr[-1]` are padding. They are 0, and cost a product nothing on a CPU."""

    data: Array
    indices: Array
    indptr: Array

    @property
    def n_rows(self) -> int:
        return len(self.indptr) - 1

    @property
    def counts(self) -> Array:
        return jnp.diff(self.indptr)

    def row_of_entries(self) -> Array:
        return _repeated_positions(self.indptr, len(self.data))

    def dense(self, n_columns: int) -> Array:
        zeros = jnp.zeros((self.n_rows, n_columns), self.data.dtype)
        return zeros.at[self.row_of_entries(), self.indices].add(self.data, **_IN_BOUNDS)

    def take_rows(self, rows: Array, wanted: Numeric, capacity: int | None = None) -> Self:
        """Those that are not `wanted` are left empty. `capacity` bounds the entries of the others."""
        place = jnp.arange(capacity or len(self.data), dtype=np.int32)
        indptr = jnp.cumulative_sum(self.counts[rows] * wanted, dtype=np.int32, include_initial=True)
        source = place + jnp.asarray(self.indptr[rows] - indptr[:-1]).at[_repeated_positions(indptr, len(place))].get(
            **_IN_BOUNDS
        )
        return self._gathered(source, indptr)

    def take_columns(self, columns: Array, wanted: Numeric, n_columns: int, capacity: int) -> Self:
        """As `take_rows`. A column that is listed twice is kept the first time."""
        absent = len(columns)
        position = jnp.where(wanted, jnp.arange(absent, dtype=np.int32), absent)
        position = jnp.full(n_columns, absent, np.int32).at[columns].min(position)
        entry = jnp.arange(len(self.data), dtype=np.int32)
        kept = (position.at[self.indices].get(**_IN_BOUNDS) < absent) & (entry < self.indptr[-1])
        before = jnp.cumulative_sum(kept, dtype=np.int32, include_initial=True)
        source = jnp.zeros(capacity, np.int32)
        source = source.at[jnp.where(kept, before[:-1], len(source))].set(entry, mode="drop")
        taken = self._gathered(source, before[self.indptr])
        return taken._with(indices=jnp.minimum(position.at[taken.indices].get(**_IN_BOUNDS), absent - 1))

    def _gathered(self, source: Array, indptr: Array) -> Self:
        used = jnp.arange(len(source)) < indptr[-1]
        source = jnp.where(used, source, 0)
        data, indices = (jnp.asarray(part).at[source].get(**_IN_BOUNDS) for part in (self.data, self.indices))
        return type(self)(jnp.where(used, data, 0), indices, indptr)


def _repeated_positions(indptr: Array, length: int) -> Array:
    """The row of each of `length` entries; the last row for padding."""
    return jnp.cumsum(jnp.zeros(length, np.int32).at[indptr[1:-1]].add(1, mode="drop"), dtype=np.int32)


def sparse_product(matrix: CSR, transposed: CSR, vectors: Array) -> Array:
    """`matrix` times each vector along the last axis. It is linear in `vectors`, and `matrix` is a constant."""
    parts = (part for side in (matrix, transposed) for part in (side.data, side.indices, side.indptr))
    return _product.bind(vectors.astype(matrix.data.dtype), *parts)


# JAX's own rules for batching and transposing a sparse product leave the fast kernel, and hold a term for each
# entry and vector. As a primitive, the product stays on that kernel under both.
_product = Primitive("jaxreg_sparse_product")


def _multiply(vectors: Array, data: jax.Array, indices: jax.Array, indptr: jax.Array, *_: Array) -> Array:
    flat = vectors.reshape(-1, vectors.shape[-1])
    if (device := current_device()).accelerator_schedule:
        matrix = CSR(data, indices, indptr)
        limit = device.chunk_bytes // (
            entries_for_product(len(data), matrix.n_rows, flat.shape[1]) * data.dtype.itemsize
        )
        product = in_chunks(lambda some: _product_by_runs(matrix, flat[some].T).T, len(flat), limit)
        return product.reshape(*vectors.shape[:-1], -1)
    padded = jnp.pad(flat, ((0, -len(flat) % VECTORS_PER_BATCH), (0, 0)))
    product = BCSR((data, indices, indptr), shape=(len(indptr) - 1, flat.shape[1])) @ padded.T
    return product[:, : len(flat)].T.reshape(*vectors.shape[:-1], -1)


def _product_by_runs(matrix: CSR, columns: Array) -> Array:
    """Each row is summed in short runs, then in runs of those. A GPU's scatter would add in an order that varies."""

    def sum_runs(terms: Array, starts: Array, ends: Array) -> Array:
        positions = starts[:, None] + jnp.arange(_TERMS_PER_SUM, dtype=np.int32)
        used = positions < ends[:, None]
        return jnp.where(used[..., None], terms.at[jnp.where(used, positions, 0)].get(**_IN_BOUNDS), 0).sum(1)

    terms = matrix.data[:, None] * jnp.asarray(columns).at[matrix.indices].get(**_IN_BOUNDS)
    indptr, longest = jnp.asarray(matrix.indptr), len(columns)
    while longest > _TERMS_PER_SUM:
        first_run = jnp.cumulative_sum(-(-jnp.diff(indptr) // _TERMS_PER_SUM), dtype=np.int32, include_initial=True)
        row = _repeated_positions(first_run, len(terms) // _TERMS_PER_SUM + matrix.n_rows)
        starts = indptr[row] + _TERMS_PER_SUM * (jnp.arange(len(row), dtype=np.int32) - first_run[row])
        terms, indptr, longest = sum_runs(terms, starts, indptr[row + 1]), first_run, -(-longest // _TERMS_PER_SUM)
    return sum_runs(terms, indptr[:-1], indptr[1:])


def entries_for_product(entries: int, n: int, p: int) -> int:
    """What an accelerator's product may hold for each vector, if its compiler fuses nothing."""
    return 2 * entries + _TERMS_PER_SUM * max(n, p)


def _product_shape(vectors: Any, data: Any, indices: Any, indptr: Any, *_: Any) -> Any:
    return vectors.update(shape=(*vectors.shape[:-1], indptr.shape[0] - 1), weak_type=False)


def _transposed_product(cotangent: Array, _: Any, *parts: Array) -> list[Array | None]:
    return [_product.bind(ad.instantiate_zeros(cotangent), *parts[3:], *parts[:3]), *[None] * len(parts)]


def _batched_product(operands: list[Array], axes: list[int | None]) -> tuple[Array, int]:
    if all(axis is None for axis in axes[1:]):
        return _product.bind(jnp.moveaxis(operands[0], present(axes[0]), 0), *operands[1:]), 0
    # Each target has its own working set, and so its own matrix.
    size = next(operand.shape[axis] for operand, axis in zip(operands, axes) if axis is not None)
    stacked = [batching.bdim_at_front(operand, axis, size) for operand, axis in zip(operands, axes)]
    return lax.map(lambda own: _product.bind(*own), stacked), 0


_product.def_impl(_multiply)
_product.def_abstract_eval(_product_shape)
mlir.register_lowering(_product, mlir.lower_fun(_multiply, multiple_results=False))
ad.defjvp(_product, lambda tangent, _, *parts: _product.bind(tangent, *parts), *[None] * 6)
ad.primitive_transposes[_product] = _transposed_product
batching.primitive_batchers[_product] = _batched_product
