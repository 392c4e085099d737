"""What a local smoother's residuals give: robust weights, and the size and degrees of freedom of the noise."""

from typing import Any, cast

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.flow import chunk_indices, each, even_size, valid_mask
from jaxreg.core.linalg import contract, epsilon, safe_sqrt
from jaxreg.core.tree import Array, index, present
from jaxreg.smoothing.local import BLOCK, Estimates, LocalSmoother, monomials

EXACT_DF_UP_TO = 1544  # rows. It is a size class, so the rows below it can be padded


def _scaled_residuals(smoother: LocalSmoother) -> tuple[Array, Array, Array]:
    """The fitted values, the residuals over six times their median size, and whether that median is 0."""
    live, fitted = smoother.weights > 0, smoother.at(smoother.X, ordered=True).value
    residual = jnp.where(live, smoother.y - fitted, 0)
    sizes, count = jnp.sort(jnp.where(live, jnp.abs(residual), jnp.inf)), live.sum()
    median = (sizes[(count - 1) // 2] + sizes[count // 2]) / 2
    settled = median <= 64 * epsilon(median) * jnp.abs(smoother.y).sum(where=live) / count
    return fitted, residual / (6 * jnp.where(settled, 1, median)), settled


def robust_weights(smoother: LocalSmoother, refits: int) -> Array | None:
    def refit(robustness: Array, _: None) -> tuple[Array, None]:
        scaled, settled = _scaled_residuals(smoother._with(robustness=robustness))[1:]
        size = jnp.abs(scaled)
        # The floor leaves a window whose rows are all outliers with its plain fit.
        bisquare = jnp.where(size > 0.999, epsilon(size) ** 0.8, jnp.where(size > 0.001, (1 - scaled**2) ** 2, 1))
        return jnp.where(settled, robustness, bisquare), None

    return lax.scan(cast(Any, refit), jnp.ones_like(smoother.y), length=refits)[0] if refits else None


def _pseudo_values(smoother: LocalSmoother) -> Array:
    """A response whose plain residuals estimate the noise of the robust fit."""
    if (robustness := smoother.robustness) is None:
        return smoother.y
    (fitted, scaled, _), live = _scaled_residuals(smoother), smoother.weights > 0
    efficiency = (
        jnp.where(robustness > 1e-5, safe_sqrt(robustness) * (1 - 5 * scaled**2), 0).sum(where=live) / live.sum()
    )
    return jnp.where(live, fitted + robustness * (smoother.y - fitted) / efficiency, 0)


def with_noise(smoother: LocalSmoother, queries: Array) -> tuple[Estimates, Array, Array]:
    """The estimates at `queries` with their variances, the sd of the noise, and its degrees of freedom."""
    weights, y, m = smoother.weights, _pseudo_values(smoother), len(queries)
    plain = smoother._with(y=y, robustness=None)
    if smoother.robustness is None:  # one pass serves both, and is compiled once
        both = plain.at(jnp.concatenate([queries, plain.X]), errors=True)
        estimates, own = index(both, np.s_[:m]), index(both, np.s_[m:])
    else:
        estimates, own = smoother.at(queries, errors=True), plain.at(plain.X, errors=True, ordered=True)
    # That of `M = (I - L)(I - L)'`, where L is the hat matrix.
    trace = jnp.where(weights > 0, 1 - 2 * own.leverage * weights + present(own.squares), 0).sum()
    squares = (weights * jnp.where(weights > 0, y - own.value, 0) ** 2).sum()
    return estimates, safe_sqrt(squares / trace), _noise_df(plain, own, trace)


def _noise_df(plain: LocalSmoother, at: Estimates, trace: Array) -> Array:
    """`trace(M)^2 / trace(M M)`. On many rows `trace(M)` stands in, which moves a t quantile by under 1e-4."""
    n = len(plain.y)
    if n > EXACT_DF_UP_TO:
        return trace
    windows, rows = plain.windows(plain.X), plain.X / plain.divisor
    positions = chunk_indices(n, even_size(n, min(BLOCK, -(-n // 2))))
    blocks = positions, valid_mask(positions, n)

    def residual_rows(block: Array, fresh: Array) -> Array:
        terms = monomials((rows - at.centre[block, None]) / at.scale[block, None], plain.degree)
        weights = plain.weigh(index(windows, block), rows, np.arange(n)) * plain.weights
        hat = jnp.where(weights > 0, weights * (terms * at.gain[block, None]).sum(-1), 0)
        return jnp.where((fresh & (plain.weights[block] > 0))[:, None], (block[:, None] == np.arange(n)) - hat, 0)

    def against_all(block: tuple[Array, Array]) -> Array:
        mine = residual_rows(*block)
        return each(lambda other: (contract("an,bn->ab", mine, residual_rows(*other)) ** 2).sum(), blocks).sum()

    return trace**2 / each(against_all, blocks).sum()
