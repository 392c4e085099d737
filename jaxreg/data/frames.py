"""pandas, polars and Arrow tables, recognised by what they can do, so that none is imported."""

import difflib
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxreg.core.tree import Array
from jaxreg.data.variables import Variable, read_variable

# What follows a term's name in the name of one of its columns: a level, a number, or an interval such as (1,2].
_LEVEL_OR_PART = re.compile(r"(\[[^][]*\]|(?<=\))[(\[][^][()]*[])])(?=:|$)")


class Labelled(np.ndarray):
    """An array with the column names and the pandas index of a frame. Anything computed from it has neither."""

    columns: tuple[str, ...] | None = None
    row_index: Any = None

    def __array_wrap__(self, array: Array, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array

    def __reduce_ex__(self, protocol: Any) -> Any:
        return labelled, (np.asarray(self), self.columns, self.row_index)

    def __deepcopy__(self, memo: Any) -> Labelled:
        return labelled(np.array(self), self.columns, self.row_index)


def labelled(values: Any, columns: tuple[str, ...] | None, row_index: Any) -> Labelled:
    array = values.view(Labelled)
    array.columns, array.row_index = columns, row_index
    return array


def _is_pandas(value: Any) -> bool:
    return hasattr(value, "iloc")


def _is_arrow(table: Any) -> bool:
    return hasattr(table, "column_names")


def is_frame(value: Any) -> bool:
    return value.ndim == 2 if _is_pandas(value) else hasattr(value, "get_columns") or _is_arrow(value)


def is_series(value: Any) -> bool:
    return hasattr(value, "to_numpy") and not is_frame(value)


def column_names(X: Any) -> tuple[str, ...] | None:
    return frame_names(X) if is_frame(X) else X.columns if isinstance(X, Labelled) else None


def frame_names(X: Any) -> tuple[str, ...]:
    return tuple(map(str, X.column_names if _is_arrow(X) else np.asarray(X.columns, object)))


def column_at(frame: Any, position: int) -> Any:
    if _is_pandas(frame):
        return frame.iloc[:, position]
    return frame.column(position) if _is_arrow(frame) else frame.to_series(position)


def column_if_named(frame: Any, value: Any, argument: str) -> Any:
    """The column that a string names. Any other value stays as it is."""
    if not isinstance(value, str):
        return value
    names = frame_names(frame) if is_frame(frame) else frame if isinstance(frame, Mapping) else ()
    if value not in names:
        raise ValueError(f"{argument} names the column {value!r}, which is not in the frame")
    return column_at(frame, list(names).index(value)) if is_frame(frame) else frame[value]


def check_distinct(names: Iterable[str], name: str) -> None:
    if repeated := [column for column, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{name} has more than one column named {repeated[0]!r}; rename or drop one")


def positions_of(wanted: tuple[str, ...], names: tuple[str, ...], name: str) -> list[int]:
    """Where each `wanted` column is among the `names` of new data."""
    places, needed = {column: place for place, column in enumerate(names)}, set(wanted)
    if missing := [column for column in wanted if column not in places]:
        raise ValueError(
            f"{name} lacks the column{'s' * (len(missing) > 1)} {', '.join(map(repr, missing))}; add or rename"
        )
    check_distinct((column for column in names if column in needed), name)
    return [places[column] for column in wanted]


def columns_named(wanted: str, names: tuple[str, ...] | None, setting: str) -> Array:
    """A mask of the column of this name, or else of a term's columns, such as `site[T.b]` and `site[T.c]`."""
    if names is None:
        raise ValueError(f"{setting} names columns, and X has no names; pass a frame or a formula, or give positions")
    mask = np.array([name == wanted for name in names], bool)
    if not mask.any():
        mask = np.array([_LEVEL_OR_PART.sub("", name) == wanted for name in names], bool)
    if not mask.any():
        close = difflib.get_close_matches(wanted, names, cutoff=0)
        raise ValueError(f"{setting} names {wanted!r}, which is no column of X; the closest are {close}")
    return mask


def select(X: Any, names: tuple[str, ...] | None) -> Any:
    """The columns that a fit was made with, in its order, if both have names."""
    own = column_names(X)
    if names is None or own is None or own == names:
        return X
    positions = positions_of(names, own, "X")
    if _is_pandas(X):
        return X.iloc[:, positions]
    return X.select(positions) if _is_arrow(X) else X[:, positions]


def frame_values(frame: Any, name: str) -> Array:
    """The frame as one numeric array, with NaN for what is missing."""
    if (values := _converted_at_once(frame)) is not None:
        return values
    columns = [
        numbers_of(read_variable(column_at(frame, position)), f"{name} column {label!r}")
        for position, label in enumerate(frame_names(frame))
    ]
    return np.stack(columns).T


def _converted_at_once(frame: Any) -> Array | None:
    """By the frame's own library, if every column has a numeric dtype: on a wide frame that is far quicker."""
    if not column_names(frame):
        return np.zeros((len(frame), 0))
    if _is_arrow(frame):
        return None
    dtypes = set(frame.dtypes)
    if not _is_pandas(frame):
        numeric = all(own.is_integer() or own.is_float() or str(own) == "Boolean" for own in dtypes)
        values = frame.to_numpy() if numeric else None
        return None if values is None or values.dtype == object else values
    if not all(own.kind in "biuf" for own in dtypes):
        return None
    if all(isinstance(own, np.dtype) for own in dtypes):
        return frame.to_numpy(np.result_type(*dtypes))
    common = np.result_type(*(getattr(own, "numpy_dtype", getattr(own, "subtype", own)) for own in dtypes))
    return frame.to_numpy(common if common.kind == "f" else np.float64, na_value=np.nan)


def numbers_of(variable: Variable, name: str) -> Array:
    if variable.kind == "number":
        return variable.values
    remedy = "count it in days" if variable.is_time else "make dummy columns of it"
    raise TypeError(
        f"{name} holds {variable.describe()}, not real numbers; drop it, convert it, or "
        f"let a formula in the verb or in jr.design {remedy}"
    )


def row_index(value: Any) -> Any:
    """The pandas index of a frame or series, or of the one that `value` was made from; else None."""
    return value.index if _is_pandas(value) else getattr(value, "row_index", None)


def check_aligned(**arguments: Any) -> None:
    """Rows are matched by position, so pandas indexes that differ are almost always a mistake."""
    indexes = [(name, index) for name, value in arguments.items() if (index := row_index(value)) is not None]
    for name, index in indexes[1:]:
        first, reference = indexes[0]
        if len(index) == len(reference) and not index.equals(reference):
            raise ValueError(
                f"{name} has a different index from {first}, so their rows may not match; put them in one order, "
                f"as {name}.loc[{first}.index] does, or pass NumPy arrays to match them by position"
            )
