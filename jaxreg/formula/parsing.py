"""Expand the right side of a formula into its terms."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from jaxreg.extras import require
from jaxreg.formula import syntax
from jaxreg.formula.smooths import WrittenSmooth
from jaxreg.formula.syntax import Product

_SPECIAL_CALLS = ("offset", "strata")
_SUBTRACTS_OFFSET = re.compile(r"-\s*offset\(")


class RightSide(NamedTuple):
    intercept: bool
    terms: list[Product]  # in R's order: main effects, then products of two, and so on
    offsets: list[str]
    strata: list[str]
    smooths: list[WrittenSmooth]


def right_side(code: str, columns: Iterable[str], takes_smooths: bool) -> RightSide:
    """`.` stands for these `columns`, less those that are only smoothed, or used by `offset()` and `strata()`."""
    if _SUBTRACTS_OFFSET.search(code):
        raise ValueError("formula subtracts an offset, which would only remove the term; write + offset(-x)")
    written = _sorted_out(_products(code, []), takes_smooths)
    smoothed = [smooth.x for smooth in written.smooths]
    special = {use.name for use in syntax.uses_in(" ".join(written.offsets + written.strata + smoothed))}
    special -= {use.name for term in written.terms for use in syntax.uses_in(" ".join(term))}
    dot = [syntax.Use("value", name).alias for name in columns if name not in special]
    return _sorted_out(_products(code, dot), takes_smooths)


def _products(code: str, dot: list[str]) -> list[Product]:
    formulaic = require("formulaic", "formula")
    try:
        terms = formulaic.Formula(code, _ordering="none", _context={"__formulaic_variables_available__": dot})
    except (formulaic.errors.FormulaicError, SyntaxError) as error:
        raise ValueError(f"formula cannot be read: {syntax.with_names(str(error))}") from None
    if not isinstance(terms, formulaic.SimpleFormula):
        raise ValueError("formula must have one set of predictors, with no `|` or second `~`")
    return [tuple(factor.expr for factor in term.factors) for term in terms]


def _sorted_out(products: list[Product], takes_smooths: bool) -> RightSide:
    terms: list[Product] = []
    special: dict[str | None, list[str]] = {name: [] for name in (*_SPECIAL_CALLS, *["s"] * takes_smooths)}
    first_seen: dict[str, int] = {}
    for product in products:
        if name := next((name for name in map(syntax.called, product) if name in special), None):
            special[name] += _special_arguments(name, product)
        elif product != ("1",):
            # As in R, a product lists its expressions in the order in which the formula first has them.
            places = {code: first_seen.setdefault(code, len(first_seen)) for code in product}
            terms.append(tuple(sorted(product, key=places.__getitem__)))
    smooths = list(map(WrittenSmooth.of, special.get("s", [])))
    if len({(smooth.x, smooth.by) for smooth in smooths}) < len(smooths):
        raise ValueError("formula smooths one variable twice; keep one of those s() terms")
    return RightSide(("1",) in products, sorted(terms, key=len), special["offset"], special["strata"], smooths)


def _special_arguments(name: str, product: Product) -> list[str]:
    term = syntax.with_names(":".join(product))
    if len(product) > 1:
        raise ValueError(f"formula has {name}() inside the product {term}; it must be a term of its own")
    if name == "s":
        return list(product)
    given, options = syntax.arguments(product[0])
    if options or not given or (name == "offset" and len(given) > 1):
        raise ValueError(f"formula has {term}; write offset(x), strata(a) or strata(a, b)")
    return given
