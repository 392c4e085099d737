"""A Cox fit."""

from typing import Any, Self

import numpy as np

from jaxreg.core.tree import Array, namespace
from jaxreg.data import frames
from jaxreg.data.convert import as_durations, as_labels
from jaxreg.data.matrix import Matrix
from jaxreg.results.linear import LinearFit


class SurvivalFit(LinearFit):
    """A Cox fit, with its baseline hazard."""

    _log_hazard: Array  # cumulative, of a row at `origin`, at each event
    _strata: Array  # of the events, which are in rising order of stratum and time; some are repeated
    _times: Array  # measured from `time_origin`
    time_origin: Array

    common = (*LinearFit.common, "_strata", "_times", "time_origin")

    def survival(self, X: Any, times: Any, *, strata: Any = None, offset: Any = None) -> Array:
        """The chance that each row outlives each of `times`, `(m, len(times))`. A row of zeros gives the baseline.

        A fit with strata needs the label of each row, or one for all; a fit from a formula finds them in the frame.

        >>> time, site = np.random.default_rng(0).exponential(np.exp(-X[:, 0])), np.where(X[:, 9] > 0, "a", "b")
        >>> fit = jr.fit(jr.GLM("cox"), X[:, :2], jr.Survival(time, time < 2, strata=site))
        >>> fit.survival(X[:3, :2], [0.5, 1.0], strata="a").shape
        (3, 2)
        """
        times, in_days = as_durations(times, "times")
        if in_days and not self.metadata.in_days:
            raise TypeError("times holds durations, and the fit's times were plain numbers; pass numbers in their unit")
        times = (times.reshape(-1) - self.time_origin[0] - self.time_origin[1]).astype(self._times.dtype)
        eta = self._at_rows(_link_from_origin, X, offset=self._offset(X, offset))
        wanted, of_row = np.unique(self._stratum_codes(X, strata, eta.shape[-1]), return_inverse=True)
        xp, event = namespace(eta, times), self._last_event(wanted[:, None], times)
        has_happened = (event >= 0) & (xp.asarray(self._strata)[event] == wanted[:, None])
        log_hazard = xp.where(has_happened, xp.asarray(self._log_hazard)[..., event], -np.inf)
        with np.errstate(over="ignore"):
            return xp.where(xp.isnan(times), np.nan, xp.exp(-xp.exp(eta[..., None] + log_hazard[..., of_row, :])))

    def _stratum_codes(self, X: Any, strata: Any, m: int) -> Array:
        levels, formula = self.metadata.strata, self.metadata.formula
        if levels is None:
            if strata is not None:
                raise ValueError("this fit has no strata, so leave strata out")
            return np.zeros(1, np.int32)
        if strata is None and (formula is None or (strata := formula.strata(X)) is None):
            raise ValueError("this fit has a baseline for each stratum, so pass strata= for the new rows")
        frames.check_aligned(X=X, strata=strata)
        labels, positions = as_labels(strata if np.ndim(strata) else [strata], "strata")
        if len(positions) not in (1, m):
            raise ValueError(f"strata must have one label for each of the {m} rows of X; got {len(positions)}")
        codes = {level: code for code, level in enumerate(levels)}
        if unseen := [label for label in labels.tolist() if label not in codes]:
            raise ValueError(f"strata has the label {unseen[0]!r}, which the fit never saw")
        return np.array([codes[label] for label in labels.tolist()], np.int32)[positions]

    def _last_event(self, strata: Array, times: Array) -> Array:
        """The position of the last event up to each stratum and time, or -1, by binary search."""
        xp, size = namespace(self._times, times), len(self._times)
        own_strata, own_times = xp.asarray(self._strata), xp.asarray(self._times)
        found = xp.full((len(strata), len(times)), -1)
        for bit in reversed(range(size.bit_length())):
            trial = xp.minimum(found + 2**bit, size - 1)
            is_before = (own_strata[trial] < strata) | ((own_strata[trial] == strata) & (own_times[trial] <= times))
            found = xp.where(is_before, trial, found)
        return found

    def _for_predicting(self) -> Self:
        return super()._for_predicting()._with(_log_hazard=None, _strata=None, _times=None)

    def _without_rows(self) -> Self:
        """With one entry for each distinct stratum and time of an event."""
        strata, times = np.asarray(self._strata), np.asarray(self._times)
        last = np.append((np.diff(strata) != 0) | (np.diff(times) != 0), True)
        hazard = {"_log_hazard": self._log_hazard[..., last], "_strata": strata[last], "_times": times[last]}
        return super()._without_rows()._with(**hazard)

    def _table(self) -> dict[str, Array]:
        with np.errstate(over="ignore"):
            return super()._table() | {"hazard_ratio": np.exp(self._with_intercept(self.intercept, self.coef))}


def _link_from_origin(fit: SurvivalFit, X: Matrix, offset: Array | None) -> Array:
    return fit._design(X).times(fit.coef) + (0 if offset is None else offset)
