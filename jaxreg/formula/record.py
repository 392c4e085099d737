"""A learned formula as JSON data. Every later release must read this layout, so add to it and change nothing.

    formula     {"version": 1, "text": the formula as it was written, which is only shown,
                 "response": null or {"kind": "values" | "counts" | "survival", "expressions": [position],
                                      "censored": the event's value in a censored row},
                 "terms": [term], "offsets": [position], "strata": [position], "expressions": [expression],
                 "constants": {name: value from the context}, "supplied": [name that the context must supply]}
    term        {"name", "labels": [the name of each column of X],
                 "parts": [{"expression": position, "coding": "numbers" | "dummies" | "treatment" | matrix}]}
    expression  {"text": what is evaluated, "columns": [{"name", "kind", "levels"}], "transforms": [transform],
                 "levels": null or those of a factor, "width": its number of columns or levels}
    transform   {"kind", and the fields that `_TRANSFORMS` lists for that kind}

A position is an index into "expressions". A term's columns are the products of its parts' columns, with the first part
varying fastest. "columns" follows the first use of each column in the text, and "transforms" follows the order in
which calls such as `ns` run. Those calls are written without their options, since the transforms hold all that the
options decided. `constants.py` gives the form of levels and arrays of numbers.
"""

import math
from collections.abc import Mapping
from typing import Any, get_args

import jax
import numpy as np

from jaxreg.basis.simple import Polynomial, Powers, Step
from jaxreg.basis.splines import BSpline, NaturalSpline
from jaxreg.core.tree import Array
from jaxreg.data.variables import Kind
from jaxreg.formula import syntax
from jaxreg.formula.allowed import check_allowed
from jaxreg.formula.constants import decoded, encoded
from jaxreg.formula.description import Description
from jaxreg.formula.expressions import Expression
from jaxreg.formula.predictors import Part, Predictors, Term
from jaxreg.formula.response import Response
from jaxreg.formula.schema import ColumnType, Scaling, Transform

Record = dict[str, Any]

_VERSION = 1
_MOST_STORED_ENTRIES = 100  # of a list or array in the context; a longer one must be supplied, as a function must
_HIGHEST_DEGREE = 100
_TRANSFORMS: dict[str, tuple[type, tuple[str, ...]]] = {
    "scaling": (Scaling, ("centre", "scale")),
    "powers": (Powers, ("degree",)),
    "polynomial": (Polynomial, ("degree", "mean", "first", "centres", "norms")),
    "step": (Step, ("right", "edges")),
    "bspline": (BSpline, ("degree", "edges")),
    "natural_spline": (NaturalSpline, ("degree", "edges", "mixture")),
}


def write(formula: Description) -> Record:
    """Refuses what `read` would refuse, or would not read back as it is."""
    try:
        record = _written(formula)
        for own, back in zip(formula.expressions, _read(record, formula.context).expressions):
            if back.code != own.code:
                raise ValueError(f"the names in the term {own.name} can be read in two ways; rename those columns")
    except ValueError as error:
        raise ValueError(f"the formula {formula.text!r} cannot be saved: {error}") from None
    return record


def read(record: Any, context: Mapping[str, Any]) -> Description:
    try:
        return _read(record, context)
    except (ValueError, ArithmeticError, RecursionError, MemoryError, TypeError) as error:
        raise ValueError(f"the stored formula cannot be loaded: {error}") from None


def _written(formula: Description) -> Record:
    position = {expression: place for place, expression in enumerate(formula.expressions)}

    def part(own: Part) -> Record:
        coding = own.coding if isinstance(own.coding, str) else encoded(own.coding.tolist())
        return {"expression": position[own.expression], "coding": coding}

    left, constants = formula.left, _storable(formula.context)
    return {
        "version": _VERSION,
        "text": formula.text,
        "response": left
        and {"kind": left.kind, "expressions": [position[own] for own in left.expressions], "censored": left.censored},
        "terms": [
            {"name": term.name, "labels": list(term.labels), "parts": list(map(part, term.parts))}
            for term in formula.right.terms
        ],
        "offsets": [position[own] for own in formula.offsets],
        "strata": [position[own] for own in formula.stratifiers],
        "expressions": list(map(_written_expression, position)),
        "constants": constants,
        "supplied": [name for name in formula.context if name not in constants],
    }


def _storable(context: Mapping[str, Any]) -> Record:
    constants = {}
    for name, value in context.items():
        try:
            if sum(map(np.size, jax.tree.leaves(value))) <= _MOST_STORED_ENTRIES:
                constants[name] = encoded(value)
        except ValueError:
            continue
    return constants


def _written_expression(expression: Expression) -> Record:
    return {
        "text": syntax.with_quoted_names(expression.code),
        "columns": [
            {"name": own.name, "kind": own.kind, "levels": encoded(list(own.levels))} for own in expression.columns
        ],
        "transforms": list(map(_written_transform, expression.transforms)),
        "levels": None if expression.levels is None else encoded(list(expression.levels)),
        "width": expression.width,
    }


def _written_transform(transform: Transform) -> Record:
    kind, fields = next((kind, fields) for kind, (own, fields) in _TRANSFORMS.items() if type(transform) is own)
    return {"kind": kind} | {field: encoded(np.asarray(getattr(transform, field)).tolist()) for field in fields}


