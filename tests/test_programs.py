"""Programs on disk, size classes, and what a plain call promises beside its numbers."""

import itertools
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from helpers import close, problem, weights
from jax.experimental.compilation_cache import compilation_cache
from scipy import sparse

import jaxreg as jr
from jaxreg.core import programs, store
from jaxreg.engine import planning
from jaxreg.engine.arguments import Arguments
from jaxreg.engine.inputs import make_job
from jaxreg.models import spline
from jaxreg.solvers import choose
from jaxreg.solvers.working_set import Stage

X, y = problem(90, 7)


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    """`compiles(call)` counts the programs that a new process would compile for it."""
    monkeypatch.setenv("JAXREG_CACHE_DIR", str(tmp_path / "programs"))
    made, compile_ = [], programs._compile
    monkeypatch.setattr(programs, "_compile", lambda *arguments: made.append(1) or compile_(*arguments))

    def count(call):
        programs._program.cache_clear()
        made.clear()
        call()
        return len(made)

    # What JAX's own cache supplies is not stored.
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
    yield count
    jax.config.update("jax_enable_compilation_cache", True)
    compilation_cache.reset_cache()


def signal():
    close(jr.fused_signal([0.0, 0.0, 3.0, 3.0], 1.0), [0.5, 0.5, 2.5, 2.5])


def other_signal():
    close(jr.fused_signal([0.0, 3.0], 1.0), [1.0, 2.0])


def entries(tmp_path):
    return sorted((tmp_path / "programs").iterdir(), key=lambda entry: entry.stat().st_mtime_ns)


