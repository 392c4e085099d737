"""Fits that are a coefficient for each column."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxreg.core.tree import Array, namespace
from jaxreg.data.convert import as_durations
from jaxreg.data.matrix import Matrix
from jaxreg.results import text
from jaxreg.results.fit import Fit


class LinearFit(Fit):
    """`coef (p,)` and `intercept` are in the caller's units. `df` leaves out the intercept.

    An iterative fit has `n_steps`, and `kkt`, its optimality residual on the scale of `tol`.
    """

    df: Array
    coef: Array
    intercept: Array
    eta_at_origin: Array  # the linear predictor at `origin`; predictions start from it, to keep their digits
    deviance: Array
    aic: Array
    bic: Array
    count: Array  # rows of positive weight
    total_squares: Array | None  # of y, when the noise is Gaussian
    n_steps: Array | None  # these two are None unless an iterative solver made the fit
    kkt: Array | None

    padded_axes = Fit.padded_axes | {"coef": ("column",)}

    def _linear(self, X: Matrix) -> Array:
        return X.times(self.coef) + self.eta_at_origin

    def _warm_start(self) -> Array | None:
        return self.coef

    def _log_evidence(self, noise_var: Array | None) -> Array:
        """Under Zellner's unit-information prior on the `df` coefficients, up to a constant."""
        xp = namespace(self.deviance, noise_var)
        if self.total_squares is None:
            return -self.bic / 2
        squares = self.deviance + (self.total_squares - self.deviance) / (1 + self.count)
        misfit = (self.count - self.given.has_intercept) * xp.log(squares) if noise_var is None else squares / noise_var
        return -(self.df * xp.log1p(self.count) + misfit) / 2

    def _summary(self) -> list[str]:
        coef = np.asarray(self.coef)
        names, used = text.column_names(self.metadata.names, len(coef)), np.flatnonzero(coef)
        shown = used[: text.MAX_ROWS]
        rows = ["(Intercept)", *(names[j] for j in shown)], [self.intercept, *coef[shown]]
        start = int(not self.given.has_intercept)
        return [
            f"{len(used)} of {len(coef)} coefficients are not 0; {text.figures(df=self.df, deviance=self.deviance)}",
            *text.table(rows[0][start:], {"coef": rows[1][start:]}),
            *[f"... and {len(used) - len(shown)} more"] * (len(used) > len(shown)),
        ]


class SurvivalFit(LinearFit):
    """A Cox fit, with its baseline hazard."""

    _log_hazard: Array  # cumulative, of a row at `origin`, at each of `times`
    _times: Array  # rising, measured from `time_origin`; with those of deleted and padded rows
    time_origin: Array

    common = (*LinearFit.common, "_times", "time_origin")

    def survival(self, X: Any, times: Any, *, offset: Any = None) -> Array:
        """The chance that each row outlives each of `times`, `(m, len(times))`. A row of zeros gives the baseline."""
        times, in_days = as_durations(times, "times")
        if in_days and not self.metadata.in_days:
            raise TypeError("times holds durations, and the fit's times were plain numbers; pass numbers in their unit")
        times = times.reshape(-1)
        return self._at_rows(_survival, X, self._offset(X, offset), times - self.time_origin[0] - self.time_origin[1])


def _survival(fit: SurvivalFit, X: Matrix, offset: Array | None, times: Array) -> Array:
    log_hazard = jnp.append(-jnp.inf, fit._log_hazard)[jnp.searchsorted(fit._times, times, side="right")]
    eta = X.times(fit.coef) + (0 if offset is None else offset)
    return jnp.exp(-jnp.exp(eta[:, None] + log_hazard + 0 * times))
