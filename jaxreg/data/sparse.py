"""A SciPy sparse matrix, held by rows and by columns, so that both of its products only gather."""

import math
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from jaxreg.core.boundary import aligned_empty
from jaxreg.core.csr import CSR, sparse_product
from jaxreg.core.failure import not_finite
from jaxreg.core.padding import FINE, resized, size_class
from jaxreg.core.tree import Array, Numeric, namespace, static
from jaxreg.data.matrix import Matrix, Scaled
from jaxreg.data.training import at_rows

_FEW_ENTRIES = 1 << 15  # up to here, padding to a power of 2 costs next to nothing


class Sparse(Matrix):
    values: CSR  # by rows
    transposed: CSR
    fullest_share: float = static()  # a bound on the share of the entries that a quarter of the columns can hold

    is_dense = False
    is_sparse = True

    @classmethod
    def of(cls, matrix: Any, shape: tuple[int, int], live: Array, typical: Array, dtype: Any) -> tuple[Self, Array]:
        """The matrix padded to `shape`, and each column's origin: 0, unless it has no zeros to lose."""
        matrix = matrix.tocsc()
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
        data, origin = _shifted(matrix, live, typical, np.diff(matrix.indptr) == matrix.shape[0])
        indptr = resized(matrix.indptr, shape[1] + 1, fill=matrix.nnz)
        by_columns = type(matrix)((data.astype(dtype, copy=False), matrix.indices, indptr), shape)
        padded = cls(_padded(by_columns.tocsr()), _padded(by_columns), _fullest_share(by_columns))
        return padded, resized(origin, shape[1])

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.n_rows, self.transposed.n_rows

    @property
    def dtype(self) -> jnp.dtype:
        return self.values.data.dtype

    def take(self, columns: Array, wanted: Numeric = True) -> Self:
        """Some columns, of which only the `wanted` keep their entries."""
        p = self.shape[1]
        capacity = math.ceil(len(self.values.data) * self.fullest_share) if len(columns) <= p // 4 else None
        by_rows = self.values.take_columns(columns, wanted, p, capacity or len(self.values.data))
        return type(self)(by_rows, self.transposed.take_rows(columns, wanted, capacity), 1.0)

    def rows(self, rows: Array | None) -> Array:
        if rows is None:
            return self.transposed.dense(self.shape[0]).T
        return self.values.take_rows(jnp.minimum(rows, self.shape[0] - 1), rows < self.shape[0]).dense(self.shape[1])

    def column(self, j: Array) -> Array:
        return self.times((jnp.arange(self.shape[1]) == j).astype(self.dtype))

    def times(self, coef: Array, rows: Array | None = None) -> Array:
        return at_rows(sparse_product(self.values, self.transposed, coef), rows)

    def transposed_times(self, residual: Array, power: int = 1) -> Array:
        forward, backward = (part._with(data=part.data**power) for part in (self.transposed, self.values))
        return sparse_product(forward, backward, residual)

    def bad_cells(self) -> Array:
        """By row alone, since cells would make it dense."""
        bad = not_finite(self.values.data)
        if not bad.ndim:
            return bad
        xp = namespace(bad)
        return xp.diff(xp.append(0, xp.cumsum(bad))[self.values.indptr]) > 0

    def single_precision(self, scale: Array) -> Scaled:
        by_rows = self.values._with(data=(self.values.data * scale[self.values.indices]).astype(np.float32))
        data = self.transposed.data * scale[self.transposed.row_of_entries()]
        by_columns = self.transposed._with(data=data.astype(np.float32))
        return Scaled(self._with(values=by_rows, transposed=by_columns), jnp.ones_like(scale))


def _fullest_share(by_columns: Any) -> float:
    """Rounded up, because it is compiled in."""
    counts = np.sort(np.diff(by_columns.indptr))[::-1]
    return 1 / 3 if 3 * counts[: len(counts) // 4].sum() <= counts.sum() else 1.0


def _padded(matrix: Any) -> CSR:
    length = size_class(int(matrix.nnz) + 1, 1 if matrix.nnz < _FEW_ENTRIES else FINE)
    data, indices = aligned_empty((length,), matrix.dtype), aligned_empty((length,), np.int32)
    data[: matrix.nnz], indices[: matrix.nnz] = matrix.data, matrix.indices
    data[matrix.nnz :], indices[matrix.nnz :] = 0, 0
    return CSR(data, indices, matrix.indptr.astype(np.int32))


def _shifted(matrix: Any, live: Array, typical: Array, full: Array) -> tuple[Array, Array]:
    """The entries, 0 in deleted rows, with each `full` column measured from a `typical` row; and those origins."""
    data, origin = matrix.data, np.zeros(len(full))
    if full.any() and len(typical):
        origin[full] = np.nan_to_num(data[matrix.indptr[:-1][full] + typical[len(typical) // 2]])
        data = data - np.repeat(origin, np.diff(matrix.indptr))
    return (data if live.all() else np.where(live[matrix.indices], data, 0)), origin
