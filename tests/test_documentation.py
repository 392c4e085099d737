"""Every docstring example, every code block in the manual and every example script runs."""

import doctest
import importlib
import pkgutil
import re
import runpy
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxreg as jr

ROOT = Path(__file__).parents[1]
MODULES = [importlib.import_module(module.name) for module in pkgutil.walk_packages(jr.__path__, "jaxreg.")]
DOCSTRINGS = [test for module in MODULES for test in doctest.DocTestFinder().find(module) if test.examples]
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]


@pytest.mark.parametrize("docstring", DOCSTRINGS, ids=lambda test: test.name)
def test_docstring(docstring):
    """Docstrings share these names: 200 rows and 10 columns, of which the first three matter."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 10))
    y = 1 + X[:, :3] @ [2.0, -1.0, 0.5] + 0.5 * rng.normal(size=200)
    docstring.globs = {"jr": jr, "np": np, "jax": jax, "jnp": jax.numpy, "X": X, "y": y, "__name__": __name__}
    assert doctest.DocTestRunner().run(docstring).failed == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(compile(block, page.name, "exec"), names)
    assert names["jr"] is jr


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda script: script.name)
def test_example(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(script)])
    runpy.run_path(str(script), run_name="__main__")
    printed = capsys.readouterr().out
    assert (printed or list(tmp_path.glob("*.png"))) and not re.search(r"\bnan\b", printed, re.IGNORECASE)
