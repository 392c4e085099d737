import jax
import numpy as np
import pytest
from helpers import close, curve, refit_losses, weights
from scipy import interpolate, stats
from statsmodels.nonparametric.smoothers_lowess import lowess

import jaxreg as jr

NEW = np.linspace(0.5, 5.5, 9)


def test_bases():
    x, _ = curve()
    basis = jr.basis.bspline(x, df=7)
    knots = np.r_[[x.min()] * 4, np.quantile(x, np.arange(1, 5) / 5), [x.max()] * 4]
    close(basis(2 * NEW - 2), interpolate.BSpline.design_matrix(2 * NEW - 2, knots, 3, True).toarray()[:, 1:])
    natural = interpolate.CubicSpline(knots[3:-3], np.arange(6) % 2, bc_type="natural")
    fit = jr.fit(jr.OLS(), jr.basis.natural_spline(x, df=5)(x), natural(x))
    close(fit.predict(jr.basis.natural_spline(x, df=5)(NEW)), natural(NEW))
    close(np.abs(jr.basis.polynomial(x, 4)(x)), np.abs(np.linalg.qr(np.vander(x, 5, True))[0][:, 1:]))
    close(jax.jit(lambda: jr.basis.bspline(x + 1.7e9, df=7)(NEW + 1.7e9))(), basis(NEW), 1e-4)
    assert np.isnan(jr.basis.step(x, bins=3)([np.nan, 100.0])).all()
    with pytest.raises(ValueError, match="ties"):
        jr.basis.bspline(np.r_[np.zeros(90), x[:10]], df=12)


def test_spline_matches_scipy():
    x, y = curve()
    w, order = weights(80), np.argsort(x)

    def peer(y):
        return interpolate.make_smoothing_spline(x[order], y[order], w[order] / w.mean(), lam=80 * 0.01)

    hat = np.array([peer(unit)(np.r_[x, NEW]) for unit in np.eye(80)]).T
    for knots in (None, x[order][1:-1]):
        fit = jr.fit(jr.SmoothingSpline(0.01, knots=knots), x, y, weights=w)
        close(fit.predict(NEW), peer(y)(NEW), 1e-5)
        close(fit.derivative(NEW), peer(y)(NEW, 1), 1e-5)
        close(fit.derivative(NEW, 2), peer(y)(NEW, 2), 1e-4)
        close(fit.leverage, np.diag(hat), 1e-4)
        close(fit.predict_se(NEW), fit.sigma * np.sqrt(hat[80:] ** 2 @ (w.mean() / w)), 1e-4)


def test_spline_chooses_lam():
    x, y = curve()
    path = jr.path(jr.SmoothingSpline(), x, y)
    assert path.df[0] < 2.1 and path.df[-1] > 50
    for criterion in ("gcv", "loo"):
        assert (
            getattr(jr.fit(jr.SmoothingSpline(criterion=criterion), x, y), criterion)
            <= getattr(path, criterion).min() + 1e-10
        )
    close(jr.path(jr.SmoothingSpline(), x, y, grid={"df": [2.0, 6.5, 60.0]}).df, [2, 6.5, 60])


@pytest.mark.parametrize("n, dtype, tol", [(1_000_000, np.float64, 1e-6), (100_000, np.float32, 1e-3)])
def test_spline_on_very_many_random_points(n, dtype, tol):
    """So smooth a curve is the same on 200 knots."""
    x, y = (a.astype(dtype) for a in curve(n))
    basis = interpolate.BSpline(np.r_[[0] * 3, np.linspace(0, 6, 200), [6] * 3], np.eye(202), 3)
    rows, nodes = (
        basis.design_matrix(x, basis.t, 3),
        (basis.t[3:-4, None] + 3 / 199 * (1 + np.array([-1, 1]) / 3**0.5)).ravel(),
    )
    penalty = basis(nodes, 2).T @ basis(nodes, 2) * 3 / 199
    expected = basis(NEW) @ np.linalg.solve((rows.T @ rows).toarray() / n + 1e-2 * penalty, rows.T @ y / n)
    close(jr.fit(jr.SmoothingSpline(1e-2), x, y).predict(NEW), expected, tol)


