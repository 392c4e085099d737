"""Fits that know the standard errors of their predictions."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.distributions import t_critical_value
from jaxreg.core.failure import Fault, raise_first
from jaxreg.core.linalg import contract, gram, safe_sqrt
from jaxreg.core.tree import Array, is_traced
from jaxreg.data import frames
from jaxreg.data.convert import as_array
from jaxreg.data.matrix import Matrix
from jaxreg.families.standard import Gaussian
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

    def predict_se(self, X: Any, *, link: bool = False, offset: Any = None) -> Array:
        """The standard error of each prediction, `(m,)`.

        Args:
            X: The new rows, `(m, p)`. It is a frame if the fit came from a formula.
            link: Whether to give that of the linear predictor instead.
            offset: That of these rows, if the fit had one that its formula does not supply.
        """
        if link or self.given.family.shifts_with_y:
            return self._at_rows(_se_of_link, X)
        return self._at_rows(_se_of_mean, X, offset=self._offset(X, offset))

    def interval(
        self, X: Any, kind: str = "confidence", level: Any = 0.95, *, offset: Any = None, weights: Any = None
    ) -> Array:
        """Lower and upper ends, `(m, 2)`. Under a link they are the linear predictor's, mapped to the response.

        Args:
            X: The new rows, `(m, p)`. It is a frame if the fit came from a formula.
            kind: "confidence" for the mean, or "prediction" for a new row of a Gaussian fit.
            level: The confidence level.
            offset: That of these rows, if the fit had one that its formula does not supply.
            weights: The new rows' precisions, by default 1.
        """
        if kind not in ("confidence", "prediction"):
            raise ValueError(f'kind must be "confidence" or "prediction"; got {kind!r}')
        if kind == "prediction" and type(self.given.family) is not Gaussian:
            raise ValueError('kind="prediction" needs Gaussian noise; for this family use kind="confidence"')
        if (weights := frames.column_if_named(X, weights, "weights")) is not None and not is_traced(weights):
            raise_first([Fault(~(as_array(weights, "weights") > 0), "weights must be positive", ("row",))])
        options = checked_level(level), float(kind == "prediction")
        return self._at_rows(_interval, X, *options, offset=self._offset(X, offset), weights=weights)


def checked_level(level: Any) -> Any:
    if not is_traced(level) and not (np.ndim(level) == 0 and 0 < level < 1):
        raise ValueError(f"level must lie between 0 and 1, such as 0.95; got {level}")
    return level


def either_side(centre: Array, se: Array, level: Array, df: Array) -> Array:
    return centre[:, None] + (t_critical_value(level, df) * se)[:, None] * jnp.array([-1, 1], se.dtype)


def _se_of_link(fit: UncertainFit, X: Matrix) -> Array:
    _, variance_ratio, noise_sd, _ = fit._uncertainty(X)
    return noise_sd * safe_sqrt(variance_ratio)


def _se_of_mean(fit: UncertainFit, X: Matrix, offset: Array | None) -> Array:
    """By the delta method."""
    eta = fit._linear(X) + (0 if offset is None else offset)
    return jnp.abs(jax.jvp(fit.given.family.mean, (eta,), (_se_of_link(fit, X),))[1])


def _interval(
    fit: UncertainFit, X: Matrix, level: Array, new_row: Array, offset: Array | None, weights: Array | None
) -> Array:
    prediction, variance_ratio, noise_sd, noise_df = fit._uncertainty(X)
    centre = prediction if offset is None else prediction + offset
    variance_ratio += new_row if weights is None else new_row / weights
    return fit.given.family.mean(either_side(centre, noise_sd * safe_sqrt(variance_ratio), level, noise_df))


class Bread(NamedTuple):
    """The inverse of the information, with the intercept taken at `centre`, where it is uncorrelated with `coef`."""

    root: Array  # (p, p); `root @ root.T` is the unscaled covariance of the coefficients
    centre: Array
    centre_ratio: Array  # the unscaled variance of the linear predictor at `centre`; 0 without an intercept

    def whiten(self, rows: Array) -> Array:
        """Rows `(m, p)` of X as `(m, 1 + p)`, in coordinates in which the information is the identity."""
        slopes = contract("mp,pq->mq", rows - self.centre, self.root)
        return jnp.column_stack([jnp.broadcast_to(safe_sqrt(self.centre_ratio), len(rows)), slopes])

    def fields(self, sigma: Array, origin: Array, has_intercept: bool, meat: Array | None = None) -> dict[str, Any]:
        """The fields of `CovarianceFit`, for one fit."""
        rows = jnp.pad(self.root, ((0, 0), (1, 0)))
        if has_intercept:
            rows = jnp.concatenate([self.whiten(-origin.sum(0)[None]), rows])
        cov = gram(rows.T) if meat is None else contract("ia,ab,jb->ij", rows, meat, rows)
        own = {"cov_root": self.root, "centre": self.centre, "centre_ratio": self.centre_ratio}
        return own | {"sigma": sigma, "cov": cov * sigma**2, "meat": meat}


class CovarianceFit(LinearFit, UncertainFit):
    """A linear fit with `cov`, the covariance of any intercept and then the coefficients."""

    sigma: Array
    cov: Array
    cov_root: Array  # these three are as in `Bread`
    centre: Array
    centre_ratio: Array
    meat: Array | None  # of a sandwich estimate, in whitened coordinates and over sigma^2; None for the identity

    padded_axes = LinearFit.padded_axes | dict.fromkeys(("cov", "cov_root", "meat"), ("column", "column"))
    padded_axes |= {"centre": ("column",)}

    def _noise_df(self) -> Array:
        raise NotImplementedError

    def _whitened(self, X: Matrix) -> Array:
        return Bread(self.cov_root, self.centre, self.centre_ratio).whiten(self._design(X).dense())

    def _uncertainty(self, X: Matrix) -> Uncertainty:
        rows = self._whitened(X)
        ratio = (rows * (rows if self.meat is None else contract("ma,ab->mb", rows, self.meat))).sum(-1)
        return Uncertainty(self._linear(X), ratio, self.sigma, self._noise_df())
