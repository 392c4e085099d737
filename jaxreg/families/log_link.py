"""Families for counts and amounts, whose mean is `exp(eta)`."""

from collections.abc import Iterator
from typing import Any, cast

import jax
import jax.numpy as jnp

from jaxreg.core.distributions import stirling_remainder
from jaxreg.core.failure import Fault
from jaxreg.core.linalg import epsilon, inner
from jaxreg.core.roots import solve_increasing
from jaxreg.core.tree import Array, Converted
from jaxreg.families.base import ROW_AXES, ExponentialFamily


def _log(y: Array) -> Array:
    """0 where y is 0."""
    return jnp.log(jnp.where(y > 0, y, 1))


class LogLink(ExponentialFamily):
    """Losses are written in `eta - log(y)`, since their usual terms would cancel for a large y."""

    def mean(self, eta: Array) -> Array:
        return jnp.exp(eta)

    def initial_eta(self, mean: Array) -> Array:
        return jnp.log(mean)

    def faults(self, y: Array) -> Iterator[Fault]:
        yield Fault(y < 0, f"y must not be negative for the {type(self).__name__} family", ROW_AXES)

    def has_solution(self, y: Array, weights: Array) -> Array:
        return inner(weights, y) > 0


class Poisson(LogLink):
    """The loss `mean - y - y * log(mean / y)`, where `mean` is `exp(eta)`, for any y of at least 0.

    References:
        McCullagh and Nelder (1989), "Generalized Linear Models".

    Examples:
        >>> float(jr.families.Poisson().loss(0.0, 0.0))
        1.0
    """

    known_dispersion = True

    def loss(self, y: Array, eta: Array) -> Array:
        excess = eta - _log(y)
        return jnp.where(y > 0, y * (jnp.expm1(excess) - excess), jnp.exp(eta))

    def slopes(self, y: Array, eta: Array) -> tuple[Array, Array]:
        return jnp.exp(eta) - y, jnp.exp(eta)

    def log_likelihood(self, y: Array, deviance: Array, weights: Array, count: Array) -> Array:
        return -(weights * stirling_remainder(y)).sum() - deviance / 2


class NegativeBinomial(LogLink):
    """Half the deviance of counts of variance `mean + mean**2 / theta`, with a log link.

    Args:
        theta: Above 0. It is given, and not estimated.

    References:
        Lawless (1987), "Negative binomial and mixed Poisson regression".

    Examples:
        >>> counts = np.random.default_rng(0).negative_binomial(2, 2 / (2 + np.exp(X[:, 0])))
        >>> round(float(jr.fit(jr.GLM(jr.families.NegativeBinomial(2.0)), X, counts).coef[0]))
        1
    """

    theta: Converted[Array]

    known_dispersion = True

    def loss(self, y: Array, eta: Array) -> Array:
        theta, shortfall = self.theta, jnp.where(y > 0, _log(y) - eta, 0)
        of_theta = theta * jnp.log1p((jnp.exp(eta) - y) / (y + theta))
        return of_theta + y * jnp.log1p(theta * jnp.expm1(shortfall) / (y + theta))

    def slopes(self, y: Array, eta: Array) -> tuple[Array, Array]:
        log_odds = eta - jnp.log(self.theta)
        share, rest = jax.nn.sigmoid(log_odds), jax.nn.sigmoid(-log_odds)
        return self.theta * share - y * rest, (y + self.theta) * share * rest

    def faults(self, y: Array) -> Iterator[Fault]:
        yield from super().faults(y)
        valid = (self.theta > 0) & (self.theta < float("inf"))
        yield Fault(~valid, "theta of the NegativeBinomial family must be positive and finite")

    def log_likelihood(self, y: Array, deviance: Array, weights: Array, count: Array) -> Array:
        theta = self.theta
        saturated = (
            stirling_remainder(y + theta) - stirling_remainder(theta) - stirling_remainder(y) - jnp.log1p(y / theta)
        )
        return (weights * saturated).sum() - deviance / 2