def smoother_rows(X, queries, degree, weigh):
    rows = []
    for query in queries:
        offsets = X - query
        squares = [offsets[:, i] * offsets[:, j] for i in range(X.shape[1]) for j in range(i + 1)]
        design = np.column_stack([np.ones(len(X)), *list(offsets.T) * (degree > 0), *squares * (degree > 1)])
        roots = np.sqrt(weigh(offsets))
        rows.append(np.linalg.pinv(design * roots[:, None])[0] * roots)
    return np.array(rows)


@pytest.mark.parametrize("n, p, span", [(150, 1, 0.3), (3000, 1, 0.02), (150, 2, 0.4)])
def test_loess_matches_a_loop(n, p, span):
    rng = np.random.default_rng(0)
    X, y, w = rng.exponential(size=(n, p)) * [1, 30][:p], rng.normal(size=n), weights(n)
    divisor = np.sort(X, 0)[n // 10 : -(n // 10)].std(0, ddof=1)

    def weigh(offsets):
        distance = np.linalg.norm(offsets / divisor, axis=1)
        return w / w.mean() * np.clip(1 - (distance / np.sort(distance)[int(n * span + 1e-5) - 1]) ** 3, 0, None) ** 3

    fit, hat = jr.fit(jr.Loess(span), X, y, weights=w), smoother_rows(X, X, 2, weigh)
    close(fit.predict(X), hat @ y)
    close(fit.leverage, np.diag(hat))
    if n < 1000:
        M = (np.eye(n) - hat) @ (np.eye(n) - hat).T
        se = np.sqrt(hat**2 @ (1 / w) * (w @ (y - hat @ y) ** 2) / np.trace(M))
        close(np.diff(fit.interval(X))[:, 0] / 2, se * stats.t.ppf(0.975, np.trace(M) ** 2 / (M**2).sum()))


def test_robust_loess_is_lowess():
    x, y = curve()
    y[::13] += 4
    close(
        jr.fit(jr.Loess(0.3, degree=1, robust=3), x, y).predict(x),
        lowess(y, x, 0.3, 3, return_sorted=False),
        1e-5,
    )


KERNELS = {
    "gaussian": lambda u: np.exp(-(u**2) / 2),
    "uniform": lambda u: 1.0 * (u < 1),
    "epanechnikov": lambda u: np.clip(1 - u**2, 0, None),
    "tricube": lambda u: np.clip(1 - u**3, 0, None) ** 3,
}


@pytest.mark.parametrize("kernel", KERNELS)
def test_kernels(kernel):
    x, y = curve()
    rows = smoother_rows(x[:, None], NEW, 1, lambda offsets: KERNELS[kernel](np.abs(offsets[:, 0]) / 0.6))
    close(jr.fit(jr.LocalRegression(0.6, kernel=kernel), x, y).predict(NEW), rows @ y)


@pytest.mark.parametrize(
    "model", [jr.LocalRegression(0.4), jr.LocalRegression(neighbors=9, degree=0), jr.Loess(0.4)], ids=repr
)
def test_leave_one_out_in_one_pass_equals_refits(model):
    x, y = curve(30)
    close(
        jr.cv_loss(model, x, y, folds="loo"),
        refit_losses(lambda rows: jr.fit(model, x[rows], y[rows]), x, y, np.arange(30)).mean(),
    )


def test_far_queries_are_right_or_flagged():
    x = np.arange(80.0)
    close(jr.fit(jr.LocalRegression(1.0), x, 2 * x + 1).predict([200.0, -60.0]), [401, -119])
    with pytest.warns(jr.ConvergenceWarning):
        predictions = jr.fit(jr.LocalRegression(2.0, kernel="uniform"), x, x).predict([200.0, 40.0])
    assert np.isnan(predictions[0]) and predictions[1] == pytest.approx(40)
