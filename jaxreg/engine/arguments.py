"""Check each argument of a verb, and cast it."""

from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxreg.core.boundary import Boundary, is_jax, is_traced, namespace
from jaxreg.core.tree import Array, Tree
from jaxreg.data import frames
from jaxreg.data.convert import as_array, as_matrix, one_column, per_row, whole_number
from jaxreg.data.dataset import Survival
from jaxreg.data.variables import Variable, read_variable
from jaxreg.engine.grid import Grid
from jaxreg.families import Binomial, Cox
from jaxreg.models.base import Model
from jaxreg.results.fit import Fit
from jaxreg.solvers.accuracy import DEFAULT_MAX_STEPS, PRECISE_BELOW, Accuracy
from jaxreg.solvers.base import Solver

_KEEPABLE = ("path", "predictions")


class Rows(NamedTuple):
    """The arguments that have an entry for each row."""

    X: Array
    y: Array  # the times, for a censored response
    event: Array | None
    weights: Array | None
    offset: Array | None

    @classmethod
    def of(cls, model: Model, X: Any, y: Any, weights: Any, offset: Any) -> tuple[Self, tuple[Any, Any] | None]:
        """Also the two classes of y, if it was given as labels."""
        values = as_matrix(X)
        n, p = values.shape
        if not n or not p:
            raise ValueError(f"X must have at least one row and one column; got shape {values.shape}")
        response, event, classes = _response(y, model, n)
        weights = None if weights is None else per_row(weights, "weights", n)
        offset = None if offset is None else per_row(offset, "offset", n, response.shape)
        return cls(values, response, event, weights, offset), classes


def check_model(model: Any) -> None:
    if not isinstance(model, Model):
        raise TypeError(f"model must be a jaxreg model, such as jr.Lasso(0.1); got {model!r}")


def _response(y: Any, model: Model, n: int) -> tuple[Array, Array | None, tuple[Any, Any] | None]:
    """y or its times, its events, and its two classes if it was given as labels."""
    if isinstance(y, Survival) != isinstance(model.response, Cox):
        raise TypeError('y must be jr.Survival(time, event) for family="cox", and for no other')
    if isinstance(y, Survival):
        return per_row(y.time, "y.time", n), per_row(y.event, "y.event", n), None
    classes = None
    if isinstance(model.response, Binomial) and not any(map(is_traced, jax.tree.leaves(y))):
        y, classes = _two_labels(y)
    values = as_array(y, "y")
    if values.ndim not in (1, 2) or len(values) != n or not values.size:
        raise ValueError(f"y must have shape ({n},) or ({n}, targets), to match the rows of X; got {values.shape}")
    return values, None, classes


def _two_labels(y: Any) -> tuple[Any, tuple[Any, Any] | None]:
    """Any two labels become 0 and 1, in their declared order or else sorted. Shares stay as they are."""
    column = one_column(y)
    if frames.is_frame(column) or np.ndim(column) != 1 or not len(column):
        return y, None
    variable = Variable("number", column) if is_jax(column) else read_variable(column)
    if variable.kind == "number":
        xp, values = namespace(column), variable.values
        known = xp.isfinite(values)
        low, high = xp.where(known, values, np.inf).min(), xp.where(known, values, -np.inf).max()
        if (low >= 0 and high <= 1) or low >= high or (known & (values != low) & (values != high)).any():
            return y, None
        return xp.where(known, values == high, values), tuple(np.array([low, high], values.dtype).tolist())
    if len(variable.levels) != 2:
        found = f"{len(variable.levels)}: {list(variable.levels[:5])}" if variable.levels else variable.describe()
        raise ValueError(f"y must hold two labels for the binomial family; got {found}")
    codes = np.where(variable.missing, np.nan, variable.values) if variable.missing.any() else variable.values
    return codes, variable.levels


def checked_start(init: Fit | None, p: int, targets: tuple[int, ...]) -> Array | None:
    if init is None:
        return None
    if not isinstance(init, Fit):
        raise TypeError(
            f"init must be a Fit, such as an earlier result of jr.fit or path[i]; got {type(init).__name__}"
        )
    start = init._warm_start()
    if start is not None and start.shape not in ((p,), (p, *targets)):
        raise ValueError(f"init must be a fit to the same {p} columns and targets; its coef has shape {start.shape}")
    return start


def cast_floats(tree: Tree, boundary: Boundary) -> Tree:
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


def checked_accuracy(tol: Any, max_steps: Any, sweep: Grid | None, boundary: Boundary) -> Accuracy:
    max_steps = DEFAULT_MAX_STEPS if max_steps is None else whole_number(max_steps, "max_steps", 1)
    if tol is not None and as_array(tol, "tol").ndim:
        raise ValueError(f"tol must be one number; got shape {np.shape(tol)}")
    precise = sweep is None or (tol is not None and (is_traced(tol) or float(tol) < PRECISE_BELOW))
    lam = None if sweep is None else sweep.given.get("lam")
    if tol is None and lam is not None and not is_traced(lam):
        precise = bool(lam.min() <= PRECISE_BELOW * lam.max())
    steps = np.int32(min(max_steps, 2**30))
    return Accuracy(None if tol is None else boundary.cast(tol), steps, precise)
