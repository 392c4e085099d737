"""Coefficients and held-out losses along a grid of settings."""

import numpy as np
lazy from matplotlib.axes import Axes

from jaxreg.core.tree import Array
from jaxreg.families import Cox, Family
from jaxreg.plot.common import LEGEND_BESIDE, MOST_LEGEND_ENTRIES, ZERO_LINE, axes, one_output, one_target
from jaxreg.results import text
from jaxreg.results.cross_validation import CrossValidation
from jaxreg.results.fit import Fit
from jaxreg.results.linear import LinearFit
from jaxreg.results.outputs import MultiOutputFit
from jaxreg.results.path import Path

_LEAST_LOG_RATIO = 30  # of a setting's largest value to its smallest, for a log scale
_MOST_COUNTS = 10  # along the top of the CV plot
_LOSS_LABELS = {
    "mse": "mean squared error",
    "mae": "mean absolute error",
    "misclassification": "misclassification rate",
    "auc": "1 - AUC",
    "concordance": "1 - concordance",
    "lambda": "held-out loss",  # a function without a name
}


def path(
    result: Path | CrossValidation,
    x: str = "lam",
    *,
    standardize: bool = True,
    ax: Axes | None = None,
    target: int | None = None,
) -> Axes:
    """Each coefficient along the grid. The ten largest are named.

    Args:
        result: A `Path`, or a `CrossValidation` that kept its path.
        x: What the x axis shows: "lam" or whichever setting was swept, "df", or the L1 "norm".
        standardize: Whether to show the coefficients of columns that are scaled to unit sd.
        ax: The matplotlib `Axes` to draw on; by default, those of a new figure.
        target: One of several targets, or one class or output by its name or position. Without it, a column's
            coefficients for all outputs are drawn as their norm.

    Examples:
        >>> from jaxreg import plot
        >>> plot.path(jr.path(jr.Lasso(), X, y), "norm").get_xlabel()
        'L1 norm of the standardised coefficients'
    """
    swept = result.path if isinstance(result, CrossValidation) else result
    if not isinstance(swept, Path) or not isinstance(fits := swept.fits, LinearFit):
        raise TypeError('plot.path needs the Path of a linear model; cross_validate holds one with keep="path"')
    if _varied_settings(swept.grid) > 1:
        raise ValueError("this path sweeps several settings; draw a slice of it, such as path[:100]")
    if x not in ("lam", "df", "norm", swept.model.path_param):
        raise ValueError(f'x must be "lam", "df" or "norm"; got {x!r}')
    coef, label, ax = np.asarray(fits.coef), "standardised coefficient" if standardize else "coefficient", axes(ax)
    by_norm = isinstance(fits, MultiOutputFit) and target is None
    coef = np.linalg.norm(coef, axis=-1) if by_norm else coef[one_output(fits, target)]
    coef, own = coef * (np.asarray(fits.column_sd) if standardize else 1), one_target(fits, target)
    if x in ("df", "norm"):
        values = np.asarray(fits.df)[own] if x == "df" else np.abs(coef).sum(1)
        ax.set_xlabel("degrees of freedom" if x == "df" else f"L1 norm of the {label}s")
    else:
        values, _ = _along_setting(ax, swept.grid, fits)
        values, coef = np.sort(values), coef[np.argsort(values, kind="stable")]
    sizes = np.nan_to_num(np.abs(coef)).max(0)
    named, others = np.split(np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)], [MOST_LEGEND_ENTRIES])
    ax.axhline(0, **ZERO_LINE)
    if len(others):
        ax.plot(values, coef[:, others], color="0.75", linewidth=0.6)
    for j in named:
        ax.plot(values, coef[:, j], label=fits.names[j])
    if len(named):
        ax.legend(**LEGEND_BESIDE)
    ax.set_ylabel(f"norm of the {label}s of all outputs" if by_norm else label)
    return ax


