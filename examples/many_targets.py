"""Brain encoding: one ridge penalty chosen for each target, with one fold for each run.

Usage: many_targets.py [TARGETS [FEATURES]]. A whole brain is 80000 2000.
"""

import sys
import time

import numpy as np

import jaxreg as jr

targets, features = (int(size) for size in (sys.argv[1:] + ["500", "200"][len(sys.argv) - 1 :]))
rng = np.random.default_rng(0)
X = rng.standard_normal((3600, features), np.float32)
signal = rng.random(targets, np.float32) / features**0.5
Y = X @ (rng.standard_normal((features, targets), np.float32) * signal)
Y += rng.standard_normal(Y.shape, np.float32)

start = time.perf_counter()
cv = jr.cross_validate(jr.Ridge(), X, Y, grid=np.geomspace(100, 1e-3, 20), folds=np.arange(3600) // 300)
print(f"{targets} targets in {time.perf_counter() - start:.1f} s, compiling included")
explained = 1 - cv.mean.min(0) / Y.var(0)
for name, chosen in (("weakest", signal < np.quantile(signal, 0.1)), ("strongest", signal > np.quantile(signal, 0.9))):
    print(
        f"{name} tenth: median lam {np.median(cv.best.model.lam[chosen]):.3g}, "
        f"held-out R^2 {explained[chosen].mean():.2f}"
    )
