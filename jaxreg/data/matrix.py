"""The design matrix, behind the few operations that solvers need. This file holds the dense float forms."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.linalg import contract
from jaxreg.core.tree import Array, Node, static


class Matrix(Node):
    """A dense float `(n, p)` matrix."""

    values: Array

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

    def take(self, columns: Array) -> "Matrix":
        return Matrix(self.values.at[:, columns].get(mode="promise_in_bounds"))

    def times(self, coef: Array, rows: Array | None = None) -> Array:
        """`(..., p) -> (..., n)`, or the entries of it at `rows`."""
        return contract("...p,np->...n", coef, self.rows(rows))

    def transposed_times(self, residual: Array, power: int = 1) -> Array:
        """`(..., n) -> (..., p)`, with every entry of the matrix raised to `power`."""
        return contract("...n,np->...p", residual, self.values**power)

    def bad_cells(self, locate: bool) -> Array:
        """Where NaN or infinity is: by cell if `locate`, else by row, which needs no `(n, p)` array."""
        if locate:
            return ~jnp.isfinite(self.values)
        return ~jnp.isfinite(self.times(jnp.full(self.shape[1], 2.0**-30, self.dtype)))

    def for_steps(self, scale: Array, single: bool) -> "Scaled":
        """`X * scale` for a solver's steps. If `single`, float32 will do, and there will be many steps."""
        if not single:
            return Scaled(self, scale)
        return Scaled(Transposed(lax.optimization_barrier((self.values * scale).astype(np.float32).T)), None)


class Transposed(Matrix):
    """Held as `(p, n)`, so that each column is in one piece. It serves `take` and the two products."""

    def take(self, columns: Array) -> Matrix:
        return Transposed(self.values.at[columns].get(mode="promise_in_bounds"))

    def times(self, coef: Array, rows: Array | None = None) -> Array:
        return contract("...p,pn->...n", coef, self.values)

    def transposed_times(self, residual: Array, power: int = 1) -> Array:
        # As a plain matrix, or the CPU compiler fuses the residual's arithmetic into a far slower product.
        product = contract("ln,pn->lp", residual.reshape(-1, residual.shape[-1]), self.values)
        return product.reshape(*residual.shape[:-1], -1)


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
    scale: Array | None

    def take(self, columns: Array) -> "Scaled":
        return Scaled(self.matrix.take(columns), None if self.scale is None else self.scale[columns])

    def times(self, coef: Array) -> Array:
        scaled = coef if self.scale is None else coef * self.scale
        return self.matrix.times(scaled.astype(self.matrix.dtype)).astype(coef.dtype)

    def transposed_times(self, residual: Array) -> Array:
        product = self.matrix.transposed_times(residual.astype(self.matrix.dtype)).astype(residual.dtype)
        return product if self.scale is None else product * self.scale
