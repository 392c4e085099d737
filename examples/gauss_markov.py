"""Least squares has the least variance among unbiased linear fits, yet a biased fit can have less error."""

import numpy as np

import jaxreg as jr

rng = np.random.default_rng(0)
X = rng.normal(size=(40, 15)) + rng.normal(size=(40, 1))
truth, noise_sd = X @ rng.normal(0, 0.3, 15), 2.0
responses = truth[:, None] + noise_sd * rng.normal(size=(40, 4000))

print(f"{'':28}{'bias^2':>8}{'variance':>10}{'error':>8}")
for name, weights in (("least squares", np.ones(40)), ("unbiased, uneven weights", rng.exponential(size=40))):
    fitted = jr.fit(jr.OLS(), X, responses, weights=weights).predict(X)
    bias2, variance = np.mean((fitted.mean(1) - truth) ** 2), fitted.var(1).mean()
    print(f"{name:28}{bias2:8.3f}{variance:10.3f}{bias2 + variance:8.3f}")

ridge = jr.bias_variance(jr.Ridge(), X, truth, noise_sd)
best = ridge.mse.argmin()
name = f"ridge, lam {ridge.grid[best]:.2g}"
print(f"{name:28}{ridge.bias2[best]:8.3f}{ridge.variance[best]:10.3f}{ridge.mse[best]:8.3f}")
