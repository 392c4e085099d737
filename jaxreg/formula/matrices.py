"""X and y from a formula and a frame, and X again for new rows."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxreg.core.tree import Array
from jaxreg.formula.learned import LearnedFormula, ParsedFormula
from jaxreg.formula.rows import Rows

_USE_A_VERB = "give the formula and the frame to a verb, as in jr.fit(model, formula, frame)"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FormulaDesign:
    """`X (n, p)` without an intercept column, `y`, and for each column its name and the term that it came from."""

    X: Array
    y: Any
    names: list[str]
    groups: Array
    terms: list[str]
    _learned: LearnedFormula

    def transform(self, frame: Any) -> Array:
        """X for new rows, with the types, knots and levels that were learned."""
        return self._learned.predictors(frame)

    def __repr__(self) -> str:
        return f"Design of {len(self.X)} rows and {len(self.names)} columns, from the terms {' + '.join(self.terms)}"


def design(formula: str, frame: Any, *, context: Mapping[str, Any] | None = None) -> FormulaDesign:
    """Build X and y from a formula and a frame. No row is ever dropped.

    Numbers become float64, dates and durations become days, and text and categories become dummies.

    Args:
        formula: Such as `"y ~ a + ns(b, df=4)"`. It is Python code, so never take one from a stranger.
        frame: A pandas, polars or Arrow frame, or a dict of columns.
        context: Functions and constants that a formula may name.

    Returns:
        A design with `X (n, p)`, `y`, `names`, `groups`, and `transform` for new rows.

    References:
        Wilkinson and Rogers (1973), "Symbolic description of factorial models for analysis of variance".

    Examples:
        >>> frame = {"y": y, "x": X[:, 0], "kind": np.where(X[:, 1] > 0, "up", "down")}
        >>> made = jr.design("y ~ kind + ns(x, df=2)", frame)
        >>> made.names, made.groups.tolist()
        (['kind[T.up]', 'ns(x, df=2)[1]', 'ns(x, df=2)[2]'], [0, 1, 1])
    """
    rows = Rows(frame, context or {})
    read = ParsedFormula(formula, rows.frame)
    if not read.right.intercept:
        raise ValueError(
            f"formula removes the intercept, which a design cannot pass on; {_USE_A_VERB}, or take out `- 1` or `0 +` "
            "and give the model intercept=False. C(x, spans_intercept=False) keeps every level of a factor"
        )
    if read.right.offsets:
        raise ValueError(f"formula has an offset, which a design cannot pass on; {_USE_A_VERB}, or pass it as offset=")
    learned = read.learn(rows, intercept=True)
    return FormulaDesign(
        X=learned.predictors(rows),
        y=learned.response(rows)[0],
        names=list(learned.right.names),
        groups=learned.right.groups,
        terms=[term.name for term in learned.right.terms],
        _learned=learned,
    )
