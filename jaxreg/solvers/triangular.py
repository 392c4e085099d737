"""A triangular root of a training set's Gram matrix, as accurate as QR of its rows."""

import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from jaxreg.core.flow import if_any, scan
from jaxreg.core.linalg import root
from jaxreg.core.tree import Array
from jaxreg.data.columns import Columns
from jaxreg.data.training import at_rows, contiguous_chunks


def digits_to_spare(dtype: jnp.dtype) -> float:
    """The condition number up to which a Gram matrix gives an answer worth having."""
    return 1e6 if dtype == jnp.float64 else 2e3


def unit_rows(columns: Columns, fold: Array, rows: Array | None) -> Array:
    """Rows of one training set, centred, scaled and weighted, so that their Gram matrix is the set's."""
    weights = columns.training.of_set(fold).row_weights()[0]
    centred = columns.X.rows(rows) - columns.centre[fold]
    return centred * columns.inverse_spread[fold] * root(at_rows(weights, rows))[:, None]


def triangular_root(columns: Columns, fold: Array) -> Array:
    """Upper triangular R with `R'R` the Gram matrix: by Cholesky where that loses nothing, else by QR."""
    n, p = columns.X.shape
    alive = columns.inverse_spread[fold] > 0
    lower = jnp.linalg.cholesky(columns.gram[fold] + jnp.diag(~alive))
    inflation = (solve_triangular(lower, jnp.eye(p, dtype=lower.dtype), lower=True) ** 2).sum(0).max()

    def by_qr() -> Array:
        def add_rows(upper: Array, chunk: tuple[Array | None, Array]) -> tuple[Array, None]:
            return jnp.linalg.qr(jnp.concatenate([upper, unit_rows(columns, fold, chunk[0])]), mode="r"), None

        rows = contiguous_chunks(n, max(8 * p, 2048))
        return scan(add_rows, jnp.zeros_like(lower), (rows, jnp.zeros(1 if rows is None else len(rows))))[0]

    return if_any(~(inflation < digits_to_spare(lower.dtype) / 20), by_qr, lambda: lower.T * alive)
