import numpy as np


def close(actual, expected, tol=1e-6):
    """Same shape, finite, and within `tol` of the largest expected magnitude."""
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    assert actual.shape == expected.shape
    assert np.isfinite(actual).all()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tol * (np.abs(expected).max() or 1))


def problem(n=60, p=8, seed=0, correlation=0.3, family="gaussian"):
    rng = np.random.default_rng(seed)
    X = (1 - correlation) ** 0.5 * rng.normal(size=(n, p)) + correlation**0.5 * rng.normal(size=(n, 1))
    eta = X[:, :3] @ [1.5, -1.0, 0.5]
    y = {
        "gaussian": lambda: 1 + eta + rng.normal(size=n),
        "binomial": lambda: 1.0 * (eta + rng.logistic(size=n) > 0),
        "poisson": lambda: 1.0 * rng.poisson(np.exp(0.4 * eta)),
        "cox": lambda: np.ceil(20 * rng.exponential(np.exp(-0.5 * eta))),
    }[family]()
    return X * rng.uniform(0.5, 2, p) + rng.normal(size=p), y


def weights(n, seed=1):
    return np.random.default_rng(seed).uniform(0.3, 2, n)


def curve(n=80, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 6, n)
    return x, np.sin(x) + 0.3 * rng.normal(size=n)


def standardised(fit, X, y, w=None):
    """Coefficients of columns of unit sd, and the loss's negative gradient in them, for a canonical link."""
    w = np.ones(len(y)) / len(y) if w is None else w / w.sum()
    centred = X - w @ X
    sd = np.sqrt(w @ centred**2)
    return fit.coef * sd, (w * (y - fit.predict(X))) @ centred / sd


def net_violation(fit, X, y, lam, l1_ratio=1.0, factor=1.0, w=None):
    coef, pull = standardised(fit, X, y, w)
    l1, pull = lam * l1_ratio * factor, pull - lam * (1 - l1_ratio) * factor * coef
    return np.where(coef != 0, np.abs(pull - l1 * np.sign(coef)), np.maximum(np.abs(pull) - l1, 0)).max(-1)


def refit_losses(fit_rows, X, y, labels):
    """Held-out squared error by fold; `fit_rows(mask)` fits those rows alone."""
    return np.array(
        [np.mean((y[labels == k] - fit_rows(labels != k).predict(X[labels == k])) ** 2) for k in np.unique(labels)]
    )


def slope(function, at, step=1e-5):
    return (function(at + step) - function(at - step)) / (2 * step)


def spectra(n=120, p=50, seed=0):
    """Smooth curves on a shared baseline, whose correlation matrix has a condition number near 1e9."""
    rng = np.random.default_rng(seed)
    peaks = np.exp(-(((np.linspace(0, 1, p) - rng.uniform(size=(10, 1))) / rng.uniform(0.05, 0.3, (10, 1))) ** 2))
    X = (rng.normal(size=(n, 10)) * 0.6 ** np.arange(10)) @ peaks + 3 * rng.normal(size=(n, 1))
    X += 1e-3 * rng.normal(size=(n, p))
    signal = X[:, p // 5] - 2 * X[:, p // 4] + X[:, p // 3]
    return X, signal / signal.std() + 0.05 * rng.normal(size=n)


def within_sweep_tolerance(path, X, y, l1_ratio=1.0):
    X, y, lam = (np.asarray(a, float) for a in (X, y, path.grid))
    tolerance = np.minimum(1e-4 * lam[0] * l1_ratio, 1e-2 * lam)
    return net_violation(path, X, y, lam[:, None], l1_ratio) <= tolerance
