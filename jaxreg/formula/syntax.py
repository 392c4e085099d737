"""Rewrite a formula so that formulaic reads it as R would.

Each column's name is replaced by an alias. No name can then be taken for a number, a function or the intercept.
"""

import ast
import re
from typing import Literal, NamedTuple

Role = Literal["value", "factor", "time"]  # as it is typed; inside `C()`; or before `.dt`

_ALIAS = re.compile(r"jaxreg_(value|factor|time)_(\d+)_")
_TOKEN = re.compile(
    r"""
      `(?P<backticked>[^`]*)`
    | \bQ\(\s*(?P<quote>["'])(?P<quoted>.*?)(?P=quote)\s*\)
    | "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*'
    | (?P<word>[\w.]+)
    | (?P<caret>\^)
    """,
    re.VERBOSE,
)
_SUMMARY = re.compile(r"\b(nan)?(mean|average|median|std|var|min|max|sum|quantile|percentile|rank|qcut)\(")
_NUMBER_OR_DOT = re.compile(r"[\d.]+")
_CALL_OR_KEYWORD = re.compile(r"\s*(\(|=(?!=))")
_OPENS_FACTOR, _ENDS_ARGUMENT = re.compile(r"\bC\(\s*$"), re.compile(r"\s*[,)]")


class Use(NamedTuple):
    """One way in which a formula uses one column of the frame."""

    role: Role
    position: int

    @property
    def alias(self) -> str:
        return f"jaxreg_{self.role}_{self.position}_"


def uses_in(text: str) -> list[Use]:
    return list(dict.fromkeys(Use(role, int(position)) for role, position in _ALIAS.findall(text)))


def with_aliases(formula: str, names: tuple[str, ...]) -> str:
    """Also with `^` as a power, where Python would take it for an exclusive or."""
    places = {name: place for place, name in enumerate(names)}

    def alias(name: str, match: re.Match[str], attribute: str = "") -> str:
        role: Role = "value"
        if (attribute + formula[match.end() :]).startswith(".dt."):
            role = "time"
        elif not attribute and _OPENS_FACTOR.search(formula, 0, match.start()):
            role = "factor" if _ENDS_ARGUMENT.match(formula, match.end()) else role
        return Use(role, places[name]).alias + attribute

    def rewritten(match: re.Match[str]) -> str:
        if match["caret"]:
            return "**"
        if (name := match["backticked"] or match["quoted"]) in places:
            return alias(name, match)
        if not (word := match["word"]) or _NUMBER_OR_DOT.fullmatch(word):
            return match[0]
        if word in places:
            return word if _CALL_OR_KEYWORD.match(formula, match.end()) else alias(word, match)
        name, dot, attribute = word.partition(".")
        return alias(name, match, dot + attribute) if name in places else word

    return _TOKEN.sub(rewritten, formula)


def with_names(text: str, names: tuple[str, ...]) -> str:
    """A term, a column's label or a message, in the user's own names."""
    return _ALIAS.sub(lambda match: names[int(match[2])], text)


def sides(formula: str) -> tuple[str, str]:
    """The response, which may be empty, and the predictors. Inside brackets, `~` is Python's "not"."""
    depth = 0
    for place, character in enumerate(formula):
        depth += (character in "([{") - (character in ")]}")
        if character == "~" and not depth:
            return _as_arithmetic(formula[:place].strip()), formula[place + 1 :]
    return "", formula


def compares_logical_operand(expression: str) -> bool:
    """Python reads `a & x > 1` as `(a & x) > 1`, where R reads `a & (x > 1)`."""
    if not re.search("[&|~]", expression):
        return False
    comparisons = [node for node in ast.walk(ast.parse(expression)) if isinstance(node, ast.Compare)]
    operators = [getattr(operand, "op", None) for node in comparisons for operand in (node.left, *node.comparators)]
    return any(isinstance(operator, ast.BitAnd | ast.BitOr | ast.Invert) for operator in operators)


def summarises_rows(expression: str) -> bool:
    return bool(_SUMMARY.search(expression))


def _as_arithmetic(response: str) -> str:
    """As in R, `a / b` on the left is a ratio. Only `a + b` keeps its meaning of two columns."""

    def lists_columns(node: ast.expr) -> bool:
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
            return lists_columns(node.left) and lists_columns(node.right)
        return isinstance(node, ast.Name | ast.Call | ast.Set)

    try:
        return response if lists_columns(ast.parse(response, mode="eval").body) else f"I({response})"
    except SyntaxError:
        return response
