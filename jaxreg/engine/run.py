"""What each verb does with its job. In a plain call this runs in Python; under a transform it is traced."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxreg.core.failure import Status, nan_where, status_where
from jaxreg.core.linalg import divide
from jaxreg.core.programs import compiled, fetched
from jaxreg.core.tree import Array, index, namespace
from jaxreg.data.splits import Splits
from jaxreg.engine.fold_loop import Scores, along_grid, fits_on_all_rows, over_groups, score_folds
from jaxreg.engine.grid import simplicity
from jaxreg.engine.job import Job
from jaxreg.engine.selection import choose, mean_and_se
from jaxreg.engine.targets import for_each_target
from jaxreg.models.base import Model
from jaxreg.models.problem import Problem, Settings, Solution
from jaxreg.results.cross_validation import CrossValidation
from jaxreg.results.fit import Fit, map_fits
from jaxreg.results.path import Path
from jaxreg.scores import without_derivative


def fit(job: Job) -> Any:
    prepared = job.prepare() if job.has_targets else None
    return _with_shared_fields(for_each_target(_fit, job, prepared), job.model, prepared)


def _fit(job: Job, prepared: Any) -> Fit:
    problem = job.problem(prepared)
    solution = problem.solve({}, index(job.start, np.s_[None, None]))
    return fetched(fits_on_all_rows(problem, solution, {}))._point(0)


def path(job: Job) -> Path:
    return Path(*_on_shared_grid(_path, job))


def _path(job: Job, problem: Problem, settings: Settings) -> Fit:
    return along_grid(job, problem, settings, lambda solution, chunk: fits_on_all_rows(problem, solution, chunk))


def cross_validate(job: Job) -> CrossValidation:
    grid, (fields, fits) = _on_shared_grid(_cross_validate, job)
    return CrossValidation(grid=grid, path=None if fits is None else Path(grid, fits), loss=job.score.name, **fields)


def _cross_validate(job: Job, problem: Problem, settings: Settings) -> tuple[dict[str, Any], Fit | None]:
    """The fields of one target's `CrossValidation`, and its path if that is kept."""
    if job.plan.is_grouped:
        all_rows, scores = over_groups(job, lambda group, last: _solve_and_score(job, group.problem(), settings, last))
    else:
        all_rows, scores = _solve_and_score(job, problem, settings, True)
    fits, fit_status, starts = all_rows
    xp, fold_weight = namespace(scores.loss), job.fold_weights()
    status = xp.maximum(xp.maximum(scores.status, fit_status), status_where(~fold_weight.any(), Status.UNSCORED))
    mean, se = nan_where(mean_and_se(scores.loss.T, fold_weight), status > 0)
    index_min, index_1se, at_edge = choose(mean, se, simplicity(job.model, settings))

    chosen = xp.stack([index_1se, index_min])
    best = _chosen_fits(problem, fits, starts, index(settings, chosen), chosen)._nan_if_failed(
        status[chosen], job.model
    )
    fields = {
        "fold_loss": xp.where(fold_weight[:, None] > 0, scores.loss.T, np.nan),
        "mean": mean,
        "se": se,
        "status": status,
        "index_min": index_min,
        "index_1se": index_1se,
        "at_edge": at_edge,
        "best": best._point(1),
        "best_1se": best._point(0),
        "predictions": _mean_predictions(job, scores.predictions, status),
    }
    return fields, fits


def _solve_and_score(job: Job, problem: Problem, settings: Settings, has_all_rows: bool) -> tuple[Any, Scores]:
    """What is kept of the fits on all rows, if those are among the training sets, and the folds' scores."""
    summarise = _whole_fits if "path" in job.keep else _what_a_refit_needs

    def visit(solution: Solution, chunk: Settings) -> tuple[Any, Scores]:
        scores = score_folds(problem, solution, chunk, job.score, "predictions" in job.keep)
        return summarise(problem, solution, chunk) if has_all_rows else None, scores

    return along_grid(job, problem, settings, visit)


def _chosen_fits(problem: Problem, path: Fit | None, starts: Array | None, settings: Settings, chosen: Array) -> Fit:
    """At full accuracy: from the path if it has that, and else solved again."""
    if path is not None and problem.is_exact(fits := path._map(lambda values: values[chosen])):
        return fits
    solution, padded_settings = problem.refit(settings, index(starts, np.s_[None, chosen]))
    return fetched(fits_on_all_rows(problem, solution, padded_settings))._map(lambda values: values[: len(chosen)])


