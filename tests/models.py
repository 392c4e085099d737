"""One example of each kind of model, and data for it."""

import numpy as np
import pytest
from helpers import curve, problem

import jaxreg as jr

MODELS = [
    jr.Lasso(0.1),
    jr.Lasso(0.05, family="cox"),
    jr.Ridge(0.1),
    jr.GroupLasso(0.05, groups=np.arange(8) // 2, family="binomial"),
    jr.FusedLasso(0.1),
    jr.Bridge(0.1, q=1.5),
    jr.OLS(),
    jr.GAM(0.01, k=4),
    jr.BayesianRidge(),
    jr.Stepwise(3),
    jr.Lars(0.1),
    jr.Stagewise(20),
    jr.PCR(3),
    jr.PLS(2),
    jr.SmoothingSpline(0.01),
    jr.Loess(0.5),
    jr.LocalRegression(0.5),
]
EACH_MODEL = pytest.mark.parametrize("model", MODELS, ids=repr)


def data(model, n=60):
    if isinstance(model, jr.SmoothingSpline | jr.Loess | jr.LocalRegression):
        return curve(n)
    if isinstance(model, jr.MultiTaskLasso):
        return problem(n)[0], np.column_stack([problem(n)[1], problem(n, seed=1)[1]])
    family = type(model.family).__name__.lower()
    X, y = problem(n, family=family)
    return X, jr.Survival(y, np.arange(n) % 4 > 0) if family == "cox" else y
