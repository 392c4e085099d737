"""The compiled body of each verb. Loops run over chunks of targets, then of folds, then of the grid."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core import progress
from jaxreg.core.failure import Status, any_fault, spoil, status_where
from jaxreg.core.flow import chunk_indices, each, even_size, if_any, scan
from jaxreg.core.linalg import divide
from jaxreg.core.tree import Array, Node, index, join
from jaxreg.data.dataset import Target
from jaxreg.data.training import at_rows
from jaxreg.engine.grid import simplicity
from jaxreg.engine.job import Job, OpenJob
from jaxreg.engine.scores import find_score, response_scale
from jaxreg.engine.selection import choose, mean_and_se
from jaxreg.engine.splits import Splits
from jaxreg.models.base import Model
from jaxreg.models.problem import Problem, Solution
from jaxreg.results.cross_validation import CrossValidation
from jaxreg.results.fit import Fit, map_fits
from jaxreg.results.path import Path

Settings = dict[str, Array]
Outcome = tuple[Any, Array]  # a result, and whether a plain call must look for a fault in the input


class _Task(NamedTuple):
    """One target's share of a job."""

    model: Model
    target: Target
    start: Array | None
    status: Array  # failed already, if the input is bad


class _Scores(Node):
    loss: Array  # (B, K)
    status: Array  # (B,)
    predictions: Array | None  # (B, n), summed with the test weights


