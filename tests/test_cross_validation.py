import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import close, problem, refit_losses, weights
from sklearn import metrics, model_selection

import jaxreg as jr

GRID = np.array([1.0, 0.1, 0.01])
X, y = problem()
LABELS = np.arange(60) % 4


def test_all_forms_of_folds_agree_with_refits():
    expected = refit_losses(lambda rows: jr.fit(jr.Ridge(0.1), X[rows], y[rows]), X, y, LABELS)
    test = np.arange(4)[:, None] == LABELS
    for folds in (
        LABELS,
        np.array(list("abcd"))[LABELS],
        model_selection.PredefinedSplit(LABELS),
        list(model_selection.PredefinedSplit(LABELS).split()),
        jr.Folds(1.0 * ~test, test),
    ):
        close(jr.cross_validate(jr.Ridge(), X, y, grid=GRID, folds=folds).fold_loss[:, 1], expected)
    traced = jax.jit(lambda folds: jr.cv_loss(jr.Ridge(0.1), X, y, folds=folds))(jr.Folds(~test, test))
    close(traced, expected.mean(), 1e-4)


def test_leave_one_out_runs_in_groups_of_folds():
    cv = jr.cross_validate(jr.Lasso(), X, y, grid=GRID, folds="loo", tol=1e-10, keep="predictions")
    close(
        cv.fold_loss[:, 1],
        refit_losses(lambda rows: jr.fit(jr.Lasso(0.1), X[rows], y[rows]), X, y, np.arange(60)),
    )
    close((cv.predictions - y) ** 2, cv.fold_loss.T)


def test_a_key_gives_the_same_folds_traced_or_not(x64):
    def loss(key):
        return jr.cv_loss(jr.Ridge(0.1), X, y, folds=4, key=key)

    close(jax.jit(loss)(jax.random.key(1)), loss(jax.random.key(1)))
    assert loss(jax.random.key(1)) != loss(jax.random.key(2))


def test_fold_weights_multiply_and_unused_rows_are_used_nowhere():
    train, test = (
        np.stack([weights(60, k) * (k != LABELS) for k in range(2)]),
        np.stack([k == LABELS for k in range(2)]),
    )
    train[:, -1], spoiled = 0, y.copy()
    spoiled[-1] = np.nan
    cv = jr.cross_validate(jr.Ridge(), X, spoiled, grid=GRID, folds=jr.Folds(train, test))
    fit = jr.fit(jr.Ridge(0.1), X, y, weights=train[1])
    close(cv.fold_loss[1, 1], np.mean((y - fit.predict(X))[test[1]] ** 2))
    close(cv.path.coef[1], jr.fit(jr.Ridge(0.1), X[:-1], y[:-1]).coef)


def test_mean_se_and_choice_follow_glmnet():
    w, grid = weights(60), np.random.default_rng(0).permutation(np.geomspace(10, 1e-3, 15))
    cv = jr.cross_validate(jr.Ridge(), X, y + 4 * np.cos(np.arange(60) ** 2), grid=grid, folds=LABELS, weights=w)
    fold_weight = np.bincount(LABELS, w)
    close(cv.mean, np.average(cv.fold_loss, 0, fold_weight))
    close(cv.se, np.sqrt(np.average((cv.fold_loss - cv.mean) ** 2, 0, fold_weight) / 3))
    assert cv.best_1se.model.lam == grid[cv.mean <= cv.mean.min() + cv.se[cv.mean.argmin()]].max()
    assert not cv.at_edge and jr.cross_validate(jr.Ridge(), X, y, grid=100 * GRID, folds=LABELS).at_edge


def test_a_dict_grid_is_a_row_major_product():
    cv = jr.cross_validate(jr.ElasticNet(), X, y, grid={"lam": GRID, "l1_ratio": [0.9, 0.1]}, folds=LABELS, tol=1e-10)
    close(cv.grid["lam"], np.repeat(GRID, 2))
    close(cv.grid["l1_ratio"], [0.9, 0.1] * 3)
    close(cv.mean[3], jr.cv_loss(jr.ElasticNet(0.1, l1_ratio=0.1), X, y, folds=LABELS))


