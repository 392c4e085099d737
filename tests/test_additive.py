"""Additive models, against the answers that r/make_additive_answers.R has stored, and against their definition."""

import json
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import close, slope
from scipy.interpolate import CubicSpline

import jaxreg as jr
from jaxreg import plot

R = json.loads((Path(__file__).parent / "r" / "additive.json").read_text())
FRAME, NEW = pd.DataFrame(R["data"]), pd.DataFrame(R["new"])
X, Y = FRAME[["a", "b"]].to_numpy(), FRAME.gaussian.to_numpy()
TERMS = "c + g + s(a) + s(b)"
CASES = {
    "by": (jr.GAM(), "gaussian ~ g + s(a, by=g) + s(b, k=6)", "w"),
    "binomial": (jr.GAM(family="binomial"), f"binomial ~ {TERMS}", "w"),
    "gamma": (jr.GAM(family="gamma"), f"gamma ~ {TERMS}", None),
    "cox": (jr.GAM(family="cox"), f"Surv(time, dead) ~ {TERMS}", None),
    "gcv": (jr.GAM(criterion="gcv"), f"gaussian ~ {TERMS}", None),
    "ubre": (jr.GAM(family="poisson", criterion="gcv"), f"poisson ~ {TERMS} + offset(o)", None),
}


def fitted(case, frame=FRAME):
    model, formula, weights = CASES[case]
    return jr.fit(model, formula, frame, weights=weights)


@pytest.mark.parametrize("case", CASES)
def test_mgcv(case):
    fit, r = fitted(case), R[case]
    close(fit.predict(NEW, link=True), r["link"], 2e-3)
    close(fit.predict_se(NEW, link=True), r["link_se"], 5e-3)
    close(fit.edf, r["edf"], 2e-3)
    close(fit.reference_df, r["reference_df"], 2e-3)
    close(fit.smooth_statistic, r["statistic"], 0.25)  # mgcv's has IRLS weights, and a term of arbitrary sign
    close(fit.to_frame().coef.dropna(), r["coef"], 2e-3)
    close(fit.to_frame().se.dropna(), r["se"], 5e-3)


def test_terms_are_mgcvs():
    fit = fitted("by")
    assert fit.term_names == ["g", "s(a):g[u]", "s(a):g[v]", "s(b)"]
    close(fit.terms(NEW), R["by"]["terms"], 1e-3)
    close(fit.terms_se(NEW), R["by"]["terms_se"], 1e-3)
    assert all(name in fit.summary() for name in fit.smooth_names)


def test_a_deleted_row_moves_no_knot():
    spoiled = pd.concat([FRAME, FRAME[:2].assign(a=[9, np.nan], w=0)], ignore_index=True)
    close(fitted("by", spoiled).predict(NEW), fitted("by").predict(NEW))


def test_the_plot_draws_each_term_and_its_band():
    fit = fitted("by")
    panels = plot.terms(fit, FRAME)
    assert [ax.get_xlabel() for ax in panels] == ["g", "a", "a", "b"]
    grid, curve = panels[-1].lines[-1].get_data()
    rows = pd.DataFrame({"a": 0, "b": grid, "g": "u"})
    close(curve, fit.terms(rows)[:, -1])
    band, rug = panels[-1].collections
    close(band.get_paths()[0].vertices[:, 1].max(), (curve + 1.98 * fit.terms_se(rows)[:, -1]).max(), 1e-3)
    close([segment[0, 0] for segment in rug.get_segments()], np.sort(FRAME.b))


def test_anova_finds_a_bend_and_allows_for_smoothing():
    line, curve = jr.fit(jr.OLS(), X, Y), jr.fit(jr.GAM(), X, Y)
    table = jr.anova(line, curve)
    close(table.df, [curve.reference_df.sum() - 2])
    close(table.statistic, (line.deviance - curve.deviance) / table.df / curve.dispersion)
    assert table.p_value < 1e-6


def by_definition(lam, rows):
    """Penalised least squares on those rows, with the knots of all. Returns the fitted values of all."""
    columns, roots = [], []
    for x, own in zip(X.T, lam):
        knots = np.quantile(np.unique(x), np.linspace(0, 1, 10))
        spline = CubicSpline(knots, np.eye(10), bc_type="natural")
        points, weights = np.polynomial.legendre.leggauss(2)
        half = np.diff(knots)[:, None] / 2
        root = spline((knots[:-1, None] + half * (1 + points)).ravel(), 2) * np.sqrt(half * weights).reshape(-1, 1)
        columns.append(spline(x))
        roots.append(np.sqrt(own * rows.sum()) * root)
    design, zeros = np.hstack(columns), np.zeros_like(roots[0])
    stacked = np.block([[design[rows]], [roots[0], zeros], [zeros, roots[1]]])
    return design @ np.linalg.lstsq(stacked, np.append(Y[rows], np.zeros(2 * len(zeros))))[0]


def test_the_chosen_lam_is_on_the_documented_scale():
    fit = jr.fit(jr.GAM(), X, Y)
    close(fit.predict(X), by_definition(fit.model.lam, np.ones(len(Y), bool)))


