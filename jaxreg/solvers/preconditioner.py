"""Take the few largest eigenvalues out of the step size.

Columns that share factors give the Hessian a large low-rank part `U'U`, which would force tiny proximal steps. A step
in the metric `diagonal + U'U` is a plain step on a corrected gradient, and the correction has a closed form as
long as the same coefficients keep moving. It vanishes at the optimum, so it changes the speed alone.
"""

from collections.abc import Callable
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.flow import if_any_on_cpu
from jaxreg.core.lanes import take_columns
from jaxreg.core.linalg import contract, epsilon, scrambled, small_inverse, unfused, whitener
from jaxreg.core.tree import Array, Index, Node

_POWER_STEPS = 2
_MAX_RANK = 16
_FEWEST = 48  # rows and columns for which it repays its cost
_WORTH_IT = 4.0  # largest over smallest of the leading eigenvalues


def _leading_directions(hessian: Callable[[Array], Array], shape: tuple[int, int, int]) -> Array:
    """`U (K, r, p)` with `U'U` just below the Hessian: a Nystrom sketch after a few power steps."""
    start = jnp.broadcast_to(scrambled(shape[1:], np.float32), shape)

    def power_step(turn: Index, basis: Array) -> Array:
        image = hessian(basis)
        against = jnp.where(turn < _POWER_STEPS, image, basis)
        return contract("krs,ksp->krp", whitener(contract("krp,ksp->krs", against, image), 100 * epsilon(image)), image)

    return lax.fori_loop(0, _POWER_STEPS + 1, power_step, start)


class LowRankPreconditioner(Node):
    """Leading directions of the Hessian on unit columns, for each fold or one set for all."""

    directions: Array  # (K or 1, r, m)
    present: Array

    @classmethod
    def of(cls, hessian: Callable[[Array], Array], sets: int, n: int, p: int) -> Self | None:
        """For the Hessians of so many training sets, each of n rows and p columns."""
        if min(n, p) < _FEWEST:
            return None
        directions = _leading_directions(hessian, (sets, min(_MAX_RANK, int(0.75 * p**0.5), n // 4), p))
        sizes = (directions**2).sum(-1)
        present = sizes.max(-1) > _WORTH_IT * jnp.maximum(sizes.min(-1), 1)
        return cls(directions * present[:, None, None], jnp.any(present))

    def last(self) -> Self:
        return self._with(directions=self.directions[-1:])

    def take(self, columns: Array) -> Self:
        return self._with(directions=take_columns(self.directions, columns))

    def capacitance_inverse(self, mobility: Array, strength: Array) -> Array:
        """`(I / strength + U diag(mobility) U')^-1`, `(K, B, r, r)`."""
        rank = self.directions.shape[1]
        shape, dtype = (*mobility.shape[:2], rank, rank), self.directions.dtype

        def invert() -> Array:
            weighted = (mobility * strength).astype(dtype)[:, :, None] * self.directions[:, None]
            coupling = _project(weighted.reshape(len(weighted), -1, weighted.shape[-1]), self.directions).reshape(shape)
            return small_inverse(coupling + jnp.eye(rank, dtype=dtype)) * strength.astype(dtype)[..., None]

        return if_any_on_cpu(self.present, invert, lambda: jnp.zeros(shape, dtype))

    def correction(self, capacitance_inverse: Array, move: Array) -> Array:
        """The gradient that the low-rank part adds for a plain step `move`, once the step has allowed for it."""
        along = _project(move.astype(self.directions.dtype), self.directions)
        weights = (capacitance_inverse * along[:, :, None]).sum(-1)
        if len(self.directions) == 1:
            return unfused(contract("kbr,rm->kbm", weights, self.directions[0]))
        return contract("kbr,krm->kbm", weights, self.directions)


def _project(vectors: Array, onto: Array) -> Array:
    if len(onto) == 1:
        return contract("kbm,rm->kbr", vectors, onto[0])
    return contract("kbm,krm->kbr", vectors, onto)
