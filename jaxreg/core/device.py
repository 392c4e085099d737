"""What the default device can hold, and what size of work suits it."""

import os
from typing import Any

import jax
import numpy as np


def current_device() -> Any:
    """The one that `jax.default_device` names, or else the first."""
    chosen = jax.default_device.value
    return jax.local_devices(backend=chosen)[0] if chosen is None or isinstance(chosen, str) else chosen


def on_cpu() -> bool:
    return bool(current_device().platform == "cpu")


def device_bytes() -> float:
    if stats := current_device().memory_stats():
        return float(stats["bytes_limit"])
    return float(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")) if hasattr(os, "sysconf") else np.inf


def comfortable_bytes() -> int:
    """Beyond this a chunk is no faster: on a CPU it has left the cache."""
    return 1 << (26 if on_cpu() else 31)
