"""Check each argument of a verb, and cast it."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxreg.core.boundary import Boundary
from jaxreg.core.tree import Array, is_traced
from jaxreg.data.convert import as_array, whole_number
from jaxreg.engine.grid import Grid
from jaxreg.folds import Folds
from jaxreg.models.base import Model
from jaxreg.results.fit import Fit
from jaxreg.solvers.accuracy import DEFAULT_MAX_STEPS, PRECISE_BELOW, Accuracy
from jaxreg.solvers.base import Solver

_KEEPABLE = ("path", "predictions")


class Arguments(NamedTuple):
    """A verb's arguments beside the model, as the caller gave them."""

    X: Any
    y: Any
    weights: Any
    offset: Any
    tol: Any
    max_steps: Any
    max_memory: Any
    solver: Any
    init: Any = None
    sweeps: bool = False
    grid: Any = None
    validates: bool = False
    folds: Any = None
    key: Any = None
    loss: Any = None
    keep: Any = ()
    second_try: bool = False  # in float64, and with every stage of the solver
    tuned: tuple[str, ...] = ()  # the settings that the call differentiates in

    def validating(self, folds: Any, key: Any, loss: Any) -> Self:
        """Labels or splits that come as a generator or the like become a list, since they may be read twice."""
        is_sequence = isinstance(folds, Iterable) and not isinstance(folds, str) and not hasattr(folds, "__array__")
        return self._replace(validates=True, folds=list(folds) if is_sequence else folds, key=key, loss=loss)

    def arrays(self) -> list[Any]:
        """Beside the rows, those that decide whether results are JAX arrays. A key does so only if it is traced."""
        grids = list(self.grid.values()) if isinstance(self.grid, dict) else [self.grid]
        return [*grids, self.tol, isinstance(self.folds, Folds) and self.folds, is_traced(self.key) and self.key]


def check_model(model: Any) -> None:
    if not isinstance(model, Model):
        raise TypeError(f"model must be a jaxreg model, such as jr.Lasso(0.1); got {model!r}")


def checked_start(init: Fit | None, p: int, last_axis: tuple[int, ...], has_outputs: bool) -> Array | None:
    if init is None:
        return None
    if not isinstance(init, Fit):
        raise TypeError(
            f"init must be a Fit, such as an earlier result of jr.fit or path[i]; got {type(init).__name__}"
        )
    start = init._warm_start()
    if start is not None and start.shape != (p, *last_axis) and (has_outputs or start.shape != (p,)):
        raise ValueError(f"init must be a fit to the same {p} columns and targets; its coef has shape {start.shape}")
    return start


def cast_floats[Tree](tree: Tree, boundary: Boundary) -> Tree:
    def cast_float(leaf: Any) -> Any:
        if isinstance(leaf, int | float) or (hasattr(leaf, "dtype") and np.issubdtype(leaf.dtype, np.floating)):
            return boundary.cast(leaf)
        return leaf

    return jax.tree.map(cast_float, tree)


def cast_settings(model: Model, boundary: Boundary, targets: tuple[int, ...]) -> Model:
    settings = {}
    for name, within in model.ranges().items():
        if not within.fixed and (value := getattr(model, name)) is not None:
            settings[name] = boundary.cast(value)
            if not within.per and settings[name].shape not in ((), targets):
                raise ValueError(
                    f"{name} must be one number{', or one for each target' * bool(targets)}; got shape "
                    f"{settings[name].shape}. To try several values, pass them as grid= to path or cross_validate"
                )
            if within.per and name == model.path_param and settings[name].shape[1:] not in ((), targets):
                raise ValueError(f"{name} may have a second axis only of the targets; got shape {settings[name].shape}")
    return cast_floats(model._with(**settings), boundary)


def checked_keep(keep: Any, many_targets: bool) -> tuple[str, ...]:
    if keep is None:
        return () if many_targets else ("path",)
    names = (keep,) if isinstance(keep, str) else keep
    if not isinstance(names, list | tuple | set) or not all(name in _KEEPABLE for name in names):
        raise ValueError(f'keep may name "path" and "predictions"; got {keep!r}')
    return tuple(sorted(set(names)))


def checked_solver(solver: Any) -> Solver | None:
    if not isinstance(solver, Solver | None):
        raise TypeError(f"solver must be one of jr.solvers, such as jr.solvers.FISTA(); got {solver!r}")
    return solver


def checked_accuracy(tol: Any, max_steps: Any, grid: Grid, boundary: Boundary) -> Accuracy:
    max_steps = DEFAULT_MAX_STEPS if max_steps is None else whole_number(max_steps, "max_steps", 1)
    if tol is not None and as_array(tol, "tol").ndim:
        raise ValueError(f"tol must be one number; got shape {np.shape(tol)}")
    precise = not grid.axes or (tol is not None and (is_traced(tol) or float(tol) < PRECISE_BELOW))
    lam = grid.values.get("lam")
    if tol is None and lam is not None and not is_traced(lam):
        precise = bool(lam.min() <= PRECISE_BELOW * lam.max())
    return Accuracy(
        None if tol is None else boundary.cast(tol), np.array(min(max_steps, 2**30), np.int32), np.array(precise)
    )
