"""Against the answers that r/make_answers.R has stored, with its data.

Compiling takes nearly all the time, so each kind of fit is made once, and a path is checked by `fit` where other tests
have compiled that already.
"""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import close

import jaxreg as jr


def with_arrays(fields):
    return SimpleNamespace(**{name: np.array(own) if isinstance(own, list) else own for name, own in fields.items()})


R = json.loads((Path(__file__).parent / "r" / "answers.json").read_text(), object_hook=with_arrays)
DATA = R.data
X, X_NEW, Y, WEIGHTS = DATA.X, DATA.X_new, DATA.y.gaussian, DATA.weights
ROWS = {"weights": WEIGHTS, "offset": DATA.offset}
FAMILIES = {
    "gaussian": "gaussian",
    "binomial": "binomial",
    "poisson": "poisson",
    "negative_binomial": jr.families.NegativeBinomial(3.0),
    "gamma": "gamma",
    "tweedie": jr.families.Tweedie(1.4),
}
STRATIFIED = jr.Survival(DATA.time, DATA.event, start=DATA.start, strata=DATA.strata)


def with_intercept(fit):
    return np.concatenate([np.asarray(fit.intercept)[..., None], fit.coef], -1)


def at_each_lam(kind, y, weights=None, **options):
    return np.array([with_intercept(jr.fit(kind(lam, **options), X, y, weights=weights)) for lam in R.lam])


def errors(kind):
    return {"clusters": DATA.cluster} if kind == "clustered" else {"cov_type": kind}


def check_wald_tests(fit, r):
    close(with_intercept(fit), r.coef)
    close([fit.intercept_se, *fit.se], r.se)
    close(fit.t, r.t[1:])
    np.testing.assert_allclose([fit.intercept_p_value, *fit.p_value], r.p_value, rtol=1e-5)
    close(fit.cov, r.cov)
    close(fit.deviance, r.deviance)
    criteria = np.array([r.loglik, r.aic, r.bic], float)  # NaN for Tweedie
    np.testing.assert_allclose([fit.loglik, fit.aic, fit.bic], criteria, rtol=1e-7)


def check_anova(fits, r):
    table = jr.anova(*fits)
    np.testing.assert_allclose(table.statistic, r.statistic, rtol=1e-6)
    np.testing.assert_allclose(table.p_value, r.p_value, rtol=1e-5)


def test_lm():
    r, fits = R.lm, [jr.fit(jr.OLS(), X[:, :p], Y, weights=WEIGHTS) for p in (2, 3, 6)]
    fit = fits[-1]
    check_wald_tests(fit, r)
    check_anova(fits, r.anova)
    np.testing.assert_allclose([fit.r2, fit.adj_r2, fit.f, fit.sigma], [r.r2, r.adj_r2, r.f, r.sigma])
    close(fit.to_frame(0.9)[["lower", "upper"]], r.conf_int)
    close(fit.interval(X_NEW), r.confidence)
    close(fit.interval(X_NEW, "prediction", weights=DATA.weights_new), r.prediction)
    influence = fit.influence(X, Y, weights=WEIGHTS)
    close(influence.leverage, r.leverage)
    close(influence.standardized, r.standardized)
    close(influence.cooks_distance, r.cooks_distance)


@pytest.mark.parametrize("name", FAMILIES)
def test_glm(name):
    r, y = getattr(R.glm, name), getattr(DATA.y, name)
    fits = [jr.fit(jr.GLM(FAMILIES[name]), X[:, :p], y, **ROWS) for p in (2, 3, 6)]
    fit = fits[-1]
    check_wald_tests(fit, r)
    check_anova(fits, r.anova)
    close(fit.null_deviance, r.null_deviance)
    close(fit.dispersion, r.dispersion)
    close(fit.predict(X_NEW, offset=DATA.offset_new), r.predict)
    close(fit.predict_se(X_NEW, offset=DATA.offset_new), r.predict_se)
    close(fit.predict_se(X_NEW, link=True), r.link_se)
    for kind, residuals in vars(r.residuals).items():
        close(fit.residuals(X, y, kind, **ROWS), residuals)
    influence = fit.influence(X, y, **ROWS)
    close(influence.leverage, r.leverage)
    close(influence.cooks_distance, r.cooks_distance)


@pytest.mark.parametrize("kind", ["HC1", "HC2", "clustered"])
def test_sandwich_of_lm(kind):
    close(jr.fit(jr.OLS(**errors(kind)), X, Y, weights=WEIGHTS).cov, getattr(R.lm.sandwich, kind))


@pytest.mark.parametrize("name, kind", [("binomial", "HC0"), ("gamma", "HC3"), ("poisson", "clustered")])
def test_sandwich_of_glm(name, kind):
    fit = jr.fit(jr.GLM(name, **errors(kind)), X, getattr(DATA.y, name), **ROWS)
    close(fit.cov, getattr(getattr(R.glm, name).sandwich, kind))


