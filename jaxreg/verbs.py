"""Fit, sweep and cross-validate any model.

All verbs take `X (n, p)` or `(n,)`; `y (n,)`, `(n, targets)` or a `Survival`; `weights (n,)`, where 0 deletes
a row; `offset (n,)`; `tol`, the optimality violation allowed, as a share of the gradient at the null model;
`max_steps` of an iterative solver; `solver`, one of `jr.solvers`, in place of the automatic choice; and
`max_memory`, in bytes or as "2GB", to work within.

A formula may take the place of X, and a frame that of y. `weights`, `offset` and `folds` may then name a column,
`context` supplies further names to the formula, and the methods of a fit take a frame.
"""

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
    """Fit `model` at its own settings, to the precision of the data. `init` is an earlier fit to start from.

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
    """Fit `model` at each point of `grid`: values of its first setting, a count, or a dict of either by name.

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
    """Score every point of `grid` on held-out rows, and refit the two chosen ones on all rows.

    `folds` is a count (shuffled by `key`), a label for each row, "loo", a scikit-learn splitter, its splits,
    or `Folds`.
    `loss` is the family's deviance, "mse", "mae", "misclassification", "auc", "concordance", or a function
    `(y, prediction, weights) -> number`. `keep` names the large results to hold: "path" and "predictions".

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
    """The mean held-out loss at the model's own settings: one number, differentiable in them and in the data.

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
