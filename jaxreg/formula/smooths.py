"""The `s()` terms of an additive model. Each passes its variable on as a column, and its `by` as dummies."""

import ast
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from jaxreg.data.convert import whole_number
from jaxreg.formula import predictors, syntax
from jaxreg.formula.predictors import Predictors, Term
from jaxreg.formula.rows import Rows
from jaxreg.smoothing.additive import Smooth, Terms


class WrittenSmooth(NamedTuple):
    """The code of each argument."""

    x: str
    k: str | None
    by: str | None

    @classmethod
    def of(cls, code: str) -> Self:
        given, options = syntax.arguments(code)
        if len(given) != 1 or not options.keys() <= {"k", "by", "bs"} or options.get("bs", "'cr'") != "'cr'":
            raise ValueError(
                f"formula has {syntax.with_names(code)}; a smooth is a cubic spline in one variable, written s(x), "
                "with the options k= and by="
            )
        return cls(given[0], options.get("k"), options.get("by"))

    def learn(self, rows: Rows, power: str) -> list[Term]:
        def term_of(code: str) -> Term:
            return predictors.learn([(code,)], False, rows, power).terms[0]

        x = term_of(self.x)
        x.parts[0].expression.column(rows, "the variable of s()")
        if self.by is None:
            return [x._replace(labels=(f"s({x.name})",))]
        by = term_of(self.by)
        if by.parts[0].expression.levels is None:
            raise ValueError(f"by of s() must be a factor; write C({by.name}) if each of its values is a level")
        labels = tuple(f"s({x.name}):{label}" for label in by.labels)
        return [x._replace(labels=(f"s({x.name}, by={by.name})",)), by._replace(labels=labels)]

    def knots(self, context: Mapping[str, Any]) -> int:
        """0 for the model's own number."""
        if self.k is None:
            return 0
        match syntax.parsed(self.k):
            case ast.Constant(value):
                return whole_number(value, "k of s()", 3)
            case ast.Name(name) if name in context:
                return whole_number(context[name], "k of s()", 3)
        raise ValueError(f"k of s() must be a number, or a name in context; got {syntax.with_names(self.k)}")


def layout(written: list[WrittenSmooth], right: Predictors, context: Mapping[str, Any]) -> Terms:
    """The part that each column of X plays. The terms that the smooths have learned come last in `right`."""
    columns = [tuple(np.flatnonzero(right.groups == term).tolist()) for term in range(len(right.terms))]
    n_ordinary = len(columns) - sum(1 + (smooth.by is not None) for smooth in written)
    remaining, smooths = iter(columns[n_ordinary:]), []
    for smooth in written:
        (x,) = next(remaining)
        levels = [None] if smooth.by is None else next(remaining)
        smooths += [Smooth(x, smooth.knots(context), level) for level in levels]
    return Terms(tuple(filter(None, columns[:n_ordinary])), tuple(smooths))
