"""Fits that know the standard errors of their predictions."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxreg.core.distributions import t_radius
from jaxreg.core.linalg import contract, gram, safe_sqrt
from jaxreg.core.tree import Array, is_traced
from jaxreg.data.matrix import Matrix
from jaxreg.results.fit import Fit
from jaxreg.results.linear import LinearFit


class Uncertainty(NamedTuple):
    prediction: Array
    variance_ratio: Array  # of each prediction to that of a row of weight 1
    noise_sd: Array  # of such a row
    noise_df: Array


class UncertainFit(Fit):
    def _uncertainty(self, X: Matrix) -> Uncertainty:
        raise NotImplementedError

    def predict_se(self, X: Any) -> Array:
        """The standard error of each prediction, `(m,)`."""
        return self._at_rows(_standard_error, X)

    def interval(self, X: Any, kind: str = "confidence", level: Any = 0.95, *, offset: Any = None) -> Array:
        """Lower and upper ends `(m, 2)`, for the mean or, if `kind="prediction"`, for a new row of weight 1."""
        if kind not in ("confidence", "prediction"):
            raise ValueError(f'kind must be "confidence" or "prediction"; got {kind!r}')
        return self._at_rows(_interval, X, self._offset(X, offset), checked_level(level), float(kind == "prediction"))


def checked_level(level: Any) -> Any:
    if not is_traced(level) and not (np.ndim(level) == 0 and 0 < level < 1):
        raise ValueError(f"level must lie between 0 and 1, such as 0.95; got {level}")
    return level


def either_side(centre: Array, se: Array, level: Array, df: Array) -> Array:
    return centre[:, None] + (t_radius(level, df) * se)[:, None] * jnp.array([-1, 1], se.dtype)


def _standard_error(fit: UncertainFit, X: Matrix, offset: None) -> Array:
    _, variance_ratio, noise_sd, _ = fit._uncertainty(X)
    return noise_sd * safe_sqrt(variance_ratio)


def _interval(fit: UncertainFit, X: Matrix, offset: Array | None, level: Array, new_row: Array) -> Array:
    prediction, variance_ratio, noise_sd, noise_df = fit._uncertainty(X)
    centre = prediction if offset is None else prediction + offset
    return either_side(centre, noise_sd * safe_sqrt(variance_ratio + new_row), level, noise_df)


class CovarianceFit(LinearFit, UncertainFit):
    """A linear fit with `cov`, the covariance of the intercept and then the coefficients."""

    sigma: Array
    cov: Array
    cov_root: Array  # (p, p); the coefficients' covariance is sigma^2 times its product with its transpose
    centre: Array  # of the columns; there the prediction has the variance ratio `centre_ratio`
    centre_ratio: Array

    padded_axes = LinearFit.padded_axes | {
        "cov": ("column", "column"),
        "cov_root": ("column", "column"),
        "centre": ("column",),
    }

    def _noise_df(self) -> Array:
        raise NotImplementedError

    def _uncertainty(self, X: Matrix) -> Uncertainty:
        ratio = self.centre_ratio + (contract("mp,pq->mq", X.dense() - self.centre, self.cov_root) ** 2).sum(-1)
        return Uncertainty(self._linear(X), ratio, self.sigma, self._noise_df())


def covariance_fields(
    sigma: Array, cov_root: Array, centre: Array, origin: Array, centre_ratio: Array | None
) -> dict[str, Array]:
    """The fields that `CovarianceFit` adds, for one fit. `centre_ratio` is None without an intercept."""
    rows = cov_root
    if centre_ratio is not None:
        rows = jnp.concatenate([-contract("p,pq->q", centre + origin.sum(0), cov_root)[None], cov_root])
    cov = gram(rows.T).at[0, 0].add(0 if centre_ratio is None else centre_ratio) * sigma**2
    centre_ratio = jnp.zeros_like(sigma) if centre_ratio is None else centre_ratio
    return {"sigma": sigma, "cov": cov, "cov_root": cov_root, "centre": centre, "centre_ratio": centre_ratio}