def cv(result: CrossValidation, *, ax: Axes | None = None, target: int | None = None) -> Axes:
    """The held-out loss with bars of one standard error, and the two chosen points.

    If the model selects columns and the path was kept, the top axis counts the non-zero coefficients.

    Args:
        result: A `CrossValidation`.
        ax: The matplotlib `Axes` to draw on; by default, those of a new figure.
        target: Which of several targets or outputs to draw.

    Examples:
        >>> from jaxreg import plot
        >>> plot.cv(jr.cross_validate(jr.Lasso(), X, y)).get_ylabel()
        'mean squared error'
    """
    if not isinstance(result, CrossValidation):
        raise TypeError(f"plot.cv needs the result of cross_validate; got {type(result).__name__}")
    own, ax, model = one_target(result.best, target), axes(ax), result.best.given
    values, others = _along_setting(ax, result.grid, result.best)
    mean, se = np.asarray(result.mean)[own], np.asarray(result.se)[own]
    labels = np.array([text.figures(**{name: v[i] for name, v in others.items()}) for i in range(len(values))])
    for label in dict.fromkeys(labels):
        curve = labels == label
        ax.errorbar(values[curve], mean[curve], se[curve], fmt="o", markersize=3, elinewidth=0.6, label=label or None)
    for name, position, style in (("best", result.index_min, "--"), ("best_1se", result.index_1se, ":")):
        value = float(values[np.asarray(position)[own]])
        ax.axvline(value, color="0.2", linestyle=style, linewidth=1, label=f"{name}: {value:.3g}")
    if model.selects_columns and result.path is not None and _varied_settings(result.grid) <= 1:
        _count_along_top(ax, values, np.asarray(result.path.coef)[own])
    ax.set_ylabel(_loss_label(result.loss, model.family))
    ax.legend(fontsize="small", edgecolor="none")
    return ax


def _varied_settings(grid: Array | dict[str, Array]) -> int:
    return sum(len(np.unique(values)) > 1 for values in grid.values()) if isinstance(grid, dict) else 1


def _along_setting(ax: Axes, grid: Array | dict[str, Array], fit: Fit) -> tuple[Array, dict[str, Array]]:
    """Label the x axis with the swept setting, simplest model first. Returns its values, and the other settings."""
    model, by_name = fit.given, fit._named_grid(grid)
    settings: dict[str, Array] = {name: np.asarray(values) for name, values in by_name.items()}
    first = (model.path_param, *model.alternatives)
    name = max(settings, key=lambda name: (len(np.unique(settings[name])) > 1, name in first))
    values = settings.pop(name)
    ax.set_xlabel(name)
    if values.dtype.kind == "i":
        ax.locator_params("x", integer=True)
    elif values.min() > 0 and values.max() > _LEAST_LOG_RATIO * values.min():
        ax.set_xscale("log")
    ax.xaxis.set_inverted(name in model.ranges() and model.ranges()[name].simpler > 0)
    return values, settings


def _loss_label(loss: str, family: Family) -> str:
    if loss != "deviance":
        return _LOSS_LABELS.get(loss, loss)
    if family.is_least_squares:
        return _LOSS_LABELS["mse"]
    return "partial likelihood deviance" if isinstance(family, Cox) else f"{type(family).__name__} deviance"


def _count_along_top(ax: Axes, values: Array, coef: Array) -> None:
    """At points that are far enough apart for their counts not to overlap."""
    coef = coef.reshape(len(coef), -1)
    solved = np.flatnonzero(~np.isnan(coef).any(1))
    places = ax.xaxis.get_transform().transform(np.asarray(values, float))
    spacing, shown = np.ptp(places) / _MOST_COUNTS, list(solved[:1])
    for point in solved:
        if (np.abs(places[shown] - places[point]) > spacing).all():
            shown.append(point)
    top = ax.secondary_xaxis("top")
    top.set_ticks(values[shown], list(map(str, np.count_nonzero(coef[shown], axis=1))))
    top.minorticks_off()
    top.tick_params(labelsize="small")
    top.set_xlabel("non-zero coefficients")
