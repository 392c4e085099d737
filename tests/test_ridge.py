import jax
import numpy as np
import pytest
from helpers import close, problem, weights

import jaxreg as jr

SHAPES = pytest.mark.parametrize("shape", [(60, 8), (25, 40)])


def hat_and_coef(X, y, w, lam, factor):
    """Least squares on rows that stand for the penalty."""
    w = w / w.sum()
    design = np.column_stack([np.ones(len(y)), X])
    sd = np.sqrt(w @ (X - w @ X) ** 2)
    inverse = np.linalg.pinv(np.vstack([design * w[:, None] ** 0.5, np.diag(np.r_[0, sd * (lam * factor) ** 0.5])]))
    solve = inverse[:, : len(y)] * w**0.5
    return np.diag(design @ solve), solve @ y


@SHAPES
def test_path_matches_augmented_least_squares(shape):
    X, y = problem(*shape)
    w, factor = weights(len(y)), np.r_[0, 0, weights(shape[1] - 2)]
    path = jr.path(jr.Ridge(penalty_factor=factor), X, y, weights=w, grid=[0.01, 3.0])
    for fit in path:
        hat, coef = hat_and_coef(X, y, w, fit.model.lam, factor)
        close([fit.intercept, *fit.coef], coef, 1e-9)
        close(fit.leverage, hat, 1e-9)
        close(fit.df, hat.sum() - 1)
        residual = y - fit.predict(X)
        close(fit.loo, np.average((residual / (1 - hat)) ** 2, weights=w))
        close(fit.gcv, np.average(residual**2, weights=w) / (1 - hat.mean()) ** 2)


@SHAPES
def test_df_and_bound(shape):
    X, y = problem(*shape)
    fit = jr.fit(jr.Ridge(df=4.5), X, y)
    close(hat_and_coef(X, y, np.ones(len(y)), fit.model.lam, 1)[0].sum() - 1, 4.5)
    close(((jr.fit(jr.Ridge(bound=0.3), X, y).coef * X.std(0)) ** 2).sum(), 0.3)
    with pytest.raises(jr.ConvergenceError, match="simpler"):
        jr.fit(jr.Ridge(df=30.0), X, y)


def test_ill_conditioned_and_wildly_scaled_columns():
    x = np.linspace(0, 1, 60)
    X = x[:, None] ** np.arange(1, 9)
    close(jr.fit(jr.Ridge(0.0), X, X.sum(1)).coef, np.ones(8))
    X, y = problem()
    scales = 10.0 ** np.array([0, 6, -6, 3, -3, 1, -1, 0])
    fit = jr.fit(jr.Ridge(1e-9, standardize=False), X * scales, y)
    close(fit.coef * scales, hat_and_coef(X, y, np.ones(60), 1e-9, 1 / (X * scales).var(0))[1][1:])


@SHAPES
def test_many_targets_equal_one_at_a_time(shape):
    X, y = problem(*shape)
    Y = y[:, None] * np.linspace(0, 2, 9) + np.random.default_rng(0).normal(size=(len(y), 9))
    Y[:, 1], Y[:, 2] = 4.0, np.nan
    options = {"grid": np.geomspace(30, 0.01, 6), "folds": 5, "keep": ("path", "predictions")}
    with pytest.warns(jr.ConvergenceWarning):
        cv = jr.cross_validate(jr.Ridge(), X, Y, **options)
    assert cv.best.converged.tolist() == [True, True, False] + [True] * 6
    close(cv.best.predict(X)[:, 1], Y[:, 1])
    with pytest.warns(jr.ConvergenceWarning):
        close(
            jr.cross_validate(jr.Ridge(), X, Y, **options | {"keep": ()}).fold_loss[..., 3:],
            cv.fold_loss[..., 3:],
            1e-9,
        )
    for target in (0, 8):
        alone = jr.cross_validate(jr.Ridge(), X, Y[:, target], **options)
        close(cv.fold_loss[..., target], alone.fold_loss, 1e-9)
        close(cv.predictions[..., target], alone.predictions, 1e-9)
        close(cv.path.coef[..., target], alone.path.coef, 1e-9)
        close(cv.best.leverage[:, target], alone.best.leverage, 1e-9)
        assert cv.best.model.lam[target] == alone.best.model.lam


@pytest.mark.parametrize("p, targets", [(8, 1), (50, 1), (8, 8)], ids=["tall", "wide", "many targets"])
def test_loo_has_the_slopes_of_finite_differences(p, targets, x64):
    X, y = problem(30, p)
    rng = np.random.default_rng(1)
    Y, free = y[:, None] + rng.normal(size=(30, targets)), np.arange(p) > 0

    @jax.jit
    def loo(X, w, factor, lam):
        return jr.fit(jr.Ridge(lam, penalty_factor=factor * free), X, Y, weights=w).loo.sum()

    at = [X, rng.uniform(0.5, 2, 30), rng.uniform(0.5, 2, p), np.array(0.3)]
    for i, slope in enumerate(jax.grad(loo, (0, 1, 2, 3))(*at)):
        step = 1e-6 * rng.normal(size=at[i].shape)
        ends = [loo(*at[:i], at[i] + sign * step, *at[i + 1 :]) for sign in (1, -1)]
        np.testing.assert_allclose((slope * step).sum(), (ends[0] - ends[1]) / 2, rtol=1e-5)