def _require(holds: Any, what: str) -> None:
    if not holds:
        raise ValueError(f"it has no valid {what}")


def _field(record: Any, name: str, *types: type) -> Any:
    _require(isinstance(record, Mapping) and name in record and type(record[name]) in types, repr(name))
    return record[name]


def _list(record: Any, name: str, item_type: type) -> list[Any]:
    items = _field(record, name, list)
    _require(all(type(item) is item_type for item in items), repr(name))
    return items


def _read(record: Any, given: Mapping[str, Any]) -> Description:
    if (version := _field(record, "version", int)) != _VERSION:
        raise ValueError(f"its layout has version {version}, and this release reads {_VERSION}; upgrade jaxreg")
    supplied = _list(record, "supplied", str)
    if missing := [name for name in supplied if name not in given]:
        raise ValueError(f"it uses {', '.join(map(repr, missing))}, which the file cannot hold; pass each in context=")
    context = {name: decoded(value) for name, value in _field(record, "constants", dict).items()}
    context |= {name: given[name] for name in supplied}
    expressions = [_read_expression(own, context) for own in _list(record, "expressions", dict)]

    def listed(record: Any, name: str) -> tuple[Expression, ...]:
        return tuple(_at(position, expressions) for position in _list(record, name, int))

    response = None
    if (left := _field(record, "response", dict, type(None))) is not None:
        response = Response(_field(left, "kind", str), listed(left, "expressions"), _field(left, "censored", int))
        count = len(response.expressions)
        suits = {"values": count > 0, "counts": count == 2, "survival": count in (2, 3)}
        _require(suits.get(response.kind) and response.censored in (0, 1), "response")
    strata = listed(record, "strata")
    _require(all(own.levels and syntax.called(own.code) in syntax.FACTOR_CALLS for own in strata), "strata")
    terms = tuple(_read_term(term, expressions) for term in _list(record, "terms", dict))
    return Description(
        _field(record, "text", str), response, Predictors(terms), listed(record, "offsets"), strata, context
    )


def _at(position: int, expressions: list[Expression]) -> Expression:
    _require(0 <= position < len(expressions), "position of an expression")
    return expressions[position]


def _read_term(record: Record, expressions: list[Expression]) -> Term:
    parts = tuple(_read_part(part, expressions) for part in _list(record, "parts", dict))
    labels = tuple(_list(record, "labels", str))
    _require(parts and len(labels) == math.prod(part.width for part in parts), "label for each column")
    return Term(_field(record, "name", str), parts, labels)


def _read_part(record: Record, expressions: list[Expression]) -> Part:
    expression, coding = _at(_field(record, "expression", int), expressions), _field(record, "coding", str, list)
    if isinstance(coding, str):
        _require(coding in (("dummies", "treatment") if expression.levels else ("numbers",)), "coding")
        return Part(expression, coding)  # type: ignore[arg-type]
    matrix = _numbers(record, "coding")
    _require(matrix.ndim == 2 and len(matrix) == len(expression.levels or ()), "coding")
    return Part(expression, matrix)


def _read_expression(record: Record, context: Mapping[str, Any]) -> Expression:
    columns = tuple(
        ColumnType(_field(own, "name", str), _field(own, "kind", str), _levels(own))
        for own in _list(record, "columns", dict)
    )
    names = [column.name for column in columns]
    code = syntax.with_aliases(_field(record, "text", str), names)
    check_allowed(code, context)
    _require([use.name for use in syntax.uses_in(code)] == names, "type for each column")
    _require(all(column.kind in get_args(Kind) for column in columns), "type for each column")
    levels = None if _field(record, "levels", list, type(None)) is None else _levels(record)
    width = _field(record, "width", int)
    _require(width >= 0 if levels is None else width == len(levels) > 0, "width")
    return Expression(code, columns, tuple(map(_read_transform, _list(record, "transforms", dict))), levels, width)


def _levels(record: Record) -> tuple[Any, ...]:
    levels = tuple(decoded(_field(record, "levels", list)))
    _require(len(set(levels)) == len(levels), "levels")
    return levels


def _numbers(record: Record, name: str) -> Array:
    values = np.array(decoded(_field(record, name, list, dict, float, int)), np.float64)
    _require(not np.isnan(values).any(), repr(name))
    return values


def _read_transform(record: Record) -> Transform:
    _require((kind := _field(record, "kind", str)) in _TRANSFORMS, "kind of transform")
    transform, names = _TRANSFORMS[kind]
    flags = {"degree": int, "right": bool}
    fields = {name: _field(record, name, flags[name]) if name in flags else _numbers(record, name) for name in names}
    if transform is Scaling:
        return Scaling(**fields)
    degree, edges = fields.get("degree", 1), np.size(fields.get("edges", (0, 1)))
    shapes = {"centres": (degree,), "norms": (degree,), "edges": (edges,), "mixture": (edges + 1, edges - 1)}
    suits = all(np.shape(value) == shapes.get(name, ()) for name, value in fields.items())
    _require(suits and edges >= 2 and 1 <= degree <= _HIGHEST_DEGREE, kind)
    return transform(origin=np.zeros(2), **fields)  # a formula's bases work in float64, where the origin is 0
