"""The one fold loop: solve the training sets along the grid, and score them on their held-out rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.failure import Status, nan_where, status_where
from jaxreg.core.flow import chunk_indices, if_any, scan, valid_mask, zeros_for
from jaxreg.core.programs import compiled, fetched, frozen, in_python
from jaxreg.core.roots import tangent_of
from jaxreg.core.tree import Array, Index, index, join, namespace
from jaxreg.data.training import at_rows
from jaxreg.engine.grid import simplicity
from jaxreg.engine.job import Job
from jaxreg.models.problem import Problem, Settings, Solution
from jaxreg.results.fit import Fit, put_back_common, set_aside_common
from jaxreg.scores import HeldOut, Score, response_scale

_ROWS_AT_ONCE = 64  # that are scored, where each is a fold of its own


class Scores(NamedTuple):
    loss: Array  # (B, folds)
    status: Array  # (B,)
    predictions: Array | None  # (B, n) or (B, n, outputs), summed with the test weights


def along_grid(job: Job, problem: Problem, settings: Settings, visit: Callable[[Solution, Settings], Any]) -> Any:
    """Solve the grid chunk by chunk, simplest first, and join what `visit` makes of each, in the grid's order."""
    keys, in_order = frozen(simplicity(job.model, settings)), job.grid.in_order
    # The last key decides first. So each path is solved in one piece, unless one path serves all.
    keys = keys[::-1] if job.plan.repeats > 1 else keys
    order = np.arange(job.grid.size) if in_order else namespace(*keys).lexsort([-key for key in keys])

    def next_chunk(carry: Any, chunk: Settings) -> tuple[Any, Any]:
        solution, carry = problem.solve_path(chunk, carry)
        return carry, set_aside_common(visit(solution, chunk))

    chunks = index(settings, order[chunk_indices(len(order), job.plan.chunk_points * job.plan.repeats)])
    own, common = scan(next_chunk, problem.start_path(), chunks)[1]
    own = join(own, len(order))
    return put_back_common(own if in_order else index(own, order.argsort()), index(common, 0))


def over_groups(job: Job, function: Callable[[Job, bool], tuple[Any, Scores]]) -> tuple[Any, Scores]:
    """Work on a few training sets at a time. `function(job, is_last)` returns something to keep, and its folds' scores.

    What is kept is that of the last group, which ends with all rows if the job fits them. In a traced loop every
    group is taken for the last.
    """
    splits = job.data.splits
    groups = chunk_indices(len(splits) + splits.with_all_rows, job.plan.chunk_sets)

    def next_group(carry: Any, group: tuple[Array, Array]) -> tuple[Any, Scores]:
        is_last = not in_python() or group[0][-1] == groups[-1, -1]
        kept, scores = fetched(function(job.with_splits(splits.some(*group)), bool(is_last)))
        predictions = None if scores.predictions is None else carry[1] + scores.predictions
        return (kept, predictions), scores._replace(predictions=None)

    inputs, carry = (groups, valid_mask(groups, len(splits))), (None, 0)
    if not in_python():
        next_group = jax.jit(next_group)
        carry = zeros_for(jax.eval_shape(next_group, carry, index(inputs, 0))[0])
    (kept, predictions), scores = scan(next_group, carry, inputs)
    loss = scores.loss.swapaxes(0, 1).reshape(scores.loss.shape[1], -1)[:, : len(splits)]
    return kept, Scores(loss, scores.status.max(0), predictions)


def _inputs(problem: Problem) -> Any:
    """What a caller may differentiate in."""
    data = problem.data
    return problem.model, data.X, data.y, data.weights, data.offset


@compiled
def fits_on_all_rows(problem: Problem, solution: Solution, settings: Settings) -> Fit:
    """The fits of the last training set, with NaN where they failed."""
    solution, status = index(solution, -1), problem.data.status
    fits = problem.summarise(solution, settings)
    found = nan_where(solution.found or {}, jnp.maximum(solution.status, status) > 0)
    return fits._with(settings=settings | found)._nan_if_failed(status, _inputs(problem))


@compiled
def score_folds(
    problem: Problem, solution: Solution, settings: Settings, score: Score, keeps_predictions: bool
) -> Scores:
    data, family = problem.data, problem.model.family
    splits, test_weights = data.splits, data.test_weights

    def of_fold(sums: Array | None, fold: Index) -> tuple[Array | None, Array]:
        train_weights = data.weights * splits.train[fold][splits.cell] if score.all_rows else None
        held = HeldOut(family, data.y, data.y_origin, index(splits.test_rows, fold), test_weights[fold], train_weights)
        rows = None if score.all_rows else held.rows
        own = index(solution, fold)
        eta = problem.predict_left_out(own, settings) if splits.row_by_row else problem.predict(own, fold, rows)
        eta = problem.with_offset(eta, rows)
        if sums is not None:
            tested = response_scale(held, at_rows(eta, held.rows) if score.all_rows else eta)
            sums += held.everywhere(jnp.where(held.weights > 0, held.weights * tested, 0))
        if not splits.row_by_row:
            return sums, score(held, eta)

        def of_row(row: Array) -> Array:
            return score(held._replace(rows=row, weights=held.weights[row]), eta[:, row])

        n = len(data.weights)
        return sums, jax.lax.map(of_row, jnp.arange(n)[:, None], batch_size=min(_ROWS_AT_ONCE, n))

    folds, counted = jnp.arange(len(splits)), splits.fold_weights(data.weights)[:, None] > 0
    shape = (*data.y_origin.shape[1:], solution.status.shape[1], len(data.weights))
    sums = jnp.zeros(shape, test_weights.dtype) if keeps_predictions else None
    if score.is_squared_error and not keeps_predictions and (shortcut := problem.squared_errors(solution)):
        errors, trusted = shortcut

        def by_rows() -> Array:
            return scan(of_fold, None, folds)[1]

        loss = frozen(if_any(counted & ~trusted, by_rows, lambda: errors))
        loss += tangent_of(by_rows()) if problem.plan.traced else 0
    else:
        sums, loss = scan(of_fold, sums, folds)
    sums = jnp.moveaxis(sums, 0, -1) if sums is not None and family.has_outputs else sums
    loss = loss[0] if splits.row_by_row else loss
    status = jnp.maximum(solution.status[: len(splits)], status_where(~jnp.isfinite(loss), Status.UNSCORED))
    status = jnp.maximum(jnp.where(counted, status, 0), data.status)
    return Scores(nan_where(loss, status > 0, _inputs(problem)).T, status.max(0), sums)
