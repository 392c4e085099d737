"""The Hessian of a loss on the rows, applied through the rows themselves."""

from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.device import current_device
from jaxreg.core.flow import each, even_size, if_any, in_chunks, scan
from jaxreg.core.lanes import FIRST_LANE, lane_inner, take_lanes
from jaxreg.core.linalg import contract, unfused
from jaxreg.core.tree import Array, Index, Node, index
from jaxreg.data.matrix import RowSharded, Scaled, Stacked
from jaxreg.data.training import at_rows, contiguous_chunks
from jaxreg.families.base import Curvature
from jaxreg.solvers.hessian import Hessian, LinearMap, in_range, inverted, symmetric_times, with_rounding_ridge

WOODBURY_FROM = 1.5  # columns for each row, beyond which it is cheaper to invert an n x n matrix
_ROWS_AT_ONCE = 4096
_TILED_FROM = 4  # rows for each column; with fewer, the sums themselves do not fit in the cache


class Whitening(Node):
    """Combinations of the unit columns that are orthonormal in each training set. Their Hessian keeps its digits."""

    matrix: Array  # (K, p, p), upper triangular, with zeros for a column that depends on earlier ones
    ill_conditioned: Array  # (K,), so each row must be whitened, and not just their Gram matrix

    @property
    def independent(self) -> Array:
        return jnp.diagonal(self.matrix, axis1=1, axis2=2) != 0


