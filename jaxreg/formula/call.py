"""Turn a verb's formula and frame into its usual arguments, and leave what was learned with its fits."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxreg.core.tree import Array, is_traced
from jaxreg.data import frames
from jaxreg.data.convert import per_row
from jaxreg.engine.arguments import Arguments, check_model
from jaxreg.families import Binomial, Cox
from jaxreg.folds import Folds
from jaxreg.formula import response, smooths, syntax
from jaxreg.formula.learned import LearnedFormula, ParsedFormula
from jaxreg.formula.rows import Rows, as_frame
from jaxreg.models.base import Model
from jaxreg.results.fit import Fit, map_fits


class Call(NamedTuple):
    """A verb's model and arguments, with arrays in place of any formula and of the names of columns."""

    model: Model
    arguments: Arguments
    formula: LearnedFormula | None = None
    offset_was_array: bool = False  # so new rows need one too

    def with_formula[Tree](self, result: Tree) -> Tree:
        def attach(fit: Fit) -> Fit:
            return fit._with(metadata=fit.metadata._replace(formula=self.formula, offset=self.offset_was_array))

        return result if self.formula is None else map_fits(attach, result)


def resolve(model: Model, arguments: Arguments, context: Mapping[str, Any] | None) -> Call:
    check_model(model)
    given = {name: getattr(arguments, name) for name in ("weights", "offset", "folds")}
    given["clusters"] = getattr(model, "clusters", None)
    named = {argument: value for argument, value in given.items() if isinstance(value, str)}
    if leaves_one_out := named.get("folds") == "loo":
        del named["folds"]
    if isinstance(arguments.X, str):
        frame = _checked_frame(arguments.y, named, leaves_one_out)
        frames.check_aligned(frame=frame, **given)
        return _of_formula(model, arguments, frame, named, context or {})
    named.pop("folds", None)  # the engine lists what folds may be
    if named or context is not None:
        raise TypeError(
            f"{f'{next(iter(named))} names a column, which' if named else 'context'} needs a formula in place of X and "
            'a frame in place of y, as in jr.fit(model, "y ~ a + b", frame)'
        )
    return Call(model, arguments)


def _checked_frame(frame: Any, named: dict[str, str], leaves_one_out: bool) -> Any:
    has_records = isinstance(frame, list) and bool(frame) and isinstance(frame[0], Mapping)
    has_fields = isinstance(frame, np.ndarray) and frame.dtype.names
    if not (frames.is_frame(frame) or isinstance(frame, Mapping) or has_records or has_fields):
        raise TypeError(
            "a formula needs a frame in place of y: a pandas, polars or Arrow table, or a dict of columns; "
            f"got {type(frame).__name__}"
        )
    frame = as_frame(frame)
    columns = frames.frame_names(frame)
    for argument, name in named.items():
        if name not in columns:
            raise ValueError(f"{argument} names the column {name!r}, which the frame lacks")
    if leaves_one_out and "loo" in columns:
        raise ValueError(
            'folds="loo" may mean leave-one-out or the frame\'s column of that name; rename the column, or pass '
            'frame["loo"] itself'
        )
    return frame


def _of_formula(
    model: Model, arguments: Arguments, frame: Any, named: dict[str, str], context: Mapping[str, Any]
) -> Call:
    formula, n = ParsedFormula(arguments.X, frame, named.values(), model.takes_smooths), len(frame)
    model, binomial = _suited(model, formula), isinstance(model.family, Binomial)
    weights, offset, folds = arguments.weights, arguments.offset, arguments.folds
    if "weights" in named:
        weights = frames.numbers_of(Rows(frame, {}).read(weights), f"weights column {weights!r}")
    elif weights is not None:
        weights = per_row(weights, "weights", n)
    if "offset" in named:
        formula.right.offsets.append(syntax.Use("value", offset).alias)
        offset = None

    rows = _live_rows(frame, context, weights, folds)
    if binomial and (trials := response.learn(formula.left, rows, binomial).read(rows)[1]) is not None:
        weights = trials if weights is None else weights * trials
        rows = _live_rows(frame, context, rows.live & (trials > 0), None)
    learned = formula.learn(rows, model.centres, binomial)
    y, total_offset = learned.response(rows)[0], learned.offset(rows)
    if total_offset is not None and offset is not None:
        total_offset = (per_row(offset, "offset", n, y.shape).T + total_offset).T
    if "clusters" in named:
        model = model.replace(clusters=_labels(named["clusters"], rows))
    if model.takes_smooths:
        model = model.with_smooths(smooths.layout(formula.right.smooths, learned.right, context))
    arguments = arguments._replace(
        X=learned.predictors(rows),
        y=y,
        weights=weights,
        offset=offset if total_offset is None else total_offset,
        folds=_labels(folds, rows) if "folds" in named else folds,
    )
    return Call(model.with_terms(learned.right.groups), arguments, learned, offset is not None)


def _suited(model: Model, formula: ParsedFormula) -> Model:
    """The model that the formula asks for."""
    if not formula.left:
        raise ValueError(f'formula has no response; write it before the ~, as in "y ~ a + b". Got {formula.text!r}')
    if formula.is_survival != isinstance(model.family, Cox):
        raise ValueError('formula must have Surv(time, event) on its left for family="cox", and for no other')
    if model.takes_smooths and not formula.right.smooths:
        raise ValueError("formula has no s() term, which is the only kind of smooth; add one, or use jr.GLM")
    if formula.right.intercept or not model.has_intercept:
        return model
    if not hasattr(model, "intercept"):
        raise ValueError(
            f"formula removes the intercept, and {type(model).__name__} cannot do without one; take out `- 1` or `0 +`"
        )
    return model.replace(intercept=False)


def _live_rows(frame: Any, context: Mapping[str, Any], weights: Array | None, folds: Any) -> Rows:
    """The rows that have weight and are in some fold, as far as that is known while tracing."""
    live = np.ones(len(frame), bool) if weights is None or is_traced(weights) else np.asarray(weights) != 0
    if isinstance(folds, Folds):
        sides = (folds.train, folds.test)
        if all(not is_traced(side) and side.shape[1:] == live.shape for side in sides):
            live &= np.concatenate(sides).any(0)
    if not live.any():
        raise ValueError("frame must have at least one row whose weights, and any trials, are not 0")
    return Rows(frame, context, live)


def _labels(name: str, rows: Rows) -> Array:
    variable = rows.read(name)
    return rows.spread(np.array(variable.levels)[variable.values] if variable.kind == "factor" else variable.values)
