"""A 10-fold, 100-lambda lasso sweep on generated data. With a file name, it also draws the result there."""

import sys
import time

import jax
import numpy as np

import jaxreg as jr

rng = np.random.default_rng(0)
X = rng.normal(size=(5000, 200)) + 0.5 * rng.normal(size=(5000, 1))
y = X[:, :8] @ [3.0, -2.5, 2.0, -1.5, 1.0, 0.8, -0.6, 0.4] + 6 * rng.normal(size=5000)

print("Device:", jax.devices()[0].device_kind)
for call in ("First call, which compiles", "Second call"):
    start = time.perf_counter()
    cv = jr.cross_validate(jr.Lasso(), X, y, folds=10)
    print(f"{call}: {time.perf_counter() - start:.3f} s")
print(cv, cv.best_1se, sep="\n\n")

if len(sys.argv) > 1:
    from matplotlib import pyplot

    from jaxreg import plot

    figure, (left, right) = pyplot.subplots(1, 2, figsize=(10, 3.4), layout="constrained")
    plot.path(cv, ax=left)
    plot.cv(cv, ax=right)
    figure.savefig(sys.argv[1], dpi=90)
