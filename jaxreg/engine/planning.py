"""Pad a job to a size class and cut it to fit the device's memory, or refuse it before it starts."""

import re
from typing import Any, NamedTuple

import numpy as np

from jaxreg.core.boundary import Boundary
from jaxreg.core.flow import even_size
from jaxreg.core.memory import memory_of
from jaxreg.core.padding import coarse_class, size_class
from jaxreg.models.base import Model
from jaxreg.models.problem import Plan

_UNITS = {"b": 1} | {
    prefix + ending: base**power
    for ending, base in (("b", 1000), ("ib", 1024))
    for power, prefix in enumerate("kmgt", 1)
}
_MARGIN = 1.3  # for the copies that the compiler adds to a model's own arrays
_MAX_OPERATIONS = 1e16  # days on one machine
_USABLE_SHARE = 0.85  # of a device's memory
_MAX_PADDING = 1.1  # times the rows, the columns and the operations
_FREE_OPERATIONS = 5e7  # any padding may add so many, which take a few milliseconds
_OPERATIONS_TO_COPY = 100  # an entry of X
_FEWEST_ROWS = 128  # in the smallest size class
_FEWEST_COLUMNS, _FEWEST_COLUMNS_IF_FEW_ROWS = 64, 16
_SLOW_STRIDE = 128  # row lengths that are multiples of this are avoided
_VECTOR_LENGTH = 8  # entries in a SIMD register
_SIZES_PER_DOUBLING = (1, 2, 4, 8, 16, 32)  # in each finer series of size classes


class MemoryLimitError(MemoryError, ValueError):
    """A job cannot fit, however it is cut."""


def _parse_bytes(limit: Any) -> float | None:
    if limit is None:
        return None
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*([a-z]+)\s*", limit.lower()) if isinstance(limit, str) else None
    if match and match[2] in _UNITS:
        limit = float(match[1]) * _UNITS[match[2]]
    if not isinstance(limit, int | float | np.number) or not limit > 0:
        raise ValueError(f'max_memory must be a positive number of bytes, or a size such as "2GB"; got {limit!r}')
    return float(limit)


class Budget(NamedTuple):
    """The memory that a job may use."""

    bytes: float
    is_given: bool  # as `max_memory`
    copies_of_x: int  # that it must hold

    @classmethod
    def of(cls, max_memory: Any, boundary: Boundary) -> Budget:
        """A traced call runs later, and several hosts must make one plan, so those go by the total memory."""
        if given := _parse_bytes(max_memory):
            return cls(given, True, 1)
        total, free = memory_of(boundary.jax_device)
        if boundary.in_python:
            return cls(_USABLE_SHARE * free, False, 1)
        return cls(_USABLE_SHARE * total, False, 2)  # the caller's own X is in that total too


