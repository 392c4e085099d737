"""Small pieces of the printed summaries."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxreg.core.tree import Array, is_traced
from jaxreg.extras import require

_MAX_ROWS = 12
_STARS = ((0.001, "***"), (0.01, "** "), (0.05, "*  "), (0.1, ".  "))
_LEAST_P = 2e-16
_FEWEST_HIDDEN = 3  # fewer rows would take hardly more room than the line that counts them


class Summary(str):
    """Text that a prompt or a notebook shows as it is printed."""

    def __repr__(self) -> str:
        return str(self)


def rows_shown(count: int) -> int:
    return count if count < _MAX_ROWS + _FEWEST_HIDDEN else _MAX_ROWS


def p_values(header: str, values: Array) -> dict[str, list[str]]:
    """The columns of a table that give p-values, and R's marks for them."""
    stars = [next((mark for limit, mark in _STARS if p < limit), "") for p in values]
    return {header: [f"<{_LEAST_P:g}" if p < _LEAST_P else f"{p:.3g}" for p in values], "": stars}


def data_frame(columns: Mapping[str, Any], index: Any = None) -> Any:
    return require("pandas", "formula").DataFrame({name: np.asarray(own) for name, own in columns.items()}, index)


def stacked_targets(tables: Sequence[Any]) -> Any:
    """One pandas table, with an outer index of targets."""
    return require("pandas", "formula").concat(dict(enumerate(tables)), names=["target"])


def joined_rows(tables: Sequence[Any]) -> Any:
    return require("pandas", "formula").concat(tables)


def printable(tree: Any) -> bool:
    """Whether every leaf is a known number; inside a transform they may be tracers, shapes or axes."""
    return all(
        isinstance(leaf, np.ndarray | np.generic | jax.Array) and not is_traced(leaf) for leaf in jax.tree.leaves(tree)
    )


def _rounded(value: float) -> str:
    """Four digits, but whole up to a billion, since deviances and criteria are read by their differences."""
    return f"{value:.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"


def number(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic | jax.Array | float) and not is_traced(value):
        return _rounded(float(value)) if np.ndim(value) == 0 else f"<{'x'.join(map(str, np.shape(value)))} values>"
    if type(value) is tuple:
        return f"({', '.join(map(number, value))})" if len(value) <= 6 else f"<{len(value)} values>"
    return repr(value)


def figures(**values: Any) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {number(value)}" for name, value in values.items())


def tally(converged: Array, noun: str) -> str:
    failed = np.size(converged) - int(np.sum(converged))
    noun = noun.removesuffix("s") if np.size(converged) == 1 else noun
    return f"{np.size(converged)} {noun}" + (f", {failed} failed" if failed else "")


def modelled_class(classes: tuple[Any, ...] | None) -> list[str]:
    return (
        []
        if classes is None or len(classes) > 2
        else [f"It models the chance of {classes[1]!r}, against {classes[0]!r}."]
    )


def column_names(names: Sequence[str] | None, count: int) -> list[str]:
    return [f"x{j}" for j in range(count)] if names is None else list(names)


def table(labels: Sequence[str], columns: Mapping[str, Any]) -> list[str]:
    """Rows of right-aligned cells under a header, after a left-aligned label."""
    cells = [[name, *(v if isinstance(v, str) else number(v) for v in values)] for name, values in columns.items()]
    rows, widths = ["", *labels], [max(map(len, column)) for column in cells]
    label_width = max(map(len, rows))
    return [
        "  ".join([label.ljust(label_width), *(column[i].rjust(w) for column, w in zip(cells, widths))]).rstrip()
        for i, label in enumerate(rows)
    ]
