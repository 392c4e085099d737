"""A triangular root of a training set's Gram matrix, as accurate as QR of its rows."""

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular

from jaxreg.core.flow import if_any, scan
from jaxreg.core.linalg import contract, divide
from jaxreg.core.tree import Array
from jaxreg.data.columns import Columns
from jaxreg.data.training import contiguous_chunks


def digits_to_spare(dtype: jnp.dtype) -> float:
    """The condition number up to which a Gram matrix gives an answer worth having."""
    return 1e6 if dtype == jnp.float64 else 2e3


def add_rows(upper: Array, rows: Array) -> Array:
    """The triangular root of `upper' upper + rows' rows`."""
    return jnp.linalg.qr(jnp.concatenate([upper, rows]), mode="r")


def _cholesky(columns: Columns, fold: Array) -> tuple[Array, Array, Array]:
    """The upper Cholesky factor, its inverse, and whether they have lost digits that QR would keep."""
    alive = columns.inverse_scale[fold] > 0
    lower = jnp.linalg.cholesky(columns.gram[fold] + jnp.diag(~alive))
    inverse = solve_triangular(lower, jnp.eye(len(lower), dtype=lower.dtype), lower=True).T
    return lower.T * alive, inverse * alive, ~((inverse**2).sum(1).max() < digits_to_spare(lower.dtype) / 20)


def _by_qr(columns: Columns, fold: Array) -> Array:
    n, p = columns.X.shape

    def add_chunk(upper: Array, rows: Array | None) -> tuple[Array, None]:
        return add_rows(upper, columns.weighted_rows(fold, rows)), None

    chunks = contiguous_chunks(n, max(8 * p, 2048, columns.training.chunk_limit))
    return scan(add_chunk, jnp.zeros((p, p), columns.X.dtype), chunks)[0]


def triangular_root(columns: Columns, fold: Array) -> Array:
    """Upper triangular R with `R'R` the Gram matrix."""
    upper, _, ill_conditioned = _cholesky(columns, fold)
    return if_any(ill_conditioned, lambda: _by_qr(columns, fold), lambda: upper)


def inverse_root(columns: Columns, fold: Array, tolerance: Array) -> Array:
    """The inverse of R, with zeros for each column that lies within `tolerance (p,)` of the span of earlier ones."""
    _, inverse, ill_conditioned = _cholesky(columns, fold)
    most = columns.training.counts()[fold] - columns.centred

    def set_aside(j: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """Householder QR that skips dependent columns. Row j ends as column j's own row of R, or as zeros."""
        waiting, upper, rank = state
        column = waiting[:, j]
        norm = jnp.sqrt((column**2).sum())
        keep = (norm > tolerance[j]) & (rank < most)
        pivot = jnp.abs(column).argmax()
        mirror = keep * column.at[pivot].add(jnp.sign(column[pivot]) * norm)
        waiting -= divide(2 * mirror, (mirror**2).sum())[:, None] * contract("r,rp->p", mirror, waiting)
        return waiting.at[pivot].multiply(~keep), upper.at[j].set(keep * waiting[pivot]), rank + keep

    def by_qr() -> Array:
        start = _by_qr(columns, fold)
        upper = jnp.triu(lax.fori_loop(0, len(start), set_aside, (start, jnp.zeros_like(start), 0))[1])
        kept = jnp.diagonal(upper) != 0
        return solve_triangular(upper * kept + jnp.diag(~kept), jnp.diag(kept).astype(upper.dtype))

    return if_any(ill_conditioned, by_qr, lambda: inverse)
