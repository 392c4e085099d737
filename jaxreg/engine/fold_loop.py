"""The one fold loop: solve the training sets along the grid, and score them on their held-out rows."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core import progress
from jaxreg.core.failure import Status, nan_where, status_where
from jaxreg.core.flow import chunk_indices, if_any, scan, unpadded, zeros_for
from jaxreg.core.linalg import inverse_order
from jaxreg.core.roots import tangent_of
from jaxreg.core.tree import Array, Node, index, join
from jaxreg.data.training import at_rows
from jaxreg.engine.grid import simplicity
from jaxreg.engine.job import OpenJob
from jaxreg.engine.scores import find_score, response_scale
from jaxreg.engine.splits import Splits
from jaxreg.engine.targets import Task, put_back_common, set_aside_common
from jaxreg.models.problem import Problem, Settings, Solution
from jaxreg.results.fit import Fit, map_fits

Outcome = tuple[Any, Array]  # a result, and whether a plain call must look for a fault in the input


class Scores(Node):
    loss: Array  # (B, K)
    status: Array  # (B,)
    predictions: Array | None  # (B, n), summed with the test weights


class Poser:
    """Does the work that targets share, and then poses each one's problem."""

    def __init__(
        self, opened: OpenJob, splits: Splits | None, with_all_rows: bool = True, prepared: Any = None
    ) -> None:
        self.opened, self.brief, training = opened, opened.brief(splits), opened.training(splits, with_all_rows)
        self.prepared = opened.job.model.prepare(opened.design, training, self.brief) if prepared is None else prepared

    def __call__(self, task: Task) -> Problem:
        return task.model.pose(self.prepared, self.opened.design, task.target, self.brief)

    def finish(self, result: Any) -> Outcome:
        fields = self.opened.job.model.attachments(self.prepared) | {"origin": self.opened.design.origin}
        return map_fits(lambda fit: fit._with(**fields), result), self.opened.flagged()


def fits_on_all_rows(opened: OpenJob, problem: Problem, solution: Solution, settings: Settings, status: Array) -> Fit:
    """The fits on all rows, with NaN where they failed."""
    solution = index(solution, -1)
    found = nan_where(solution.found or {}, jnp.maximum(solution.status, status) > 0)
    fits = problem.summarise(solution, settings)._with(settings=settings | found)
    return fits._marked(status, opened.differentiable_inputs())


def score_folds(
    opened: OpenJob, problem: Problem, solution: Solution, settings: Settings, splits: Splits, task: Task
) -> Scores:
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
        return sums, score.function(held, eta)

    folds, counted = jnp.arange(len(splits)), splits.fold_weights(opened.design.weights)[:, None] > 0
    sums = jnp.zeros((solution.status.shape[1], len(opened.design.weights)), test_weights.dtype) if keep else None
    squared = opened.job.plan.loss in (None, "deviance", "mse")
    if squared and not keep and (shortcut := problem.squared_errors(solution, settings)):
        errors, trusted = shortcut

        def by_rows() -> Array:
            return scan(of_fold, None, folds)[1]

        loss = jax.lax.stop_gradient(if_any(counted & ~trusted, by_rows, lambda: errors))
        loss += tangent_of(by_rows()) if opened.job.plan.sizes.traced else 0
    else:
        sums, loss = scan(of_fold, sums, folds)
    loss = loss[0] if splits.row_by_row else loss
    status = jnp.maximum(solution.status[: len(splits)], status_where(~jnp.isfinite(loss), Status.UNSCORED))
    status = jnp.maximum(jnp.where(counted, status, 0), task.status)
    return Scores(nan_where(loss, status > 0, opened.differentiable_inputs()).T, status.max(0), sums)


def along_grid(
    opened: OpenJob, problem: Problem, settings: Settings, visit: Callable[[Solution, Settings], Any]
) -> Any:
    """Solve the grid chunk by chunk, simplest first, and join what `visit` makes of each, in the grid's order."""
    plan, in_order, keys = opened.job.plan, opened.job.grid.in_order, simplicity(problem.model, settings)
    order = np.arange(plan.sizes.points) if in_order else jnp.lexsort([-key for key in jax.lax.stop_gradient(keys)])

    def next_chunk(carry: Any, chunk: Settings) -> tuple[Any, Any]:
        solution, carry = problem.advance(chunk, carry)
        progress.advance()
        return carry, set_aside_common(visit(solution, chunk))

    chunks = index(settings, order[chunk_indices(len(order), plan.chunking.points)])
    own, common = scan(next_chunk, problem.begin(), chunks)[1]
    own = join(own, len(order))
    return put_back_common(own if in_order else index(own, inverse_order(order)), index(common, 0))


def over_groups(opened: OpenJob, function: Callable[[Splits, Poser], tuple[Any, Scores]]) -> tuple[Any, Scores]:
    """Work on a few training sets at a time. `function` returns something to keep, and its folds' scores.

    What is kept is that of the last group, which ends with all rows if the job fits them.
    """
    splits, plan = opened.job.splits, opened.job.plan
    groups = chunk_indices(plan.sizes.sets, plan.chunking.sets)
    scored = unpadded(groups, len(splits))

    @jax.jit  # traced once, for its shapes and for the loop
    def of_group(positions: Array, scored: Array) -> tuple[Any, Scores]:
        some = splits.some(positions, scored)
        return function(some, Poser(opened, some, False))

    blank = zeros_for(of_group.eval_shape(groups[0], scored[0])[0])
    kept, scores = scan(lambda _, group: of_group(*group), blank, (groups, scored))
    loss = scores.loss.swapaxes(0, 1).reshape(scores.loss.shape[1], -1)[:, : len(splits)]
    return kept, Scores(loss, scores.status.max(0), None if scores.predictions is None else scores.predictions.sum(0))
