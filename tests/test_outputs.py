"""Fits with several outputs: the multinomial family and the multi-task lasso."""

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from helpers import close, problem, slope, weights
from scipy import sparse, special
from sklearn import linear_model, metrics

import jaxreg as jr


def classes(n=60, p=8):
    X, _ = problem(n, p)
    Z = (X - X.mean(0)) / X.std(0)
    return X, (Z[:, :3] + np.random.default_rng(1).gumbel(size=(n, 3))).argmax(1)


X, LABELS = classes()
Y = X[:, :3] @ np.random.default_rng(2).normal(size=(3, 3)) + np.random.default_rng(3).normal(size=(60, 3)) + 50


def lasso_violation(fit, X, labels, lam, w=None, offset=0):
    """Also that of the intercepts. It holds for a path too."""
    w = np.ones(len(X)) / len(X) if w is None else w / w.sum()
    residual = np.eye(3)[labels] - special.softmax(X @ fit.coef + fit.intercept[..., None, :] + offset, -1)
    pull = (w * (X - w @ X).T / np.sqrt(w @ (X - w @ X) ** 2)[:, None]) @ residual
    return max(
        np.where(fit.coef != 0, abs(pull - lam * np.sign(fit.coef)), abs(pull) - lam).max(), abs(w @ residual).max()
    )


def test_the_multinomial_lasso_is_optimal_with_weights_and_offsets():
    w, offset = weights(60), np.random.default_rng(4).normal(size=(60, 3))
    fit = jr.fit(jr.Lasso(0.03, family="multinomial"), X, np.array(list("abc"))[LABELS], weights=w, offset=offset)
    assert lasso_violation(fit, X, LABELS, 0.03, w, offset) < 1e-12 and abs(fit.intercept.sum()) < 1e-12
    assert fit.classes == ("a", "b", "c") and list(fit.to_frame()) == ["a", "b", "c"]
    assert fit.classify(X, offset=offset).tolist() == ["abc"[c] for c in fit.predict(X, offset=offset).argmax(1)]


def test_a_sweep_scores_its_own_held_out_probabilities():
    cv = jr.cross_validate(jr.Lasso(family="multinomial"), X, LABELS, grid=[0.2, 0.05], folds=3, keep="predictions")
    close(cv.mean, [2 * metrics.log_loss(LABELS, chances) for chances in cv.predictions])
    close(cv.best.score(X, LABELS, "misclassification"), np.mean(cv.best.classify(X) != LABELS))


def test_a_wide_sparse_multinomial_path_is_optimal():
    X, labels = classes(50, 400)
    X *= np.random.default_rng(0).random(X.shape) < 0.5
    path = jr.path(jr.Lasso(family="multinomial"), sparse.csr_array(X), labels, grid=8)
    assert not path.coef[0].any() and path.coef[1].any()
    assert lasso_violation(path, X, labels, path.grid[:, None, None]) < 1e-4 * path.grid[0]


def test_a_wide_sweep_scores_what_separate_fits_predict():
    (X, labels), model, fold = classes(42, 60), jr.Lasso(0.08, family="multinomial"), np.arange(42) % 3
    held_out = jr.cross_validate(model, X, labels, grid=[0.2, 0.08], folds=fold, keep="predictions").predictions[1]
    close(held_out[fold == 1], jr.fit(model, X, labels, weights=fold != 1).predict(X[fold == 1]), 2e-3)


def test_the_unpenalised_multinomial_fit_matches_statsmodels():
    fit, peer = jr.fit(jr.GLM("multinomial"), X, LABELS), sm.MNLogit(LABELS, sm.add_constant(X)).fit(disp=0, tol=1e-12)
    contrasts = np.array([[-1, -1], [1, 0], [0, 1]])  # with the first class
    close(np.vstack([fit.intercept, fit.coef]) @ contrasts, peer.params)
    close(np.sqrt(np.einsum("icid,ck,dk->ik", fit.cov, contrasts, contrasts)), peer.bse)
    close([fit.aic, fit.null_deviance - fit.deviance], [peer.aic, peer.llr])
    close(fit.coef.sum(1) + 1, np.ones(8))


def test_the_multinomial_loss_differentiates(x64):
    loss = jax.jit(jax.value_and_grad(lambda lam: jr.cv_loss(jr.Lasso(lam, family="multinomial"), X, LABELS, folds=3)))
    close(loss(0.05)[1], slope(lambda lam: loss(lam)[0], 0.05, 1e-6), 1e-5)


def test_the_multi_task_lasso_matches_scikit_learn():
    fit = jr.fit(jr.MultiTaskLasso(0.3, l1_ratio=0.8, standardize=False), X, Y)
    peer = linear_model.MultiTaskElasticNet(0.3, l1_ratio=0.8, tol=1e-14).fit(X, Y)
    close(fit.coef, peer.coef_.T)
    close(fit.predict(X), peer.predict(X))
    close(fit.deviance, ((Y - peer.predict(X)) ** 2).sum())
    close(fit.residuals(X, Y), Y - peer.predict(X))


@pytest.mark.parametrize(
    "y, message",
    [(X[:, 0], "too many for classes"), (np.ones(60), "two classes"), (2 * np.eye(3)[LABELS], "sum to 1")],
    ids=["measurements", "one class", "counts"],
)
def test_a_response_that_holds_no_classes_is_refused(y, message):
    with pytest.raises(ValueError, match=message):
        jr.fit(jr.Lasso(0.1, family="multinomial"), X, y)
