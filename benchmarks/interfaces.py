"""Warm milliseconds for every model, through every verb and interface.

Arguments: rows, columns, and any names of models to time alone.
"""

import sys
import timeit

import datasets
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxreg as jr
from jaxreg.sklearn import Regressor

jax.config.update("jax_enable_x64", True)
n, p = map(int, sys.argv[1:3] or (100, 10))
data = datasets.regression(n, p)
lam, y = data["grid"][40], data["y"]


class Absolute:
    def value(self, coef):
        return jnp.abs(coef).sum()

    def prox(self, v, step):
        return v - jnp.clip(v, -step, step)


LINEAR = [
    jr.Lasso(lam),
    jr.ElasticNet(lam),
    jr.Ridge(lam),
    jr.GroupLasso(lam, groups=np.arange(p) // 2),
    jr.FusedLasso(lam),
    jr.Bridge(lam, q=1.5),
    jr.Penalized(lam, penalty=Absolute()),
    jr.OLS(),
    jr.BayesianRidge(),
    jr.BestSubset(3),
    jr.Stepwise(5),
    jr.Lars(lam),
    jr.Stagewise(200),
    jr.PCR(5),
    jr.PLS(5),
]
SMOOTH = [jr.SmoothingSpline(0.01), jr.Loess(0.5), jr.LocalRegression(0.5)]


def milliseconds(call):
    call()
    once = timeit.timeit(call, number=1)
    return f"{1e3 * min([once, *timeit.repeat(call, number=1, repeat=min(int(0.1 / once), 20))]):.3g}"


def row(model, X):
    frame, compiled = pd.DataFrame(X), jax.jit(jr.fit)
    fit, first = jr.fit(model, X, y), model.ranges().get(model.path_param)
    calls = [
        lambda: jr.fit(model, X, y),
        lambda: jr.fit(model, frame, y),
        lambda: Regressor(model).fit(X, y),
        lambda: jax.block_until_ready(compiled(model, X, y)),
        lambda: fit.predict(X),
        lambda: jr.path(model, X, y, grid=grid(model)),
        lambda: jr.cv_loss(model, X, y),
        lambda: jr.cross_validate(model, X, y, grid=grid(model)),
        (lambda: jr.tune(model, X, y)) if first and not first.fixed else None,
    ]
    cells = [milliseconds(call) if call else "" for call in calls]
    print("|", " | ".join([type(model).__name__, *cells]), "|", flush=True)
    jax.clear_caches()


def grid(model):
    return [1, 2, 3] if isinstance(model, jr.BestSubset) and p > 40 else None


HEADINGS = ["`fit`", "frame", "scikit-learn", "`jit`", "`predict`", "`path`", "`cv_loss`", "`cross_validate`", "`tune`"]
print(f"| {n} x {p} | {' | '.join(HEADINGS)} |\n" + "|---" * (len(HEADINGS) + 1) + "|")
for model in LINEAR + SMOOTH:
    if len(sys.argv) <= 3 or type(model).__name__ in sys.argv[3:]:
        row(model, data["X"][:, :1] if model in SMOOTH else data["X"])
