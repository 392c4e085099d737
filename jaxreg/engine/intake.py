"""Turn a verb's arguments into a job."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxreg.core import sharding
from jaxreg.core.boundary import Boundary, is_traced
from jaxreg.core.tree import Array
from jaxreg.data import frames
from jaxreg.data.centring import Staged, is_compact
from jaxreg.data.convert import data_type, is_sparse
from jaxreg.engine import chunks
from jaxreg.engine.arguments import (
    Rows,
    cast_settings,
    check_model,
    checked_accuracy,
    checked_keep,
    checked_solver,
    checked_start,
)
from jaxreg.engine.grid import Grid
from jaxreg.engine.job import Job, Plan
from jaxreg.engine.scores import find_score
from jaxreg.engine.splits import Cut, Splits, make_splits
from jaxreg.folds import Folds
from jaxreg.models.base import Model
from jaxreg.models.problem import Sizes
from jaxreg.results.fit import Fit, Form

NOT_SWEPT = object()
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
    again: Callable[..., "Call"]  # the same call for a given model, in float64 if `double=True`


def intake(
    model: Model,
    X: Any,
    y: Any,
    weights: Any,
    offset: Any,
    tol: Any,
    max_steps: Any,
    max_memory: Any,
    solver: Any,
    *,
    grid: Any = NOT_SWEPT,
    validation: Validation | None = None,
    init: Fit | None = None,
    double: bool = False,
) -> Call:
    check_model(model)
    rows, classes = Rows.of(model, X, y, weights, offset)
    (n, p), target_axis, folds = rows.X.shape, rows.y.shape[1:], validation and validation.folds
    names = frames.column_names(X)
    frames.check_distinct(names or (), "X")
    frames.check_aligned(X=X, y=y, weights=weights, offset=offset, folds=folds)
    start = checked_start(init, p, target_axis)
    types = data_type(X, rows.X) + (data_type(y, rows.y) if rows.event is None else [])
    boundary = Boundary.of(
        [np.dtype(np.float64)] if double else types, (model, rows, tol, start, _arrays_in(grid, validation))
    )

    model = cast_settings(model.freed(), boundary, target_axis)
    sweep = None if grid is NOT_SWEPT else Grid.of(grid, model, n, p, boundary)
    given = model if sweep is None else model.freed(*sweep.names)
    model = given if sweep is None else sweep.stand_in(given, boundary.dtype)
    model.check(n, p)

    max_memory = None if max_memory is None else chunks.parse_bytes(max_memory)
    cut = _cut(rows.X, validation, max_memory, boundary)
    live = typical = np.ones(n, bool) if rows.weights is None else rows.weights != 0
    splits = None
    if validation is not None:
        splits = make_splits(folds, validation.key, n, cut, X, y, model.leaves_out_cheaply(p))
        # With the origin among the first fold's training rows, later rows cannot change an earlier window's rounding.
        live, typical = live & splits.used(), live & splits.trained_first()
        if isinstance(folds, int | np.integer) and not is_traced(live) and 0 < live.sum() < folds:
            raise ValueError(f"folds must be at most the {live.sum()} rows of positive weight; got {folds}")
        if splits.train.dtype != bool or splits.test.dtype != bool:
            splits = splits._with(train=boundary.cast(splits.train), test=boundary.cast(splits.test))
    accuracy, plan = (
        checked_accuracy(tol, max_steps, sweep, boundary),
        _plan(rows, cut, splits, sweep, validation, boundary),
    )
    plan = plan._replace(sizes=plan.sizes._replace(precise=accuracy.precise, solver=checked_solver(solver)))
    if solver is not None and not model.iterates(plan.sizes):
        raise ValueError(f"{type(model).__name__} is fitted by a direct method here, so leave solver out")
    plan = _chunked(plan, model, splits, max_memory, boundary)

    def cast(values: Array | None) -> Array | None:
        return None if values is None else boundary.cast(values)

    job = Job(
        model=model,
        X=Staged.of_matrix(rows.X, live, typical if model.centres else None, boundary),
        y=Staged.of(rows.y, live, typical if model.centres_y else None, boundary),
        event=cast(rows.event),
        weights=cast(rows.weights),
        offset=cast(rows.offset),
        splits=splits,
        grid=sweep,
        accuracy=accuracy,
        start=cast(start),
        plan=plan,
    )
    form = Form(False, bool(target_axis), offset is not None, names, classes, rows.event is not None and y.in_days)
    arguments = dict(X=X, y=y, weights=weights, offset=offset, tol=tol, max_steps=max_steps, max_memory=max_memory)
    again = partial(intake, **arguments, solver=solver, grid=grid, validation=validation, init=init)
    return Call(job, boundary, given, form, again)


def _arrays_in(grid: Any, validation: Validation | None) -> list[Any]:
    """Those that decide whether results are JAX arrays. Labels do not, nor does a key unless it is traced."""
    arrays = list(grid.values()) if isinstance(grid, dict) else [grid]
    if validation is None:
        return arrays
    folds, key = validation.folds, validation.key
    return [*arrays, isinstance(folds, Folds) and folds, is_traced(key) and key]


def _cut(X: Array, validation: Validation | None, max_memory: float | None, boundary: Boundary) -> Cut:
    """A sharded X is cut by device alone, unless a traced shuffle hides which device holds each fold's rows."""
    shards, (n, p) = sharding.shards(X, 0), X.shape
    if shards == 1:
        return Cut(chunks.rows_per_chunk(p, boundary.dtype.itemsize, max_memory), 1)
    return Cut(n, 1 if validation and validation.key is not None and boundary.traced else shards)


def _plan(
    rows: Rows, cut: Cut, splits: Splits | None, sweep: Grid | None, validation: Validation | None, boundary: Boundary
) -> Plan:
    (n, p), itemsize, several = rows.X.shape, boundary.dtype.itemsize, rows.y.ndim == 2
    sets, targets = len(splits or ()) + (splits is None or sweep is not None), rows.y.shape[1] if several else 1
    points = sweep.size if sweep else 1
    sizes = Sizes(n, p, sets, points, targets, itemsize, _bytes(rows.X, itemsize), is_sparse(rows.X))
    sizes = sizes._replace(traced=boundary.traced)
    keep = checked_keep(validation.keep, targets > 1) if validation else ("path",) * bool(sweep)
    loss = validation and validation.loss
    x_epsilon = 0.0 if rows.X.dtype.kind in "biu" else float(jnp.finfo(rows.X.dtype).eps)
    return Plan(sizes, None, cut.rows, several, loss, keep, cut.shards, sharding.shards(rows.y, 1), x_epsilon)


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
