"""Returns: 30 expanding windows with a gap, weights that decay with age, and a score of your own.

Usage: walk_forward.py [ROWS].
"""

import sys

import jax.numpy as jnp
import numpy as np

import jaxreg as jr

n = int(sys.argv[1]) if len(sys.argv) > 1 else 20_000
rng = np.random.default_rng(0)
day = np.arange(n) * 1000 // n
X = rng.standard_normal((n, 40), np.float32)
returns = 0.05 * X[:, :3].sum(1) + rng.standard_normal(n, np.float32)


def minus_correlation(y, prediction, weights):
    def covariance(a, b):
        return jnp.cov(a, b, aweights=weights)[0, 1]

    return -covariance(y, prediction) / jnp.sqrt(covariance(y, y) * covariance(prediction, prediction) + 1e-12)


cv = jr.cross_validate(
    jr.Lasso(),
    X,
    returns,
    grid=np.geomspace(0.1, 1e-3, 20),
    folds=jr.folds.walk_forward(day, 30, gap=5),
    weights=0.5 ** ((day[-1] - day) / 500),
    loss=minus_correlation,
)
print(cv)
