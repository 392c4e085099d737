"""Average the folds and choose two points, as `cv.glmnet` does."""

import jax.numpy as jnp

from jaxreg.core.linalg import divide, epsilon, safe_sqrt
from jaxreg.core.tree import Array


def mean_and_se(fold_loss: Array, fold_weight: Array) -> tuple[Array, Array]:
    """Over the first axis. A fold without test weight does not count, and with none at all the mean is NaN."""
    share = divide(fold_weight, fold_weight.sum())[:, None]
    fold_loss = jnp.where(share > 0, fold_loss, 0)
    mean = jnp.where(share.any(), (share * fold_loss).sum(0), jnp.nan)
    return mean, safe_sqrt(divide((share * (fold_loss - mean) ** 2).sum(0), (share > 0).sum() - 1))


def choose(mean: Array, se: Array, simplicity: list[Array]) -> tuple[Array, Array, Array]:
    """The simplest minimiser, the simplest point within one `se` of it, and whether the first is at an end."""

    def simplest(allowed: Array) -> Array:
        for key in simplicity:
            allowed &= key == jnp.where(allowed, key, -jnp.inf).max()
        return allowed.argmax()

    usable = jnp.isfinite(mean)
    least = jnp.where(usable, mean, jnp.inf).min()
    best = simplest(usable & (mean <= least + max(1e-12, epsilon(mean)) * jnp.abs(least)))
    within = simplest(usable & (mean <= mean[best] + se[best]))
    key = simplicity[0]
    for other in simplicity[1:]:
        usable &= other == other[best]
    at_edge = ~(usable & (key > key[best])).any() | ~(usable & (key < key[best])).any()
    return best, within, at_edge
