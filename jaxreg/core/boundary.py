"""The line between the caller's arrays and the engine: host data in, NumPy out; JAX in, JAX out."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxreg.core import progress
from jaxreg.core.device import Device, chosen_device, default_jax_device, describe
from jaxreg.core.programs import Mode, as_one_program, mode, refuse_forked_process
from jaxreg.core.sharding import explicit_mesh
from jaxreg.core.tree import Array, is_jax, is_traced, to_host

_ALIGNMENT = 64
LARGE_BYTES = 1 << 18

# It gives a tracer under `jit`, even where no argument is one, and needs no compiling outside.
_probe = Primitive("jaxreg_probe")
_probe.def_impl(lambda: np.False_)
_probe.def_abstract_eval(lambda: jax.core.ShapedArray((), bool))
mlir.register_lowering(_probe, mlir.lower_fun(lambda: jnp.zeros((), bool), multiple_results=False))


class Boundary(NamedTuple):
    """How one call meets its caller."""

    dtype: np.dtype[Any]
    on_host: bool  # no JAX array came in, so none goes out
    traced: bool  # values are unknown, so failure is NaN and not an exception
    sharded: bool  # an array lies on several devices
    home: Any  # the JAX device that the caller's arrays are committed to, if any
    jax_device: Any  # where the work runs
    device: Device  # how work is cut up there

    @classmethod
    def of(cls, data_types: list[np.dtype[Any]], arguments: Any) -> Boundary:
        """The boundary for data of these types, given everything else that may be a JAX array."""
        refuse_forked_process()
        arrays = [leaf for leaf in jax.tree.leaves(arguments) if is_jax(leaf)]
        traced = any(map(is_traced, arrays)) or is_traced(_probe.bind())
        on_host = not (traced or arrays)
        widths = [kind.itemsize for kind in data_types if kind.kind not in "biu"]
        double = max(widths, default=8) > 4 and (on_host or jax.dtypes.canonicalize_dtype(np.float64) == np.float64)
        devices = set() if traced else {device for array in arrays if array.committed for device in array.devices()}
        sharded = len(devices) > 1 or explicit_mesh(arrays) is not None
        home = next((device for device in devices if device.process_index == jax.process_index()), None)
        worker = home or default_jax_device()
        if double and worker.platform == "tpu" and not (traced or sharded):  # it has no float64 arithmetic
            worker = jax.local_devices(backend="cpu")[0]
        dtype = np.dtype(np.float64 if double else np.float32)
        return cls(dtype, on_host, traced, sharded, home, worker, describe(worker))

    @property
    def in_python(self) -> bool:
        """Whether the engine runs in Python. Otherwise the whole call is one program."""
        return not (self.traced or self.sharded)

    def fetch[Tree](self, tree: Tree) -> Tree:
        """On the host, if the engine runs in Python."""
        return to_host(tree) if self.in_python and not self.on_host else tree

    def cast(self, value: Any) -> Array:
        """One dtype for `1`, `1.0` and a float32 scalar, so that they share a compiled program."""
        if is_jax(value) and not self.in_python:
            return jnp.asarray(value, self.dtype)
        return np.asarray(value, self.dtype)

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """The call's precision and device, and the rules of promotion that this code is written for."""
        double = self.dtype == np.float64
        x64 = double if self.in_python else jax.enable_x64.value
        with (
            jax.enable_x64(x64),
            jax.default_device(self.jax_device if self.in_python else jax.default_device.value),
            chosen_device(self.device),
            jax.numpy_dtype_promotion("standard"),
            jax.numpy_rank_promotion("allow"),
            np.errstate(all="ignore"),
        ):
            yield

    def run[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call `function`, which is `@compiled` or drives such functions. It must be the same from call to call."""
        if self.in_python and self.jax_device != (self.home or default_jax_device()):
            arguments = to_host(arguments)
        with self.context():
            if self.in_python:
                with mode(Mode.PYTHON), jax.disable_jit(False), progress.shown():
                    return to_host(function(*arguments)) if self.on_host else function(*arguments)
            mesh = explicit_mesh(jax.tree.leaves(arguments))
            return as_one_program(function, arguments, not self.traced, mesh and mesh.abstract_mesh)

    def hand_back[Tree](self, result: Tree) -> Tree:
        """In the caller's kind of array. NumPy results are writable, and share no memory with anything else."""
        if not self.on_host:
            return jax.device_put(result, self.home) if self.in_python else result
        seen: set[int] = set()

        def own_copy(leaf: Any) -> Any:
            values = np.asarray(leaf)
            is_own = values.flags.owndata and values.flags.writeable and id(values) not in seen
            seen.add(id(values))
            return (values if is_own else values.copy())[()]

        return jax.tree.map(own_copy, to_host(result))

    def call[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        return self.hand_back(self.run(function, *arguments))


def copy_host_arrays[Tree](tree: Tree) -> Tree:
    """So that a result shares no memory with the caller's arrays."""
    return jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, tree)


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> Array:
    """A host array that JAX's CPU backend uses in place; it copies any other, several times more slowly."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(size + _ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT
    return buffer[start : start + size].view(dtype).reshape(shape)
