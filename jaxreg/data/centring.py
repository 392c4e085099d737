"""Move the data's origin to a typical row, so that a timestamp keeps its digits in every later product."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.boundary import LARGE_BYTES, Boundary, aligned_empty
from jaxreg.core.padding import resized
from jaxreg.core.programs import compiled
from jaxreg.core.tree import Array, is_jax, is_traced, namespace
from jaxreg.data.compact import Compact
from jaxreg.data.convert import is_sparse
from jaxreg.data.matrix import Matrix
from jaxreg.data.sparse import Sparse

_SAMPLED_AT = np.array([1 / 6, 1 / 2, 5 / 6], np.float32)
_CENTRED_ON_DEVICE_FROM = 1 << 25  # bytes
_MAX_GROWTH = 1.25  # of a large X, by padding


def typical_row(values: Array, live: Array) -> Array:
    """Each column's median over three live rows: exact for a constant column, and blind to one outlier."""
    xp = namespace(values, live)
    seen = xp.cumsum(live)
    rows = (seen <= (seen[-1] * _SAMPLED_AT).astype(seen.dtype)[:, None]).sum(1)
    sample = values[xp.minimum(rows, len(live) - 1)]
    a, b, c = xp.where(xp.isfinite(sample), sample, 0)
    return xp.maximum(xp.minimum(a, b), xp.minimum(xp.maximum(a, b), c))


def split(values: Array, dtype: Any) -> tuple[Array, Array]:
    """Host values as a sum of two narrower arrays."""
    high = values.astype(dtype)
    with np.errstate(invalid="ignore"):
        return high, (values - high).astype(dtype)


def narrows(values: Array, dtype: Any) -> bool:
    """Whether casting these host values would round them."""
    return isinstance(values, np.ndarray) and not np.can_cast(values.dtype, dtype) and dtype == np.float32


def in_two_parts(values: Array, boundary: Boundary) -> tuple[Array, Array | None]:
    """New rows on their way to `measured_from`, with nothing lost to rounding."""
    return split(values, boundary.dtype) if narrows(values, boundary.dtype) else (boundary.cast(values), None)


def measured_from(origin: Array, parts: tuple[Array, Array | None]) -> Array:
    high, low = parts
    return (high - origin[0]) + (-origin[1] if low is None else low - origin[1])


def subtract_into(buffer: Any, values: Any, origin: Any) -> Array:
    """Fill the leading corner of `buffer` with host `values` less `origin`, and the rest with 0."""
    with np.errstate(over="ignore"):
        np.subtract(values, origin, out=buffer[tuple(map(slice, values.shape))])
    buffer[len(values) :] = 0
    if values.ndim == 2:
        buffer[:, values.shape[1] :] = 0
    return buffer


def is_compact(values: Array) -> bool:
    narrow = values.dtype.kind in "biu" and values.dtype.itemsize == 1
    return narrow and not is_sparse(values) and values.size > LARGE_BYTES


def pack(
    values: Array, shape: tuple[int, int], live: Array, typical: Array | None, boundary: Boundary
) -> tuple[Matrix, Array] | None:
    """X padded to `shape`, and its origin, if it is to stay sparse or narrow."""
    n = values.shape[0]
    if is_sparse(values):
        if boundary.traced:
            raise TypeError("a SciPy sparse X works in plain calls only; call the verb outside jit, vmap and grad")
        return Sparse.of(values, shape, live[:n], np.flatnonzero(() if typical is None else typical), boundary.dtype)
    if not is_compact(values):
        return None
    if isinstance(values, np.ndarray):
        values, source = aligned_empty(shape, values.dtype), values
        values[:n, : source.shape[1]], values[n:], values[:, source.shape[1] :] = source, 0, 0
    origin = np.zeros(values.shape[1], values.dtype) if typical is None else typical_row(values, typical)
    return Compact(values, origin.astype(values.dtype), boundary.dtype), origin


def centre_on_host(
    values: Array, shape: tuple[int, ...], live: Array, typical: Array | None, boundary: Boundary
) -> tuple[Array, Array]:
    """A copy that is padded to `shape`, 0 in rows that are not `live`, and measured from an origin `(2, ...)`.

    The origin comes from the `typical` rows, or is 0 if that is None. Whatever is not known on the host is left
    to `centre_in_program`.
    """
    if not isinstance(values, np.ndarray):
        return boundary.cast(values), np.zeros((2, *shape[1:]), boundary.dtype)

    def known(rows: Array) -> Array:
        return np.ones(len(values), bool) if is_traced(rows) else np.asarray(rows)[: len(values)]

    origin = np.zeros(values.shape[1:], np.promote_types(values.dtype, boundary.dtype))
    origin += 0 if typical is None else typical_row(values, known(typical))
    centred = subtract_into(aligned_empty(shape, boundary.dtype), values, origin)
    centred[np.flatnonzero(~known(live))] = 0
    origin = np.stack(split(origin, boundary.dtype))
    return centred, origin if values.ndim == 1 else resized(origin, shape[1], 1)


def is_centred_on_device(X: Array, boundary: Boundary, room: float) -> bool:
    """Whether a plain call leaves X to `centre_in_program`. That is compiled for each shape, so X must be large."""
    if not (boundary.device.accelerator_schedule and boundary.in_python) or is_sparse(X) or X.dtype != boundary.dtype:
        return False
    on_device = is_jax(X) and X.devices() == {boundary.jax_device}
    return X.nbytes >= _CENTRED_ON_DEVICE_FROM and (on_device or (not is_jax(X) and 2 * _MAX_GROWTH * X.nbytes <= room))


@compiled
def centre_in_program(values: Array, origin: Array, live: Array, typical: Array | None) -> tuple[Array, Array]:
    """As `centre_on_host`, for arrays that are traced, sharded, or large and meant for an accelerator."""
    padding = [(0, padded - size) for padded, size in zip((len(live), *origin.shape[1:]), values.shape)]
    values = jnp.pad(values, padding)
    if typical is not None:
        shift = lax.stop_gradient(typical_row(values, typical))
        values, origin = values - shift, jnp.stack([origin[0], origin[1] + shift])
    return jnp.where(live.reshape(-1, *[1] * (values.ndim - 1)), values, 0), origin
