"""How well `tune` does: against random search on five block penalties, and on fresh rows with one per column."""

import time

import datasets
import numpy as np

import jaxreg as jr


def against_random_search():
    data = datasets.blocks()
    X, y, block = data["X"], data["y"], data["block"]

    def tune():
        return jr.tune(jr.Ridge(), X, y, params=("lam", "penalty_factor"), blocks=block)

    def trial(rng):
        return jr.cv_loss(jr.Ridge(1.0, penalty_factor=(10 ** rng.uniform(-3, 3, 5))[block]), X, y)

    rng = np.random.default_rng(0)
    tune(), trial(rng)  # both compile first
    start = time.perf_counter()
    tuned = tune()
    seconds, losses = time.perf_counter() - start, []
    while time.perf_counter() - start < 11 * seconds:
        losses.append(trial(rng))
    print(f"Five block penalties: tune reaches {tuned.loss:.4f} in {seconds:.2f} s ({len(tuned.history)} evaluations).")
    print(f"  Random search reaches {min(losses):.4f} in ten times as long ({len(losses)} trials).")


def on_fresh_rows(n=200, p=300, seeds=10):
    """The single lam is the best one for the fresh rows themselves, which no method could know."""
    errors = []
    for seed in range(seeds):
        rng = np.random.default_rng(seed)
        X = datasets.columns(rng, n + 5000, p, "ar", 0.5)
        y = X @ np.sign(datasets.sparse_truth(rng, p, 10)) + rng.normal(size=len(X))
        tuned = jr.tune(jr.Lasso(), X[:n], y[:n], params=("lam", "penalty_factor"))
        cv = jr.cross_validate(jr.Lasso(), X[:n], y[:n])
        single = ((cv.path.predict(X[n:]) - y[n:]) ** 2).mean(1)
        errors.append([((tuned.fit.predict(X[n:]) - y[n:]) ** 2).mean(), single.min(), single[cv.index_min]])
    tuned, best, chosen = np.mean(errors, 0)
    wins = sum(row[0] < row[1] for row in errors)
    print(f"One factor per column, {n} x {p}, {seeds} seeds, noise variance 1: test error {tuned:.3f}.")
    print(
        f"  The best single lam gives {best:.3f} (tune is {1 - tuned / best:.1%} lower; it wins on {wins} seeds), "
        f"and CV's {chosen:.3f}."
    )


if __name__ == "__main__":
    against_random_search()
    on_fresh_rows()
