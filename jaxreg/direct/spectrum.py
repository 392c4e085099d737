"""One singular value decomposition for each training set serves every ridge penalty and every target.

It comes from the eigenvalues of the smaller of X'X and XX' where their conditioning allows, and from the
SVD of a root otherwise. Columns without a penalty are projected out first.
"""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.flow import each, if_any
from jaxreg.core.linalg import contract, divide, epsilon, gram, inner, safe_sqrt
from jaxreg.core.roots import tangent_of
from jaxreg.core.tree import Array, Index, Node, Numeric, index, present
from jaxreg.data.columns import Columns
from jaxreg.direct.triangular import add_rows, digits_to_spare, triangular_root


class Spectrum(Node):
    """Directions in which both the data and the penalty are diagonal.

    Each shrinks by `data / (data + lam * prior)`. With Gram matrices the directions are coefficients of unit
    columns; without, they are unit vectors of rows.
    """

    directions: Array  # (K, r, p or n)
    data: Array  # (K, r), 0 for a direction that the data say nothing about
    prior: Array  # (K, r), 0 for a direction without a penalty
    prior_sd: Array  # (K, p), the inverse root of each unit column's penalty; 0 if it has none
    free: Array | None  # (K, p)
    ill_conditioned: Array  # (K,), the conditioning called for an SVD

    @classmethod
    def of(cls, columns: Columns, resolution: Array, penalty: Array, may_be_free: bool, least_lam: Numeric) -> Self:
        """`penalty (K, p)` multiplies each unit column's squared coefficient."""
        columns, penalty, least_lam = lax.stop_gradient((columns, penalty, least_lam))
        alive = columns.inverse_scale > 0
        prior_sd, free = alive * divide(1, safe_sqrt(penalty)), alive & (penalty == 0)
        rank = columns.ranks()

        def of_fold(fold: Index) -> tuple[Array, ...]:
            own_free = free[fold] if may_be_free else None
            return _decompose(columns, fold, resolution[fold], prior_sd[fold], own_free, rank[fold], least_lam)

        directions, data, prior, ill_conditioned = each(of_fold, jnp.arange(len(prior_sd)))
        return cls(directions, data, prior, prior_sd, free if may_be_free else None, ill_conditioned)

    def last(self) -> Self:
        return index(self, np.s_[-1:])

    def gains(self, lam: Array) -> Array:
        """`(K, B, r)` for lam `(K, B, 1)`."""
        data = self.data[:, None]
        return divide(data > 0, data + lam * self.prior[:, None])

    def df(self, lam: Array) -> Array:
        return inner(self.gains(lam), self.data[:, None])

    def along(self, vectors: Array) -> Array:
        return contract("kbp,krp->kbr", vectors, self.directions)

    def combine(self, weights: Array) -> Array:
        return contract("kbr,krp->kbp", weights, self.directions)

    def solve(self, columns: Columns, lam: Array, seen: Array) -> Array:
        """Coefficients of unit columns `(K, B, p)`, for responses `seen` in the space of the directions."""
        gains = self.gains(lam)
        if columns.gram is not None:
            return self.combine(gains * self.along(seen))
        roots, prior = safe_sqrt(columns.training.row_weights())[:, None], self.prior[:, None]
        unit = columns.transposed_times(roots * self.combine(gains * prior * self.along(seen)))
        unit *= self.prior_sd[:, None] ** 2
        if self.free is None:
            return unit
        left = self.along(seen - roots * columns.times(unit))
        return unit + self.free[:, None] * columns.transposed_times(roots * self.combine(gains * (1 - prior) * left))

    def leverage_form(self, columns: Columns, penalty: Array, lam: Array, rows: Array | None) -> Array:
        """For one training set, values with the derivatives of some rows' leverages, less the intercept's part.

        The leverage `z' A^-1 z` is the largest value of `2 z'b - b'Ab`, so the best b can be held still.
        """
        z, n = columns.weighted_rows(0, rows), columns.X.shape[0]
        positions = jnp.arange(n) if rows is None else rows
        seen = jax.nn.one_hot(positions, n, dtype=z.dtype) if columns.gram is None else z
        best = lax.stop_gradient(self.solve(columns, lam, seen[None]))
        if columns.gram is None:
            squares = (columns.training.row_weights() * columns.times(best)[0] ** 2).sum(-1)
        else:
            squares = (contract("mp,pq->mq", best[0], columns.gram[0]) * best[0]).sum(-1)
        return (best[0] * (2 * z - lam * penalty * best[0])).sum(-1) - squares

    def sensitive(self, columns: Columns, penalty: Array) -> Self:
        """The same values, with the derivatives that `df` needs. They hold where eigenvalues repeat, too."""

        def forms(fold: Index) -> tuple[Array, Array]:
            directions, data, prior = self.directions[fold], self.data[fold], self.prior[fold]
            if columns.gram is not None:
                images = contract("rp,pq->rq", directions, columns.gram[fold])
                return inner(images, directions), inner(directions**2, penalty[fold])
            loadings = contract("rn,np->rp", directions, columns.weighted_rows(fold, None))
            if self.free is not None:
                overlap = contract("rp,sp->rs", loadings * self.free[fold], loadings) * divide(prior == 0, data)
                loadings -= contract("rs,sp->rp", overlap * prior[:, None], loadings)
            return inner(loadings**2, divide(1, penalty[fold])) * prior[:, None], jnp.zeros_like(data)[:, None]

        data, prior = map(tangent_of, each(forms, jnp.arange(len(self.data))))
        return self._with(data=self.data + (self.data > 0) * data[..., 0], prior=self.prior + prior[..., 0])


