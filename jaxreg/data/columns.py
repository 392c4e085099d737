"""The columns of X as each training set sees them: centred and scaled, without copying X."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.flow import chunk_indices, even_size, one_by_one, scan, valid_mask
from jaxreg.core.linalg import contract, divide, epsilon, safe_sqrt
from jaxreg.core.tree import Array, Index, Node, static
from jaxreg.data.dataset import Dataset
from jaxreg.data.matrix import Matrix
from jaxreg.data.moments import Moments
from jaxreg.data.training import Training, at_rows

_TILE_ENTRIES = 1 << 21
_FINEST_RESOLUTION, _COARSEST_RESOLUTION = 1e-12, 1e-2


class Gram(Node):
    """One training set's Gram matrix of unit columns. With a leading axis of sets, it serves `each`."""

    matrix: Any

    def each(self, function: Callable[..., Any], *arguments: Any, light: bool = False) -> Any:
        """`function(gram, *arguments)` for every set. `light` functions hold little, so they share passes over X."""
        return one_by_one(lambda own: function(*own), (self, *arguments))

    def times(self, unit: Array) -> Array:
        return contract("p,pq->q", unit, self.matrix)

    def column(self, j: Array) -> Array:
        return self.matrix[j]


class RowGram(Gram):
    """The same, applied through the rows. Its `matrix` is X, which all sets share."""

    weights: Array
    centre: Array
    inverse_scale: Array

    def each(self, function: Callable[..., Any], *arguments: Any, light: bool = False) -> Any:
        def of_set(own: tuple[Any, ...]) -> Any:
            return function(RowGram(self.matrix, *own[:3]), *own[3:])

        sets = self.weights, self.centre, self.inverse_scale, *arguments
        return jax.vmap(of_set)(sets) if light and len(self.centre) > 1 else one_by_one(of_set, sets)

    def times(self, unit: Array) -> Array:
        coef = unit * self.inverse_scale
        return self._against(self.matrix.times(coef) - (coef * self.centre).sum())

    def column(self, j: Array) -> Array:
        return self._against((self.matrix.column(j) - self.centre[j]) * self.inverse_scale[j])

    def _against(self, values: Array) -> Array:
        weighted = self.weights * values
        return (self.matrix.transposed_times(weighted) - weighted.sum() * self.centre) * self.inverse_scale


