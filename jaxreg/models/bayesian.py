"""Ridge regression as a Gaussian posterior."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve, solve_triangular

from jaxreg.core.flow import each
from jaxreg.core.linalg import contract, divide, epsilon
from jaxreg.core.roots import follow_root, least
from jaxreg.core.tree import Array, Node
from jaxreg.data.columns import Columns, Scaling
from jaxreg.data.dataset import Design
from jaxreg.models.base import option, setting
from jaxreg.models.least_squares import LeastSquaresModel, LeastSquaresProblem
from jaxreg.models.linear import Coefficients
from jaxreg.models.problem import Cost, Sizes, lanes
from jaxreg.results.fit import Fit
from jaxreg.results.uncertain import CovarianceFit, covariance_fields

_SEARCH_MARGIN = 16.0  # in log lam, beyond the eigenvalues at either end


class BayesianFit(CovarianceFit):
    """`coef` and `cov` are the posterior's; `log_evidence` is the log marginal likelihood."""

    log_evidence: Array

    def _noise_df(self) -> Array:
        return jnp.full_like(self.sigma, jnp.inf)

    def _log_evidence(self, noise_var: Array | None) -> Array:
        return self.log_evidence


class BayesianRidge(LeastSquaresModel):
    """The posterior for noise of variance `noise_var` and coefficients of prior variance `prior_var`.

    The prior is on standardised columns unless `standardize=False`, and flat on the intercept. A variance left
    unset maximises the marginal likelihood. The mean is that of `Ridge(noise_var / (n * prior_var))`.

    >>> fit = jr.fit(jr.BayesianRidge(), X, y)
    >>> lam = fit.model.noise_var / (len(y) * fit.model.prior_var)
    >>> np.allclose(fit.coef, jr.fit(jr.Ridge(lam), X, y).coef), fit.cov.shape
    (True, (11, 11))
    """

    noise_var: Array | None = setting(open=True)
    prior_var: Array | None = setting(open=True, simpler=-1)
    standardize: bool = option(default=True)

    always_gram = True

    def cost(self, sizes: Sizes) -> Cost:
        p, fits = sizes.p, sizes.sets * sizes.points * sizes.targets
        return Cost(6 * p * p, 3 * p * p, 2 * sizes.n * p * p + (10 * sizes.sets + fits) * p**3, 2 * p * p)

    def factorise(self, columns: Columns, design: Design) -> Any:
        spread = Scaling.of(columns, self.standardize).spread[:, 0]
        frozen = lax.stop_gradient(columns.gram * spread[:, None] * spread[:, :, None])
        return spread, each(jnp.linalg.eigh, frozen)

    def problem_type(self) -> type[LeastSquaresProblem]:
        return BayesianProblem