class Gamma(LogLink):
    """The loss `y / mean - 1 - log(y / mean)`, where `mean` is `exp(eta)`.

    It suits positive amounts whose sd is in proportion to their mean.

    References:
        McCullagh and Nelder (1989), "Generalized Linear Models".

    Examples:
        >>> round(float(jr.families.Gamma().loss(2.0, 0.0)), 3)
        0.307
    """

    def loss(self, y: Array, eta: Array) -> Array:
        shortfall = _log(y) - eta
        return jnp.expm1(shortfall) - shortfall

    def slopes(self, y: Array, eta: Array) -> tuple[Array, Array]:
        ratio = y * jnp.exp(-eta)
        return 1 - ratio, ratio

    def faults(self, y: Array) -> Iterator[Fault]:
        yield Fault(y <= 0, "y must be positive for the Gamma family; jr.families.Tweedie takes zeros", ROW_AXES)

    def restricted_dispersion(self, deviance: Array, pearson: Array, weights: Array, residual_df: Array) -> Array:
        """The one that maximises the restricted likelihood."""
        n_fixed = (weights > 0).sum() - residual_df

        def slope(log_dispersion: Array) -> Array:
            shape = jnp.where(weights > 0, weights * jnp.exp(-log_dispersion), 1)
            of_saturated = jnp.where(weights > 0, 1 - shape * jnp.vectorize(jax.grad(stirling_remainder))(shape), 0)
            return 2 * of_saturated.sum() - n_fixed - deviance * jnp.exp(-log_dispersion)

        return jnp.exp(
            solve_increasing(slope, jnp.log(deviance / residual_df), tolerance=epsilon(deviance) ** 0.5, stride=0.25)
        )

    @property
    def scale_parameters(self) -> int:
        return 1

    def log_likelihood(self, y: Array, deviance: Array, weights: Array, count: Array) -> Array:
        """The dispersion is the mean deviance, as in the AIC of R's `glm`."""
        shape = weights.sum() / deviance
        return weights.sum() * (jnp.log(shape) - stirling_remainder(shape) - 0.5) - (weights * _log(y)).sum()


class Tweedie(LogLink):
    """Half the deviance of amounts that may be 0, of variance in proportion to `mean**power`, with a log link.

    Its likelihood has no closed form, so `loglik`, `aic` and `bic` are NaN, as in R.

    Args:
        power: Between 1 and 2.

    References:
        Jorgensen (1987), "Exponential dispersion models".

    Examples:
        >>> paid = np.exp(y / 2) * (X[:, 9] > 0)
        >>> bool(jr.fit(jr.GLM(jr.families.Tweedie(1.5)), X[:, :3], paid).p_value[0] < 0.001)
        True
    """

    power: Converted[Array] = cast(Any, 1.5)

    def loss(self, y: Array, eta: Array) -> Array:
        rising, falling, excess = 2 - self.power, self.power - 1, eta - _log(y)
        relative = jnp.expm1(rising * excess) / rising + jnp.expm1(-falling * excess) / falling
        return jnp.exp(rising * _log(y)) * jnp.where(y > 0, relative, jnp.exp(rising * excess) / rising)

    def slopes(self, y: Array, eta: Array) -> tuple[Array, Array]:
        rising, falling = 2 - self.power, self.power - 1
        expected, observed = jnp.exp(rising * eta), y * jnp.exp(-falling * eta)
        return expected - observed, rising * expected + falling * observed

    def faults(self, y: Array) -> Iterator[Fault]:
        yield from super().faults(y)
        message = 'power of the Tweedie family must lie between 1 and 2; at those ends use "poisson" or "gamma"'
        yield Fault(~((self.power > 1) & (self.power < 2)), message)

    def log_likelihood(self, y: Array, deviance: Array, weights: Array, count: Array) -> Array:
        return jnp.full_like(deviance, jnp.nan)
