"""The text of a formula: its two sides, its calls, and the columns that it uses.

Each column's name is replaced by an alias. No name can then be taken for a number, a function or the intercept, and
each expression is Python. Text with aliases is called code.
"""

import ast
import keyword
import re
from collections.abc import Container
from typing import Literal, NamedTuple

Role = Literal["value", "factor", "time"]  # as it is typed; inside `C()`; or before `.dt`
Product = tuple[str, ...]  # the code of each expression in a term

FACTOR_CALLS = ("C", "factor")
LEARNING_CALLS = ("poly", "cut", "bs", "ns", "center", "scale")
MATHS = ("abs", "ceil", "cos", "exp", "exp2", "expm1", "floor", "log", "log10", "log1p", "log2", "sin", "sqrt", "tan")

ALIAS = re.compile(r"jaxreg_(value|factor|time)_([0-9a-f]*)_")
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
_OPENS_FACTOR, _ENDS_ARGUMENT = re.compile(rf"\b({'|'.join(FACTOR_CALLS)})\(\s*$"), re.compile(r"\s*[,)]")


class Use(NamedTuple):
    """One way in which a formula uses one column of the frame."""

    role: Role
    name: str

    @property
    def alias(self) -> str:
        return f"jaxreg_{self.role}_{self.name.encode().hex()}_"


def _name(alias: re.Match[str]) -> str:
    return bytes.fromhex(alias[2]).decode()


def uses_in(code: str) -> list[Use]:
    return list(dict.fromkeys(Use(alias[1], _name(alias)) for alias in ALIAS.finditer(code)))  # type: ignore[arg-type]


def with_aliases(formula: str, names: Container[str]) -> str:
    """Also with `^` as a power, where Python would take it for an exclusive or."""

    def alias(name: str, match: re.Match[str], attribute: str = "") -> str:
        role: Role = "value"
        if (attribute + formula[match.end() :]).startswith(".dt."):
            role = "time"
        elif not attribute and _OPENS_FACTOR.search(formula, 0, match.start()):
            role = "factor" if _ENDS_ARGUMENT.match(formula, match.end()) else role
        return Use(role, name).alias + attribute

    def rewritten(match: re.Match[str]) -> str:
        if match["caret"]:
            return "**"
        if (name := match["backticked"] or match["quoted"]) in names:
            return alias(name, match)
        if name and not name.isidentifier():
            raise ValueError(f"formula uses {name!r}, which is not a column of the frame")
        if not (word := match["word"]) or _NUMBER_OR_DOT.fullmatch(word):
            return match[0]
        if word in names:
            return word if _CALL_OR_KEYWORD.match(formula, match.end()) else alias(word, match)
        name, dot, attribute = word.partition(".")
        return alias(name, match, dot + attribute) if name in names else word

    return _TOKEN.sub(rewritten, formula)


def with_names(code: str) -> str:
    """A term, a column's label or a message, in the user's own names."""
    return ALIAS.sub(_name, code)


def with_quoted_names(code: str) -> str:
    """The text that `with_aliases` turns into this code."""

    def quoted(alias: re.Match[str]) -> str:
        name = _name(alias)
        if name.isidentifier() and not keyword.iskeyword(name):
            return name
        return f"Q({name!r})" if "`" in name else f"`{name}`"

    return ALIAS.sub(quoted, code)


def sides(formula: str) -> tuple[str, str]:
    """The response, which may be empty, and the predictors. Inside brackets, `~` is Python's "not"."""
    depth = 0
    for place, character in enumerate(formula):
        depth += (character in "([{") - (character in ")]}")
        if character == "~" and not depth:
            return formula[:place].strip(), formula[place + 1 :]
    return "", formula


def parsed(code: str) -> ast.expr:
    try:
        return ast.parse(code, mode="eval").body
    except SyntaxError as error:
        raise ValueError(f"formula cannot be read: {error.msg} in {with_names(code)}") from None


def _called(node: ast.AST) -> str | None:
    return node.func.id if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) else None


def called(code: str) -> str | None:
    """The name of the function, if the whole expression is one call."""
    return _called(parsed(code))


def arguments(code: str) -> tuple[list[str], dict[str | None, str]]:
    """Of a call: those given by position, and by name."""
    call = parsed(code)
    assert isinstance(call, ast.Call)
    return list(map(ast.unparse, call.args)), {option.arg: ast.unparse(option.value) for option in call.keywords}


def summands(response: str) -> list[str]:
    """`a + b` on the left lists two columns. As in R, any other arithmetic there is one column."""

    def listed(node: ast.expr) -> list[ast.expr]:
        is_sum = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add)
        return [*listed(node.left), *listed(node.right)] if is_sum else [node]  # type: ignore[attr-defined]

    nodes = listed(parsed(response))
    if not all(isinstance(node, ast.Name | ast.Call | ast.Set) for node in nodes):
        return [response]
    return [ast.unparse(node.elts[0] if isinstance(node, ast.Set) else node) for node in nodes]  # braces mean I()


def as_factor(code: str) -> str:
    if called(code) in FACTOR_CALLS:
        return code
    return f"C({uses_in(code)[0]._replace(role='factor').alias if ALIAS.fullmatch(code) else code})"


def names_in(code: str) -> set[str]:
    return {node.id for node in ast.walk(parsed(code)) if isinstance(node, ast.Name)}


def without_options(code: str, overridden: Container[str]) -> str:
    """`ns(x)` for `ns(x, df=3)`: options only say what to learn, so new rows do not need them."""
    tree = parsed(code)
    for node in ast.walk(tree):
        name = _called(node)
        if isinstance(node, ast.Call) and name in (*FACTOR_CALLS, *LEARNING_CALLS) and name not in overridden:
            node.args, node.keywords = node.args[:1], [option for option in node.keywords if option.arg == "x"]
    return ast.unparse(tree)


def compares_logical_operand(code: str) -> bool:
    """Python reads `a & x > 1` as `(a & x) > 1`, where R reads `a & (x > 1)`."""
    comparisons = [node for node in ast.walk(parsed(code)) if isinstance(node, ast.Compare)]
    operators = [getattr(operand, "op", None) for node in comparisons for operand in (node.left, *node.comparators)]
    return any(isinstance(operator, ast.BitAnd | ast.BitOr | ast.Invert) for operator in operators)


def summarises_rows(code: str) -> bool:
    return bool(_SUMMARY.search(code))
