import itertools

import numpy as np
import pytest
import statsmodels.api as sm
from helpers import close, net_violation, problem, refit_losses, standardised, weights
from scipy import stats
from sklearn import cross_decomposition, decomposition, linear_model

import jaxreg as jr


def rss(X, y, columns):
    design = np.column_stack([np.ones(len(y)), X[:, list(columns)]])
    return ((y - design @ np.linalg.lstsq(design, y)[0]) ** 2).sum()


@pytest.mark.parametrize("intercept", [True, False])
def test_ols_matches_statsmodels(intercept):
    X, y = problem()
    w, design = 7 * weights(60), sm.add_constant(X) if intercept else X
    fit, peer = jr.fit(jr.OLS(intercept=intercept), X, y, weights=w), sm.WLS(y, design, w).fit()
    close(fit.p_value / peer.pvalues[-8:], np.ones(8))
    close(fit.cov, peer.cov_params())
    close(fit.conf_int(0.9), peer.conf_int(0.1)[-8:])
    close(
        [fit.r2, fit.adj_r2, fit.f, fit.loglik, fit.sigma],
        [peer.rsquared, peer.rsquared_adj, peer.fvalue, peer.llf, peer.scale**0.5],
    )
    close(
        fit.interval(X[:5], "prediction"),
        peer.get_prediction(design[:5], weights=np.ones(5)).conf_int(obs=True),
    )
    close(fit.leverage.sum(), 8 + intercept)


@pytest.mark.parametrize("dtype, tol", [(np.float64, 1e-6), (np.float32, 2e-3)])
def test_p_values_hold_on_many_rows(dtype, tol):
    X, y = (a.astype(dtype) for a in problem(300_000, 6))
    fit = jr.fit(jr.OLS(), X, y)
    close(fit.p_value[3:] / (2 * stats.t.sf(np.abs(fit.t[3:].astype(float)), fit.df_residual)), np.ones(3), tol)


def test_ols_is_stable_and_names_a_dependent_column():
    X = np.linspace(1, 2, 60)[:, None] ** np.arange(1, 9)
    fit = jr.fit(jr.OLS(), X, X.sum(1))
    assert fit.rank == 9
    close(fit.coef, np.ones(8), 1e-4)
    X, y = problem()
    X[:, 4] = 1e6 * (X[:, 0] - X[:, 2]) + 3
    fit = jr.fit(jr.OLS(), X, y)
    assert fit.rank == 8 and "singularities: x4" in repr(fit)
    close(np.delete(fit.se, 4), sm.OLS(y, sm.add_constant(np.delete(X, 4, 1))).fit().bse[1:])


def test_best_subsets_match_brute_force():
    for seed in range(4):
        X, y = problem(30, 11, seed, 0.8)
        X[:, 10] = X[:, 3] + X[:, 4] if seed == 3 else X[:, 10]
        path = jr.path(jr.BestSubset(include=[7]), X, y)
        others = [j for j in range(11) if j != 7]
        close(
            path.deviance,
            [min(rss(X, y, (7, *c)) for c in itertools.combinations(others, k)) for k in range(11)],
        )


def test_small_subsets_of_wide_data_and_the_limit():
    X, y = problem(20, 28)
    close(
        jr.fit(jr.BestSubset(3), X, y).deviance,
        min(rss(X, y, c) for c in itertools.combinations(range(28), 3)),
    )
    with pytest.raises(ValueError, match="Stepwise"):
        jr.path(jr.BestSubset(), *problem(200, 80))


@pytest.mark.parametrize("direction, shape", [("forward", (30, 200)), ("backward", (40, 9))])
def test_stepwise_is_greedy(direction, shape):
    X, y = problem(*shape, correlation=0.8)
    path = jr.path(jr.Stepwise(direction=direction), X, y, grid=np.arange(1, 9))
    sets = [set(np.flatnonzero(coef)) for coef in path.coef]
    for smaller, larger in itertools.pairwise(sets):
        if direction == "forward":
            close(rss(X, y, larger), min(rss(X, y, smaller | {j}) for j in range(shape[1])))
        else:
            close(rss(X, y, smaller), min(rss(X, y, larger - {j}) for j in larger))
    both = jr.path(jr.Stepwise(direction="both"), X, y, grid=np.arange(1, 9))
    assert direction == "backward" or (
        (both.deviance <= path.deviance + 1e-9).all() and (both.deviance < path.deviance - 1e-6).any()
    )


