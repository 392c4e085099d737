import jax
import numpy as np
import pytest
import statsmodels.api as sm
from helpers import close, net_violation, problem, weights
from scipy import optimize, special

import jaxreg as jr


@pytest.mark.parametrize("family, peer", [("binomial", sm.families.Binomial()), ("poisson", sm.families.Poisson())])
def test_no_penalty_matches_statsmodels(family, peer):
    X, y = problem(150, family=family)
    offset = weights(150) / 3
    fit, expected = (
        jr.fit(jr.Ridge(0.0, family=family), X, y, offset=offset),
        sm.GLM(y, sm.add_constant(X), peer, offset).fit(),
    )
    close([fit.intercept, *fit.coef], expected.params)
    close([fit.deviance, fit.aic, fit.df], [expected.deviance, expected.aic, 8])


@pytest.mark.parametrize("family", ["binomial", "poisson"])
@pytest.mark.parametrize("shape", [(2000, 50), (60, 400)])
def test_sweeps_meet_their_tolerance(family, shape):
    for seed, correlation in enumerate([0.1, 0.8]):
        X, y = problem(*shape, seed, correlation, family)
        w = weights(len(y))
        cv = jr.cross_validate(jr.Lasso(family=family), X, y, weights=w, grid=25, folds=3)
        assert (
            net_violation(cv.path, X, y, cv.grid[:, None], w=w) <= np.minimum(1e-4 * cv.grid[0], 1e-2 * cv.grid)
        ).all()
        assert net_violation(cv.best, X, y, cv.best.model.lam, w=w) < 1e-11


@pytest.mark.parametrize("ties", ["efron", "breslow"])
def test_cox_matches_statsmodels(ties):
    X, time = problem(120, family="cox")
    event = np.arange(120) % 4 > 0
    fit = jr.fit(jr.Lasso(0.0, family=jr.families.Cox(ties=ties)), X, jr.Survival(time, event))
    expected = sm.PHReg(time, X, event, ties=ties).fit()
    close(fit.coef, expected.params)
    close(fit.predict(X), X @ expected.params)
    close(fit.aic, 16 - 2 * expected.llf)
    if ties == "breslow":
        risk = np.exp(X @ fit.coef)
        hazard = [sum(1 / risk[time >= t].sum() for t in time[event & (time <= until)]) for until in (0.5, 10, 30)]
        close(fit.survival(X[:4], [0.5, 10, 30]), np.exp(-np.outer(risk[:4], hazard)))


@pytest.mark.parametrize("tied", [False, True])
def test_a_tall_cox_sweep_meets_its_tolerance(tied):
    X, time = problem(2000, 50, family="cox")
    time, event = time + (not tied) * weights(2000) / 3, np.arange(2000) % 4 > 0
    path = jr.path(jr.Lasso(family="cox"), X, jr.Survival(time, event), grid=12)
    peer = sm.PHReg(time, X, event, ties="efron")
    for fit in path[::5]:
        pull, lam = peer.score(fit.coef) / 2000 / X.std(0), fit.model.lam
        assert (
            np.where(fit.coef != 0, np.abs(pull - lam * np.sign(fit.coef)), np.abs(pull) - lam).max()
            < 1e-4 * path.grid[0]
        )


@pytest.mark.parametrize("delta", [1.0, 0.02])
def test_huber_matches_scipy(delta):
    X, y = problem()
    y[:5] += 1e3
    design = sm.add_constant(X)
    fit = jr.fit(jr.Ridge(0.0, family=jr.families.Huber(delta)), X, y)
    assert np.abs(np.clip(y - fit.predict(X), -delta, delta) @ design).max() < 1e-9
    expected = optimize.minimize(lambda b: special.huber(delta, y - design @ b).sum(), np.zeros(9))
    assert fit.deviance / 2 <= expected.fun + 1e-9


def test_huge_counts_and_two_labels():
    X, y = problem(family="poisson")
    close(
        jr.fit(jr.Lasso(1e8, family="poisson"), X, 1e9 * y).coef,
        jr.fit(jr.Lasso(0.1, family="poisson"), X, y).coef,
    )
    X, y = problem(family="binomial")
    model = jr.Lasso(0.02, family="binomial")
    for labels in (y > 0, 2 * y - 1, np.where(y, "yes", "no")):
        close(jr.fit(model, X, labels).predict(X), jr.fit(model, X, y).predict(X))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_no_finite_solution_is_an_error(dtype):
    X, y = (a.astype(dtype) for a in problem(family="binomial"))
    X[:, -1] = (y > 0) & (np.arange(60) < 12)  # separates a few rows only
    for labels in (y, X[:, 0] > 0, 0 * y):
        with pytest.raises(jr.ConvergenceError):
            jr.fit(jr.Lasso(0.0, family="binomial"), X, labels.astype(dtype))
    assert jr.fit(jr.Lasso(1e-4, family="binomial"), X, (X[:, 0] > 0).astype(dtype)).converged
    with pytest.warns(jr.ConvergenceWarning):
        path = jr.path(jr.Lasso(family="binomial", penalty_factor=np.arange(8) < 7), X, y, grid=[0.1, 0.01])
    assert np.isnan(path.coef).all()


def test_cox_without_events_or_with_a_perfect_ordering():
    X, time = problem(family="cox")
    model = jr.Lasso(0.0, family="cox")
    for response in (jr.Survival(time, np.zeros(60)), jr.Survival(X[:, 0], np.ones(60))):
        with pytest.raises(jr.ConvergenceError):
            jr.fit(model, X, response)
    assert not jax.jit(jr.fit)(model, X, jr.Survival(time, np.zeros(60))).converged
