"""Turn a verb's arguments into a job: check their shapes, plan the work, and centre and pad the data."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core import sharding
from jaxreg.core.boundary import Boundary
from jaxreg.core.padding import resized, size_class
from jaxreg.core.tree import Array, is_traced, namespace
from jaxreg.data import frames
from jaxreg.data.centring import centre_on_host, is_centred_on_device, is_compact, pack, split
from jaxreg.data.convert import as_matrix, data_type, is_sparse, per_row
from jaxreg.data.dataset import Dataset
from jaxreg.data.matrix import Matrix, RowSharded
from jaxreg.data.splits import Splits
from jaxreg.engine import planning
from jaxreg.engine.arguments import (
    Arguments,
    cast_settings,
    check_model,
    checked_accuracy,
    checked_keep,
    checked_solver,
    checked_start,
)
from jaxreg.engine.grid import Grid
from jaxreg.engine.job import Job
from jaxreg.engine.make_splits import Layout, lay_out, read_folds
from jaxreg.models.base import Model
from jaxreg.models.problem import SETS_AT_ONCE, Plan
from jaxreg.results.fit import FitMetadata
from jaxreg.scores import find_score


class Caller(NamedTuple):
    """What a job's results need on their way back."""

    boundary: Boundary
    model: Model  # without padding, or any value of a swept setting
    metadata: FitMetadata
    shape: tuple[int, int]  # of X


