"""Seeded data for the benchmarks, as dicts of arrays."""

import numpy as np

FOLDS, POINTS = 10, 100


def columns(rng, n, p, kind, rho):
    """Standardised columns: "ar" has AR(1) correlation, "equal" one common factor, "factor" five."""
    X = rng.normal(size=(n, p))
    if kind == "ar":
        X = X.T.copy()
        for j in range(1, p):
            X[j] = rho * X[j - 1] + np.sqrt(1 - rho**2) * X[j]
        X = X.T.copy()
    else:
        loadings = np.ones((1, p)) if kind == "equal" else rng.normal(size=(5, p)) / np.sqrt(5)
        X = np.sqrt(1 - rho) * X + np.sqrt(rho) * rng.normal(size=(n, len(loadings))) @ loadings
    X -= X.mean(0)
    X /= X.std(0)
    return X


def sparse_truth(rng, p, count=30):
    coef = np.zeros(p)
    coef[rng.choice(p, min(count, p // 4), replace=False)] = rng.normal(size=min(count, p // 4))
    return coef


def regression(n, p, kind="ar", rho=0.5, family="gaussian", group=1, dtype="float64"):
    """Up to 30 true coefficients, shuffled folds, and a grid that ends at 1e-3 of its top (1e-2 unless n > p)."""
    rng = np.random.default_rng(0)
    X = columns(rng, n, p, kind, rho)
    signal = X @ np.repeat(sparse_truth(rng, p // group, 30 // group), group)
    eta, data = signal / signal.std(), {}
    if family == "gaussian":
        y = signal + rng.normal(size=n) * signal.std() / 2
    elif family == "binomial":
        y = 1.0 * (2 * eta + rng.logistic(size=n) > 0)
    elif family == "poisson":
        y = 1.0 * rng.poisson(np.exp(0.5 + 0.7 * eta))
    else:
        time, censored = rng.exponential(np.exp(-eta)), rng.exponential(3, n)
        y, data["event"] = np.minimum(time, censored), 1.0 * (time <= censored)
    residual = y - y.mean() if family != "cox" else cox_residual(y, data["event"], np.zeros((1, n)))[0]
    top = np.sqrt(((residual @ X / n).reshape(-1, group) ** 2).mean(1)).max()
    grid = top * np.geomspace(1, 1e-3 if n > p else 1e-2, POINTS)
    return data | {
        "X": X.astype(dtype),
        "y": y.astype(dtype),
        "grid": grid,
        "fold": rng.permutation(n) % FOLDS,
    }


def correlated(n, p, outputs=0):
    """Columns with an AR(1) correlation of 0.95, and a grid for the lasso or for so many outputs together."""
    data, rng = regression(n, p, rho=0.95), np.random.default_rng(1)
    if not outputs:
        return data
    signal = data["X"] @ ((sparse_truth(rng, p) != 0)[:, None] * rng.normal(size=(p, outputs)))
    y = signal + rng.normal(size=signal.shape) * signal.std() / 2
    top = np.linalg.norm(data["X"].T @ (y - y.mean(0)) / n, axis=1).max()
    return data | {"y": y, "grid": data["grid"] * top / data["grid"][0]}


def cox_residual(time, event, eta):
    order = np.argsort(-time)
    risk = np.exp(eta[:, order])
    hazard = np.cumsum((event[order] / np.cumsum(risk, 1))[:, ::-1], 1)[:, ::-1]
    return (event[order] - risk * hazard)[:, np.argsort(order)]


def mean_mcp_objective(data, coef, gamma=3):
    lam, size = data["grid"][:, None], np.minimum(abs(coef), gamma * data["grid"][:, None])
    squares = (data["y"] - data["y"].mean() - coef @ data["X"].T) ** 2
    return np.mean(squares.mean(1) / 2 + (lam * size - size**2 / (2 * gamma)).sum(1))


def violation(data, answer, family="gaussian", group=1):
    """The largest optimality violation on the all-rows path, as a share of the largest lam.

    `answer` has a row for each lam that was solved: lam, the intercept, then the coefficients.
    """
    X, y, answer = data["X"].astype(float, copy=False), data["y"], answer.astype(float)
    lam, coef = answer[:, :1, None], answer[:, 2:]
    eta = coef @ X.T + answer[:, 1:2]
    if family == "cox":
        residual = cox_residual(y, data["event"], eta)
    else:
        residual = y - {
            "gaussian": lambda e: e,
            "poisson": np.exp,
            "binomial": lambda e: 1 / (1 + np.exp(-e)),
        }[family](eta)
    pull, coef = (residual @ X / len(y)).reshape(len(coef), -1, group), coef.reshape(len(coef), -1, group)
    size, reach, limit = (np.linalg.norm(a, axis=-1, keepdims=True) for a in (coef, pull, lam * np.ones(group)))
    excess = np.where(
        size > 0, pull - limit * coef / (size + 1e-300), pull * np.maximum(1 - limit / (reach + 1e-300), 0)
    )
    return np.abs(excess).max() / data["grid"][0]


def additive(n, p, family):
    """Skewed and even columns, whose effects are in turn wavy, bent, straight and absent."""
    rng = np.random.default_rng(0)
    scores = 0.8 * rng.normal(size=(n, p)) + 0.6 * rng.normal(size=(n, 1))
    X = np.where(np.arange(p) % 3 == 2, np.exp(scores / 2), np.tanh(scores / 2))
    effects = (lambda x: np.sin(5 * x), lambda x: 2 * x**2, lambda x: x / 2, np.zeros_like)
    eta = sum(effects[j % 4](X[:, j]) for j in range(p))
    noisy = eta - eta.mean() + rng.logistic(size=n)
    return {"X": X, "y": noisy if family == "gaussian" else 1.0 * (noisy > 0)}


def curve(n, even=False):
    rng = np.random.default_rng(0)
    x = np.linspace(0, 10, n) if even else rng.uniform(0, 10, n)
    return {"x": x, "y": np.sin(x) + 0.3 * np.sin(4 * x) + 0.3 * rng.normal(size=n)}


def steps(n):
    rng = np.random.default_rng(0)
    return {"y": np.repeat(rng.normal(size=n // 200), 200) + 0.5 * rng.normal(size=n)}


def many_targets(n, p, targets):
    rng = np.random.default_rng(0)
    X = columns(rng, n, p, "ar", 0.5)
    y = X @ (rng.normal(size=(p, targets)) * rng.uniform(0, 1, targets) / np.sqrt(p)) + rng.normal(size=(n, targets))
    return {"X": X, "y": y, "grid": np.geomspace(100, 1e-3, 20), "fold": np.arange(n) * 5 // n}


def genotypes(n, p):
    rng = np.random.default_rng(0)
    limit = rng.integers(13, 128, p, dtype=np.uint8)
    X = sum((rng.integers(0, 256, (n, p), dtype=np.uint8) < limit).view(np.int8) for _ in range(2))
    signal = X[:, :30] @ rng.normal(size=30)
    y = signal + rng.normal(size=n) * signal.std() / 2
    top = np.abs((y - y.mean()) @ (X[:, :30] / X[:, :30].std(0))).max() / n
    return {"X": X, "y": y, "grid": top * np.geomspace(1, 0.05, POINTS), "fold": rng.permutation(n) % FOLDS}


def sparse(n, p, density):
    """The parts of a CSC matrix, and a grid that ends at 0.02 of its top."""
    rng = np.random.default_rng(0)
    cells = np.unique(rng.integers(0, n * p, int(n * p * density)))
    column, row = np.divmod(cells, n)
    values = rng.normal(size=len(cells))
    signal = np.bincount(row, values * sparse_truth(rng, p, 300)[column], n)
    y = signal + rng.normal(size=n) * signal.std() / 2
    return _sparse_job(rng, values, row, column, p, y, 0.02)


def _sparse_job(rng, values, row, column, p, y, end):
    n = len(y)
    sd = np.sqrt(np.bincount(column, values**2, p) / n - (np.bincount(column, values, p) / n) ** 2)
    top = np.abs(np.bincount(column, values * (y - y.mean())[row], p)[sd > 0] / n / sd[sd > 0]).max()
    start = np.searchsorted(column, np.arange(p + 1)).astype(np.int32)
    parts = {"values": values, "row": row.astype(np.int32), "start": start}
    return parts | {"y": y, "grid": top * np.geomspace(1, end, POINTS), "fold": rng.permutation(n) % FOLDS}


def words(n, p, length=80):
    """Log counts of words that follow Zipf's law, as the parts of a CSC matrix, and a binary label."""
    rng = np.random.default_rng(0)
    word = (p ** rng.random((n, length))).astype(int) - 1
    cells, counts = np.unique(word * n + np.arange(n)[:, None], return_counts=True)
    (column, row), values = np.divmod(cells, n), np.log1p(counts)
    signal = np.bincount(row, values * np.pad(sparse_truth(rng, 2000, 100), (0, p - 2000))[column], n)
    y = 1.0 * (2 * (signal - signal.mean()) / signal.std() + rng.logistic(size=n) > 0)
    return _sparse_job(rng, values, row, column, p, y, 0.01)


def blocks(n=600, p=300):
    """Five blocks of columns whose coefficients differ widely in size."""
    rng = np.random.default_rng(0)
    X, block = columns(rng, n, p, "ar", 0.5), np.arange(p) * 5 // p
    y = X @ (rng.normal(size=p) * np.array([1, 0.3, 0.1, 0.03, 0])[block]) + 2 * rng.normal(size=n)
    return {"X": X, "y": y, "block": block}
