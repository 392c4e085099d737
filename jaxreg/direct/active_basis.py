"""An orthonormal basis of the columns in use, which takes or drops one column in one pass over it."""

from typing import Self

import jax.numpy as jnp
import numpy as np

from jaxreg.core.linalg import contract, divide, safe_sqrt
from jaxreg.core.tree import Array, Node
from jaxreg.data.columns import Gram


class ActiveBasis(Node):
    """Tracks the solution of `G[active, active] x = rhs[active]`, for one training set's Gram matrix G.

    Row i of `table` describes basis vector i: its coefficient on each active column, and its inner product
    with each other column. Likewise `solution` holds x on active columns, and `G x` on the others.
    """

    table: Array  # (capacity, p)
    active: Array
    rhs: Array
    solution: Array
    squares: Array  # the column sums of `table` squared
    size: Array

    @classmethod
    def empty(cls, capacity: int, like: Array) -> Self:
        zero = jnp.zeros_like(like)
        return cls(jnp.zeros((capacity + 1, len(like)), like.dtype), zero > 0, zero, zero, zero, jnp.int32(0))

    @property
    def coef(self) -> Array:
        return jnp.where(self.active, self.solution, 0)

    def can_join(self, alive: Array) -> Array:
        """The columns that are not, to within rounding, combinations of the active ones."""
        return alive & ~self.active & (1 - self.squares > (1e-11 if self.table.dtype == np.float64 else 1e-5))

    def add(self, gram: Gram, j: Array, rhs: Array, wanted: Array) -> Self:
        """With column j, whose right-hand side is `rhs`; or unchanged if not `wanted`."""
        is_j, overlap = jnp.arange(len(self.active)) == j, self.table[:, j]
        scale = wanted * divide(1, safe_sqrt(1 - (overlap**2).sum()))
        row = scale * jnp.where(
            is_j, 1, jnp.where(self.active, 0, gram.column(j)) - contract("r,rp->p", overlap, self.table)
        )
        joins = is_j & wanted
        # In this order each write follows every read of the table, so it is not copied.
        table = jnp.asarray(self.table).at[self.size].set(row)
        table = table.at[:, jnp.where(wanted, j, len(row))].set(
            scale * (jnp.arange(len(table)) == self.size), mode="drop"
        )
        solution = jnp.where(joins, 0, self.solution) + row * scale * (rhs - self.solution[j])
        squares = jnp.where(joins, 0, self.squares) + row**2
        return type(self)(
            table, self.active | joins, jnp.where(joins, rhs, self.rhs), solution, squares, self.size + wanted
        )

    def drop(self, gram: Gram, j: Array, wanted: Array) -> Self:
        """Without column j: reflect the one direction that needs it into the last row, and clear that row."""
        last, needs = self.size - 1, self.table[:, j] * wanted
        mirror = jnp.asarray(needs).at[last].add(jnp.where(needs[last] < 0, -1, 1) * safe_sqrt((needs**2).sum()))
        table = self.table - divide(2 * mirror, (mirror**2).sum())[:, None] * contract("r,rp->p", mirror, self.table)
        table = jnp.asarray(table).at[last].multiply(~wanted)
        active = self.active & ~((jnp.arange(len(self.active)) == j) & wanted)
        along = contract("sp,rp->sr", jnp.stack([gram.column(j), self.rhs]) * active, table)
        table = table.at[:, j].set(jnp.where(wanted, along[0], table[:, j]))
        return type(self)(
            table, active, self.rhs, contract("r,rp->p", along[1], table), (table**2).sum(0), self.size - wanted
        )