def rows_per_chunk(plan: Plan, budget: Budget) -> int:
    room = min(plan.device.chunk_bytes / 8, budget.bytes / 32 if budget.is_given else np.inf)
    return max(int(room // (plan.p * plan.itemsize)), 16)


def _off_stride(size: int) -> int:
    """Rows that start a large power of 2 apart compete for the same lines of the cache, which slows transposes."""
    return size + _VECTOR_LENGTH * (size % _SLOW_STRIDE == 0)


def padded(plan: Plan, model: Model, pads_columns: bool, saves_memory: bool) -> Plan:
    """With the rows and columns of the coarsest size class that costs little more, and calls for the same method."""
    n, p = plan.n, plan.p

    def operations(plan: Plan) -> float:
        return model.cost(plan).operations + _OPERATIONS_TO_COPY * plan.x_bytes / plan.itemsize

    own, method = operations(plan), model.method(plan)
    fewest_columns = _FEWEST_COLUMNS if n > _FEWEST_ROWS else _FEWEST_COLUMNS_IF_FEW_ROWS
    shapes = [(coarse_class(n, _FEWEST_ROWS), coarse_class(p, fewest_columns))]
    shapes += [(_off_stride(size_class(n, sizes)), _off_stride(size_class(p, sizes))) for sizes in _SIZES_PER_DOUBLING]
    for rows, columns in dict.fromkeys(shapes):
        columns = columns if pads_columns else p
        x_bytes = plan.x_bytes if plan.sparse else plan.x_bytes // (n * p) * rows * columns
        larger = plan._replace(n=rows, p=columns, x_bytes=x_bytes)
        work = operations(larger)
        is_free = work <= own + _FREE_OPERATIONS and not saves_memory
        is_close = max(rows / n, columns / p, work / own) <= _MAX_PADDING
        if (is_free or is_close) and model.method(larger) == method:
            return larger
    return plan


def chunked(plan: Plan, model: Model, scored: int, returned: float, budget: Budget) -> Plan:
    """With chunks that fit the memory.

    `scored` counts the predictions that one fold and point need, and `returned` the entries in one target's result.
    """
    cost = model.cost(plan)
    if cost.operations > _MAX_OPERATIONS:
        raise ValueError(
            f"this job needs about {cost.operations:.0e} operations, too many to finish; "
            "use fewer folds or a smaller grid"
        )
    held = budget.copies_of_x * plan.x_bytes / plan.row_shards
    held += (plan.n + returned) * plan.targets * plan.itemsize / plan.target_shards
    spare = (budget.bytes - held) / (_MARGIN * plan.itemsize) - cost.shared
    # Each program should end within about a second, so that a call can be stopped.
    most_lanes = plan.sets * plan.points * plan.targets * plan.device.operations_per_second / max(cost.operations, 1)
    most_lanes = np.inf if plan.traced else most_lanes
    block = even_size(plan.points, cost.block)

    def need(sets: int, points: int, targets: int) -> float:
        lanes = cost.per_solve * min(points, block) + cost.per_lane * points
        return sets * cost.per_set + targets * (sets * (lanes + cost.per_task) + 3 * scored * points)

    least = plan.sets if plan.sets <= 2 else 1  # one fold may stand for leaving out each row in turn
    sets = int(max(min(plan.sets, cost.sets, np.inf if cost.shares_work else most_lanes), least))
    while need(sets, block, 1) > spare and (sets > least or block > 1):
        if block > 1 and (sets == least or need(sets, 1, 1) <= spare):
            block //= 2
        else:
            sets //= 2
    if need(sets, block, 1) > spare:
        needed = held + _MARGIN * (cost.shared + need(least, 1, 1)) * plan.itemsize
        source = "max_memory allows" if budget.is_given else "the device has room for"
        raise MemoryLimitError(
            f"this job needs at least {needed / 1e6:,.1f} MB, and {source} {budget.bytes / 1e6:,.1f} MB; "
            "use float32, keep fewer results or targets, or raise max_memory"
        )
    # Chunks should be wide enough to repay reading what they share, and setting up a solver's own arrays.
    first_block = need(sets, block, 1)
    ample = max(plan.device.chunk_bytes / plan.itemsize, min(8 * cost.shared, 2 * plan.n * plan.targets, 1 << 25))
    room = min(spare, first_block + max(ample, sets * cost.per_solve * block / 2))
    points = block + (room - first_block) // max(need(sets, block + 1, 1) - first_block, 1)
    points = min(points, np.inf if cost.shares_work else most_lanes / sets)
    points = block * even_size(-(-plan.points // block), int(points // block))
    targets = (room - sets * cost.per_set) // (need(sets, points, 1) - sets * cost.per_set)
    targets = min(targets, most_lanes / (plan.sets * plan.points)) if cost.batches_targets else 1
    sets, targets = even_size(plan.sets, sets), even_size(plan.targets, int(targets))
    targets -= targets % _SLOW_STRIDE == 0
    return plan._replace(chunk_sets=sets, chunk_points=points, chunk_targets=targets, block_size=block)
