"""X and y from a formula and a frame, and X again for new rows."""

import contextlib
import dataclasses
import importlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxreg.core.tree import Array
from jaxreg.data import frames
from jaxreg.data.variables import Variable, read_variable
from jaxreg.formula import syntax
from jaxreg.formula.schema import ColumnType, check_complete, check_text
from jaxreg.formula.syntax import Use


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FormulaDesign:
    """`X (n, p)` without an intercept column, `y`, and for each column its name and the term that it came from."""

    X: Array
    y: Array | None
    names: list[str]
    groups: Array
    terms: list[str]
    _predictors: "_Side"

    def transform(self, frame: Any) -> Array:
        """X for new rows, with the types, knots and levels that were learned."""
        frame = _as_frame(frame)
        return frames.labelled(self._predictors.matrix(frame), tuple(self.names), frames.row_index(frame))

    def __repr__(self) -> str:
        return f"Design of {len(self.X)} rows and {len(self.names)} columns, from the terms {' + '.join(self.terms)}"


def design(formula: str, frame: Any, *, context: Mapping[str, Any] | None = None) -> FormulaDesign:
    """Build X and y from a pandas, polars or Arrow frame. A formula is Python code: never take one from a stranger.

    `.` stands for every column that the response does not use, `a:b` for a product, and `poly`, `cut`, `bs` and `ns`
    for `jr.basis`. Numbers become float64, dates and durations become days, and text and categories become dummies.
    `context` supplies further names. No row is ever dropped. Wilkinson and Rogers (1973), "Symbolic description of
    factorial models for analysis of variance".

    >>> frame = {"y": y, "x": X[:, 0], "kind": np.where(X[:, 1] > 0, "up", "down")}
    >>> made = jr.design("y ~ kind + ns(x, df=2)", frame)
    >>> made.names, made.groups.tolist()
    (['kind[T.up]', 'ns(x, df=2)[1]', 'ns(x, df=2)[2]'], [0, 1, 1])
    """
    if not isinstance(formula, str):
        raise TypeError(f'formula must be a string, such as "y ~ a + b"; got {type(formula).__name__}')
    frame, context = _as_frame(frame), dict(context or {})
    columns, index = frames.frame_names(frame), frames.row_index(frame)
    frames.check_distinct(columns, "frame")
    frames.check_aligned(**{f"context[{name!r}]": value for name, value in context.items()}, frame=frame)
    left, right = syntax.sides(syntax.with_aliases(formula, columns))
    in_response = {use.position for use in syntax.uses_in(left)}
    dot = [Use("value", position) for position in range(len(columns)) if position not in in_response]
    with _errors_naming(columns):
        terms = _terms().parse(right, dot)
    _check_supported(terms)
    predictors, X = _Side.learn(terms, frame, context)

    def shown(label: Any) -> str:
        return syntax.with_names(str(label).replace(" ** ", "^") if "^" in formula else str(label), columns)

    widths = {shown(term): len(own) for term, own in predictors.spec.term_indices.items() if term != "1"}
    names = [shown(name) for name in predictors.labels]
    return FormulaDesign(
        X=frames.labelled(X, tuple(names), index),
        y=_response(left, frame, context) if left else None,
        names=names,
        groups=np.repeat(np.arange(len(widths)), list(widths.values())),
        terms=list(widths),
        _predictors=predictors,
    )


def _terms() -> Any:
    return importlib.import_module("jaxreg.formula.terms")


def _as_frame(frame: Any) -> Any:
    return frame if frames.is_frame(frame) else _terms().as_frame(frame)


@contextlib.contextmanager
def _errors_naming(columns: tuple[str, ...]) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        error.args = (syntax.with_names(str(error), columns),)
        raise


def _check_supported(terms: Any) -> None:
    if not isinstance(terms, _terms().formulaic.SimpleFormula):
        raise ValueError("formula must have one set of predictors, with no `|` or second `~`")
    if "1" not in list(terms):
        raise ValueError(
            "formula removes the intercept, which a design cannot pass on; take out `- 1` or `0 +`, and give the "
            "model intercept=False. C(x, spans_intercept=False) keeps every level of a factor"
        )
    if any(factor.expr.startswith("offset(") for term in terms for factor in term.factors):
        raise ValueError("formula has an offset, which a design cannot pass on; give it to the verb as offset=")


