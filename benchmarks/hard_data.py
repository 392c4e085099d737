"""Ill-conditioned data as dicts of arrays: seeded imitations of real kinds, and real sets from a folder."""

import numpy as np
from datasets import FOLDS, columns


def _with_folds(rng, X, y, **more):
    return {"X": X.astype(float), "y": y.astype(float), "fold": rng.permutation(len(y)) % FOLDS, **more}


def _signal(rng, X, count):
    """Of unit sd, from so many columns."""
    chosen = X[:, rng.choice(np.flatnonzero(X.std(0) > 0), count, replace=False)]
    signal = (chosen - chosen.mean(0)) / chosen.std(0) @ rng.normal(size=count)
    return signal / signal.std()


def spectra(n, p):
    """Mixtures of twelve broad peaks on a drifting baseline. y is the amount of a faint one."""
    rng = np.random.default_rng(0)
    peaks = np.exp(-(((np.linspace(0, 1, p) - rng.uniform(size=(12, 1))) / rng.uniform(0.05, 0.3, (12, 1))) ** 2))
    amounts = rng.normal(size=(n, 12))
    X = amounts * 0.7 ** np.arange(12) @ peaks + rng.normal(size=(n, 1)) + 1e-3 * rng.normal(size=(n, p))
    return _with_folds(rng, X, amounts[:, 4] + 0.1 * rng.normal(size=n))


def fingerprints(n, p):
    """Molecules hold a few of many fragments, and each bit is set by one or two of those. Many bits repeat."""
    rng = np.random.default_rng(0)
    fragments = rng.random((n, p // 4)) < rng.beta(0.5, 4, p // 4)
    first, second = rng.integers(0, p // 4, (2, p))
    X = fragments[:, first] | (fragments[:, second] & (rng.random(p) < 0.5))
    return _with_folds(rng, X, _signal(rng, X, 20) + 0.7 * rng.normal(size=n))


def linked_genotypes(n, p):
    """Each chromosome is a mosaic of eight founders', so neighbouring markers are nearly equal."""
    rng = np.random.default_rng(0)
    founders = rng.random((8, p)) < rng.uniform(0.2, 0.8, p)
    switches = (rng.random((2, n, p)) < 0.02) * rng.integers(1, 8, (2, n, p))
    source = (rng.integers(0, 8, (2, n, 1)) + np.cumsum(switches, -1)) % 8
    X = founders[source, np.arange(p)].sum(0)
    return _with_folds(rng, X, _signal(rng, X, p // 10) + rng.normal(size=n))


def rare_events(n):
    """Eight factors with rare levels, as full sets of dummies, and an event in about one row in fifty."""
    rng = np.random.default_rng(0)
    shares = 1 / np.arange(1, 11) ** 2
    X = np.hstack([np.eye(10)[rng.choice(10, n, p=shares / shares.sum())] for _ in range(8)])
    return _with_folds(rng, X, 0.7 * _signal(rng, X, 10) + rng.logistic(size=n) > 4)


def unequal_classes(n, p):
    """Five overlapping classes on correlated columns. Each is about half as common as the one before."""
    rng = np.random.default_rng(0)
    X = columns(rng, n, p, "ar", 0.8)
    scores = np.column_stack([_signal(rng, X, 5) - 0.8 * k for k in range(5)])
    return _with_folds(rng, X, (scores + rng.gumbel(size=scores.shape)).argmax(1))


def survival_with_interactions(n):
    """Nine covariates, among them age and calendar year, with all their products."""
    rng = np.random.default_rng(0)
    base = np.column_stack(
        [rng.normal(60, 10, n), rng.integers(1990, 2010, n), rng.lognormal(size=(n, 3)), rng.random((n, 4)) < 0.3]
    )
    first, second = np.triu_indices(9, 1)
    X = np.column_stack([base, base[:, first] * base[:, second]])
    time, censored = rng.exponential(np.exp(-0.7 * _signal(rng, X, 6))), rng.exponential(2, n)
    return _with_folds(rng, X, np.ceil(365 * np.minimum(time, censored)), event=1.0 * (time <= censored))


def stratified_survival(n, p, strata):
    """Correlated columns, a baseline for each stratum, and times in whole days."""
    rng = np.random.default_rng(0)
    X, stratum = columns(rng, n, p, "ar", 0.5), rng.integers(0, strata, n)
    time = rng.exponential(np.exp(rng.normal(size=strata)[stratum] - 0.7 * _signal(rng, X, 8)))
    censored = rng.exponential(2, n)
    days = np.ceil(365 * np.minimum(time, censored))
    return _with_folds(rng, X, days, event=1.0 * (time <= censored), stratum=1.0 * stratum)


def insurance(n, claim_share):
    """Six rating factors with rare levels, and ten correlated numbers with their squares. y is the amount paid."""
    rng = np.random.default_rng(0)
    shares, numbers = 1 / np.arange(1, 12), np.exp(0.3 * columns(rng, n, 10, "ar", 0.7))
    dummies = [np.eye(11)[rng.choice(11, n, p=shares / shares.sum()), 1:] for _ in range(6)]
    X = np.hstack([*dummies, numbers, numbers**2])
    return _with_folds(rng, X, rng.gamma(2, np.exp(6 + 0.5 * _signal(rng, X, 15))) * (rng.random(n) < claim_share))


def family_of(file):
    with np.load(file) as stored:
        return str(stored["family"])


def real(file):
    """An `.npz` of `X` (or CSR `data`, `indices`, `indptr` and `shape`), `y` and `family`.

    It may also hold `fold`, `event` and `offset`.
    """
    with np.load(file) as stored:
        data = {name: stored[name].astype(float) for name in ("X", "y", "event", "offset") if name in stored}
        rng = np.random.default_rng(0)
        data["fold"] = stored["fold"] if "fold" in stored else rng.permutation(len(data["y"])) % FOLDS
        if "X" in data:
            return data
        from scipy import sparse

        X = sparse.csr_array(
            (stored["data"].astype(float), stored["indices"], stored["indptr"]), stored["shape"]
        ).tocsc()
    return data | {"values": X.data, "row": X.indices, "start": X.indptr}
