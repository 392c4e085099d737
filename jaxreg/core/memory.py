"""The memory that is free now, on a device or on the host."""

import math
import os
import re
from pathlib import Path
from typing import Any

_HOST = Path("/proc/meminfo")
_CONTAINER = Path("/sys/fs/cgroup")
# For each version of Linux's control groups: the limit, the statistics, and the one that counts memory in use.
_CONTAINER_FILES = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)


def free_bytes(jax_device: Any) -> float:
    if stats := jax_device.memory_stats():
        return float(stats["bytes_limit"] - stats["bytes_in_use"])
    if not _HOST.exists():  # outside Linux, only the total is known
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf
    return min(1024 * _entry(_HOST, "MemAvailable:"), _free_in_container())


def _free_in_container() -> float:
    for limit_file, statistics, in_use in _CONTAINER_FILES:
        if (_CONTAINER / limit_file).exists() and (limit := (_CONTAINER / limit_file).read_text().strip()) != "max":
            return int(limit) - _entry(_CONTAINER / statistics, in_use)
    return math.inf


def _entry(file: Path, name: str) -> int:
    return sum(map(int, re.findall(rf"^{name} +(\d+)", file.read_text(), re.MULTILINE)))
