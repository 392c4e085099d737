"""What holds for every model."""

import pickle
import re

import chex
import jax
import numpy as np
import pytest
from helpers import close, curve, problem, weights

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


def data(model):
    if isinstance(model, jr.SmoothingSpline | jr.Loess | jr.LocalRegression):
        return curve(60)
    family = type(model.family).__name__.lower()
    X, y = problem(family=family)
    return X, jr.Survival(y, np.arange(60) % 4 > 0) if family == "cox" else y


def rough_products(function, *arguments):
    traced = jax.jit(function).trace(*arguments)
    text = "\n".join(traced.lower(lowering_platforms=(platform,)).as_text() for platform in ("cuda", "tpu"))
    assert "callback" not in text
    products = [line for line in text.splitlines() if "dot_general" in line and re.search(r"xf\d+>", line)]
    return [line for line in products if "HIGHEST, HIGHEST" not in line]


@EACH_MODEL
def test_lowers_for_accelerators_at_full_precision(model):
    def everything(X, y):
        cv = jr.cross_validate(model, X, y, folds=3)
        return cv, cv.best.predict(X), jax.grad(lambda X: jr.fit(model, X, y).predict(X).sum())(X)

    assert not rough_products(everything, *data(model))


@pytest.mark.parametrize("shape, family", [((400, 60), "gaussian"), ((50, 2000), "gaussian"), ((2000, 60), "binomial")])
def test_each_form_of_the_solver_lowers_at_full_precision(shape, family):
    assert not rough_products(
        lambda X, y: jr.cross_validate(jr.Lasso(family=family), X, y), *problem(*shape, family=family)
    )
    assert rough_products(lambda X: X.T @ X, np.ones(shape))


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
