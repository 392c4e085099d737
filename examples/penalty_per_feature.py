"""Tune one lasso penalty for each of 300 features, and judge the result on fresh rows."""

import numpy as np

import jaxreg as jr

rng = np.random.default_rng(0)
X = rng.normal(size=(5200, 300))
y = X[:, :10].sum(1) + rng.normal(size=5200)
train, fresh = slice(200), slice(200, None)

single = jr.cross_validate(jr.Lasso(), X[train], y[train], folds=5).best
tuned = jr.tune(jr.Lasso(), X[train], y[train], params=("lam", "penalty_factor"), folds=5)
for name, fit in (("one penalty", single), ("one for each feature", tuned.fit)):
    print(f"{name}: test error {np.mean((fit.predict(X[fresh]) - y[fresh]) ** 2):.3f}, {fit.df:.0f} features")
