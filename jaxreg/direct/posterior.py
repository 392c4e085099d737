"""One training set's Gaussian posterior, from the smaller of `Z'Z` and `ZZ'`.

Z holds the rows, weighted and scaled so that every coefficient has the same prior. `lam` is ridge's.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve, solve_triangular

from jaxreg.core.linalg import contract, epsilon
from jaxreg.core.roots import follow_root, minimize_scalar
from jaxreg.core.tree import Array, Node

_SEARCH_MARGIN = 16.0  # in log lam, beyond the eigenvalues at either end
_SEARCH_POINTS = 96


class Posterior(Node):
    """A variance of None is free, and takes the value that is best for the evidence."""

    product: Array  # Z'Z, or ZZ' if there are `rows`
    seen: Array  # Z'y, or y itself if there are `rows`
    rows: Array | None
    mean_square: Array  # of y
    count: Array
    contrasts: Array  # the rows, less the intercept
    noise_var: Array | None
    prior_var: Array | None

    def _factor(self, lam: Array) -> Array:
        return jnp.linalg.cholesky(self.product + lam * jnp.eye(len(self.product), dtype=lam.dtype))

    def mean(self, lam: Array) -> Array:
        solved = cho_solve((self._factor(lam), True), self.seen)
        return solved if self.rows is None else contract("n,np->p", solved, self.rows)

    def root_and_df(self, lam: Array) -> tuple[Array, Array]:
        """R with `R R'` the inverse of `Z'Z + lam`, and the trace of the hat matrix."""
        factor = self._factor(lam)
        identity = jnp.eye(len(factor), dtype=lam.dtype)
        inverse = solve_triangular(factor, identity, lower=True)
        df = (contract("rp,pq->rq", inverse, self.product) * inverse).sum()
        if self.rows is None:
            return inverse.T, df
        # The root of Woodbury's formula, as in Andrews's square-root filter.
        damped = solve_triangular(factor + jnp.sqrt(lam) * identity, self.rows, lower=True)
        seen = contract("rp,rq->pq", contract("rn,np->rp", inverse, self.rows), damped)
        return (jnp.eye(len(seen), dtype=lam.dtype) - seen) / jnp.sqrt(lam), df

    def _judged(self, lam: Array, form: Array, log_volume: Array) -> tuple[Array, Array]:
        """As `judge`, given `form`, which is `seen' (product + lam)^-1 seen`."""
        left = self.mean_square - form if self.rows is None else lam * form
        squares = self.count * jnp.maximum(left, 16 * epsilon(lam) * self.mean_square + jnp.finfo(lam.dtype).tiny)
        noise = squares / self.contrasts if self.prior_var is None else self.count * lam * self.prior_var
        noise = noise if self.noise_var is None else self.noise_var
        return self.contrasts * jnp.log(2 * jnp.pi * noise) + log_volume + squares / noise, noise

    def judge(self, lam: Array) -> tuple[Array, Array]:
        """Minus twice the log evidence, up to a constant, and the noise variance."""
        factor = self._factor(lam)
        form = (solve_triangular(factor, self.seen, lower=True) ** 2).sum()
        return self._judged(lam, form, jnp.log(jnp.diagonal(factor) ** 2 / lam).sum())

    def lam(self, values: Array, vectors: Array) -> Array:
        """The one that the variances give, or else the best. The eigenvalues of `product` make the search cheap."""
        if self.noise_var is not None and self.prior_var is not None:
            return self.noise_var / (self.count * self.prior_var)
        frozen = lax.stop_gradient(self)
        floor = 64 * epsilon(values) * jnp.where(values[-1] > 0, values[-1], 1)
        values = jnp.where(values > floor, values, 0)
        squares = ((values > 0) | (self.rows is not None)) * contract("p,pr->r", frozen.seen, vectors) ** 2

        def misfit(log_lam: Array) -> Array:
            lam = jnp.exp(log_lam)
            return frozen._judged(lam, (squares / (values + lam)).sum(), jnp.log1p(values / lam).sum())[0]

        low = jnp.log(floor) - _SEARCH_MARGIN * ((values > 0).all() & (self.rows is None))
        high = jnp.log(floor / (64 * epsilon(values))) + _SEARCH_MARGIN
        grid, last = jnp.linspace(low, high, _SEARCH_POINTS), _SEARCH_POINTS - 1
        best = jnp.nan_to_num(jax.vmap(misfit)(grid), nan=jnp.inf).argmin()
        found = lax.stop_gradient(
            minimize_scalar(misfit, grid[jnp.maximum(best - 1, 0)], grid[jnp.minimum(best + 1, last)], 3)
        )
        slope = jax.grad(lambda log_lam: self.judge(jnp.exp(log_lam))[0])
        return jnp.exp(jnp.where((found > low + 1) & (found < high - 1), follow_root(slope, found), found))