def test_coxph_with_ties_weights_strata_and_start_times():
    r, y = R.coxph, STRATIFIED
    small, fit = (jr.fit(jr.GLM("cox"), X[:, :p], y, **ROWS) for p in (2, 6))
    close(fit.coef, r.coef)
    close(fit.se, r.se)
    close(fit.p_value, r.p_value)
    np.testing.assert_allclose([fit.loglik, fit.aic, fit.bic], [r.loglik, r.aic, r.bic])
    close(fit.null_deviance - fit.deviance, r.likelihood_ratio)
    check_anova([small, fit], r.anova)
    close(fit.residuals(X, y, "martingale", **ROWS), r.martingale)
    close(fit.residuals(X, y, "deviance", **ROWS), r.deviance)
    close(1 - fit.score(X, y, "concordance", **ROWS), r.concordance)
    close(fit.survival(X_NEW, r.times, strata=DATA.strata_new, offset=DATA.offset_new), r.survival)


def test_sandwich_of_coxph():
    close(jr.fit(jr.GLM("cox", clusters=DATA.cluster), X, STRATIFIED, **ROWS).cov, R.coxph.clustered)


@pytest.mark.parametrize(
    "model, r",
    [
        (jr.BestSubset(), R.leaps.exhaustive),
        (jr.Stepwise(), R.leaps.forward),
        (jr.Stepwise(direction="backward"), R.leaps.backward),
    ],
    ids=["exhaustive", "forward", "backward"],
)
def test_leaps(model, r):
    path = jr.path(model, X, Y)
    np.testing.assert_array_equal(path.coef[1:] != 0, r.chosen)
    close(path.deviance[1:], r.rss)
    close(path.criterion("cp")[1:], r.cp)
    assert path.select("adj_r2").df == 1 + r.adj_r2.argmax()


@pytest.mark.parametrize("kind, name", [("lasso", "lasso"), ("lar", "lar"), ("stagewise", "forward.stagewise")])
def test_lars(kind, name):
    path, r = jr.path(jr.Lars(kind=kind), X, Y), getattr(R.lars, name)
    close(path.grid, r.lam)
    close(path.coef, r.coef)


@pytest.mark.parametrize("model, r", [(jr.PCR(), R.pls.pcr), (jr.PLS(), R.pls.plsr)], ids=["pcr", "plsr"])
def test_pls(model, r):
    cv = jr.cross_validate(model, X, Y, folds=DATA.fold)
    close(cv.path.predict(X_NEW)[1:], r.predict)
    close(cv.mean[1:], r.cv_mean)


def test_lm_ridge():
    close(at_each_lam(jr.Ridge, Y), R.ridge)


def test_cv_glmnet():
    cv, r = jr.cross_validate(jr.Lasso(), X, Y, weights=WEIGHTS, grid=R.lam, folds=DATA.fold, tol=1e-10), R.cv_glmnet
    close(with_intercept(cv.path), r.coef)
    close(cv.mean, r.mean)
    close(cv.se, r.se)
    assert (cv.best.model.lam, cv.best_1se.model.lam) == (r.best, r.best_1se)


def test_glmnet_elastic_net():
    r = R.elastic_net
    close(at_each_lam(jr.ElasticNet, Y / Y.std(), l1_ratio=0.4, penalty_factor=r.penalty_factor), r.coef)


@pytest.mark.parametrize("name", ["binomial", "poisson", "gamma", "tweedie"])
def test_glmnet_families(name):
    close(at_each_lam(jr.Lasso, getattr(DATA.y, name), WEIGHTS, family=FAMILIES[name]), getattr(R.glmnet, name))


def test_glmnet_cox():
    close(at_each_lam(jr.Lasso, jr.Survival(DATA.time, DATA.event), family="cox")[:, 1:], R.glmnet.cox)


def test_glmnet_cox_with_strata_and_start_times():
    close(jr.path(jr.Lasso(family="cox"), X, STRATIFIED, grid=R.lam, tol=1e-10).coef, R.glmnet.strata_and_start)


def test_gglasso():
    close(at_each_lam(jr.GroupLasso, Y, groups=R.gglasso.groups, standardize=False), R.gglasso.coef)


def test_fusion_is_glmnet_on_the_steps_between_coefficients():
    close(at_each_lam(jr.FusedLasso, Y, l1_ratio=0.0), R.fused)


def test_smooth_spline():
    """R rounds a constant of its penalty to three digits."""
    r = R.smooth_spline
    fit = jr.fit(jr.SmoothingSpline(r.lam), DATA.x, DATA.wave, weights=WEIGHTS)
    close(fit.predict(DATA.x_new), r.predict, 1e-4)
    close(fit.derivative(DATA.x_new), r.slope, 1e-4)
    np.testing.assert_allclose([fit.df, fit.gcv], [r.df, r.gcv], rtol=1e-4)


def test_loess():
    fit, r = jr.fit(jr.Loess(0.4), DATA.x, DATA.wave), R.loess
    close(fit.predict(DATA.x_new), r.predict)
    close(fit.df, r.df)


def test_bases_within_and_beyond_the_data():
    close(jr.basis.polynomial(DATA.x, 4)(DATA.x_new), R.basis.poly)
    close(jr.basis.bspline(DATA.x, df=6)(DATA.x_new), R.basis.bs)
    close(jr.basis.natural_spline(DATA.x, df=4)(DATA.x_new), R.basis.ns)
