"""The device that a call runs on. Everything that differs between devices reads this record."""

import functools
import os
import re
from typing import Any, NamedTuple, Self

import jax

from jaxreg.core.memory import memory_of

# On other cards, float64 runs at a small fraction of the speed of float32.
_FAST_FLOAT64_CARDS = re.compile(r"\b(G?[PVAHB][1289]00|A30|H20|MI\d+\w*)\b")
_CHUNKS_IN_MEMORY = 16  # a memory limit must have room for at least so many chunks


class Device(NamedTuple):
    """The sizes and methods that suit a device. The defaults are those of a CPU."""

    is_cpu: bool = True
    accelerator_schedule: bool = False  # wide kernels and few waits for the host; a CPU can be made to follow it
    fast_float64: bool = True
    chunk_bytes: int = 1 << 26  # a larger chunk of work is no faster
    tile_rows: int = 512  # of X, that a Hessian takes at a time
    block_widening: int = 1  # multiplies the points of a path that are solved side by side
    turns_per_test: int = 1  # of a loop that runs until it converges
    operations_per_second: int = 3 * 10**10

    def within(self, limit: float) -> Self:
        """With chunks that take a small part of so many bytes. Their size is compiled in, so it is a power of 2."""
        if not self.accelerator_schedule:
            return self
        most = int(min(self.chunk_bytes, limit / _CHUNKS_IN_MEMORY + 1))
        return self._replace(chunk_bytes=2 ** (most.bit_length() - 1))


CPU = Device()
_ACCELERATOR = Device(
    is_cpu=False,
    accelerator_schedule=True,
    chunk_bytes=1 << 31,
    tile_rows=4096,
    block_widening=7,
    turns_per_test=6,
    operations_per_second=3 * 10**12,
)
chosen_device = jax.make_user_context(None)


def default_jax_device() -> Any:
    """The one that `jax.default_device` names, or else the first."""
    chosen = jax.default_device.value
    return jax.local_devices(backend=chosen)[0] if chosen is None or isinstance(chosen, str) else chosen


def describe(jax_device: Any) -> Device:
    return _describe(jax_device, os.environ.get("JAXREG_SCHEDULE", ""))


def current_device() -> Device:
    """That of the call under way. JAX may trace a derivative after the call has ended, and gets the default."""
    return chosen_device.value or describe(default_jax_device())


@functools.cache
def _describe(jax_device: Any, schedule: str) -> Device:
    platform = jax_device.platform
    if schedule not in ("", "accelerator"):
        raise ValueError(f'JAXREG_SCHEDULE must be "accelerator", or not set; got {schedule!r}')
    if platform == "cpu":
        return _ACCELERATOR._replace(is_cpu=True) if schedule else CPU
    if platform not in ("gpu", "tpu"):
        raise RuntimeError(
            f"jaxreg runs on a CPU, a CUDA or ROCm GPU, or a TPU, and not on {platform!r}; "
            'set JAX_PLATFORMS=cpu, or call it under jax.default_device("cpu")'
        )
    fast_float64 = bool(_FAST_FLOAT64_CARDS.search(jax_device.device_kind))
    return _ACCELERATOR._replace(fast_float64=fast_float64).within(memory_of(jax_device).total)
