"""Exact best subsets from one training set's Gram matrix, a batch of candidates at a time.

Where a few columns explain nearly all of y, the sums of squares that subsets explain agree in all their digits. So
each subset is scored against a `reference` fit that holds those columns: what it explains, less what that fit does.
"""

import math
from typing import Any, cast

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular

from jaxreg.core.linalg import contract, divide, whitener
from jaxreg.core.tree import Array, Index, Node

_NODES, _SUBSETS = 64, 2048


def jitter(gram: Array) -> float:
    """This much ridge lets dependent columns through, and they then explain nothing."""
    return 1e-12 if gram.dtype == np.float64 else 3e-6


class _Tree(Node):
    """A stack of nodes. A node stands for the subsets of its first `size` columns that keep the first `fixed`."""

    keys: Array  # sorting by a node's key orders its columns
    fixed: Array
    size: Array
    bound: Array  # the most that any of its subsets can explain
    height: Array
    explained: Array  # (p + 1,), by the best subset so far of each size
    best: Array
    turn: Array


def leaps_and_bounds(
    gram: Array, reference: Array, wanted: Array, first: Array, max_turns: Array
) -> tuple[Array, Array]:
    """Search the tree that drops one column at each level. `first` orders the columns by their likely worth.

    `reference` is a least-squares fit on all columns. One Cholesky factor of a node gives all its leading
    subsets, and the cost of dropping each column. A child is searched only if what is left after its drop still beats
    the best subset of some size that it holds.

    Returns a mask `(p + 1, p)` of the best subset at each `wanted` size, and whether the search finished.
    """
    p = len(reference)
    place, sizes, identity = jnp.arange(p), jnp.arange(p + 1), jnp.eye(p, dtype=gram.dtype)
    gram = gram + (jitter(gram) - jnp.minimum(jnp.linalg.eigvalsh(gram)[0], 0)) * identity
    next_wanted = lax.cummin(jnp.where(wanted, sizes, p + 1), reverse=True)

    def promising(explained: Array, fixed: Array, size: Array, bound: Array) -> Array:
        to_beat = lax.cummin(jnp.where(wanted, explained, jnp.inf), reverse=True)
        return (next_wanted[fixed + 1] <= size) & (fixed < size) & (bound > to_beat[fixed + 1])

    def expand(tree: _Tree) -> _Tree:
        floor = jnp.maximum(tree.height - _NODES, 0)
        keys, fixed, size, bound = (
            lax.dynamic_slice_in_dim(a, floor, _NODES) for a in (tree.keys, tree.fixed, tree.size, tree.bound)
        )
        live = (floor + jnp.arange(_NODES) < tree.height) & promising(tree.explained, fixed, size, bound)
        order, inside = jnp.argsort(keys, -1), place < (size * live)[:, None]
        lower = jnp.linalg.cholesky(gram[order[:, :, None], order[:, None]], symmetrize_input=False)
        inverse = solve_triangular(lower, jnp.broadcast_to(identity, lower.shape), lower=True) * inside[:, :, None]
        scores = (lower * reference[order][:, :, None]).sum(1)
        leading = -lax.cumsum(jnp.pad(scores[:, 1:] ** 2, ((0, 0), (0, 1))), 1, reverse=True)
        drop_cost = (inverse * scores[:, :, None]).sum(1) ** 2 / (inverse**2).sum(1)

        found = jnp.where(inside & jnp.isfinite(leading), leading, -jnp.inf)
        winner, better = found.argmax(0), found.max(0) > tree.explained[1:]
        masks = jnp.argsort(order[winner], -1) <= place[:, None]
        explained = jnp.asarray(tree.explained).at[1:].max(found.max(0))
        best = jnp.asarray(tree.best).at[1:].set(jnp.where(better[:, None], masks, tree.best[1:]))

        # The child that drops place i keeps the places before it, and puts the costliest of the rest first.
        child_size = jnp.broadcast_to(size[:, None] - 1, drop_cost.shape)
        child_bound = jnp.take_along_axis(leading, child_size[:, :1], -1) - drop_cost
        child_bound = jnp.where(jnp.isnan(child_bound), jnp.inf, child_bound)
        born = inside & (place >= fixed[:, None]) & promising(explained, place, child_size, child_bound)
        chosen = jnp.nonzero(born.reshape(-1), size=born.size)[0]
        parent, dropped = chosen // p, chosen % p
        back = jnp.argsort(order, -1)
        worth = jnp.take_along_axis(-jnp.nan_to_num(drop_cost), back, -1)
        position = back[parent]
        gone = (position == dropped[:, None]) | (position >= size[parent, None])
        child_keys = jnp.where(position < dropped[:, None], -jnp.inf, jnp.where(gone, jnp.inf, worth[parent]))
        children = (
            child_keys.astype(np.float32),
            dropped.astype(np.int32),
            size[parent] - 1,
            child_bound.reshape(-1)[chosen],
        )
        keys, fixed, size, bound = (
            lax.dynamic_update_slice_in_dim(a, b, floor, 0)
            for a, b in zip((tree.keys, tree.fixed, tree.size, tree.bound), children)
        )
        return _Tree(keys, fixed, size, bound, floor + born.sum(dtype=np.int32), explained, best, tree.turn + 1)

    capacity = _NODES * p * (p // 2 + 3)
    keys = jnp.zeros((capacity, p), np.float32).at[0].set(first.astype(np.float32))
    counts, explained = jnp.zeros(capacity, np.int32), jnp.full(p + 1, -jnp.inf, gram.dtype)
    tree = _Tree(
        keys,
        counts,
        counts + p,
        jnp.full(capacity, jnp.inf, gram.dtype),
        jnp.int32(1),
        explained,
        jnp.zeros((p + 1, p), bool),
        jnp.int32(0),
    )
    tree = lax.while_loop(
        lambda t: (t.height > 0) & (t.height <= capacity - _NODES * p) & (t.turn < max_turns), expand, tree
    )
    return tree.best, tree.height == 0


def enumeration_work(p: int, size: int) -> int:
    return math.comb(p, size - 1) * p * size if size else 0


def enumerate_subsets(gram: Array, reference: Array, with_residual: Array, size: int, most: int) -> Array:
    """The mask `(p,)` of the best subset of a small size: try every last column with every choice of the rest.

    `reference` has at most `most` coefficients, and `with_residual` is each column's product with its residual.
    """
    p, total = len(reference), math.comb(len(reference), size - 1)
    support = lax.top_k(jnp.abs(reference), most)[1]
    tables = np.array(
        [[min(math.comb(j, k), total) for j in range(p)] for k in range(size - 1, 0, -1)], np.int32
    ).reshape(-1, p)
    batch = min(max(_SUBSETS * 64 // p, 1), total)

    def try_batch(turn: Index, state: tuple[Array, Array]) -> tuple[Array, Array]:

        def next_column(rank: Array, table: Array) -> tuple[Array, Array]:
            column = (table <= rank[:, None]).sum(-1) - 1
            return rank - table[column], column

        ranks = jnp.minimum(turn * batch + jnp.arange(batch), total - 1).astype(np.int32)
        rest = lax.scan(cast(Any, next_column), ranks, jnp.asarray(tables))[1].T
        block = gram[rest[:, :, None], rest[:, None]]
        whiten = whitener(block, jitter(gram)) if size > 1 else block
        # Taking from y a multiple of a column in the subset changes none of its residuals.
        outside = reference[support] * (support != rest[..., None]).all(1)
        products = with_residual + contract("bs,sp->bp", outside, gram[support])
        lost = (outside * (products[:, support] + with_residual[support])).sum(-1)
        loadings = contract("bij,bjp->bip", whiten, gram[rest])
        scores = contract("bij,bj->bi", whiten, jnp.take_along_axis(products, rest, -1))
        left, unexplained = jnp.diagonal(gram) - (loadings**2).sum(1), products - (loadings * scores[..., None]).sum(1)
        gain = divide(unexplained**2, jnp.where(left > 10 * jitter(gram), left, 0))
        # Each subset is met once for each last column. Allowing for rounding leaves the most accurate of those to win.
        explained = ((scores**2).sum(-1) + gain.max(-1)) * (1 - 10 * jitter(gram)) - lost
        winner = explained.argmax()
        mask = jnp.zeros(p, bool).at[rest[winner]].set(True).at[gain[winner].argmax()].set(True)
        return jnp.maximum(explained[winner], state[0]), jnp.where(explained[winner] > state[0], mask, state[1])

    return lax.fori_loop(0, -(-total // batch), try_batch, (jnp.array(-jnp.inf, gram.dtype), jnp.zeros(p, bool)))[1]
