"""The type of one column of data: number, factor or time. This is the only place that decides it."""

import datetime
import decimal
import numbers
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxreg.core.tree import Array

Kind = Literal["number", "factor", "date", "duration"]

TIME_TYPE = np.dtype("timedelta64[us]")
DAY = np.timedelta64(1, "D")
EPOCH = np.datetime64("1970-01-01")
_PYTHON_TYPES: dict[Kind, tuple[type, ...]] = {
    "duration": (datetime.timedelta, np.timedelta64),  # first, because NumPy's durations count as integers
    "date": (datetime.date, np.datetime64),
    "number": (numbers.Real, decimal.Decimal, np.bool_),
}
_MISSING_TYPES = ("NoneType", "NAType", "NaTType")
_THOUSANDS_AND_UNITS = str.maketrans("", "", ",' \N{NO-BREAK SPACE}%$€£")


class Variable(NamedTuple):
    """`values` holds numbers, times as microseconds (since 1970, for dates), or positions in `levels`.

    A missing value is NaN, NaT or position -1.
    """

    kind: Kind
    values: Any  # a NumPy array of one of those
    levels: tuple[Any, ...] = ()  # those that occur: in their declared order, or else sorted
    declared: bool = False  # it is a categorical, and not plain text
    ordered: bool = False  # its levels are declared to be a scale
    time_zone: Any = None  # of dates that had one; their values are in UTC

    @property
    def is_time(self) -> bool:
        return self.kind in ("date", "duration")

    @property
    def missing(self) -> Array:
        return self.values < 0 if self.kind == "factor" else np.isnan(self.values)

    def numbers(self) -> Array:
        """A number or a time as float64. Times are in days."""
        return self.values / DAY if self.is_time else self.values.astype(np.float64)

    def for_an_axis(self) -> Array:
        """Dates as dates, and durations in days."""
        return EPOCH + self.values if self.kind == "date" else self.numbers() if self.is_time else self.values

    def as_factor(self) -> Variable:
        """A declared factor with a level for each distinct value."""
        if self.kind == "factor":
            return self._replace(declared=True)
        values = EPOCH + self.values if self.kind == "date" else self.values
        items = [int(item) if isinstance(item, float) and item.is_integer() else item for item in values.tolist()]
        return _factor(items, None)._replace(declared=True)

    def describe(self) -> str:
        """What it holds, for a message. The sample is a value that is not a number, if there is one."""
        if self.kind != "factor":
            return f"{self.kind}s"
        sample = min(self.levels, key=lambda level: (looks_like_number(level), str(level).isdigit()), default="")
        return f"{'categories' if self.declared else 'text'} such as {sample!r}"


def read_variable(column: Any) -> Variable:
    """From a pandas, polars or Arrow column, or from anything that NumPy reads as one."""
    if isinstance(column, np.ndarray | list):
        return _of_array(np.asarray(column))
    data_type = column.type if hasattr(column, "to_pylist") else getattr(column, "dtype", None)
    data_type = getattr(data_type, "pyarrow_dtype", data_type)
    if str(data_type).lower().startswith(("categ", "enum", "dictionary")):
        ordered = bool(getattr(data_type, "ordered", str(data_type).startswith("Enum")))
        factor = _factor(np.asarray(column, object).tolist(), _declared_levels(column))
        return factor._replace(declared=True, ordered=ordered)
    time_zone = getattr(data_type, "tz", getattr(data_type, "time_zone", None))
    return _of_array(np.asarray(column))._replace(time_zone=time_zone)


def _of_array(values: Array) -> Variable:
    if values.dtype.kind in "biuf":
        return Variable("number", values)
    if values.dtype.kind == "M":
        return Variable("date", (np.asarray(values) - EPOCH).astype(TIME_TYPE))
    if values.dtype.kind == "m":
        return Variable("duration", values.astype(TIME_TYPE))
    return _of_objects(values.tolist())


def _declared_levels(column: Any) -> list[Any] | None:
    """None for a polars Categorical, whose order depends on what else the process has read."""
    if hasattr(column, "to_pylist"):
        return [level for chunk in getattr(column, "chunks", [column]) for level in chunk.dictionary.to_pylist()]
    if hasattr(column.dtype, "pyarrow_dtype"):
        return _declared_levels(column.array.__arrow_array__())
    return None if str(column.dtype).startswith("Categorical") else list(column.dtype.categories)


def _is_missing(item: Any) -> bool:
    return type(item).__name__ in _MISSING_TYPES or item != item


def _kind_of(python_type: type) -> Kind:
    return next((kind for kind, types in _PYTHON_TYPES.items() if issubclass(python_type, types)), "factor")


def _of_objects(items: list[Any]) -> Variable:
    python_types = set(map(type, items))
    if python_types <= {float, int, bool, type(None)}:
        return Variable("number", np.array(items, np.float64))
    items = [None if _is_missing(item) else item for item in items]
    kinds = {_kind_of(python_type) for python_type in set(map(type, items)) - {type(None)}}
    if kinds <= {"number"}:
        return Variable("number", np.array(items, np.float64))
    if kinds == {"duration"}:
        return Variable("duration", np.array(items, TIME_TYPE))
    if kinds == {"date"}:
        return _of_array(np.array([_in_utc(item) for item in items], "datetime64[us]"))
    mixed = len(kinds) > 1
    return _factor([str(item) if mixed and item is not None else item for item in items], None)


def _in_utc(moment: Any) -> Any:
    return moment.astimezone(datetime.UTC).replace(tzinfo=None) if getattr(moment, "tzinfo", None) else moment


def _factor(items: list[Any], order: list[Any] | None) -> Variable:
    present = {item for item in set(items) if not _is_missing(item)}
    levels = sorted(present) if order is None else [level for level in dict.fromkeys(order) if level in present]
    position = {level: code for code, level in enumerate(levels)}
    return Variable("factor", np.array([position.get(item, -1) for item in items], np.int64), tuple(levels))


def as_number(level: Any) -> float | None:
    """The number that a file reader would make of this value, if any."""
    text = str(level).lower()
    try:
        return float({"true": 1, "false": 0}.get(text, text))
    except ValueError:
        return None


def looks_like_number(level: Any) -> bool:
    return as_number(str(level).translate(_THOUSANDS_AND_UNITS)) is not None
