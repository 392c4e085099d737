"""What the plots share. This module imports the `plot` extra."""

from typing import Any, NamedTuple

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

from jaxreg.core.tree import Array
from jaxreg.data import frames
from jaxreg.extras import require
from jaxreg.results.fit import Fit
from jaxreg.results.outputs import MultiOutputFit

_pyplot = require("matplotlib.pyplot", "plot")

POINTS: dict[str, Any] = {"s": 10, "color": "0.45", "alpha": 0.6, "linewidths": 0}
ZERO_LINE: dict[str, Any] = {"color": "0.8", "linewidth": 0.8, "zorder": 0}
LEGEND_BESIDE: dict[str, Any] = {"fontsize": "small", "frameon": False, "loc": "upper left", "bbox_to_anchor": (1, 1)}
MOST_LEGEND_ENTRIES = 10  # matplotlib's colours repeat after so many
_GRID_POINTS = 1024  # more than one for each pixel, so that the jump of a step function is upright
_MOST_PANELS_ACROSS, _PANEL_INCHES = 3, (3.6, 3.0)


class XAxis(NamedTuple):
    """The variable along the x axis."""

    name: str
    values: Array  # of the rows
    grid: Array  # where the fit is drawn
    design: Array  # X there
    levels: tuple[Any, ...] = ()  # of a factor, whose `values` and `grid` are positions among them


def axes(ax: Axes | None) -> Axes:
    return _pyplot.subplots(layout="constrained")[1] if ax is None else ax


def panels(count: int) -> list[Axes]:
    """Of a new figure."""
    rows = -(-count // _MOST_PANELS_ACROSS)
    across = -(-count // rows)
    figure = _pyplot.figure(figsize=np.multiply(_PANEL_INCHES, (across, rows)), layout="constrained")
    return [figure.add_subplot(rows, across, position + 1) for position in range(count)]


def grid_over(values: Array) -> Array:
    return np.linspace(np.nanmin(values), np.nanmax(values), _GRID_POINTS)


def curve_with_band(
    ax: Axes, x: Array, values: Array, band: Array | None, levels: tuple[Any, ...], line: dict[str, Any]
) -> None:
    """`band` is `(m, 2)`. If x holds positions among the `levels` of a factor, it draws points with bars."""
    if levels:
        line = {"marker": "o", "linestyle": "none"} | line
        ax.set_xticks(x, [str(levels[position]) for position in x])
        ax.set_xlim(-0.5, len(levels) - 0.5)
    elif x.dtype.kind == "M":
        ax.xaxis.set_major_locator(locator := AutoDateLocator(minticks=3, maxticks=7))
        ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    (curve,) = ax.plot(x, values, **line)
    if band is not None and levels:
        ax.vlines(x, *band.T, color=curve.get_color())
    elif band is not None:
        ax.fill_between(x, *band.T, color=curve.get_color(), alpha=0.25, linewidth=0)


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
