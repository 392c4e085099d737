"""A triangular root of a training set's Gram matrix, as accurate as QR of its rows."""

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular

from jaxreg.core.flow import each, if_any, scan
from jaxreg.core.linalg import contract, divide, gram, safe_sqrt
from jaxreg.core.roots import tangent_of
from jaxreg.core.tree import Array, Index, present
from jaxreg.data.columns import Columns
from jaxreg.data.matrix import RowSharded
from jaxreg.data.training import at_rows, contiguous_chunks

_ROWS_IN_QR = 4096  # at once; longer sums would round more
_DEPENDENT_DOUBLE, _DEPENDENT_SINGLE = 1e-9, 1e-4  # what a unit column keeps outside the span of earlier ones
_ROUNDING_MARGIN = 4


def digits_to_spare(dtype: jnp.dtype) -> float:
    """The condition number up to which a Gram matrix gives an answer worth having."""
    return 1e6 if dtype == jnp.float64 else 2e3


def add_rows(upper: Array, rows: Array) -> Array:
    """The triangular root of `upper' upper + rows' rows`."""
    return jnp.linalg.qr(jnp.concatenate([upper, rows]), mode="r")


def _cholesky(columns: Columns, fold: Index) -> tuple[Array, Array, Array]:
    """The upper Cholesky factor, its inverse, and whether they have lost digits that QR would keep."""
    alive = columns.inverse_scale[fold] > 0
    lower = jnp.linalg.cholesky(present(columns.gram)[fold] + jnp.diag(~alive))
    inverse = solve_triangular(lower, jnp.eye(len(lower), dtype=lower.dtype), lower=True).T
    return lower.T * alive, inverse * alive, loses_digits(inverse)


def loses_digits(inverse_root: Array) -> Array:
    """Whether the Gram matrix with this inverse root is too ill-conditioned to stand in for the rows."""
    return ~((inverse_root**2).sum(1).max() < digits_to_spare(inverse_root.dtype) / 20)


def _by_qr(columns: Columns, fold: Index) -> Array:
    """The intercept's column comes first, so that rounding in the means cannot pass for one more dimension."""
    n, p = columns.X.shape
    constant = safe_sqrt(columns.training.of_set(fold).row_weights()[0])

    def add_chunk(upper: Array, rows: Array | None) -> tuple[Array, None]:
        chunk = columns.weighted_rows(fold, rows)
        return add_rows(upper, jnp.column_stack([at_rows(constant, rows), chunk]) if columns.centred else chunk), None

    limit = n if isinstance(columns.X, RowSharded) else max(8 * p, _ROWS_IN_QR)
    chunks, size = contiguous_chunks(n, limit), p + columns.centred
    return scan(add_chunk, jnp.zeros((size, size), columns.X.dtype), chunks)[0][-p:, -p:]


def triangular_root(columns: Columns, fold: Index) -> Array:
    """Upper triangular R with `R'R` the Gram matrix."""
    upper, _, ill_conditioned = _cholesky(columns, fold)
    return if_any(ill_conditioned, lambda: _by_qr(columns, fold), lambda: upper)


def _independent_root(columns: Columns, fold: Index, resolution: Array) -> Array:
    """R, with a row of zeros for each column that lies within rounding of the span of earlier ones."""
    least = _DEPENDENT_DOUBLE if resolution.dtype == jnp.float64 else _DEPENDENT_SINGLE
    tolerance, most = jnp.maximum(least, _ROUNDING_MARGIN * resolution), columns.ranks()[fold]

    def set_aside(j: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """Householder QR that skips dependent columns. Row j ends as column j's own row of R, or as zeros."""
        waiting, upper, rank = state
        column = waiting[:, j]
        norm = jnp.sqrt((column**2).sum())
        keep = (norm > tolerance[j]) & (rank < most)
        pivot = jnp.abs(column).argmax()
        mirror = keep * jnp.asarray(column).at[pivot].add(jnp.sign(column[pivot]) * norm)
        waiting -= divide(2 * mirror, (mirror**2).sum())[:, None] * contract("r,rp->p", mirror, waiting)
        return (
            jnp.asarray(waiting).at[pivot].multiply(~keep),
            jnp.asarray(upper).at[j].set(keep * waiting[pivot]),
            rank + keep,
        )

    start = _by_qr(columns, fold)
    return jnp.triu(lax.fori_loop(0, len(start), set_aside, (start, jnp.zeros_like(start), 0))[1])


def inverse_roots(columns: Columns, resolution: Array) -> Array:
    """The inverse of each set's R, `(K, p, p)`, with zeros for each column that depends on earlier ones."""
    return each(lambda fold: _inverse_root(columns, fold, resolution[fold]), jnp.arange(len(resolution)))


def _inverse_root(columns: Columns, fold: Index, resolution: Array) -> Array:
    _, inverse, ill_conditioned = _cholesky(columns, fold)

    def by_qr() -> Array:
        upper = _independent_root(columns, fold, resolution)
        kept = jnp.diagonal(upper) != 0
        return solve_triangular(upper * kept + jnp.diag(~kept), jnp.diag(kept).astype(upper.dtype))

    return if_any(ill_conditioned, by_qr, lambda: inverse)


def with_rank(columns: Columns, resolution: Array) -> Columns:
    """With each set's rank, and a Gram matrix of that rank. Long sums round too much for a singular one to stay so."""
    fixed = lax.stop_gradient(columns)

    def of_set(fold: Index) -> tuple[Array, Array]:
        def by_qr() -> tuple[Array, Array]:
            upper = _independent_root(fixed, fold, resolution[fold])
            return gram(upper), (jnp.diagonal(upper) != 0).sum()

        as_it_is = present(fixed.gram)[fold], jnp.sum(fixed.inverse_scale[fold] > 0)
        return if_any(_cholesky(fixed, fold)[2], by_qr, lambda: as_it_is)

    matrices, rank = each(of_set, jnp.arange(len(resolution)))
    return columns._with(gram=matrices + tangent_of(present(columns.gram)), rank=rank)
