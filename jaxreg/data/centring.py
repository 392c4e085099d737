"""Move the data's origin to a typical row, so that a timestamp keeps its digits in every later product."""

from collections.abc import Iterator
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.boundary import LARGE_BYTES, Boundary, aligned_empty, is_traced, namespace
from jaxreg.core.device import comfortable_bytes
from jaxreg.core.tree import Array, Node
from jaxreg.data.compact import Compact
from jaxreg.data.convert import is_sparse
from jaxreg.data.matrix import Matrix
from jaxreg.data.sparse import Sparse

_SAMPLED_AT = np.array([1 / 6, 1 / 2, 5 / 6], np.float32)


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


def in_runs(values: Array, origin: Array, dtype: Any) -> Iterator[tuple[Array, slice, slice]]:
    """Equal runs of host rows less `origin`, each in the same buffer: a whole copy would cost more than its use.

    With each come its place among the rows, and its part that no earlier run held.
    """
    (n, p), origin = values.shape, origin.sum(0, dtype=np.result_type(values.dtype, origin.dtype))
    size = min(n, max(comfortable_bytes() // 32 // (p * np.dtype(dtype).itemsize), 128))
    buffer = aligned_empty((size, p), dtype)
    for done in range(0, n, size):
        start = min(done, n - size)
        with np.errstate(over="ignore"):
            np.subtract(values[start : start + size], origin, out=buffer)
        yield buffer, np.s_[start : start + size], np.s_[done - start :]


def is_compact(values: Array) -> bool:
    narrow = values.dtype.kind in "biu" and values.dtype.itemsize == 1
    return narrow and not is_sparse(values) and values.size > LARGE_BYTES


def pack(values: Array, live: Array, typical: Array | None, boundary: Boundary) -> tuple[Matrix, Array] | None:
    """X and its origin, if it is to stay sparse or narrow."""
    if is_sparse(values):
        if boundary.traced:
            raise TypeError("a SciPy sparse X works in plain calls only; call the verb outside jit, vmap and grad")
        return Sparse.of(values, np.asarray(live), np.flatnonzero(() if typical is None else typical), boundary.dtype)
    if not is_compact(values):
        return None
    if isinstance(values, np.ndarray) and (values.ctypes.data % 64 or not values.flags.c_contiguous):
        values, source = aligned_empty(values.shape, values.dtype), values
        values[...] = source
    origin = np.zeros(values.shape[1], values.dtype) if typical is None else typical_row(values, typical)
    return Compact(values, origin.astype(values.dtype), boundary.dtype), origin


class Staged(Node):
    """An array on its way into compiled code, with whatever centring the host has done.

    Rows that are not `live` become 0. The origin is taken from the `typical` rows, or left at 0 if that is None.
    """

    values: Array
    origin: Array | None = None  # (2, ...), two terms that add up to what was subtracted
    live: Array | None = None  # these two are None once the centring is final
    typical: Array | None = None

    @classmethod
    def of(cls, values: Array, live: Array, typical: Array | None, boundary: Boundary) -> Self:
        """Centre on the host what would be rounded first, or is large and must be copied anyway."""
        large = isinstance(values, np.ndarray) and values.nbytes > LARGE_BYTES
        if not (large or narrows(values, boundary.dtype)):
            return cls(boundary.cast(values), None, live, typical)

        def known(rows: Array) -> Array:
            return np.ones(len(values), bool) if is_traced(rows) else np.asarray(rows)

        origin = np.zeros(values.shape[1:], np.promote_types(values.dtype, boundary.dtype))
        origin += 0 if typical is None else typical_row(values, known(typical))
        centred = aligned_empty(values.shape, boundary.dtype)
        with np.errstate(over="ignore"):
            np.subtract(values, origin, out=centred)
        centred[~known(live)] = 0
        return cls(centred, np.stack(split(origin, boundary.dtype)), *((live, typical) if is_traced(live) else ()))

    @classmethod
    def of_matrix(cls, values: Array, live: Array, typical: Array | None, boundary: Boundary) -> Self:
        """As `of`, but sparse and narrow-integer matrices keep their form."""
        if packed := pack(values, live, typical, boundary):
            return cls(packed[0], namespace(packed[1]).stack(split(packed[1], boundary.dtype)))
        return cls.of(values, live, typical, boundary)

    def finish(self) -> tuple[Array, Array]:
        """The values, 0 in deleted rows, and their origin `(2, ...)`."""
        values = self.values
        origin = jnp.zeros((2, *values.shape[1:]), values.dtype) if self.origin is None else self.origin
        if self.live is None:
            return values, origin
        if self.typical is not None:
            shift = lax.stop_gradient(typical_row(values, self.typical))
            values, origin = values - shift, jnp.stack([origin[0], origin[1] + shift])
        return jnp.where(self.live.reshape(-1, *[1] * (values.ndim - 1)), values, 0), origin
