"""The elastic net on the norm of each column's coefficients over all outputs."""

import jax.numpy as jnp

from jaxreg.core.lanes import output_axes, output_sum
from jaxreg.core.linalg import divide, safe_sqrt
from jaxreg.core.tree import Array
from jaxreg.penalties.base import kept_share
from jaxreg.penalties.elastic_net import ElasticNet


def _norms(values: Array) -> Array:
    return safe_sqrt(output_sum(values**2))


class MultiTask(ElasticNet):
    """`lam * sum(factor * (l1_ratio * norm + (1 - l1_ratio) * norm**2 / 2))`, with outputs on the first axis."""

    def size(self, coef: Array) -> Array:
        return super().size(_norms(coef))

    def prox_metric(self, curvature: Array) -> Array:
        return curvature.max(output_axes(curvature))

    def scaled_prox(self, point: Array, step: Array, near: Array) -> Array:
        l1, l2 = self.weights()
        return point * kept_share(_norms(point), step * l1) / (1 + step * l2)

    def slope(self, coef: Array) -> Array:
        l1, l2 = self.weights()
        return coef * (divide(l1, _norms(coef)) + l2)

    def residual(self, coef: Array, gradient: Array, subgradient: Array | None) -> Array:
        at_zero = gradient * kept_share(_norms(gradient), self.weights()[0])
        return jnp.where(_norms(coef) > 0, gradient + self.slope(coef), at_zero)

    def screening_score(self, gradient: Array) -> Array:
        return super().screening_score(_norms(gradient))

    def lambda_range(self, null: Array, gradient: Array, metric: Array, ratio: Array) -> tuple[Array, Array]:
        return super().lambda_range(_norms(null), _norms(gradient), metric, ratio)