class _Posterior(Node):
    """One training set, on unit columns. `lam` is ridge's, and a variance of None is free."""

    gram: Array
    products: Array
    spread: Array
    mean_square: Array
    count: Array
    contrasts: Array  # the rows, less the intercept
    noise_var: Array | None
    prior_var: Array | None

    def factor(self, lam: Array) -> Array:
        return jnp.linalg.cholesky(self.gram + jnp.diag(lam / self.spread**2))

    def mean(self, factor: Array) -> Array:
        return cho_solve((factor, True), self.products)

    def judged(self, lam: Array, explained: Array, log_volume: Array) -> tuple[Array, Array]:
        """Minus twice the log evidence, up to a constant, and the noise variance."""
        squares = self.count * jnp.maximum(
            self.mean_square - explained, 16 * epsilon(lam) * self.mean_square + jnp.finfo(lam.dtype).tiny
        )
        noise = squares / self.contrasts if self.prior_var is None else self.count * lam * self.prior_var
        noise = noise if self.noise_var is None else self.noise_var
        return self.contrasts * jnp.log(2 * jnp.pi * noise) + log_volume + squares / noise, noise

    def exactly(self, lam: Array) -> tuple[Array, Array]:
        factor = self.factor(lam)
        log_volume = jnp.log((jnp.diagonal(factor) * self.spread) ** 2 / lam).sum()
        return self.judged(lam, (self.mean(factor) * self.products).sum(), log_volume)

    def lam(self, values: Array, vectors: Array) -> Array:
        if self.noise_var is not None and self.prior_var is not None:
            return self.noise_var / (self.count * self.prior_var)
        frozen = lax.stop_gradient(self)
        floor = 64 * epsilon(values) * jnp.where(values[-1] > 0, values[-1], 1)
        values = jnp.where(values > floor, values, 0)
        squares = (values > 0) * contract("p,pr->r", frozen.products * frozen.spread, vectors) ** 2

        def misfit(log_lam: Array) -> Array:
            lam = jnp.exp(log_lam)
            return frozen.judged(lam, (squares / (values + lam)).sum(), jnp.log1p(values / lam).sum())[0]

        low = jnp.log(floor) - _SEARCH_MARGIN * (values > 0).all()
        high = jnp.log(floor / (64 * epsilon(values))) + _SEARCH_MARGIN
        found = lax.stop_gradient(least(misfit, low, high, 96))
        slope = jax.grad(lambda log_lam: self.exactly(jnp.exp(log_lam))[0])
        return jnp.exp(jnp.where((found > low + 1) & (found < high - 1), follow_root(slope, found), found))


class BayesianProblem(LeastSquaresProblem):
    def _posterior(self, fold: Array, variances: dict[str, Array]) -> _Posterior:
        count = self.columns.training.counts()[fold].astype(self.products.dtype)
        shape = (self.columns.gram[fold], self.products[fold], self.factors[0][fold], self.loss.mean_square[fold, 0, 0])
        return _Posterior(
            *shape, count, count - self.model.intercept, variances.get("noise_var"), variances.get("prior_var")
        )

    def _given(self, settings: dict[str, Array]) -> dict[str, Array]:
        return {
            name: self.values(name, settings)
            for name in ("noise_var", "prior_var")
            if getattr(self.model, name) is not None
        }

    def solve(self, settings: dict[str, Array], start: Array | None) -> Coefficients:
        def one(fold: Array, variances: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
            posterior = self._posterior(fold, variances)
            lam = posterior.lam(*(part[fold] for part in self.factors[1]))
            noise = posterior.exactly(lam)[1]
            found = {"noise_var": noise, "prior_var": noise / (posterior.count * lam)}
            return posterior.mean(posterior.factor(lam)), {
                name: value for name, value in found.items() if name not in variances
            }

        given = self._given(settings), jnp.arange(lanes(settings))
        unit, found = each(lambda fold: each(lambda lane: one(fold, lane[0]), given), jnp.arange(len(self.products)))
        return self.coefficients(unit, 0, **found)

    def summarise(self, solution: Coefficients, settings: dict[str, Array]) -> Fit:
        design, columns = self.design, self.columns
        log_weights = jnp.log(jnp.where(design.weights > 0, design.weights, 1)).sum()

        def one(variances: dict[str, Array]) -> dict[str, Array]:
            posterior = self._posterior(-1, variances)
            lam = variances["noise_var"] / (design.count * variances["prior_var"])
            inverse = solve_triangular(
                posterior.factor(lam), jnp.eye(len(posterior.gram), dtype=lam.dtype), lower=True
            ).T
            cov_root = inverse * columns.inverse_spread[-1, :, None] / jnp.sqrt(design.count)
            level_ratio = divide(1, design.count) if self.model.intercept else None
            return covariance_fields(
                jnp.sqrt(variances["noise_var"]), cov_root, columns.centre[-1], design.origin, level_ratio
            ) | {
                "log_evidence": (log_weights - self.model.intercept * jnp.log(design.count) - posterior.exactly(lam)[0])
                / 2,
                "df": (contract("pq,qr->pr", posterior.gram, inverse) * inverse).sum(),
            }

        own = each(one, self._given(settings) | (solution.found or {}))
        return BayesianFit(**self.linear_fields(solution._with(df=own["df"])) | own)