def make_job(model: Model, arguments: Arguments) -> tuple[Job, Caller]:
    check_model(model)
    X = as_matrix(arguments.X)
    n, p = X.shape
    if not n or (not p and model.needs_columns):
        raise ValueError(f"X must have at least one row and one column; got shape {X.shape}")
    X = X if p else np.zeros((n, 1), X.dtype)  # a column of padding
    response = model.family.read(arguments.y, n)
    y, has_outputs = response.y, model.family.has_outputs
    target_axis = () if has_outputs else y.shape[1:]
    weights = np.ones(n, bool) if arguments.weights is None else per_row(arguments.weights, "weights", n)
    offset = None if arguments.offset is None else per_row(arguments.offset, "offset", n, y.shape)
    if has_outputs and offset is not None and offset.ndim == 1:
        offset = namespace(offset).broadcast_to(offset[:, None], y.shape)
    names, start = frames.column_names(arguments.X), checked_start(arguments.init, p, y.shape[1:], has_outputs)
    frames.check_distinct(names or (), "X")
    frames.check_aligned(
        X=arguments.X,
        y=arguments.y,
        weights=arguments.weights,
        offset=arguments.offset,
        folds=arguments.folds,
        clusters=model,
    )

    types = [np.dtype(np.float64)] if arguments.second_try else data_type(arguments.X, X) + response.data_types
    boundary = Boundary.of(types, (model, X, y, weights, offset, start, arguments.arrays()))
    budget = planning.Budget.of(arguments.max_memory, boundary)
    if budget.is_given:
        boundary = boundary._replace(device=boundary.device.within(budget.bytes))
    centred_later = is_centred_on_device(X, boundary, budget.bytes)
    X = X if centred_later else boundary.fetch(X)
    y, weights, offset = boundary.fetch((y, weights, offset))
    model = cast_settings(model.unset().with_column_names(names), boundary, target_axis)
    grid = Grid.of(arguments.grid, model, n, p, boundary) if arguments.sweeps else Grid.empty()
    model = model.unset(*grid.names)
    stand_in = grid.stand_in(model, boundary.dtype)
    stand_in.check(n, p)

    accuracy = checked_accuracy(arguments.tol, arguments.max_steps, grid, boundary)
    score = find_score(arguments.loss, model.family)
    keep = checked_keep(arguments.keep, target_axis > (1,))
    plan, splits = _plan(stand_in, arguments, X, y, grid, bool(accuracy.precise), boundary, budget)
    if arguments.sweeps and arguments.grid is None:  # the counts that are compiled in follow the padded sizes
        longest = Grid.of(None, model, plan.n, plan.p, boundary)
        stand_in, plan = (
            longest.stand_in(model, boundary.dtype),
            plan._replace(points=max(plan.points, longest.size // plan.repeats)),
        )
    plan = _chunked(plan, stand_in, splits, score.all_rows, keep, budget)
    data, uncentred = _dataset(stand_in, X, centred_later, y, weights, offset, splits, plan, boundary)
    if (
        isinstance(arguments.folds, int | np.integer)
        and not is_traced(live := data.live)
        and 0 < live.sum() < arguments.folds
    ):
        raise ValueError(f"folds must be at most the {live.sum()} rows of positive weight; got {arguments.folds}")

    start = None if start is None else resized(boundary.cast(start), plan.p)
    job = Job(stand_in.padded_to(plan.n, plan.p), data, grid, accuracy, start, plan, score, keep, uncentred)
    metadata = FitMetadata(
        False, bool(target_axis), offset is not None, names, response.classes, response.in_days, response.strata
    )
    metadata = metadata._replace(outputs=frames.column_names(arguments.y)) if has_outputs else metadata
    return job, Caller(boundary, model, metadata, (n, p))


def _plan(
    model: Model,
    arguments: Arguments,
    X: Array,
    y: Any,
    grid: Grid,
    precise: bool,
    boundary: Boundary,
    budget: planning.Budget,
) -> tuple[Plan, Splits]:
    """The padded sizes, and the folds laid out for them."""
    (n, p), itemsize = X.shape, boundary.dtype.itemsize
    row_by_row = isinstance(arguments.folds, str) and arguments.folds == "loo" and arguments.key is None and n > 1
    # Where the formula fails, `execute` must see that it has, and refit.
    by_leverage = not (boundary.traced or arguments.tuned or is_sparse(X))
    by_leverage &= model.leaves_out_by_leverage(arguments.weights is not None)
    row_by_row &= by_leverage or model.leaves_out_cheaply(p)
    cells = None
    if arguments.validates and not row_by_row:
        cells = read_folds(arguments.folds, arguments.key, arguments.X, arguments.y, n, boundary)
    with_all_rows = arguments.sweeps or not arguments.validates
    sets, targets = (len(cells.train) if cells else row_by_row) + with_all_rows, y.shape[1] if len(y.shape) == 2 else 1
    targets, outputs = (1, targets) if model.family.has_outputs else (targets, 1)
    plan = Plan(
        n=n,
        p=p,
        sets=sets if sets <= SETS_AT_ONCE else size_class(sets, 2),  # groups need not follow the exact count
        points=size_class(grid.size // grid.repeats(model)),
        repeats=grid.repeats(model),
        targets=size_class(targets) if boundary.in_python else targets,
        itemsize=itemsize,
        x_bytes=_bytes(X, itemsize),
        sparse=is_sparse(X),
        solver=checked_solver(arguments.solver),
        precise=precise,
        sweeps=arguments.sweeps,
        traced=boundary.traced,
        first_try=not (boundary.traced or arguments.tuned or arguments.second_try),
        device=boundary.device,
        outputs=outputs,
        row_shards=sharding.shards(X, 0),
        target_shards=1 if model.family.has_outputs else sharding.shards(y, 1),
    )
    model.check_plan(plan)
    if arguments.solver is not None and not model.iterates(plan):
        raise ValueError(f"{type(model).__name__} is fitted by a direct method here, so leave solver out")
    if boundary.in_python and not callable(arguments.loss):  # the caller's own loss sees all rows
        pads_columns = model.pads_columns and not any(model.ranges()[name].per for name in arguments.tuned)
        plan = planning.padded(plan, model, pads_columns, budget.is_given)

    limit = plan.n if plan.row_shards > 1 else planning.rows_per_chunk(plan, budget)
    splits = Splits.without_folds(plan.n, limit)
    if cells:
        # A traced shuffle hides which device holds each fold's rows.
        splits = lay_out(cells, Layout(plan.n, limit, plan.row_shards if cells.order is None else 1))
    elif row_by_row:
        splits = splits._with(train=np.ones((1, 1), bool), test=np.ones((1, 1), bool), row_by_row=True)
    if splits.train.dtype != bool or splits.test.dtype != bool:
        splits = splits._with(train=boundary.cast(splits.train), test=boundary.cast(splits.test))
    return plan, splits._with(with_all_rows=with_all_rows)


def _chunked(
    plan: Plan, model: Model, splits: Splits, all_rows: bool, keep: tuple[str, ...], budget: planning.Budget
) -> Plan:
    kept_rows, folds = plan.n * plan.outputs * ("predictions" in keep), plan.n if splits.row_by_row else plan.sets
    scored = 0 if not len(splits) else plan.n if all_rows or splits.test_rows is None else splits.test_rows.shape[1]
    points = plan.points * plan.repeats
    returned = (2 + points * ("path" in keep)) * model.cost(plan).per_fit + points * (folds + kept_rows)
    if plan.traced:  # the weights of the folds are then held whole
        returned += 2 * splits.train.size / plan.itemsize / plan.targets
    return planning.chunked(plan, model, (scored * plan.outputs + kept_rows) * plan.repeats, returned, budget)


def _bytes(values: Any, itemsize: int) -> int:
    if is_sparse(values):  # rounded up, because it is compiled in
        return size_class(int(values.nnz) + values.shape[1], 2) * (itemsize + 4)
    return int(values.size * (1 if is_compact(values) else itemsize))


def _dataset(
    model: Model,
    X: Array,
    centred_later: bool,
    y: Any,
    weights: Array,
    offset: Array | None,
    splits: Splits,
    plan: Plan,
    boundary: Boundary,
) -> tuple[Dataset, tuple[str, ...]]:
    """The dataset, and the names of its arrays that the host could not centre."""
    family, shape = model.family, (plan.n, plan.p)

    def padded(values: Array) -> Array:
        return resized(boundary.cast(values), plan.n)

    weights = padded(weights)
    live = (weights != 0) & splits.used()
    # With the origin among the first fold's training rows, later rows cannot change an earlier window's rounding.
    typical = live & splits.trained_first()
    values = family.values(y)
    uncentred = [name for name, a in (("X", X), ("y", values)) if isinstance(a, jax.Array) or is_traced(live)]
    if centred_later:
        matrix, origin, uncentred = Matrix(X), np.zeros((2, plan.p), boundary.dtype), ["X"]
    elif packed := pack(X, shape, live, typical if model.centres else None, boundary):
        matrix, origin = packed[0], namespace(packed[1]).stack(split(packed[1], boundary.dtype))
        uncentred = [name for name in uncentred if name != "X"]
    else:
        centred, origin = centre_on_host(X, shape, live, typical if model.centres else None, boundary)
        matrix = RowSharded(centred, plan.row_shards) if plan.row_shards > 1 else Matrix(centred)
    y_shape = (plan.n, *values.shape[1:])
    values, y_origin = centre_on_host(values, y_shape, live, typical if model.centres_y else None, boundary)
    data = Dataset(
        X=matrix,
        origin=origin,
        x_epsilon=boundary.cast(0 if X.dtype.kind in "biu" else jnp.finfo(X.dtype).eps),
        n_columns=boundary.cast(X.shape[1]),
        y=jax.tree.map(padded, family.with_values(y, values)),
        y_origin=y_origin,
        offset=None if offset is None else padded(offset),
        weights=weights,
        weight_scale=boundary.cast(1),
        splits=splits,
        status=np.zeros(() if family.has_outputs else values.shape[1:], np.int8),
    )
    return data, tuple(uncentred)
