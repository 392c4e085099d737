"""How much memory a device or the host has, and how much of it is free now."""

import math
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

_HOST = Path("/proc/meminfo")
_CONTAINER = Path("/sys/fs/cgroup")
# For each version of Linux's control groups: the limit, the statistics, and the one that counts memory in use.
_CONTAINER_FILES = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)


class Memory(NamedTuple):
    total: float
    free: float


def memory_of(jax_device: Any) -> Memory:
    if stats := jax_device.memory_stats():
        return Memory(stats["bytes_limit"], stats["bytes_limit"] - stats["bytes_in_use"])
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf
    if not _HOST.exists():  # outside Linux, only the total is known
        return Memory(total, total)
    container = _container_memory()
    return Memory(min(total, container.total), min(1024 * _entry(_HOST, "MemAvailable:"), container.free))


def _container_memory() -> Memory:
    for limit_file, statistics, in_use in _CONTAINER_FILES:
        if (_CONTAINER / limit_file).exists() and (limit := (_CONTAINER / limit_file).read_text().strip()) != "max":
            return Memory(int(limit), int(limit) - _entry(_CONTAINER / statistics, in_use))
    return Memory(math.inf, math.inf)


def _entry(file: Path, name: str) -> int:
    return sum(map(int, re.findall(rf"^{name} +(\d+)", file.read_text(), re.MULTILINE)))
