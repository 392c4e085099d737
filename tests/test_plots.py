"""The fits come from the saved files, so that none is compiled here."""

import numpy as np
import pytest
from helpers import close
from matplotlib import pyplot
from saved.make import FOLDER, FRAME

import jaxreg as jr
from jaxreg import plot


def stored(name):
    return jr.load(FOLDER / f"{name}.jaxreg")


def line(ax, label):
    return next(own for own in ax.lines if own.get_label() == label)


def points(ax):
    return np.asarray(ax.collections[0].get_offsets()).T


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def test_a_path_is_on_the_standardised_scale_unless_asked():
    cv = stored("cv")
    standardised = cv.path.coef * FRAME[["a", "b"]].std(ddof=0).to_numpy()
    close(line(plot.path(cv, "norm"), "b").get_xydata(), np.c_[np.abs(standardised).sum(1), standardised[:, 1]])
    close(line(plot.path(cv, standardize=False), "b").get_xydata(), np.c_[cv.grid, cv.path.coef[:, 1]][::-1])
    with pytest.raises(TypeError, match="keep"):
        plot.path(cv._with(path=None))


def test_the_cv_plot_names_its_loss_and_counts_coefficients():
    cv, ax = stored("cv"), pyplot.gca()
    assert plot.cv(cv, ax=ax) is ax and ax.lines[-1].get_xdata()[0] == cv.best_1se.model.lam
    (top,) = ax.child_axes
    close(top.get_xticks(), cv.grid)
    assert [int(label.get_text()) for label in top.get_xticklabels()] == (cv.path.coef != 0).sum(1).tolist()
    assert ax.get_ylabel() == "mean squared error"
    assert plot.cv(cv._with(loss="auc")).get_ylabel() == "1 - AUC"
    ax = plot.cv(cv._with(best=cv.best._with(given=jr.Ridge(family="poisson"))))
    assert ax.get_ylabel() == "Poisson deviance" and not ax.child_axes


def test_residuals_suit_the_family():
    fit = stored("poisson")
    y, mean = FRAME.claims.to_numpy(), fit.predict(FRAME)
    deviance = np.sign(y - mean) * np.sqrt(2 * (y * np.log(np.maximum(y, 1) / mean) - y + mean))
    close(points(plot.residuals(fit, FRAME)), [np.log(mean), deviance])
    close(points(plot.residuals(fit, FRAME, kind="qq"))[1], np.sort(deviance))
    ax = plot.residuals(cox := stored("cox"), FRAME)
    close(points(ax)[1], cox.residuals(FRAME, kind="martingale"))
    assert ax.get_ylabel() == "martingale residual"
    with pytest.raises(ValueError, match="leverage"):
        plot.residuals(stored("pcr"), FRAME, "y", "leverage")


def test_the_leverage_plot_labels_the_rows_of_largest_cooks_distance():
    fit = stored("poisson")
    ax, influence = plot.residuals(fit, FRAME, kind="leverage"), fit.influence(FRAME)
    close(points(ax), influence[:2])
    assert [int(label.get_text()) for label in ax.texts] == list(FRAME.index[np.argsort(-influence.cooks_distance)[:3]])
    leverage, residual = line(ax, "4/n").get_data()
    close(residual**2 * leverage / (1 - leverage) / 2, np.full_like(leverage, 4 / len(FRAME)))


def test_a_logistic_curve_has_the_band_of_its_fit():
    fit = stored("logistic")
    ax = plot.smooth(fit, FRAME)
    grid, curve = ax.lines[0].get_data()
    close(curve, fit.predict({"a": grid}))
    close(points(ax), [FRAME.a, FRAME.yes == "yes"])
    band = ax.collections[1].get_paths()[0].vertices
    close(np.unique(band[band[:, 0] == FRAME.a.min(), 1]), fit.interval({"a": grid})[0])


def test_a_curve_with_an_offset_shows_rates():
    fit = stored("poisson")
    ax = plot.smooth(fit, FRAME, level=None)
    grid, curve = ax.lines[0].get_data()
    close(curve, np.exp(fit.intercept + fit.coef * grid))
    close(points(ax)[1], FRAME.claims / FRAME.years)


def test_steps_factors_and_smoothers_are_drawn():
    fit = stored("steps")
    steps = plot.smooth(fit, FRAME.b, level=None).lines[0].get_ydata()
    close(np.unique(steps), np.sort(fit.intercept + np.append(0, fit.coef)))
    ax = plot.smooth(jr.fit(jr.OLS(), "y ~ site", FRAME), FRAME, level=None)
    close(ax.lines[0].get_ydata(), FRAME.groupby("site").y.mean())
    assert [label.get_text() for label in ax.get_xticklabels()] == ["north", "south"]
    grid, curve = plot.smooth(spline := stored("spline"), level=None).lines[0].get_data()
    close(grid[[0, -1]], [FRAME.a.min(), FRAME.a.max()])
    close(curve, spline.predict(grid))
    with pytest.raises(ValueError, match="one variable"):
        plot.smooth(stored("ols"), FRAME)


def test_survival_curves_step_at_the_events_of_their_stratum():
    fit, rows = stored("cox"), FRAME.drop_duplicates("site")
    ax = plot.survival(fit, rows, labels="site")
    for position, site in enumerate(rows.site):
        times, chances = line(ax, site).get_data()
        close(times, np.append(0, np.unique(FRAME.time[FRAME.dead & (FRAME.site == site)])))
        close(chances, fit.survival(rows, times + 1e-9)[position])
    with pytest.raises(ValueError, match="labels"):
        plot.survival(fit, rows, labels=["one"])
    with pytest.raises(TypeError, match="cox"):
        plot.survival(stored("ols"), rows)
