"""Evaluate the code of one expression. This module imports the `formula` extra, so it is imported only when used."""

import itertools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxreg import basis
from jaxreg.basis.simple import Step
from jaxreg.core.tree import Array, to_host
from jaxreg.data.convert import as_array
from jaxreg.data.variables import EPOCH, Variable
from jaxreg.extras import require
from jaxreg.formula import syntax
from jaxreg.formula.schema import FactorOptions, Scaling, Transform
from jaxreg.formula.syntax import Use

pandas, formulaic_transforms = require("pandas", "formula"), require("formulaic.transforms", "formula")

_CONTRASTS = ("contr", "Treatment", "Sum", "Helmert", "Diff", "Poly")  # formulaic's
_INTERVAL_DIGITS = range(3, 18)  # as R's `cut`: 3, or as many as tell the breaks apart


def _counting(operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        return _Column(operation(pandas.Series(self, dtype=float if self.dtype == bool else None), other))

    return method


def _logical(operation: Callable[..., Any]) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        return _Column(operation(*(np.asarray(operand, bool) for operand in operands)), operands[0].index)

    return method


class _Column(pandas.Series):  # type: ignore[name-defined]
    """As in R, truth values add as 0 and 1, and numbers combine as truth values."""

    @property
    def _constructor(self) -> type:
        return _Column

    __add__, __sub__ = _counting(operator.add), _counting(operator.sub)
    __and__, __or__, __invert__ = _logical(operator.and_), _logical(operator.or_), _logical(operator.invert)

    def __neg__(self) -> Any:
        return -1.0 * self


def as_categorical(codes: Array, levels: tuple[Any, ...]) -> Any:
    return pandas.Categorical.from_codes(codes, pandas.Index(levels, object, tupleize_cols=False), ordered=True)


def _values(use: Use, variable: Variable) -> Any:
    if variable.kind == "factor":
        return as_categorical(variable.values, variable.levels)
    if use.role != "time" or not variable.is_time:
        return variable.numbers()
    if variable.kind == "duration":
        return variable.values
    return pandas.to_datetime(EPOCH + variable.values, utc=True).tz_convert(variable.time_zone)


def _cut(x: Array, breaks: Any = None, right: bool = True, bins: int | None = None) -> basis.Basis:
    """As in R, one number of `breaks` is a count of bins."""
    if np.ndim(breaks) == 0 and breaks is not None:
        bins, breaks = breaks, None
    return basis.step(x, bins=bins, breaks=breaks, right=right)


def _scale(x: Array, center: Any = True, scale: Any = True, ddof: float = 1) -> Scaling:
    """As in R, `center` and `scale` are each a flag or the value to use."""
    if isinstance(center, bool):
        center = x.mean(0) if center else 0
    if isinstance(scale, bool):
        scale = np.sqrt(((x - center) ** 2).sum(0) / (len(x) - ddof)) if scale else 1
    return Scaling(np.array(center, np.float64), np.array(scale, np.float64))


_LEARNERS: dict[str, Callable[..., Transform]] = {
    "poly": basis.polynomial,
    "cut": _cut,
    "bs": basis.bspline,
    "ns": basis.natural_spline,
    "center": lambda x: _scale(x, scale=False),
    "scale": _scale,
}
FUNCTIONS: dict[str, Any] = {
    "np": np,
    "I": lambda x: x,
    **{name: getattr(np, name) for name in syntax.MATHS},
    **{name: formulaic_transforms.TRANSFORMS[name] for name in _CONTRASTS},
}


def _intervals(step: Step) -> tuple[str, ...]:
    for digits in _INTERVAL_DIGITS:
        ends = [f"{end + 0:.{digits}g}".replace("inf", "Inf") for end in step.breaks]
        if len(set(ends)) == len(ends):
            break
    return tuple(f"({low},{high}]" if step.right else f"[{low},{high})" for low, high in itertools.pairwise(ends))


def _applied(transform: Transform, x: Any, numbers: Array) -> Any:
    if isinstance(transform, Scaling):
        scaled = (numbers - transform.centre) / transform.scale
        return _Column(scaled) if scaled.ndim == 1 else pandas.DataFrame(scaled, columns=getattr(x, "columns", None))
    columns = transform(numbers)
    labels = np.arange(1, columns.shape[1] + 1)
    if isinstance(transform, Step):  # as in R, a factor
        return _Column(as_categorical(np.nan_to_num(columns @ labels, nan=-1).astype(int), _intervals(transform)))
    return pandas.DataFrame(columns, columns=labels)


class Evaluation:
    """One run of an expression. Each call such as `ns` learns, or else takes the next of the `known` transforms."""

    def __init__(self, known: tuple[Transform, ...] | None = None) -> None:
        self.known = known
        self.transforms: list[Transform] = []
        self.options = FactorOptions()  # of the last call of `C`, which is the outermost

    def run(self, code: str, variables: Mapping[Use, Variable], context: Mapping[str, Any]) -> Any:
        names = FUNCTIONS | dict.fromkeys(syntax.FACTOR_CALLS, self._factor)
        names |= {name: self._learning(learn) for name, learn in _LEARNERS.items()} | dict(context)
        names |= {use.alias: _Column(_values(use, variable)) for use, variable in variables.items()}
        # A frame is known even under `jit`, and its bases must give numbers there, not tracers.
        with jax.core.eval_context(), np.errstate(all="ignore"):
            result = eval(code, names)
        if self.known is not None and len(self.transforms) != len(self.known):
            raise ValueError("a call that learns, such as center(), cannot be an option of another")
        return result

    def _factor(self, x: Any, contrasts: Any = None, *, levels: Any = None, spans_intercept: bool = True) -> Any:
        self.options = FactorOptions(contrasts, None if levels is None else tuple(levels), spans_intercept)
        return x

    def _learning(self, learn: Callable[..., Transform]) -> Callable[..., Any]:
        def call(x: Any, *arguments: Any, **options: Any) -> Any:
            numbers = np.asarray(as_array(x, "its x"), np.float64)
            if self.known is None:
                self.transforms.append(learn(numbers, *to_host(arguments), **to_host(options)))
            else:
                self.transforms.append(self.known[len(self.transforms)])
            return _applied(self.transforms[-1], x, numbers)

        return call


def contrast_matrix(contrasts: Any, levels: tuple[Any, ...]) -> tuple[Array, list[str]]:
    """The row of each level, and what each column adds to the factor's name."""
    kinds = formulaic_transforms.contrasts
    contrasts = contrasts() if isinstance(contrasts, type) else contrasts
    contrasts = contrasts if isinstance(contrasts, kinds.Contrasts) else kinds.CustomContrasts(contrasts)
    matrix, label = contrasts.get_coding_matrix(list(levels)), contrasts.get_factor_format(list(levels))
    return np.array(matrix, np.float64), [label.format(name="", field=field) for field in matrix.columns]
