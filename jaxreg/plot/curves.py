"""What a fit predicts: its curve in one variable, and survival over time."""

import contextlib
from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes

from jaxreg.core.tree import Array
from jaxreg.data import frames
from jaxreg.data.convert import as_matrix, per_row
from jaxreg.data.variables import read_variable
from jaxreg.families import Binomial
from jaxreg.families.log_link import LogLink
from jaxreg.plot.common import (
    MOST_LEGEND_ENTRIES,
    POINTS,
    XAxis,
    axes,
    check_one_fit,
    curve_with_band,
    grid_over,
    row_labels,
)
from jaxreg.results.fit import Fit, Formula
from jaxreg.results.smooth import LocalFit, SplineFit
from jaxreg.results.survival import SurvivalFit
from jaxreg.results.uncertain import UncertainFit


def smooth(
    fit: Fit,
    x: Any = None,
    y: Any = None,
    *,
    offset: Any = None,
    level: float | None = 0.95,
    ax: Axes | None = None,
    **line: Any,
) -> Axes:
    """A fit in one variable, with its confidence band, and the points if y is known.

    Args:
        fit: A smoother's fit, or a linear fit in one variable.
        x: The values to draw over. For a fit from a formula, the frame or its one column. A smoother knows its own.
        y: The response at those values.
        offset: That of the rows. The curve is at an offset of 0, so under the identity or the log link this is taken
            out of the points.
        level: The confidence level of the band, or None for no band.
        ax: The matplotlib `Axes` to draw on; by default, those of a new figure.
        **line: Keywords that style the lines.

    Examples:
        >>> from jaxreg import plot
        >>> frame = {"age": 50 + 10 * X[:, 0], "yes": y + X[:, 9] > 1}
        >>> plot.smooth(jr.fit(jr.GLM("binomial"), "yes ~ poly(age, 3)", frame), frame).get_xlabel()
        'age'
    """
    check_one_fit(fit, "smooth")
    formula = fit.metadata.formula
    several = fit.metadata.targets or fit.given.family.has_outputs
    if several or (fit.origin.shape[1] if formula is None else len(formula.variables)) != 1:
        raise ValueError("plot.smooth draws a fit of one target to one variable")
    frames.check_aligned(x=x, y=y)
    predictor = _of_column(fit, x) if formula is None or x is None else _of_formula(formula, x)
    points = _points(fit, x, frames.column_if_named(x, y, "y"), offset, len(predictor.values))
    plain, ax = fit._with(metadata=fit.metadata._replace(formula=None, offset=False)), axes(ax)
    if points is not None:
        ax.scatter(predictor.values, points, **POINTS)
    band = None
    if level is not None and isinstance(plain, UncertainFit):
        band = np.asarray(plain.interval(predictor.design, level=level))
    curve_with_band(ax, predictor.grid, plain.predict(predictor.design), band, predictor.levels, line)
    ax.set(xlabel=predictor.name, ylabel=_response_label(fit, y))
    return ax


def _of_column(fit: Fit, x: Any) -> XAxis:
    """The one column of X."""
    if x is None:
        if not isinstance(fit, SplineFit | LocalFit):
            raise ValueError("pass x, whose range the fit is drawn over")
        x = fit.training_x
    values = np.asarray(as_matrix(frames.select(x, fit.metadata.names)))[:, 0]
    name = (getattr(x, "name", None) if frames.is_series(x) else None) or (fit.metadata.names or ["x"])[0]
    return XAxis(name, values, grid_over(values), grid_over(values))


def _of_formula(formula: Formula, x: Any) -> XAxis:
    (name,) = formula.variables
    column = frames.column_if_named(x, name, "the formula") if _is_table(x) else x
    variable = read_variable(column)
    if variable.kind == "number":
        grid = grid_over(variable.values)
        with contextlib.suppress(ValueError):  # a term such as factor(x) has no value between those of the rows
            return XAxis(name, variable.values, grid, formula.predictors({name: grid}))
        variable = variable.as_factor()
    design = formula.predictors({name: column})
    values = variable.for_an_axis()
    grid, rows = np.unique(values, return_index=True)
    return XAxis(name, values, grid, design[rows], variable.levels)


