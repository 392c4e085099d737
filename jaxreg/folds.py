"""Ways to split the rows for cross-validation."""

import re
from typing import Any

import numpy as np

from jaxreg.core.tree import Array, Converted, Node, is_traced
from jaxreg.data import frames
from jaxreg.data.convert import as_array, as_labels, one_column
from jaxreg.data.survival import Survival
from jaxreg.data.variables import DAY, TIME_TYPE, read_variable

__all__ = ["Folds", "grouped", "stratified", "walk_forward"]

_ISO_DATE = re.compile(r"\d{4}-\d{2}")


class Folds(Node):
    """K splits, as row weights. These multiply `weights`, and a row that is in no fold is used nowhere.

    Args:
        train: `(K, n)`, the weights that each fold is fitted with.
        test: `(K, n)`, the weights that it is scored with.

    Examples:
        >>> early = np.arange(len(y))[None] < 150
        >>> jr.cross_validate(jr.Ridge(), X, y, folds=jr.Folds(early, ~early), grid=5).fold_loss.shape
        (1, 5)
    """

    train: Converted[Array]
    test: Converted[Array]

    row_index = None  # of the pandas object that it was made from; not a field, so it never causes a compile

    def __post_init__(self) -> None:
        vars(self).update(train=as_array(self.train, "folds.train"), test=as_array(self.test, "folds.test"))

    def __len__(self) -> int:
        return len(self.train)


def shuffled(n: int) -> Array:
    """The default order of the rows. The legacy generator's stream is fixed for good."""
    return np.random.RandomState(0).permutation(n)


def _check_count(k: Any, least: int, most: int, what: str) -> None:
    if not isinstance(k, int | np.integer) or not least <= k <= most:
        raise ValueError(f"k, the number of folds, must be a whole number from {least} to {most} ({what}); got {k!r}")


def _from_labels(labels: Array, k: int, source: Any) -> Folds:
    test = labels == np.arange(k)[:, None]
    return Folds(~test, test)._with(row_index=frames.row_index(source))


def stratified(y: Any, k: int = 10) -> Folds:
    """Folds with like shares of each class of y, of its quantiles, or of a `Survival`'s events.

    Args:
        y: The response, with an entry for each row.
        k: The number of folds.

    Returns:
        `Folds`, to pass as `folds=`.

    Examples:
        >>> jr.folds.stratified([0, 0, 0, 0, 1, 1], k=2).test[:, 4:].sum(1).tolist()
        [1, 1]
    """
    _, codes = as_labels(y.event if isinstance(y, Survival) else y, "y")
    _check_count(k, 2, len(codes), "the rows")
    order = shuffled(len(codes))
    labels = np.empty(len(codes), int)
    labels[order[np.argsort(codes[order], kind="stable")]] = np.arange(len(codes)) % k
    return _from_labels(labels, k, y)


def grouped(groups: Any, k: int = 10) -> Folds:
    """Folds of like size that never split a group.

    Args:
        groups: A label for each row.
        k: The number of folds.

    Returns:
        `Folds`, to pass as `folds=`.

    Examples:
        >>> jr.folds.grouped(["a", "a", "b", "c"], k=2).test.astype(int).tolist()
        [[1, 1, 0, 0], [0, 0, 1, 1]]
    """
    distinct, codes = as_labels(groups, "groups")
    _check_count(k, 2, len(distinct), "the groups")
    sizes, filled, fold = np.bincount(codes), np.zeros(k, int), np.empty(len(distinct), int)
    order = shuffled(len(distinct))
    for group in order[np.argsort(-sizes[order], kind="stable")]:
        fold[group] = filled.argmin()
        filled[fold[group]] += sizes[group]
    return _from_labels(fold[codes], k, groups)


def walk_forward(time: Any, k: int, gap: Any = 0, window: Any = None) -> Folds:
    """Splits that train on the past. The distinct times are cut into k + 1 runs, and all but the first are tested.

    Equal times stay together. `gap` and `window` are in the units of `time`. For dates they are durations or numbers of
    days, unless NumPy holds the dates as weeks, months or years.

    Args:
        time: A number or a date for each row.
        k: The number of splits.
        gap: A row trains a split only if it is more than this before the first tested time.
        window: If it is given, a training row must also lie in the last `window` of that stretch.

    Returns:
        `Folds`, to pass as `folds=`.

    Examples:
        >>> folds = jr.folds.walk_forward(np.arange(9), 2, gap=1)
        >>> folds.train.astype(int).tolist()[1], folds.test.astype(int).tolist()[1]
        ([1, 1, 1, 1, 1, 0, 0, 0, 0], [0, 0, 0, 0, 0, 0, 1, 1, 1])
    """
    times, codes = as_labels(_on_time_line(time), "time")
    gap, window = (_in_units_of(times, span, name) for span, name in ((gap, "gap"), (window, "window")))
    _check_count(k, 1, len(times) - 1, "one fewer than the distinct times")
    if times.dtype.kind == "u":
        times = times.astype(np.int64)
    if gap < gap * 0 or (window is not None and window <= window * 0):
        raise ValueError(f"gap must not be negative and window must be positive; got {gap} and {window}")
    edges = len(times) - len(times) // (k + 1) * np.arange(k, -1, -1)
    cutoff = times[edges[:-1]] - gap if gap else times[edges[:-1]]
    end = np.searchsorted(times, cutoff)
    start = np.zeros(k, int) if window is None else np.searchsorted(times, cutoff - window)
    if np.any(start >= end):
        raise ValueError(f"fold {np.argmax(start >= end)} has no training rows; lower gap or k, or raise window")
    train = (codes >= start[:, None]) & (codes < end[:, None])
    test = (codes >= edges[:-1, None]) & (codes < edges[1:, None])
    return Folds(train, test)._with(row_index=frames.row_index(time))


def _counts_calendar_units(times: Any) -> bool:
    """NumPy's years, months and weeks keep their own unit."""
    return isinstance(times, np.ndarray) and times.dtype.kind == "M" and np.datetime_data(times.dtype)[0] in "YMW"


def _on_time_line(time: Any) -> Any:
    """Values whose sorted order is their order in time."""
    column = one_column(time)
    if is_traced(column) or np.ndim(column) != 1 or _counts_calendar_units(column):
        return column
    variable = read_variable(column)
    if variable.kind != "factor":
        return variable.values
    levels = read_variable(np.array([*variable.levels, None], object))  # the last stands for a missing value
    if levels.kind != "factor":
        return levels.values[variable.values]
    if variable.ordered:
        return np.where(variable.missing, np.nan, variable.values)
    if not all(_ISO_DATE.match(str(level)) for level in variable.levels):
        raise TypeError(
            f"time holds {variable.describe()}, which may not sort as time runs; convert it to dates, numbers or an "
            "ordered categorical"
        )
    return read_variable(np.array([*map(str, variable.levels), "NaT"], "datetime64[us]")).values[variable.values]


def _in_units_of(times: Array, span: Any, name: str) -> Any:
    if span is None or _counts_calendar_units(times):
        return span
    variable = read_variable([span])
    if times.dtype != TIME_TYPE:
        return frames.numbers_of(variable, name)[0]
    if variable.kind == "duration":
        return variable.values[0]
    return np.asarray(frames.numbers_of(variable, name))[0] * DAY.astype(TIME_TYPE)
