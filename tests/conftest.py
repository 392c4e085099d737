import gc
import os
import tempfile
from pathlib import Path

import jax
import pytest

# The tests spend their time compiling, not running.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_backend_optimization_level=0"
os.environ["XLA_FLAGS"] += " --xla_llvm_disable_expensive_passes=true --xla_cpu_parallel_codegen_split_count=1"
os.environ["XLA_FLAGS"] += " --xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # several processes share a GPU
os.environ["MPLBACKEND"] = "Agg"
if "PYTEST_XDIST_WORKER" not in os.environ:  # workers inherit it, and so share their programs
    PROGRAMS = tempfile.TemporaryDirectory()
    os.environ["JAXREG_CACHE_DIR"] = PROGRAMS.name
# Different calls often lower to the same program, which JAX's own cache then compiles once.
jax.config.update("jax_compilation_cache_dir", os.path.join(os.environ["JAXREG_CACHE_DIR"], "lowered"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
gc.set_threshold(100_000)  # tracing makes many objects that live long


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that slow.txt lists")


def pytest_collection_modifyitems(config, items):
    slow = tuple(Path(__file__).with_name("slow.txt").read_text().splitlines())
    for item in items:
        if not config.getoption("slow") and f"{item.path.name}::{item.name}".startswith(slow):
            item.add_marker(pytest.mark.skip(reason="runs with --slow"))


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="module", autouse=True)
def release_programs():
    yield
    jax.clear_caches()
