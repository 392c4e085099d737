"""Compiled programs on disk, so that a new process neither traces nor compiles them again.

Loading an entry runs code from it, so one is read only if nobody else could have written it. Whatever goes wrong with
the folder or an entry costs a compile, and nothing more.
"""

import collections
import contextlib
import functools
import hashlib
import io
import os
import pickle
import platform
import stat
import tempfile
import types
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np
import platformdirs

MAX_BYTES = 1 << 30  # beyond this, the entries that were used longest ago are deleted
_CHECKS_PER_LIMIT = 100  # listing a full folder is slow, so it is done after each such share of the limit is written
_SUFFIX = ".jaxreg"
_DIGEST_BYTES = 32
_VERSIONED_MODULES = ("jaxreg", "jaxlib", "jax._src.tree_util", "numpy", "optax", "builtins")
_SETTINGS = (
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
    "jax_disable_most_optimizations",
    "jax_optimization_level",
    "jax_memory_fitting_level",
)
# Read on import, so that it describes the code that is running even if the files are edited later.
_SOURCE = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py"))))).hexdigest()
_unchecked_bytes: dict[Path, int] = collections.defaultdict(lambda: MAX_BYTES)  # a process checks at its first save


class _KeyPickler(pickle.Pickler):
    """Refuses a user's own function or class, since an edit to it would leave the key as it was."""

    def reducer_override(self, value: Any) -> Any:
        is_code = isinstance(value, type | types.FunctionType | types.BuiltinFunctionType)
        if is_code and not f"{value.__module__}.".startswith(tuple(f"{name}." for name in _VERSIONED_MODULES)):
            raise pickle.PicklingError(f"{value!r} may be edited")
        return NotImplemented


@functools.cache
def _processor() -> str:
    """The instructions that a program may use. A home folder can be shared by machines of several kinds."""
    with contextlib.suppress(OSError, StopIteration), open("/proc/cpuinfo") as lines:
        return next(line for line in lines if line.startswith(("flags", "Features")))
    return platform.node()


def entry_for(description: Any, device: Any) -> Path | None:
    """The file for the program of this description, or None if it is not to be stored."""
    folder = os.environ.get("JAXREG_CACHE_DIR") or platformdirs.user_cache_dir("jaxreg")
    if folder == "off":
        return None
    software = _SOURCE, jax.__version__, jaxlib.__version__, np.__version__, platform.python_version()
    hardware = _processor(), os.cpu_count(), device.client.platform_version, device.device_kind, device.id
    settings = os.environ.get("XLA_FLAGS"), [str(getattr(jax.config, name, None)) for name in _SETTINGS]
    key = io.BytesIO()
    pickler = _KeyPickler(key)
    pickler.fast = True  # equal values then give equal bytes, whichever of them are the same object
    try:
        pickler.dump((software, hardware, settings, description))
    except Exception:  # a user's object may fail to pickle in any way
        return None
    return Path(os.path.expanduser(folder), hashlib.sha256(key.getvalue()).hexdigest() + _SUFFIX)


def _is_private(status: os.stat_result) -> bool:
    """On Windows, the user's cache folder is guarded by its access list instead."""
    others_can_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return os.name == "nt" or (status.st_uid == os.getuid() and not others_can_write)


def _digest(entry: Path, content: bytes) -> bytes:
    """It covers the name too, so that one entry cannot stand in for another."""
    return hashlib.sha256(entry.name.encode() + content).digest()


def load(entry: Path) -> Any:
    """What was saved there, or None."""
    with contextlib.suppress(OSError):
        if not (_is_private(entry.parent.stat()) and entry.is_file()):
            return None
        with entry.open("rb") as file:
            digest, content = file.read(_DIGEST_BYTES), file.read()
            if not _is_private(os.fstat(file.fileno())) or digest != _digest(entry, content):
                return None
        with contextlib.suppress(OSError):  # a read-only folder still serves
            entry.touch()
        return pickle.loads(content)
    return None


def save(entry: Path, value: Any) -> None:
    """Another process sees either the whole entry or none."""
    content = pickle.dumps(value)
    with contextlib.suppress(OSError):
        entry.parent.mkdir(0o700, parents=True, exist_ok=True)
        if not _is_private(entry.parent.stat()):
            return
        descriptor, partial = tempfile.mkstemp(_SUFFIX, dir=entry.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(_digest(entry, content) + content)
            os.replace(partial, entry)
        finally:
            Path(partial).unlink(missing_ok=True)
        _unchecked_bytes[entry.parent] += len(content)
        if _unchecked_bytes[entry.parent] > MAX_BYTES / _CHECKS_PER_LIMIT:
            _unchecked_bytes[entry.parent] = 0
            _delete_oldest(entry.parent)


def _delete_oldest(folder: Path) -> None:
    entries, total = [(entry.stat(), entry) for entry in folder.glob(f"*{_SUFFIX}")], 0
    for status, entry in sorted(entries, key=lambda pair: -pair[0].st_mtime):
        total += status.st_size
        if total > MAX_BYTES:
            entry.unlink(missing_ok=True)
