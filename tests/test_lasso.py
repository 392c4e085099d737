import jax
import numpy as np
import pytest
from helpers import close, net_violation, problem, refit_losses, standardised, weights
from sklearn import linear_model

import jaxreg as jr


@pytest.mark.parametrize("shape", [(60, 8), (40, 300)])
def test_elastic_net_matches_scikit_learn(shape):
    X, y = problem(*shape)
    w = weights(len(y))
    fit = jr.fit(jr.ElasticNet(0.1, l1_ratio=0.7, standardize=False), X, y, weights=w)
    peer = linear_model.ElasticNet(0.1, l1_ratio=0.7, tol=1e-14, max_iter=10**6).fit(X, y, w)
    close(fit.coef, peer.coef_)
    close(fit.intercept, peer.intercept_)


@pytest.mark.parametrize("shape", [(400, 60), (150, 200), (60, 900)])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_every_point_of_a_default_sweep_meets_its_tolerance(shape, dtype):
    for seed, correlation in enumerate([0.0, 0.5, 0.95]):
        X, y = (a.astype(dtype) for a in problem(*shape, seed, correlation))
        cv = jr.cross_validate(jr.Lasso(), X, y, folds=4)
        lam, X, y = cv.grid.astype(float), X.astype(float), y.astype(float)
        rounding = 0 if dtype == np.float64 else 2e-5
        assert (net_violation(cv.path, X, y, lam[:, None]) <= np.minimum(1e-4 * lam[0], 1e-2 * lam) + rounding).all()
        assert net_violation(cv.best, X, y, cv.best.model.lam) <= 1e-12 + rounding
        assert cv.path.df[0] == 0 < cv.path.df[1]


def test_a_default_sweep_finishes_on_raw_powers():
    x = np.random.default_rng(1).uniform(size=(200, 3))
    X, y = np.column_stack([x**k for k in range(1, 11)]), np.sin(9 * x).sum(1)
    cv = jr.cross_validate(jr.Lasso(), X, y)
    assert cv.converged.all() and (net_violation(cv.path, X, y, cv.grid[:, None]) <= 1e-2 * cv.grid).all()


def test_a_dense_wide_path_outgrows_the_usual_working_set():
    X, y = problem(30, 1500)
    path = jr.path(jr.ElasticNet(l1_ratio=0.001), X, y, grid=12)
    assert path.df[-1] > 1000
    assert (net_violation(path, X, y, path.grid[:, None], 0.001) <= 1e-7 * path.grid[0]).all()


@pytest.mark.parametrize("shape", [(60, 8), (40, 300)])
def test_free_columns_and_limits(shape):
    X, y = problem(*shape)
    factor = np.r_[0, 0.5, np.ones(shape[1] - 2)]
    path = jr.path(jr.Lasso(penalty_factor=factor), X, y, grid=10, tol=1e-9)
    assert np.flatnonzero(path.coef[0]).tolist() == [0]
    assert net_violation(path, X, y, path.grid[:, None], factor=factor).max() < 1e-8
    fit = jr.fit(jr.Lasso(0.05, lower=0.0, upper=0.3), X, y)
    _, pull = standardised(fit, X, y)
    assert fit.coef.min() == 0 and fit.coef.max() == 0.3
    assert (pull[fit.coef == 0] <= 0.05).all() and (pull[fit.coef == 0.3] >= 0.05).all()
    close(pull[(fit.coef > 0) & (fit.coef < 0.3)].mean(), 0.05)


def test_nearly_duplicate_and_wildly_scaled_columns():
    X, y = problem()
    for seed, gap in enumerate([1e-4, 1e-7, 1e-10]):
        X[:, 7] = X[:, 0] + gap * np.random.default_rng(seed).normal(size=len(y))
        assert net_violation(jr.fit(jr.Lasso(0.05), X, y), X, y, 0.05) < 1e-11
    X = problem()[0] * 10.0 ** np.arange(-8, 8, 2)
    fit = jr.fit(jr.Lasso(1e-10, standardize=False), X, y)
    assert net_violation(fit, X, y, 1e-10, factor=1 / X.std(0)) < 1e-12


@pytest.mark.parametrize("shape", [(60, 8), (40, 300)])
def test_a_bound_is_met_by_its_multiplier(shape):
    X, y = problem(*shape)
    path = jr.path(jr.Lasso(), X, y, grid={"bound": [2.0, 0.0, 0.5]})
    close(np.abs(path.coef * X.std(0)).sum(1), [2, 0, 0.5])
    assert net_violation(path[0], X, y, path[0].model.lam) < 1e-9
    close(jr.fit(path[2].model, X, y).coef, path.coef[2])


def test_a_loose_bound_gives_least_squares():
    X, y = problem()
    fit = jr.fit(jr.Lasso(bound=100.0), X, y)
    assert fit.model.lam == 0
    close(fit.coef, linear_model.LinearRegression().fit(X, y).coef_)


def test_without_an_intercept_a_constant_column_takes_its_place():
    X, y = problem()
    fit = jr.fit(jr.Lasso(0.1, intercept=False), np.column_stack([X, np.full(60, 2.0)]), y)
    usual = jr.fit(jr.Lasso(0.1), X, y)
    close(fit.coef, [*usual.coef, usual.intercept / 2])


def test_wide_folds_equal_separate_fits_under_jit_and_vmap(x64):
    X, y = problem(40, 300)
    X[0] *= 1e4
    labels, ys = np.arange(40) % 4, np.stack([y, y[::-1]])
    sweep = jax.jit(
        jax.vmap(lambda y: jr.cross_validate(jr.Lasso(), X, y, grid=[0.5, 0.2], folds=labels, tol=1e-10).fold_loss)
    )
    for y, losses in zip(ys, sweep(ys)):
        close(
            losses[:, 1] / refit_losses(lambda rows, y=y: jr.fit(jr.Lasso(0.2), X[rows], y[rows]), X, y, labels),
            np.ones(4),
        )


def test_init_is_only_a_start():
    X, y = problem()
    close(
        jr.fit(jr.Lasso(0.1), X, y, init=jr.fit(jr.Lasso(0.001), X, -y)).coef,
        jr.fit(jr.Lasso(0.1), X, y).coef,
        1e-10,
    )


def test_too_few_steps_fail_loudly():
    X, y = problem(60, 30, correlation=0.95)
    with pytest.raises(jr.ConvergenceError, match="max_steps"):
        jr.fit(jr.Lasso(1e-3), X, y, max_steps=1)
    with pytest.warns(jr.ConvergenceWarning, match="1 of 2 points"):
        path = jr.path(jr.Lasso(), X, y, grid=[50.0, 1e-3], max_steps=1)
    assert path.converged.tolist() == [True, False] and np.isnan(path.coef[1]).all()
