"""Kernels, and the distance to the k-th nearest row."""

import jax.numpy as jnp
from jax import lax

from jaxreg.core.linalg import safe_sqrt
from jaxreg.core.tree import Array

KERNELS = ("gaussian", "uniform", "epanechnikov", "tricube")


def distances(queries: Array, rows: Array) -> Array:
    """`(b, d), (m, d) -> (b, m)`."""
    if queries.shape[1] == 1:
        return jnp.abs(queries - rows[:, 0])
    return safe_sqrt(sum((queries[:, j, None] - rows[:, j]) ** 2 for j in range(queries.shape[1])))


def kernel_weights(kernel: str, distance: Array, width: Array, nearest: Array) -> Array:
    """Gaussian weights are relative to the nearest row. The "nearest" kernel includes its edge."""
    if kernel == "gaussian":
        return jnp.exp(-jnp.maximum(distance - nearest, 0) * (distance + nearest) * (0.5 / width**2))
    if kernel in ("uniform", "nearest"):
        return (distance < width if kernel == "uniform" else distance <= width).astype(distance.dtype)
    share = jnp.where(distance < width, distance * (1 / width), 1)
    return 1 - share * share if kernel == "epanechnikov" else (1 - share * share * share) ** 3


def kth_on_line(queries: Array, x: Array, live: Array, k: Array) -> Array:
    """For rising x, the k nearest live rows are a run: the first whose midpoint with the next row is past the query."""
    count, position = live.sum(), jnp.arange(len(x))
    packed = x[jnp.nonzero(live, size=len(x))[0]]
    middles = jnp.where(position + k < count, (packed + packed[jnp.minimum(position + k, len(x) - 1)]) / 2, jnp.inf)
    first = jnp.searchsorted(lax.stop_gradient(middles), lax.stop_gradient(queries))
    return jnp.maximum(queries - packed[first], packed[first + k - 1] - queries)


def kth_in_rows(distance: Array, k: Array) -> Array:
    """The k-th smallest along the last axis, `(b, 1)`, by halving a range of values: far quicker than a sort."""
    fixed = lax.stop_gradient(distance)

    def halve(state: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = state
        middle = low + (high - low) / 2
        below = fixed <= jnp.where(middle < high, middle, low)
        enough = below.sum(-1, keepdims=True) >= k
        last_below = fixed.max(-1, where=below, initial=0, keepdims=True)
        first_above = fixed.min(-1, where=~below, initial=jnp.inf, keepdims=True)
        return jnp.where(enough | (low >= high), low, first_above), jnp.where(enough, last_below, high)

    ends = fixed.min(-1, keepdims=True), fixed.max(-1, where=fixed < jnp.inf, initial=0, keepdims=True)
    _, value = lax.while_loop(lambda state: (state[0] < state[1]).any(), halve, ends)
    return jnp.take_along_axis(distance, (fixed == value).argmax(-1, keepdims=True), -1)
