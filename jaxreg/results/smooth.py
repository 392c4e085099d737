"""Fitted smoothers. They keep the training rows, and go back to them to predict."""

import warnings
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from jaxreg.core.failure import ConvergenceWarning
from jaxreg.core.tree import Array, is_traced, namespace, present
from jaxreg.data.matrix import Matrix
from jaxreg.results import text
from jaxreg.results.uncertain import UncertainFit, Uncertainty
from jaxreg.smoothing.residuals import with_noise
from jaxreg.smoothing.spline import Spline


class SplineFit(UncertainFit):
    """`df` is the smoother's trace; `gcv` and `loo` estimate the mean squared error; `leverage` is `(n,)`.

    Standard errors are those of the estimate at this `lam`, and leave out its bias.
    """

    df: Array
    gcv: Array
    loo: Array
    leverage: Array
    deviance: Array
    sigma: Array
    lam: Array
    eta_at_origin: Array
    _y: Array  # the private fields include any padded rows
    _x: Array  # rising
    _weights: Array
    _knots: Array | None

    common = (*UncertainFit.common, "_x", "_weights", "_knots")
    padded_axes = UncertainFit.padded_axes | {"leverage": ("row",)}
    is_costly = True

    @property
    def training_x(self) -> Array:
        return self._x[self._weights > 0] + self.origin.sum()

    def _without_rows(self) -> Self:
        return self

    def _spline(self) -> Spline:
        return Spline.of(self._x, self._weights, self._y, self._knots)

    def _linear(self, X: Matrix) -> Array:
        return self._spline().curve(self.lam, X.dense()[:, 0]) + self.eta_at_origin

    def _uncertainty(self, X: Matrix) -> Uncertainty:
        ratio = self._spline().variance_ratio(self.lam, X.dense()[:, 0])
        return Uncertainty(self._linear(X), ratio, self.sigma, (self._weights > 0).sum() - self.df)

    def derivative(self, x: Any, order: int = 1) -> Array:
        """The curve's first or second derivative at x, `(m,)`."""
        if order not in (1, 2):
            raise ValueError(f"order must be 1 or 2; got {order!r}")
        return self._at_rows(_slope if order == 1 else _second_derivative, x)

    def _summary(self, whole: bool) -> list[str]:
        return [text.figures(df=self.df, gcv=self.gcv, loo=self.loo, sigma=self.sigma)]


def _slope(fit: SplineFit, X: Matrix) -> Array:
    return fit._spline().curve(fit.lam, X.dense()[:, 0], 1)


def _second_derivative(fit: SplineFit, X: Matrix) -> Array:
    return fit._spline().curve(fit.lam, X.dense()[:, 0], 2)


class LocalFit(UncertainFit):
    """Fitting only sorts the rows. `df`, `leverage`, `gcv`, `loo` and `sigma` each cost a pass over them when read.

    Where a window's rows do not determine the local polynomial, the prediction is NaN, with a warning.
    """

    eta_at_origin: Array
    _y: Array  # the private fields include any padded rows
    window: Array  # the bandwidth, the span or the number of neighbours
    _robustness: Array | None
    _X: Array  # in rising order of the first column
    _weights: Array
    _rank: Array  # each original row's place in that order

    common = (*UncertainFit.common, "_X", "_weights", "_rank")
    padded_axes = UncertainFit.padded_axes | {"_rank": ("row",)}
    is_costly = True

    @property
    def training_x(self) -> Array:
        return self._X[self._weights > 0] + self.origin.sum(0)

    def _without_rows(self) -> Self:
        return self

    def _smoother(self, robust: bool = True) -> Any:
        plain = self.model.smoother(self._X, self._weights, self._y, self.window)
        return plain._with(robustness=self._robustness) if robust else plain

    def predict(self, X: Any, *, offset: Any = None, link: bool = False) -> Array:
        predictions = super().predict(X, offset=offset, link=link)
        if not is_traced(predictions) and np.all(self.converged) and (lost := int(np.isnan(predictions).sum())):
            message = (
                f"{lost} predictions are NaN: X is missing there, or too few rows are in reach; "
                "widen the window or lower degree"
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return predictions

    def _linear(self, X: Matrix) -> Array:
        return self._smoother().at(X.dense()).value + self.eta_at_origin

    def _uncertainty(self, X: Matrix) -> Uncertainty:
        at, noise_sd, noise_df = with_noise(self._smoother(), X.dense())
        return Uncertainty(at.value + self.eta_at_origin, present(at.variance_ratio), noise_sd, noise_df)

    @property
    def leverage(self) -> Array:
        """`(n,)`, each row's weight in its own prediction."""
        values = self._compute(_leverage)
        return namespace(values).take(values, self._rank, int(self.metadata.swept))

    @property
    def df(self) -> Array:
        """The sum of the leverages."""
        return self._compute(_df)

    @property
    def gcv(self) -> Array:
        """The generalised cross-validation estimate of the mean squared error."""
        return self._compute(_gcv)

    @property
    def loo(self) -> Array:
        """The mean squared error when each row is left out of its own window."""
        return self._compute(_loo)

    @property
    def sigma(self) -> Array:
        """The estimated sd of the noise."""
        return self._compute(_sigma)

    def _summary(self, whole: bool) -> list[str]:
        return [text.figures(rows=float(np.sum(self._weights > 0)), df=self.df)]


def _leverage(fit: LocalFit, X: Matrix) -> Array:
    return fit._smoother(robust=False).at_own_rows().leverage + 0 * fit.eta_at_origin


def _df(fit: LocalFit, X: Matrix) -> Array:
    return _leverage(fit, X).sum()


def _mean_square(fit: LocalFit, inflate: bool) -> Array:
    at = fit._smoother().at_own_rows()
    residual = jnp.where(fit._weights > 0, fit._y - at.value, 0) / (1 - at.leverage if inflate else 1)
    return (fit._weights * residual**2).sum() / fit._weights.sum()


def _gcv(fit: LocalFit, X: Matrix) -> Array:
    return _mean_square(fit, False) / (1 - _df(fit, X) / (fit._weights > 0).sum()) ** 2


def _loo(fit: LocalFit, X: Matrix) -> Array:
    return _mean_square(fit, True)


def _sigma(fit: LocalFit, X: Matrix) -> Array:
    return fit._uncertainty(X).noise_sd
