"""jaxreg's side of each job. Each function returns the call to time: host data in, host results out."""

from functools import partial

import jax
import numpy as np

import jaxreg as jr


def _model(data, family="gaussian", group=1):
    if group > 1:
        return jr.GroupLasso(groups=np.arange(data["X"].shape[1]) // group, family=family)
    return jr.Lasso(family=family)


def _swept(model, X, y, data):
    return jr.cross_validate(model, X, y, grid=data["grid"], folds=data["fold"])


def sweep(data, **kind):
    y, model = jr.Survival(data["y"], data["event"]) if "event" in data else data["y"], _model(data, **kind)

    def call():
        path = _swept(model, data["X"], y, data).path
        return np.column_stack([path.grid, path.intercept, path.coef])

    return call


def default_sweep(data, family, penalty):
    X = data["X"] if "X" in data else _csc(data)
    y = jr.Survival(data["y"], data["event"]) if "event" in data else data["y"]
    family = jr.families.Tweedie(1.5) if family == "tweedie" else family
    groups_of_five = partial(jr.GroupLasso, groups=np.arange(X.shape[1]) // 5)
    model = {"lasso": jr.Lasso, "net": jr.ElasticNet, "group": groups_of_five, "fused": jr.FusedLasso}[penalty]
    return lambda: jr.cross_validate(
        model(family=family), X, y, folds=data["fold"], offset=data.get("offset")
    ).mean.min()


def _csc(data):
    from scipy.sparse import csc_array

    return csc_array((data["values"], data["row"], data["start"]), (len(data["y"]), len(data["start"]) - 1))


def curve_only(data):
    return lambda: _swept(jr.Lasso(), data["X"], data["y"], data).mean


def multi_task(data):
    return lambda: _swept(jr.MultiTaskLasso(), data["X"], data["y"], data).mean


def relaxed(data):
    return lambda: _swept(jr.RelaxedLasso(), data["X"], data["y"], data).mean.min()


def mcp(data):
    """skglm does not standardise inside a fold."""
    return lambda: _swept(jr.MCP(standardize=False), data["X"], data["y"], data).path.coef


def ridge(data):
    return lambda: _swept(jr.Ridge(), data["X"], data["y"], data).mean


def ridge_targets(data):
    return lambda: _swept(jr.Ridge(standardize=False), data["X"], data["y"], data).mean


def ridge_loo(data):
    return lambda: jr.path(jr.Ridge(), data["X"], data["y"], grid=data["grid"]).loo


def fused(data):
    return lambda: _swept(jr.FusedLasso(), data["X"], data["y"], data).path.coef[::33]


def fused_signal(data):
    return lambda: jr.fused_signal(data["y"], 5.0)


def small_fit(data):
    return lambda: jr.fit(jr.Lasso(0.05, standardize=False), data["X"], data["y"]).coef


def _cv_loss(data, per_column, transform):
    jax.config.update("jax_enable_x64", True)
    lam = data["grid"][50]

    def loss(value, X, y):
        model = jr.Lasso(lam, penalty_factor=value) if per_column else jr.Lasso(value)
        return jr.cv_loss(model, X, y, folds=data["fold"])

    compiled, at = jax.jit(transform(loss)), np.ones(data["X"].shape[1]) if per_column else lam
    return lambda: jax.tree.leaves(jax.device_get(compiled(at, data["X"], data["y"])))[0]


def value(data, per_column):
    return _cv_loss(data, per_column, lambda loss: loss)


def value_and_gradient(data, per_column):
    return _cv_loss(data, per_column, jax.value_and_grad)


def ols(data):
    return lambda: jr.fit(jr.OLS(), data["X"], data["y"]).se


def logistic(data):
    return lambda: jr.fit(jr.GLM("binomial"), data["X"], data["y"]).coef


def cox_with_strata(data):
    return lambda: jr.fit(jr.GLM("cox"), data["X"], jr.Survival(data["y"], data["event"], strata=data["stratum"])).se


def additive(data, family):
    """From a frame, as mgcv's is."""
    import pandas as pd

    frame = pd.DataFrame(data["X"]).add_prefix("x")
    formula, frame["y"] = "y ~ " + " + ".join(f"s({name})" for name in frame), data["y"]
    return lambda: jr.fit(jr.GAM(family=family), formula, frame).predict(frame)


def lars(data):
    return lambda: jr.path(jr.Lars(), data["X"], data["y"]).grid[:100]


def lars_cv(data):
    return lambda: jr.cross_validate(jr.Lars(), data["X"], data["y"], folds=data["fold"]).best.model.lam


def subsets(data):
    return lambda: jr.path(jr.BestSubset(), data["X"], data["y"]).deviance[1:]


def components(data, name):
    return lambda: (
        jr.cross_validate(getattr(jr, name)(), data["X"], data["y"], grid=np.arange(1, 51), folds=data["fold"]).mean
    )


def _smooth(model, data):
    return lambda: jr.fit(model, data["x"], data["y"]).predict(data["x"])


def loess(data):
    return _smooth(jr.Loess(0.3), data)


def lowess(data):
    return _smooth(jr.Loess(0.3, degree=1, robust=3), data)


def spline(data):
    return _smooth(jr.SmoothingSpline(), data)


def bandwidth(data):
    return lambda: jr.cross_validate(jr.LocalRegression(), data["x"], data["y"], folds="loo").best.predict(data["x"])


def sparse(data, family="gaussian"):
    X = _csc(data)
    return lambda: _swept(jr.Lasso(family=family), X, data["y"], data).mean


def walk_forward(data):
    time = np.arange(len(data["y"])) // 100
    weights = 0.5 ** ((time[-1] - time) / (time[-1] / 2))

    def score(y, prediction, weights):
        return -(weights * y * prediction).sum() / (weights * prediction**2 + 1e-30).sum() ** 0.5

    def call():
        folds = jr.folds.walk_forward(time, 30, gap=5)
        return jr.cross_validate(jr.Lasso(), data["X"], data["y"], folds=folds, weights=weights, loss=score).mean

    return call
