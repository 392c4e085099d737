"""Arrays that are spread over several devices. JAX's compiler does the partitioning."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxreg.core.tree import Array


def _layout(array: Array) -> Any:
    """Under a transform, only explicit axes can be seen."""
    if not isinstance(array, jax.Array):
        return None
    sharding = jax.typeof(array).sharding if isinstance(array, jax.core.Tracer) else array.sharding
    return sharding if isinstance(sharding, NamedSharding) and not sharding.mesh.empty else None


def shards(array: Array, axis: int) -> int:
    """How many parts one axis is cut into."""
    layout = _layout(array)
    return 1 if layout is None or array.ndim <= axis else array.shape[axis] // layout.shard_shape(array.shape)[axis]


def explicit_mesh(leaves: Sequence[Array]) -> Any:
    meshes = [layout.mesh for layout in map(_layout, leaves) if layout is not None] + [jax.sharding.get_abstract_mesh()]
    return next((mesh for mesh in meshes if AxisType.Explicit in mesh.axis_types), None)


def with_automatic_axes(function: Callable[..., Any], mesh: Any) -> Callable[..., Any]:
    """`function` with its layout left to the compiler, where explicit axes would ask for one at every product."""

    def automatic(*leaves: Array) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(function, out_sharding=NamedSharding(mesh, PartitionSpec()))(*leaves)

    return automatic
