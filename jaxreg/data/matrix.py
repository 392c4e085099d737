"""The design matrix, behind the few operations that solvers need."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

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
        """Some columns, as the rows of an `(m, n)` array."""
        return self.values.at[:, columns].get(mode="promise_in_bounds").T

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

    def for_steps(self, scale: Array, single: bool) -> "Scaled":
        """`X * scale` for a solver's steps. If `single`, float32 will do, and there will be many steps."""
        if not single:
            return Scaled(self, scale)
        return SingleCopy(lax.optimization_barrier((self.values * scale).astype(np.float32).T), None)


class Scaled(Node):
    """A matrix times a scale for each column."""

    source: Any
    scale: Array

    def columns(self, columns: Array) -> Array:
        return self.source.columns(columns) * self.scale[columns, None]

    def times(self, coef: Array) -> Array:
        return self.source.times(coef * self.scale)

    def transposed_times(self, residual: Array) -> Array:
        return self.source.transposed_times(residual) * self.scale


class SingleCopy(Scaled):
    """The same as a float32 `(p, n)` copy: twice as quick to multiply by, with each column in one piece."""

    def columns(self, columns: Array) -> Array:
        return self.source.at[columns].get(mode="promise_in_bounds")

    def times(self, coef: Array) -> Array:
        return contract("...p,pn->...n", coef.astype(np.float32), self.source).astype(coef.dtype)

    def transposed_times(self, residual: Array) -> Array:
        return contract("...n,pn->...p", residual.astype(np.float32), self.source).astype(residual.dtype)
