"""Run a job, and report its failures as the caller's context demands."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxreg.core import progress
from jaxreg.core.failure import ConvergenceError, ConvergenceWarning, Status, raise_first, reason
from jaxreg.core.tree import Array
from jaxreg.engine.intake import Call
from jaxreg.results.fit import map_fits
from jaxreg.results.path import Path
from jaxreg.solvers.accuracy import FIRST_TRY_STEPS


def execute(call: Call, compiled: Callable[..., Any], *more: Any) -> Any:
    """The result of `compiled(job)`, with each fit in it told what it came from."""
    job, boundary, plan = call.job, call.boundary, call.job.plan
    run = partial(boundary.run, compiled, job, *more, solver=True)
    result, flagged = progress.run_watched(run, plan.chunking.pieces(plan.sizes)) if plan.watched else run()
    if not boundary.traced and flagged:
        with boundary.precision():
            raise_first(jax.tree.map(jax.numpy.asarray, job).open().faults(locate=True), call.form.names)

    return map_fits(
        lambda fit: fit._with(given=call.given, form=call.form._replace(swept=fit.status.ndim > call.form.targets)),
        result,
    )


def execute_sweep(call: Call, compiled: Callable[..., Any]) -> Any:
    """A plain sweep that first-order steps cannot finish soon is run again with Newton steps, which compile slowly."""
    accuracy = call.job.accuracy
    if call.boundary.traced or accuracy.precise or not call.given.iterates(call.job.plan.sizes):
        return _trimmed(call, execute(call, compiled))

    def attempt(**changes: Any) -> Any:
        return execute(call._replace(job=call.job._with(accuracy=accuracy._with(**changes))), compiled)

    result = attempt(max_steps=np.minimum(accuracy.max_steps, np.int32(FIRST_TRY_STEPS)), gives_up=np.True_)
    parts = [result] if isinstance(result, Path) else [result, result.best, result.best_1se]
    return attempt(precise=True) if any((part.status == Status.OUT_OF_STEPS.value).any() for part in parts) else result


def _trimmed(call: Call, result: Any) -> Any:
    """Without the repeats that pad a default grid of unknown length, if the values are known."""
    grid = call.job.grid
    if call.boundary.traced or not (call.given.ragged and grid and grid.counted and not grid.named):
        return result
    length = int(np.argmax(np.asarray(result.grid) == result.grid[-1])) + 1
    return result[:length] if isinstance(result, Path) else result.up_to(length)


def require(call: Call, status: Array, what: str) -> None:
    """In a plain call: raise if the one thing asked for failed, or warn once if some of several did."""
    if call.boundary.traced or not status.any():
        return
    if np.size(status) == 1:
        raise ConvergenceError(f"{what} of {call.given!r} failed: {reason(status)}")
    warn(call, status, "targets")


def warn(call: Call, status: Array, noun: str) -> None:
    if not call.boundary.traced and status.any():
        share = f"{int((status > 0).sum())} of {np.size(status)} {noun}"
        message = f"{share} of {call.given!r} failed and are NaN: {reason(status)}"
        warnings.warn(message, ConvergenceWarning, stacklevel=3 + (noun == "targets"))
