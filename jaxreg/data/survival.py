"""A censored response."""

from typing import Any, Self, cast

import numpy as np

from jaxreg.core.tree import Array, Converted, Node, index, static
from jaxreg.data import frames
from jaxreg.data.convert import as_array, as_durations, as_labels


class Survival(Node):
    """A censored response, for the Cox family.

    The attribute `strata` holds positions in `levels`, the sorted labels.

    Args:
        time: `(n,)`. Durations are counted in days.
        event: `(n,)`, true where the event was seen.
        start: `(n,)`. A row is then at risk on `(start, time]`, which allows late entry and covariates that change.
        strata: A label for each row. Each stratum has its own baseline hazard.

    Examples:
        >>> y = jr.Survival(time=[5.0, 8.0, 3.0], event=[True, False, True], strata=["b", "a", "b"])
        >>> len(y), y[1:].time.tolist(), y.levels
        (3, [8.0, 3.0], ('a', 'b'))
    """

    time: Converted[Array]
    event: Converted[Array]
    start: Converted[Array | None] = cast(Any, None)
    strata: Converted[Array | None] = cast(Any, None)
    levels: tuple[Any, ...] | None = static(default=None, init=False)

    # These are not fields, so they never cause a compile.
    row_index = None
    in_days = False

    def __post_init__(self) -> None:
        given = {"time": self.time, "event": self.event, "start": self.start, "strata": self.strata}
        frames.check_aligned(**given)
        row_index = next((own for own in map(frames.row_index, given.values()) if own is not None), None)
        time, in_days = as_durations(self.time, "y.time")
        vars(self).update(time=time, event=as_array(self.event, "y.event"), row_index=row_index, in_days=in_days)
        if self.start is not None:
            vars(self)["start"], start_in_days = as_durations(self.start, "y.start")
            if start_in_days != in_days:
                raise TypeError("y.start and y.time must both be durations, or both be numbers")
        if self.strata is not None:
            levels, codes = as_labels(self.strata, "y.strata")
            vars(self).update(strata=codes.astype(np.int32), levels=tuple(levels.tolist()))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.time.shape

    def __len__(self) -> int:
        return len(self.time)

    def __getitem__(self, rows: Any) -> Self:
        part = index(self, rows)
        row_index = frames.row_index(self) if part.time.ndim == 1 else None
        row_index = None if row_index is None else row_index[np.arange(len(self))[rows]]
        return part._with(row_index=row_index, in_days=self.in_days)
