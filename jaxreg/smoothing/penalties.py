"""The penalties of an additive model's smooths, as a ridge penalty with a factor for each column."""

from typing import Self

import jax.numpy as jnp

from jaxreg.core.linalg import contract, divide, epsilon
from jaxreg.core.programs import frozen
from jaxreg.core.tree import Array, Node, present, static
from jaxreg.penalties import ElasticNet
from jaxreg.smoothing.additive import Terms
from jaxreg.solvers.row_datafit import RowDataFit

_NEARLY_LINEAR = 0.3  # the information in a smooth's smoothest column, over its penalty at `stiff_lam`
_LEAST_FLEXIBILITY = 1e-7  # added, so that lam stays finite
_GRID_SHRINKAGE = 0.01  # a grid runs from where each column keeps this share to where each loses it


class SmoothPenalties(Node):
    """For the unit columns of K training sets.

    A search moves each smooth's `flexibility`, which is `log(1 + stiff_lam / lam)`. For a small lam that is `-log(lam)`
    plus a constant. It is 0 for a straight line, where the slope of a criterion in `log(lam)` would vanish.
    """

    terms: Terms = static()
    factor: Array  # (K, p), of each squared coefficient; 0 if it has no penalty or its column is constant
    stiff_lam: Array  # (K, smooths), at which the smooth is close to a line
    typical_lam: Array  # at which its penalty and its information have equal traces; mgcv starts there too
    loose_lam: Array  # at which the penalty of its roughest column equals that column's information

    @classmethod
    def of(cls, terms: Terms, roughness: Array, datafit: RowDataFit) -> Self:
        """`roughness (p,)` is for coefficients in the caller's units."""
        inverse_scale, members = present(datafit.exact).scale[:, 0], terms.smooth_membership & (roughness > 0)
        mean_square = contract("kp,sp->ks", divide(1, inverse_scale**2), members / members.sum(1, keepdims=True))
        information = jnp.where(mean_square > 0, datafit.strength[:, 0] * mean_square, 1)
        by_smooth = jnp.where(members, roughness, jnp.nan)
        sizes = _NEARLY_LINEAR * jnp.nanmin(by_smooth, 1), jnp.nanmean(by_smooth, 1), jnp.nanmax(by_smooth, 1)
        return cls(terms, roughness * inverse_scale**2, *frozen([information / size for size in sizes]))

    @property
    def least_lam(self) -> Array:
        """Any less acts as this much, which still settles the coefficients that the data say nothing about."""
        return self.loose_lam * epsilon(self.loose_lam) ** 0.5

    def grid_ends(self) -> tuple[Array, Array]:
        """Of a lam that all smooths share."""
        return self.stiff_lam.max() * _NEARLY_LINEAR / _GRID_SHRINKAGE, self.loose_lam.min() * _GRID_SHRINKAGE

    def flexibility(self, lam: Array) -> Array:
        return jnp.log1p(self.stiff_lam / lam)

    def lam(self, flexibility: Array) -> Array:
        return 1 / self._inverse_lam(flexibility)

    def prior_variance(self, flexibility: Array) -> Array:
        """The inverse of `ridge`, or 0."""
        return self._by_column(self._inverse_lam(flexibility)) * divide(1, self.factor)

    def ridge(self, lam: Array) -> Array:
        """The penalty's curvature in each coefficient."""
        return self._by_column(jnp.maximum(lam, self.least_lam)) * self.factor

    def at(self, lam: Array) -> ElasticNet:
        one = jnp.ones((), lam.dtype)
        return ElasticNet(one, 0 * one, factor=self.ridge(lam)[:, None])

    def _inverse_lam(self, flexibility: Array) -> Array:
        return (jnp.expm1(flexibility) + _LEAST_FLEXIBILITY) / self.stiff_lam

    def _by_column(self, of_smooths: Array) -> Array:
        return of_smooths[..., self.terms.smooth_membership.argmax(0)]
