"""Small pieces of the printed summaries."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxreg.core.tree import Array, is_traced

MAX_ROWS = 12


def printable(tree: Any) -> bool:
    """Whether every leaf is a known number; inside a transform they may be tracers, shapes or axes."""
    return all(
        isinstance(leaf, np.ndarray | np.generic | jax.Array) and not is_traced(leaf) for leaf in jax.tree.leaves(tree)
    )


def number(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic | jax.Array | float) and not is_traced(value):
        return f"{float(value):.4g}" if np.ndim(value) == 0 else f"<{'x'.join(map(str, np.shape(value)))} values>"
    if type(value) is tuple:
        return f"({', '.join(map(number, value))})" if len(value) <= 6 else f"<{len(value)} values>"
    return repr(value)


def figures(**values: Any) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {number(value)}" for name, value in values.items())


def tally(converged: Array, noun: str) -> str:
    failed = np.size(converged) - int(np.sum(converged))
    return f"{np.size(converged)} {noun}" + (f", {failed} failed" if failed else "")


def modelled_class(classes: tuple[Any, Any] | None) -> list[str]:
    return [] if classes is None else [f"It models the chance of {classes[1]!r}, against {classes[0]!r}."]


def column_names(names: Sequence[str] | None, count: int) -> list[str]:
    return [f"x{j}" for j in range(count)] if names is None else list(names)


def table(labels: Sequence[str], columns: Mapping[str, Sequence[Any]]) -> list[str]:
    """Rows of right-aligned cells under a header, after a left-aligned label."""
    cells = [[name, *(v if isinstance(v, str) else number(v) for v in values)] for name, values in columns.items()]
    rows, widths = ["", *labels], [max(map(len, column)) for column in cells]
    label_width = max(map(len, rows))
    return [
        "  ".join([label.ljust(label_width), *(column[i].rjust(w) for column, w in zip(cells, widths))]).rstrip()
        for i, label in enumerate(rows)
    ]