@pytest.mark.parametrize("shape", [(40, 25), (25, 200)])
def test_lars_knots(shape):
    for seed in range(3):
        X, y = problem(*shape, seed, 0.7)
        path = jr.path(jr.Lars(), X, y)
        knots, _, _ = linear_model.lars_path((X - X.mean(0)) / X.std(0), y - y.mean(), method="lasso")
        close(path.grid[:20], knots[:20])
        assert path.grid[-1] == 0 and net_violation(path, X, y, path.grid[:, None]).max() < 1e-9
        stagewise = jr.path(jr.Lars(kind="stagewise"), X, y)
        coef, pull = standardised(stagewise, X, y)
        close(np.abs(pull).max(1), stagewise.grid)
        assert (np.diff(coef, axis=0) * np.sign(pull[:-1]) > -1e-9).all()


def test_lars_cross_validates_as_the_lasso_does():
    X, y = problem()
    cv = jr.cross_validate(jr.Lars(), X, y, folds=3)
    close(cv.mean, jr.cross_validate(jr.Lasso(), X, y, folds=3, grid=cv.grid, tol=1e-11).mean)


def test_stagewise_takes_the_textbook_steps():
    X, y = problem()
    Z, coef = (X - X.mean(0)) / X.std(0), np.zeros(8)
    for _ in range(70):
        pull = Z.T @ (y - Z @ coef)
        coef[np.abs(pull).argmax()] += 0.04 * np.sign(pull[np.abs(pull).argmax()])
    close(jr.path(jr.Stagewise(step=0.04), X, y, grid=[70, 3]).coef[0] * X.std(0), coef)


@pytest.mark.parametrize("shape", [(60, 8), (30, 200)])
def test_components_match_scikit_learn(shape):
    X, y = problem(*shape)
    Z, labels = (X - X.mean(0)) / X.std(0), np.arange(len(y)) % 3
    pca, fit = decomposition.PCA(3, svd_solver="full").fit(Z), jr.path(jr.PCR(), X, y)[3]
    close(fit.components, pca.components_)
    close(fit.explained_variance_ratio, pca.explained_variance_ratio_)
    close(fit.predict(X), linear_model.LinearRegression().fit(pca.transform(Z), y).predict(pca.transform(Z)))
    expected = refit_losses(lambda rows: cross_decomposition.PLSRegression(4).fit(X[rows], y[rows]), X, y, labels)
    close(jr.cross_validate(jr.PLS(), X, y, folds=labels).fold_loss[:, 4], expected)


@pytest.mark.parametrize("p, standardize", [(8, False), (70, True)], ids=["tall", "wide"])
def test_bayesian_ridge_maximises_the_evidence(p, standardize):
    X, y = problem(60, p)
    X = X / X.std(0) if standardize else X
    fit = jr.fit(jr.BayesianRidge(standardize=standardize), X, y)
    contrasts = np.linalg.svd(np.ones((60, 1)))[0][:, 1:].T

    def evidence(noise, prior):
        return stats.multivariate_normal.logpdf(
            contrasts @ y, cov=noise * np.eye(59) + prior * contrasts @ X @ X.T @ contrasts.T
        )

    noise, prior = fit.model.noise_var, fit.model.prior_var
    close(fit.log_evidence, evidence(noise, prior) - np.log(60) / 2)
    assert all(
        evidence(noise * a, prior * b) < evidence(noise, prior)
        for a, b in [(0.999, 1), (1.001, 1), (1, 0.999), (1, 1.001)]
    )
    design = sm.add_constant(X)
    cov = np.linalg.inv(design.T @ design / noise + np.diag([0] + [1 / prior] * p))
    close(fit.coef, (cov @ design.T @ y / noise)[1:])
    close(fit.df + 1, np.trace(design @ cov @ design.T) / noise)
    close(fit.cov, cov)
    close(np.diff(fit.interval(X))[:, 0] / 2, 1.959964 * np.sqrt(np.diag(design @ cov @ design.T)))


def test_criteria_choose_the_true_size():
    X, y = problem(300)
    path = jr.path(jr.Stepwise(), X, y)
    close(path.criterion("cp"), path.deviance / (path.deviance[-1] / 291) - 300 + 2 * (path.df + 1))
    assert [path.select(name).model.size for name in ("bic", "evidence")] == [3, 3]
    assert path.select("aic").df == path.select("gcv").df >= 3


def test_bias_and_variance_of_ridge():
    X, _ = problem()
    truth, Z = X[:, 0] - X[:, 1], (X - X.mean(0)) / X.std(0)
    split = jr.bias_variance(jr.Ridge(), X, truth, 2.0, grid=[0.5], draws=4000)
    hat = 1 / 60 + Z @ np.linalg.solve(Z.T @ Z + 30 * np.eye(8), Z.T)
    close(split.bias2, [np.mean((hat @ truth - truth) ** 2)])
    close(split.variance, [4 * (hat**2).sum() / 60], 0.05)
