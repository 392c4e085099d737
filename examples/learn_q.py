"""Learn the power of a bridge penalty: near 1 for a few large effects, near 2 for many alike."""

import numpy as np

import jaxreg as jr

rng = np.random.default_rng(0)
X = rng.normal(size=(100, 40))
for name, coef in (("sparse", 2.0 * (np.arange(40) < 3)), ("dense", rng.choice([-0.4, 0.4], 40))):
    y = X @ coef + 1.5 * rng.normal(size=100)
    print(name, jr.tune(jr.Bridge(q=1.5), X, y, params=("lam", "q"), folds=5, max_updates=30))
