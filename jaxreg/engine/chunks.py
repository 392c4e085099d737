"""Cut a job to fit the device's memory, or refuse it before it starts."""

import re
from typing import Any, NamedTuple

import numpy as np

from jaxreg.core.device import comfortable_bytes, device_bytes
from jaxreg.core.flow import even_size
from jaxreg.models.problem import Cost, Sizes

_UNITS = {"b": 1} | {
    prefix + ending: base**power
    for ending, base in (("b", 1000), ("ib", 1024))
    for power, prefix in enumerate("kmgt", 1)
}
_MARGIN = 1.3  # for the copies that the compiler adds to a model's own arrays
_MAX_OPERATIONS = 1e17  # days on one machine


class Chunking(NamedTuple):
    """How many training sets, points of the grid and targets are worked on at once."""

    sets: int
    points: int
    targets: int
    block: int  # of those points, the ones that are solved side by side

    def pieces(self, sizes: Sizes) -> int:
        return -(-sizes.sets // self.sets) * -(-sizes.points // self.points) * -(-sizes.targets // self.targets)


def parse_bytes(limit: Any) -> float:
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*([a-z]+)\s*", limit.lower()) if isinstance(limit, str) else None
    if match and match[2] in _UNITS:
        limit = float(match[1]) * _UNITS[match[2]]
    if not isinstance(limit, int | float | np.number) or not limit > 0:
        raise ValueError(f'max_memory must be a positive number of bytes, or a size such as "2GB"; got {limit!r}')
    return float(limit)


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
    spare = (limit - held) / (_MARGIN * sizes.itemsize) - cost.shared
    block = min(cost.block, sizes.points)

    def need(sets: int, points: int, targets: int) -> float:
        """A solver works on one block; only its answers add up over the chunk."""
        lanes = cost.per_lane * (min(points, block) + points / 4 if block > 1 else points)
        return sets * cost.per_set + targets * (sets * (lanes + cost.per_task) + 3 * scored * points)

    least = sizes.sets if folds == 1 else 1  # one split may stand for leaving out each row in turn
    sets = max(min(sizes.sets, cost.sets), least)
    while need(sets, block, 1) > spare and (sets > least or block > 1):
        if block > 1 and (sets == least or need(sets, 1, 1) <= spare):
            block //= 2
        else:
            sets //= 2
    if need(sets, block, 1) > spare:
        needed = held + _MARGIN * (cost.shared + need(least, 1, 1)) * sizes.itemsize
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
    return Chunking(even_size(sizes.sets, sets), points, even_size(sizes.targets, targets), block)


class MemoryLimitError(MemoryError, ValueError):
    """A job cannot fit, however it is cut."""
