"""The columns of an additive model: the ordinary ones as they are, and then a spline basis for each smooth."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.basis.penalised import RegressionSpline
from jaxreg.core.flow import even_size
from jaxreg.core.linalg import contract
from jaxreg.core.tree import Array, Node, static
from jaxreg.data.matrix import Matrix

_ENTRIES_AT_ONCE = 1 << 18


class Smooth(NamedTuple):
    column: int  # of X
    k: int  # knots
    by: int | None = None  # a column of 0 and 1 that multiplies it


class Terms(NamedTuple):
    """The part that each column of X plays."""

    ordinary: tuple[tuple[int, ...], ...]  # the columns of each term that is not smoothed
    smooths: tuple[Smooth, ...]

    @property
    def ordinary_columns(self) -> list[int]:
        return [column for term in self.ordinary for column in term]

    @property
    def widths(self) -> list[int]:
        """The number of coefficients in each term."""
        return [*map(len, self.ordinary), *(smooth.k - 1 for smooth in self.smooths)]

    @property
    def membership(self) -> Array:
        """A mask `(terms, coefficients)`."""
        return np.repeat(np.eye(len(self.widths), dtype=bool), self.widths, 1)

    @property
    def smooth_membership(self) -> Array:
        return self.membership[len(self.ordinary) :]

    @property
    def columns_by_k(self) -> dict[int, list[int]]:
        """The smoothed columns. Those with equally many knots are worked on together."""
        distinct = sorted({(smooth.k, smooth.column) for smooth in self.smooths})
        return {k: [column for own, column in distinct if own == k] for k, _ in distinct}

    def of_each_smooth(self, batches: list[Array]) -> list[Array]:
        """From an array `(..., columns, k - 1)` for each entry of `columns_by_k`."""
        by_k = {k: (batch, columns) for (k, columns), batch in zip(self.columns_by_k.items(), batches)}
        return [by_k[k][0][..., by_k[k][1].index(column), :] for column, k, _ in self.smooths]


class AdditiveBasis(Node):
    """Each smooth's columns sum to 0 over the training rows, before any `by` multiplies them, as in mgcv."""

    terms: Terms = static()
    splines: list[RegressionSpline]  # a batch for each entry of `terms.columns_by_k`
    means: Array  # of each column of the basis, and 0 for an ordinary one
    origin: Array  # which has been subtracted from X

    @classmethod
    def learn(cls, terms: Terms, X: Matrix, origin: Array, live: Array) -> tuple[Self, Array]:
        """The basis, and its columns for X."""
        splines = [
            jax.vmap(RegressionSpline.of, (1, None, None))(X.take(np.array(columns)).dense(), live, k)
            for k, columns in terms.columns_by_k.items()
        ]
        of_smooths = terms.smooth_membership.any(0)
        basis = cls(terms, splines, jnp.zeros(len(of_smooths), origin.dtype), origin)
        values, n = X.dense(), len(live)
        size = even_size(n, _ENTRIES_AT_ONCE // len(of_smooths))

        def write_chunk(chunk: Array, columns: Array) -> Array:
            """In place, since joining the chunks would hold them twice. The last one overlaps the one before."""
            rows = lax.dynamic_slice_in_dim(values, chunk * size, size)
            return lax.dynamic_update_slice_in_dim(columns, basis._uncentred(rows), chunk * size, 0)

        uncentred = lax.fori_loop(0, -(-n // size), write_chunk, jnp.zeros((n, len(of_smooths)), origin.dtype))
        share = (live / live.sum()).astype(origin.dtype)
        basis = basis._with(means=of_smooths * contract("n,np->p", share, uncentred))
        return basis, basis._centred(values, uncentred)

    def columns(self, rows: Array) -> Array:
        """For rows of X that are measured from `origin`, as the ordinary columns then are."""
        return self._centred(rows, self._uncentred(rows))

    def of_coefficients(self, of_columns: Array) -> Array:
        """Values `(..., p)` of the ordinary columns, followed by 0 for each other coefficient."""
        ordinary = of_columns[..., np.array(self.terms.ordinary_columns, np.int32)]
        return (
            jnp.zeros((*ordinary.shape[:-1], sum(self.terms.widths)), ordinary.dtype)
            .at[..., : ordinary.shape[-1]]
            .set(ordinary)
        )

    @property
    def roughness(self) -> Array:
        """For each coefficient. It is 0 for those without a penalty."""
        own = self.terms.of_each_smooth([spline.roughness for spline in self.splines])
        return jnp.pad(jnp.concatenate(own), (len(self.terms.ordinary_columns), 0))

    def _uncentred(self, rows: Array) -> Array:
        batches = [
            jax.vmap(RegressionSpline.rows, (0, 1), 1)(spline, rows[:, np.array(columns)])
            for spline, columns in zip(self.splines, self.terms.columns_by_k.values())
        ]
        ordinary = rows[:, np.array(self.terms.ordinary_columns, np.int32)]
        return jnp.concatenate([ordinary, *self.terms.of_each_smooth(batches)], 1)

    def _centred(self, rows: Array, uncentred: Array) -> Array:
        """Also multiplied by any `by`."""
        by_term = [-1] * len(self.terms.ordinary) + [-1 if by is None else by for _, _, by in self.terms.smooths]
        by = np.repeat(by_term, self.terms.widths)
        multiplier = jnp.where(by >= 0, jnp.round(rows[:, by] + self.origin[by]), 1) if (by >= 0).any() else 1
        return (uncentred - self.means) * multiplier
