"""The settings that a sweep visits."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, Self

import jax
import numpy as np

from jaxreg.core.boundary import Boundary
from jaxreg.core.failure import Fault, raise_first
from jaxreg.core.programs import compiled, fetched
from jaxreg.core.tree import Array, Node, is_traced, namespace, present, static
from jaxreg.data.convert import as_array
from jaxreg.models.base import Model, Range
from jaxreg.models.problem import Problem, Settings

_MAX_POINTS = 1_000_000


class Grid(Node):
    """A product of axes. At most one, the model's first setting, is a count whose values depend on the data."""

    values: dict[str, Array]
    axes: tuple[tuple[str, int], ...] = static()
    named: bool = static()  # it came as a dict, and goes back as one
    in_order: bool = static()  # known to run from the simplest model up, so results need no second copy
    at_knots: bool = static(default=False)  # the counted axis is the knots of a piecewise-linear path

    @classmethod
    def empty(cls) -> Self:
        """For a call at the model's own settings."""
        return cls({}, (), False, True)

    @classmethod
    def of(cls, grid: Any, model: Model, n: int, p: int, boundary: Boundary) -> Self:
        ranges, first = model.ranges(), model.path_param
        if grid is None and (first is None or ranges[first].per):
            return cls({"point": np.zeros(1, np.int32)}, (("point", 1),), False, True)
        if first is None and not isinstance(grid, Mapping):
            raise ValueError(f"{type(model).__name__} has no setting for a grid to run along; leave grid out")
        entries = dict(grid) if isinstance(grid, Mapping) else {first: grid}
        group = [name for name in (first, *model.alternatives) if name]
        settled = any(name in entries or getattr(model, name) is not None for name in group)
        if group and not model.optional and not settled:
            entries[first] = None
        added = {name: values for name, values in model.default_axes().items() if name not in entries}
        if not (entries := entries | added):
            raise ValueError("grid names no setting")
        known, axes, at_knots = {}, [], model.ragged and first in entries and entries[first] is None
        for name, values in entries.items():
            if name not in ranges or (ranges[name].per and name != first):
                sweepable = ", ".join(key for key, within in ranges.items() if key == first or not within.per)
                raise ValueError(f"grid can sweep {sweepable or 'no setting'} of {type(model).__name__}; got {name!r}")
            if name == first and (values is None or isinstance(values, int | np.integer)):
                if values is not None and not 1 <= values <= _MAX_POINTS:
                    raise ValueError(f"grid must have at least 1 point, and at most {_MAX_POINTS:,}; got {values}")
                values = model.default_values(n, p, None if values is None else int(values))
                if isinstance(values, int):
                    axes.append((name, values))
                    continue
            values = as_array(values, "grid")
            if values.ndim != 1 or not len(values):
                raise ValueError(f"grid must give a sequence of values of {name}, or a count; got shape {values.shape}")
            if ranges[name].fixed:
                if is_traced(values):
                    raise TypeError(f"{name} is compiled in, so grid cannot be traced; pass a NumPy array")
                values = np.asarray(values)
                bad = ranges[name].excludes(values) | (ranges[name].whole & (values != np.round(values)))
                raise_first([Fault(bad, f"{name} in grid must be {ranges[name].describe()}", ("position",))])
            known[name] = values.astype(np.int32) if ranges[name].whole else boundary.cast(values)
            axes.append((name, len(values)))
        if (size := math.prod(length for _, length in axes)) > _MAX_POINTS:
            raise ValueError(f"grid must have at most {_MAX_POINTS:,} points; its axes multiply to {size:,}")
        in_order = len(axes) == 1 and all(
            not is_traced(values) and bool(np.all(ranges[name].simpler * np.diff(np.asarray(values)) <= 0))
            for name, values in known.items()
        )
        return cls(known, tuple(axes), isinstance(grid, Mapping) or bool(added), in_order, at_knots)

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self.axes]

    @property
    def size(self) -> int:
        return math.prod(length for _, length in self.axes)

    @property
    def counted(self) -> str | None:
        return next((name for name in self.names if name not in self.values), None)

    def repeats(self, model: Model) -> int:
        """The points that share each point of a path."""
        return math.prod(length for name, length in self.axes if name in model.shares_path_with)

    def stand_in(self, model: Model, dtype: Any) -> Model:
        """The model with the least value of each swept setting, or 0 if unknown; the largest if it is compiled in."""
        values: Settings = {name: np.zeros((), dtype) for name in self.settings_of(model)}
        for name in values.keys() & self.values:
            values[name] = self.values[name].max().item() if model.ranges()[name].fixed else self.values[name].min()
        return model._with(**values)

    def settings_of(self, model: Model) -> list[str]:
        """The swept names. The one point of a model without settings has none."""
        return [name for name in self.names if name in model.ranges()]

    def faults(self, model: Model) -> Iterator[Fault]:
        for name, values in self.values.items():
            within = model.ranges().get(name, Range())
            yield Fault(within.excludes(values), f"{name} in grid must be {within.describe()}", ("position",))

    def default_values(self, problem: Problem) -> Array:
        """The counted axis, `(M, count)`, for each of the M combinations of the other axes."""
        others = self._flat([axis for axis in self.axes if axis[0] in self.values])
        count = dict(self.axes)[str(self.counted)]
        return fetched(_default_values(problem, others, count, self.at_knots))

    def settings(self, default_values: Array | None) -> dict[str, Array]:
        """Each swept setting at each point, `(L,)`, in row-major order."""
        settings = self._flat(list(self.axes))
        if self.counted:
            shape = [length for name, length in self.axes if name != self.counted]
            values = namespace(default_values).moveaxis(
                present(default_values).reshape(*shape, -1), -1, self.names.index(self.counted)
            )
            settings[self.counted] = values.reshape(-1)
        return settings

    def _flat(self, axes: list[tuple[str, int]]) -> dict[str, Array]:
        positions: Any = np.indices([length for _, length in axes]).reshape(len(axes), -1) if axes else []
        return {name: self.values[name][at] for (name, _), at in zip(axes, positions) if name in self.values}

    def public(self, settings: Settings) -> Array | dict[str, Array]:
        return settings if self.named else settings[self.names[0]]


@compiled
def _default_values(problem: Problem, others: Settings, count: int, at_knots: bool) -> Array:
    def at(settings: Settings) -> Array:
        return problem.knots(count) if at_knots else problem.default_grid(problem.model._with(**settings), count)

    return jax.vmap(at)(others) if others else at({})[None]


def simplicity(model: Model, settings: Settings) -> list[Array]:
    """Keys that rise with a model's simplicity, the weightiest first."""
    names = sorted(settings, key=lambda name: name not in (model.path_param, *model.alternatives))
    return [model.ranges().get(name, Range()).simpler * settings[name] for name in names]
