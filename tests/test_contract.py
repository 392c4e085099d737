"""What holds for every model."""

import pickle

import chex
import jax
import numpy as np
import pytest
from helpers import close, curve, problem, weights
from models import EACH_MODEL, MODELS, data

import jaxreg as jr


@EACH_MODEL
def test_results_are_numpy_and_survive_pickle_and_weight_zero_deletes(model):
    X, y = data(model)
    w, keep, spoiled = weights(60), np.arange(60) % 7 > 0, X.copy()
    spoiled[~keep] = np.nan
    fit = jr.fit(model, spoiled, y, weights=w * keep)
    assert isinstance(fit.predict(X), np.ndarray) and type(model).__name__ in repr(fit)
    close(fit.predict(X), jr.fit(model, X[keep], y[keep], weights=w[keep]).predict(X), 1e-5)
    restored = pickle.loads(pickle.dumps(fit))
    chex.assert_trees_all_equal_shapes_and_dtypes(restored.predict(X), fit.predict(X))
    close(restored.predict(X), fit.predict(X), 0)


@pytest.mark.parametrize(
    "model",
    [m for m in MODELS if isinstance(m, jr.OLS | jr.Stepwise | jr.Lars | jr.SmoothingSpline | jr.Loess)],
    ids=repr,
)
def test_several_targets(model):
    X, y = data(model)
    Y = np.column_stack([y, 2 - y[::-1]])
    close(jr.fit(model, X, Y).predict(X)[:, 1], jr.fit(model, X, Y[:, 1]).predict(X))


def test_new_values_do_not_compile_again(caplog):
    jr.fit(jr.Lasso(1), *problem())
    with jax.log_compiles():
        jr.fit(jr.Lasso(np.float32(0.3)), *problem(seed=1))
    assert not caplog.records


def test_float64_host_data_keeps_its_digits_in_float32():
    X, y = problem()
    fit = jr.fit(jr.Lasso(jax.numpy.asarray(0.1)), X + 1.7e9, y + 1e5)
    assert fit.coef.dtype == np.float32
    close(fit.coef, jr.fit(jr.Lasso(0.1), X, y).coef, 1e-4)


X, y = problem()
MISUSE = {
    r"X has NaN.*row 3, column 2": lambda: jr.fit(jr.Lasso(0.1), np.where(X[3, 2] == X, np.inf, X), y),
    r"y has NaN.*row 5": lambda: jr.fit(jr.Lasso(0.1), X, np.where(y == y[5], np.nan, y)),
    r"lam must be a finite": lambda: jr.fit(jr.Lasso(-1.0), X, y),
    r"only one of lam and df": lambda: jr.fit(jr.Ridge(0.1, df=2), X, y),
    r"grid=": lambda: jr.fit(jr.Lasso([0.1, 0.2]), X, y),
    r"grid can sweep": lambda: jr.path(jr.Lasso(), X, y, grid={"alpha": [1]}),
    r"folds must be from 2": lambda: jr.cross_validate(jr.Lasso(), X, y, folds=61),
    r"does not suit the Gaussian": lambda: jr.cross_validate(jr.Lasso(), X, y, loss="auc"),
    r"Survival": lambda: jr.fit(jr.Lasso(0.1, family="cox"), X, y),
    r"real numbers": lambda: jr.fit(jr.OLS(), X.astype(str), y),
    r"model must be": lambda: jr.fit(jr.Lasso, X, y),
    r"pass offset": lambda: jr.fit(jr.Lasso(0.1), X, y, offset=y).predict(X),
    r"bandwidth must be": lambda: jr.fit(jr.LocalRegression(-1.0), *curve(60)),
}


@pytest.mark.parametrize("message", MISUSE)
def test_misuse_is_named(message):
    with pytest.raises((ValueError, TypeError), match=message):
        MISUSE[message]()
