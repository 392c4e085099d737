"""A penalty and a family of your own, cross-validated like the built-in ones."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

import jaxreg as jr


class Lopsided(NamedTuple):
    """A lasso that charges `ratio` times as much for a negative coefficient."""

    ratio: float

    def value(self, coef):
        return jnp.where(coef > 0, coef, -self.ratio * coef).sum()

    def prox(self, v, step):
        return v - jnp.clip(v, -self.ratio * step, step)


class Gamma(jr.families.Family):
    """Positive responses with a constant coefficient of variation, and a log link."""

    def loss(self, y, eta):
        return y * jnp.exp(-eta) + eta - jnp.log(y) - 1

    def mean(self, eta):
        return jnp.exp(eta)


rng = np.random.default_rng(0)
X = rng.normal(size=(400, 20))
y = rng.gamma(4, np.exp(0.5 * X[:, 0] + 0.3 * X[:, 1]) / 4)
cv = jr.cross_validate(jr.Penalized(penalty=Lopsided(5.0), family=Gamma()), X, y)
print(cv, cv.best_1se, sep="\n\n")
