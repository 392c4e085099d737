"""The line between the caller's arrays and compiled code: host data in, NumPy out; JAX in, JAX out."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.device import on_cpu
from jaxreg.core.linalg import for_cpu_alone
from jaxreg.core.sharding import explicit_mesh, with_automatic_axes
from jaxreg.core.tree import Array, Tree

_ALIGNMENT = 64
_HOST_TYPES = (np.ndarray, np.generic, float, int)
LARGE_BYTES = 1 << 18


@jax.jit
def _probe() -> Array:
    return jnp.zeros(())


def _compile(
    function: Callable[..., Any], structure: Any, shapes: Any, outermost: bool, mesh: Any
) -> Callable[..., Any]:
    def jaxreg(*leaves: Array) -> Any:
        with for_cpu_alone(outermost and on_cpu()):
            return function(*structure.unflatten(leaves))

    traceable = jaxreg if mesh is None else with_automatic_axes(jaxreg, mesh)
    # JAX 0.10 compiles for the CPU in half the time without its new emitters. Only an outermost jit takes options.
    old_emitters = outermost and jax.__version_info__[:2] == (0, 10)
    return jax.jit(traceable, compiler_options={"xla_cpu_use_fusion_emitters": False} if old_emitters else None)


# A compiled solver holds about a thousand memory mappings, and Linux ends a process that passes 65,530.
# JAX's own cache would get there after a hundred shapes, so programs are kept here, and the oldest let go.
_solver_program = functools.lru_cache(maxsize=40)(_compile)
_small_program = functools.lru_cache(maxsize=128)(_compile)


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_jax(value: Any) -> bool:
    """The first test is much the quicker, which shows on small calls."""
    return not isinstance(value, _HOST_TYPES) and isinstance(value, jax.Array)


class Boundary(NamedTuple):
    """How one call meets its caller."""

    dtype: np.dtype[Any]
    on_host: bool  # no JAX array came in, so none goes out
    traced: bool  # values are unknown, so failure is NaN and not an exception

    @classmethod
    def of(cls, data_types: list[np.dtype[Any]], arguments: Any) -> "Boundary":
        """The boundary for data of these types, given everything else that may be a JAX array."""
        arrays = [leaf for leaf in jax.tree.leaves(arguments) if is_jax(leaf)]
        traced = any(map(is_traced, arrays)) or is_traced(_probe())
        on_host = not (traced or arrays)
        widths = [kind.itemsize for kind in data_types if kind.kind not in "biu"]
        double = max(widths, default=8) > 4 and (on_host or jax.dtypes.canonicalize_dtype(np.float64) == np.float64)
        return cls(np.dtype(np.float64 if double else np.float32), on_host, traced)

    def cast(self, value: Any) -> Array:
        """One dtype for `1`, `1.0` and a float32 scalar, so that they share a compiled program."""
        if is_jax(value):
            return jnp.asarray(value, self.dtype)
        return np.asarray(value, self.dtype)

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        double = self.dtype == np.float64
        return jax.enable_x64(double) if self.on_host or (double and not self.traced) else contextlib.nullcontext()

    def run(self, function: Callable[..., Any], *arguments: Any, solver: bool = False) -> Any:
        """Call `function` compiled. It must be hashable, and the same object from call to call."""
        leaves, structure = jax.tree.flatten(arguments)
        shapes = (self.dtype, *[getattr(leaf, "shape", ()) for leaf in leaves])
        mesh = None if self.on_host else explicit_mesh(leaves)
        program = (_solver_program if solver else _small_program)(
            function, structure, shapes, not self.traced, mesh and mesh.abstract_mesh
        )
        with self.precision():
            result = program(*leaves)
            return jax.tree.map(lambda leaf: np.array(leaf)[()], result) if self.on_host else result


def copy_host_arrays(tree: Tree) -> Tree:
    """So that a result shares no memory with the caller's arrays."""
    return jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, tree)


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> Array:
    """A host array that JAX's CPU backend uses in place; it copies any other, several times more slowly."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    buffer = np.empty(size + _ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT
    return buffer[start : start + size].view(dtype).reshape(shape)


def namespace(*arrays: Any) -> Any:
    """NumPy, unless one of the arrays is JAX's."""
    return jnp if any(map(is_jax, arrays)) else np
