"""The parts of a learned formula, which are all that a fit or a file keeps of it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxreg.formula.expressions import Expression
from jaxreg.formula.predictors import Predictors
from jaxreg.formula.response import Response


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Description:
    text: str
    left: Response | None
    right: Predictors
    offsets: tuple[Expression, ...]
    stratifiers: tuple[Expression, ...]
    context: Mapping[str, Any]  # only the names that its expressions use

    @property
    def expressions(self) -> list[Expression]:
        left = self.left.expressions if self.left else ()
        return [*left, *self.right.expressions, *self.offsets, *self.stratifiers]
