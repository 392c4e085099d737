"""Take the few largest eigenvalues out of the step size.

Columns that share factors give the Hessian spikes `U'U`, which would force tiny proximal steps. A step in
the metric `diagonal + U'U` is a plain step on a corrected gradient, and the correction has a closed form as
long as the same coefficients keep moving. It vanishes at the optimum, so it changes the speed alone.
"""

from collections.abc import Callable
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.flow import if_any
from jaxreg.core.linalg import contract, divide, epsilon, root
from jaxreg.core.tree import Array, Node
from jaxreg.data.columns import Columns

_RANK = 16
_FEWEST_COLUMNS = 48
_SHARED_MARGIN = 1.1  # a fold may have a larger spike than all rows do
_WORTH_IT = 4.0  # largest over smallest of the leading eigenvalues


def leading_directions(hessian: Callable[[Array], Array], shape: tuple[int, int, int], dtype: jnp.dtype) -> Array:
    """`U (K, r, p)` with `U'U` just below the Hessian: a Nystrom sketch after one power step."""
    position = jnp.arange(shape[1] * shape[2], dtype=jnp.uint32).reshape(shape[1:]) * jnp.uint32(2654435761)
    scrambled = (position ^ (position >> 15)) * jnp.uint32(2246822519)
    image = hessian(jnp.broadcast_to((scrambled >> 8).astype(dtype) / 2**23 - 1, shape))

    def power_step(_: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        basis = jnp.linalg.qr(pair[1].mT)[0].mT
        return basis, hessian(basis)

    basis, image = lax.fori_loop(0, 2, power_step, (image, image))
    values, vectors = jnp.linalg.eigh(contract("krp,ksp->krs", basis, image))
    scale = divide(1, root(jnp.where(values > 100 * epsilon(values) * values[:, -1:], values, 0)))
    return contract("krs,krp->ksp", vectors * scale[:, None], image)


class Spikes(Node):
    """Leading directions of the Hessian on unit columns, for each fold or one set for all."""

    directions: Array  # (K or 1, r, m)
    present: Array

    @classmethod
    def of(cls, directions: Array) -> Self:
        sizes = (directions**2).sum(-1)
        present = sizes.max(-1) > _WORTH_IT * jnp.maximum(sizes.min(-1), 1)
        return cls(directions * present[:, None, None], present.any())

    def pairs(self) -> Array:
        """Products of each two directions, `(K or 1, r * r, m)`."""
        u = self.directions
        shape = (len(u), u.shape[1] ** 2, u.shape[2])
        return if_any(self.present, lambda: (u[:, :, None] * u[:, None]).reshape(shape), lambda: lax.empty(shape, u.dtype))

    def response(self, pairs: Array, mobility: Array, strength: Array) -> Array:
        """`(I / strength + U diag(mobility) U')^-1`, `(K, B, r, r)`."""
        rank = self.directions.shape[1]
        shape, dtype = (*mobility.shape[:2], rank, rank), pairs.dtype

        def invert() -> Array:
            coupling = _project((mobility * strength).astype(dtype), pairs).reshape(shape)
            return _inverse(coupling + jnp.eye(rank, dtype=dtype)) * strength.astype(dtype)[..., None]

        return if_any(self.present, invert, lambda: jnp.zeros(shape, dtype))

    def push_back(self, response: Array, move: Array) -> Array:
        """The gradient that the spikes add in answer to a plain step `move`, once the step has allowed for it."""
        weights = (response * _project(move.astype(response.dtype), self.directions)[:, :, None]).sum(-1)
        if len(self.directions) == 1:
            return contract("kbr,rm->kbm", weights, self.directions[0])
        return contract("kbr,krm->kbm", weights, self.directions)


def spikes_of(columns: Columns) -> Spikes | None:
    """From each fold's Gram matrix; without them, from the last training set for all."""
    (n, p), dtype = columns.X.shape, columns.X.dtype
    if min(n, p) < _FEWEST_COLUMNS:
        return None
    if columns.gram is not None:
        gram = columns.gram.astype(np.float32)
        shape = (len(gram), min(_RANK, p // 8), p)
        return Spikes.of(leading_directions(lambda v: contract("krp,kpq->krq", v, gram), shape, gram.dtype))
    last = columns.last()
    weights = last.training.row_weights()

    def hessian(v: Array) -> Array:
        return last.transposed_times(weights * last.times(v))

    directions = leading_directions(hessian, (1, min(_RANK, n // 4, p // 4), p), dtype)
    return Spikes.of(_SHARED_MARGIN * directions.astype(np.float32))


def _project(vectors: Array, onto: Array) -> Array:
    if len(onto) == 1:
        return contract("kbm,rm->kbr", vectors, onto[0])
    return contract("kbm,krm->kbr", vectors, onto)


def _inverse(matrices: Array) -> Array:
    """Gauss-Jordan on small positive definite matrices: quicker to compile and to run than LAPACK."""
    rank = matrices.shape[-1]

    def eliminate(j: Array, a: Array) -> Array:
        unit = (jnp.arange(rank) == j).astype(a.dtype)
        row, column = a[..., j, :], a[..., :, j]
        return a - (column - unit)[..., :, None] * ((row + unit) / row[..., j, None])[..., None, :]

    return lax.fori_loop(0, rank, eliminate, matrices)