class Columns(Node):
    """In set k, column j stands for `(X[:, j] - centre[k, j]) * inverse_scale[k, j]`, of mean square 1.

    A column without spread is 0 there. Without an intercept nothing is centred.
    """

    X: Matrix
    training: Training
    moments: Moments
    centre: Array  # (K, p)
    inverse_scale: Array  # (K, p)
    gram: Array | None  # (K, p, p)
    centred: bool = static()
    rank: Array | None = None  # (K,), where a factorisation has found it

    @classmethod
    def of(cls, X: Matrix, training: Training, *, centred: bool, gram: bool) -> Self:
        moments = Moments.of(X, training, covariance=gram)
        centre = moments.mean if centred else jnp.zeros_like(moments.mean)
        left = moments.mean - centre
        inverse = divide(1, safe_sqrt(moments.variance + left**2))
        products = moments.covariance
        if products is not None:
            products = products if centred else products + left[:, :, None] * left[:, None]
            products = products * inverse[:, :, None] * inverse[:, None]
        return cls(X, training, moments._with(covariance=None), centre, inverse, products, centred)

    @property
    def sd(self) -> Array:
        return safe_sqrt(self.moments.variance)

    def ranks(self) -> Array:
        """The most columns that each training set can support, `(K,)`."""
        return self.training.counts() - self.centred if self.rank is None else self.rank

    def resolution(self, data: Dataset) -> Array:
        """The rounding in each unit column, `(K, p)`. A combination of columns that is smaller than this is 0.

        A column far from 0 was rounded more coarsely than its spread suggests.
        """
        terms = jnp.maximum(64 * data.n_columns, data.count)
        of_sums = jnp.maximum(epsilon(self.centre) * jnp.sqrt(terms), _FINEST_RESOLUTION)
        of_values = data.x_epsilon * jnp.abs(self.centre + data.origin.sum(0)) * self.inverse_scale
        return jax.lax.stop_gradient(jnp.clip(of_values, of_sums, _COARSEST_RESOLUTION))

    def last(self) -> Self:
        return self._with(
            rank=None if self.rank is None else self.rank[-1:],
            training=self.training.last(),
            moments=self.moments.last(),
            centre=self.centre[-1:],
            inverse_scale=self.inverse_scale[-1:],
            gram=None if self.gram is None else self.gram[-1:],
        )

    def rows(self, fold: Index, rows: Array | None) -> Array:
        """Some rows of the unit columns, as one training set scales them."""
        return (self.X.rows(rows) - self.centre[fold]) * self.inverse_scale[fold]

    def weighted_rows(self, fold: Index, rows: Array | None) -> Array:
        """The same, weighted so that the Gram matrix of all rows is that set's."""
        return self.rows(fold, rows) * safe_sqrt(at_rows(self.training.of_set(fold).row_weights()[0], rows))[:, None]

    def over_tiles(self, add: Callable[[Array, Self, Any], Array], total: Array) -> Array:
        """Fold `add(total, some columns, their positions)` over all columns, so that X is never widened whole."""
        n, p = self.X.shape
        if self.X.is_dense:
            return add(total, self, np.s_[:])
        tiles = chunk_indices(p, even_size(p, max(n, _TILE_ENTRIES // n)))

        def add_tile(total: Array, tile: tuple[Array, Array]) -> tuple[Array, None]:
            at, fresh = tile
            centre, inverse = self.centre[:, at], self.inverse_scale[:, at] * fresh
            return add(total, self._with(X=self.X.take(at), centre=centre, inverse_scale=inverse), at), None

        return scan(add_tile, total, (tiles, valid_mask(tiles, p)))[0]

    def times(self, unit: Array) -> Array:
        """`(K, B, p) -> (K, B, n)`."""
        coef = unit * self.inverse_scale[:, None]
        return self.X.times(coef) - contract("kbp,kp->kb", coef, self.centre)[..., None]

    def transposed_times(self, residual: Array) -> Array:
        """`(K, B, n) -> (K, B, p)`."""
        products = self.X.transposed_times(residual) - residual.sum(-1, keepdims=True) * self.centre[:, None]
        return products * self.inverse_scale[:, None]

    def grams(self) -> Gram:
        if self.gram is not None:
            return Gram(self.gram)
        return RowGram(self.X, self.training.row_weights(), self.centre, self.inverse_scale)

    def against(self, y: Array) -> tuple[Array, Array, Array]:
        """The centre `(K,)` of y, its mean square about that `(K,)`, and its mean products `(K, p)`."""
        mean, variance, covariance = self.moments.against(self.X, y)
        if self.centred:
            return mean, variance, covariance * self.inverse_scale
        products = covariance + mean[:, None] * self.moments.mean
        return jnp.zeros_like(mean), variance + mean**2, products * self.inverse_scale


class Scaling(Node):
    """Factors `(K, 1, p)` that turn a penalised coefficient into that of a unit column, or the caller's."""

    scale: Array
    to_caller: Array
    penalised: Array | None  # without an intercept, a constant column counts but has no sd to be penalised by

    @classmethod
    def of(cls, columns: Columns, standardize: bool) -> Self:
        if standardize and columns.centred:
            return cls(jnp.ones_like(columns.centre)[:, None], columns.inverse_scale[:, None], None)
        scale = divide(1, columns.inverse_scale * (columns.sd if standardize else 1))
        scale = jnp.where(scale > 0, scale, 1)[:, None]
        return cls(scale, scale * columns.inverse_scale[:, None], (columns.sd > 0)[:, None] if standardize else None)

    def factors(self, given: Array | None) -> Array | None:
        """Each column's penalty factor, or None if all are 1."""
        if given is None and self.penalised is None:
            return None
        factors = jnp.ones(self.scale.shape[-1], self.scale.dtype) * (1 if given is None else given)
        return factors if self.penalised is None else factors * self.penalised
