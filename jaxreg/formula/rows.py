"""The rows of a frame that a formula is evaluated on."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxreg.core.tree import Array
from jaxreg.data import frames
from jaxreg.data.variables import Variable, read_variable
from jaxreg.extras import require


def as_frame(frame: Any) -> Any:
    """Also from a dict of columns, a list of records or a structured array."""
    return frame if frames.is_frame(frame) else require("pandas", "formula").DataFrame(frame)


def has_entry_for_each_row(value: Any, frame: Any) -> bool:
    shape = (len(value),) if isinstance(value, list | tuple) else getattr(value, "shape", ())
    return isinstance(shape, tuple) and shape[:1] == (len(frame),)


class Rows:
    """A frame and the names of its `context`, for one call. Rows that are not `live` are never looked at."""

    def __init__(self, frame: Any, context: Mapping[str, Any], live: Array | None = None) -> None:
        self.frame = as_frame(frame)
        self.context = context
        self.index = frames.row_index(self.frame)
        self.live = np.ones(len(self.frame), bool) if live is None else live
        self.positions = np.flatnonzero(self.live)
        self.evaluated: dict[Any, Array] = {}  # the values of each expression
        self._places: dict[str, int] = {}
        self._variables: dict[str, Variable] = {}

    def __len__(self) -> int:
        return len(self.positions)

    def require(self, names: Iterable[str]) -> None:
        """Find these columns. One search for all is quicker on a wide frame, and names all that are lacking."""
        if wanted := tuple(name for name in dict.fromkeys(names) if name not in self._places):
            self._places.update(zip(wanted, frames.positions_of(wanted, frames.frame_names(self.frame), "frame")))

    def read(self, name: str) -> Variable:
        """A column's live rows, which must be complete."""
        if name not in self._variables:
            self.require([name])
            variable = self._live_part(read_variable(frames.column_at(self.frame, self._places[name])))
            bad = variable.missing | (variable.kind == "number" and np.isinf(variable.values))
            if bad.any():
                raise ValueError(
                    f"frame column {name!r} has a missing or infinite value: first at row {self.first(bad)}; "
                    "drop the row or fill it in"
                )
            self._variables[name] = variable
        return self._variables[name]

    def from_context(self, name: str) -> Any:
        value = self.context[name]
        frames.check_aligned(**{f"context[{name!r}]": value}, frame=self.frame)
        if not has_entry_for_each_row(value, self.frame):
            return value
        if hasattr(value, "iloc"):
            return value.iloc[self.positions].reset_index(drop=True)
        return value if self.live.all() else np.asarray(value)[self.positions]

    def first(self, bad: Array) -> int:
        """The first row of the frame that is marked among the live ones."""
        return int(self.positions[bad.reshape(len(self), -1).any(1).argmax()])

    def spread(self, values: Array) -> Array:
        """From the live rows to all. A deleted row copies a live one, so that it adds no label and breaks no rule."""
        return values if self.live.all() else values[np.maximum(np.cumsum(self.live) - 1, 0)]

    def _live_part(self, variable: Variable) -> Variable:
        if self.live.all():
            return variable
        values = variable.values[self.positions]
        if variable.kind != "factor":
            return variable._replace(values=values)
        seen = np.unique(values[values >= 0])
        codes = np.where(values < 0, -1, np.searchsorted(seen, values))
        return variable._replace(values=codes, levels=tuple(variable.levels[code] for code in seen))
