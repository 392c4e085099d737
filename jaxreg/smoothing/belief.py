"""What some rows say about a curve's value and slope at one point, in the factored form of an information filter."""

from typing import NamedTuple

import jax.numpy as jnp

from jaxreg.core.linalg import divide
from jaxreg.core.tree import Array


class Belief(NamedTuple):
    """The quadratic `weight * (value + lever * slope - level)^2 + stiffness * slope^2 - 2 * pull * slope`."""

    weight: Array
    lever: Array
    level: Array
    stiffness: Array
    pull: Array

    @classmethod
    def observed(cls, weight: Array, y: Array) -> Belief:
        zero = jnp.zeros_like(y)
        return cls(weight, zero, y, zero, zero)

    def merged(self, other: Belief) -> Belief:
        weight = self.weight + other.weight
        share = other.weight / jnp.where(weight > 0, weight, 1)
        arm, gap = other.lever - self.lever, other.level - self.level
        tension = self.weight * share * arm
        stiffness, pull = (self.stiffness + other.stiffness + tension * arm, self.pull + other.pull + tension * gap)
        return Belief(weight, self.lever + share * arm, self.level + share * gap, stiffness, pull)

    def with_observation(self, weight: Array, on_value: Array, on_slope: Array, weighted_y: Array) -> Belief:
        """With the term `weight * (on_value * value + on_slope * slope - y)^2`, by a Givens rotation without roots."""
        total = self.weight + weight * on_value**2
        inverse = divide(1, total)
        kept = jnp.where(total > 0, self.weight * inverse, 1)
        arm, gap = on_slope - on_value * self.lever, weighted_y - weight * on_value * self.level
        lever, level = self.lever + weight * on_value * inverse * arm, self.level + on_value * inverse * gap
        return Belief(total, lever, level, self.stiffness + kept * weight * arm**2, self.pull + kept * arm * gap)

    def advanced(self, gap: Array, roughness: Array) -> Belief:
        """The belief `gap` further on, when the slope's variance grows by `roughness` in each unit of x."""
        drift, middle = roughness * gap, self.lever - gap / 2
        kept = 1 / (1 + self.stiffness * drift)
        stiffness, pull, coupling = self.stiffness * kept, self.pull * kept, drift * middle
        weight = self.weight / (1 + self.weight * drift * (gap * gap / 12 + middle * middle * kept))
        return Belief(weight, middle * kept - gap / 2, self.level - coupling * pull, stiffness, pull)

    def mirrored(self) -> Belief:
        return self._replace(lever=-self.lever, pull=-self.pull)

    @property
    def slope(self) -> Array:
        return self.pull / self.stiffness

    @property
    def value(self) -> Array:
        return self.level - self.lever * self.slope

    @property
    def variance(self) -> Array:
        return 1 / self.weight + self.lever**2 / self.stiffness
