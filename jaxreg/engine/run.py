"""The compiled body of each verb."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxreg.core import progress
from jaxreg.core.failure import Status, nan_where, status_where
from jaxreg.core.linalg import divide
from jaxreg.core.tree import Array, index
from jaxreg.engine.fold_loop import Outcome, Poser, Scores, along_grid, fits_on_all_rows, over_groups, score_folds
from jaxreg.engine.grid import simplicity
from jaxreg.engine.job import Job, OpenJob
from jaxreg.engine.scores import find_score, without_derivative
from jaxreg.engine.selection import choose, mean_and_se
from jaxreg.engine.splits import Splits
from jaxreg.engine.targets import Task, for_each_target
from jaxreg.models.problem import Problem, Settings, Solution
from jaxreg.results.cross_validation import CrossValidation
from jaxreg.results.fit import Fit
from jaxreg.results.path import Path


def _sweep(opened: OpenJob, pose: Poser, function: Callable[[Task, Problem, Settings], Any]) -> tuple[Any, Any]:
    """The grid, which all targets share, and `function` of each target."""
    grid: Any = opened.job.grid
    if not opened.job.plan.several_targets:

        def alone(task: Task) -> tuple[Settings, Any]:
            problem = pose(task)
            settings = grid.settings(grid.counted and grid.default_values(problem))
            return grid.public(settings), function(task, problem, settings)

        return for_each_target(opened, alone)
    values = None
    if grid.counted:
        values = for_each_target(opened, lambda task: nan_where(grid.default_values(pose(task)), task.status > 0))
        values = opened.job.model.shared_grid(values)
    settings = grid.settings(values)
    return grid.public(settings), for_each_target(opened, lambda task: function(task, pose(task), settings))


def fit(job: Job) -> Outcome:
    opened = job.open()
    pose = Poser(opened, None)

    def of_target(task: Task) -> Fit:
        problem = pose(task)
        solution = problem.solve({}, None if task.start is None else task.start[None, None])
        progress.advance()
        return fits_on_all_rows(opened, problem, solution, {}, task.status)._point(0)

    return pose.finish(for_each_target(opened, of_target))


def path(job: Job) -> Outcome:
    opened = job.open()

    def of_target(task: Task, problem: Problem, settings: Settings) -> Fit:
        return along_grid(
            opened,
            problem,
            settings,
            lambda solution, chunk: fits_on_all_rows(opened, problem, solution, chunk, task.status),
        )

    pose = Poser(opened, None)
    return pose.finish(Path(*_sweep(opened, pose, of_target)))


def cv_loss(job: Job) -> Outcome:
    opened = job.open()
    held_out = held_out_loss(opened)
    smooth = find_score(job.plan.loss, opened.family).smooth
    return (held_out.mean if smooth else without_derivative(held_out.mean), held_out.status), opened.flagged()


class HeldOutLoss(NamedTuple):
    """The first two are means over the targets."""

    mean: Array
    by_fold: Array
    status: Array
    coef: Array | None  # of each fold, if there were `starts` to replace


def held_out_loss(opened: OpenJob, prepared: Any = None, starts: Array | None = None) -> HeldOutLoss:
    splits: Any = opened.job.splits
    pose = None if opened.job.plan.grouped else Poser(opened, splits, False, prepared)

    def of_target(task: Task) -> HeldOutLoss:
        def score(some: Splits, pose: Poser) -> tuple[Array | None, Scores]:
            problem = pose(task)
            solution: Any = problem.solve({}, starts)
            progress.advance()
            return None if starts is None else solution.coef, score_folds(opened, problem, solution, {}, some, task)

        coef, scores = score(splits, pose) if pose else over_groups(opened, score)
        fold_weight = opened.fold_weights(splits, task.target)
        status = jnp.maximum(scores.status[0], status_where(~fold_weight.any(), Status.UNSCORED))
        return HeldOutLoss(mean_and_se(scores.loss.T, fold_weight)[0][0], scores.loss[0], status, coef)

    held_out = for_each_target(opened, of_target)
    by_fold = held_out.by_fold.reshape(len(held_out.by_fold), -1).mean(-1)
    return held_out._replace(mean=held_out.mean.mean(), by_fold=by_fold)


def cross_validate(job: Job) -> Outcome:
    opened = job.open()
    splits: Any = job.splits

    def of_target(task: Task, problem: Problem, settings: Settings) -> CrossValidation:
        def sweep(some: Splits, problem: Problem) -> tuple[Fit, Scores]:
            def visit(solution: Solution, chunk: Settings) -> tuple[Fit, Scores]:
                fits = fits_on_all_rows(opened, problem, solution, chunk, task.status)
                return fits, score_folds(opened, problem, solution, chunk, some, task)

            return along_grid(opened, problem, settings, visit)

        if job.plan.grouped:
            fits, scores = over_groups(opened, lambda some, pose: sweep(some, pose(task)))
        else:
            fits, scores = sweep(splits, problem)
        fold_weight = opened.fold_weights(splits, task.target)
        status = jnp.maximum(scores.status, fits.status)
        status = jnp.maximum(status, status_where(~fold_weight.any(), Status.UNSCORED))
        mean, se = nan_where(mean_and_se(scores.loss.T, fold_weight), status > 0)
        index_min, index_1se, at_edge = choose(mean, se, simplicity(problem.model, settings))
        chosen, everything = jnp.stack([index_min, index_1se]), problem.last()
        start = fits._warm_start()
        solution = everything.solve(index(settings, chosen), None if start is None else start[chosen][None])
        best = fits_on_all_rows(opened, everything, solution, index(settings, chosen), status[chosen])
        predictions = scores.predictions
        if predictions is not None:
            seen = opened.design.weights * splits.test.sum(0)[splits.cell]
            predictions = nan_where(jnp.where(seen > 0, divide(predictions, seen), jnp.nan), status > 0)
        return CrossValidation(
            grid=None,
            fold_loss=jnp.where(fold_weight[:, None] > 0, scores.loss.T, jnp.nan),
            mean=mean,
            se=se,
            status=status,
            index_min=index_min,
            index_1se=index_1se,
            at_edge=at_edge,
            best=best._point(0),
            best_1se=best._point(1),
            path=Path(None, fits) if "path" in job.plan.keep else None,
            predictions=predictions,
        )

    pose = Poser(opened, None if job.plan.grouped else splits)
    grid, cv = _sweep(opened, pose, of_target)
    return pose.finish(cv._with(grid=grid, path=None if cv.path is None else cv.path._with(grid=grid)))
