"""A fit's predictions beside the observed y, from which its scores and residuals follow."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.boundary import Boundary
from jaxreg.core.failure import any_fault, nan_where, raise_first
from jaxreg.core.padding import coarse_class, resized, size_class
from jaxreg.core.programs import compiled, fetched, in_python
from jaxreg.core.tree import Array
from jaxreg.data.centring import centre_on_host
from jaxreg.data.dataset import weight_faults
from jaxreg.families import Family
from jaxreg.scores import HeldOut, Score

_MIN_PADDED_ROWS, _COARSE_PADDING_UP_TO = 128, 8192  # rows are padded so that similar sizes share a program


class Observed(NamedTuple):
    """m rows. `eta` is `(points, m)`, and it and y have a last axis of any targets."""

    family: Family
    y: Any  # as the family reads it
    eta: Array
    weights: Array
    swept: bool  # results keep the axis of points

    def score(self, score: Score) -> Array:
        return self._apply(_score, score, pads=score.own is None)  # the caller's own loss sees all rows

    def residuals(self, kind: str) -> Array:
        if kind not in self.family.residual_kinds:
            kinds = " or ".join(map(repr, self.family.residual_kinds))
            raise ValueError(f"kind must be {kinds} for the {type(self.family).__name__} family; got {kind!r}")
        return self._apply(_residuals, kind)

    def information(self) -> Array:
        """Each row's weight in iteratively reweighted least squares."""
        return self._apply(_information, None)

    def _apply(self, function: Callable[..., Array], option: Any, pads: bool = True) -> Array:
        boundary, m = Boundary.of([self.eta.dtype], self), len(self.weights)
        family, y, eta, weights = boundary.fetch(self[:4])
        origin: Array = np.zeros(2, boundary.dtype)
        if family.shift_invariant:  # float32 would otherwise tie nearby timestamps
            times, origin = centre_on_host(family.values(y), (m,), weights != 0, weights != 0, boundary)
            y = family.with_values(y, times)
        family, y, eta, weights = jax.tree.map(boundary.cast, (family, y, eta, weights))
        if pads and boundary.in_python:
            length = coarse_class(m, _MIN_PADDED_ROWS) if m <= _COARSE_PADDING_UP_TO else size_class(m, 4)
            y, weights = jax.tree.map(lambda values: resized(values, length), (y, weights))
            eta = resized(eta, length, 1)
        result = boundary.run(_checked, function, option, family, y, origin, eta, weights)
        result = result if function is _score else result[:, :m]
        return boundary.hand_back(result if self.swept else result[0])


def _checked(function: Any, option: Any, family: Family, y: Any, origin: Array, eta: Array, weights: Array) -> Array:
    live = weights != 0
    faults = [*weight_faults(weights, live), *family.faults_in_rows(y, live)]
    if in_python():
        raise_first(faults)
    result = fetched(_of_each_target(function, option, family, family.prepare(y, live), origin, eta, weights))
    return nan_where(result, any_fault(faults))


@compiled
def _of_each_target(
    function: Any, option: Any, family: Family, y: Any, origin: Array, eta: Array, weights: Array
) -> Array:
    if family.has_outputs:
        held = HeldOut(family, y, origin, None, weights)
        result = function(held, jnp.where(weights > 0, jnp.moveaxis(eta, -1, 0), 0), option)
        return result if function is _score else jnp.moveaxis(result, 0, -1)

    def of_target(y: Any, eta: Array) -> Array:
        held = HeldOut(family, y, origin, None, weights, jnp.zeros_like(weights))
        return function(held, jnp.where(weights > 0, eta, 0), option)

    return of_target(y, eta) if eta.ndim == 2 else jax.vmap(of_target, -1, -1)(y, eta)


def _score(held: HeldOut, eta: Array, score: Score) -> Array:
    return score(held, eta) if score.pairs is None else jnp.where(score.pairs(held) > 0, score(held, eta), jnp.nan)


def _by_row(function: Callable[..., Array], held: HeldOut, eta: Array) -> Array:
    """NaN in the rows that are deleted."""
    y = held.family.arrange(held.all_y, held.weights)
    by_point = jax.vmap(lambda eta: function(y, eta[..., None, :], held.weights)[..., 0, :], -2, -2)
    return jnp.where(held.weights > 0, by_point(eta), jnp.nan)


def _residuals(held: HeldOut, eta: Array, kind: str) -> Array:
    return _by_row(partial(held.family.residuals, kind), held, eta)


def _information(held: HeldOut, eta: Array, _: None) -> Array:
    def diagonal(y: Any, eta: Array, weights: Array) -> Array:
        return jnp.broadcast_to(held.family.information(y, eta, weights).diagonal, eta.shape)

    return _by_row(diagonal, held, eta)
