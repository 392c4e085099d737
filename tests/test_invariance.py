"""Changes to the data that must leave every model's answer as it is.

All cases have one shape, so that each model compiles once.
"""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import close

import jaxreg as jr

N, P = 62, 6
FOLDS = np.repeat([0, 1, 2], [31, 20, 11])
LINEAR = [
    jr.Lasso(0.1),
    jr.Lasso(0.05, family="cox"),
    jr.ElasticNet(0.05, family="binomial"),
    jr.Ridge(0.1),
    jr.GroupLasso(0.1, groups=np.arange(P) // 3),
    jr.FusedLasso(0.1, standardize=True),
    jr.Bridge(0.1, q=1.5),
    jr.Penalized(0.1, penalty=jr.penalties.L1(1.0)),
    jr.MCP(0.1),
    jr.RelaxedLasso(0.1, gamma=0.5),
    jr.OLS(),
    jr.GLM("binomial"),
    jr.BayesianRidge(),
    jr.BestSubset(3),
    jr.Stepwise(3),
    jr.Lars(0.1),
    jr.Stagewise(50),
    jr.PCR(3),
    jr.PLS(2),
]
SMOOTHERS = [jr.SmoothingSpline(df=5), jr.Loess(0.9), jr.LocalRegression(neighbors=20)]
EACH_MODEL = pytest.mark.parametrize("model", LINEAR + SMOOTHERS, ids=repr)
LIKE_THE_LASSO = jr.Lasso | jr.Penalized | jr.MCP | jr.RelaxedLasso | jr.Lars | jr.Stagewise
UNPENALISED = jr.OLS | jr.GLM | jr.BestSubset | jr.Stepwise
SEEDS = range(3)


def data(model, seed):
    """Whole numbers that fit in one byte, so that every dtype holds them exactly."""
    rng = np.random.default_rng(seed)
    X = np.column_stack([rng.permutation(200)[:N] for _ in range(1 if model in SMOOTHERS else P)]).astype(float)
    y = (X[:, :3] - 100).sum(1) / 60 + rng.normal(size=N)
    family = type(model.family).__name__
    return rng, X, {"Cox": jr.Survival(np.exp(-y), rng.random(N) < 0.8), "Binomial": y > 0}.get(family, y)


def fitted(model, X, y):
    """Cox predictions are defined up to a constant."""
    predictions = jr.fit(model, X, y).predict(X)
    return predictions - predictions.mean() * isinstance(y, jr.Survival)


@EACH_MODEL
def test_origin_units_dtype_frame_and_order_change_nothing(model):
    for seed in SEEDS:
        rng, X, y = data(model, seed)
        p, expected, rows = X.shape[1], fitted(model, X, y), rng.permutation(N)
        frame = pd.DataFrame(X).rename(columns=str).astype(np.uint8)
        same = [
            X + rng.choice([2015, -1e6, 1.7e9], p),
            X * 2.0 ** rng.integers(-30, 30, p),
            X[:, ::-1],
            X.astype(np.uint8),
            X.astype(object),
            frame.convert_dtypes(),
            pl.from_pandas(frame),
            pa.table(frame),
        ]
        for columns in same:
            close(fitted(model, columns, y), expected, 1e-5)
        close(fitted(model, X[rows], y[rows]), expected[rows], 1e-5)


@EACH_MODEL
def test_unequal_folds_give_the_loss_of_separate_fits(model):
    _, X, y = data(model, 0)
    cv = jr.cv_loss(model, X, y, folds=FOLDS, loss=lambda y, predicted, weights: weights @ predicted**2 / weights.sum())
    held_out = [jr.fit(model, X, y, weights=k != FOLDS).predict(X)[k == FOLDS] for k in range(3)]
    close(cv, np.mean(np.concatenate(held_out) ** 2), 1e-5)


@pytest.mark.parametrize("model", LINEAR, ids=repr)
def test_a_repeated_column_is_shared_or_left_out(model):
    """Either way the two play one part: the fit does not depend on which is which."""
    for seed in SEEDS:
        _, X, y = data(model, seed)
        repeated, constant = (np.column_stack([X[:, :1], second, X[:, 2:]]) for second in (X[:, 0], np.ones(N)))
        if isinstance(model, LIKE_THE_LASSO | UNPENALISED):
            close(fitted(model, repeated, y), fitted(model, constant, y), 1e-5)
        elif not isinstance(model, jr.FusedLasso):
            close(*jr.fit(model, repeated, y).coef[:2], 1e-5)
        close(fitted(model, repeated * [1, 8, 1, 1, 1, 1] + 2015, y), fitted(model, repeated, y), 1e-5)
