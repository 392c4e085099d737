"""The smoothing spline with a knot at every x, as the smoother of an integrated Wiener process.

One filter gathers what the rows to the left say about the curve's value and slope, and one what those to the
right say. Their product at a row is its leave-one-out prediction. The filters hold information in factored
form, where every update adds positive terms, so ties, zero weights and gaps of any size cost no digits.
"""

from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.device import current_device
from jaxreg.core.linalg import divide
from jaxreg.core.tree import Array, Node, index
from jaxreg.smoothing.belief import Belief
from jaxreg.smoothing.parallel_filter import filter_in_parallel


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
        forward, backward = (gaps[1:], self.weights, self.y), (gaps[:-1][::-1], self.weights[::-1], self.y[::-1])
        if current_device().accelerator_schedule:
            gaps, weights, y = map(jnp.stack, zip(forward, backward))
            both = jax.vmap(filter_in_parallel, (0, 0, 0, None))(gaps, weights, y, roughness)
            return index(both, 0), index(both, np.s_[1, ::-1])
        return _before_each(*forward, roughness), index(_before_each(*backward, roughness), np.s_[::-1])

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
