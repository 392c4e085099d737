"""Cut a job to fit the device's memory, or refuse it before it starts."""

import functools
import os
import re
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.core.flow import even_size
from jaxreg.models.problem import Cost, Sizes

_UNITS = {
    "b": 1,
    "kb": 10**3,
    "mb": 10**6,
    "gb": 10**9,
    "tb": 10**12,
    "kib": 2**10,
    "mib": 2**20,
    "gib": 2**30,
    "tib": 2**40,
}
_MAX_SETS = 33
_MAX_OPERATIONS = 1e17  # days on one machine


class Chunking(NamedTuple):
    """How many folds, points of the grid and targets are worked on at once."""

    folds: int
    points: int
    targets: int
    block: int


def parse_bytes(limit: Any) -> float:
    if (
        isinstance(limit, str)
        and (match := re.fullmatch(r"\s*(\d+\.?\d*)\s*([a-z]+)\s*", limit.lower()))
        and match[2] in _UNITS
    ):
        limit = float(match[1]) * _UNITS[match[2]]
    if not isinstance(limit, int | float | np.number) or not limit > 0:
        raise ValueError(f'max_memory must be a positive number of bytes, or a size such as "2GB"; got {limit!r}')
    return float(limit)


@functools.cache
def device_bytes() -> float:
    if stats := jax.local_devices()[0].memory_stats():
        return float(stats["bytes_limit"])
    return float(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")) if hasattr(os, "sysconf") else np.inf


def comfortable_bytes() -> int:
    """Beyond this a chunk is no faster: on a CPU it has left the cache."""
    return 1 << (26 if jax.default_backend() == "cpu" else 31)


def rows_per_chunk(p: int, itemsize: int, max_memory: float | None) -> int:
    room = min(comfortable_bytes() / 8, (max_memory or np.inf) / 32)
    return max(int(room // (p * itemsize)), 16)


def plan(cost: Cost, sizes: Sizes, folds: int, scored: int, held: float, max_memory: float | None) -> Chunking:
    """`scored` counts the predictions for one fold and point. `held` is the bytes of the data and the results."""
    if cost.operations > _MAX_OPERATIONS:
        raise ValueError(
            f"this job needs about {cost.operations:.0e} operations, too many to finish; "
            "use fewer folds or a smaller grid"
        )
    limit = max_memory or 0.85 * device_bytes()
    spare = (limit - held) / sizes.itemsize - cost.shared
    block = min(cost.block, sizes.points)

    def need(sets: int, points: int, targets: int) -> float:
        """A solver works on one block; only its answers add up over the chunk."""
        lanes = cost.per_lane * (min(points, block) + points / 4 if block > 1 else points)
        return sets * cost.per_set + targets * (sets * (lanes + cost.per_task) + 3 * scored * points)

    sets = min(sizes.sets, _MAX_SETS)
    while need(sets, block, 1) > spare and (sets > 1 or block > 1):
        if block > 1 and (sets == 1 or need(sets, 1, 1) <= spare):
            block //= 2
        else:
            sets //= 2
    if need(sets, block, 1) > spare:
        needed = held + (cost.shared + need(1, 1, 1)) * sizes.itemsize
        source = "max_memory allows" if max_memory else "the device has room for"
        raise MemoryLimitError(
            f"this job needs at least {needed / 1e6:,.1f} MB, and {source} {limit / 1e6:,.1f} MB; "
            "use float32, keep fewer results or targets, or raise max_memory"
        )
    # Chunks of targets should be wide enough to repay reading what they share.
    ample = max(comfortable_bytes() / sizes.itemsize, min(8 * cost.shared, 2 * sizes.n * sizes.targets, 1 << 25))
    room = min(spare, need(sets, block, 1) + ample)
    points = block
    while not cost.streams and points < sizes.points and need(sets, points + block, 1) <= room:
        points += block
    points = min(sizes.points, -(-even_size(sizes.points, points) // block) * block)
    per_target = need(sets, points, 1) - sets * cost.per_set
    targets = int((room - sets * cost.per_set) // per_target) if cost.batches_targets else 1
    return Chunking(
        folds if sets == sizes.sets else even_size(folds, min(sets, folds - 1)),
        points,
        even_size(sizes.targets, targets),
        block,
    )


class MemoryLimitError(MemoryError, ValueError):
    """A job cannot fit, however it is cut."""
