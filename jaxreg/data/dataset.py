"""The data of one call, inside compiled code."""

from typing import Any

from jaxreg.core.tree import Array, Node
from jaxreg.data.convert import as_array
from jaxreg.data.matrix import Matrix


class Survival(Node):
    """A censored response: `time (n,)`, and `event (n,)`, true where the event was seen.

    >>> y = jr.Survival(time=[5.0, 8.0, 3.0], event=[True, False, True])
    >>> len(y), y[1:].time.tolist()
    (3, [8.0, 3.0])
    """

    time: Array
    event: Array

    def __post_init__(self) -> None:
        vars(self).update(time=as_array(self.time, "y.time"), event=as_array(self.event, "y.event"))

    def __len__(self) -> int:
        return len(self.time)

    def __getitem__(self, rows: Any) -> "Survival":
        return Survival(self.time[rows], self.event[rows])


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
