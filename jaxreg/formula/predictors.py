"""The columns of X: each term is a product of expressions, whose factors are coded by R's rules."""

import dataclasses
from typing import Literal, NamedTuple

import numpy as np

from jaxreg.core.tree import Array
from jaxreg.data import frames
from jaxreg.formula import expressions, syntax
from jaxreg.formula.expressions import Expression, Learned
from jaxreg.formula.rows import Rows
from jaxreg.formula.schema import check_text
from jaxreg.formula.syntax import Product
lazy from jaxreg.formula import evaluation

# Numbers as they are; a dummy for each level; one for each level but the first; or a matrix with each level's row.
Coding = Literal["numbers", "dummies", "treatment"] | Array


class Part(NamedTuple):
    """One expression of a term."""

    expression: Expression
    coding: Coding

    @property
    def width(self) -> int:
        if not isinstance(self.coding, str):
            return self.coding.shape[1]
        return self.expression.width - (self.coding == "treatment")

    def columns(self, rows: Rows) -> Array:
        values = self.expression.values(rows)
        if not isinstance(self.coding, str):
            return self.coding[values]
        if self.coding == "numbers":
            return values
        return values[:, None] == np.arange(self.expression.width - self.width, self.expression.width)


class Term(NamedTuple):
    name: str
    parts: tuple[Part, ...]
    labels: tuple[str, ...]  # of its columns

    @property
    def variables(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(column.name for part in self.parts for column in part.expression.columns))

    def columns(self, rows: Rows) -> Array:
        """As in R, the columns of the first part vary fastest."""
        product: Array = np.ones((len(rows), 1))
        for part in self.parts:
            product = part.columns(rows)[:, :, None] * product[:, None, :]
            product = product.reshape(len(rows), product.shape[1] * product.shape[2])
        return product


@dataclasses.dataclass(frozen=True, eq=False)
class Predictors:
    terms: tuple[Term, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(label for term in self.terms for label in term.labels)

    @property
    def groups(self) -> Array:
        """The number of each column's term."""
        return np.repeat(np.arange(len(self.terms)), np.array([len(term.labels) for term in self.terms], int))

    @property
    def expressions(self) -> list[Expression]:
        return list(dict.fromkeys(part.expression for term in self.terms for part in term.parts))

    @property
    def variables(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for term in self.terms for name in term.variables))

    def matrix(self, rows: Rows) -> Array:
        rows.require(self.variables)
        values = np.concatenate([np.zeros((len(rows), 0)), *(term.columns(rows) for term in self.terms)], 1)
        return frames.labelled(rows.spread(np.ascontiguousarray(values)), self.names, rows.index)


def learn(products: list[Product], intercept: bool, rows: Rows, power: str) -> Predictors:
    """Without an `intercept`, the first factor keeps all its levels. `power` is how names write that operator."""
    codes = list(dict.fromkeys(code for product in products for code in product))
    rows.require(use.name for use in syntax.uses_in(" ".join(codes)))
    for use in syntax.uses_in(" ".join(filter(syntax.ALIAS.fullmatch, codes))):
        check_text(use.name, rows.read(use.name))
    learned = {code: expressions.learn(code, rows) for code in codes}
    terms, constant_is_spanned = [], intercept
    for place, product in enumerate(products):
        names = [syntax.with_names(code.replace(" ** ", power)) for code in product]
        parts: list[Part] = []
        labels = [""]
        for code, name in zip(product, names):
            drops_level = learned[code].expression.levels is not None and learned[code].options.spans_intercept
            if drops_level:
                # A level would repeat the rest of the product, if an earlier term holds that (Chambers and Hastie).
                rest = set(product) - {code}
                drops_level = constant_is_spanned and (not rest or any(map(rest.issubset, products[:place])))
                constant_is_spanned = True
            coding, suffixes = _coded(learned[code], drops_level)
            labels = [f"{before}{':' * bool(parts)}{name}{suffix}" for suffix in suffixes for before in labels]
            parts.append(Part(learned[code].expression, coding))
        terms.append(Term(":".join(names), tuple(parts), tuple(labels)))
    return Predictors(tuple(terms))


def _coded(learned: Learned, drops_level: bool) -> tuple[Coding, list[str]]:
    """The coding, and what each of its columns adds to the expression's name."""
    expression, suffixes, options = learned
    levels = expression.levels
    if levels is None:
        return "numbers", suffixes
    if drops_level and options.contrasts is not None and len(levels) > 1:
        return evaluation.contrast_matrix(options.contrasts, levels)
    label = "{}" if syntax.called(expression.code) == "cut" else "[T.{}]" if drops_level else "[{}]"
    return "treatment" if drops_level else "dummies", [label.format(level) for level in levels[drops_level:]]
