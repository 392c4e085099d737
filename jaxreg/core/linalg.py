"""Matrix products at full precision, and arithmetic whose derivative survives a zero."""

import math
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.tree import Array, Numeric, namespace

_RUN = 32
_HALVE_FROM = 256  # below this width, three small products are slower than one

# Set while tracing a program that only a CPU will run. Its products are at full precision by default, and asking
# for "highest" makes JAX 0.12 compile those with a vector up to ten times slower.
for_cpu_alone = jax.make_user_context(False)


def contract(subscripts: str, *operands: Array) -> jax.Array:
    """The only matrix product: float32 would otherwise run as TF32 on a GPU and bfloat16 on a TPU."""
    return jnp.einsum(subscripts, *operands, precision="default" if for_cpu_alone.value else "highest")


def unfused(values: Array) -> Array:
    """The same values. The CPU compiler would otherwise merge a product with its neighbours, at half the speed."""
    return jnp.where(jnp.isnan(values), jnp.nan, values)


def times_rows(matrices: Array, vectors: Array) -> Array:
    """`matrices (..., m, n)` times each row of `vectors (..., b, n)`, as `(..., b, m)`.

    The barrier keeps the large operand on the left. On the right, a CPU would transpose all of it for each product.
    """
    return lax.optimization_barrier(contract("...mn,...bn->...mb", matrices, vectors)).swapaxes(-1, -2)


def gram(rows: Array) -> jax.Array:
    """`rows.T @ rows`, skipping the quarter that symmetry gives."""
    width = rows.shape[1]
    if width < _HALVE_FROM:
        columns = lax.optimization_barrier(rows.T)  # the CPU kernel is twice as fast on this layout
        return contract("in,jn->ij", columns, columns)
    left, right = lax.optimization_barrier((rows[:, : width // 2].T, rows[:, width // 2 :].T))
    corner = contract("in,jn->ij", left, right)
    return jnp.block([[contract("in,jn->ij", left, left), corner], [corner.T, contract("in,jn->ij", right, right)]])


def running_sum(values: Array, reverse: bool = False) -> Array:
    """The cumulative sum along the last axis, as a product with a small triangle: several times quicker on a CPU."""
    n, triangle = values.shape[-1], np.tri(_RUN, dtype=values.dtype)
    runs = jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -n % _RUN)]).reshape(*values.shape[:-1], -1, _RUN)
    within = contract("...i,ij->...j", runs, triangle if reverse else triangle.T)
    totals = jnp.pad(within[..., 0 if reverse else -1], [(0, 0)] * (values.ndim - 1) + [(1, 1)])
    before = lax.cumsum(totals[..., 2:] if reverse else totals[..., :-2], values.ndim - 1, reverse)
    return (within + before[..., None]).reshape(*values.shape[:-1], -1)[..., :n]


def running_sum_within(values: Array, segment: Array, reverse: bool = False) -> Array:
    """`running_sum`, starting again wherever the sorted labels `segment (n,)` change.

    A difference of two running sums would lose the digits of a small segment that follows a large one.
    """
    n = values.shape[-1]
    labels = jnp.pad(segment, (0, -n % _RUN), mode="edge").reshape(-1, _RUN)
    runs = jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -n % _RUN)]).reshape(*values.shape[:-1], -1, _RUN)

    def add(total: Array, entry: tuple[Array, Array]) -> tuple[Array, Array]:
        total = entry[0] + jnp.where(entry[1], total, 0)
        return total, total

    same_segment = labels == jnp.roll(labels, -1 if reverse else 1, 1)
    entries = jnp.moveaxis(runs, -1, 0), same_segment.T
    within = jnp.moveaxis(lax.scan(cast(Any, add), jnp.zeros_like(runs[..., 0]), entries, reverse=reverse)[1], 0, -1)
    if len(labels) > 1:
        end, step = (0, -1) if reverse else (-1, 1)
        carried = jnp.roll(running_sum_within(within[..., end], labels[:, end], reverse), step, -1)
        continues = jnp.asarray(labels == jnp.roll(labels[:, end], step)[:, None]).at[-1 - end].set(False)
        within += jnp.where(continues, carried[..., None], 0)
    return within.reshape(*values.shape[:-1], -1)[..., :n]


def inner(a: Array, b: Array) -> Array:
    """Inner product along the last axis, which is kept."""
    return (a * b).sum(-1, keepdims=True)


def largest(a: Array) -> Array:
    """Largest magnitude along the last axis, which is kept."""
    return jnp.abs(a).max(-1, keepdims=True)


def divide(a: Numeric, b: Numeric) -> Array:
    """`a / b`, and 0 where `b` is 0."""
    xp = namespace(a, b)
    return xp.where(b == 0, 0, a / xp.where(b == 0, 1, b))


def safe_sqrt(a: Numeric) -> Array:
    """The square root, and 0 with slope 0 where `a` is not positive."""
    xp = namespace(a)
    return xp.where(a <= 0, 0, xp.sqrt(xp.where(a <= 0, 1, a)))


def x_log_x(x: Array) -> Array:
    """With its limit, 0, at 0."""
    return x * jnp.log(jnp.where(x > 0, x, 1))


def log_spaced(start: Array, end: Array, count: int) -> Array:
    """`count` values from exactly `start`, in equal ratios. Arrays of ends must have a last axis of 1."""
    return start * (end / start) ** namespace(start, end).linspace(0, 1, count, dtype=start.dtype)


def scrambled(shape: tuple[int, ...], dtype: Any) -> Array:
    """Fixed numbers between -1 and 1 that look random, from an integer hash that is quick to compile."""
    position = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape) * jnp.uint32(2654435761)
    mixed = (position ^ (position >> 15)) * jnp.uint32(2246822519)
    return (mixed >> 8).astype(dtype) / 2**23 - 1


def inverse_order(order: Array) -> Array:
    """The permutation that undoes `order`, without a sort."""
    if namespace(order) is np:
        inverse = np.empty_like(order)
        inverse[order] = np.arange(len(order))
        return inverse
    return jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=order.dtype), unique_indices=True)


def epsilon(a: Array) -> float:
    return float(jnp.finfo(a.dtype).eps)


def whitener(products: Array, tolerance: Numeric) -> Array:
    """Lower triangular W with `W products W'` the identity, for a batch of small matrices.

    A direction that keeps less than `tolerance` of its square after the earlier ones gets a row of zeros.
    """
    size = products.shape[-1]
    floor = tolerance * jnp.diagonal(products, axis1=1, axis2=2)

    def eliminate(j: Array, both: Array) -> Array:
        pivot = both[:, j, j, None]
        row = both[:, j] * divide(1, safe_sqrt(jnp.where(pivot > floor[:, j, None], pivot, 0)))
        position = jnp.arange(size)[:, None]
        return jnp.where(position == j, row[:, None], both - (position > j) * row[:, :size, None] * row[:, None])

    identity = jnp.broadcast_to(jnp.eye(size, dtype=products.dtype), products.shape)
    return lax.fori_loop(0, size, eliminate, jnp.concatenate([products, identity], -1))[..., size:]


def small_inverse(matrices: Array) -> Array:
    """Gauss-Jordan on small positive definite matrices: quicker to compile and to run than LAPACK."""
    rank = matrices.shape[-1]

    def eliminate(j: Array, a: Array) -> Array:
        unit = (jnp.arange(rank) == j).astype(a.dtype)
        row, column = a[..., j, :], a[..., :, j]
        return a - (column - unit)[..., :, None] * ((row + unit) / row[..., j, None])[..., None, :]

    return lax.fori_loop(0, rank, eliminate, matrices)
