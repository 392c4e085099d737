"""Average the folds and choose two points, as `cv.glmnet` does."""

import numpy as np

from jaxreg.core.linalg import divide, epsilon, safe_sqrt
from jaxreg.core.tree import Array, namespace


def mean_and_se(fold_loss: Array, fold_weight: Array) -> tuple[Array, Array]:
    """Over the first axis. A fold without test weight does not count, and with none at all the mean is NaN."""
    xp = namespace(fold_loss, fold_weight)
    share = divide(fold_weight, fold_weight.sum())[:, None]
    fold_loss = xp.where(share > 0, fold_loss, 0)
    mean = xp.where(share.any(), (share * fold_loss).sum(0), np.nan)
    return mean, safe_sqrt(divide((share * (fold_loss - mean) ** 2).sum(0), (share > 0).sum().astype(mean.dtype) - 1))


def choose(mean: Array, se: Array, simplicity: list[Array]) -> tuple[Array, Array, Array]:
    """The simplest minimiser, the simplest point within one `se` of it, and whether the first is at an end."""
    xp = namespace(mean, *simplicity)

    def simplest(allowed: Array) -> Array:
        for key in simplicity:
            allowed = allowed & (key == xp.where(allowed, key, -np.inf).max())
        return xp.argmax(allowed)

    usable = xp.isfinite(mean)
    least = xp.where(usable, mean, np.inf).min()
    best = simplest(usable & (mean <= least + max(1e-12, epsilon(mean)) * xp.abs(least)))
    within = simplest(usable & (mean <= mean[best] + se[best]))
    key = simplicity[0]
    for other in simplicity[1:]:
        usable &= other == other[best]
    at_edge = ~(usable & (key > key[best])).any() | ~(usable & (key < key[best])).any()
    return best, within, at_edge
