"""Run a job, and report its failures as the caller's context demands."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxreg.core import progress
from jaxreg.core.boundary import copy_host_arrays
from jaxreg.core.failure import ConvergenceError, ConvergenceWarning, Status, raise_first, reason
from jaxreg.core.tree import Array
from jaxreg.engine.arguments import cast_floats
from jaxreg.engine.intake import Call
from jaxreg.engine.targets import put_back_common, set_aside_common
from jaxreg.results.fit import map_fits
from jaxreg.results.path import Path

_SINGLE_PRECISION_FAILURES = (Status.IMPRECISE, Status.OUT_OF_STEPS, Status.OVERFLOW)


def execute(call: Call, compiled: Callable[..., Any], *more: Any) -> Any:
    """The result of `compiled(job)`. A plain call that float32 cannot solve is finished in float64."""
    result = _run(call, compiled, *more)
    if call.boundary.traced or call.boundary.dtype == np.float64 or not call.given.iterates(call.job.plan.sizes):
        return result
    statuses = [leaf for leaf in jax.tree.leaves(result) if getattr(leaf, "dtype", None) == np.int8]
    if not any(np.isin(status, _SINGLE_PRECISION_FAILURES).any() for status in statuses):
        return result
    with jax.enable_x64(True):
        double = call.again(call.given, double=True)
        finished = _run(double, compiled, *cast_floats(more, double.boundary))
    if call.boundary.on_host or jax.dtypes.canonicalize_dtype(np.float64) == np.float64:
        return finished
    # JAX arrays follow the caller's setting. The origins are those of the first run, which holds them in two parts.
    with jax.enable_x64(True):
        own, common = set_aside_common(result)
        narrowed = jax.tree.map(lambda new, old: new.astype(old.dtype), set_aside_common(finished)[0], own)
    return put_back_common(narrowed, common)


def _run(call: Call, compiled: Callable[..., Any], *more: Any) -> Any:
    """With each fit in the result told what it came from."""
    job, boundary, plan = call.job, call.boundary, call.job.plan
    run = partial(boundary.run, compiled, job, *more, solver=True)
    result, flagged = progress.run_watched(run, plan.chunking.pieces(plan.sizes)) if plan.watched else run()
    if not boundary.traced and flagged:
        with boundary.precision():
            raise_first(jax.tree.map(jax.numpy.asarray, job).open().faults(locate=True), call.form.names)

    given = copy_host_arrays(call.given)
    return map_fits(
        lambda fit: fit._with(given=given, form=call.form._replace(swept=fit.status.ndim > call.form.targets)),
        result,
    )


def execute_sweep(call: Call, compiled: Callable[..., Any]) -> Any:
    """As `execute`. Where values are known, a default grid of unknown length comes back whole and without padding."""
    result, grid = execute(call, compiled), call.job.grid
    if call.boundary.traced or not (grid and grid.counted and not grid.named):
        return result
    length = grid.size
    if call.given.ragged:
        length = int(np.argmax(np.asarray(result.grid) == result.grid[-1])) + 1
        if length == grid.size and result.grid[-1] == 0 and (longer := call.given.with_longer_grid()):
            return execute_sweep(call.again(longer, grid=None), compiled)
    elif call.given.ends_at_failure:
        length -= int(np.argmax(np.flip(np.asarray(result.status == 0).reshape(length, -1).any(1))))
    if length == grid.size:
        return result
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
