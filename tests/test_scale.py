import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest
from helpers import close, problem, weights
from scipy import sparse

import jaxreg as jr

SHARDED = Path(__file__).with_name("sharded.py")


def same_sweep(model, X, dense, y, **options):
    options = {"grid": 5, "folds": 3, "tol": 1e-10} | options
    ours, expected = jr.cross_validate(model, X, y, **options), jr.cross_validate(model, dense, y, **options)
    close(ours.fold_loss, expected.fold_loss)
    close(ours.best.predict(X), expected.best.predict(dense))


@pytest.mark.parametrize(
    "model, shape", [(jr.ElasticNet(), (80, 400)), (jr.Ridge(), (300, 12))], ids=["wide net", "tall ridge"]
)
def test_sparse_equals_dense(model, shape):
    X, y = problem(*shape)
    X *= np.random.default_rng(0).random(shape) < np.linspace(1, 0, shape[1]) ** 4
    X[:, 0] += 1.7e9
    same_sweep(model, sparse.csr_array(X), X, y, weights=weights(len(y)) * (np.arange(len(y)) > 0))


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_sparse_sweep_is_optimal_as_its_working_set_outgrows_the_small_one(family):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 2100)) * (rng.random((400, 2100)) < np.linspace(0.5, 0.2, 2100) ** 2)
    y = 1.0 * (X[:, :5].sum(1) + rng.normal(size=400) > 0)
    path = jr.cross_validate(jr.Lasso(family=family), sparse.csc_array(X), y, grid=12, folds=3).path
    pull, lam = (y - path.predict(X)) @ X / X.std(0) / 400, path.grid[:, None]
    excess = np.where(path.coef != 0, abs(pull - lam * np.sign(path.coef)), abs(pull) - lam)
    assert path.df[1] < 2100 // 16 < path.df[-1] and excess.max() < 1e-4 * path.grid[0]


@pytest.mark.parametrize("model", [jr.Ridge(penalty_factor=np.arange(60_001) > 1), jr.PCR()], ids=["ridge", "PCR"])
def test_closed_forms_on_wide_genotypes_equal_floats(model):
    rng = np.random.default_rng(0)
    X = rng.binomial(2, 0.3, (80, 60_001)).astype(np.int8)
    X[1] = X[0]
    same_sweep(model, X, X.astype(float), X[:, :9].sum(1, keepdims=True) + rng.normal(size=(80, 8)))


def test_ridge_on_a_large_sparse_matrix_solves_the_normal_equations():
    X = sparse.random_array((2100, 30_000), density=1e-3, rng=0).tocsr()
    y = np.random.default_rng(0).normal(size=2100)
    path = jr.path(jr.Ridge(standardize=False), X, y, grid=[0.1, 0.01], tol=1e-10)
    close((y - path.predict(X)) @ X / 2100, path.grid[:, None] * path.coef)
    with pytest.raises(ValueError, match="needs df"):
        path.select("gcv")


@pytest.mark.parametrize(
    "model, dtype, growth",
    [(jr.Lasso(), np.float64, 1e3), (jr.Lasso(), np.float32, 10), (jr.Ridge(), np.float32, 1e3)],
    ids=["lasso", "float32 lasso", "ridge"],
)
def test_later_rows_leave_earlier_windows_exactly_as_they_were(model, dtype, growth):
    X, y = (a.astype(dtype) for a in problem(600, 60))
    wild = np.where(np.arange(600) < 300, 1, growth).astype(dtype)
    options = {"grid": [0.3, 0.1, 0.03], "folds": jr.folds.walk_forward(np.arange(600), 5, gap=3)}
    before, after = (jr.cross_validate(model, X * scale[:, None], y * scale, **options) for scale in (wild**0, wild))
    assert (before.fold_loss[:2] == after.fold_loss[:2]).all() and (before.fold_loss[2:] < after.fold_loss[2:]).all()


def test_predictions_on_many_rows_match_the_coefficients():
    X, y = problem(9001, 70)
    Y, offset = np.column_stack([y, -y]), np.linspace(0, 1, len(y))
    path = jr.path(jr.Ridge(), X, Y, grid=3, offset=offset)
    expected = X @ path.coef + path.intercept[:, None] + offset[:, None]
    close(path.predict(X, offset=offset), expected)
    close(path[1].predict(X, offset=offset), expected[1])


def test_genotypes_with_free_covariates_equal_floats():
    rng = np.random.default_rng(0)
    X = rng.binomial(2, 0.3, (120, 10_001)).astype(np.int8)
    model = jr.Lasso(family="binomial", penalty_factor=np.arange(10_001) > 1)
    same_sweep(model, X, X.astype(float), X[:, 5] + X[:, 0] + rng.normal(size=120) > 1, grid=[0.2, 0.1])


def test_chunks_do_not_change_results_and_too_little_memory_is_refused():
    X, y = problem(400, 30)
    Y = y[:, None] + np.random.default_rng(0).normal(size=(400, 5))
    options = {"grid": 7, "folds": 5, "tol": 1e-10, "keep": ("path", "predictions")}
    whole, cut = (jr.cross_validate(jr.Lasso(), X, Y, max_memory=limit, **options) for limit in (None, "350kB"))
    close(cut.fold_loss, whole.fold_loss)
    close(cut.predictions, whole.predictions)
    close(cut.path.coef, whole.path.coef)
    with pytest.raises(jr.MemoryLimitError, match=r"needs at least 0\.\d MB"):
        jr.cross_validate(jr.Lasso(), X, Y, max_memory=1000, **options)


@pytest.mark.skipif(threading.current_thread() is not threading.main_thread(), reason="signals reach the main thread")
def test_a_call_that_turns_out_slow_shows_progress_and_stops_on_ctrl_c(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    X = np.random.default_rng(0).uniform(1, 3, (600, 1)) ** np.linspace(1, 10, 100)
    model, options = jr.Lasso(), {"grid": np.geomspace(1e-7, 1e-9, 100), "solver": jr.solvers.FISTA(precise=False)}
    with contextlib.suppress(jr.ConvergenceError), warnings.catch_warnings(action="ignore"):
        jr.cross_validate(model, X, np.sin(9 * X[:, 0]), max_steps=1, **options)  # to compile
    interrupt, threads = threading.Timer(3, os.kill, (os.getpid(), signal.SIGINT)), threading.active_count()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    interrupt.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            jr.cross_validate(model, X, np.sin(9 * X[:, 0]), max_steps=10**9, **options)
    finally:
        interrupt.cancel()
        interrupt.join()
        signal.signal(signal.SIGINT, handler)
    assert "jaxreg |" in capsys.readouterr().err and threading.active_count() == threads
    close(jr.fused_signal([0.0, 3.0], 1.0), [1.0, 2.0])  # this would wait for minutes if the sweep went on


def devices(count):
    return os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(count)}


@pytest.mark.parametrize("axes", ["Auto", "Explicit"])
def test_four_devices(axes):
    subprocess.run([sys.executable, SHARDED, axes], env=devices(4), check=True)


def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    processes = [
        subprocess.Popen([sys.executable, SHARDED, "Explicit", address, str(rank)], env=devices(1)) for rank in range(2)
    ]
    try:
        assert [process.wait(150) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
