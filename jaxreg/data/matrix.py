"""The design matrix, behind the few operations that solvers need."""

import jax.numpy as jnp

from jaxreg.core.linalg import contract
from jaxreg.core.tree import Array, Node


class Matrix(Node):
    """A dense float `(n, p)` matrix."""

    values: Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape

    @property
    def dtype(self) -> jnp.dtype:
        return self.values.dtype

    def dense(self) -> Array:
        return self.values

    def rows(self, rows: Array | None) -> Array:
        """Some rows, or all for None. A position past the end stands for the last row."""
        return self.values if rows is None else self.values.at[rows].get(mode="clip")

    def columns(self, columns: Array) -> Array:
        return self.values.at[:, columns].get(mode="promise_in_bounds")

    def times(self, coef: Array, rows: Array | None = None) -> Array:
        """`(..., p) -> (..., n)`, or the entries of it at `rows`."""
        return contract("...p,np->...n", coef, self.rows(rows))

    def transposed_times(self, residual: Array) -> Array:
        """`(..., n) -> (..., p)`."""
        return contract("...n,np->...p", residual, self.values)

    def bad_cells(self, locate: bool) -> Array:
        """Where NaN or infinity is: by cell if `locate`, else by row, which needs no `(n, p)` array."""
        if locate:
            return ~jnp.isfinite(self.values)
        return ~jnp.isfinite(self.times(jnp.full(self.shape[1], 2.0**-30, self.dtype)))
