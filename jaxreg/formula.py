"""Design matrices from R-style formulas, on formulaic."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxreg import basis
from jaxreg.core.tree import Array
from jaxreg.extras import require


class NamedColumns(np.ndarray):
    """An array whose column names reach the fit. Anything computed from it has none."""

    columns: tuple[str, ...] | None = None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FormulaDesign:
    """`X (n, p)` without an intercept column, `y`, and for each column its name and the term that it came from."""

    X: Array
    y: Array | None
    names: list[str]
    groups: Array
    terms: list[str]
    _spec: Any
    _context: Mapping[str, Any]

    def transform(self, frame: Any) -> Array:
        """X for new rows, with the knots and levels that were learned."""
        return _columns(_evaluate(self._spec, frame, self._context))

    def __repr__(self) -> str:
        return f"Design of {len(self.X)} rows and {len(self.names)} columns, from the terms {' + '.join(self.terms)}"


def design(formula: str, frame: Any, *, context: Mapping[str, Any] | None = None) -> FormulaDesign:
    """Build X and y from a pandas or polars frame. A formula is Python code: never take one from a stranger.

    `.` stands for all other columns, `a:b` for a product, and `poly`, `cut`, `bs` and `ns` for `jr.basis`.
    Text and categories become dummies. `context` supplies further names. No row is ever dropped.

    >>> frame = {"y": y, "x": X[:, 0], "kind": np.where(X[:, 1] > 0, "up", "down")}
    >>> made = jr.design("y ~ kind + ns(x, df=2)", frame)
    >>> made.names, made.groups.tolist()
    (['kind[T.up]', 'ns(x, df=2)[1]', 'ns(x, df=2)[2]'], [0, 1, 1])
    """
    if not isinstance(formula, str):
        raise TypeError(f'formula must be a string, such as "y ~ a + b"; got {type(formula).__name__}')
    frame, context = _as_pandas(frame), dict(context or {})
    matrices = _evaluate(formula, frame, context)
    right, y = getattr(matrices, "rhs", matrices), None
    if right is not matrices:
        name = formula.partition("~")[0].strip().strip("`")
        computed = np.asarray(matrices.lhs, float)
        computed = computed[:, 0] if computed.shape[1] == 1 else computed
        y = frame[name].to_numpy() if name in frame.columns else computed
    X = _columns(right)
    widths = {str(term): len(columns) for term, columns in right.model_spec.term_indices.items() if str(term) != "1"}
    return FormulaDesign(
        X,
        y,
        list(X.columns),
        np.repeat(np.arange(len(widths)), list(widths.values())),
        list(widths),
        right.model_spec,
        context,
    )


def _as_pandas(frame: Any) -> Any:
    pandas = require("pandas", "formula")
    if isinstance(frame, pandas.DataFrame):
        return frame
    if not hasattr(frame, "get_columns"):
        return pandas.DataFrame(frame)

    def converted(series: Any) -> Any:
        levels = getattr(series.dtype, "categories", None)
        if hasattr(levels, "to_list"):
            return pandas.Categorical(series.to_list(), levels.to_list())
        return series.to_numpy()

    return pandas.DataFrame({series.name: converted(series) for series in frame.get_columns()})


def _evaluate(formula: Any, frame: Any, context: Mapping[str, Any]) -> Any:
    formulaic = require("formulaic", "formula")
    functions: dict[str, Callable[..., basis.Basis]] = {
        "poly": basis.polynomial,
        "cut": _cut,
        "bs": basis.bspline,
        "ns": basis.natural_spline,
    }
    context = {name: _remembering(function) for name, function in functions.items()} | dict(context)
    with warnings.catch_warnings():
        warnings.simplefilter("error", formulaic.errors.DataMismatchWarning)
        try:
            return formulaic.model_matrix(formula, _as_pandas(frame), context=context, na_action="raise")
        except formulaic.errors.DataMismatchWarning as warning:
            levels = str(warning).partition(": ")[2].partition(". They")[0]
            raise ValueError(
                f"frame has levels that the design never saw: {levels}; drop or recode those rows"
            ) from None
        except formulaic.errors.FormulaicError as error:
            raise ValueError(f"formula cannot be evaluated on this frame: {error}") from error
        except ValueError as error:
            if "null" not in str(error):
                raise
            raise ValueError(
                f"frame has a missing value, or one outside a term's range ({error}); drop the row or fill it in"
            ) from error


def _cut(x: Any, breaks: Any = None, right: bool = True, bins: int | None = None) -> basis.Basis:
    """As in R, one number of `breaks` is a count of bins."""
    if np.ndim(breaks) == 0 and breaks is not None:
        bins, breaks = breaks, None
    return basis.step(x, bins=bins, breaks=breaks, right=right)


def _remembering(learn: Callable[..., basis.Basis]) -> Any:
    def transform(x: Any, *arguments: Any, _state: dict[str, Any], **options: Any) -> dict[int, Array]:
        x = np.asarray(x, float)
        if "basis" not in _state:
            _state["basis"] = learn(x, *arguments, **options)
        return dict(enumerate(_state["basis"](x).T, 1))

    return require("formulaic.utils.stateful_transforms", "formula").stateful_transform(transform)


def _columns(matrix: Any) -> NamedColumns:
    names = [name for name in matrix.columns if name != "Intercept"]
    X = np.array(matrix[names], float, order="C").view(NamedColumns)
    X.columns = tuple(names)
    return X
