"""Some columns of X, whose number is known only when the program runs."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.flow import batch_max, zeros_for
from jaxreg.core.lanes import put_columns, take_columns
from jaxreg.core.tree import Array, Index
from jaxreg.data.matrix import Matrix

_MOST_COPIED = 1 << 28  # bytes; a wider choice of columns is read from X itself


class Tiered(Matrix):
    """The first of some `columns`, at the narrowest of a few widths that holds all those in use. The rest count as 0.

    Only the products are compiled once for each width.
    """

    values: list[Matrix]  # a copy for each width, of which one is filled in
    whole: Matrix
    columns: Array
    tier: Array

    @classmethod
    def of(cls, matrix: Matrix, columns: Array, count: Array, widths: tuple[int, ...]) -> Self:
        (n, p), tier = matrix.shape, batch_max((count > np.array(widths)).sum())
        if len(columns) < p and len(columns) * n * matrix.values.dtype.itemsize <= _MOST_COPIED:
            widths = (*widths, len(columns))

        def copy(position: int, width: int) -> Matrix:
            take = partial(matrix.take, columns[:width])
            return lax.cond(tier == position, take, lambda: zeros_for(jax.eval_shape(take)))

        return cls([copy(*own) for own in enumerate(widths)], matrix, columns, tier)

    @property
    def is_dense(self) -> bool:  # type: ignore[override]
        return self.whole.is_dense

    @property
    def shape(self) -> tuple[int, int]:
        return self.whole.shape[0], len(self.columns)

    @property
    def dtype(self) -> jnp.dtype:
        return self.whole.dtype

    def _at_width(self, of_copy: Callable[[Matrix], Array], of_whole: Callable[[], Array]) -> Array:
        branches: list[Any] = [partial(of_copy, copy) for copy in self.values]
        return lax.switch(self.tier, branches if self.values[-1].shape == self.shape else [*branches, of_whole])

    def _padded(self, values: Array, axis: int) -> Array:
        padding = [(0, 0)] * values.ndim
        padding[axis] = (0, len(self.columns) - values.shape[axis])
        return jnp.pad(values, padding)

    def times(self, coef: Array, rows: Array | None = None) -> Array:
        return self._at_width(
            lambda copy: copy.times(coef[..., : copy.shape[1]]),
            lambda: self.whole.times(put_columns(coef, self.columns, self.whole.shape[1])),
        )

    def transposed_times(self, residual: Array, power: int = 1) -> Array:
        return self._at_width(
            lambda copy: self._padded(copy.transposed_times(residual, power), -1),
            lambda: take_columns(self.whole.transposed_times(residual, power), self.columns),
        )

    def columns_of_set(self, position: Index) -> Array:
        return self.whole.take(self.columns).columns_of_set(position)
