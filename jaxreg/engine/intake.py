"""Check a verb's arguments, and turn them into a job."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.core import sharding
from jaxreg.core.boundary import Boundary, is_traced, namespace
from jaxreg.core.tree import Array
from jaxreg.data import frames
from jaxreg.data.centring import Staged, is_compact
from jaxreg.data.convert import as_array, as_labels, as_matrix, data_type, is_numeric, is_sparse, per_row
from jaxreg.data.dataset import Survival
from jaxreg.engine import chunks
from jaxreg.engine.grid import Grid
from jaxreg.engine.job import Job, Plan, centres_y
from jaxreg.engine.scores import find_score
from jaxreg.engine.splits import Cut, Splits, make_splits
from jaxreg.families import Binomial, Cox
from jaxreg.folds import Folds
from jaxreg.models.base import Model
from jaxreg.models.problem import Sizes
from jaxreg.results.fit import Fit, Form
from jaxreg.solvers.accuracy import DEFAULT_MAX_STEPS, PRECISE_BELOW, Accuracy

NOT_SWEPT = object()
_KEEPABLE = ("path", "predictions")
_WATCHED_OPERATIONS = 1e12


class Validation(NamedTuple):
    """The arguments that only the cross-validating verbs take."""

    folds: Any
    key: Any
    loss: Any
    keep: Any = ()


class Call(NamedTuple):
    job: Job
    boundary: Boundary
    given: Model  # the model as results report it
    form: Form


def intake(
    model: Model,
    X: Any,
    y: Any,
    weights: Any,
    offset: Any,
    tol: Any,
    max_steps: Any,
    max_memory: Any,
    *,
    grid: Any = NOT_SWEPT,
    validation: Validation | None = None,
    init: Fit | None = None,
) -> Call:
    if not isinstance(model, Model):
        raise TypeError(f"model must be a jaxreg model, such as jr.Lasso(0.1); got {model!r}")
    values = as_matrix(X)
    n, p = values.shape
    if not n or not p:
        raise ValueError(f"X must have at least one row and one column; got shape {values.shape}")
    response, event, classes = _response(y, model, n)
    wide = [response.shape] if response.ndim == 2 else []
    targets = response.shape[1] if wide else 1
    weights = None if weights is None else per_row(weights, "weights", n)
    offset = None if offset is None else per_row(offset, "offset", n, *wide)
    frames.check_aligned(X, y=y, weights=weights, offset=offset, folds=validation and validation.folds)
    start = _start(init, p, response.shape[1:])
    folds = validation and validation.folds
    arguments = (
        model,
        values,
        response,
        event,
        weights,
        offset,
        tol,
        start,
        folds if isinstance(folds, Folds) else None,
    )
    swept_values = list(grid.values()) if isinstance(grid, dict) else [grid]
    boundary = Boundary.of(
        data_type(X, values) + ([] if event is not None else data_type(y, response)),
        (arguments, swept_values, validation and is_traced(validation.key) and validation.key),
    )

    model = _cast_settings(model.freed(), boundary, response.shape[1:])
    sweep = None if grid is NOT_SWEPT else Grid.of(grid, model, n, p, boundary)
    given = model if sweep is None else model.freed(*sweep.names)
    model = given if sweep is None else sweep.stand_in(given, boundary.dtype)
    model.check(n, p)

    max_memory = None if max_memory is None else chunks.parse_bytes(max_memory)
    row_shards, target_shards = sharding.shards(values, 0), sharding.shards(response, 1)
    row_limit = n if row_shards > 1 else chunks.rows_per_chunk(p, boundary.dtype.itemsize, max_memory)
    row_shards = 1 if validation and validation.key is not None and boundary.traced else row_shards
    live = np.ones(n, bool) if weights is None else weights != 0
    splits, loss = None, None
    keep: tuple[str, ...] = ("path",) if sweep else ()
    if validation is not None:
        splits, loss = (
            make_splits(folds, validation.key, n, Cut(row_limit, row_shards), X, y, model.leaves_out_cheaply(p)),
            validation.loss,
        )
        keep = _keep(validation.keep, bool(wide) and targets > 1)
        live = live & splits.used()
        if isinstance(folds, int | np.integer) and not is_traced(live) and 0 < live.sum() < folds:
            raise ValueError(f"folds must be at most the {live.sum()} rows of positive weight; got {folds}")
        if splits.train.dtype != bool or splits.test.dtype != bool:
            splits = splits._with(train=boundary.cast(splits.train), test=boundary.cast(splits.test))

    k, points, itemsize = len(splits or ()), sweep.size if sweep else 1, boundary.dtype.itemsize
    sets = k + (splits is None or sweep is not None)
    sizes = Sizes(n, p, sets, points, targets, itemsize, _bytes(values, itemsize), is_sparse(values))
    plan = Plan(sizes, None, row_limit, bool(wide), loss, keep, row_shards, target_shards)
    plan = _chunked(plan, model, splits, max_memory, boundary)

    job = Job(
        model,
        Staged.of_matrix(values, live, model.centres, boundary),
        Staged.of(response, live, centres_y(model), boundary),
        None if event is None else boundary.cast(event),
        None if weights is None else boundary.cast(weights),
        None if offset is None else boundary.cast(offset),
        splits,
        sweep,
        _accuracy(tol, max_steps, sweep, boundary),
        None if start is None else boundary.cast(start),
        plan,
    )
    return Call(job, boundary, given, Form(False, bool(wide), offset is not None, frames.column_names(X), classes))


def _chunked(plan: Plan, model: Model, splits: Splits | None, max_memory: float | None, boundary: Boundary) -> Plan:
    sizes, cost, k = plan.sizes, model.cost(plan.sizes), len(splits or ())
    kept_rows, scored = sizes.n * ("predictions" in plan.keep), 0
    if splits is not None:
        all_rows = find_score(plan.loss, model.response).all_rows or splits.test_rows is None
        scored = sizes.n if all_rows else splits.test_rows.shape[1]
    returned = (2 + sizes.points * ("path" in plan.keep)) * cost.per_fit + sizes.points * (k + kept_rows)
    held = sizes.x_bytes / plan.row_shards + (sizes.n + returned) * sizes.targets * sizes.itemsize / plan.target_shards
    on_one_device = plan.row_shards * plan.target_shards == 1
    return plan._replace(
        chunking=chunks.plan(cost, sizes, k, scored + kept_rows, held, max_memory),
        watched=not boundary.traced and on_one_device and cost.operations > _WATCHED_OPERATIONS,
    )


def _bytes(values: Array, itemsize: int) -> int:
    if is_sparse(values):  # rounded up, because it is compiled in
        return int(2 ** (np.ceil(2 * np.log2(values.nnz + values.shape[1])) / 2)) * (itemsize + 4)
    return values.size * (1 if is_compact(values) else itemsize)


def _response(y: Any, model: Model, n: int) -> tuple[Array, Array | None, tuple[Any, Any] | None]:
    """y or its times, its events, and its two classes if it was given as labels."""
    if isinstance(y, Survival) != isinstance(model.response, Cox):
        raise TypeError('y must be jr.Survival(time, event) for family="cox", and for no other')
    if isinstance(y, Survival):
        return per_row(y.time, "y.time", n), per_row(y.event, "y.event", n), None
    classes = None
    if isinstance(model.response, Binomial) and not any(map(is_traced, jax.tree.leaves(y))) and np.ndim(y) == 1:
        y, classes = _two_labels(y)
    values = as_array(y, "y")
    if values.ndim not in (1, 2) or len(values) != n or not values.size:
        raise ValueError(f"y must have shape ({n},) or ({n}, targets), to match the rows of X; got {values.shape}")
    return values, None, classes


def _two_labels(y: Any) -> tuple[Any, tuple[Any, Any] | None]:
    """Any two labels become 0 and 1, in sorted order."""
    xp = namespace(y)
    labels = xp.asarray(y)
    if is_numeric(labels):
        known = xp.isfinite(labels)
        low, high = xp.where(known, labels, np.inf).min(), xp.where(known, labels, -np.inf).max()
        if (low >= 0 and high <= 1) or low >= high or (known & (labels != low) & (labels != high)).any():
            return labels, None
        return xp.where(known, labels == high, labels), (low.item(), high.item())
    distinct, codes = as_labels(labels, "y")
    if len(distinct) != 2:
        raise ValueError(
            f"y must hold two labels for the binomial family; got {len(distinct)}: {distinct[:5].tolist()}"
        )
    return codes, tuple(distinct.tolist())


def _start(init: Fit | None, p: int, targets: tuple[int, ...]) -> Array | None:
    if init is None:
        return None
    if not isinstance(init, Fit):
        raise TypeError(
            f"init must be a Fit, such as an earlier result of jr.fit or path[i]; got {type(init).__name__}"
        )
    start = init._warm_start()
    if start is not None and start.shape not in ((p,), (p, *targets)):
        raise ValueError(f"init must be a fit to the same {p} columns and targets; its coef has shape {start.shape}")
    return start


def _cast_settings(model: Model, boundary: Boundary, targets: tuple[int, ...]) -> Model:
    def cast_float(leaf: Any) -> Any:
        if isinstance(leaf, int | float) or (hasattr(leaf, "dtype") and np.issubdtype(leaf.dtype, np.floating)):
            return boundary.cast(leaf)
        return leaf

    settings = {}
    for name, within in model.ranges().items():
        if not within.fixed and (value := getattr(model, name)) is not None:
            settings[name] = boundary.cast(value)
            if not within.per and settings[name].shape not in ((), targets):
                raise ValueError(
                    f"{name} must be one number{', or one for each target' * bool(targets)}; got shape "
                    f"{settings[name].shape}. To try several values, pass them as grid= to path or cross_validate"
                )
    return jax.tree.map(cast_float, model._with(**settings))


def _keep(keep: Any, many_targets: bool) -> tuple[str, ...]:
    if keep is None:
        return () if many_targets else ("path",)
    names = (keep,) if isinstance(keep, str) else keep
    if not isinstance(names, list | tuple | set) or not all(name in _KEEPABLE for name in names):
        raise ValueError(f'keep may name "path" and "predictions"; got {keep!r}')
    return tuple(sorted(set(names)))


def _accuracy(tol: Any, max_steps: Any, sweep: Grid | None, boundary: Boundary) -> Accuracy:
    if max_steps is not None and (not isinstance(max_steps, int | np.integer) or max_steps < 1):
        raise ValueError(f"max_steps must be a whole number of at least 1; got {max_steps!r}")
    if tol is not None and as_array(tol, "tol").ndim:
        raise ValueError(f"tol must be one number; got shape {np.shape(tol)}")
    precise = sweep is None or (tol is not None and (is_traced(tol) or float(tol) < PRECISE_BELOW))
    lam = None if sweep is None else sweep.given.get("lam")
    if tol is None and lam is not None and not is_traced(lam):
        precise = bool(lam.min() <= PRECISE_BELOW * lam.max())
    steps = np.int32(min(max_steps or DEFAULT_MAX_STEPS, 2**30))
    return Accuracy(None if tol is None else boundary.cast(tol), steps, np.False_, precise, relaxed=not precise)
