"""The loop over targets: in chunks, side by side within a chunk, and device by device if y is sharded."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.failure import Status, any_fault, status_where
from jaxreg.core.flow import even_size, zeros_for
from jaxreg.core.tree import Array, index
from jaxreg.data.dataset import Target
from jaxreg.engine.job import OpenJob
from jaxreg.models.base import Model
from jaxreg.models.problem import Settings
from jaxreg.results.fit import map_fits


class Task(NamedTuple):
    """One target's share of a job."""

    model: Model
    target: Target
    start: Array | None
    status: Array  # failed already, if the input is bad


def for_each_target(opened: OpenJob, function: Callable[[Task], Any]) -> Any:
    """Call `function` for each target. With several, every array that is a target's own gains a last axis."""
    job, model = opened.job, opened.job.model
    if not job.plan.several_targets:
        return function(Task(model, opened.target, job.start, status_where(opened.invalid, Status.BAD_INPUT)))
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
        task = Task(model._with(**settings), target, start, status_where(bad, Status.BAD_INPUT))
        return set_aside_common(function(task))

    def of_shard(arrays: Any, settings: Settings) -> Any:
        def of_column(column: Array) -> Any:
            own = jax.tree.map(lambda a, is_shared: a if is_shared else a[:, column], arrays, shared)
            return of_target(own, index(settings, column))

        length = count // shards
        size = even_size(length, job.plan.chunking.targets)

        @jax.jit  # traced once, for its shapes and for the loop
        def of_chunk(start: Array) -> Any:
            columns = start + jnp.arange(size, dtype=np.int32)
            results, common = jax.vmap(of_column)(columns) if size > 1 else index(of_column(start), None)
            return jax.tree.map(lambda a: jnp.moveaxis(a, 0, -1), results), index(common, 0)

        def write_chunk(state: Any, start: Array) -> tuple[Any, None]:
            """Results go straight to their place, since stacking and transposing them would hold them twice."""
            results, common = of_chunk(start)
            written = jax.tree.map(lambda a, b: lax.dynamic_update_slice_in_dim(a, b, start, -1), state[0], results)
            return (written, common), None

        starts = np.minimum(np.arange(0, length, size, dtype=np.int32), length - size)
        if len(starts) == 1:
            return of_chunk(starts[0])
        results, common = of_chunk.eval_shape(starts[0])
        results = jax.tree.map(lambda a: jnp.zeros((*a.shape[:-1], length), a.dtype), results)
        return lax.scan(write_chunk, (results, zeros_for(common)), starts)[0]

    if shards == 1:
        return put_back_common(*of_shard(own, own_settings))
    # Each device walks through its own targets.
    arrays = jax.tree.map(lambda a, is_shared: a if is_shared else a.reshape(len(a), shards, -1), own, shared)
    axes = jax.tree.map(lambda is_shared: None if is_shared else 1, shared)
    settings = {name: value.reshape(shards, -1) for name, value in own_settings.items()}
    results, common = jax.vmap(of_shard, (axes, 0), (-2, 0))(arrays, settings)
    return put_back_common(jax.tree.map(lambda a: a.reshape(*a.shape[:-2], count), results), index(common, 0))


def set_aside_common(tree: Any) -> tuple[Any, list[dict[str, Any]]]:
    common: list[dict[str, Any]] = []
    map_fits(lambda fit: common.append(fit._parts()[1]), tree)
    return map_fits(lambda fit: fit._parts()[0], tree), common


def put_back_common(tree: Any, common: list[dict[str, Any]]) -> Any:
    parts = iter(common)
    return map_fits(lambda fit: fit._with(**next(parts)), tree)
