"""pandas and polars objects, recognised by what they can do, so that neither is imported."""

from typing import Any

import numpy as np

from jaxreg.core.tree import Array


def column_names(X: Any) -> tuple[str, ...] | None:
    columns = getattr(X, "columns", None)
    return None if columns is None else tuple(map(str, np.asarray(columns, object)))


def is_frame(value: Any) -> bool:
    return hasattr(value, "columns") and hasattr(value, "dtypes")


def frame_values(frame: Any, name: str) -> Array:
    """The frame as one numeric array, with NaN for what is missing."""
    values = frame.to_numpy()
    coded = any(str(kind).startswith(("categ", "Date", "Dur", "Time")) for kind in set(frame.dtypes))
    if values.dtype.kind in "biuf" and not coded:
        return values
    return np.column_stack([series_values(frame[label], f"{name} column {label!r}") for label in frame.columns])


def series_values(series: Any, name: str) -> Array:
    values, kind = np.asarray(series), str(series.dtype)
    if values.dtype == object and not kind.lower().startswith(("categ", "enum", "str")):
        missing = np.array([value is None or type(value).__name__ == "NAType" for value in values], bool)
        if all(isinstance(value, int | float | np.number | np.bool_) for value in values[~missing]):
            return np.where(missing, np.nan, values).astype(float)
    if values.dtype.kind not in "biuf" or kind.startswith("categ"):
        raise TypeError(
            f"{name} holds {kind} values, not numbers; drop it, convert it, or let jr.design make dummy columns of it"
        )
    return values


def select(X: Any, names: tuple[str, ...] | None) -> Any:
    """The columns that a fit was made with, in its order, if both have names."""
    own = column_names(X)
    if names is None or own is None or own == names:
        return X
    places = {name: place for place, name in reversed(list(enumerate(own)))}
    if missing := [name for name in names if name not in places]:
        raise ValueError(
            f"X lacks the column{'s' * (len(missing) > 1)} {', '.join(map(repr, missing))} of the fit; add or rename"
        )
    positions = [places[name] for name in names]
    return X.iloc[:, positions] if hasattr(X, "iloc") else X[:, positions]


def check_aligned(X: Any, **others: Any) -> None:
    """Rows are matched by position, so pandas indexes that differ are almost always a mistake."""
    for name, other in others.items():
        if hasattr(X, "iloc") and hasattr(other, "iloc") and len(X) == len(other) and not X.index.equals(other.index):
            raise ValueError(
                f"{name} has a different index from X, so their rows may not match; pass {name}.loc[X.index], or "
                f"{name}.to_numpy() to match them by position"
            )
