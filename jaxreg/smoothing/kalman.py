"""The smoothing spline with a knot at every x, as the smoother of an integrated Wiener process.

One filter gathers what the rows to the left say about the curve's value and slope, and one what those to the
right say. Their product at a row is its leave-one-out prediction. The filters hold information in factored
form, where every update adds positive terms, so ties, zero weights and gaps of any size cost no digits.
"""

from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax

from jaxreg.core.linalg import divide
from jaxreg.core.tree import Array, Node, index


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


def _before_each(gaps: Array, weights: Array, y: Array, roughness: Array) -> Belief:
    """The belief on arriving at each row. The loop is kept tiny, so that a CPU runs it as one kernel."""

    def visit(state: Array, row: Array) -> tuple[Array, Array]:
        belief = Belief(*state).merged(Belief.observed(row[1], row[2])).advanced(row[0], roughness)
        return jnp.stack(belief), state

    return Belief(*lax.scan(cast(Any, visit), jnp.zeros(5, y.dtype), jnp.stack([gaps, weights, y], -1))[1].T)


class EveryKnot(Node):
    """Minimises `sum(weights * (y - f)^2) + integral(f''^2) / roughness`, for rising x."""

    x: Array
    weights: Array
    y: Array

    def _filters(self, roughness: Array) -> tuple[Belief, Belief]:
        gaps = jnp.diff(self.x, prepend=self.x[0], append=self.x[-1])
        left = _before_each(gaps[1:], self.weights, self.y, roughness)
        right = _before_each(gaps[:-1][::-1], self.weights[::-1], self.y[::-1], roughness)
        return left, Belief(*(part[::-1] for part in right))

    def at_rows(self, roughness: Array) -> tuple[Array, Array, Array]:
        """At each row: the residual, the leverage, and 1 less the leverage, which keeps its digits near 0."""
        left, right = self._filters(roughness)
        others = left.merged(right.mirrored())
        bound = others.stiffness + others.weight * others.lever**2
        precision = jnp.where(bound > 0, others.weight * divide(others.stiffness, bound), others.weight)
        miss = precision * (self.y - others.level) + others.weight * others.lever * divide(others.pull, bound)
        total = precision + self.weights
        return miss / total, self.weights / total, precision / total

    def _sides(self, roughness: Array, x: Array) -> tuple[Belief, Belief]:
        after, own = jnp.searchsorted(self.x, x, side="right"), Belief.observed(self.weights, self.y)

        def reaching(beliefs: Belief, row: Array, exists: Array) -> Belief:
            row = jnp.clip(row, 0, len(self.x) - 1)
            belief = index(beliefs, row).merged(index(own, row))
            belief = belief._replace(
                weight=belief.weight * exists, stiffness=belief.stiffness * exists, pull=belief.pull * exists
            )
            return belief.advanced(jnp.where(x >= self.x[row], x - self.x[row], self.x[row] - x), roughness)

        left, right = self._filters(roughness)
        return reaching(left, after - 1, after > 0), reaching(right, after, after < len(self.x)).mirrored()

    def curve(self, roughness: Array, x: Array, order: int = 0) -> Array:
        left, right = self._sides(roughness, x)
        both = left.merged(right)
        if order < 2:
            return both.slope if order else both.value
        torque = right.weight * right.lever * (both.value + right.lever * both.slope - right.level)
        return -roughness * (torque + right.stiffness * both.slope - right.pull)

    def variance_ratio(self, roughness: Array, x: Array) -> Array:
        """The part of the posterior variance that is due to noise, which is the variance of the estimate."""

        def variance(noise: Array) -> Array:
            left, right = self._with(weights=self.weights / noise)._sides(roughness, x)
            return left.merged(right).variance

        return jax.jvp(variance, (jnp.ones_like(roughness),), (jnp.ones_like(roughness),))[1]