def in_new_process(code, folder, *arguments):
    prelude = "import sys, numpy as np, jax, jaxreg as jr; X = np.random.default_rng(0).normal(size=(60, 4))\n"
    environment = os.environ | {"JAXREG_CACHE_DIR": str(folder), "PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.Popen([sys.executable, "-c", prelude + code, *arguments], env=environment, stdout=subprocess.PIPE)


def test_a_stored_program_is_used_again_from_a_private_folder(compiles, tmp_path):
    assert (compiles(signal), compiles(signal)) == (1, 0)
    assert not any(path.stat().st_mode & 0o077 for path in [tmp_path / "programs", *entries(tmp_path)])


@pytest.mark.parametrize("fault", ["empty", "cut short", "one byte", "another entry", "unloadable"])
def test_a_faulty_entry_costs_one_compile(compiles, tmp_path, fault):
    compiles(other_signal), compiles(signal)
    other, entry = entries(tmp_path)
    content = entry.read_bytes()
    flipped = content[:999] + bytes([content[999] ^ 1]) + content[1000:]
    faults = {"empty": b"", "cut short": content[:-99], "one byte": flipped, "another entry": other.read_bytes()}
    entry.write_bytes(faults[fault]) if fault in faults else store.save(entry, ((b"", None, None), False, None, []))
    assert (compiles(signal), compiles(signal)) == (1, 0)


@pytest.mark.parametrize("shared", ["folder", "entry"])
def test_nothing_is_read_that_others_can_write(compiles, tmp_path, shared):
    compiles(signal)
    (tmp_path / "programs" if shared == "folder" else entries(tmp_path)[0]).chmod(0o770)
    assert compiles(signal) == 1


def test_a_folder_that_is_off_or_unusable_or_full_keeps_nothing(compiles, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    for folder in ("off", "file/programs"):
        monkeypatch.setenv("JAXREG_CACHE_DIR", folder)
        assert (compiles(signal), compiles(signal)) == (1, 1)

    def disk_is_full(*arguments):
        raise OSError("No space left on device")

    monkeypatch.setenv("JAXREG_CACHE_DIR", "programs")
    monkeypatch.setattr(store.os, "replace", disk_is_full)
    assert compiles(signal) == 1 and sorted(path.name for path in tmp_path.rglob("*")) == ["file", "programs"]


def test_the_size_limit_deletes_the_oldest_entries_and_nothing_else(compiles, monkeypatch, tmp_path):
    compiles(signal)
    (old,) = entries(tmp_path)
    (old.parent / "notes.txt").write_bytes(bytes(10**6))
    monkeypatch.setattr(store, "MAX_BYTES", 1.5 * old.stat().st_size)
    compiles(other_signal)
    assert not old.exists() and [entry.suffix for entry in entries(tmp_path)] == [".txt", ".jaxreg"]


def test_an_edit_to_the_package_compiles_again(compiles, monkeypatch):
    compiles(signal)
    monkeypatch.setattr(store, "_SOURCE", "edited")
    assert compiles(signal) == 1


def test_processes_share_a_folder_and_never_mask_an_edit_to_a_loss(tmp_path):
    code = """
def loss(y, prediction, weights):
    return float(sys.argv[1]) * (weights * (y - prediction) ** 2).sum()
print(jr.cv_loss(jr.Ridge(0.1), X, X[:, 0], loss=loss), jr.fit(jr.OLS(), X, 2 * X[:, 0]).coef[0])
"""
    at_once = [in_new_process(code, tmp_path, "1") for _ in range(2)]
    first, second = (np.array(process.communicate()[0].split(), float) for process in at_once)
    later = np.array(in_new_process(code, tmp_path, "3").communicate()[0].split(), float)
    close(second, first), close(later, [3 * first[0], 2])


def test_the_store_works_beside_the_cache_of_jax(tmp_path):
    code = """
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
print(*jr.fused_signal([0.0, 3.0], 1.0))
"""
    for store_name in ("first", "second", "second"):
        printed = in_new_process(code, tmp_path / store_name, tmp_path / "jax").communicate()[0]
        close(np.array(printed.split(), float), [1, 2])


def test_a_forked_worker_is_told_why_it_cannot_run(tmp_path):
    code = """
import os
jr.fused_signal(X[:, 0], 1.0)
if not os.fork():
    try:
        jr.fit(jr.OLS(), X, X[:, 0])
    except RuntimeError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""
    assert b'get_context("spawn")' in in_new_process(code, tmp_path).communicate()[0]


def test_a_bad_value_is_refused_before_anything_is_compiled(compiles):
    def refused():
        with pytest.raises(ValueError, match="row 3, column 4"):
            jr.cross_validate(jr.Lasso(), np.where(np.isin(X, X[3, 4]), np.nan, X), y)

    assert compiles(refused) == 0


@pytest.mark.parametrize(
    "call",
    [
        lambda X, y: jr.cross_validate(jr.Lasso(), X, y).best.predict(X),
        lambda X, y: jr.cross_validate(jr.PLS(), X, y).best.predict(X),
        lambda X, y: jr.fit(jr.OLS(), X, y).interval(X),
        lambda X, y: jr.fit(jr.BayesianRidge(), X, y),
        lambda X, y: jr.fit(jr.SmoothingSpline(0.1), X[:, 0], y).predict(X[:, 0]),
        lambda X, y: jr.tune(jr.Ridge(), X, y),
    ],
    ids=["lasso", "PLS", "OLS", "Bayesian", "spline", "tune"],
)
def test_nearby_shapes_share_their_programs(compiles, call):
    compiles(lambda: call(*problem(126, 15)))
    assert compiles(lambda: call(*problem(127, 16))) == 0


def test_another_loss_compiles_the_scoring_alone(compiles):
    compiles(lambda: jr.cross_validate(jr.Ridge(), X, y))
    assert compiles(lambda: jr.cross_validate(jr.Ridge(), X, y, loss="mae")) == 1


@pytest.mark.parametrize(
    "model, X",
    [
        (jr.Lasso(penalty_factor=np.arange(7.0), lower=np.full(7, -0.5)), X),
        (jr.Ridge(intercept=False), sparse.csr_array(X)),
        (jr.Lars(), X),
        (jr.PCR(), X),
        (jr.Stepwise(), X),
        (jr.OLS(), X),
        (jr.BayesianRidge(), X),
    ],
    ids=lambda value: type(value).__name__,
)
def test_padding_shows_in_no_result(monkeypatch, model, X):
    def sweep():
        return jr.cross_validate(model, X, y, weights=weights(90), folds=3, keep=("path", "predictions"))

    padded = sweep()
    monkeypatch.setattr(planning, "padded", lambda plan, *rest: plan)
    exact = sweep()
    assert jax.tree.map(np.shape, jax.tree.leaves(padded)) == jax.tree.map(np.shape, jax.tree.leaves(exact))
    for name in ("grid", "fold_loss", "predictions"):
        close(getattr(padded, name), getattr(exact, name))
    for name in ("coef", "df", "bic"):
        close(getattr(padded.path, name), getattr(exact.path, name))


def test_padding_leaves_the_grids_of_lars_as_they_are(monkeypatch):
    def grids():
        named, several = jr.path(jr.Lars(), X, y, grid={"lam": None}), jr.path(jr.Lars(), X, np.column_stack([y, y**2]))
        return named.grid["lam"], several.grid, jr.path(jr.Lars(kind="lar"), X, y, grid=17).grid

    padded = grids()
    monkeypatch.setattr(planning, "padded", lambda plan, *rest: plan)
    for ours, exact in zip(padded, grids()):
        close(ours, exact)


def planned(model, X, **options):
    arguments = Arguments(X, np.arange(X.shape[0], dtype=float), *[None] * 6, **options)
    return make_job(model, arguments)[0].plan


def test_padding_keeps_the_exact_degrees_of_freedom_of_a_local_fit(monkeypatch):
    X, y = problem(1400, 3)

    def width():
        return np.diff(jr.fit(jr.Loess(0.02), X[:, 0], y).interval([0.0]))

    padded = width()
    monkeypatch.setattr(planning, "padded", lambda plan, *rest: plan)
    close(padded, width(), 1e-9)


@pytest.mark.parametrize("n", [2100, 5000])
def test_padding_keeps_the_fine_search_of_a_spline(n):
    assert n < planned(jr.SmoothingSpline(), np.linspace(0, 1, n)).n <= spline._MOST_ROWS_FOR_FINE_SEARCH


def test_no_two_arrays_of_a_result_share_memory():
    arrays = jax.tree.leaves(jr.cross_validate(jr.Ridge(penalty_factor=np.ones(7)), X, y))
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations(arrays, 2))


def test_a_working_set_that_is_outgrown_gets_a_second_try(monkeypatch):
    X, y = problem(70, 400)
    expected = jr.path(jr.Lasso(), X, y, grid=[0.3, 0.01], tol=1e-9)
    tiny = Stage(8, jr.solvers.ActiveSet(), growth=1.0, spare=1)
    monkeypatch.setattr(choose, "_schedule", choose._schedule.__wrapped__)
    monkeypatch.setattr(choose, "_pivoting_stages", lambda *_, **__: [tiny, tiny._replace(capacity=99, reserve=True)])
    close(jr.path(jr.Lasso(), X, y, grid=[0.3, 0.01], tol=1e-9).coef, expected.coef)


def test_a_plain_call_works_under_strict_promotion():
    expected = jr.cross_validate(jr.Lasso(), X, y).best.predict(X)
    programs._program.cache_clear()
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        close(jr.cross_validate(jr.Lasso(), X.astype(np.float32), y.astype(np.float32)).best.predict(X), expected, 1e-4)


def test_a_plain_call_keeps_the_default_device_and_precision(tmp_path):
    code = """
jax.config.update("jax_num_cpu_devices", 2)
for device in 2 * jax.devices():
    jr.core.programs._program.cache_clear()
    with jax.default_device(device), jax.enable_x64(True):
        coef = jr.fit(jr.OLS(), jax.numpy.asarray(X), X[:, 0]).coef
    print(coef.device.id, coef.dtype)
"""
    assert in_new_process(code, tmp_path).communicate()[0].split() == 2 * [b"0", b"float64", b"1", b"float64"]


@pytest.mark.parametrize(
    "model, X",
    [
        (jr.OLS(), X),
        (jr.OLS(), np.column_stack([X, np.arange(90) == 5])),
        (jr.Ridge(standardize=False), X),
        (jr.SmoothingSpline(), X[:, 0]),
    ],
    ids=["OLS", "a row of leverage 1", "ridge", "spline"],
)
def test_leave_one_out_by_leverage_equals_refitting(model, X):
    grid = None if isinstance(model, jr.OLS) else [1.0, 0.01]
    quick, refitted = (jr.cross_validate(model, X, y, grid=grid, folds=folds) for folds in ("loo", np.arange(90)))
    close(quick.fold_loss, refitted.fold_loss)


@pytest.mark.parametrize(
    "model, rows, options, message",
    [
        (jr.LocalRegression(), 10**6, {}, "would take hours"),
        (jr.Loess(), 100, {"grid": 10**9}, "at most 1,000,000"),
        (jr.ElasticNet(), 100, {"grid": {"lam": 10**4, "l1_ratio": np.linspace(0, 1, 10**3)}}, "at most 1,000,000"),
        (jr.Lasso(), 10**5, {"folds": "loo"}, "too many to finish"),
    ],
)
def test_a_job_too_large_to_finish_is_refused(model, rows, options, message):
    with pytest.raises(ValueError, match=message):
        jr.cross_validate(model, np.arange(rows) / rows, np.ones(rows), **options)


def test_a_job_is_refused_for_its_own_size_and_not_for_a_size_class():
    n = 140_000
    assert planned(jr.Loess(), np.linspace(0, 1, n), sweeps=True, validates=True, folds=10).n < 1.1 * n
    X = sparse.random(1100, 1100, 0.01, "csr", random_state=0)
    assert not jr.Ridge(df=5).iterates(planned(jr.Ridge(df=5), X))
