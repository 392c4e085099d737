"""Fit, sweep and cross-validate any model.

All verbs take `X (n, p)` or `(n,)`; `y (n,)`, `(n, targets)` or a `Survival`; `weights (n,)`, where 0 deletes
a row; `offset (n,)`; `tol`, the optimality violation allowed, as a share of the gradient at the null model;
`max_steps` of an iterative solver; `solver`, one of `jr.solvers`, in place of the automatic choice; and
`max_memory`, in bytes or as "2GB", to work within.
"""

from typing import Any

from jaxreg.core.boundary import namespace
from jaxreg.core.failure import ConvergenceError, reason
from jaxreg.core.tree import Array
from jaxreg.engine import run
from jaxreg.engine.call import execute, execute_sweep, require, warn
from jaxreg.engine.intake import Validation, intake
from jaxreg.engine.splits import reusable
from jaxreg.models.base import Model
from jaxreg.results.cross_validation import CrossValidation
from jaxreg.results.fit import Fit
from jaxreg.results.path import Path
from jaxreg.solvers import Solver


def fit(
    model: Model,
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
) -> Fit:
    """Fit `model` at its own settings, to the precision of the data. `init` is an earlier fit to start from.

    >>> fit = jr.fit(jr.Lasso(0.1), X, y)
    >>> fit.coef.round(1)[:4].tolist()
    [1.9, -0.9, 0.4, 0.0]
    """
    call = intake(model, X, y, weights, offset, tol, max_steps, max_memory, solver, init=init)
    result = execute(call, run.fit)
    require(call, result.status, "the fit")
    return result


def path(
    model: Model,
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
) -> Path:
    """Fit `model` at each point of `grid`: values of its first setting, a count, or a dict of either by name.

    >>> jr.path(jr.Lasso(), X, y, grid=[3.0, 1.5, 0.1]).df.tolist()
    [0.0, 1.0, 3.0]
    """
    call = intake(model, X, y, weights, offset, tol, max_steps, max_memory, solver, grid=grid)
    result = execute_sweep(call, run.path)
    warn(call, result.status, "points")
    return result


def cross_validate(
    model: Model,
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
) -> CrossValidation:
    """Score every point of `grid` on held-out rows, and refit the two chosen ones on all rows.

    `folds` is a count (shuffled by `key`), a label for each row, "loo", a scikit-learn splitter, its splits,
    or `Folds`.
    `loss` is the family's deviance, "mse", "mae", "misclassification", "auc", "concordance", or a function
    `(y, prediction, weights) -> number`. `keep` names the large results to hold: "path" and "predictions".

    >>> cv = jr.cross_validate(jr.Lasso(), X, y, folds=5, keep="predictions")
    >>> cv.predictions.shape, cv.best.coef[:2].round().tolist()
    ((100, 200), [2.0, -1.0])
    """
    validation = Validation(reusable(folds), key, loss, keep)
    call = intake(model, X, y, weights, offset, tol, max_steps, max_memory, solver, grid=grid, validation=validation)
    cv = execute_sweep(call, run.cross_validate)
    if not call.boundary.traced:
        if not call.form.targets and cv.status.all():
            raise ConvergenceError(f"every point of the sweep of {call.given!r} failed: {reason(cv.status)}")
        refits = namespace(cv.status).maximum(cv.best.status, cv.best_1se.status)
        warn(call, cv.status if cv.status.any() else refits, "points" if cv.status.any() else "chosen fits")
    return cv


def cv_loss(
    model: Model,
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
) -> Array:
    """The mean held-out loss at the model's own settings: one number, differentiable in them and in the data.

    >>> slope = jax.grad(lambda lam: jr.cv_loss(jr.Lasso(lam), X, y))
    >>> bool(slope(0.5) > 0)
    True
    """
    validation = Validation(reusable(folds), key, loss)
    call = intake(model, X, y, weights, offset, tol, max_steps, max_memory, solver, validation=validation)
    value, status = execute(call, run.cv_loss)
    require(call, status, "a fold's fit")
    return value
