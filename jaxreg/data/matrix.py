"""The design matrix, behind the few operations that solvers need. This file holds the dense float forms."""

from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.failure import not_finite
from jaxreg.core.lanes import outputs_as_lanes
from jaxreg.core.linalg import contract, times_rows, unfused
from jaxreg.core.tree import Array, Index, Node, static

_MANY_ROWS = 100_000


class Matrix(Node):
    """A dense float `(n, p)` matrix."""

    values: Any  # an array here; a subclass may hold parts of another kind

    is_dense: ClassVar[bool] = True
    is_sparse: ClassVar[bool] = False

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape

    @property
    def dtype(self) -> jnp.dtype:
        return self.values.dtype

    def dense(self) -> Array:
        return self.rows(None)

    def rows(self, rows: Array | None) -> Array:
        """Some rows, or all for None. A position past the end stands for any row."""
        return self.values if rows is None else self.values.at[rows].get(mode="clip")

    def column(self, j: Array) -> Array:
        return self.take(j[None]).dense()[:, 0]

    def take(self, columns: Array) -> Matrix:
        return Matrix(self.values.at[:, columns].get(mode="promise_in_bounds"))

    def times(self, coef: Array, rows: Array | None = None) -> Array:
        """`(..., p) -> (..., n)`, or the entries of it at `rows`."""
        return contract("...p,np->...n", unfused(coef), self.rows(rows))

    def transposed_times(self, residual: Array, power: int = 1) -> Array:
        """`(..., n) -> (..., p)`, with every entry of the matrix raised to `power`."""
        if residual.size == residual.shape[-1] >= _MANY_ROWS:
            # A CPU multiplies by one vector on one core, and by two on all of them.
            pair = lax.optimization_barrier(jnp.pad(residual.reshape(1, -1), ((0, 1), (0, 0))))
            return lax.optimization_barrier(self.transposed_times(pair, power))[0].reshape(*residual.shape[:-1], -1)
        return contract("...n,np->...p", residual, self.values**power)

    def bad_cells(self) -> Array:
        """Where NaN or infinity is."""
        return not_finite(self.values)

    def single_precision(self, scale: Array) -> Scaled:
        """`X * scale` in float32, laid out for the many products of a solver."""
        values = lax.optimization_barrier((self.values * scale).astype(np.float32).T)
        return Scaled(Transposed(values), jnp.ones_like(scale))

    def take_for_each_set(self, columns: Array) -> Stacked:
        """Each training set's own `columns (K, m)`."""
        return Stacked(self.values.at[:, columns].get(mode="promise_in_bounds").transpose(1, 2, 0))

    def columns_of_set(self, position: Index) -> Array:
        """The columns that one training set uses, `(p, n)`."""
        return self.values.T


class Transposed(Matrix):
    """Held as `(p, n)`, so that each column is in one piece. It serves solvers alone."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[-1], self.values.shape[-2]

    def take(self, columns: Array) -> Matrix:
        return Transposed(self.values.at[columns].get(mode="promise_in_bounds"))

    def take_for_each_set(self, columns: Array) -> Stacked:
        return Stacked(self.take(columns).values)

    def columns_of_set(self, position: Index) -> Array:
        return self.values

    def times(self, coef: Array, rows: Array | None = None) -> Array:
        return contract("...p,pn->...n", coef, self.values)

    def transposed_times(self, residual: Array, power: int = 1) -> Array:
        # As a plain matrix, or the CPU compiler fuses the residual's arithmetic into a far slower product.
        (n, p), lanes = self.shape, residual.reshape(-1, residual.shape[-1])
        # A CPU repacks the right operand for each product, which is slow for a tall X.
        product = times_rows(self.values**power, lanes) if n > p else contract("ln,pn->lp", lanes, self.values**power)
        return product.reshape(*residual.shape[:-1], -1)


class Stacked(Transposed):
    """Held as `(K, p, n)`: each training set has columns of its own."""

    def columns_of_set(self, position: Index) -> Array:
        return self.values[position]

    def times(self, coef: Array, rows: Array | None = None) -> Array:
        return outputs_as_lanes(lambda coef: contract("kbp,kpn->kbn", coef, self.values), coef)

    def transposed_times(self, residual: Array, power: int = 1) -> Array:
        return outputs_as_lanes(partial(times_rows, self.values**power), residual)


class RowSharded(Matrix):
    """Equal runs of rows lie on different devices. Any list of rows has an equal part from each, in order."""

    shards: int = static()

    def rows(self, rows: Array | None) -> Array:
        if rows is None:
            return self.values
        (n, p), local = self.shape, rows.reshape(self.shards, -1)
        local = local - n // self.shards * np.arange(self.shards, dtype=np.int32)[:, None]
        parts = jax.vmap(lambda part, rows: part.at[rows].get(mode="clip"))(
            self.values.reshape(self.shards, -1, p), local
        )
        return parts.reshape(-1, p)


class Scaled(Node):
    """A matrix times a scale for each column. Products run in the matrix's precision and come back in the caller's."""

    matrix: Any
    scale: Array  # (p,), or (K, 1, p) for each training set's own

    def times(self, coef: Array) -> Array:
        return unfused(self.matrix.times(unfused((coef * self.scale).astype(self.matrix.dtype)))).astype(coef.dtype)

    def transposed_times(self, residual: Array, power: int = 1) -> Array:
        product = unfused(self.matrix.transposed_times(unfused(residual.astype(self.matrix.dtype)), power))
        return product.astype(residual.dtype) * (self.scale**power).astype(residual.dtype)