def _for_each_target(opened: OpenJob, function: Callable[[_Task], Any]) -> Any:
    """Call `function` for each target. With several, every array that is a target's own gains a last axis."""
    job, model = opened.job, opened.job.model
    if not job.plan.several_targets:
        return function(_Task(model, opened.target, job.start, status_where(opened.invalid, Status.BAD_INPUT)))
    own_settings = {
        name: value
        for name, within in model.ranges().items()
        if not (within.per or within.fixed) and np.ndim(value := getattr(model, name))
    }

    shards, count = job.plan.target_shards, job.plan.sizes.targets
    own, shared = (opened.target, job.start), jax.tree.map(lambda a: a.ndim < 2, (opened.target, job.start))

    def of_target(own: Any, settings: Settings) -> Any:
        target, start = own
        bad = opened.invalid | any_fault(opened.target_faults(target))
        return _set_aside_common(
            function(_Task(model._with(**settings), target, start, status_where(bad, Status.BAD_INPUT)))
        )

    def of_shard(arrays: Any, settings: Settings) -> Any:
        def of_column(column: Array) -> Any:
            return of_target(
                jax.tree.map(lambda a, is_shared: a if is_shared else a[:, column], arrays, shared),
                index(settings, column),
            )

        def of_chunk(columns: Array) -> Any:
            results, common = jax.vmap(of_column)(columns) if len(columns) > 1 else index(of_column(columns[0]), None)
            return results, index(common, np.s_[:1])

        results, common = each(
            of_chunk,
            jnp.asarray(chunk_indices(count // shards, even_size(count // shards, job.plan.chunking.targets))),
        )
        return join(results, count // shards), index(common, (0, 0))

    if shards == 1:
        results, common = of_shard(own, own_settings)
    else:  # each device walks through its own targets
        arrays = jax.tree.map(lambda a, is_shared: a if is_shared else a.reshape(len(a), shards, -1), own, shared)
        axes = jax.tree.map(lambda is_shared: None if is_shared else 1, shared)
        results, common = jax.vmap(of_shard, (axes, 0))(
            arrays, {name: value.reshape(shards, -1) for name, value in own_settings.items()}
        )
        results, common = join(results, count), index(common, 0)
    return _put_back_common(jax.tree.map(lambda a: jnp.moveaxis(a, 0, -1), results), common)


def _set_aside_common(tree: Any) -> tuple[Any, list[dict[str, Any]]]:
    common: list[dict[str, Any]] = []
    map_fits(lambda fit: common.append(fit._parts()[1]), tree)
    return map_fits(lambda fit: fit._parts()[0], tree), common


def _put_back_common(tree: Any, common: list[dict[str, Any]]) -> Any:
    parts = iter(common)
    return map_fits(lambda fit: fit._with(**next(parts)), tree)


class _Poser:
    """Does the work that targets share, and then poses each one's problem."""

    def __init__(self, opened: OpenJob, splits: Splits | None, with_all_rows: bool = True) -> None:
        self.opened, self.brief = opened, opened.brief(splits)
        self.prepared = opened.job.model.prepare(opened.design, opened.training(splits, with_all_rows), self.brief)

    def __call__(self, task: _Task) -> Problem:
        return task.model.pose(self.prepared, self.opened.design, task.target, self.brief)

    def finish(self, result: Any) -> Outcome:
        fields = self.opened.job.model.attachments(self.prepared) | {"origin": self.opened.design.origin}
        return map_fits(lambda fit: fit._with(**fields), result), self.opened.flagged()


def _fits(opened: OpenJob, problem: Problem, solution: Solution, settings: Settings, status: Array) -> Fit:
    """The fits on all rows, with NaN where they failed."""
    solution = index(solution, -1)
    found = spoil(solution.found or {}, jnp.maximum(solution.status, status) > 0)
    return (
        problem.summarise(solution, settings)
        ._with(settings=settings | found)
        ._marked(status, opened.differentiable_inputs())
    )


def _score(
    opened: OpenJob, problem: Problem, solution: Solution, settings: Settings, splits: Splits, task: _Task
) -> _Scores:
    score, target = find_score(opened.job.plan.loss, opened.family), task.target
    test_weights, keep = splits.test_weights(opened.design.weights), "predictions" in opened.job.plan.keep

    def of_fold(sums: Array | None, fold: Array) -> tuple[Array | None, Array]:
        held = opened.held_out(splits, target, fold, test_weights[fold])
        rows = None if score.all_rows else held.rows
        eta = problem.predict(index(solution, fold), fold, rows)
        eta = eta if target.offset is None else eta + at_rows(target.offset, rows)
        if keep:
            tested = response_scale(held, at_rows(eta, held.rows) if score.all_rows else eta)
            sums += held.everywhere(jnp.where(held.weights > 0, held.weights * tested, 0))
        if splits.row_by_row:

            def of_row(row: Array) -> Array:
                return score.function(held._replace(rows=row, weights=held.weights[row]), eta[:, row])

            return sums, jax.lax.map(of_row, jnp.arange(eta.shape[1])[:, None], batch_size=min(64, eta.shape[1]))
        loss = score.function(held, eta)
        return sums, loss if score.pairs is None else jnp.where(score.pairs(held) > 0, loss, jnp.nan)

    sums = jnp.zeros((solution.status.shape[1], len(opened.design.weights)), test_weights.dtype) if keep else None
    if (
        not keep
        and opened.job.plan.loss in (None, "deviance", "mse")
        and (quick := problem.squared_errors(solution, settings))
    ):
        loss = if_any(~quick[1], lambda: scan(of_fold, None, jnp.arange(len(splits)))[1], lambda: quick[0])
    else:
        sums, loss = scan(of_fold, sums, jnp.arange(len(splits)))
    loss = loss[0] if splits.row_by_row else loss
    status = jnp.maximum(solution.status[: len(splits)], status_where(~jnp.isfinite(loss), Status.UNSCORED))
    status = jnp.maximum(jnp.where(splits.fold_weights(opened.design.weights)[:, None] > 0, status, 0), task.status)
    return _Scores(spoil(loss, status > 0, opened.differentiable_inputs()).T, status.max(0), sums)


def _along_grid(
    opened: OpenJob, problem: Problem, settings: Settings, visit: Callable[[Solution, Settings], Any]
) -> Any:
    """Solve the grid chunk by chunk, simplest first, and join what `visit` makes of each, in the grid's order."""
    plan, keys = opened.job.plan, simplicity(problem.model, settings)
    in_order = opened.job.grid.counted and len(keys) == 1  # type: ignore[union-attr]
    order = np.arange(plan.sizes.points) if in_order else jnp.lexsort([-key for key in jax.lax.stop_gradient(keys)])

    def next_chunk(carry: Any, chunk: Settings) -> tuple[Any, Any]:
        solution, carry = problem.advance(chunk, carry)
        progress.advance()
        return carry, _set_aside_common(visit(solution, chunk))

    chunks = index(settings, order[chunk_indices(len(order), plan.chunking.points)])
    own, common = scan(next_chunk, problem.begin(), chunks)[1]
    own = join(own, len(order))
    return _put_back_common(own if in_order else index(own, jnp.argsort(order)), index(common, 0))


def _over_fold_groups(opened: OpenJob, function: Callable[[Splits, _Poser], _Scores]) -> _Scores:
    """Scores of all folds, when they are too many to be worked on at once."""
    splits, size = opened.job.splits, opened.job.plan.chunking.folds
    groups = chunk_indices(len(splits), size)  # type: ignore[arg-type]
    fresh = np.arange(groups.size).reshape(groups.shape) == groups

    def of_group(group: tuple[Array, Array]) -> _Scores:
        some = splits.some(group[0])  # type: ignore[union-attr]
        return function(some._with(test=some.test * group[1][:, None]), _Poser(opened, some, False))

    scores = each(of_group, (groups, fresh))
    loss = scores.loss.swapaxes(0, 1).reshape(scores.loss.shape[1], -1)[:, : len(splits)]  # type: ignore[arg-type]
    return _Scores(loss, scores.status.max(0), None if scores.predictions is None else scores.predictions.sum(0))


def _sweep(opened: OpenJob, pose: _Poser, function: Callable[[_Task, Problem, Settings], Any]) -> tuple[Any, Any]:
    """The grid, which all targets share, and `function` of each target."""
    grid: Any = opened.job.grid
    if not opened.job.plan.several_targets:

        def alone(task: _Task) -> tuple[Settings, Any]:
            problem = pose(task)
            settings = grid.settings(grid.counted and grid.default_values(problem))
            return grid.public(settings), function(task, problem, settings)

        return _for_each_target(opened, alone)
    values = None
    if grid.counted:
        values = _for_each_target(opened, lambda task: spoil(grid.default_values(pose(task)), task.status > 0))
        values = opened.job.model.shared_grid(values)
    settings = grid.settings(values)
    return grid.public(settings), _for_each_target(opened, lambda task: function(task, pose(task), settings))


def fit(job: Job) -> Outcome:
    opened = job.open()
    pose = _Poser(opened, None)

    def of_target(task: _Task) -> Fit:
        problem = pose(task)
        solution = problem.solve({}, None if task.start is None else task.start[None, None])
        progress.advance()
        return _fits(opened, problem, solution, {}, task.status)._point(0)

    return pose.finish(_for_each_target(opened, of_target))


def path(job: Job) -> Outcome:
    opened = job.open()

    def of_target(task: _Task, problem: Problem, settings: Settings) -> Fit:
        return _along_grid(
            opened,
            problem,
            settings,
            lambda solution, chunk: _fits(opened, problem, solution, chunk, task.status),
        )

    pose = _Poser(opened, None)
    return pose.finish(Path(*_sweep(opened, pose, of_target)))


def cv_loss(job: Job, starts: Array | None = None) -> Outcome:
    """The loss, its status, and each fold's coefficients for a later call to take as `starts`."""
    opened = job.open()
    splits: Any = job.splits
    grouped = job.plan.chunking.folds < len(splits)
    pose = None if grouped else _Poser(opened, splits, False)
    fold_weight = splits.fold_weights(opened.design.weights)

    def of_target(task: _Task) -> tuple[Array, Array, Array | None]:
        def score(some: Splits, pose: _Poser) -> tuple[_Scores, Solution]:
            problem = pose(task)
            solution = problem.solve({}, None if grouped or job.plan.several_targets else starts)
            progress.advance()
            return _score(opened, problem, solution, {}, some, task), solution

        scores, solution = (
            score(splits, pose) if pose else (_over_fold_groups(opened, lambda *group: score(*group)[0]), None)
        )
        coef = None if job.plan.several_targets else getattr(solution, "coef", None)
        return mean_and_se(scores.loss.T, fold_weight)[0][0], scores.status[0], coef

    loss, status, coef = _for_each_target(opened, of_target)
    return (loss.mean(), status, coef), opened.flagged()


def cross_validate(job: Job) -> Outcome:
    opened = job.open()
    splits: Any = job.splits
    grouped = job.plan.chunking.folds < len(splits)
    fold_weight = splits.fold_weights(opened.design.weights)

    def of_target(task: _Task, problem: Problem, settings: Settings) -> CrossValidation:
        def visit(solution: Solution, chunk: Settings) -> tuple[Fit, _Scores | None]:
            scores = None if grouped else _score(opened, problem, solution, chunk, splits, task)
            return _fits(opened, problem, solution, chunk, task.status), scores

        def of_group(some: Splits, pose: _Poser) -> _Scores:
            problem = pose(task)
            return _along_grid(
                opened,
                problem,
                settings,
                lambda solution, chunk: _score(opened, problem, solution, chunk, some, task),
            )

        fits, scores = _along_grid(opened, problem, settings, visit)
        scores = _over_fold_groups(opened, of_group) if grouped else scores
        status = jnp.maximum(scores.status, fits.status)
        mean, se = spoil(mean_and_se(scores.loss.T, fold_weight), status > 0)
        index_min, index_1se, at_edge = choose(mean, se, simplicity(problem.model, settings))
        chosen, everything = jnp.stack([index_min, index_1se]), problem.last()
        start = fits._warm_start()
        solution = everything.solve(index(settings, chosen), None if start is None else start[chosen][None])
        best = _fits(opened, everything, solution, index(settings, chosen), status[chosen])
        predictions = scores.predictions
        if predictions is not None:
            seen = opened.design.weights * splits.test.sum(0)[splits.cell]
            predictions = spoil(jnp.where(seen > 0, divide(predictions, seen), jnp.nan), status > 0)
        fold_loss = jnp.where(fold_weight[:, None] > 0, scores.loss.T, jnp.nan)
        kept = Path(None, fits) if "path" in job.plan.keep else None
        return CrossValidation(
            None,
            fold_loss,
            mean,
            se,
            status,
            index_min,
            index_1se,
            at_edge,
            best._point(0),
            best._point(1),
            kept,
            predictions,
        )

    pose = _Poser(opened, None if grouped else splits)
    grid, cv = _sweep(opened, pose, of_target)
    return pose.finish(cv._with(grid=grid, path=None if cv.path is None else cv.path._with(grid=grid)))
