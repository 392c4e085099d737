"""Pictures of results, on matplotlib. Each function draws on `ax`, or on a new figure, and returns the `Axes`."""

from statistics import NormalDist
from typing import Any

import numpy as np

from jaxreg.data import frames
from jaxreg.data.convert import as_array, as_matrix, one_column
from jaxreg.extras import require
from jaxreg.results import text
from jaxreg.results.cross_validation import CrossValidation
from jaxreg.results.fit import Fit
from jaxreg.results.path import Path
from jaxreg.results.uncertain import UncertainFit

__all__ = ["cv", "path", "residuals", "smooth"]

_pyplot = require("matplotlib.pyplot", "plot")
_MOST_LABELS = 10
_POINTS = {"s": 10, "color": "0.55", "alpha": 0.6, "linewidths": 0}


def _axes(ax: Any) -> Any:
    return _pyplot.subplots(layout="constrained")[1] if ax is None else ax


def _one_target(fit: Fit, target: int | None) -> Any:
    """An index that picks one target from a result's arrays."""
    if fit.metadata.targets and target is None and fit.status.shape[-1] > 1:
        raise ValueError("this result has several targets; say which to draw with target=")
    return (..., target or 0) if fit.metadata.targets else ...


def _along_setting(ax: Any, grid: Any, model: Any) -> tuple[Any, dict[str, Any]]:
    """Label the x axis with the swept setting, simplest model first. Returns its values, and the other settings."""
    settings = {
        name: np.asarray(v)
        for name, v in (grid if isinstance(grid, dict) else {model.path_param or "point": grid}).items()
    }
    name = next((name for name in (model.path_param, *model.alternatives) if name in settings), next(iter(settings)))
    values = settings.pop(name)
    ax.set_xlabel(name)
    if values.dtype.kind == "i":
        ax.xaxis.get_major_locator().set_params(integer=True)
    elif values.min() > 0 and values.max() > 30 * values.min():
        ax.set_xscale("log")
    ax.xaxis.set_inverted(name in model.ranges() and model.ranges()[name].simpler > 0)
    return values, settings


