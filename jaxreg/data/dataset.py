"""The data of one call, inside compiled code."""

from typing import Any

import numpy as np

from jaxreg.core.tree import Array, Node, static
from jaxreg.data import frames
from jaxreg.data.convert import as_array, as_durations
from jaxreg.data.matrix import Matrix


class Survival(Node):
    """A censored response: `time (n,)`, and `event (n,)`, true where the event was seen.

    A `time` that holds durations is counted in days.

    >>> y = jr.Survival(time=[5.0, 8.0, 3.0], event=[True, False, True])
    >>> len(y), y[1:].time.tolist()
    (3, [8.0, 3.0])
    """

    time: Array
    event: Array

    # These are not fields, so they never cause a compile.
    row_index = None
    in_days = False

    def __post_init__(self) -> None:
        frames.check_aligned(time=self.time, event=self.event)
        index = frames.row_index(self.time)
        index = frames.row_index(self.event) if index is None else index
        time, in_days = as_durations(self.time, "y.time")
        vars(self).update(time=time, event=as_array(self.event, "y.event"), row_index=index, in_days=in_days)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.time.shape

    def __len__(self) -> int:
        return len(self.time)

    def __getitem__(self, rows: Any) -> "Survival":
        time = self.time[rows]
        index = frames.row_index(self) if time.ndim == 1 else None
        index = None if index is None else index[np.arange(len(self))[rows]]
        return self._with(time=time, event=self.event[rows], row_index=index)


class Target(Node):
    """One response, or several along a last axis. `origin` has been subtracted from y, or from its times."""

    y: Array | Survival
    offset: Array | None
    origin: Array


class Design(Node):
    """The rows that all targets share. `origin (2, p)`, summed, has been subtracted from X."""

    X: Matrix
    origin: Array
    weights: Array  # (n,), of mean 1 over the rows that count
    weight_scale: Array  # what the caller's weights were divided by
    count: Array  # the rows that count, as a float
    x_epsilon: float = static()  # the relative rounding of X as the caller held it; 0 for integers
