"""Size classes: arrays are padded to one of a few sizes, so that nearby shapes share their compiled programs."""

from typing import Any

import numpy as np

from jaxreg.core.tree import Array

FINE = 16  # sizes for each doubling; padding then adds at most 6%


def size_class(size: int, per_doubling: int = FINE) -> int:
    """The first size, from `size` up, among so many evenly spaced ones between two powers of 2."""
    step = max(2 ** (size - 1).bit_length() // (2 * per_doubling), 1)
    return -(-size // step) * step


def coarse_class(size: int, least: int) -> int:
    """The first of `least` times a power of 4."""
    return least if size <= least else coarse_class(size, 4 * least)


def resized(values: Array, length: int, axis: int = 0, fill: Any = 0) -> Array:
    """A host array, cut or padded along one axis. One of the right length may be any kind of array."""
    if values.shape[axis] == length:
        return values
    shape, leading = list(values.shape), (slice(None),) * (axis % values.ndim)
    if length < shape[axis]:
        return values[(*leading, slice(length))]
    shape[axis] = length
    padded = np.full(shape, fill, values.dtype)
    padded[(*leading, slice(values.shape[axis]))] = values
    return padded