def path(result: Path | CrossValidation, x: str = "lam", *, ax: Any = None, target: int | None = None) -> Any:
    """Each coefficient against `x`: "lam" (or whichever setting was swept), "df", or the L1 "norm".

    >>> from jaxreg import plot
    >>> plot.path(jr.path(jr.Lasso(), X, y), "norm").get_xlabel()
    'L1 norm of the coefficients'
    """
    fits: Any = result.path if isinstance(result, CrossValidation) else result
    if not isinstance(fits, Path) or not hasattr(fits, "coef"):
        raise TypeError('plot.path needs the Path of a linear model; cross_validate holds one with keep="path"')
    if isinstance(fits.grid, dict) and sum(len(np.unique(values)) > 1 for values in fits.grid.values()) > 1:
        raise ValueError("this path sweeps several settings; draw a slice of it, such as path[:100]")
    if x not in ("lam", "df", "norm", fits.model.path_param):
        raise ValueError(f'x must be "lam", "df" or "norm"; got {x!r}')
    own, ax = _one_target(fits.fits, target), _axes(ax)
    coef = np.asarray(fits.coef)[own]
    if x in ("df", "norm"):
        values = np.asarray(fits.df)[own] if x == "df" else np.abs(coef).sum(1)
        ax.set_xlabel("degrees of freedom" if x == "df" else "L1 norm of the coefficients")
    else:
        values, _ = _along_setting(ax, fits.grid, fits.model)
    order = np.argsort(values if x not in ("df", "norm") else np.arange(len(values)), kind="stable")
    sizes, names = np.nan_to_num(np.abs(coef)).max(0), text.column_names(fits.metadata.names, coef.shape[1])
    drawn = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
    ax.axhline(0, color="0.8", linewidth=0.8)
    if len(drawn) > _MOST_LABELS:
        ax.plot(values[order], coef[order][:, drawn[_MOST_LABELS:]], color="0.75", linewidth=0.6)
    for j in drawn[:_MOST_LABELS]:
        ax.plot(values[order], coef[order, j], label=names[j])
    if len(drawn):
        ax.legend(fontsize="small", frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    ax.set_ylabel("coefficient")
    return ax


def cv(result: CrossValidation, *, ax: Any = None, target: int | None = None) -> Any:
    """The held-out loss with bars of one standard error, and the two chosen points.

    >>> from jaxreg import plot
    >>> plot.cv(jr.cross_validate(jr.Lasso(), X, y)).get_xscale()
    'log'
    """
    if not isinstance(result, CrossValidation):
        raise TypeError(f"plot.cv needs the result of cross_validate; got {type(result).__name__}")
    own, ax = _one_target(result.best, target), _axes(ax)
    values, others = _along_setting(ax, result.grid, result.best.given)
    mean, se = np.asarray(result.mean)[own], np.asarray(result.se)[own]
    labels = np.array([text.figures(**{name: v[i] for name, v in others.items()}) for i in range(len(values))])
    for label in dict.fromkeys(labels):
        curve = labels == label
        ax.errorbar(values[curve], mean[curve], se[curve], fmt="o", markersize=3, elinewidth=0.6, label=label or None)
    for name, position, style in (("best", result.index_min, "--"), ("best_1se", result.index_1se, ":")):
        value = values[np.asarray(position)[own]]
        ax.axvline(value, color="0.2", linestyle=style, linewidth=1, label=f"{name}: {value:.3g}")
    ax.set_ylabel("held-out loss")
    ax.legend(frameon=False)
    return ax


def smooth(fit: Fit, x: Any = None, y: Any = None, *, level: float | None = 0.95, ax: Any = None, **line: Any) -> Any:
    """A fit to one predictor over the range of `x`, with its confidence band, and the points if `y` is given.

    A smoother knows its own rows, so `x` may be left out. Other keywords style the line.

    >>> from jaxreg import plot
    >>> len(plot.smooth(jr.fit(jr.Loess(), X[:, 0], y), X[:, 0], y).collections)
    2
    """
    if fit.origin.shape[1] != 1 or fit.metadata.targets:
        raise ValueError("plot.smooth draws a fit of one target to one predictor")
    if x is None and not hasattr(fit, "training_x"):
        raise ValueError("pass x, whose range the fit is drawn over")
    frames.check_aligned(x=x, y=y)
    ax, values = _axes(ax), np.asarray(as_matrix(fit.training_x if x is None else x))[:, 0]  # type: ignore[attr-defined]
    grid, no_offset = np.linspace(np.nanmin(values), np.nanmax(values), 200), np.zeros(200)
    if y is not None:
        ax.scatter(values, as_array(y, "y"), **_POINTS)
    (curve,) = ax.plot(grid, fit.predict(grid, offset=no_offset), **line)
    if level is not None and isinstance(fit, UncertainFit):
        ax.fill_between(
            grid,
            *np.asarray(fit.interval(grid, level=level, offset=no_offset)).T,
            color=curve.get_color(),
            alpha=0.25,
            linewidth=0,
        )
    ax.set(
        xlabel=getattr(x, "name", None) or (fit.metadata.names or ["x"])[0],
        ylabel=getattr(y, "name", None) or "y",
    )
    return ax


def residuals(
    fit: Fit,
    X: Any,
    y: Any,
    kind: str = "fitted",
    *,
    offset: Any = None,
    ax: Any = None,
    target: int | None = None,
) -> Any:
    """Residuals against the "fitted" values, normal quantiles ("qq"), or each row's "leverage".

    >>> from jaxreg import plot
    >>> plot.residuals(jr.fit(jr.OLS(), X, y), X, y, "qq").get_xlabel()
    'normal quantile'
    """
    if kind not in ("fitted", "qq", "leverage") or (kind == "leverage" and not hasattr(fit, "leverage")):
        raise ValueError(f'kind must be "fitted", "qq" or, for a fit that has it, "leverage"; got {kind!r}')
    if not fit.given.family.separable:
        raise ValueError("a censored response has no plain residuals to draw")
    frames.check_aligned(X=X, y=y)
    own, fitted = _one_target(fit, target), np.asarray(fit.predict(X, offset=offset))
    observed = as_array(y, "y") if fit.classes is None else np.asarray(one_column(y)) == fit.classes[1]
    fitted, residual, ax = fitted[own], (observed - fitted)[own], _axes(ax)
    if kind == "qq":
        residual = np.sort(residual[np.isfinite(residual)])
        across = np.array([NormalDist().inv_cdf((i + 0.5) / len(residual)) for i in range(len(residual))])
        lower, upper = np.quantile(residual, [0.25, 0.75])
        ax.axline((-0.6745, lower), (0.6745, upper), linewidth=1)
    else:
        across = fitted if kind == "fitted" else np.asarray(fit.leverage)[own]  # type: ignore[attr-defined]
        ax.axhline(0, linewidth=1)
    ax.scatter(across, residual, **_POINTS)
    ax.set(
        xlabel={"fitted": "fitted value", "qq": "normal quantile", "leverage": "leverage"}[kind],
        ylabel="residual",
    )
    return ax
