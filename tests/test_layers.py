import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import jaxreg

PACKAGE = Path(jaxreg.__file__).parent
LAYERS = [
    "core", "extras", "data", "families", "penalties", "folds", "basis", "solvers", "direct", "smoothing",
    "scores", "results", "anova", "models", "engine", "formula", "verbs", "minimization", "tuning", "simulation",
    "saving", "plot", "sklearn", "__init__",
]  # fmt: skip
SHARED_BY_MODELS = {
    "base",
    "problem",
    "linear",
    "penalised",
    "penalised_problem",
    "iterative",
    "spectral",
    "least_squares",
    "inference",
    "likelihood",
    "smoother",
}


def imports():
    """Each module's imports from the package, as tuples of names below it."""
    found = {}
    for file in PACKAGE.rglob("*.py"):
        nodes = [node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.ImportFrom)]
        names = [f"{node.module}.{alias.name}".split(".") for node in nodes for alias in node.names]
        found[file.relative_to(PACKAGE).with_suffix("").parts] = {tuple(n[1:3]) for n in names if n[0] == "jaxreg"}
    return found


def test_imports_flow_one_way():
    graph = imports()
    graphlib.TopologicalSorter(graph).prepare()
    for module, imported in graph.items():
        for other in imported:
            assert LAYERS.index(other[0]) <= LAYERS.index(module[0]), (module, other)
            assert not (module[0] == other[0] == "models") or other[1] in SHARED_BY_MODELS, (module, other)


def test_a_type_checker_knows_what_each_model_returns(tmp_path):
    api = pytest.importorskip("mypy.api")
    (tmp_path / "use.py").write_text(
        "import jaxreg as jr\n"
        "jr.fit(jr.Lasso(0.1, penalty_factor=[1, 2]), [[1, 2]], [1]).coef.sum()\n"
        "jr.cross_validate(jr.PCR(3), [[1, 2]], [1]).best.components\n"
        "jr.path(jr.Loess(0.5), [1], [1])[0].coef\n"
    )
    report = api.run(
        [str(tmp_path / "use.py"), f"--cache-dir={tmp_path}", f"--config-file={PACKAGE.parent}/pyproject.toml"]
    )[0]
    assert 'use.py:4: error: "LocalFit" has no attribute "coef"' in report and report.count("error:") == 1


def test_importing_loads_no_extra_and_changes_no_setting():
    code = (
        "import sys, jax; before = dict(jax.config.values); import jaxreg;"
        "assert all(jax.config.values[name] == value for name, value in before.items());"
        "assert not {'optax', 'pandas', 'sklearn', 'matplotlib', 'formulaic'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
