"""The sweep operator, which inverts a symmetric matrix on some of its columns, one column at a time.

Swept on the active columns A, a matrix H holds `-inv(H_AA)` there, `inv(H_AA) H_AI` beside it, and the Schur
complement on the others. A column enters or leaves A by a rank-one update. Goodnight (1979), "A tutorial on the
SWEEP operator". H should have a diagonal near 1.
"""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.flow import even_size
from jaxreg.core.linalg import contract, times_rows, whitener
from jaxreg.core.tree import Array, Index, Node, namespace

_SMALL_BLOCK, _LARGE_BLOCK, _LARGE_FROM = 16, 48, 200  # columns swept by one product; the size that needs the larger


def _outer_products(left: Array, right: Array) -> Array:
    """The sum of those of their rows. The barriers lead a CPU to its fastest kernel for this shape."""
    left = lax.optimization_barrier(left.swapaxes(-1, -2))
    return lax.optimization_barrier(contract("...iq,...qj->...ij", left, right))


def sweep(matrices: Array, active: Array) -> Array:
    """Positive definite `matrices (K, m, m)`, each swept on its `active (K, m)` columns.

    The columns are swept in blocks, each of which takes one matrix product.
    """
    m = matrices.shape[-1]
    size = even_size(m, _LARGE_BLOCK if m >= _LARGE_FROM else _SMALL_BLOCK)
    xp = namespace(active)  # known columns give a loop of known length
    rank = xp.where(active, xp.cumsum(active, -1, dtype=np.int32) - 1, -1)

    def sweep_block(block: Index, matrices: Array) -> Array:
        is_pivot = block * size + jnp.arange(size)[:, None] == rank[:, None]
        pivots, wanted = is_pivot.argmax(-1), is_pivot.any(-1)
        rows = jnp.take_along_axis(matrices, pivots[..., None], 1, mode="promise_in_bounds")
        corner = jnp.take_along_axis(rows, pivots[:, None], 2, mode="promise_in_bounds")
        whitening = whitener(jnp.where(wanted[:, None] & wanted[..., None], corner, 0), 0)
        # Taking 1 from each pivot makes the same update give its own row and column, but 2 too much on the diagonal.
        update = contract("kij,kjm->kim", whitening, rows - is_pivot)
        return matrices - _outer_products(update, update)

    swept = lax.fori_loop(0, (rank.max() + size) // size, sweep_block, matrices)
    return swept - 2 * jnp.eye(m, dtype=swept.dtype) * active[:, None]


class Tableau(Node):
    """One swept matrix, and the solution of `H_AA x = rhs_A`.

    Updates are deferred and applied in one product, which is several times faster than applying each in turn.
    """

    matrix: Array  # (m, m); its diagonal is not kept up
    diagonal: Array
    active: Array
    rhs: Array
    solution: Array  # x on the active columns, and `H x` on the others
    updates: Array  # (room, m); the true matrix is less `updates' diag(weights) updates`
    weights: Array

    @classmethod
    def of(cls, matrix: Array, active: Array, room: int) -> Self:
        """From a matrix that is swept on its `active` columns, with `room` for so many pending updates."""
        zero = jnp.zeros_like(matrix[0])
        updates, weights = jnp.zeros((room, len(zero)), zero.dtype), jnp.zeros(room, zero.dtype)
        return cls(matrix, jnp.diagonal(matrix), active, zero, zero, updates, weights)

    def solved(self, rhs: Array) -> Self:
        """For a new right-hand side."""
        rhs = jnp.where(self.active, rhs, 0)
        along = contract("qm,m->q", self.updates, rhs) * self.weights
        unkept = self.diagonal - jnp.diagonal(self.matrix) + contract("q,qm->m", self.weights, self.updates**2)
        product = contract("ij,j->i", self.matrix, rhs) - contract("q,qm->m", along, self.updates) + unkept * rhs
        return self._with(rhs=rhs, solution=jnp.where(self.active, -product, product))

    def pivot(self, j: Array, rhs: Array, wanted: Array, slot: Array, floor: float) -> Self:
        """Let column j in, with right-hand side `rhs`, or out if it is in. The update waits in `slot`.

        A column that depends on the active ones enters as if it had `floor` of its own, and soon pushes one out.
        """
        is_j, leaves = (jnp.arange(len(self.active)) == j) & wanted, self.active[j]
        column = self.matrix[j] - contract("q,qm->m", self.updates[:, j] * self.weights, self.updates)
        pivot = jnp.where(leaves, self.diagonal[j], jnp.maximum(self.diagonal[j], floor))
        inverse = jnp.where(wanted, 1 / pivot, 0)
        change = jnp.where(leaves, self.solution[j], rhs - self.solution[j]) * inverse
        solution = self.solution + jnp.where(self.active, -change, change) * column
        update = jnp.where(is_j, pivot + jnp.where(leaves, 1, -1), column)
        return type(self)(
            self.matrix,
            jnp.where(is_j, -inverse, self.diagonal - column**2 * inverse),
            self.active ^ is_j,
            jnp.where(is_j, jnp.where(leaves, 0, rhs), self.rhs),
            jnp.where(is_j, self.rhs + change, solution),
            lax.dynamic_update_index_in_dim(self.updates, update, slot, 0),
            lax.dynamic_update_index_in_dim(self.weights, inverse, slot, 0),
        )

    def updated(self) -> Self:
        """With the pending updates applied."""
        matrix = self.matrix - _outer_products(self.updates * self.weights[:, None], self.updates)
        return self._with(matrix=matrix, weights=jnp.zeros_like(self.weights))

    def with_new_rows(self, rows: Array, slots: Array, wanted: Array) -> Self:
        """Once the `wanted` of H's inactive rows `slots (c,)` become `rows (c, m)`. No update may be pending."""
        m, on_active = len(self.active), jnp.where(self.active, rows, 0)
        product = times_rows(self.matrix, on_active) + (self.diagonal - jnp.diagonal(self.matrix)) * on_active
        swept = jnp.where(self.active, 0, rows) - product
        # The matrix knows nothing of the new columns, so their products with each other come from the rows alone.
        corner = rows[:, slots] - contract("ci,di->cd", swept, on_active)
        places, columns = jnp.where(wanted, slots, m), jnp.arange(m, dtype=slots.dtype)
        swept = swept.at[jnp.arange(len(slots))[:, None], places].set(corner, mode="drop")
        matrix = jnp.asarray(self.matrix).at[places[:, None], columns].set(swept, mode="drop")
        matrix = matrix.at[columns[:, None], places].set(swept.T, mode="drop")
        return self._with(
            matrix=matrix, diagonal=jnp.asarray(self.diagonal).at[places].set(jnp.diagonal(corner), mode="drop")
        )
