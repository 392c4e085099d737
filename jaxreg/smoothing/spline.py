"""A smoothing spline in the caller's units, whichever way it is solved."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.linalg import divide
from jaxreg.core.tree import Array, Node
from jaxreg.smoothing.kalman import EveryKnot
from jaxreg.smoothing.knotted import GivenKnots


class Spline(Node):
    """x is divided by its typical gap, so that nothing depends on its units or overflows with them."""

    solver: EveryKnot | GivenKnots
    unit: Array
    count: Array
    distinct: Array
    extent: Array  # of x, in those units

    @classmethod
    def of(cls, x: Array, weights: Array, y: Array, knots: Array | None) -> Self:
        """From rising x, and weights of mean 1 over the rows that count."""
        live, fixed = weights > 0, lax.stop_gradient(x)
        low = fixed.min(where=live, initial=jnp.inf)
        gaps = jnp.diff(lax.cummax(jnp.where(live, fixed, low)))
        distinct = (gaps > 0).sum() + 1
        unit = jnp.exp(divide(jnp.log(jnp.where(gaps > 0, gaps, 1)).sum(), distinct - 1))
        solver = EveryKnot(x / unit, weights, y) if knots is None else GivenKnots.of(x / unit, weights, y, knots / unit)
        return cls(solver, unit, live.sum().astype(x.dtype), distinct, gaps.sum() / unit)

    def _roughness(self, lam: Array) -> Array:
        limit = 1e30 if lam.dtype == np.float64 else 1e12  # beyond this the spline interpolates to the last digit
        return 1 / jnp.maximum(self.count * (lam / self.unit / self.unit / self.unit), 1 / limit)

    def log_lam_range(self) -> tuple[Array, Array]:
        """From nearly interpolating to nearly straight."""
        solver = lax.stop_gradient(self.solver)
        finest = 1.0 if isinstance(solver, EveryKnot) else jnp.diff(solver.edges).mean() / 2
        unit = 3 * jnp.log(self.unit)
        low = unit + jnp.log(1e-2 * finest**3 * jnp.maximum(finest / self.extent, 1 / self.distinct) / 5)
        return low, unit + 3 * jnp.log(self.extent) + jnp.log(0.1)

    def at_rows(self, lam: Array) -> tuple[Array, Array, Array]:
        return self.solver.at_rows(self._roughness(lam))

    def criteria(self, lam: Array) -> dict[str, Array]:
        weights, (residual, leverage, slack) = self.solver.weights, self.at_rows(lam)
        live = weights > 0
        squares, left = (weights * jnp.where(live, residual, 0) ** 2).sum(), jnp.where(live, slack, 0).sum()
        return {
            "df": jnp.where(live, leverage, 0).sum(),
            "gcv": squares / left * (self.count / left),
            "loo": (weights * (jnp.where(live, residual, 0) / jnp.where(live, slack, 1)) ** 2).sum() / self.count,
            "deviance": squares,
            "sigma": jnp.sqrt(squares / left),
            "leverage": jnp.where(live, leverage, 0),
        }

    def curve(self, lam: Array, x: Array, order: int = 0) -> Array:
        return self.solver.curve(self._roughness(lam), x / self.unit, order) / self.unit**order

    def variance_ratio(self, lam: Array, x: Array) -> Array:
        return self.solver.variance_ratio(self._roughness(lam), x / self.unit)
