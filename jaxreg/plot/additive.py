"""The terms of an additive model."""

from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes

from jaxreg.core.tree import Array
from jaxreg.data import frames
from jaxreg.data.convert import as_matrix
from jaxreg.data.variables import DAY, EPOCH, Variable, read_variable
from jaxreg.plot.common import ZERO_LINE, XAxis, axes, check_one_fit, curve_with_band, grid_over, panels
from jaxreg.results.additive import GAMFit
from jaxreg.smoothing.additive import Smooth

_MOST_RUG_MARKS = 2000
_RUG_HEIGHT = 0.03  # of the panel


def terms(
    fit: GAMFit, X: Any, term: str | None = None, *, level: float | None = 0.95, ax: Axes | None = None, **line: Any
) -> Any:
    """Each term's part of the linear predictor, with its band and a rug of the rows.

    There is a panel for each smooth, and for each ordinary term in one variable. It returns their array of `Axes`.

    Args:
        fit: A fit of `GAM`.
        X: The rows, whose range the curves cover.
        term: One of `fit.term_names`, to draw alone.
        level: The confidence level of the band, or None for no band.
        ax: The `Axes` for that one term.
        **line: Keywords that style the lines.

    Examples:
        >>> from jaxreg import plot
        >>> [ax.get_ylabel().split(",")[0] for ax in plot.terms(jr.fit(jr.GAM(), X[:, :2], y), X[:, :2])]
        ['s(x0)', 's(x1)']
    """
    check_one_fit(fit, "terms")
    if not isinstance(fit, GAMFit):
        raise TypeError(f"plot.terms needs the fit of a GAM; got one of {fit.given!r}")
    if fit.metadata.targets:
        raise ValueError("this fit has several targets, and plot.terms draws one; fit that target alone")
    formula, layout = fit.metadata.formula, fit.basis.terms
    design = np.asarray(as_matrix(frames.select(X if formula is None else formula.predictors(X), fit.metadata.names)))
    drawn = [_of_ordinary(fit, X, design, columns[0]) for columns in layout.ordinary]
    drawn += [_of_smooth(fit, X, design, smooth) for smooth in layout.smooths]
    panels_by_name = {name: panel for name, panel in zip(fit.term_names, drawn) if panel}
    if term is None and ax is None:
        pairs = zip(panels_by_name.items(), panels(len(panels_by_name)))
        return np.array([_draw(fit, name, panel, level, own, line) for (name, panel), own in pairs])
    if term is None or term not in panels_by_name:
        raise ValueError(f"to draw on one Axes, term must be one of {list(panels_by_name)}; got {term!r}")
    return _draw(fit, term, panels_by_name[term], level, axes(ax), line)


def _of_ordinary(fit: GAMFit, frame: Any, design: Array, column: int) -> XAxis | None:
    """At the values that its variable takes."""
    if fit.metadata.formula is None or len(names := fit.metadata.formula.column_terms[column].variables) != 1:
        return None
    variable = _variable(frame, names[0])
    distinct, rows = np.unique(variable.for_an_axis(), return_index=True)
    return XAxis(names[0], variable.for_an_axis(), distinct, design[rows], variable.levels)


def _of_smooth(fit: GAMFit, frame: Any, design: Array, smooth: Smooth) -> XAxis | None:
    """Over the range of the rows that it applies to."""
    column, formula = smooth.column, fit.metadata.formula
    rows = design if smooth.by is None else design[design[:, smooth.by] == 1]
    if not len(rows):
        return None
    values, grid = rows[:, column], grid_over(rows[:, column])
    on_grid = np.where(np.arange(rows.shape[1]) == column, grid[:, None], rows[0])
    if formula is None:
        return XAxis(fit._column_names[column], values, grid, on_grid)
    term = formula.column_terms[column]
    if term.variables == (term.name,) and _variable(frame, term.name).kind == "date":
        values, grid = (EPOCH + days * DAY.astype("timedelta64[us]") for days in (values, grid))
    return XAxis(term.name, values, grid, on_grid)


def _variable(frame: Any, name: str) -> Variable:
    return read_variable(frames.column_if_named(frame, name, "the formula"))


def _draw(fit: GAMFit, term: str, panel: XAxis, level: float | None, ax: Axes, line: dict[str, Any]) -> Axes:
    position, plain = fit.term_names.index(term), fit._with(metadata=fit.metadata._replace(formula=None))
    values, band = np.asarray(plain.terms(panel.design))[:, position], None
    if level is not None:
        half = fit._critical_value(level).item() * np.asarray(plain.terms_se(panel.design))[:, position]
        band = np.column_stack([values - half, values + half])
    ax.axhline(0, **ZERO_LINE)
    curve_with_band(ax, panel.grid, values, band, panel.levels, line)
    if not panel.levels:
        _rug(ax, panel.values)
    edf = dict(zip(fit.smooth_names, fit.edf.tolist()))
    ax.set(xlabel=panel.name, ylabel=f"{term}, edf {edf[term]:.1f}" if term in edf else term)
    return ax


def _rug(ax: Axes, values: Array) -> None:
    """Of many rows it marks evenly spaced quantiles."""
    marks = np.sort(values)[np.linspace(0, len(values) - 1, min(len(values), _MOST_RUG_MARKS)).astype(int)]
    ax.vlines(marks, 0, _RUG_HEIGHT, transform=ax.get_xaxis_transform(), color="0.3", linewidth=0.4, alpha=0.5)
