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

from jaxreg.core.flow import most
from jaxreg.core.linalg import contract
from jaxreg.core.tree import Array
from jaxreg.data.matrix import Scaled

_ALL_COLUMNS_UP_TO = 128
_HELD_BYTES = 1 << 28


class Layout(NamedTuple):
    """A capacity, and the widths at which columns are copied out of X. Beyond them, products use all of X."""

    capacity: int
    widths: tuple[int, ...]


def layouts(n: int, p: int, precise: bool) -> tuple[Layout, ...]:
    """Layouts of rising capacity. A lasso has at most n columns in use, and a few folds share about 3 n."""
    if p <= _ALL_COLUMNS_UP_TO:
        return ()
    usual = -(-max(4 * n, 512) // 128) * 128
    usual = p if p <= 1.25 * usual else usual

    def held(*shares: float) -> tuple[int, ...]:
        widths = [-(-int(usual * share) // 16) * 16 for share in shares]
        return tuple(w for w, total in zip(widths, np.cumsum(widths)) if w < p and 4 * n * total <= _HELD_BYTES)

    if precise:
        return (Layout(p, held(1 / 8, 1 / 2)),)
    # Everything but the products costs the full capacity, so the many sparse points get a small one.
    small = tuple(Layout(width, (width,)) for width in held(3 / 16))
    return (*small, Layout(usual, held(1 / 2, 3 / 4, 1)), *[Layout(p, ())] * (usual < p))


class WorkingSet(NamedTuple):
    columns: Array | None  # by falling priority; None for all, in their own order
    widths: tuple[int, ...]
    tier: Array  # position in `widths` of the width in use; past the end for all of X
    p: int

    @classmethod
    def of_all(cls, p: int) -> "WorkingSet":
        return cls(None, (), 0, p)

    @classmethod
    def of_best(cls, score: Array, count: Array, layout: Layout) -> "WorkingSet":
        """At least the `count` columns of highest score."""
        if layout == (len(score), ()):
            return cls.of_all(len(score))
        columns = lax.top_k(score.astype(np.float32), layout.capacity)[1]
        return cls(columns, layout.widths, most((count > np.array(layout.widths)).sum()), len(score))

    def take(self, values: Array) -> Array:
        return values if self.columns is None else values.at[..., self.columns].get(mode="promise_in_bounds")

    def take_in_use(self, values: Array) -> Array:
        """As `take`, with 0 beyond the width in use, so that those columns stay where they are."""
        if self.columns is None:
            return values
        width = jnp.array([*self.widths, self.p])[self.tier]
        return jnp.where(jnp.arange(len(self.columns)) < width, self.take(values), 0)

    def put(self, values: Array) -> Array:
        if self.columns is None:
            return values
        everywhere = jnp.zeros((*values.shape[:-1], self.p), values.dtype)
        return everywhere.at[..., self.columns].set(values, mode="promise_in_bounds", unique_indices=True)

    def products(self, X: Scaled) -> tuple[Callable[[Array], Array], Callable[[Array], Array]]:
        """Multiplication by these columns of X, and by their transpose."""
        columns = self.columns

        def times_all(coef: Array) -> Array:
            return X.times(self.put(coef))

        def transposed_all(residual: Array) -> Array:
            return self.take(X.transposed_times(residual))

        if columns is None:
            return times_all, transposed_all

        def held(tier: int, width: int) -> Array:
            block = jax.eval_shape(X.columns, columns[:width])
            return lax.cond(self.tier == tier, lambda: X.columns(columns[:width]), lambda: lax.empty(block.shape, block.dtype))

        blocks = [held(tier, width) for tier, width in enumerate(self.widths)]

        def times(block: Array, coef: Array) -> Array:
            return contract("kbm,mn->kbn", coef[..., : len(block)].astype(block.dtype), block).astype(coef.dtype)

        def transposed(block: Array, residual: Array) -> Array:
            product = contract("kbn,mn->kbm", residual.astype(block.dtype), block).astype(residual.dtype)
            return jnp.pad(product, ((0, 0), (0, 0), (0, len(columns) - len(block))))

        def at_width(within: Callable[..., Array], beyond: Callable[[Array], Array]) -> Callable[[Array], Array]:
            branches = [partial(within, block) for block in blocks] + [beyond] * (len(columns) not in self.widths)
            return partial(lax.switch, self.tier, branches)

        return at_width(times, times_all), at_width(transposed, transposed_all)
