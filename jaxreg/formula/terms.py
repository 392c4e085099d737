"""Evaluate terms with formulaic. This module imports the `formula` extra, so it is imported only when used."""

import operator
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxreg import basis
from jaxreg.core.tree import Array
from jaxreg.data.convert import as_array
from jaxreg.data.variables import EPOCH, Variable
from jaxreg.extras import require
from jaxreg.formula.syntax import Use

formulaic, pandas = require("formulaic", "formula"), require("pandas", "formula")


class UnseenLevelError(ValueError):
    """Its message is the set of levels."""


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


def as_categorical(variable: Variable) -> Any:
    return pandas.Categorical.from_codes(variable.values, pandas.Index(variable.levels, object), ordered=True)


def as_frame(columns: Any) -> Any:
    """From a dict of columns, a list of records or a structured array."""
    return pandas.DataFrame(columns)


def _values(use: Use, variable: Variable) -> Any:
    if variable.kind == "factor":
        return as_categorical(variable)
    if use.role != "time" or not variable.is_time:
        return variable.numbers()
    if variable.kind == "duration":
        return variable.values
    return pandas.to_datetime(EPOCH + variable.values, utc=True).tz_convert(variable.time_zone)


def parse(text: str, dot: list[Use]) -> Any:
    """The terms of one side of a formula. `dot` lists what `.` stands for."""
    try:
        return formulaic.Formula(text, _context={"__formulaic_variables_available__": [use.alias for use in dot]})
    except (formulaic.errors.FormulaicError, SyntaxError) as error:
        raise ValueError(f"formula cannot be read: {error}") from None


def evaluate(terms: Any, variables: Mapping[Use, Variable], index: Any, context: Mapping[str, Any]) -> Any:
    """formulaic's matrix for parsed `terms`, or for the `model_spec` of an earlier matrix. `index` labels the rows."""
    functions: dict[str, Callable[..., basis.Basis]] = {
        "poly": basis.polynomial,
        "cut": _cut,
        "bs": basis.bspline,
        "ns": basis.natural_spline,
    }
    rows = pandas.DataFrame(index=index)
    names = {name: _remembering(function) for name, function in functions.items()} | dict(context)
    names |= {use.alias: _Column(_values(use, variable), rows.index) for use, variable in variables.items()}
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("error", formulaic.errors.DataMismatchWarning)
        try:
            return formulaic.model_matrix(terms, rows, context=names, na_action="ignore")
        except formulaic.errors.DataMismatchWarning as warning:
            raise UnseenLevelError(str(warning).partition(": ")[2].partition(". They")[0]) from None
        except formulaic.errors.FormulaicError as error:
            raise ValueError(f"formula cannot be evaluated on this frame: {error}") from error


def _cut(x: Any, breaks: Any = None, right: bool = True, bins: int | None = None) -> basis.Basis:
    """As in R, one number of `breaks` is a count of bins."""
    if np.ndim(breaks) == 0 and breaks is not None:
        bins, breaks = breaks, None
    return basis.step(x, bins=bins, breaks=breaks, right=right)


def _remembering(learn: Callable[..., basis.Basis]) -> Any:
    def transform(x: Any, *arguments: Any, _state: dict[str, Any], **options: Any) -> dict[int, Array]:
        x = as_array(x, "a basis's x").astype(np.float64)
        if "basis" not in _state:
            _state["basis"] = learn(x, *arguments, **options)
        return dict(enumerate(_state["basis"](x).T, 1))

    return formulaic.utils.stateful_transforms.stateful_transform(transform)