def test_a_custom_loss_sees_all_rows_on_the_response_scale():
    def own(y, prediction, weights):
        assert y.shape == prediction.shape == weights.shape == (60,)
        return (weights * jnp.abs(prediction / y - 1)).sum() / weights.sum()

    offset = weights(60)
    cv = jr.cross_validate(jr.Ridge(), X, y + 50, grid=GRID, folds=LABELS, loss=own, offset=offset, keep="predictions")
    close(cv.mean, np.abs(cv.predictions / (y + 50) - 1).mean(1))
    mae = jr.cross_validate(jr.Ridge(), X, y + 50, grid=GRID, folds=LABELS, loss="mae", offset=offset)
    close(mae.mean, np.abs(cv.predictions - y - 50).mean(1))


def test_auc_with_ties_and_weights():
    X, y = problem(family="binomial")
    X, w = X[:, :2].round(), weights(60)
    options = {"grid": [5.0, 0.02], "folds": LABELS, "weights": w, "loss": "auc"}
    cv = jr.cross_validate(jr.Lasso(family="binomial"), X, y, keep="predictions", **options)
    rows = [k == LABELS for k in range(4)]
    close(
        cv.fold_loss,
        [[1 - metrics.roc_auc_score(y[r], p[r].round(12), sample_weight=w[r]) for p in cv.predictions] for r in rows],
    )
    one_class = jr.cross_validate(jr.Lasso(family="binomial"), X, y * (LABELS != 1), keep="predictions", **options)
    assert np.isnan(one_class.fold_loss).all(1).tolist() == [False, True, False, False] and one_class.converged.all()


def test_concordance_counts_comparable_pairs():
    X, time = problem(family="cox")
    time, event, w = np.ceil(time / 5), np.arange(60) % 3 > 0, weights(60)
    cv = jr.cross_validate(
        jr.Lasso(family="cox"),
        X,
        jr.Survival(time, event),
        grid=[0.05],
        folds=LABELS,
        weights=w,
        loss="concordance",
        keep="predictions",
    )
    comparable = event[:, None] & ((time[:, None] < time) | ((time[:, None] == time) & ~event))
    wrong = (1 - np.sign(cv.predictions[0][:, None] - cv.predictions[0])) / 2
    close(
        cv.fold_loss[:, 0],
        [np.average(wrong, weights=comparable * np.outer(w * (k == LABELS), w * (k == LABELS))) for k in range(4)],
    )


@pytest.mark.parametrize("shape", [(60, 8), (40, 300)])
def test_targets_share_a_grid_and_choose_alone(shape):
    X, y = problem(*shape)
    Y = np.column_stack([y, 3 * y[::-1], np.ones(len(y))])
    cv = jr.cross_validate(jr.Lasso(), X, Y, grid=8, folds=3, tol=1e-10)
    alone = jr.cross_validate(jr.Lasso(), X, Y[:, 1], grid=cv.grid, folds=3, tol=1e-10)
    assert cv.path is None and cv.best.predict(X).shape == Y.shape
    close(cv.mean[:, 1], alone.mean)
    close(cv.best.coef[:, 1], alone.best.coef)
    close(jr.fit(cv.best.model, X, Y).coef, cv.best.coef)


def test_fold_makers():
    rng = np.random.default_rng(0)
    classes, groups, time = rng.random(90) < 0.2, rng.integers(0, 12, 90), rng.integers(0, 40, 90)
    assert np.ptp(jr.folds.stratified(classes, 5).test[:, classes].sum(1)) <= 1
    folds = jr.folds.grouped(groups, 4)
    assert (folds.test.sum(0) == 1).all() and not any(
        set(groups[a]) & set(groups[b]) for a, b in zip(folds.train, folds.test)
    )
    days = np.datetime64("2020-01-01") + time.astype("timedelta64[D]")
    folds = jr.folds.walk_forward(days, 3, gap=np.timedelta64(2, "D"), window=np.timedelta64(6, "D"))
    for train, test in zip(folds.train, folds.test):
        assert (train == ((time < time[test].min() - 2) & (time >= time[test].min() - 8))).all()


def test_later_rows_leave_earlier_windows_alone():
    X, y = problem(200, 60)
    folds, changed = jr.folds.walk_forward(np.arange(200), 3), X.copy()
    changed[150:] *= 30
    a, b = (jr.cross_validate(jr.Lasso(), X, y, grid=GRID[:2], folds=folds).fold_loss for X in (X, changed))
    close(a[:2], b[:2], 1e-6)
