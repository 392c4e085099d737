"""The smoothing spline on a few given knots, as penalised regression on B-splines."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from jaxreg.basis.splines import linear_beyond, roughness_root
from jaxreg.core.flow import in_chunks
from jaxreg.core.linalg import contract, gram
from jaxreg.core.tree import Array, Node

_ENTRIES_AT_ONCE = 1 << 19


def _basis(x: Array, edges: Array) -> Array:
    """A constant and a line stand in for the two end B-splines, so that the penalty is exactly 0 on them."""
    line = (2 * x - edges[0] - edges[-1]) / (edges[-1] - edges[0])
    return jnp.column_stack([linear_beyond(x, edges)[:, 1:-1], jnp.ones_like(x), line])


class GivenKnots(Node):
    """The same objective and methods as `EveryKnot`, over cubic splines on `edges`."""

    x: Array
    weights: Array
    y: Array
    edges: Array
    products: Array  # of the basis and y
    penalty: Array

    @classmethod
    def of(cls, x: Array, weights: Array, y: Array, knots: Array) -> Self:
        low, high = x.min(where=weights > 0, initial=jnp.inf), x.max(where=weights > 0, initial=-jnp.inf)
        knots = jnp.sort(knots)
        # A knot at or beyond the data's end needs a piece outside it. The penalty keeps that piece straight.
        margin = (high - low) / (len(knots) + 1)
        low = jnp.where(knots[0] > low, low, knots[0] - margin)
        high = jnp.where(knots[-1] < high, high, knots[-1] + margin)
        edges = jnp.concatenate([low[None], knots, high[None]])
        penalty = gram(jnp.pad(roughness_root(edges)[:, 1:-1], ((0, 0), (0, 2))))
        size = min(len(x), max(_ENTRIES_AT_ONCE // len(edges), 64))

        @jax.checkpoint
        def add_chunk(total: Array, chunk: Array) -> tuple[Array, None]:
            rows = jnp.column_stack([_basis(chunk[0], edges), chunk[2]])
            return total + contract("mi,mj->ij", rows * chunk[1][:, None], rows), None

        chunks = jnp.pad(jnp.stack([x, weights, y]), ((0, 0), (0, -len(x) % size))).reshape(3, -1, size).swapaxes(0, 1)
        products = jax.lax.scan(add_chunk, jnp.zeros((len(edges) + 3,) * 2, x.dtype), chunks)[0]
        return cls(x, weights, y, edges, products, penalty)

    def _whitener(self, roughness: Array) -> Array:
        lower = jnp.linalg.cholesky(self.products[:-1, :-1] + self.penalty / roughness)
        return solve_triangular(lower, jnp.eye(len(lower), dtype=lower.dtype), lower=True)

    def _through(self, matrix: Array, x: Array, reduce: Callable[[Array], Any]) -> Any:
        def of_chunk(rows: Array) -> Any:
            return reduce(contract("mi,ri->mr", _basis(x[rows], self.edges), matrix))

        return in_chunks(of_chunk, len(x), _ENTRIES_AT_ONCE // len(self.edges))

    def at_rows(self, roughness: Array) -> tuple[Array, Array, Array]:
        leverage = self.weights * self._through(self._whitener(roughness), self.x, lambda rows: (rows**2).sum(-1))
        return self.y - self.curve(roughness, self.x), leverage, 1 - leverage

    def curve(self, roughness: Array, x: Array, order: int = 0) -> Array:
        if order:
            return jax.jvp(lambda x: self.curve(roughness, x, order - 1), (x,), (jnp.ones_like(x),))[1]
        whiten = self._whitener(roughness)
        coef = contract("r,ri->i", contract("ri,i->r", whiten, self.products[-1, :-1]), whiten)
        return self._through(coef[None], x, lambda rows: rows[:, 0])

    def variance_ratio(self, roughness: Array, x: Array) -> Array:
        whiten, products = self._whitener(roughness), self.products[:-1, :-1]
        return self._through(
            contract("ri,rj->ij", whiten, whiten),
            x,
            lambda rows: (contract("mi,ij->mj", rows, products) * rows).sum(-1),
        )
