"""What the plots share. This module imports the `plot` extra."""

from typing import Any

lazy from matplotlib.axes import Axes

from jaxreg.data import frames
from jaxreg.extras import require
from jaxreg.results.fit import Fit
from jaxreg.results.outputs import MultiOutputFit

_pyplot = require("matplotlib.pyplot", "plot")

POINTS: dict[str, Any] = {"s": 10, "color": "0.45", "alpha": 0.6, "linewidths": 0}
ZERO_LINE: dict[str, Any] = {"color": "0.8", "linewidth": 0.8, "zorder": 0}
LEGEND_BESIDE: dict[str, Any] = {"fontsize": "small", "frameon": False, "loc": "upper left", "bbox_to_anchor": (1, 1)}
MOST_LEGEND_ENTRIES = 10  # matplotlib's colours repeat after so many


def axes(ax: Axes | None) -> Axes:
    return _pyplot.subplots(layout="constrained")[1] if ax is None else ax


def one_target(fit: Fit, target: int | None) -> Any:
    """An index that picks one target from a result's arrays."""
    if fit.metadata.targets and target is None and fit.status.shape[-1] > 1:
        raise ValueError("this result has several targets; say which to draw with target=")
    return (..., target or 0) if fit.metadata.targets else ...


def one_output(fit: Fit, target: Any) -> Any:
    """As `one_target`, for coefficients and residuals, which may instead have outputs. These go by name or position."""
    if not isinstance(fit, MultiOutputFit):
        return one_target(fit, target)
    if str(target) in fit.output_names:
        return ..., fit.output_names.index(str(target))
    if target not in range(len(fit.output_names)):
        raise ValueError(f"this result has the outputs {fit.output_names}; say which to draw with target=")
    return ..., target


def check_one_fit(fit: Fit, plot: str) -> None:
    if not isinstance(fit, Fit):
        raise TypeError(f"plot.{plot} needs one fit, such as cv.best or path[i]; got {type(fit).__name__}")


def row_labels(X: Any, count: int) -> Any:
    """The pandas index, or else the positions."""
    index = frames.row_index(X)
    return range(count) if index is None else index
