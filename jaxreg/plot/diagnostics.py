"""Residuals against fitted values, normal quantiles and leverage."""

from statistics import NormalDist
from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes

from jaxreg.core.tree import Array
from jaxreg.plot.common import LEGEND_BESIDE, POINTS, ZERO_LINE, axes, check_one_fit, one_output, row_labels
from jaxreg.results.fit import Fit
from jaxreg.results.inference import InferenceFit

_LABELLED_ROWS = 3  # as in R's plot.lm
_CONTOUR_POINTS = 200
_QUARTILES = (0.25, 0.75)


def residuals(
    fit: Fit,
    X: Any,
    y: Any = None,
    kind: str = "fitted",
    *,
    residual: str | None = None,
    weights: Any = None,
    offset: Any = None,
    ax: Axes | None = None,
    target: int | None = None,
) -> Axes:
    """A fit's residuals, against its fitted values, normal quantiles or leverages.

    For `OLS` and `GLM`, "leverage" shows standardised Pearson residuals with contours of Cook's distance, and labels
    the three most influential rows.

    Args:
        fit: Any fit.
        X: The predictors, or the frame if the fit came from a formula.
        y: The response, unless the frame holds it.
        kind: "fitted", "qq", or "leverage", which needs the training rows.
        residual: One of the kinds of `fit.residuals`. The default is "deviance", or "martingale" against the fitted
            values of a Cox fit.
        weights: As in `fit.residuals`.
        offset: As in `fit.residuals`.
        ax: The matplotlib `Axes` to draw on; by default, those of a new figure.
        target: Which of several targets or outputs to draw.

    Examples:
        >>> from jaxreg import plot
        >>> plot.residuals(jr.fit(jr.OLS(), X, y), X, y, "qq").get_xlabel()
        'normal quantile'
    """
    check_one_fit(fit, "residuals")
    if kind not in ("fitted", "qq", "leverage"):
        raise ValueError(f'kind must be "fitted", "qq" or "leverage"; got {kind!r}')
    own, family = one_output(fit, target), fit.given.family
    if kind == "leverage" and isinstance(fit, InferenceFit):
        if residual is not None:
            raise ValueError("Cook's distance is defined by standardised Pearson residuals, so leave residual out")
        influence = fit.influence(X, y, weights=weights, offset=offset)
        leverage, standardized, distance = (np.asarray(values)[own] for values in influence)
        return _influence(axes(ax), leverage, standardized, distance, int(np.asarray(fit.rank)[own]), X)
    if residual is None:
        residual = "deviance" if "deviance" in family.residual_kinds else "pearson"
        residual = "martingale" if kind == "fitted" and "martingale" in family.residual_kinds else residual
    values = np.asarray(fit.residuals(X, y, residual, weights=weights, offset=offset))[own]
    if kind == "qq":
        ax = _normal_quantiles(axes(ax), values)
    else:
        across = fit._observed(X, y, weights, offset).eta[0] if kind == "fitted" else _leverage(fit, len(values))
        ax = axes(ax)
        ax.scatter(np.asarray(across)[own], values, **POINTS)
        ax.axhline(0, **ZERO_LINE)
        ax.set_xlabel(kind if kind == "leverage" else "fitted value" if family.shifts_with_y else "linear predictor")
    ax.set_ylabel("residual" if family.is_least_squares else f"{residual} residual")
    return ax


def _leverage(fit: Fit, rows: int) -> Array:
    leverage = getattr(fit, "leverage", None)
    if leverage is None or len(leverage) != rows:
        raise ValueError(
            'kind="leverage" needs the training rows, and an OLS or GLM fit or one that holds their leverage'
        )
    return leverage


def _normal_quantiles(ax: Axes, values: Array) -> Axes:
    """With R's line through the quartiles."""
    values, quantile = np.sort(values[np.isfinite(values)]), NormalDist().inv_cdf
    ax.scatter([quantile((i + 0.5) / len(values)) for i in range(len(values))], values, **POINTS)
    ax.axline(*zip(map(quantile, _QUARTILES), np.quantile(values, _QUARTILES)), linewidth=1)
    ax.set_xlabel("normal quantile")
    return ax


def _influence(ax: Axes, leverage: Array, standardized: Array, distance: Array, rank: int, X: Any) -> Axes:
    ax.scatter(leverage, standardized, **POINTS)
    ax.axhline(0, **ZERO_LINE)
    ax.margins(0.12)  # room for the labels
    ax.set(xlabel="leverage", ylabel="standardised residual", xlim=(0, ax.get_xlim()[1]), ylim=ax.get_ylim())
    known, labels = np.flatnonzero(np.isfinite(distance)), row_labels(X, len(distance))
    for row in known[np.argsort(-distance[known])[:_LABELLED_ROWS]]:
        place = leverage[row], standardized[row]
        ax.annotate(str(labels[row]), place, xytext=(3, 3), textcoords="offset points", fontsize="small")
    # With many rows none comes near R's contours at 0.5 and 1, so the usual cut-off of 4/n is drawn too.
    grid = np.linspace(0, min(ax.get_xlim()[1], 1), _CONTOUR_POINTS)[1:]
    for level, name, style in ((4 / max(len(known), 1), "4/n", ":"), (0.5, "0.5", "--"), (1, "1", "-")):
        contour = np.sqrt(level * rank * (1 - grid) / grid)
        if contour[-1] < np.abs(ax.get_ylim()).max():
            upper, _ = ax.plot(grid, np.outer(contour, [1, -1]), color="C3", linestyle=style, linewidth=0.9)
            upper.set_label(name)
    if ax.get_legend_handles_labels()[0]:
        ax.legend(title="Cook's\ndistance", title_fontsize="small", **LEGEND_BESIDE)
    return ax
