"""Default calls on ordinary but awkward numbers."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from helpers import close, problem, slope
from sklearn.metrics import roc_auc_score

import jaxreg as jr

X, y = problem()


def dependent_columns(n, dtype):
    """Two full sets of dummies, and three columns far from 0 of which one is a rounded sum: rank 10 once centred."""
    rng = np.random.default_rng(0)
    dummies = [np.eye(5)[rng.choice(5, n, p=[0.6, 0.2, 0.1, 0.05, 0.05])] for _ in range(2)]
    far = 300 + rng.normal(size=(n, 2))
    X = np.column_stack([*dummies, far, far.sum(1)])
    return X.astype(dtype), ((X - X.mean(0)) @ rng.normal(size=13) + rng.normal(size=n)).astype(dtype)


@pytest.mark.parametrize("n, dtype", [(3000, np.float64), (100_000, np.float32)])
@pytest.mark.parametrize(
    "model", [jr.Ridge(0.0), jr.PCR(13), jr.PLS(13), jr.OLS(), jr.Stepwise(13), jr.Lars(0.0)], ids=repr
)
def test_rank_is_found_at_any_size_and_precision(model, n, dtype):
    X, y = dependent_columns(n, dtype)
    fit, basis = jr.fit(model, X, y), sm.add_constant(np.delete(X, [0, 5, 12], 1).astype(float))
    assert round(float(fit.df), 2) == 10 and np.abs(fit.coef).max() < 10
    close(fit.predict(X), sm.OLS(y.astype(float), basis).fit().fittedvalues, 1e-3)


def test_a_float64_timestamp_is_not_taken_for_rounding_in_float32():
    X, y = dependent_columns(3000, np.float64)
    stamp = 1.7e9 + np.sin(np.arange(3000))
    fit = jr.fit(jr.OLS(), np.column_stack([X, stamp]), jnp.asarray(y + 2 * (stamp - 1.7e9)))
    assert fit.coef.dtype == np.float32 and fit.df == 11 and abs(fit.coef[-1] - 2) < 0.1


def test_a_coarsely_rounded_column_does_not_make_later_ones_dependent():
    noise = np.random.default_rng(0).normal(size=(3, 500))
    X = np.float32([1.7e9 + 1e4 * noise[0], noise[1], noise[1] + 0.01 * noise[2]]).T
    close(jr.fit(jr.OLS(), X, np.float32(noise[2])).coef, [0, -100, 100], 1e-2)


def test_one_byte_columns_far_from_zero_keep_their_effect():
    rng = np.random.default_rng(0)
    X = np.round(rng.normal(200, 1, (6000, 50))).astype(np.uint8)
    y, model = np.float32(X[:, 0] - 200.0 + rng.logistic(size=6000) > 0), jr.Lasso(0.01, family="binomial")
    fit, wide = jr.fit(model, X, y), jr.fit(model, X - 200.0, y)
    close(fit.coef, wide.coef, 1e-4)
    close(fit.predict(X), wide.predict(X - 200.0), 1e-3)


@pytest.mark.parametrize("dtype, faint", [(np.float32, 1e-4), (np.float64, 1e-10)])
@pytest.mark.parametrize("size, include", [(2, ()), (4, ()), (4, (9,))])
def test_best_subset_is_exact_when_one_column_explains_nearly_all(dtype, faint, size, include):
    for seed in range(4):
        X, y = problem(100, 10, seed)
        X, y = X.astype(dtype), (X[:, 5] + faint * (y + X.sum(1))).astype(dtype)

        def squares(columns, X=X, y=y):
            return np.linalg.lstsq(sm.add_constant(X[:, list(columns)].astype(float)), y.astype(float))[1][0]

        subsets = [subset for subset in itertools.combinations(range(10), size) if set(include) <= set(subset)]
        chosen = np.flatnonzero(jr.fit(jr.BestSubset(size, include=include), X, y).coef)
        assert tuple(chosen) == min(subsets, key=squares)


class Gamma(jr.families.Family):
    def loss(self, y, eta):
        return y * jnp.exp(-eta) + eta - jnp.log(y) - 1

    def mean(self, eta):
        return jnp.exp(eta)


def test_neither_padding_nor_a_deleted_row_reaches_a_loss():
    model, labels, kept = jr.Ridge(0.1, family=Gamma()), np.arange(60) % 7, np.arange(60) > 0
    positive = np.where(kept, np.exp(y / 3), np.nan)
    losses = []
    for k in range(7):
        fit, tested = jr.fit(model, X, positive, weights=kept & (labels != k)), kept & (labels == k)
        ratio = positive[tested] / fit.predict(X[tested])
        losses.extend(2 * (ratio - np.log(ratio) - 1))
    close(jr.cv_loss(model, X, positive, weights=kept, folds=labels), np.mean(losses))


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_trials_and_exposures_count_in_the_deviance_and_criteria(family):
    rng = np.random.default_rng(0)
    trials = rng.integers(20, 40, 60)
    events, design = rng.binomial(trials, 1 / (1 + np.exp(-y / 3))), sm.add_constant(X)
    if family == "binomial":
        response, right = events / trials, sm.GLM(np.c_[events, trials - events], design, sm.families.Binomial()).fit()
    else:
        response, right = events, sm.GLM(events, design, sm.families.Poisson(), var_weights=trials).fit()
    fit = jr.fit(jr.Ridge(0.0, family=family), X, response, weights=trials)
    close([fit.deviance, fit.aic, fit.bic], [right.deviance, right.aic, right.bic_llf])


def test_a_fold_without_a_pair_is_left_out_of_the_auc():
    case, model = y > 1, jr.Ridge(0.1, family="binomial")
    labels = np.where(~case & (np.arange(60) < 20), 2, np.arange(60) % 2)
    scores = [
        roc_auc_score(case[labels == k], jr.fit(model, X, case, weights=labels != k).predict(X[labels == k]))
        for k in range(2)
    ]
    cv = jr.cross_validate(model, X, case, folds=labels, loss="auc", grid=[0.1])
    close(cv.mean, [1 - np.average(scores, weights=np.bincount(labels)[:2])])
    assert np.isnan(cv.fold_loss[2, 0])
    with pytest.raises(ValueError, match="no fold has one"):
        jr.cv_loss(model, X, case, folds=case, loss="auc")


def test_a_constant_column_follows_its_neighbours_and_leaves_the_predictions_alone():
    columns, model = np.where(np.arange(8) == 3, 7.0, X), jr.FusedLasso(0.01, l1_ratio=0.0)
    fit = jr.fit(model, columns, columns.sum(1))
    close(fit.coef, np.ones(8))
    close(fit.intercept + columns @ fit.coef, columns.sum(1))


@pytest.mark.parametrize("model", [jr.ElasticNet(), jr.Ridge(family=jr.families.Huber())], ids=repr)
def test_the_default_grid_ends_near_the_unpenalised_fit_when_y_is_large(model):
    last = jr.path(model, X, 1e4 * y, grid=20)[-1]
    close(last.coef, jr.fit(model.replace(lam=last.model.lam / 100), X, 1e4 * y).coef, 0.02)


def test_the_default_stagewise_grid_reaches_many_equal_effects():
    X = np.random.default_rng(0).normal(size=(2000, 100))
    close(jr.path(jr.Stagewise(), X, X.sum(1)).coef[-1], np.ones(100), 0.05)


@pytest.mark.parametrize("degree", [0, 1])
def test_default_bandwidths_go_as_far_as_a_skewed_predictor_allows(degree):
    rng, model = np.random.default_rng(1), jr.LocalRegression(degree=degree)
    x = np.exp(1.5 * rng.normal(size=300))
    y = np.sin(2 * np.log(x)) + 0.3 * rng.normal(size=300)
    cv = jr.cross_validate(model, x, y)
    finer = jax.jit(lambda grid: jr.cross_validate(model, x, y, grid=grid).mean)(np.geomspace(20, 0.01, 40))
    assert cv.converged.all() and cv.mean.min() < 1.1 * np.nanmin(finer)


@pytest.mark.parametrize("p", [8, 80], ids=["tall", "wide"])
def test_ridge_differentiates_with_many_targets(x64, p):
    rng, X = np.random.default_rng(0), problem(p=p)[0]
    Y, direction = rng.normal(size=(60, 9)), rng.normal(size=X.shape)

    def summary(step):
        cv = jr.cross_validate(jr.Ridge(), X + step * direction, Y, folds=3, grid=[0.3, 0.1])
        return jnp.stack([(cv.best.leverage**2).sum(), cv.best.loo.sum(), cv.mean.sum()])

    for ours, right in zip(jax.jacfwd(summary)(0.0), slope(jax.jit(summary), 0.0)):
        close(ours, right, 1e-5)


class Kinked(jr.families.Family):
    width: float

    def loss(self, y, eta):
        return jnp.maximum(jnp.abs(y - eta) - self.width, 0) + (y - eta) ** 2 / 100


def test_a_loss_that_is_not_smooth_is_refused_as_such():
    binomial = jr.Ridge(0.1, family="binomial")
    calls = [
        lambda: jr.fit(jr.Ridge(0.1, family=Kinked(0.0)), X, y),
        lambda: jr.fit(jr.Ridge(0.1, family=Kinked(30.0)), X, y),
        lambda: jr.tune(jr.Ridge(), X, y, loss=lambda y, fitted, w: jnp.average(abs(y - fitted) > 2, weights=w)),
        lambda: jax.grad(lambda lam: jr.cv_loss(binomial.replace(lam=lam), X, y > 1, loss="auc"))(0.1),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="not smooth"):
            call()


def test_results_are_writable_and_share_no_memory_with_the_caller():
    factors, grid = np.ones(8), np.array([0.3, 0.1])
    path = jr.path(jr.Ridge(penalty_factor=factors), X, y, grid=grid)
    factors[:], grid[:] = 7, 7
    assert (path.model.penalty_factor == 1).all() and path.grid[0] == 0.3
    assert path.coef.flags.writeable and path.predict(X).flags.writeable


def test_tuning_many_factors_gains_on_clear_effects_and_loses_nothing_on_faint_ones():
    def error_ratio(seed, effects):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(3100, 60))
        y = X @ effects + rng.normal(size=3100)
        tuned = jr.tune(jr.Lasso(), X[:100], y[:100], params=("lam", "penalty_factor")).fit
        single = jr.cross_validate(jr.Lasso(), X[:100], y[:100]).best
        return np.divide(*(np.mean((fit.predict(X[100:]) - y[100:]) ** 2) for fit in (tuned, single)))

    assert np.mean([error_ratio(seed, np.full(60, 0.12)) for seed in range(6)]) < 1.01
    assert np.mean([error_ratio(seed, 2.0 * (np.arange(60) < 5)) for seed in range(6)]) < 0.97
