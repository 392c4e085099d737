"""Run a verb's job, and hand back its result and its failures as the caller's context demands."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.core.boundary import Boundary, copy_host_arrays
from jaxreg.core.failure import ConvergenceError, ConvergenceWarning, Status, raise_first, reason
from jaxreg.core.programs import in_python
from jaxreg.core.tree import Array, index
from jaxreg.engine.arguments import Arguments, cast_floats
from jaxreg.engine.inputs import Caller, make_job
from jaxreg.engine.job import Job
from jaxreg.models.base import Model
from jaxreg.results.cross_validation import CrossValidation
from jaxreg.results.fit import Fit, map_fits, put_back_common, set_aside_common
from jaxreg.results.path import Path

_SOLVER_FAILURES = (Status.IMPRECISE, Status.OUT_OF_STEPS, Status.OVERFLOW)


class Outcome[Result](NamedTuple):
    result: Result
    caller: Caller

    def require(self, status: Array, what: str) -> None:
        """In a plain call: raise if the one thing asked for failed, or warn once if some of several did."""
        if not self.caller.boundary.traced and np.size(status) == 1 and np.any(np.asarray(status)):
            raise ConvergenceError(f"{what} of {self.caller.model!r} failed: {reason(status)}")
        self.warn(status, "targets")

    def warn(self, status: Array, noun: str) -> None:
        if not self.caller.boundary.traced and (failed := np.count_nonzero(np.asarray(status))):
            message = (
                f"{failed} of {np.size(status)} {noun} of {self.caller.model!r} failed and are NaN: {reason(status)}"
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=3 + (noun == "targets"))


def execute[Result](body: Callable[..., Result], model: Model, arguments: Arguments, *more: Any) -> Outcome[Result]:
    """`body(job, *more)`. A plain call is repeated where another way may do better."""
    job, caller = make_job(model, arguments)
    result: Any = _run(body, job, caller, more)
    if caller.boundary.traced:
        return Outcome(result, caller)
    n, p = caller.shape
    if job.data.splits.row_by_row and not model.leaves_out_cheaply(p) and _has_status(result, (Status.UNSCORED,)):
        return execute(body, model, arguments._replace(folds=np.arange(n)), *more)  # a row has leverage 1, so refit
    if _is_worth_second_try(result, job, caller.boundary):
        with jax.enable_x64(True):
            second = _run(body, *make_job(model, arguments._replace(second_try=True)), more)
        result = second if caller.boundary.on_host or jax.enable_x64.value else _narrowed(second, result)
    if job.grid.counted and not job.grid.named:
        length = _useful_length(result, model)
        if length < job.grid.size:
            result = result.up_to(length)
        elif job.grid.at_knots and result.grid[-1] == 0 and (longer := model.with_longer_grid()):
            return execute(body, longer, arguments, *more)
    return Outcome(caller.boundary.hand_back(result), caller)


def _run[Result](body: Callable[..., Result], job: Job, caller: Caller, more: tuple[Any, ...]) -> Result:
    boundary, names = caller.boundary, caller.metadata.names
    result = boundary.run(_checked, body, job, names if boundary.in_python else None, cast_floats(more, boundary))
    if boundary.sharded and not boundary.traced and _has_status(result, (Status.BAD_INPUT,)):
        raise_first(boundary.run(_faults, job), names)
    return _without_padding(result, job, caller)


def _checked[Result](
    body: Callable[..., Result], job: Job, names: tuple[str, ...] | None, more: tuple[Any, ...]
) -> Result:
    """A plain call looks at the values before it compiles anything. Any other marks bad input in the results."""
    job = job.centred()
    if in_python():
        raise_first(job.faults(), names)
        if job.plan.device.accelerator_schedule:  # so that X is sent once, and not to each program
            job = job._with(data=job.data._with(X=jax.device_put(job.data.X)))
    return body(job.ready(), *more)


def _faults(job: Job) -> Any:
    return list(job.centred().faults())


def _is_worth_second_try(result: Any, job: Job, boundary: Boundary) -> bool:
    """Whether a solver has failed that had only float32, or not all its stages."""
    model, plan = job.model, job.plan
    failures = (*_SOLVER_FAILURES, Status.UNBOUNDED) if boundary.dtype == np.float32 else _SOLVER_FAILURES
    if not (model.iterates(plan) and _has_status(result, failures)):
        return False
    return boundary.dtype == np.float32 or model.method(plan) != model.method(plan._replace(first_try=False))


def _has_status(result: Any, statuses: tuple[Status, ...]) -> bool:
    """Statuses are the only int8 arrays in a result."""
    leaves = [np.asarray(leaf) for leaf in jax.tree.leaves(result) if getattr(leaf, "dtype", None) == np.int8]
    return any(leaf.any() and np.isin(leaf, statuses).any() for leaf in leaves)


def _without_padding(result: Any, job: Job, caller: Caller) -> Any:
    """Each fit also gets the caller's own model, and its metadata."""
    (n, p), model = caller.shape, copy_host_arrays(caller.model)

    def finish(fit: Fit) -> Fit:
        metadata = caller.metadata._replace(swept=fit.status.ndim > caller.metadata.targets)
        return fit._with(given=model, metadata=metadata)._resized(row=n - job.plan.n, column=p - job.plan.p)

    if isinstance(result, CrossValidation) and n < job.plan.n:
        fold_loss = result.fold_loss[:n] if job.data.splits.row_by_row else result.fold_loss
        result = result._with(fold_loss=fold_loss, predictions=index(result.predictions, np.s_[:, :n]))
    return map_fits(finish, result)


def _narrowed(double: Any, single: Any) -> Any:
    """JAX arrays follow the caller's setting. The origins are those of the first run, which holds them in two parts."""
    own, common = set_aside_common(single)
    with jax.enable_x64(True):
        narrowed = jax.tree.map(lambda new, old: new.astype(old.dtype), set_aside_common(double)[0], own)
    return put_back_common(narrowed, common)


def _useful_length(result: Path | CrossValidation, model: Model) -> int:
    """Of a default grid, without the points that only pad it or that lie beyond what the rows support."""
    grid = np.asarray(result.grid)
    if model.ragged:
        return int(np.argmax(grid == grid[-1])) + 1
    if model.ends_at_failure:
        return len(grid) - int(np.argmax(np.flip(np.asarray(result.status) == 0, 0).reshape(len(grid), -1).any(1)))
    return len(grid)
