"""An accelerator's schedule, which these tests force on whatever device they run on."""

import re
from typing import NamedTuple

import jax
import numpy as np
import pytest
from helpers import close, curve, net_violation, problem, spectra, within_sweep_tolerance
from models import MODELS, data
from scipy import sparse

import jaxreg as jr
from jaxreg.core import device, memory
from jaxreg.core.boundary import Boundary
from jaxreg.data import centring

SWEEP_AGREEMENT = 2e-3
FURTHER_MODELS = [
    jr.Lasso(0.05, family="binomial"),
    jr.ElasticNet(0.1),
    jr.MultiTaskLasso(0.1),
    jr.RelaxedLasso(0.1, gamma=0.5),
    jr.MCP(0.1),
    jr.SCAD(0.1),
    jr.GLM("poisson"),
    jr.BestSubset(3),
]
EACH_MODEL = pytest.mark.parametrize("model", MODELS + FURTHER_MODELS, ids=repr)


class Card(NamedTuple):
    """Stands in for a JAX device of 8 GB."""

    platform: str
    device_kind: str

    def memory_stats(self):
        return {"bytes_limit": 8e9, "bytes_in_use": 1e9}


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.setenv("JAXREG_SCHEDULE", "accelerator")


@pytest.fixture
def on_both(monkeypatch):
    """The result of a call on the accelerator's schedule, and on a CPU's."""

    def run(call):
        with jax.default_device("cpu"):
            expected = call()
        monkeypatch.setenv("JAXREG_SCHEDULE", "accelerator")
        return call(), expected

    return run


@pytest.fixture
def program_bytes(monkeypatch, accelerator):
    """What the compiler says that each new program needs."""
    sizes, compile_program = [], jax.stages.Lowered.compile

    def measured(*arguments):
        program = compile_program(*arguments)
        own = program.memory_analysis()
        total = own.argument_size_in_bytes + own.temp_size_in_bytes + own.output_size_in_bytes
        sizes.append(total - own.alias_size_in_bytes)
        return program

    monkeypatch.setenv("JAXREG_CACHE_DIR", "off")
    monkeypatch.setattr(jax.stages.Lowered, "compile", measured)
    return sizes


def rough_products(function, *arguments):
    traced = jax.jit(function).trace(*arguments)
    text = "\n".join(traced.lower(lowering_platforms=(platform,)).as_text() for platform in ("cuda", "tpu"))
    assert "callback" not in text
    products = [line for line in text.splitlines() if "dot_general" in line and re.search(r"xf\d+>", line)]
    return [line for line in products if "HIGHEST, HIGHEST" not in line]


@EACH_MODEL
@pytest.mark.parametrize("double", [False, True], ids=["float32", "float64"])
def test_lowers_at_full_precision(model, double, accelerator):
    def everything(X, y):
        cv = jr.cross_validate(model, X, y, folds=3)
        return cv, cv.best.predict(X), jax.grad(lambda X: jr.fit(model, X, y).predict(X).sum())(X)

    with jax.enable_x64(double):
        assert not rough_products(everything, *data(model))


@pytest.mark.parametrize("shape, family", [((400, 60), "gaussian"), ((50, 2000), "gaussian"), ((2000, 60), "binomial")])
def test_each_form_of_the_solver_lowers_at_full_precision(shape, family, accelerator):
    assert not rough_products(
        lambda X, y: jr.cross_validate(jr.Lasso(family=family), X, y), *problem(*shape, family=family)
    )
    assert rough_products(lambda X: X.T @ X, np.ones(shape))


@EACH_MODEL
def test_gives_the_answer_of_a_cpu(model, on_both):
    X, y = data(model)
    forced, expected = on_both(lambda: jr.cross_validate(model, X, y, folds=3))
    close(forced.mean, expected.mean, SWEEP_AGREEMENT)
    close(forced.best_1se.predict(X), expected.best_1se.predict(X), 1e-5)


@EACH_MODEL
def test_stays_within_max_memory(model, program_bytes):
    X, y = data(model, 4000)
    jr.cross_validate(model, X, y, max_memory="40MB")
    assert 0 < max(program_bytes) <= 40e6


@pytest.mark.parametrize(
    "X, family",
    [
        (problem(200, 3000)[0], "gaussian"),
        (problem(3000, 100)[0], "binomial"),
        (sparse.random_array((2000, 3000), density=0.01, rng=0), "binomial"),
    ],
    ids=["wide", "tall", "sparse"],
)
def test_a_large_lasso_stays_within_max_memory(X, family, program_bytes):
    y = X @ np.random.default_rng(0).normal(size=X.shape[1])
    jr.cross_validate(jr.Lasso(family=family), X, y > np.median(y), grid=np.geomspace(0.1, 0.02, 30), max_memory="80MB")
    assert 0 < max(program_bytes) <= 80e6


def test_a_wide_ill_conditioned_path_is_optimal(accelerator):
    X, y = spectra(320, 1200)
    assert within_sweep_tolerance(jr.path(jr.Lasso(), X, y, grid=30), X, y).all()


