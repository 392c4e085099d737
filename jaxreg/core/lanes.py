"""Arrays that hold many problems at once.

A lane is one problem: one of K training sets at one of B settings. Coefficients have shape `(K, B, p)`, or
`(outputs, K, B, p)` for a fit with several outputs. A number for each lane has shape `(K, B, 1)`.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.linalg import unfused
from jaxreg.core.tree import Array

_FEW_OUTPUTS = 32  # up to so many are reduced term by term, which a CPU does several times faster
_INT32_MAX = np.iinfo(np.int32).max


def output_sum(values: Array) -> Array:
    return functools.reduce(jnp.add, values) if len(values) <= _FEW_OUTPUTS else values.sum(0)


def output_max(values: Array) -> Array:
    return functools.reduce(jnp.maximum, values) if len(values) <= _FEW_OUTPUTS else values.max(0)


def output_axes(values: Array) -> tuple[int, ...]:
    return tuple(range(values.ndim - 3))


def _within_lane(values: Array) -> tuple[int, ...]:
    return (*output_axes(values), values.ndim - 1)


def lane_sum(values: Array) -> Array:
    return unfused(values).sum(_within_lane(values))[..., None]


def lane_max(values: Array) -> Array:
    return unfused(values).max(_within_lane(values))[..., None]


def lane_inner(a: Array, b: Array) -> Array:
    """Along the last axis alone, so each output has its own."""
    return unfused(unfused(a * b).sum(-1, keepdims=True))


def lane_norm(values: Array) -> Array:
    return jnp.sqrt(lane_sum(values**2))


def lane_totals(sums: Sequence[Array], maxima: Sequence[Array] = ()) -> list[Array]:
    """Several sums, then maxima of non-negative terms: one kernel to compile, and one pass to run."""
    terms = list(jnp.broadcast_arrays(*sums, *maxima))

    def combine(a: Sequence[Array], b: Sequence[Array]) -> list[Array]:
        return [x + y if i < len(sums) else lax.max(x, y) for i, (x, y) in enumerate(zip(a, b))]

    zeros = [np.zeros((), term.dtype) for term in terms]
    return [total[..., None] for total in lax.reduce(terms, zeros, combine, _within_lane(terms[0]))]


LAST_SET = np.s_[..., -1:, :, :]
FIRST_LANE = np.s_[..., :1, :]


def join_outputs(values: Array) -> Array:
    """`(outputs, K, B, p)` as `(K, B, outputs * p)`."""
    return jnp.moveaxis(values, 0, -2).reshape(*values.shape[1:-1], -1)


def split_outputs(values: Array, p: int) -> Array:
    """The inverse of `join_outputs`."""
    return jnp.moveaxis(values.reshape(*values.shape[:-1], -1, p), -2, 0)


def outputs_as_lanes(product: Callable[[Array], Array], values: Array) -> Array:
    """A `product` with each training set's own matrix. On an axis of outputs, a CPU runs it ten times more slowly."""
    if not output_axes(values):
        return product(values)
    by_set = jnp.moveaxis(values, 0, 1)
    result = product(unfused(by_set.reshape(len(by_set), -1, by_set.shape[-1])))
    return jnp.moveaxis(result.reshape(len(result), *by_set.shape[1:-1], -1), 1, 0)


def take_columns(values: Array, columns: Array) -> Array:
    """Entries of the last axis. `columns` is `(m,)`, or `(K, 1, m)` for each training set's own."""
    # A plain gather would put the lanes innermost, which later steps would pay to undo. One index is quickest.
    lanes, p = values.shape[:-1], values.shape[-1]
    first = p * jnp.arange(math.prod(lanes), dtype=np.int32 if values.size <= _INT32_MAX else int).reshape(*lanes, 1)
    return jnp.ravel(values).at[first + columns].get(mode="promise_in_bounds", wrap_negative_indices=False)


def in_every_lane(shape: tuple[int, ...], columns: Array) -> tuple[Array, ...]:
    """The index that picks `columns` in each lane of an array of this shape."""
    return (*jnp.indices(shape, np.int32, sparse=True)[:-1], columns)


def put_columns(values: Array, columns: Array, p: int) -> Array:
    """The inverse of `take_columns`, with 0 in the other columns."""
    zeros = jnp.zeros((*values.shape[:-1], p), values.dtype)
    return zeros.at[in_every_lane(values.shape, columns)].set(values, mode="promise_in_bounds", unique_indices=True)


def take_lanes(values: Array, lanes: Array) -> Array:
    """Each training set's own choice of settings; `lanes` is `(K, count, 1)`."""
    ndim = max(values.ndim, lanes.ndim)
    values, lanes = (lax.expand_dims(jnp.asarray(a), range(ndim - a.ndim)) for a in (values, lanes))
    return jnp.take_along_axis(values, lanes, -2, mode="promise_in_bounds")