class RowHessian(Hessian):
    """Minimising out the intercept amounts to centring the columns with the IRLS weights."""

    design: Scaled
    curvature: Curvature  # in the precision of `design`
    centring: Array | None  # (K, B, n), the weights to centre with

    @property
    def product_type(self) -> Any:
        return self.design.matrix.dtype

    def _centred(self, fitted: Array) -> Array:
        return fitted if self.centring is None else fitted - lane_inner(self.centring, fitted)

    def _centred_times(self, v: Array) -> Array:
        return self._centred(self.design.matrix.times((v * self.design.scale).astype(self.product_type)))

    def _transposed_times(self, residual: Array) -> Array:
        return self.design.matrix.transposed_times(residual) * self.design.scale

    def unit(self, v: Array) -> Array:
        # The curvature turns a centred vector into one that sums to 0, so the second product needs no centring.
        return self._transposed_times(self.curvature(self._centred_times(v)))

    def _times_identity(self, identity: Array, positions: Array) -> Array:
        if not isinstance(self.design.matrix, Stacked):
            return self.unit(identity)
        positions = positions[..., None]
        fitted = take_lanes(self.design.matrix.values, positions)
        fitted *= take_lanes(self.design.scale.swapaxes(1, 2), positions).astype(fitted.dtype)
        return self._transposed_times(self.curvature(self._centred(fitted)))

    def first_lane(self) -> Self:
        own = {name: getattr(self, name) for name in ("strength", "unit_diagonal", "centre", "centring")}
        return self._with(**index(own, FIRST_LANE), curvature=self.curvature.of_lanes(np.s_[:, :1]))

    def _columns_of_set(self, position: Index, dtype: Any) -> Array:
        """Centred unit columns, `(m, n)`."""
        columns = self.design.matrix.columns_of_set(position).astype(dtype)
        if self.centring is not None:
            columns -= contract("mn,n->m", columns, self.centring[position, 0].astype(dtype))[:, None]
        return columns * self.design.scale[position, 0, :, None].astype(dtype)

    def unit_matrix(self, dtype: Any) -> Array:
        if not self.design.matrix.is_dense:
            return super().unit_matrix(dtype)

        def of_set(position: Index) -> Array:
            return self.curvature.of_lanes((position, 0)).gram(self._columns_of_set(position, dtype))

        X, (n, m) = self.design.matrix, self.design.matrix.shape
        by_tiles = type(self.curvature) is Curvature and n >= _TILED_FROM * m and not isinstance(X, RowSharded)
        matrices = self._summed_over_tiles(dtype) if by_tiles else each(of_set, jnp.arange(len(self.scale)))
        return with_rounding_ridge(matrices, jnp.eye(matrices.shape[-1]), dtype)

    def _summed_over_tiles(self, dtype: Any) -> Array:
        """All training sets' matrices from one pass over the rows, in tiles that stay in the cache."""
        X, (n, m), own = self.design.matrix, self.design.matrix.shape, self.first_lane()
        size, columns = even_size(n, current_device().tile_rows), X.columns_of_set(np.s_[:])
        means = 0 if own.centring is None else X.transposed_times(own.centring).mT.astype(dtype)
        scale = self.design.scale.mT.astype(dtype)

        def add_tile(tile: Array, total: Array) -> Array:
            start = jnp.minimum(tile * size, n - size)  # the last tile overlaps the one before
            values, curvature = (
                lax.dynamic_slice_in_dim(a, start, size, -1) for a in (columns, own.curvature.diagonal)
            )
            curvature = jnp.where(start + jnp.arange(size) >= tile * size, curvature, 0)
            return total + Curvature(curvature).gram((values.astype(dtype) - means) * scale)

        return lax.fori_loop(0, -(-n // size), add_tile, jnp.zeros((len(self.scale), m, m), dtype))

    def means(self, plain_mean: Array) -> Array:
        """What the columns of `design` are centred by, given their means under the rows' own weights."""
        return plain_mean if self.centre is None else plain_mean + self.centre

    def row_forms(self, whitening: Whitening, plain_mean: Array, matrices: Array) -> Array:
        """`z' M z` for each whitened row z, `(K, n)`. M is that of the row's training set in `matrices`."""
        X, means = self.design.matrix, self.means(plain_mean)
        matrices = contract("kpq,kqr,ksr->kps", whitening.matrix, matrices, whitening.matrix)

        def of_set(position: Index) -> Array:
            def of_rows(rows: Array) -> Array:
                centred = X.rows(rows) * self.design.scale[position, 0] - means[position, 0]
                return (unfused(contract("np,pq->nq", centred, matrices[position])) * centred).sum(-1)

            return in_chunks(of_rows, X.shape[0], _ROWS_AT_ONCE)

        return each(of_set, jnp.arange(len(self.scale)))

    def whitened_matrix(self, whitening: Whitening, plain_mean: Array) -> Array:
        """As `unit_matrix`, for the whitened columns. `plain_mean` is that of the columns of `design`.

        It reads X in chunks if the rows are independent.
        """
        X, (n, p) = self.design.matrix, self.design.matrix.shape
        means = self.means(plain_mean)

        def of_set(position: Index) -> Array:
            curvature, basis = self.curvature.of_lanes((position, 0)), whitening.matrix[position]
            mean, scale = means[position, 0], self.design.scale[position, 0]

            def whitened(rows: Array | None) -> Array:
                return contract("pq,np->qn", basis, X.rows(rows) * scale - mean)

            if type(curvature) is not Curvature:
                return curvature.gram(whitened(None))

            def summed(columns: Callable[[Array | None], Array]) -> Array:
                def add(total: Array, rows: Array | None) -> tuple[Array, None]:
                    return total + Curvature(at_rows(curvature.diagonal, rows)).gram(columns(rows)), None

                limit = n if isinstance(X, RowSharded) else max(_ROWS_AT_ONCE, 8 * p)
                return scan(add, jnp.zeros_like(basis), contiguous_chunks(n, limit))[0]

            def whitened_afterwards() -> Array:
                matrix = summed(lambda rows: (X.rows(rows) * scale - mean).T)
                return contract("pq,pr,rs->qs", basis, matrix, basis)

            return if_any(whitening.ill_conditioned[position], lambda: summed(whitened), whitened_afterwards)

        return each(of_set, jnp.arange(len(self.scale)))

    def for_inverting(self) -> Hessian:
        n, m = self.design.matrix.shape
        couples_outputs = self.curvature.diagonal.ndim > self.scale.ndim
        by_woodbury = self.design.matrix.is_dense and m > WOODBURY_FROM * n and not couples_outputs
        return self.first_lane() if by_woodbury else super().for_inverting()

    def root(self) -> Array:
        """Of Cox's curvature it takes the diagonal, which bounds the whole."""
        columns = each(lambda position: self._columns_of_set(position, self.scale.dtype), jnp.arange(len(self.scale)))
        return (columns * jnp.sqrt(jnp.maximum(self.curvature.diagonal, 0))).swapaxes(1, 2) * self.scale

    def shifted_inverse(self, shift: Array) -> LinearMap:
        """By Woodbury's identity. Of Cox's curvature it takes the diagonal, which bounds the whole."""
        mobility, dtype = self.scale**2 / shift, self.product_type
        roots = jnp.sqrt(jnp.maximum(self.curvature.diagonal, 0))

        def of_set(position: Index) -> Array:
            columns = self._columns_of_set(position, dtype) * roots[position]
            rows = (columns * jnp.sqrt(mobility[position, 0, :, None]).astype(dtype)).T
            return contract("im,jm->ij", rows, rows)

        inverse = inverted(each(of_set, jnp.arange(len(self.scale))), jnp.ones_like(roots[:, 0]))

        def solve(v: Array) -> Array:
            residual = roots * symmetric_times(inverse, roots * self._centred_times(mobility * v))
            if self.centring is not None:
                residual -= self.centring * residual.sum(-1, keepdims=True)
            return mobility * (v - self._transposed_times(residual))

        return lambda v: in_range(solve, self.coef_size)(v / self.scale) / self.scale
