"""What a stored expression may contain, so that evaluating it runs no code from the file."""

import ast
from collections.abc import Container

import numpy as np

from jaxreg.formula import syntax

_FUNCTIONS = ("I", *syntax.FACTOR_CALLS, *syntax.LEARNING_CALLS, *syntax.MATHS)
_NUMPY_FUNCTIONS, _NUMPY_CONSTANTS = ("where", "clip"), ("pi", "e", "inf")  # beside the elementwise ufuncs
_TIME_FIELDS = (
    "year", "quarter", "month", "day", "hour", "minute", "second", "microsecond", "date", "weekday", "dayofweek",
    "day_of_week", "dayofyear", "day_of_year", "days_in_month", "is_leap_year", "is_month_start", "is_month_end",
    "is_quarter_start", "is_quarter_end", "is_year_start", "is_year_end", "days", "seconds", "microseconds",
)  # fmt: skip
_OPERATORS = (
    ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow, ast.UAdd, ast.USub,
    ast.BitAnd, ast.BitOr, ast.Invert, ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE,
)  # fmt: skip


def check_allowed(code: str, context: Container[str]) -> None:
    """Raise unless the code has only columns, constants, operators, known functions and names of the `context`."""
    pending = [syntax.parsed(code)]
    while pending:
        node = pending.pop()
        if (operands := _operands(node, context)) is None:
            raise ValueError(
                f"the term {syntax.with_names(code)} has {syntax.with_names(ast.unparse(node))}, and a stored formula "
                "may use only columns, constants, arithmetic, comparisons and the functions of formulas; make it a "
                "column of the frame, or a function in context"
            )
        pending += operands


def _operands(node: ast.expr, context: Container[str]) -> list[ast.expr] | None:
    """The parts that remain to be checked, or None if the node itself is not allowed."""
    match node:
        case ast.Constant(None | int() | float() | str()):
            return []
        case ast.Name(name) if name in context or syntax.ALIAS.fullmatch(name):
            return []
        case ast.Attribute(ast.Name("np"), name) if name in _NUMPY_CONSTANTS:
            return []
        case ast.Attribute(ast.Attribute(ast.Name() as column, "dt"), field) if field in _TIME_FIELDS:
            return [column]
        case ast.List(items) | ast.Tuple(items):
            return items
        case ast.UnaryOp(operator, operand) if isinstance(operator, _OPERATORS):
            return [operand]
        case ast.BinOp(left, operator, right) if isinstance(operator, _OPERATORS):
            return [left, right]
        case ast.Compare(left, operators, others) if all(isinstance(own, _OPERATORS) for own in operators):
            return [left, *others]
        case ast.Call(function, given, named) if _is_function(function, context) and all(own.arg for own in named):
            return [*given, *(own.value for own in named)]
    return None


def _is_function(node: ast.expr, context: Container[str]) -> bool:
    match node:
        case ast.Name(name):
            return name in _FUNCTIONS or name in context
        case ast.Attribute(ast.Name("np"), name):
            function = vars(np).get(name)
            return name in _NUMPY_FUNCTIONS or (isinstance(function, np.ufunc) and function.signature is None)
    return False
