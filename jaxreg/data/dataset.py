"""The data of one call."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from jaxreg.core.failure import Fault
from jaxreg.core.programs import frozen
from jaxreg.core.tree import Array, Node, namespace
from jaxreg.data.matrix import Matrix
from jaxreg.data.splits import Splits
from jaxreg.data.training import Training


def weight_faults(weights: Array, live: Array) -> Iterator[Fault]:
    yield Fault(~((weights >= 0) & (weights < np.inf)), "weights must be finite and not negative", ("row",))
    yield Fault(~live.any(), "weights are 0 in every row, so no row counts")


class Dataset(Node):
    """The data of one call. Rows and columns that pad it to a size class have weight 0, or hold 0.

    With several targets, `y`, `y_origin`, `status` and perhaps `offset` have a last axis of them. With several
    outputs, all but `status` have.
    """

    X: Matrix
    origin: Array  # (2, p); their sum has been subtracted from X
    x_epsilon: Array  # the relative rounding of X as the caller held it; 0 for integers
    n_columns: Array  # without the padding
    y: Any  # as its family reads it
    y_origin: Array  # (2,)
    offset: Array | None
    weights: Array  # (n,); once `normalised`, of mean 1 over the rows that count
    weight_scale: Array  # what the caller's weights have been divided by
    splits: Splits
    status: Array  # not 0 if the input breaks a rule

    @property
    def count(self) -> Array:
        """The rows that count, as a float."""
        return (self.weights > 0).sum().astype(self.weights.dtype)

    @property
    def live(self) -> Array:
        """The rows that have weight and are in some fold."""
        return (self.weights != 0) & self.splits.used()

    @property
    def training(self) -> Training:
        return self.splits.training(self.weights)

    @property
    def test_weights(self) -> Array:
        return self.splits.test_weights(self.weights)

    @property
    def y_less_offset(self) -> Array:
        """For a loss that depends on no more."""
        return self.y if self.offset is None else self.y - self.offset

    def normalised(self) -> Self:
        live = self.live
        xp = namespace(live, self.offset)
        weights = xp.where(live, self.weights, 0)
        scale = frozen(weights.max())
        scale *= (weights / scale).sum() / live.sum().astype(weights.dtype)
        offset = None if self.offset is None else xp.where(live, self.offset.T, 0).T
        return self._with(weights=weights / scale, weight_scale=scale, offset=offset)
