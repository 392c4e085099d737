"""The columns that a round of the solver works on, shared by every lane.

Shapes are fixed when tracing, so a working set has a fixed capacity, and its products run at the narrowest
of a few widths that holds the columns in use. Only those products are compiled once per width.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.flow import batch_max
from jaxreg.core.linalg import take_in_lanes
from jaxreg.core.tree import Array
from jaxreg.data.matrix import Matrix, Scaled

_ALL_COLUMNS_UP_TO = 128
_HELD_BYTES = 1 << 28


class Layout(NamedTuple):
    """A capacity, and the widths at which columns are copied out of X. Beyond them, products use all of X."""

    capacity: int
    widths: tuple[int, ...]
    masks: bool = False  # a sparse X skips columns without any copy


def layouts(X: Matrix, active_per_row: int, precise: bool) -> tuple[Layout, ...]:
    """Layouts of rising capacity."""
    n, p = X.shape
    if p <= _ALL_COLUMNS_UP_TO:
        return ()
    if X.is_sparse:
        capacities = (p // 16, p) if p >= 16 * _ALL_COLUMNS_UP_TO and not precise else (p,)
        return tuple(Layout(capacity, (), masks=True) for capacity in capacities)
    usual = -(-max(active_per_row * n, 512) // 128) * 128
    usual = p if p <= 1.25 * usual else usual

    def held(*shares: float) -> tuple[int, ...]:
        widths = [-(-int(usual * share) // 16) * 16 for share in shares]
        return tuple(
            w
            for w, total in zip(widths, np.cumsum(widths))
            if w < p and min(X.values.itemsize, 4) * n * total <= _HELD_BYTES
        )

    if precise:
        return (Layout(p, held(1 / 8, 1 / 2)),)
    # Everything but the products costs the full capacity, so the many sparse points get a small one.
    small = tuple(Layout(width, (width,)) for width in held(3 / 16))
    return (*small, Layout(usual, held(1 / 2, 3 / 4, 1)), *[Layout(p, ())] * (usual < p))


class WorkingSet(NamedTuple):
    p: int
    columns: Array | None = None  # by falling priority; None for all, in their own order
    widths: tuple[int, ...] = ()
    tier: Array = 0  # position in `widths` of the width in use; past the end for all of X
    in_use: Array | None = None  # a mask of the columns taken; the others stay where they are

    @classmethod
    def of_best(cls, score: Array, count: Array, layout: Layout) -> "WorkingSet":
        """At least the `count` columns of highest score, which are all above 1."""
        if layout.capacity == len(score) and not layout.widths:
            return cls(len(score), in_use=score > 1 if layout.masks else None)
        columns = lax.top_k(score.astype(np.float32), layout.capacity)[1]
        if layout.masks:
            return cls(len(score), columns, in_use=jnp.arange(len(columns)) < count)
        tier = batch_max((count > np.array(layout.widths)).sum())
        in_use = jnp.arange(len(columns)) < jnp.array([*layout.widths, len(score)])[tier]
        return cls(len(score), columns, layout.widths, tier, in_use)

    def take(self, values: Array) -> Array:
        return values if self.columns is None else take_in_lanes(values, self.columns)

    def take_in_use(self, values: Array) -> Array:
        return values if self.in_use is None else jnp.where(self.in_use, self.take(values), 0)

    def put(self, values: Array) -> Array:
        if self.columns is None:
            return values
        everywhere = jnp.zeros((*values.shape[:-1], self.p), values.dtype)
        return everywhere.at[..., self.columns].set(values, mode="promise_in_bounds", unique_indices=True)

    def products(self, X: Scaled) -> tuple[Callable[[Array], Array], Callable[[Array], Array]]:
        """Multiplication by these columns of X, and by their transpose."""
        columns = self.columns
        if not self.widths and (columns is None or X.matrix.is_sparse):
            X = X if columns is None else X.take(columns)
            X = X if self.in_use is None else X._with(matrix=X.matrix.restricted(self.in_use))
            return X.times, X.transposed_times

        def held(tier: int, width: int) -> Scaled:
            unused = jax.eval_shape(X.take, columns[:width])
            return lax.cond(
                self.tier == tier,
                lambda: X.take(columns[:width]),
                lambda: jax.tree.map(lambda a: lax.empty(a.shape, a.dtype), unused),
            )

        times: list[Callable[..., Array]] = []
        transposed: list[Callable[..., Array]] = []
        for tier, width in enumerate(self.widths):
            block, padding = held(tier, width), ((0, 0), (0, 0), (0, len(columns) - width))
            times.append(lambda coef, block=block, width=width: block.times(coef[..., :width]))
            transposed.append(
                lambda residual, block=block, padding=padding: jnp.pad(block.transposed_times(residual), padding)
            )
        if len(columns) not in self.widths:
            times.append(lambda coef: X.times(self.put(coef)))
            transposed.append(lambda residual: self.take(X.transposed_times(residual)))
        return partial(lax.switch, self.tier, times), partial(lax.switch, self.tier, transposed)
