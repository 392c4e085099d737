"""The loop over targets: in chunks, side by side within a chunk, and device by device if y is sharded."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core import progress
from jaxreg.core.flow import even_size, zeros_for
from jaxreg.core.programs import compiled, fetched, in_python
from jaxreg.core.tree import Array, index, to_host
from jaxreg.engine.job import Job
from jaxreg.results.fit import put_back_common, set_aside_common

Targets = dict[str, dict[str, Array]]  # the arrays of a job that have a last axis of targets, by where they belong


def for_each_target(function: Callable[..., Any], job: Job, *shared: Any) -> Any:
    """`function(job, *shared)` for each target. With several, every array that is a target's own gains a last axis."""
    if not job.has_targets:
        return function(job, *shared)
    data = job.data
    targets = {
        "job": {"start": job.start} if job.start is not None and job.start.ndim == 2 else {},
        "model": {name: getattr(job.model, name) for name in job.settings_by_target},
        "data": {"y": data.y, "y_origin": data.y_origin, "status": data.status},
    }
    targets["data"] |= {"offset": data.offset} if data.offset is not None and data.offset.ndim == 2 else {}
    arguments = function, _with_target(job, jax.tree.map(lambda _: None, targets)), shared
    if in_python():
        return put_back_common(*_loop_in_python(arguments, targets, len(data.status), job.plan.chunk_targets))
    shards, size = job.plan.target_shards, job.plan.chunk_targets
    if shards == 1:
        return put_back_common(*_loop_in_program(arguments, targets, size))
    # Each device walks through its own targets.
    by_shard = jax.tree.map(lambda a: a.reshape(*a.shape[:-1], shards, -1), targets)
    results, common = jax.vmap(lambda own: _loop_in_program(arguments, own, size), -2, (-2, 0))(by_shard)
    return put_back_common(jax.tree.map(lambda a: a.reshape(*a.shape[:-2], -1), results), index(common, 0))


def _with_target(job: Job, target: Targets) -> Job:
    return job._with(**target["job"], model=job.model._with(**target["model"]), data=job.data._with(**target["data"]))


def _alone(arguments: Any, targets: Targets) -> Any:
    """For a chunk of one target, which in a plain call runs as a single target does."""
    function, job, shared = arguments
    results, common = set_aside_common(function(_with_target(job, index(targets, np.s_[..., 0])), *shared))
    return index(fetched(results), np.s_[..., None]), common


@compiled
def _side_by_side(arguments: Any, targets: Targets) -> Any:
    function, job, shared = arguments
    results, common = jax.vmap(
        lambda target: set_aside_common(function(_with_target(job, target), *shared)), -1, (-1, 0)
    )(targets)
    return results, index(common, 0)


def _loop_in_python(arguments: Any, targets: Targets, count: int, size: int) -> Any:
    results = None
    for turn in progress.parts(-(-count // size)):
        columns = np.s_[..., turn * size : (turn + 1) * size]
        chunk, length = index(targets, columns), min(size, count - turn * size)
        if length < size:
            chunk = index(chunk, np.s_[..., np.minimum(np.arange(size), length - 1)])
        own, common = to_host((_side_by_side if size > 1 else _alone)(arguments, chunk))
        if results is None:
            results = jax.tree.map(lambda a: np.empty((*a.shape[:-1], count), a.dtype), own)
        for whole, part in zip(jax.tree.leaves(results), jax.tree.leaves(own)):
            whole[columns] = part[..., :length]
    return results, common


def _loop_in_program(arguments: Any, targets: Targets, limit: int) -> Any:
    count = len(targets["data"]["status"])
    size = even_size(count, limit)

    @jax.jit  # traced once, for its shapes and for the loop
    def of_chunk(start: Array) -> Any:
        chunk = jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, size, -1), targets)
        return (_side_by_side if size > 1 else _alone)(arguments, chunk)

    def write_chunk(state: Any, start: Array) -> tuple[Any, None]:
        """Results go straight to their place, since stacking and transposing them would hold them twice."""
        own, common = of_chunk(start)
        return (
            jax.tree.map(lambda a, b: lax.dynamic_update_slice_in_dim(a, b, start, -1), state[0], own),
            common,
        ), None

    starts = np.minimum(np.arange(0, count, size, dtype=np.int32), count - size)
    if len(starts) == 1:
        return of_chunk(starts[0])
    own, common = of_chunk.eval_shape(starts[0])
    results = jax.tree.map(lambda a: jnp.zeros((*a.shape[:-1], count), a.dtype), own)
    return lax.scan(write_chunk, (results, zeros_for(common)), starts)[0]
