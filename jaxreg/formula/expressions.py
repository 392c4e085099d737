"""One expression of a formula, such as `log(dose)`: what it learns from a frame, and its values on any rows."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxreg.core.tree import Array
from jaxreg.data import frames
from jaxreg.data.variables import Variable, read_variable
from jaxreg.formula import syntax
from jaxreg.formula.rows import Rows
from jaxreg.formula.schema import ColumnType, FactorOptions, Transform
from jaxreg.formula.syntax import Use
lazy from jaxreg.formula import evaluation


@dataclasses.dataclass(frozen=True, eq=False)
class Expression:
    """It holds none of the rows that it learned from."""

    code: str  # without the options of the calls that have learned
    columns: tuple[ColumnType, ...]  # one for each use of a column in the code
    transforms: tuple[Transform, ...]  # one for each call that has learned, in the order in which they run
    levels: tuple[Any, ...] | None  # if it is a factor
    width: int  # its columns of numbers, or its levels

    @property
    def name(self) -> str:
        return syntax.with_names(self.code)

    def variables(self, rows: Rows) -> dict[Use, Variable]:
        """The columns that it uses, in the types that were learned."""
        return {use: own.conform(rows.read(own.name)) for use, own in zip(syntax.uses_in(self.code), self.columns)}

    def values(self, rows: Rows) -> Array:
        """At the live rows: numbers `(m, width)`, or for a factor the position of each row's level `(m,)`."""
        if self not in rows.evaluated:
            if syntax.summarises_rows(self.code):
                raise ValueError(
                    f"the term {self.name} would summarise the new rows, and not those of the design; use center(), "
                    "scale() or cut(), or write the number into the formula"
                )
            run = evaluation.Evaluation(self.transforms)
            rows.evaluated[self] = self._checked(_evaluated(run, self.code, self.variables(rows), rows)[0], rows)
        return rows.evaluated[self]

    def column(self, rows: Rows, what: str) -> Array:
        """Its values `(m,)` where they must be one number for each row."""
        if self.levels is not None or self.width != 1:
            raise ValueError(f"{what} must be one number for each row, which {self.name} is not")
        return self.values(rows)[:, 0]

    def _checked(self, variable: Variable, rows: Rows) -> Array:
        if (bad := variable.missing if variable.kind == "factor" else ~np.isfinite(variable.numbers())).any():
            raise ValueError(
                f"the term {self.name} is missing or infinite: first at row {rows.first(bad)}; a value there is "
                "outside its range, so drop the row or change the term"
            )
        if self.levels is not None:
            variable = ColumnType(self.name, "factor", self.levels).conform(variable)
            if (unseen := variable.values >= len(self.levels)).any():
                raise ValueError(
                    f"the factor {self.name!r} has a level that the design never saw: "
                    f"{variable.levels[variable.values[unseen.argmax()]]!r} at row {rows.first(unseen)}; "
                    "drop or recode those rows"
                )
            return variable.values
        values = variable.numbers()
        values = values[:, None] if values.ndim == 1 else values
        if variable.kind == "factor" or values.shape[1] != self.width:
            raise ValueError(f"the term {self.name} does not give the {self.width} columns of numbers that it did")
        return values


class Learned(NamedTuple):
    """An expression, and what is needed only to name its columns and to code it."""

    expression: Expression
    suffixes: list[str]  # what each column of numbers adds to its name
    options: FactorOptions


def learn(code: str, rows: Rows) -> Learned:
    if syntax.compares_logical_operand(code):
        term = syntax.with_names(code)
        raise ValueError(f"the term {term} compares the result of &, | or ~; put each comparison in brackets")
    variables = {
        use: rows.read(use.name).as_factor() if use.role == "factor" else rows.read(use.name)
        for use in syntax.uses_in(code)
    }
    run = evaluation.Evaluation()
    variable, suffixes = _evaluated(run, code, variables, rows)
    is_declared = syntax.called(code) in syntax.FACTOR_CALLS
    options = run.options if is_declared else FactorOptions()
    variable = variable.as_factor() if is_declared else variable
    levels = (options.levels or variable.levels) if variable.kind == "factor" else None
    kept = syntax.without_options(code, rows.context)
    columns = tuple(ColumnType.of(use.name, variables[use]) for use in syntax.uses_in(kept))
    expression = Expression(kept, columns, tuple(run.transforms), levels, len(suffixes if levels is None else levels))
    rows.evaluated[expression] = expression._checked(variable, rows)
    return Learned(expression, suffixes, options)


def _evaluated(run: Any, code: str, variables: dict[Use, Variable], rows: Rows) -> tuple[Variable, list[str]]:
    """The values, which may be a matrix of numbers, and what each column adds to the name."""
    if syntax.ALIAS.fullmatch(code):
        return next(iter(variables.values())), [""]
    context = {name: rows.from_context(name) for name in syntax.names_in(code) if name in rows.context}
    term = syntax.with_names(code)
    if any(hasattr(value, "__is_stateful_transform__") for value in context.values()):
        raise ValueError(f"the term {term} calls a stateful transform of formulaic, whose state a design cannot keep")
    try:
        return _as_variable(run.run(code, variables, context), len(rows))
    except NameError as error:
        reason = f"{error.name!r} is not a column of the frame, a function of formulas or a name in context"
        if error.name == "s" and syntax.called(code) == "s":
            reason = "s() is for jr.GAM; for another model, write ns() or bs()"
        elif run.known is not None:
            reason = f"{error.name!r} had an entry for each row, so it was not kept; make it a column of the frame"
        raise ValueError(f"the term {term} cannot be evaluated: {reason}") from None
    except Exception as error:
        reason = syntax.with_names(str(error) or type(error).__name__)
        raise ValueError(f"the term {term} cannot be evaluated: {reason}") from error


def _as_variable(result: Any, count: int) -> tuple[Variable, list[str]]:
    keys = list(result) if isinstance(result, Mapping) else frames.column_names(result)
    values = np.column_stack(list(result.values())) if isinstance(result, Mapping) else result
    values = values if np.ndim(values) else np.full(count, values)
    if np.ndim(values) > 2 or len(values) != count:
        raise ValueError(f"it must have one entry for each of the {count} rows; got shape {np.shape(values)}")
    if np.ndim(values) == 1:
        return read_variable(values), [""]
    matrix = np.asarray(values, np.float64)
    return Variable("number", matrix), [f"[{key}]" for key in keys or range(matrix.shape[1])]
