"""What the default device can hold, and what size of work suits it."""

import functools
import os

import jax
import numpy as np


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


@functools.cache
def device_bytes() -> float:
    if stats := jax.local_devices()[0].memory_stats():
        return float(stats["bytes_limit"])
    return float(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")) if hasattr(os, "sysconf") else np.inf


def comfortable_bytes() -> int:
    """Beyond this a chunk is no faster: on a CPU it has left the cache."""
    return 1 << (26 if on_cpu() else 31)