def _is_table(x: Any) -> bool:
    return frames.is_frame(x) or isinstance(x, dict)


def _points(fit: Fit, x: Any, y: Any, offset: Any, count: int) -> Array | None:
    """The response on the scale of the curve, or None if it is not given or is censored."""
    family, formula = fit.given.family, fit.metadata.formula
    if not family.separable or (y is None and (formula is None or not _is_table(x))):
        return None
    if formula is not None and _is_table(x):
        y, offset = formula.response(x)[0] if y is None else y, fit._offset(x, offset)
    values = np.asarray(family.read(y, count, fit.classes).y)
    shift = 0 if offset is None else np.asarray(per_row(offset, "offset", count))
    if isinstance(family, LogLink):
        return values * np.exp(-shift)
    return values - shift if family.shifts_with_y else values


def _response_label(fit: Fit, y: Any) -> str:
    family, formula = fit.given.family, fit.metadata.formula
    if not family.separable:
        return "log relative hazard"
    name = (getattr(y, "name", None) or "y") if formula is None else formula.text.partition("~")[0].strip()
    if isinstance(family, Binomial):
        name = f"probability of {name}" + ("" if fit.classes is None else f" = {fit.classes[1]}")
    return f"{name} at an offset of 0" if fit.metadata.has_any_offset else name


def survival(
    fit: SurvivalFit,
    X: Any,
    *,
    strata: Any = None,
    offset: Any = None,
    labels: Any = None,
    ax: Axes | None = None,
    **line: Any,
) -> Axes:
    """The survival curve of each row of X, up to the last event in its stratum.

    Args:
        fit: A Cox fit.
        X: The rows, as in `fit.survival`.
        strata: As in `fit.survival`.
        offset: As in `fit.survival`.
        labels: A legend entry for each row, or a column's name. By default, up to ten curves are named by row and
            stratum.
        ax: The matplotlib `Axes` to draw on; by default, those of a new figure.
        **line: Keywords that style the lines.

    Examples:
        >>> from jaxreg import plot
        >>> time, site = np.random.default_rng(0).exponential(np.exp(-X[:, 0])), np.where(X[:, 9] > 0, "a", "b")
        >>> fit = jr.fit(jr.GLM("cox"), X[:, :2], jr.Survival(time, time < 2, strata=site))
        >>> [curve.get_label() for curve in plot.survival(fit, X[:2, :2], strata=["a", "b"]).lines]
        ['row 0, stratum a', 'row 1, stratum b']
    """
    check_one_fit(fit, "survival")
    if not isinstance(fit, SurvivalFit):
        raise TypeError(f'plot.survival needs a fit with family="cox"; got one of {fit.given!r}')
    of_event = np.asarray(fit._strata)
    event_times = np.asarray(fit._times, np.float64) + np.asarray(fit.time_origin, np.float64).sum()
    times = np.unique(event_times[of_event >= 0])
    # Each step is read at its middle, since rounding could put its start before the event.
    chances = np.asarray(fit.survival(X, (times + np.append(times[1:], np.inf)) / 2, strata=strata, offset=offset))
    codes = np.broadcast_to(fit._stratum_codes(X, strata, len(chances)), len(chances))
    has_legend = labels is not None or len(chances) <= MOST_LEGEND_ENTRIES
    if labels is None:
        levels = [f", stratum {level}" for level in fit.metadata.strata or ()] or [""]
        labels = [f"row {row}{levels[code]}" for row, code in zip(row_labels(X, len(codes)), codes)]
    if len(labels := frames.column_if_named(X, labels, "labels")) != len(chances):
        raise ValueError(f"labels must have one entry for each of the {len(chances)} rows of X; got {len(labels)}")
    ax, start = axes(ax), min(times[0], 0)
    for chance, code, label in zip(chances, codes, labels):
        own = np.isin(times, event_times[of_event == code])
        ax.step(np.append(start, times[own]), np.append(1, chance[own]), where="post", label=str(label), **line)
    ax.set(xlabel="days" if fit.metadata.in_days else "time", ylabel="survival probability", ylim=(-0.02, 1.02))
    if has_legend:
        ax.legend(fontsize="small", frameon=False)
    return ax
