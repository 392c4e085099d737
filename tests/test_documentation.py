"""Every docstring example, every code block in the manual and every example script runs."""

import doctest
import importlib
import inspect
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
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))) if "```python" in page.read_text()]
NUMBER = re.compile(r"-?\d+\.?\d*(?:e[-+]?\d+)?")


def is_called_by_users(value):
    return inspect.isfunction(value) or (inspect.isclass(value) and jr.Model in value.__mro__[1:])


@pytest.mark.parametrize("docstring", DOCSTRINGS, ids=lambda test: test.name)
def test_docstring(docstring):
    """Docstrings share these names: 200 rows and 10 columns, of which the first three matter."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 10))
    y = 1 + X[:, :3] @ [2.0, -1.0, 0.5] + 0.5 * rng.normal(size=200)
    docstring.globs = {"jr": jr, "np": np, "jax": jax, "jnp": jax.numpy, "X": X, "y": y, "__name__": __name__}
    assert doctest.DocTestRunner().run(docstring).failed == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch, capsys):
    """A block of text straight after a block of code is what that code prints."""
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    for block, shown in re.findall(r"```python\n(.*?)```(?:\s+```text\n(.*?)```)?", page.read_text(), re.DOTALL):
        exec(compile(block, page.name, "exec"), names)
        printed = capsys.readouterr().out
        if shown:
            assert NUMBER.sub(" ", printed).split() == NUMBER.sub(" ", shown).split(), printed
            numbers = [[float(number) for number in NUMBER.findall(text)] for text in (printed, shown)]
            assert numbers[0] == pytest.approx(numbers[1], rel=0.1, abs=0.011), printed
    assert names["jr"] is jr


@pytest.mark.parametrize("name", [name for name in jr.__all__ if is_called_by_users(getattr(jr, name))])
def test_the_reference_has_every_argument_and_an_example(name):
    own = getattr(jr, name)
    documented = re.findall(
        r"^    \*?(\w+): ", inspect.getdoc(own).partition("Args:")[2].split("\n\n")[0], re.MULTILINE
    )
    assert documented == list(inspect.signature(own).parameters) and ">>>" in own.__doc__
    assert any(f"::: jaxreg.{name}\n" in page.read_text() for page in ROOT.glob("docs/reference/*.md"))


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda script: script.name)
def test_example(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(script)])
    runpy.run_path(str(script), run_name="__main__")
    printed = capsys.readouterr().out
    assert (printed or list(tmp_path.glob("*.png"))) and not re.search(r"\bnan\b", printed, re.IGNORECASE)
