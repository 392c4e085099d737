"""The group lasso, mixed with the lasso."""

from typing import Self

import jax.numpy as jnp

from jaxreg.core.linalg import divide, safe_sqrt, take_in_lanes
from jaxreg.core.tree import Array
from jaxreg.penalties.base import Penalty, magnitude, soft_threshold


class Groups(Penalty):
    l1_ratio: Array
    member: Array  # (p,), each column's group
    weights: Array  # (groups,)

    screens = True

    def _norms(self, values: Array) -> Array:
        squares = jnp.zeros((*values.shape[:-1], len(self.weights)), values.dtype)
        return safe_sqrt(squares.at[..., self.member].add(values**2, mode="promise_in_bounds"))

    def _spread(self, by_group: Array) -> Array:
        return take_in_lanes(by_group, self.member)

    def _thresholds(self) -> tuple[Array, Array]:
        """For each column, and for each group."""
        return self.lam * self.l1_ratio, self.lam * (1 - self.l1_ratio) * self.weights

    def size(self, coef: Array) -> Array:
        by_group = (self.weights * self._norms(coef)).sum(-1, keepdims=True)
        return self.l1_ratio * magnitude(coef).sum(-1, keepdims=True) + (1 - self.l1_ratio) * by_group

    def pool(self, metric: Array) -> Array:
        return self._spread(
            jnp.zeros((*metric.shape[:-1], len(self.weights)), metric.dtype).at[..., self.member].max(metric)
        )

    def prox(self, point: Array, step: Array, near: Array) -> Array:
        by_column, by_group = self._thresholds()
        point = soft_threshold(point, step * by_column)
        return point * self._spread(_kept_share(self._norms(point / step), by_group))

    def slope(self, coef: Array) -> Array:
        by_column, by_group = self._thresholds()
        return by_column * jnp.sign(coef) + coef * self._spread(divide(by_group, self._norms(coef)))

    def residual(self, coef: Array, gradient: Array, subgradient: Array) -> Array:
        by_column, by_group = self._thresholds()
        excess = soft_threshold(gradient, by_column)
        unabsorbed = jnp.where(self._norms(coef) > 0, 1, _kept_share(self._norms(excess), by_group))
        return jnp.where(coef == 0, excess * self._spread(unabsorbed), gradient + self.slope(coef))

    def screening_score(self, gradient: Array) -> Array:
        by_column, by_group = self._thresholds()
        alone = jnp.where(by_column > 0, jnp.abs(gradient) / by_column, jnp.inf)
        together = self._spread(divide(self._norms(soft_threshold(gradient, by_column)), by_group))
        return jnp.where(self._spread(by_group > 0), together, alone)

    def take(self, columns: Array) -> Self:
        return self._with(member=self.member[columns])


def _kept_share(norms: Array, threshold: Array) -> Array:
    return jnp.where(norms > threshold, 1 - divide(threshold, norms), threshold == 0)
