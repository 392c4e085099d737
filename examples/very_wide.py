"""Genotypes held as int8, with two unpenalised covariates; then word counts held as a SciPy sparse matrix.

Usage: very_wide.py [COLUMNS].
"""

import sys

import numpy as np
from scipy import sparse

import jaxreg as jr

n, p = 400, int(sys.argv[1]) if len(sys.argv) > 1 else 1000
rng = np.random.default_rng(0)

X = rng.integers(0, 3, (n, p), np.int8)
X[:, 0], X[:, 1] = rng.integers(20, 80, n), rng.integers(0, 2, n)  # age and sex
ill = 0.03 * X[:, 0] + 1.2 * X[:, 10] - 1.2 * X[:, 20] + rng.logistic(size=n) > 1.5
model = jr.Lasso(family="binomial", penalty_factor=np.arange(p) >= 2)
cv = jr.cross_validate(model, X, ill, grid=np.geomspace(0.2, 0.02, 12), folds=jr.folds.stratified(ill, 5), loss="auc")
print(f"genotypes: AUC {1 - cv.mean.min():.2f} with the columns {np.flatnonzero(cv.best_1se.coef)}")

words = sparse.random_array((n, p), density=0.05, format="csr", random_state=rng)
rating = words @ (5.0 * (np.arange(p) < 5)) + 0.3 * rng.normal(size=n)
cv = jr.cross_validate(jr.Lasso(), words, rating, grid=12, folds=5)
print(f"text: the largest effects are those of columns {np.sort(np.argsort(cv.best.coef)[-5:])}")
