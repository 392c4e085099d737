"""What a design learns about each column and each call, and the rules that text must meet."""

from collections import defaultdict
from typing import Any, NamedTuple, Self

import numpy as np

from jaxreg.basis import Basis
from jaxreg.core.tree import Array
from jaxreg.data.variables import Kind, Variable, as_number, looks_like_number

_FEWEST_SUSPECT_LEVELS = 8
_MOST_DISTINCT_SHARE = 0.75  # of the rows, beyond which text is taken for an identifier or a misread number
_NUMERIC_SHARE = 0.5  # of the levels, beyond which text is taken for misread numbers


class Scaling(NamedTuple):
    """What `center` and `scale` learn."""

    centre: Array
    scale: Array


Transform = Basis | Scaling


class FactorOptions(NamedTuple):
    """The options of `C`."""

    contrasts: Any = None
    levels: tuple[Any, ...] | None = None
    spans_intercept: bool = True


class ColumnType(NamedTuple):
    name: str
    kind: Kind
    levels: tuple[Any, ...]

    @classmethod
    def of(cls, name: str, variable: Variable) -> Self:
        """The levels of an identifier are not kept, since they are its rows."""
        return cls(name, variable.kind, () if _is_identifier(variable) else variable.levels)

    def conform(self, variable: Variable) -> Variable:
        """New data in this type. Levels that were never seen come after the known ones."""
        if self.kind == "factor":
            return self._recoded(variable.as_factor())
        numeric_levels = all(isinstance(level, int | float) for level in variable.levels)
        if self.kind == "number" and variable.kind == "factor" and numeric_levels:
            return Variable("number", np.array(variable.levels, np.float64)[variable.values])
        if variable.kind != self.kind and len(variable.values):
            raise TypeError(
                f"frame column {self.name!r} holds {variable.describe()}, and the design was made from "
                f"{self.kind}s; convert it"
            )
        return variable if variable.kind == self.kind else Variable("number", np.zeros(0))

    def _recoded(self, variable: Variable) -> Variable:
        """A file reader makes numbers of levels such as "1" when no other is there, and the reverse."""
        position, by_number = {level: code for code, level in enumerate(self.levels)}, defaultdict(list)
        for level in self.levels:
            by_number[as_number(level)].append(level)

        def known_as(level: Any) -> Any:
            alike = by_number[as_number(level)] if level not in position and as_number(level) is not None else []
            retyped = len(alike) == 1 and isinstance(alike[0], str) != isinstance(level, str)
            return alike[0] if retyped else level

        codes = [position.setdefault(known_as(level), len(position)) for level in variable.levels]
        return variable._replace(values=np.array(codes, np.int64)[variable.values], levels=tuple(position))


def _is_identifier(variable: Variable) -> bool:
    count = 0 if variable.declared else len(variable.levels)
    return count >= _FEWEST_SUSPECT_LEVELS and count > _MOST_DISTINCT_SHARE * len(variable.values)


def check_text(name: str, variable: Variable) -> None:
    """Refuse plain text that is unlikely to be meant as a factor."""
    if variable.kind != "factor" or variable.declared:
        return
    levels, if_meant = [str(level) for level in variable.levels], f"write C({name}) if each is meant as a level"
    if len(levels) >= _FEWEST_SUSPECT_LEVELS:
        found = f"frame column {name!r} holds {variable.describe()}, with {len(levels)} distinct values"
        # Text that is all digits is accepted, since it is likely to be a code such as a postcode.
        numeric = np.mean(list(map(looks_like_number, levels))) > _NUMERIC_SHARE and not all(map(str.isdigit, levels))
        if numeric or _is_identifier(variable):
            raise ValueError(f"{found} in {len(variable.values)} rows; convert it, leave it out, or {if_meant}")
    spellings: dict[str, str] = {}
    for level in levels:
        if (other := spellings.setdefault(level.strip().casefold(), level)) != level:
            raise ValueError(
                f"frame column {name!r} has the levels {other!r} and {level!r}, which differ only in case or outer "
                f"spaces; give them one spelling, or {if_meant}"
            )
