"""The loop over targets: in chunks, side by side within a chunk, and device by device if y is sharded."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.failure import Status, any_fault, status_where
from jaxreg.core.flow import chunk_indices, each, even_size
from jaxreg.core.tree import Array, index, join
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
        return set_aside_common(
            function(Task(model._with(**settings), target, start, status_where(bad, Status.BAD_INPUT)))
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
            of_chunk, jnp.asarray(chunk_indices(count // shards, even_size(count // shards, job.plan.chunking.targets)))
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
    return put_back_common(jax.tree.map(lambda a: jnp.moveaxis(a, 0, -1), results), common)


def set_aside_common(tree: Any) -> tuple[Any, list[dict[str, Any]]]:
    common: list[dict[str, Any]] = []
    map_fits(lambda fit: common.append(fit._parts()[1]), tree)
    return map_fits(lambda fit: fit._parts()[0], tree), common


def put_back_common(tree: Any, common: list[dict[str, Any]]) -> Any:
    parts = iter(common)
    return map_fits(lambda fit: fit._with(**next(parts)), tree)
