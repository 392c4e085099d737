"""Default calls on the kinds of data that defeat a first-order method."""

import jax
import numpy as np
import pytest
from helpers import close, net_violation, problem, refit_losses, spectra, within_sweep_tolerance

import jaxreg as jr
from jaxreg.models import lars


@pytest.mark.parametrize("shape", [(120, 50), (40, 300), (320, 900)], ids=["tall", "wide", "many rows"])
def test_a_lasso_sweep_on_spectra_solves_every_point(shape):
    X, y = spectra(*shape)
    cv = jr.cross_validate(jr.Lasso(), X, y, folds=3)
    assert cv.converged.all() and within_sweep_tolerance(cv.path, X, y).all()
    assert net_violation(cv.best, X, y, cv.best.model.lam) < 1e-11


def test_a_tableau_that_is_kept_along_the_path_takes_in_new_columns():
    rng = np.random.default_rng(0)
    X = np.cumsum(rng.random((280, 1500)) < 0.05, 1) % 2 + 0.0
    y = X[:, ::30] @ rng.normal(size=50) + 3 * rng.normal(size=280)
    path = jr.path(jr.Lasso(), X, y)
    assert path.df[-1] > 200 and within_sweep_tolerance(path, X, y).all()


@pytest.mark.parametrize("shape", [(120, 50), (40, 300)], ids=["tall", "wide"])
def test_an_elastic_net_path_on_spectra_solves_every_point(shape):
    X, y = spectra(*shape)
    assert within_sweep_tolerance(jr.path(jr.ElasticNet(l1_ratio=0.9), X, y), X, y, 0.9).all()


def test_a_fused_path_on_wide_spectra_reaches_the_objective_of_a_precise_fit():
    X, y = spectra(40, 150)
    path = jr.path(jr.FusedLasso(), X, y, grid=30)
    lam = path.grid[24]

    def objective(fit):
        return np.mean((y - fit.predict(X)) ** 2) / 2 + jr.penalties.Fused(lam).value(fit.coef)

    assert path.converged.all() and path.n_steps[-10:].mean() < 40
    close(objective(path[24]), objective(jr.fit(jr.FusedLasso(lam), X, y)), 1e-4)


def test_a_fused_fit_converges_on_columns_in_very_different_units():
    X, y = problem(300, 30, family="binomial")
    X = X * np.where(np.arange(30) < 27, 0.1, 1000)
    assert jr.path(jr.FusedLasso(family="binomial"), X, y, grid=[3e-2, 1e-2, 3e-3, 1e-3], tol=0).kkt.max() < 1e-8


def test_a_traced_logistic_path_on_raw_powers_solves_every_point(x64):
    rng = np.random.default_rng(0)
    X = np.hstack([rng.uniform(1, 3, (200, 1)) ** np.arange(1, 9) for _ in range(3)])
    y = 1.0 * (X[:, 0] - X[:, 8] + 0.5 * rng.logistic(size=200) > 0)
    assert within_sweep_tolerance(jax.jit(jr.path)(jr.Lasso(family="binomial"), X, y), X, y).all()


def test_float32_is_finished_in_float64_or_flagged():
    X, y = (a.astype(np.float32) for a in spectra())
    plain = jr.path(jr.Lasso(), X, y)
    assert plain.coef.dtype == np.float64 and within_sweep_tolerance(plain, X, y).all()
    assert jr.path(jr.Lasso(), jax.numpy.asarray(X), y).converged.all()
    traced = jax.jit(jr.path)(jr.Lasso(), X, y)
    solved = np.asarray(traced.converged)
    assert solved[:15].all() and not solved.all() and np.isnan(traced.coef[~solved]).all()
    with jax.enable_x64(True):
        traced = jax.tree.map(lambda a: np.asarray(a, float if a.dtype == np.float32 else None), traced)
    assert within_sweep_tolerance(traced, X, y)[solved].all()


def test_huber_converges_when_y_dwarfs_delta():
    X, y = problem(150, 20)
    fit = jr.fit(jr.Lasso(0.05, family=jr.families.Huber()), X, 1e5 * y)
    pull = np.clip(1e5 * y - fit.predict(X), -1.345, 1.345) @ (X - X.mean(0)) / X.std(0) / 150
    assert np.where(fit.coef != 0, abs(pull - 0.05 * np.sign(fit.coef)), abs(pull) - 0.05).max() < 1e-8


def test_cox_folds_do_not_depend_on_a_columns_origin():
    X, time = problem(family="cox")
    y, model = jr.Survival(time, np.arange(60) % 4 > 0), jr.Lasso(family="cox")
    plain, shifted = (
        jr.cross_validate(model, X + year * (np.arange(8) == 0), y, folds=3, grid=8) for year in (0, 2015)
    )
    close(shifted.mean, plain.mean, 1e-4)


@pytest.mark.parametrize("lam", [0.1, 0.0])
def test_duplicate_columns_share_equally_whatever_their_sign_and_units(lam):
    X, y = problem()
    alone = jr.fit(jr.Lasso(lam), X, y).coef
    coef = jr.fit(jr.Lasso(lam), np.column_stack([X, X[:, 0], 1 - 4 * X[:, 0]]), y).coef
    close(coef, [alone[0] / 3, *alone[1:], alone[0] / 3, -alone[0] / 12], 1e-9)


def test_columns_that_are_duplicates_in_one_fold_alone():
    X, y = problem(40, 200)
    labels = np.arange(40) % 4
    X[:, 1] = np.where(labels == 0, X[:, 1], X[:, 0])
    cv = jr.cross_validate(jr.Lasso(), X, y, grid=[0.2], folds=labels, tol=1e-10)
    averaged = np.column_stack([X[:, :2].mean(1), X[:, 2:]])
    expected = refit_losses(lambda rows: jr.fit(jr.Lasso(0.2), averaged[rows], y[rows]), averaged, y, labels)
    close(cv.fold_loss[0, 0], expected[0])


def test_lars_goes_on_when_it_has_more_knots_than_usual(monkeypatch):
    X, y = spectra(60, 12)
    whole = jr.path(jr.Lars(), X, y)
    monkeypatch.setattr(lars.Lars, "knot_capacity", lambda self, n, p: 5 * self.knot_room)
    X, y = X[:, ::-1][::-1], y[::-1]
    X, y, weights = np.vstack([X, X[:1]]), np.append(y, 0), np.arange(61) < 60  # a new shape, so it compiles again
    close(jr.path(jr.Lars(), X, y, weights=weights).grid, whole.grid)
    close(jr.fit(jr.Lars(whole.grid[-2]), X, y, weights=weights).coef[::-1], whole.coef[-2])
    assert len(whole) > 15
