"""The spline's filter as an associative scan, whose sequential depth grows as the logarithm of the rows.

Sarkka and Garcia-Fernandez (2021), "Temporal parallelization of Bayesian smoothers". Covariances are held in Bierman's
UD form, so that no variance is found by subtraction.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.tree import Array, Numeric, index, join
from jaxreg.smoothing.belief import Belief

_STRETCHES_PER_RUN = 16  # stretches that are joined in sequence, at each level of the scan


class _Pair(NamedTuple):
    """A value and a slope."""

    value: Array
    slope: Array

    def plus(self, multiple: Numeric, other: _Pair) -> _Pair:
        return _Pair(self.value + multiple * other.value, self.slope + multiple * other.slope)

    def dot(self, other: _Pair) -> Array:
        return self.value * other.value + self.slope * other.slope


class _Covariance(NamedTuple):
    """Of a slope and a value, which is `regression` times the slope plus an independent residual."""

    slope_variance: Array
    regression: Array
    residual_variance: Array

    def plus(self, variance: Array, direction: _Pair) -> _Covariance:
        """A sum of outer products has the same factored form as a belief, with the slope first."""
        zero = jnp.zeros_like(variance)
        form = Belief(self.slope_variance, self.regression, zero, self.residual_variance, zero)
        form = form.with_observation(variance, direction.slope, direction.value, zero)
        return _Covariance(form.weight, form.lever, form.stiffness)


class _Stretch(NamedTuple):
    """Some consecutive rows: their belief about the state at their end, and the state at their start given that one.

    The start has mean `offset + end.value * per_value + end.slope * per_slope`.
    """

    belief: Belief
    offset: _Pair
    per_value: _Pair
    per_slope: _Pair
    covariance: _Covariance

    @classmethod
    def of_row(cls, gap: Array, weight: Array, y: Array, roughness: Array) -> _Stretch:
        """A row, and the gap to the next."""
        zero, one, drift = jnp.zeros_like(y), jnp.ones_like(y), roughness * gap
        covariance = _Covariance(drift, -gap / 2, drift * gap**2 / 12)
        empty = cls(Belief.observed(zero, zero), _Pair(zero, zero), _Pair(one, zero), _Pair(-gap, one), covariance)
        return empty._observing(weight, _Pair(one, zero), weight * y)

    def _observing(self, weight: Array, row: _Pair, weighted_y: Array) -> _Stretch:
        """With the term `weight * (row . start - y)^2`."""
        slope_variance, regression, residual_variance = self.covariance
        on_slope = row.value * regression + row.slope
        inflation = 1 + weight * residual_variance * row.value**2
        total = inflation + weight * slope_variance * on_slope**2
        gain = _Pair(residual_variance * row.value + slope_variance * on_slope * regression, slope_variance * on_slope)
        precision, miss = weight / total, (weighted_y - weight * row.dot(self.offset)) / total
        seen = _Pair(row.dot(self.per_value), row.dot(self.per_slope))
        regression -= weight * residual_variance / inflation * row.value * on_slope

        def updated(mean: _Pair) -> _Pair:
            """`mean - precision * gain * (row . mean)`, arranged so that nothing cancels along `row`."""
            across = precision * (gain.slope * mean.value - gain.value * mean.slope)
            return _Pair(mean.value / total + across * row.slope, mean.slope / total - across * row.value)

        return _Stretch(
            self.belief.with_observation(precision, *seen, miss),
            updated(self.offset).plus(weighted_y / total, gain),
            updated(self.per_value),
            updated(self.per_slope),
            _Covariance(slope_variance * (inflation / total), regression, residual_variance / inflation),
        )

    def given(self, earlier: Belief) -> _Stretch:
        """With a belief about its start."""
        zero, one = jnp.zeros_like(earlier.lever), jnp.ones_like(earlier.lever)
        stretch = self._observing(earlier.weight, _Pair(one, earlier.lever), earlier.weight * earlier.level)
        return stretch._observing(earlier.stiffness, _Pair(zero, one), earlier.pull)

    def then(self, later: _Stretch) -> _Stretch:
        """The two as one."""
        later = later.given(self.belief)

        def moved(state: _Pair) -> _Pair:
            return _Pair(*(state.dot(_Pair(*row)) for row in zip(self.per_value, self.per_slope)))

        slope_variance, regression, residual_variance = later.covariance
        covariance = self.covariance.plus(slope_variance, self.per_slope.plus(regression, self.per_value))
        covariance = covariance.plus(residual_variance, self.per_value)
        return _Stretch(
            later.belief,
            self.offset.plus(1, moved(later.offset)),
            moved(later.per_value),
            moved(later.per_slope),
            covariance,
        )


def filter_in_parallel(gaps: Array, weights: Array, y: Array, roughness: Array) -> Belief:
    """The belief on arriving at each row. `gaps` are those to the next row."""
    return _before_each(_Stretch.of_row(gaps, weights, y, roughness))


def _before_each(stretches: _Stretch) -> Belief:
    """Join each run of stretches, find the belief before each run in the same way, and carry it through the run."""
    count = len(stretches.offset.value)
    runs = jax.tree.map(
        lambda a: jnp.pad(a, (0, -count % _STRETCHES_PER_RUN)).reshape(-1, _STRETCHES_PER_RUN).T, stretches
    )

    def add(joined: _Stretch, stretch: Any) -> tuple[_Stretch, None]:
        return joined.then(stretch), None

    def visit(belief: Belief, stretch: Any) -> tuple[Belief, Belief]:
        return stretch.given(belief).belief, belief

    starts = jax.tree.map(jnp.zeros_like, index(runs.belief, 0))
    if count > _STRETCHES_PER_RUN:
        starts = _before_each(lax.scan(add, index(runs, 0), index(runs, np.s_[1:]))[0])
    return join(jax.tree.map(jnp.transpose, lax.scan(visit, starts, runs)[1]), count)