def test_folds_at_each_lam_of_a_grid():
    fold, grid = np.arange(len(Y)) % 3, [1e-2, 1e-5]
    errors = [[np.mean((Y - by_definition([lam, lam], fold != k))[fold == k] ** 2) for lam in grid] for k in range(3)]
    close(jr.cross_validate(jr.GAM(), X, Y, grid=grid, folds=fold).fold_loss, errors)


def test_the_test_of_an_absent_smooth_holds_its_level():
    noise = np.random.default_rng(0).normal(size=(300, len(Y)))
    p_values = np.array([jr.fit(jr.GAM(), X, np.sin(5 * X[:, 0]) + own / 3).smooth_p_value for own in noise])
    assert p_values[:, 0].max() < 1e-10 and 0.02 < np.mean(p_values[:, 1] < 0.05) < 0.1


def test_a_straight_term_gets_a_line():
    y = 1 + X @ [2.0, -1.0]
    fit = jr.fit(jr.GAM(), X, y)
    close(fit.predict(X), y)
    close(fit.edf, [1, 1], 1e-3)


@pytest.mark.parametrize("values", [1, 2, 4])
def test_a_column_with_few_values_gets_at_most_their_means(values):
    level = np.arange(len(Y)) % values
    rows, effect = np.column_stack([X[:, 0], level]), np.array([0.0, 30.0, -10.0, 50.0])[level]
    fit = jr.fit(jr.GAM(), rows, Y + effect)
    close(1 + fit.edf[1], values, 1e-2)
    close(1 + fit.terms(rows)[:, 1], 1 + effect - effect.mean(), 0.02)


def test_no_penalty_on_a_column_with_few_values_gives_their_means():
    rows = np.column_stack([X[:, 0], np.arange(len(Y)) % 4])
    close(jr.fit(jr.GAM(0.0), rows, Y).edf, [9, 3], 1e-3)


def test_a_constant_response_gets_straight_terms():
    close(jr.fit(jr.GAM(), X, np.ones(len(Y))).edf, [1, 1], 1e-3)


def test_curves_that_separate_the_classes_are_an_error():
    with pytest.raises(jr.ConvergenceError, match="no finite solution"):
        fitted("binomial", FRAME.assign(binomial=1.0 * (abs(FRAME.a - 0.5) < 0.2)))


@pytest.mark.parametrize("seed", [17, 25, 26, 31])
def test_four_random_events_are_not_separated(seed):
    """From its first start, the search runs towards separation on each of these."""
    events = 1.0 * (np.random.default_rng(seed).permutation(len(FRAME)) < 4)
    fit = fitted("binomial", FRAME.assign(binomial=events, w=1))
    assert fit.deviance > fit.null_deviance / 2


@pytest.mark.parametrize("scale, shift", [(1e-9, 0), (1e6, 1.7e12)])
def test_the_units_do_not_matter(scale, shift):
    moved = scale * X + shift
    close(jr.fit(jr.GAM(), moved, 1e8 * Y).predict(moved) / 1e8, jr.fit(jr.GAM(), X, Y).predict(X), 1e-5)


def test_float32():
    fit = jr.fit(jr.GAM(), X.astype(np.float32), Y.astype(np.float32))
    assert fit.edf.dtype == np.float32
    close(fit.predict(X), jr.fit(jr.GAM(), X, Y).predict(X), 5e-3)


@pytest.mark.parametrize("given", [True, False], ids=["at a given lam", "through the choice of lam"])
def test_derivatives(x64, given):
    def prediction(t):
        model = jr.GAM(1e-4 * (1 + t) if given else None, family="poisson", k=5)
        return jr.fit(model, X + t * X**2 / 10, FRAME.poisson.to_numpy() + t * X[:, 0]).predict(X[:1])[0]

    with_slope = jax.jit(jax.value_and_grad(prediction))
    close(with_slope(0.5)[1], slope(lambda t: with_slope(t)[0], 0.5, 0.01), 2e-3)


def test_tune_lowers_the_loss_from_the_choice_of_reml():
    tuned = jr.tune(jr.GAM(k=5), X, Y, folds=3)
    assert tuned.model.lam.shape == (2,) and tuned.loss < tuned.history[0]


MISUSE = {
    "no s.. term": (jr.GAM(), "gaussian ~ a"),
    "is for jr.GAM": (jr.OLS(), "gaussian ~ s(a)"),
    "in one variable": (jr.GAM(), "gaussian ~ s(a, b)"),
    "a term of its own": (jr.GAM(), "gaussian ~ s(a):g"),
    "twice": (jr.GAM(), "gaussian ~ s(a) + s(a, k=4)"),
    "must be a factor": (jr.GAM(), "gaussian ~ s(a, by=b)"),
    "one number for each row": (jr.GAM(), "gaussian ~ s(g)"),
    "k of s": (jr.GAM(), "gaussian ~ s(a, k=2)"),
    "each of the 2 smooths": (jr.GAM([1, 2, 3]), "gaussian ~ s(a) + s(b)"),
}


@pytest.mark.parametrize("message", MISUSE)
def test_misuse_is_named(message):
    with pytest.raises(ValueError, match=message):
        jr.fit(*MISUSE[message], FRAME)
