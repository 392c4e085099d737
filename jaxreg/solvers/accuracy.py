"""How far a solve goes."""

import jax.numpy as jnp

from jaxreg.core.tree import Array, Node

DEFAULT_MAX_STEPS = 50_000
SWEEP_TOL = 1e-4  # of the gradient at the null model
SWEEP_TOL_OF_LAM = 1e-2
PRECISE_BELOW = 1e-6  # a tolerance or a span of lam beyond this needs products in the data's own precision
ROUNDING_SHARE = 0.05  # of a tolerance, left for the rounding of float32 products
_LEAST_REQUIRED = 1e-5  # of that gradient: no solve is failed for rounding below this, unless a sweep promised less


class Accuracy(Node):
    tol: Array | None
    max_steps: Array
    precise: Array  # with no `tol`, go on to the precision of the dtype, and not to a sweep's tolerance

    def goal(self, null_gradient: Array, unit_lam: Array) -> Array:
        """The KKT residual to reach, for a lam and a size of the null model's gradient, both on unit columns."""
        if self.tol is not None:
            return self.tol * null_gradient + jnp.zeros_like(unit_lam)
        return sweep_tolerance(null_gradient, unit_lam) * ~self.precise

    def required(self, null_gradient: Array, unit_lam: Array) -> Array:
        """The KKT residual beyond which a solve has failed, even where rounding allows no better."""
        asked = sweep_tolerance(null_gradient, unit_lam) if self.tol is None else self.tol * null_gradient
        return jnp.maximum(asked, _LEAST_REQUIRED * null_gradient * self.precise)


def sweep_tolerance(null_gradient: Array, unit_lam: Array) -> Array:
    return jnp.minimum(SWEEP_TOL * null_gradient, SWEEP_TOL_OF_LAM * unit_lam)