def _whole_fits(problem: Problem, solution: Solution, settings: Settings) -> tuple[Fit | None, Array, Array | None]:
    fits = fits_on_all_rows(problem, solution, settings)
    return fits, fits.status, fits._warm_start() if problem.model.iterates(problem.plan) else None


@compiled
def _what_a_refit_needs(problem: Problem, solution: Solution, settings: Settings) -> tuple[None, Array, Array | None]:
    return None, *_whole_fits(problem, solution, settings)[1:]


def _mean_predictions(job: Job, sums: Array | None, status: Array) -> Array | None:
    if sums is None:
        return None
    xp, splits = namespace(sums), job.data.splits
    tested = job.data.weights * xp.asarray(splits.test.sum(0))[splits.cell].astype(sums.dtype)
    tested = tested.reshape(-1, *[1] * (sums.ndim - 2))
    return nan_where(xp.where(tested > 0, divide(sums, tested), np.nan), status > 0)


def _on_shared_grid(function: Callable[[Job, Problem, Settings], Any], job: Job) -> tuple[Any, Any]:
    """The grid, which all targets share, and `function` of each target.

    If the training sets come in groups, the problem that `function` gets is that of all rows alone.
    """
    grid, splits = job.grid, job.data.splits
    own_splits = Splits.without_folds(len(splits.cell), splits.chunk_limit) if job.plan.is_grouped else splits
    prepared = job.with_splits(own_splits).prepare() if job.has_targets else None
    if job.has_targets:
        values = for_each_target(_default_values, job.with_splits(own_splits), prepared) if grid.counted else None
        settings = grid.settings(None if values is None else fetched(_shared_grid(job.model, values)))
        results = for_each_target(_on_problem, job, function, own_splits, prepared, settings)
    else:
        problem = job.with_splits(own_splits).problem(prepared)
        settings = grid.settings(grid.default_values(problem) if grid.counted else None)
        results = function(job, problem, settings)
    return grid.public(settings), _with_shared_fields(results, job.model, prepared)


def _default_values(job: Job, prepared: Any) -> Array:
    return nan_where(job.grid.default_values(job.problem(prepared)), job.data.status > 0)


@compiled
def _shared_grid(model: Model, values: Array) -> Array:
    return model.shared_grid(values)


def _on_problem(job: Job, function: Callable[..., Any], splits: Splits, prepared: Any, settings: Settings) -> Any:
    return function(job, job.with_splits(splits).problem(prepared), settings)


def _with_shared_fields(results: Any, model: Model, prepared: Any) -> Any:
    return map_fits(lambda fit: fit._with(**fetched(model.shared_fields(prepared))), results)


class HeldOutLoss(NamedTuple):
    """The first two are means over the targets."""

    mean: Array
    by_fold: Array
    status: Array
    coef: Array | None  # of each fold, if there were `starts` to replace


def cv_loss(job: Job) -> tuple[Array, Array]:
    """The mean held-out loss, and its status."""
    mean, _, status, _ = held_out_loss(job)
    return without_derivative(mean) if job.plan.traced and not job.score.smooth else mean, status


def held_out_loss(job: Job, prepared: Any = None, starts: Array | None = None) -> HeldOutLoss:
    if prepared is None and job.has_targets and not job.plan.is_grouped:
        prepared = job.prepare()
    held_out = for_each_target(_held_out_loss, job, prepared, starts)
    by_fold = held_out.by_fold.reshape(len(held_out.by_fold), -1).mean(-1)
    return held_out._replace(mean=held_out.mean.mean(), by_fold=by_fold)


def _held_out_loss(job: Job, prepared: Any, starts: Array | None) -> HeldOutLoss:
    def score(problem: Problem) -> tuple[Array | None, Scores]:
        solution: Any = problem.solve({}, starts)
        return None if starts is None else solution.coef, fetched(score_folds(problem, solution, {}, job.score, False))

    if job.plan.is_grouped:
        coef, scores = over_groups(job, lambda group, _: score(group.problem()))
    else:
        coef, scores = score(job.problem(prepared))
    fold_weight = job.fold_weights()
    status = namespace(scores.status).maximum(scores.status[0], status_where(~fold_weight.any(), Status.UNSCORED))
    return HeldOutLoss(mean_and_se(scores.loss.T, fold_weight)[0][0], scores.loss[0], status, coef)
