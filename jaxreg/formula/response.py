"""The left side of a formula: numbers, labels, binomial counts or survival times."""

import dataclasses
import re
from typing import Any, Literal

import numpy as np

from jaxreg.core.tree import Array
from jaxreg.data import frames
from jaxreg.data.survival import Survival
from jaxreg.data.variables import EPOCH
from jaxreg.formula import expressions, syntax
from jaxreg.formula.expressions import Expression
from jaxreg.formula.rows import Rows
lazy from jaxreg.formula import evaluation

ResponseKind = Literal["values", "counts", "survival"]

_SURV_ARGUMENTS = ("time", "time2", "event")  # as in R
_DIFFERENCE = re.compile(f"{syntax.ALIAS.pattern} - {syntax.ALIAS.pattern}")


@dataclasses.dataclass(frozen=True, eq=False)
class Response:
    kind: ResponseKind
    expressions: tuple[Expression, ...]  # the targets; successes and failures; or any start, the time and the event
    censored: int = 0  # the event's value in a censored row

    def read(self, rows: Rows, strata: Array | None = None) -> tuple[Any, Array | None]:
        """y, and the trials if it is a share of them."""
        if self.kind == "survival":
            return self._survival(rows, strata), None
        if self.kind == "counts":
            return self._shares(rows)
        if len(self.expressions) == 1 and (levels := self.expressions[0].levels) is not None:
            return _labels(rows.spread(self.expressions[0].values(rows)), levels, rows.index), None
        if factor := next((own for own in self.expressions if own.levels is not None), None):
            raise ValueError(f"formula has several targets, so each must be a number, which {factor.name} is not")
        y = np.concatenate([own.values(rows) for own in self.expressions], 1)
        if y.shape[1] == len(self.expressions) > 1:
            return frames.labelled(rows.spread(y), tuple(own.name for own in self.expressions), rows.index), None
        return _for_frame(y[:, 0] if y.shape[1] == 1 else y, rows), None

    def _shares(self, rows: Rows) -> tuple[Array, Array]:
        successes, failures = (own.column(rows, "a count in cbind()") for own in self.expressions)
        if (bad := (successes < 0) | (failures < 0)).any():
            raise ValueError(f"cbind(successes, failures) has a negative count: first at row {rows.first(bad)}")
        trials = successes + failures
        return _for_frame(successes / np.where(trials > 0, trials, 1), rows), rows.spread(trials)

    def _survival(self, rows: Rows, strata: Array | None) -> Survival:
        *start, time = (_for_frame(_times(own, rows), rows) for own in self.expressions[:-1])
        status = self.expressions[-1]
        event = _events(status, rows) - self.censored
        if (bad := (event != 0) & (event != 1)).any():
            raise ValueError(
                f"the event of Surv() must hold 0 and 1, or else 1 and 2, for censored rows and events; {status.name} "
                f"is {event[bad.argmax()] + self.censored:g} at row {rows.first(bad)}. Write a test such as status == 2"
            )
        return Survival(time, rows.spread(event == 1), start=start[0] if start else None, strata=strata)


def learn(code: str, rows: Rows, binomial: bool) -> Response:
    """For a `binomial` model, `cbind` holds counts; for any other, targets."""
    function = syntax.called(code)
    if function == "Surv":
        times = _learn_each(_surv_arguments(code), rows)
        status = _events(times[-1], rows)
        return Response("survival", times, int(status.min() >= 1 and status.max() == 2))
    if function != "cbind":
        return Response("values", _learn_each(syntax.summands(code), rows))
    given, named = syntax.arguments(code)
    columns = _learn_each([*given, *named.values()], rows)
    if not columns or (binomial and len(columns) != 2):
        raise ValueError("formula must give cbind() its targets, or for the binomial family (successes, failures)")
    return Response("counts" if binomial else "values", columns)


def _learn_each(codes: list[str], rows: Rows) -> tuple[Expression, ...]:
    return tuple(expressions.learn(code, rows).expression for code in codes)


def _surv_arguments(code: str) -> list[str]:
    given, named = syntax.arguments(code)
    by_name = dict(zip((name for name in _SURV_ARGUMENTS if name not in named), given)) | named
    ordered = [by_name[name] for name in _SURV_ARGUMENTS if name in by_name]
    if "time" not in by_name or not 2 <= len(ordered) == len(given) + len(named):
        raise ValueError(f"formula has {syntax.with_names(code)}; write Surv(time, event) or Surv(start, stop, event)")
    return ordered


def _events(status: Expression, rows: Rows) -> Array:
    return status.column(rows, "the event of Surv(), such as status == 'dead',")


def _times(expression: Expression, rows: Rows) -> Array:
    """A column of times, or the difference of two, keeps its type: `Survival` takes durations and refuses dates."""
    days, kinds = expression.column(rows, "a time in Surv()"), [column.kind for column in expression.columns]
    if not kinds or "number" in kinds or "factor" in kinds:
        return days
    times = [variable.values for variable in expression.variables(rows).values()]
    if syntax.ALIAS.fullmatch(expression.code):
        return EPOCH + times[0] if kinds == ["date"] else times[0]
    return times[0] - times[-1] if _DIFFERENCE.fullmatch(expression.code) and kinds[0] == kinds[-1] else days


def _labels(codes: Array, levels: tuple[Any, ...], index: Any) -> Any:
    """Plain text where that implies the order of the levels, and otherwise a categorical."""
    if all(isinstance(level, str) for level in levels) and list(levels) == sorted(levels):
        return frames.labelled(np.array(levels, object)[codes], None, index)
    labels = evaluation.as_categorical(codes, levels)
    labels.row_index = index
    return labels


def _for_frame(values: Array, rows: Rows) -> Array:
    return frames.labelled(rows.spread(values), None, rows.index)
