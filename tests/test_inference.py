"""Awkward data for `GLM` and `anova`. Ordinary data is in test_against_r.py, whose programs these tests share."""

import jax
import numpy as np
import pytest
from helpers import close, problem, slope, weights
from scipy import optimize

import jaxreg as jr

ROW = np.arange(100)
X, CLASSES = problem(100, 4, family="binomial")
COUNTS, TIME = problem(100, 4, family="poisson")[1], problem(100, 4, family="cox")[1]
AMOUNTS, EVENT = np.exp(problem(100, 4)[1] / 3), ROW % 4 > 0
TWEEDIE, NEGATIVE_BINOMIAL = jr.families.Tweedie(1.5), jr.families.NegativeBinomial(2.0)


def glm(family, X, y, weights=None, offset=None):
    """Always with an offset, since a fit without one is another program."""
    return jr.fit(jr.GLM(family), X, y, weights=weights, offset=np.zeros(len(y)) if offset is None else offset)


def survival(event=EVENT, strata=ROW % 3):
    return jr.Survival(TIME, event, start=TIME // 3, strata=strata)


def beside(*columns):
    return np.column_stack([X, *columns])


def same_inference(fit, other, columns=slice(None)):
    close(fit.coef[columns], other.coef)
    close(fit.se[columns], other.se)
    assert fit.df_residual == other.df_residual


@pytest.mark.parametrize(
    "family, X, y",
    [
        ("binomial", X, 1.0 * (X[:, 0] > X[:, 1])),
        ("binomial", beside(ROW == 3), CLASSES),
        ("binomial", beside((CLASSES == 0) | (ROW > 12)), CLASSES),
        ("poisson", beside((COUNTS == 0) & (ROW < 20)), COUNTS),
        (NEGATIVE_BINOMIAL, beside((COUNTS == 0) & (ROW < 20)), COUNTS),
        (TWEEDIE, beside((COUNTS == 0) & (ROW < 20)), COUNTS * AMOUNTS),
        ("cox", beside(~EVENT & (ROW < 30)), survival()),
    ],
    ids=["complete", "one row", "reference level", "no counts", "no spread counts", "no amounts", "no events"],
)
def test_separation_is_an_error(family, X, y):
    with pytest.raises(jr.ConvergenceError, match="no finite solution"):
        glm(family, X, y)


def test_classes_that_overlap_in_two_rows_have_a_large_finite_slope():
    x = np.linspace(-1, 1, 100)
    y = 1.0 * (x > 0)
    y[49:51] = 1, 0
    slope = optimize.brentq(lambda slope: x @ (y - 1 / (1 + np.exp(-slope * x))), 50, 100)
    close(glm("binomial", x, y).coef, [slope])


def test_rare_events_among_many_trials_are_poisson_counts():
    trials = np.round(1e9 * weights(100))
    fit, limit = glm("binomial", X, COUNTS / trials, trials), glm("poisson", X, COUNTS, offset=np.log(trials))
    same_inference(fit, limit)
    close(fit.intercept, limit.intercept)


def test_exposures_of_any_size_may_be_weights_or_an_offset():
    rng = np.random.default_rng(0)
    exposure = 10 ** rng.uniform(0, 9, 100)
    claims = 1.0 * rng.poisson(exposure * np.exp(0.3 * X[:, 0] - 3))
    rates, counts = glm("poisson", X, claims / exposure, exposure), glm("poisson", X, claims, offset=np.log(exposure))
    same_inference(rates, counts)
    close(rates.deviance, counts.deviance)


@pytest.mark.parametrize("family", ["gamma", TWEEDIE], ids=["gamma", "tweedie"])
@pytest.mark.parametrize("unit", [1e-30, 1e30])
def test_the_unit_of_an_amount_moves_only_the_intercept(family, unit):
    fit, usual = glm(family, X, unit * AMOUNTS), glm(family, X, AMOUNTS)
    same_inference(fit, usual)
    close(fit.intercept - np.log(unit), usual.intercept)


def test_raw_powers_of_a_year_fit_as_centred_ones_do():
    year, powers = np.linspace(1990, 2020, 100)[:, None], np.arange(1, 4)
    raw, centred = glm("poisson", year**powers, COUNTS), glm("poisson", (year - 2005) ** powers, COUNTS)
    close(raw.deviance, centred.deviance)
    close(raw.p_value[-1], centred.p_value[-1])
    close(raw.predict_se(year**powers, link=True), centred.predict_se((year - 2005) ** powers, link=True))


def test_dependent_and_constant_columns_are_named_and_change_nothing():
    fit = glm("poisson", beside(X[:, 0] - X[:, 1], np.full(100, 3.0)), COUNTS)
    same_inference(fit, glm("poisson", X, COUNTS), slice(4))
    assert fit.rank == 5 and "singularities: x4, x5" in str(fit.summary())
    table = fit.to_frame().loc[["x4", "x5"]]
    assert (table.pop("coef") == 0).all() and table.isna().all(axis=None)


def test_rows_of_weight_zero_may_hold_nan():
    kept, offset = ROW > 6, X[:, 3] ** 2 / 5
    spoiled_X, y, spoiled_offset = (np.where(kept, values.T, np.nan).T for values in (X, AMOUNTS, offset))
    rows = {"weights": kept * weights(100), "offset": spoiled_offset}
    fit, without = glm("gamma", spoiled_X, y, **rows), glm("gamma", X[7:], y[7:], weights(100)[7:], offset[7:])
    same_inference(fit, without)
    close(fit.aic, without.aic)
    close(fit.score(spoiled_X, y, **rows) * rows["weights"].sum(), without.deviance)
    assert (np.isfinite(fit.residuals(spoiled_X, y, "pearson", **rows)) == kept).all()


def test_new_rows_of_one_class_keep_the_labels_of_the_fit():
    labels = np.where(CLASSES, "yes", "no")
    fit, rows, offset = glm("binomial", X, labels), labels == "no", np.zeros((labels == "no").sum())
    chance = fit.predict(X[rows], offset=offset)
    close(fit.score(X[rows], labels[rows], offset=offset), -2 * np.log1p(-chance).mean())
    close(fit.residuals(X[rows], labels[rows], offset=offset), -chance)


def test_matched_pairs_are_a_logistic_model_of_their_differences():
    """Pairs differ far more than their members do, and the last column is one that they were matched on."""
    pair, level = ROW // 2, 100 * np.random.default_rng(0).normal(size=50)
    own, is_case = X[np.minimum(ROW, 98)], (ROW % 2 == 0) | (ROW == 99)  # the last pair are two cases, and alike
    y = jr.Survival(np.ones(100), is_case, start=np.zeros(100), strata=pair)
    fit, difference = glm("cox", np.c_[own, np.zeros(100)] + level[pair, None], y), own[::2] - own[1::2]
    mirrored = glm("binomial", np.vstack([difference, -difference]), 1.0 * (ROW < 50), np.full(100, 0.5))
    close(fit.coef, [*mirrored.coef, 0])
    close(fit.se[:4], mirrored.se)
    assert np.isnan(fit.se[4])


def test_splitting_a_follow_up_changes_nothing():
    time, event, strata = TIME[:50] + 1, EVENT[:50], ROW[:50] % 2
    whole = glm("cox", X[:50], jr.Survival(time, event, start=np.zeros(50), strata=strata))
    cut = time // 2  # many fall on the time of another row's event
    y = jr.Survival(np.r_[cut, time], np.r_[0 * event, event], start=np.r_[0 * cut, cut], strata=np.tile(strata, 2))
    split = glm("cox", np.tile(X[:50], (2, 1)), y)
    close(split.coef, whole.coef)
    close(split.se, whole.se)
    close(split.loglik, whole.loglik)


def test_a_stratum_without_events_adds_nothing_and_survives():
    others = ROW % 3 != 1
    fit, without = glm("cox", X, survival(EVENT & others)), glm("cox", X[others], survival()[others])
    close(fit.coef, without.coef)
    close(fit.se, without.se)
    curves = fit.survival(X[:2], [5.0, 1e9], strata=[1, 2], offset=np.zeros(2))
    close(curves, [[1, 1], without.survival(X[1:2], [5.0, 1e9], strata=2, offset=np.zeros(1))[0]])


def test_anova_refuses_fits_that_cannot_be_compared():
    small, large = glm("poisson", X[:, :2], COUNTS), glm("poisson", X, COUNTS)
    others = {
        "smallest up": (large, small),
        "same rows": (small, glm("poisson", X[1:], COUNTS[1:])),
        "one family": (small, glm(NEGATIVE_BINOMIAL, X, COUNTS)),
        "not nested": (small, glm("poisson", X[::-1], COUNTS)),
    }
    for message, fits in others.items():
        with pytest.raises(ValueError, match=message):
            jr.anova(*fits)


def test_a_trend_that_all_at_risk_share_changes_nothing():
    period = ROW % 10.0
    y = jr.Survival(period + 1, CLASSES, start=period, strata=ROW // 50)
    usual, trending = glm("cox", X, y), X + 3 * period[:, None] * [1, 0, 0, 0]
    close(usual.residuals(trending, y, offset=np.zeros(100)), usual.residuals(X, y, offset=np.zeros(100)))
    fit = glm("cox", trending, y)
    close(fit.coef, usual.coef)
    close(fit.se, usual.se)


def test_huge_overdispersed_counts_fit_as_amounts_do():
    close(glm(NEGATIVE_BINOMIAL, X, np.round(1e9 * AMOUNTS)).coef, glm("gamma", X, AMOUNTS).coef)


def test_cox_errors_and_curves_have_slopes(x64):
    def figures(step):
        fit = jr.fit(jr.GLM("cox"), X + step * X[::-1], survival())
        return fit.se.sum() + fit.survival(X[:2], [3.0, 9.0], strata=1).sum()

    close(jax.jit(jax.grad(figures))(0.0), slope(figures, 0.0))


def test_float32_fits_a_large_finite_slope():
    x = np.linspace(-1, 1, 100, dtype=np.float32)
    y = (x > 0).astype(np.float32)
    y[49:51] = 1, 0
    close(jr.fit(jr.GLM("binomial"), x, y).coef, [64.85145], 1e-4)


def test_float32_cox_refuses_a_group_that_dies_first():
    with pytest.raises(jr.ConvergenceError):
        jr.fit(jr.GLM("cox"), beside(TIME <= 2).astype(np.float32), jr.Survival(TIME.astype(np.float32), EVENT))


def test_float32_aic_of_many_trials():
    trials = np.full(100, 1e7)
    single = (values.astype(np.float32) for values in (X, COUNTS / trials, trials))
    close(
        glm("binomial", *single, np.zeros(100, np.float32)).aic, glm("binomial", X, COUNTS / trials, trials).aic, 1e-3
    )


def test_gamma_without_an_intercept_in_large_units():
    fit = jr.fit(jr.GLM("gamma", intercept=False), beside(np.ones(100)), 1e8 * AMOUNTS)
    close(fit.coef[:4], glm("gamma", X, AMOUNTS).coef)


def test_traced_cluster_labels_may_be_any_numbers(x64):
    traced = jax.jit(lambda labels: jr.fit(jr.OLS(clusters=labels), X, AMOUNTS).se)(1001 + 7 * (ROW % 10))
    close(traced, jr.fit(jr.OLS(clusters=ROW % 10), X, AMOUNTS).se)


def test_a_row_with_leverage_1_has_no_cooks_distance():
    columns = np.c_[X[:, :3], ROW == 0]
    _, _, distance = jr.fit(jr.OLS(), columns, AMOUNTS).influence(columns, AMOUNTS)
    assert np.isnan(distance).tolist() == (ROW == 0).tolist()