def _response(left: str, frame: Any, context: Mapping[str, Any]) -> Any:
    columns, uses = frames.frame_names(frame), syntax.uses_in(left)
    if len(uses) == 1 and left.replace(" ", "") in (uses[0].alias, f"C({uses[0].alias})"):
        variable = _read(frame, uses[0].position, columns[uses[0].position])
        variable = variable.as_factor() if uses[0].role == "factor" else variable
        if variable.declared:
            labels = _terms().as_categorical(variable)
            labels.row_index = frames.row_index(frame)
            return labels
        y = np.array(variable.levels, object)[variable.values] if variable.kind == "factor" else variable.numbers()
    elif left.startswith("C("):
        raise ValueError("formula gives options to C() in its response; make that column a categorical instead")
    else:
        with _errors_naming(columns):
            terms = _terms().parse(f"0 + {left}", [])
        y = _Side.learn(terms, frame, context)[1]
        y = y[:, 0] if y.shape[1] == 1 else y
    return frames.labelled(y, None, frames.row_index(frame))


def _read(frame: Any, position: int, name: str) -> Variable:
    variable = read_variable(frames.column_at(frame, position))
    check_complete(name, variable)
    return variable


@dataclasses.dataclass(frozen=True)
class _Side:
    """What one side of a formula has learned from a frame. It holds none of the rows."""

    spec: Any  # formulaic's
    schema: dict[Use, ColumnType]
    columns: tuple[str, ...]  # of that frame, which aliases refer to by position
    context: Mapping[str, Any]

    @classmethod
    def learn(cls, terms: Any, frame: Any, context: Mapping[str, Any]) -> tuple["_Side", Array]:
        """Also its matrix for this frame."""
        columns, variables = frames.frame_names(frame), {}
        expressions = dict.fromkeys(factor.expr for term in terms for factor in term.factors)
        for expression in expressions:
            if syntax.compares_logical_operand(expression):
                term = syntax.with_names(expression, columns)
                raise ValueError(f"the term {term} compares the result of &, | or ~; put each comparison in brackets")
        for use in syntax.uses_in(" ".join(expressions)):
            variable = _read(frame, use.position, columns[use.position])
            if use.alias in expressions:
                check_text(columns[use.position], variable)
            variables[use] = variable.as_factor() if use.role == "factor" else variable
        schema = {use: ColumnType.of(columns[use.position], variable) for use, variable in variables.items()}
        values, spec = cls(terms, schema, columns, context)._evaluate(variables, frame)
        return cls(spec, schema, columns, context), values

    @property
    def labels(self) -> list[str]:
        return _without_intercept(self.spec)

    def matrix(self, frame: Any) -> Array:
        for factor in self.spec.factors:
            if syntax.summarises_rows(factor.expr):
                raise ValueError(
                    f"the term {syntax.with_names(factor.expr, self.columns)} would summarise the new rows, and not "
                    "those of the design; use center(), scale() or cut(), or write the number into the formula"
                )
        names = tuple(own.name for own in self.schema.values())
        positions = frames.positions_of(names, frames.frame_names(frame), "frame")
        variables = {
            use: own.conform(_read(frame, position, own.name))
            for (use, own), position in zip(self.schema.items(), positions)
        }
        return self._evaluate(variables, frame)[0]

    def _evaluate(self, variables: dict[Use, Variable], frame: Any) -> tuple[Array, Any]:
        index = frames.row_index(frame)
        with _errors_naming(self.columns):
            try:
                matrix = _terms().evaluate(
                    self.spec, variables, range(len(frame)) if index is None else index, self.context
                )
            except _terms().UnseenLevelError as error:
                raise ValueError(f"{self._first_unseen(variables, error)}; drop or recode those rows") from None
            labels = _without_intercept(matrix.model_spec)
            values = np.array(matrix[labels], np.float64, order="C")
            if (bad := ~np.isfinite(values)).any():
                row, column = np.unravel_index(bad.argmax(), bad.shape)
                raise ValueError(
                    f"the term {labels[column]} is missing or infinite: first at row {row}; a value there is outside "
                    "its range, so drop the row or change the term"
                )
        return values, matrix.model_spec

    def _first_unseen(self, variables: dict[Use, Variable], levels: Any) -> str:
        for use, own in self.schema.items():
            if unseen := [level for level in variables[use].levels[len(own.levels) :] if repr(level) in str(levels)]:
                row = (variables[use].values == variables[use].levels.index(unseen[0])).argmax()
                return f"frame column {own.name!r} has a level that the design never saw: {unseen[0]!r} at row {row}"
        return f"frame has levels that the design never saw: {levels}"


def _without_intercept(spec: Any) -> list[str]:
    return [label for label in spec.column_names if label != "Intercept"]
