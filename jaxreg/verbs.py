"""The verbs that fit, sweep and cross-validate any model."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxreg.core.failure import ConvergenceError, reason
from jaxreg.core.tree import Array
from jaxreg.engine import run
from jaxreg.engine.arguments import Arguments
from jaxreg.engine.call import Outcome, execute
from jaxreg.formula.call import resolve
from jaxreg.models.base import Model
from jaxreg.results.cross_validation import CrossValidation
from jaxreg.results.fit import Fit
from jaxreg.results.path import Path
from jaxreg.solvers import Solver


def fit[FitType: Fit](
    model: Model[FitType],
    X: Any,
    y: Any,
    *,
    weights: Any = None,
    offset: Any = None,
    tol: Any = None,
    max_steps: int | None = None,
    init: Fit | None = None,
    max_memory: Any = None,
    solver: Solver | None = None,
    context: Mapping[str, Any] | None = None,
) -> FitType:
    """Fit a model at its own settings, to the precision of the data.

    Args:
        model: What to fit, such as `jr.Lasso(0.1)`.
        X: The predictors, `(n, p)` or `(n,)`: an array, a frame or a SciPy sparse matrix. It may also be a formula.
        y: The response: `(n,)`, `(n, targets)` or a `Survival`. After a formula, it is the frame.
        weights: `(n,)`, or a column's name. A row of weight 0 is deleted.
        offset: `(n,)`, or a column's name. It is added to the linear predictor.
        tol: The violation of the optimality conditions that is allowed, as a share of the null model's gradient.
        max_steps: The most steps that an iterative solver may take for one fit.
        init: An earlier fit to start from.
        max_memory: The memory to work within, in bytes or as a size such as "2GB".
        solver: One of `jr.solvers`, in place of the automatic choice.
        context: Functions and constants that a formula may name.

    Returns:
        A `Fit` of the model's own kind. For a linear model it has `coef (p,)`, `intercept` and `predict`.

    Examples:
        >>> fit = jr.fit(jr.Lasso(0.1), X, y)
        >>> fit.coef.round(1)[:4].tolist()
        [1.9, -0.9, 0.4, 0.0]
        >>> frame = {"y": y, "a": X[:, 0], "b": X[:, 1]}
        >>> jr.fit(jr.OLS(), "y ~ a + ns(b, df=3)", frame).predict({"a": [1.0], "b": [0.0]}).round().tolist()
        [3.0]
    """
    arguments = Arguments(X, y, weights, offset, tol, max_steps, max_memory, solver, init)
    outcome = _execute(run.fit, model, arguments, context)
    outcome.require(outcome.result.status, "the fit")
    return outcome.result


def path[FitType: Fit](
    model: Model[FitType],
    X: Any,
    y: Any,
    *,
    grid: Any = None,
    weights: Any = None,
    offset: Any = None,
    tol: Any = None,
    max_steps: int | None = None,
    max_memory: Any = None,
    solver: Solver | None = None,
    context: Mapping[str, Any] | None = None,
) -> Path[FitType]:
    """Fit a model at each point of a grid of settings.

    Args:
        model: What to fit, such as `jr.Lasso(0.1)`.
        X: The predictors, `(n, p)` or `(n,)`: an array, a frame or a SciPy sparse matrix. It may also be a formula.
        y: The response: `(n,)`, `(n, targets)` or a `Survival`. After a formula, it is the frame.
        grid: Values of the model's first setting, a count of them, or a dict of either by the names of settings.
        weights: `(n,)`, or a column's name. A row of weight 0 is deleted.
        offset: `(n,)`, or a column's name. It is added to the linear predictor.
        tol: The violation of the optimality conditions that is allowed, as a share of the null model's gradient.
        max_steps: The most steps that an iterative solver may take for one fit.
        max_memory: The memory to work within, in bytes or as a size such as "2GB".
        solver: One of `jr.solvers`, in place of the automatic choice.
        context: Functions and constants that a formula may name.

    Returns:
        A `Path`, whose arrays have a leading axis of the L points, such as `coef (L, p)`.

    References:
        Friedman, Hastie and Tibshirani (2010), "Regularization paths for generalized linear models via coordinate
        descent".

    Examples:
        >>> jr.path(jr.Lasso(), X, y, grid=[3.0, 1.5, 0.1]).df.tolist()
        [0.0, 1.0, 3.0]
    """
    arguments = Arguments(
        X, y, weights, offset, tol, max_steps, max_memory, solver, sweeps=True, grid=grid, keep="path"
    )
    outcome = _execute(run.path, model, arguments, context)
    outcome.warn(outcome.result.status, "points")
    return outcome.result


def cross_validate[FitType: Fit](
    model: Model[FitType],
    X: Any,
    y: Any,
    *,
    grid: Any = None,
    folds: Any = 10,
    loss: Any = None,
    key: Any = None,
    keep: Any = None,
    weights: Any = None,
    offset: Any = None,
    tol: Any = None,
    max_steps: int | None = None,
    max_memory: Any = None,
    solver: Solver | None = None,
    context: Mapping[str, Any] | None = None,
) -> CrossValidation[FitType]:
    """Score every point of a grid on held-out rows, and refit the two chosen points on all rows.

    Args:
        model: What to fit, such as `jr.Lasso(0.1)`.
        X: The predictors, `(n, p)` or `(n,)`: an array, a frame or a SciPy sparse matrix. It may also be a formula.
        y: The response: `(n,)`, `(n, targets)` or a `Survival`. After a formula, it is the frame.
        grid: Values of the model's first setting, a count of them, or a dict of either by the names of settings.
        folds: A count, a label for each row, a column's name, "loo", a scikit-learn splitter, its splits, or `Folds`.
        loss: By default the family's deviance. Otherwise "mse", "mae", "misclassification", "auc", "concordance", or a
            function `(y, prediction, weights) -> number`.
        key: A JAX key or an integer, which shuffles the rows for a count of folds.
        keep: The large results to hold, among "path" and "predictions". By default the path is held, unless there are
            several targets.
        weights: `(n,)`, or a column's name. A row of weight 0 is deleted.
        offset: `(n,)`, or a column's name. It is added to the linear predictor.
        tol: The violation of the optimality conditions that is allowed, as a share of the null model's gradient.
        max_steps: The most steps that an iterative solver may take for one fit.
        max_memory: The memory to work within, in bytes or as a size such as "2GB".
        solver: One of `jr.solvers`, in place of the automatic choice.
        context: Functions and constants that a formula may name.

    Returns:
        A `CrossValidation`, with `mean (L,)`, `se (L,)`, `fold_loss (K, L)`, `best` and `best_1se`.

    References:
        Stone (1974), "Cross-validatory choice and assessment of statistical predictions".

    Examples:
        >>> cv = jr.cross_validate(jr.Lasso(), X, y, folds=5, keep="predictions")
        >>> cv.predictions.shape, cv.best.coef[:2].round().tolist()
        ((100, 200), [2.0, -1.0])
    """
    arguments = Arguments(X, y, weights, offset, tol, max_steps, max_memory, solver, sweeps=True, grid=grid, keep=keep)
    outcome = _execute(run.cross_validate, model, arguments.validating(folds, key, loss), context)
    cv, caller = outcome
    if not caller.boundary.traced:
        status = np.asarray(cv.status)
        if not caller.metadata.targets and status.all():
            raise ConvergenceError(f"every point of the sweep of {caller.model!r} failed: {reason(status)}")
        refits = np.maximum(np.asarray(cv.best.status), np.asarray(cv.best_1se.status))
        outcome.warn(status if status.any() else refits, "points" if status.any() else "chosen fits")
    return cv


def cv_loss[FitType: Fit](
    model: Model[FitType],
    X: Any,
    y: Any,
    *,
    folds: Any = 10,
    loss: Any = None,
    key: Any = None,
    weights: Any = None,
    offset: Any = None,
    tol: Any = None,
    max_steps: int | None = None,
    max_memory: Any = None,
    solver: Solver | None = None,
    context: Mapping[str, Any] | None = None,
) -> Array:
    """The mean held-out loss at the model's own settings. It is differentiable in them and in the data.

    Args:
        model: What to fit, such as `jr.Lasso(0.1)`.
        X: The predictors, `(n, p)` or `(n,)`: an array, a frame or a SciPy sparse matrix. It may also be a formula.
        y: The response: `(n,)`, `(n, targets)` or a `Survival`. After a formula, it is the frame.
        folds: A count, a label for each row, a column's name, "loo", a scikit-learn splitter, its splits, or `Folds`.
        loss: By default the family's deviance. Otherwise "mse", "mae", "misclassification", "auc", "concordance", or a
            function `(y, prediction, weights) -> number`.
        key: A JAX key or an integer, which shuffles the rows for a count of folds.
        weights: `(n,)`, or a column's name. A row of weight 0 is deleted.
        offset: `(n,)`, or a column's name. It is added to the linear predictor.
        tol: The violation of the optimality conditions that is allowed, as a share of the null model's gradient.
        max_steps: The most steps that an iterative solver may take for one fit.
        max_memory: The memory to work within, in bytes or as a size such as "2GB".
        solver: One of `jr.solvers`, in place of the automatic choice.
        context: Functions and constants that a formula may name.

    Returns:
        One number, or one for each target.

    References:
        Bertrand and others (2022), "Implicit differentiation for fast hyperparameter selection in non-smooth convex
        learning".

    Examples:
        >>> slope = jax.grad(lambda lam: jr.cv_loss(jr.Lasso(lam), X, y))
        >>> bool(slope(0.5) > 0)
        True
    """
    arguments = Arguments(X, y, weights, offset, tol, max_steps, max_memory, solver).validating(folds, key, loss)
    outcome = _execute(run.cv_loss, model, arguments, context)
    value, status = outcome.result
    outcome.require(status, "a fold's fit")
    return value


def _execute[Result](
    body: Callable[..., Result], model: Model, arguments: Arguments, context: Mapping[str, Any] | None
) -> Outcome[Result]:
    call = resolve(model, arguments, context)
    result, caller = execute(body, call.model, call.arguments)
    return Outcome(call.with_formula(result), caller)