def _decompose(
    columns: Columns,
    fold: Index,
    resolution: Array,
    prior_sd: Array,
    free: Array | None,
    rank: Array,
    least_lam: Numeric,
) -> tuple[Array, ...]:
    primal = columns.gram is not None
    size = columns.X.shape[primal]

    def eigen(scale: Array, mix: Array | None, rank: Array, least_lam: Numeric) -> tuple[Array, Array, Array]:
        """Of the columns times `scale`, after `mix` has acted on the short side."""

        def mixed(matrix: Array) -> Array:
            return matrix if mix is None else contract("ab,bc->ac", mix, matrix)

        if not primal:

            def summed(add: Callable[[Array, Array], Array]) -> Array:
                return columns.over_tiles(
                    lambda total, some, at: add(total, mixed(some.weighted_rows(fold, None) * scale[at]).T),
                    jnp.zeros((size, size), prior_sd.dtype),
                )

            product = summed(lambda total, tile: total + gram(tile))
            rounding = 2 * jnp.sqrt(((scale * resolution) ** 2).sum() / size)  # the norm of a matrix of such errors
            return _eigen(product, lambda: _left_svd(summed(add_rows).T, rounding), rank, least_lam)

        def transformed(matrix: Array) -> Array:
            return scale[:, None] * mixed(matrix)

        product = transformed(transformed(present(columns.gram)[fold]).T)

        def by_svd() -> tuple[Array, Array]:
            return _graded_svd(transformed(triangular_root(columns, fold).T), scale, resolution)

        vectors, values, ill_conditioned = _eigen(product, by_svd, rank, least_lam)
        return vectors * scale if mix is None else contract("ra,ab->rb", vectors * scale, mix), values, ill_conditioned

    if free is None:
        directions, data, ill_conditioned = eigen(prior_sd, None, jnp.minimum(rank, (prior_sd > 0).sum()), least_lam)
        return directions, data, jnp.ones_like(data), ill_conditioned
    nothing = jnp.zeros((size, size), prior_sd.dtype), jnp.zeros(size, prior_sd.dtype), jnp.array(False)
    free_rank = jnp.minimum(rank, free.sum())
    spanned, strength, fragile = if_any(
        free, lambda: eigen(free.astype(prior_sd.dtype), None, free_rank, 0), lambda: nothing
    )
    if primal:
        explained = contract("pq,rq,r->pr", present(columns.gram)[fold], spanned, divide(1, strength))
    else:
        explained = jnp.where(strength > 0, spanned.T, 0)
    mix = jnp.eye(size, dtype=prior_sd.dtype) - contract("ar,rb->ab", explained, spanned)
    directions, data, ill_conditioned = eigen(
        prior_sd, mix, jnp.minimum(rank - (strength > 0).sum(), (prior_sd > 0).sum()), least_lam
    )
    prior = jnp.concatenate([jnp.ones_like(data), jnp.zeros_like(strength)])
    return jnp.concatenate([directions, spanned]), jnp.concatenate([data, strength]), prior, ill_conditioned | fragile


def _left_svd(root: Array, rounding: Array) -> tuple[Array, Array]:
    left, singular, _ = jnp.linalg.svd(root, full_matrices=False)
    noise = jnp.maximum(rounding, 8 * np.sqrt(len(root)) * epsilon(root) * singular[0])
    return left.T, jnp.where(singular > noise, singular**2, 0)


def _graded_svd(root: Array, scale: Array, resolution: Array) -> tuple[Array, Array]:
    """Row j of `root` has size `scale[j]`. LAPACK keeps the small singular values if the large rows come first."""
    order = jnp.argsort(-scale)
    _, singular, right = jnp.linalg.svd(root[order].T, full_matrices=False)
    directions = right[:, jnp.argsort(order)]
    noise_squared = ((directions * scale * resolution) ** 2).sum(-1)
    return directions, jnp.where(singular**2 > noise_squared, singular**2, 0)


def _eigen(
    product: Array, by_svd: Callable[[], tuple[Array, Array]], rank: Array, least_lam: Numeric
) -> tuple[Array, Array, Array]:
    """Eigenvectors, as rows, and falling eigenvalues of `product`, 0 from `rank` on; or else `by_svd` of its root."""
    values, vectors = jnp.linalg.eigh(product, symmetrize_input=False)
    values, vectors = values[::-1], vectors.T[::-1]
    weakest = jnp.maximum(values[jnp.maximum(rank - 1, 0)], 0)
    ill_conditioned = (rank > 0) & (values[0] > digits_to_spare(values.dtype) * (weakest + least_lam))
    vectors, values = if_any(
        ill_conditioned, by_svd, lambda: (vectors, jnp.where(values > epsilon(values) * values[0], values, 0))
    )
    return vectors, jnp.where(jnp.arange(len(values)) < rank, values, 0), ill_conditioned
