"""The degrees of freedom of each smooth in an additive model, and an approximate test that it is 0.

The test is Wald's, on as many principal components of the smooth's fitted values as it has degrees of freedom. Wood
(2013), "On p-values for smooth components of an extended generalized additive model".
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from jaxreg.core.distributions import f_tail
from jaxreg.core.linalg import contract, divide
from jaxreg.core.tree import Array
from jaxreg.smoothing.additive import Terms


class Estimates(NamedTuple):
    coef: Array
    cov: Array
    noise_df: Array  # infinite if the dispersion is known
    n_clusters: Array | None


def smooth_fields(terms: Terms, estimates: Estimates, gram: Array, edf: Array, reference_df: Array) -> dict[str, Array]:
    """Those of `GAMFit` that have an entry for each smooth. `edf` and `reference_df` come for each coefficient."""
    coef, cov, noise_df, n_clusters = estimates
    # Each smooth's positions, padded to one length with a position that holds 0.
    members, p = terms.smooth_membership, len(coef)
    positions = np.sort(np.where(members, np.arange(p), p))[:, : members.sum(1).max()]
    coef, edf, reference_df = (jnp.append(values, 0)[positions] for values in (coef, edf, reference_df))
    cov, gram = (jnp.pad(matrix, (0, 1))[positions[:, None], positions[..., None]] for matrix in (cov, gram))
    rank = jnp.maximum(reference_df.sum(1), 1)
    statistic = jax.vmap(_wald_statistic)(coef, cov, gram, rank)
    if n_clusters is not None:  # a covariance from so many clusters has a lower rank than their number
        statistic = jnp.where(rank < n_clusters, statistic, jnp.nan)
    return {
        "edf": edf.sum(1),
        "reference_df": reference_df.sum(1),
        "smooth_statistic": jnp.where(noise_df == jnp.inf, statistic, statistic / rank),
        "smooth_p_value": f_tail(statistic / rank, rank, noise_df),
    }


def _wald_statistic(coef: Array, cov: Array, gram: Array, rank: Array) -> Array:
    """A component beyond the whole part of `rank` counts by its fraction."""
    sd = jnp.sqrt(jnp.maximum(jnp.diagonal(cov), 0))
    lower = jnp.linalg.cholesky(divide(cov, sd * sd[:, None]) + jnp.diag(sd == 0))
    root = sd[:, None] * lower
    components = jnp.linalg.eigh(contract("ia,ij,jb->ab", root, gram, root))[1][:, ::-1]
    scores = contract("i,ij->j", solve_triangular(lower, divide(coef, sd), lower=True), components)
    return (jnp.clip(rank - np.arange(len(coef), dtype=coef.dtype), 0, 1) * scores**2).sum()
