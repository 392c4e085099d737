"""Bias and variance along a path, by simulation."""

from typing import Any

import jax
import numpy as np

from jaxreg.core.tree import Array, Node, is_traced, namespace
from jaxreg.data import frames
from jaxreg.data.convert import as_array, as_matrix, whole_number
from jaxreg.models.base import Model
from jaxreg.results import text
from jaxreg.verbs import path

_ENTRIES_AT_ONCE = 1 << 24


class BiasVariance(Node):
    """`bias2`, `variance` and their sum `mse`, each `(L,)` along `grid`: means over the rows, without the noise."""

    grid: Array | dict[str, Array]
    bias2: Array
    variance: Array
    mse: Array

    def __repr__(self) -> str:
        if not text.printable(self):
            return "BiasVariance(...)"
        best = int(np.argmin(np.nan_to_num(self.mse, nan=np.inf)))
        least = text.figures(bias2=self.bias2[best], variance=self.variance[best], mse=self.mse[best])
        return f"Bias and variance at {len(self.mse)} points; the least error is at point {best}: {least}"


def bias_variance(
    model: Model, X: Any, truth: Any, noise_sd: Any, *, grid: Any = None, key: Any = None, draws: int = 200
) -> BiasVariance:
    """Refit a model along a grid to noisy copies of a known truth, and split its error into bias and variance.

    Noise comes in pairs of opposite sign, so the bias of a linear smoother has no simulation error.

    Args:
        model: What to fit, such as `jr.Ridge()`.
        X: The predictors, `(n, p)` or `(n,)`.
        truth: The true mean at each row `(n,)`, a function of X that gives it, or true coefficients `(p,)`.
        noise_sd: The sd of the Gaussian noise.
        grid: Values of the model's first setting, a count of them, or a dict of either by the names of settings.
        key: A JAX key for the noise. Without one, the noise is the same in every call.
        draws: The number of noisy copies.

    Returns:
        A `BiasVariance`, with an entry for each point of the grid.

    References:
        Geman, Bienenstock and Doursat (1992), "Neural networks and the bias/variance dilemma".

    Examples:
        >>> split = jr.bias_variance(jr.Ridge(), X, X[:, 0], 1.0, grid=[10.0, 0.0])
        >>> bool(split.bias2[0] > 0.5), round(float(split.variance[1]) * len(X))
        (True, 11)
    """
    values = as_matrix(X)
    n, p = values.shape
    frames.check_aligned(X=X, truth=truth, noise_sd=noise_sd)
    mean, sd = as_array(truth(X) if callable(truth) else truth, "truth"), as_array(noise_sd, "noise_sd")
    if mean.shape not in ((n,), (p,)):
        raise ValueError(
            f"truth must hold the mean of each of the {n} rows, or {p} coefficients; got shape {mean.shape}"
        )
    if sd.shape not in ((), (n,)) or (not is_traced(sd) and not np.all(sd >= 0)):
        raise ValueError(f"noise_sd must be one number or one for each row, and not negative; got {noise_sd}")
    draws = whole_number(draws, "draws", 2)
    if isinstance(model, Model) and not model.family.shifts_with_y:
        raise ValueError("bias_variance adds Gaussian noise, which this family cannot take")
    mean = mean if mean.shape == (n,) else (values * mean).sum(1)
    shape = (n, (draws + 1) // 2)
    noise = np.random.RandomState(0).normal(size=shape) if key is None else jax.random.normal(key, shape)
    noise = (noise if is_traced(noise) else np.asarray(noise)).astype(np.result_type(values.dtype, np.float32))
    noise = noise * sd.astype(noise.dtype).reshape(-1, 1)
    responses = mean.astype(noise.dtype)[:, None] + namespace(noise).concatenate([noise, -noise], 1)
    fits = path(model, X, responses, grid=grid)
    bias2: Any = 0
    variance: Any = 0
    size = max(_ENTRIES_AT_ONCE // (len(fits) * draws), 1)
    for start in range(0, n, size):
        predictions = fits.predict(values[start : start + size])
        bias2 += ((predictions.mean(-1) - mean[start : start + size]) ** 2).sum(-1) / n
        variance += predictions.var(-1).sum(-1) / n
    return BiasVariance(fits.grid, bias2, variance, bias2 + variance)