def test_a_sparse_matrix_with_rows_of_any_length_gives_the_dense_answer(accelerator):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 200)) * (rng.random((1500, 200)) < 1 / np.arange(1, 201))
    X[5], y = 0, X[:, :3].sum(1) + rng.normal(size=1500)
    fit = jr.fit(jr.Lasso(0.02), sparse.csr_array(X), y)
    close(fit.predict(sparse.csr_array(X)), fit.intercept + X @ fit.coef, 1e-12)
    assert net_violation(fit, X, y, 0.02) < 1e-9


@pytest.mark.parametrize("gaps", ["tied", "uneven"])
def test_the_spline_by_associative_scan_is_the_sequential_one(gaps, on_both):
    rng = np.random.default_rng(0)
    x = np.cumsum(rng.exponential(size=700) * (rng.random(700) < 0.3) if gaps == "tied" else rng.lognormal(0, 3, 700))
    y, weights = np.sin(np.arange(700) / 50) + rng.normal(size=700), rng.integers(0, 3, 700)
    forced, expected = on_both(lambda: jr.path(jr.SmoothingSpline(), x, y, weights=weights, grid=[1e-20, 1, 1e12]))
    close(forced.leverage, expected.leverage, 1e-9)
    close(forced.gcv, expected.gcv, 1e-8)


def test_the_spline_by_associative_scan_has_the_same_gradient(on_both, x64):
    x, y = curve(60)

    def loss(lam, x):
        return jr.cv_loss(jr.SmoothingSpline(lam), x, y, folds=3)

    for forced, expected in zip(*on_both(lambda: jax.grad(loss, (0, 1))(0.01, x))):
        close(forced, expected, 1e-8)


def test_batches_of_blocks_give_the_same_local_fit(on_both):
    x, y = curve(700)
    close(*on_both(lambda: jr.cv_loss(jr.Loess(0.3), x, y, folds=2, max_memory="200MB")), 1e-10)


@pytest.mark.parametrize("hold", [np.asarray, jax.numpy.asarray])
def test_a_large_x_is_centred_and_checked_on_the_device(hold, on_both, monkeypatch, x64):
    monkeypatch.setattr(centring, "_CENTRED_ON_DEVICE_FROM", 0)
    (X, y), weights = problem(), np.arange(60) > 0
    X[:, 0], X[0] = X[:, 0] + 1e9, np.nan
    forced, expected = on_both(lambda: jr.fit(jr.Lasso(0.1), hold(X), y, weights=weights))
    close(forced.predict(X[1:]), expected.predict(X[1:]), 1e-9)
    with pytest.raises(ValueError, match="first at row 0, column 0"):
        jr.fit(jr.Lasso(0.1), hold(X), y)


@pytest.mark.parametrize(
    "kind, fast",
    [("NVIDIA H100 80GB HBM3", True), ("NVIDIA A100-SXM4-40GB", True), ("NVIDIA GeForce RTX 4090", False),
     ("Tesla T4", False), ("NVIDIA RTX A1000", False), ("AMD Instinct MI300X", True)],
)  # fmt: skip
def test_cards_with_fast_float64_are_known(kind, fast):
    assert device.describe(Card("gpu", kind)).fast_float64 == fast


def test_a_card_is_planned_by_its_own_memory():
    card = Card("gpu", "Tesla T4")
    assert memory.memory_of(card).free == 7e9 and device.describe(card).chunk_bytes == 1 << 28


def test_float64_leaves_a_tpu_for_the_cpu(monkeypatch):
    tpu = Card("tpu", "TPU v5")
    monkeypatch.setattr("jaxreg.core.boundary.default_jax_device", lambda: tpu)
    assert Boundary.of([np.dtype(np.float64)], ()).jax_device.platform == "cpu"
    assert Boundary.of([np.dtype(np.float32)], ()).jax_device is tpu


def test_an_unknown_backend_is_refused():
    with pytest.raises(RuntimeError, match="not on 'METAL'"):
        device.describe(Card("METAL", "Metal"))


def test_an_unknown_schedule_is_refused(monkeypatch):
    monkeypatch.setenv("JAXREG_SCHEDULE", "gpu")
    with pytest.raises(ValueError, match="JAXREG_SCHEDULE"):
        jr.fit(jr.OLS(), *problem())


@pytest.mark.skipif(not memory._HOST.exists(), reason="containers are Linux's")
def test_a_containers_limit_counts(monkeypatch, tmp_path):
    (tmp_path / "memory.max").write_text("3000000\n")
    (tmp_path / "memory.stat").write_text("anon 1000000\nanon_thp 7\n")
    monkeypatch.setattr(memory, "_CONTAINER", tmp_path)
    with jax.default_device("cpu"), pytest.raises(jr.MemoryLimitError, match=r"room for 1\.7 MB"):
        jr.fit(jr.OLS(), *problem(5000, 100))
