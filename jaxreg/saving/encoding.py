"""From a result to JSON data and arrays. `docs/saving.md` gives the layout, and `decoding.py` reads it."""

from typing import Any

import jax
import numpy as np

from jaxreg.core.tree import Array, is_jax
from jaxreg.formula import LearnedFormula, constants
from jaxreg.saving.archive import NUMERIC_KINDS, Contents
from jaxreg.saving.classes import NAMES, field_names


def encode(result: Any) -> Contents:
    encoder = _Encoder()
    data = encoder.value(result)
    formulas = [formula.to_record() for formula in encoder.formulas]
    return Contents({"result": data, "formulas": formulas, "x64": encoder.needs_x64}, encoder.arrays)


class _Encoder:
    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        self.formulas: dict[LearnedFormula, int] = {}  # the fits of one result share theirs
        self.needs_x64 = False  # to make its JAX arrays again
        self.owners: dict[str, Any] = {}  # the user's classes and functions, by name

    def value(self, value: Any) -> Any:
        if (cls := type(value)) in NAMES:
            return {"class": NAMES[cls], "fields": self._fields(value)}
        if cls in (list, tuple):
            items = list(map(self.value, value))
            return items if cls is list else {"tuple": items}
        if cls is dict and all(isinstance(key, str) for key in value):
            return {"dict": {key: self.value(item) for key, item in value.items()}}
        if isinstance(value, LearnedFormula):
            return {"formula": self.formulas.setdefault(value, len(self.formulas))}
        if isinstance(value, np.ndarray | np.generic | jax.Array) and value.dtype.kind in NUMERIC_KINDS:
            return self._array(value)
        if cls.__module__.startswith("jaxreg."):
            raise TypeError(f"jaxreg's {cls.__name__} cannot be saved")
        is_pytree = not (cls is dict or jax.tree_util.all_leaves([value]) or value is None)
        if is_pytree or callable(value) or hasattr(value, "prox"):
            return self._users_own(value, is_pytree)
        return constants.encoded(value)

    def _fields(self, value: Any) -> dict[str, Any]:
        return {name: self.value(getattr(value, name)) for name in field_names(type(value)) or ()}

    def _array(self, value: Any) -> dict[str, Any]:
        array, origin = np.asarray(value), {"jax": True} if is_jax(value) else {}
        self.needs_x64 |= is_jax(value) and array.itemsize == 8
        if array.ndim == 0:  # a member of its own would take many times the room
            return {"number": constants.encoded(array.item()), "dtype": array.dtype.name} | origin
        self.arrays[name := f"{len(self.arrays)}.npy"] = array
        return {"npy": name} | origin

    def _users_own(self, value: Any, is_pytree: bool) -> dict[str, Any]:
        """A pytree keeps its fields if they have names, and otherwise its leaves."""
        has_name = not is_pytree and hasattr(value, "__name__")
        owner = value if has_name else type(value)
        if self.owners.setdefault(name := owner.__name__, owner) != owner:
            raise ValueError(
                f"two of your functions or classes are named {name!r}, and each is saved by name; rename one"
            )
        if not is_pytree:
            return {"function" if has_name else "own": name}
        if field_names(owner) is None:
            return {"own": name, "leaves": self.value(jax.tree.leaves(value))}
        return {"own": name, "fields": self._fields(value)}
