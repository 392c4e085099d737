"""Tune a model's continuous settings by the gradient of its cross-validation loss."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxreg.core.boundary import copy_host_arrays
from jaxreg.core.tree import is_traced, namespace
from jaxreg.data import frames
from jaxreg.data.convert import as_labels, as_matrix, per_row, whole_number
from jaxreg.engine import tuner
from jaxreg.engine.arguments import Arguments
from jaxreg.engine.call import execute
from jaxreg.formula.call import resolve
from jaxreg.models.base import Model
from jaxreg.models.problem import Settings
from jaxreg.results.cross_validation import CrossValidation
from jaxreg.results.fit import Fit
from jaxreg.results.tuned import Tuned
from jaxreg.scores import STEP_LOSS, moves_in_steps
from jaxreg.solvers import Solver
from jaxreg.verbs import cross_validate, fit

_MANY = 20  # an array with more free entries than this can overfit the folds
_SPARSER = 3.0  # times the best lam, under the weakest prior


def tune[FitType: Fit](
    model: Model[FitType],
    X: Any,
    y: Any,
    *,
    params: Any = None,
    folds: Any = 10,
    loss: Any = None,
    key: Any = None,
    optimizer: Any = None,
    blocks: Any = None,
    max_updates: int = 200,
    weights: Any = None,
    offset: Any = None,
    tol: Any = None,
    max_steps: int | None = None,
    max_memory: Any = None,
    solver: Solver | None = None,
    context: Mapping[str, Any] | None = None,
) -> Tuned[FitType]:
    """Lower `cv_loss` by gradient, in some of a model's settings.

    The first setting starts from the best point of the default grid, or from its own value if that is better. The
    default optimiser keeps a long array of factors from fitting the noise in the folds by a prior, whose strength is
    chosen by nested cross-validation.

    Args:
        model: What to fit, such as `jr.Lasso(0.1)`.
        X: The predictors, `(n, p)` or `(n,)`: an array, a frame or a SciPy sparse matrix. It may also be a formula.
        y: The response: `(n,)`, `(n, targets)` or a `Survival`. After a formula, it is the frame.
        params: The names of the settings to move, which may be arrays; by default the model's first.
        folds: A count, a label for each row, a column's name, "loo", a scikit-learn splitter, its splits, or `Folds`.
        loss: As in `cross_validate`, but it must be smooth.
        key: A JAX key or an integer, which shuffles the rows for a count of folds.
        optimizer: Any optax optimiser, in place of L-BFGS. It sees one flat vector, which is logarithmic for settings
            with no upper end.
        blocks: A label for each column. Entries of a per-column setting that share a label move together.
        max_updates: The most evaluations of the loss in the search.
        weights: `(n,)`, or a column's name. A row of weight 0 is deleted.
        offset: `(n,)`, or a column's name. It is added to the linear predictor.
        tol: The violation of the optimality conditions that is allowed, as a share of the null model's gradient.
        max_steps: The most steps that an iterative solver may take for one fit.
        max_memory: The memory to work within, in bytes or as a size such as "2GB".
        solver: One of `jr.solvers`, in place of the automatic choice.
        context: Functions and constants that a formula may name.

    Returns:
        A `Tuned`, with the best `model`, its `fit` on all rows, its `loss` and the `history`.

    References:
        Pedregosa (2016), "Hyperparameter optimization with approximate gradient".

    Examples:
        >>> tuned = jr.tune(jr.ElasticNet(), X, y, params=("lam", "l1_ratio"), folds=5)
        >>> bool(tuned.loss <= tuned.history[0]), bool(0 <= tuned.model.l1_ratio <= 1)
        (True, True)
    """
    arguments = Arguments(X, y, weights, offset, tol, max_steps, max_memory, solver).validating(folds, key, loss)
    call = resolve(model, arguments, context)
    arguments = call.arguments
    X, y, weights, offset = arguments.X, arguments.y, arguments.weights, arguments.offset
    model = call.model.with_column_names(frames.column_names(X))
    names, (n, p) = _names(model, params), as_matrix(X).shape
    if moves_in_steps(loss, model.family, n):
        raise ValueError(STEP_LOSS)
    max_updates = whole_number(max_updates, "max_updates", 2)
    common = {"offset": offset, "tol": tol, "max_steps": max_steps, "max_memory": max_memory, "solver": solver}
    model, first = model.unset(), str(model.path_param)
    model = model._with(**{name: model.in_effect(name, p) for name in names})
    follows = _blocks(model, names, blocks, p)
    counts = {name: int(labels.max()) + 1 for name, labels in follows.items() if labels is not None}
    sizes = {name: counts.get(name, np.size(getattr(model, name))) for name in names if model.ranges()[name].per}
    regularised = tuple(name for name, size in sizes.items() if optimizer is None and size > _MANY and name != first)

    second_start: Settings = {}
    unset = all(getattr(model, name) is None for name in (first, *model.alternatives))
    if first in names or (unset and not model.optional) or model.default_axes():
        cv = cross_validate(model, X, y, folds=arguments.folds, loss=loss, key=key, weights=weights, keep=(), **common)
        model, second_start = _starts(model, cv, bool(regularised))
        names = tuple(dict.fromkeys((first, *names))) if regularised else names
    if missing := [name for name in names if getattr(model, name) is None]:
        raise ValueError(f"give {missing[0]} a value to start tuning from")

    shapes = tuple((name, (counts[name],) if name in counts else np.shape(getattr(model, name))) for name in names)
    search = tuner.Search(follows, second_start, shapes, regularised, optimizer, max_updates)
    outcome = execute(tuner.tune, model, arguments._replace(tuned=names), search)
    settings, value, status, history, count, used = outcome.result
    outcome.require(status, "a fold's fit")
    tuned, used = model._with(**settings), used[:n]
    if is_traced(used) or not used.all():
        weights = np.ones(n, bool) if weights is None else per_row(weights, "weights", n)
        weights = namespace(used, weights).where(used, weights, 0)
    refit = call.with_formula(fit(tuned, X, y, weights=weights, **common))
    return Tuned(
        copy_host_arrays(tuned), refit, value, history if outcome.caller.boundary.traced else history[: int(count)]
    )


def _names(model: Model, params: Any) -> tuple[str, ...]:
    ranges = model.ranges()
    if params is None or isinstance(params, str):
        params = [model.path_param if params is None else params]
    names = tuple(dict.fromkeys(params))
    smooth = [name for name, within in ranges.items() if not within.fixed and within.low > -np.inf]
    for name in names or (None,):
        if name not in smooth:
            discrete = f"{name} is discrete, so use cross_validate; " if name in ranges and ranges[name].fixed else ""
            raise ValueError(
                f"{discrete}params of {type(model).__name__} may name {', '.join(smooth) or 'nothing'}; got {name!r}"
            )
        value, least = getattr(model, name), ranges[name].tuned_above
        if value is not None and not is_traced(value) and np.any(value < np.floor(least)):
            raise ValueError(f"{name} has a derivative only above {np.floor(least):g}; start it there")
    return names


def _blocks(model: Model, names: tuple[str, ...], blocks: Any, p: int) -> dict[str, Any]:
    """For each setting, the block of each of its entries, or None if they move alone."""
    if blocks is None:
        return dict.fromkeys(names)
    tied, labels = [name for name in names if model.ranges()[name].per == "column"], as_labels(blocks, "blocks")[1]
    if not tied:
        raise ValueError("blocks ties entries of a per-column setting, such as penalty_factor; name one in params")
    if len(labels) != p:
        raise ValueError(f"blocks must have one label for each of the {p} columns of X; got {len(labels)}")
    return dict.fromkeys(names) | dict.fromkeys(tied, labels.astype(np.int32))


def _starts(model: Model, cv: CrossValidation, regularised: bool) -> tuple[Model, Settings]:
    """The model to start from, and any second value of its first setting to try."""
    first = str(model.path_param)
    model = model._with(**{name: cv.best.settings[name] for name in model.default_axes()})
    best, own = cv.best.settings[first], getattr(model, first)
    from_grid = model.unset(first).with_params({first: best})
    if regularised:
        # Many factors are eased from a sparser model, where the columns that only fit noise are out and stay out.
        return from_grid, {first: namespace(best).maximum(cv.best_1se.settings[first], _SPARSER * best)}
    if own is not None and (is_traced(own) or np.all(own > 0)):
        return model._with(**{first: own + 0 * best}), {first: best}
    return from_grid, {}
