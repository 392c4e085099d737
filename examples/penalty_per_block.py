"""Tune one ridge penalty for each block of features. Blocks with less signal should get more."""

import numpy as np

import jaxreg as jr

rng = np.random.default_rng(0)
block, signal = np.repeat(np.arange(4), 25), np.array([1.0, 0.3, 0.1, 0.0])
X = rng.normal(size=(200, 100))
y = X @ (signal[block] * rng.normal(size=100)) + rng.normal(size=200)

tuned = jr.tune(jr.Ridge(), X, y, params=("lam", "penalty_factor"), blocks=block, folds=5)
print(tuned)
for size, penalty in zip(signal, tuned.model.lam * tuned.model.penalty_factor[::25]):
    print(f"coefficients of sd {size}: penalty {penalty:.3g}")
