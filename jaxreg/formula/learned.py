"""What a whole formula has learned from a frame."""

import copy
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jaxreg.core.tree import Array, present
from jaxreg.data import frames
from jaxreg.formula import expressions, parsing, predictors, record, response, syntax
from jaxreg.formula.description import Description
from jaxreg.formula.expressions import Expression
from jaxreg.formula.rows import Rows, has_entry_for_each_row
lazy from jaxreg.formula import evaluation


class LearnedFormula(Description):
    """The types, levels and knots that turn any frame into a model's arguments. It holds no rows."""

    @property
    def variables(self) -> tuple[str, ...]:
        """The columns of a frame that `predictors` reads."""
        return self.right.variables

    @property
    def column_terms(self) -> list[predictors.Term]:
        return [self.right.terms[term] for term in self.right.groups]

    @property
    def has_offset(self) -> bool:
        return bool(self.offsets)

    def predictors(self, frame: Any) -> Array:
        """X `(m, p)`, with the names of its columns."""
        return self.right.matrix(self._rows(frame))

    def offset(self, frame: Any) -> Array | None:
        """The sum of the `offset()` terms and of a column that `offset=` named."""
        if not self.offsets:
            return None
        rows = self._rows(frame)
        return rows.spread(np.sum([own.column(rows, "an offset") for own in self.offsets], 0))

    def strata(self, frame: Any) -> Array | None:
        """Each row's level for `strata(a)`, and text such as "a=1, b=u" for `strata(a, b)`."""
        if not self.stratifiers:
            return None
        rows = self._rows(frame)
        labels = [np.array(present(own.levels))[own.values(rows)] for own in self.stratifiers]
        if len(labels) > 1:
            names = [syntax.with_names(syntax.arguments(own.code)[0][0]) for own in self.stratifiers]
            labels = [np.array([", ".join(map("{}={}".format, names, row, strict=True)) for row in zip(*labels)])]
        return rows.spread(labels[0])

    def response(self, frame: Any) -> tuple[Any, Array | None]:
        """y as a verb takes it, and the trials if it is a share of them."""
        rows = self._rows(frame)
        return self.left.read(rows, self.strata(rows)) if self.left else (None, None)

    def to_record(self) -> record.Record:
        """JSON data for `from_record`. A formula that could not be loaded again is a `ValueError`."""
        return record.write(self)

    def live_rows(self, frame: Any, live: Array) -> Rows:
        return Rows(frame, self.context, live)

    def _rows(self, frame: Any) -> Rows:
        return frame if isinstance(frame, Rows) else Rows(frame, self.context)

    def __repr__(self) -> str:
        return f"LearnedFormula({self.text!r})"


def from_record(stored: Any, context: Mapping[str, Any]) -> LearnedFormula:
    """From what `to_record` gave, which is checked and not trusted. `context` supplies the user's own functions."""
    return LearnedFormula(**vars(record.read(stored, context)))


class ParsedFormula:
    """A formula that has been read against the columns of a frame. `.` leaves out those that are `set_aside`."""

    def __init__(self, text: str, frame: Any, set_aside: Collection[str] = (), takes_smooths: bool = False) -> None:
        if not isinstance(text, str):
            raise TypeError(f'formula must be a string, such as "y ~ a + b"; got {type(text).__name__}')
        columns = frames.frame_names(frame)
        frames.check_distinct(columns, "frame")
        self.text = text
        self.left, right = syntax.sides(syntax.with_aliases(text, set(columns)))
        left_out = {*set_aside, *(use.name for use in syntax.uses_in(self.left))}
        self.right = parsing.right_side(right, [name for name in columns if name not in left_out], takes_smooths)
        self.is_survival = bool(self.left) and syntax.called(self.left) == "Surv"
        if self.right.strata and not self.is_survival:
            raise ValueError("formula has strata(), which needs Surv(time, event) on its left and the Cox family")

    def learn(self, rows: Rows, intercept: bool, binomial: bool = False) -> LearnedFormula:
        """Factors are coded for a model with or without an `intercept`."""
        left, power = (
            response.learn(self.left, rows, binomial) if self.left else None,
            "^" if "^" in self.text else " ** ",
        )
        terms = predictors.learn(self.right.terms, intercept, rows, power).terms
        terms += tuple(term for smooth in self.right.smooths for term in smooth.learn(rows, power))
        learned = LearnedFormula(
            text=self.text,
            left=left,
            right=predictors.Predictors(terms),
            offsets=tuple(expressions.learn(code, rows).expression for code in self.right.offsets),
            stratifiers=tuple(expressions.learn(syntax.as_factor(code), rows).expression for code in self.right.strata),
            context={},
        )
        return dataclasses.replace(learned, context=_kept_context(learned.expressions, rows))


def _kept_context(users: list[Expression], rows: Rows) -> dict[str, Any]:
    """The names that new rows need. Lists and arrays are copied, so that the caller cannot change a fit."""
    kept = {}
    for name in sorted({name for own in users for name in syntax.names_in(own.code) if name in rows.context}):
        value = rows.context[name]
        if value is not evaluation.FUNCTIONS.get(name) and not has_entry_for_each_row(value, rows.frame):
            value = value.item() if isinstance(value, np.floating) else value  # as it would be stored
            kept[name] = copy.deepcopy(value) if isinstance(value, list | np.ndarray) else value
    return kept
