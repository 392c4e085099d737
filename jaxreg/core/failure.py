"""How every model fails: an exception in a plain call, NaN and a false flag under a transform."""

import enum
import functools
import operator
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.programs import Mode, compiled, in_python, mode
from jaxreg.core.roots import tangent_of
from jaxreg.core.tree import Array, Node, Numeric, namespace, static, to_host


class ConvergenceError(RuntimeError):
    """A fit did not converge, or has no finite solution."""


class ConvergenceWarning(RuntimeWarning):
    """Some points of a sweep, or some targets, failed and are NaN."""


class Status(enum.IntEnum):
    """Why a point failed. Where there are several causes, the largest is reported."""

    OK = 0
    UNSCORED = 1
    OUT_OF_STEPS = 2
    OVERFLOW = 3
    UNBOUNDED = 4
    UNREACHABLE = 5
    IMPRECISE = 6
    BAD_INPUT = 7


REASONS = {
    Status.UNSCORED: "a held-out loss is not finite; look for wild rows, empty windows or a faulty loss",
    Status.OUT_OF_STEPS: "the solver ran out of steps; raise max_steps, tol or lam, or put the columns on one scale",
    Status.OVERFLOW: "the arithmetic overflowed; rescale X, y or offset, or use float64",
    Status.UNBOUNDED: (
        "there is no finite solution: the training rows hold one class or no events, or columns without a "
        "penalty separate them; drop or merge those columns, penalise them, or stratify the folds"
    ),
    Status.UNREACHABLE: "the training rows cannot support this setting; ask for a simpler model",
    Status.IMPRECISE: "float32 cannot reach the tolerance on columns this ill-conditioned; use float64, or raise tol",
    Status.BAD_INPUT: "y is NaN throughout",
}


def status_where(condition: Numeric, status: Status) -> Array:
    return namespace(condition).where(condition, np.int8(status), np.int8(Status.OK))


def reason(status: Array) -> str:
    return REASONS[Status(int(np.max(np.asarray(status))))]


class Fault(Node):
    """A rule about values: `bad` marks the entries that break it, and `axes` names their axes."""

    bad: Any  # an array of flags, or one flag
    message: str = static()
    axes: tuple[str, ...] = static(default=())


def not_finite(values: Array) -> Any:
    """A mask of NaN and infinity; or just False, if the values are known and their sum shows that there is none."""
    xp = namespace(values)
    if xp is np or in_python():
        total = values.sum() if xp is np else to_host(_total(values))
        if np.isfinite(total):
            return np.False_
    return ~xp.isfinite(values)


@compiled
def _total(values: Array) -> Array:
    return values.sum()


def any_fault(faults: Iterable[Fault]) -> Any:
    return functools.reduce(operator.or_, (namespace(fault.bad).any(fault.bad) for fault in faults), np.False_)


def raise_first(faults: Iterable[Fault], column_names: tuple[str, ...] | None = None) -> None:
    """Raise a ValueError that locates the first broken rule."""
    for fault in faults:
        if not (bad := fault.bad if hasattr(fault.bad, "shape") else np.asarray(fault.bad)).any():
            continue
        places = [
            f"{axis} {position}" + (f" ({column_names[position]!r})" if column_names and axis == "column" else "")
            for axis, position in zip(fault.axes, np.unravel_index(int(bad.argmax()), bad.shape))
        ]
        raise ValueError(fault.message + (f": first at {', '.join(places)}" if places else ""))


def is_float(leaf: Array) -> bool:
    return bool(jnp.issubdtype(leaf.dtype, jnp.floating))


def nan_where[Tree](tree: Tree, failed: Array, inputs: Any = ()) -> Tree:
    """Turn the float leaves, whose leading axes match `failed`, into NaN where it is set.

    Their derivatives in `inputs` become NaN too, even those that would be 0, which looks like an optimum.
    """
    if in_python() and not failed.any():
        return tree
    inputs = jax.tree.leaves(inputs) if mode.value is Mode.TRANSFORM else []
    tangent = sum(tangent_of(leaf.sum()) for leaf in inputs if is_float(leaf))

    def mark_leaf(leaf: Array) -> Array:
        if not is_float(leaf):
            return leaf
        mark = namespace(failed).where(failed, np.nan, 0).astype(leaf.dtype)
        mark = mark.reshape(mark.shape + (1,) * (leaf.ndim - mark.ndim))
        return leaf * (1 + mark) + mark * tangent if inputs else leaf * (1 + mark)

    return jax.tree.map(mark_leaf, tree)
