"""From JSON data and arrays back to a result. Nothing in them is trusted: a name only picks from a table."""

import reprlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxreg.formula import constants, from_record
from jaxreg.saving.archive import NUMERIC_KINDS, Contents, damaged
from jaxreg.saving.classes import CLASSES, build

_NUMBER_TYPES = {
    np.dtype(code).name: np.dtype(code) for code in np.typecodes["All"] if np.dtype(code).kind in NUMERIC_KINDS
}


def decode(contents: Contents, context: Mapping[str, Any]) -> Any:
    try:
        return _Decoder(contents, context).value(contents.document["result"])
    except (LookupError, TypeError, ArithmeticError, RecursionError) as error:
        raise damaged(repr(error)) from None


class _Decoder:
    def __init__(self, contents: Contents, context: Mapping[str, Any]) -> None:
        self.arrays, self.context = contents.arrays, context
        self.formulas = [from_record(record, context) for record in contents.document["formulas"]]
        # Without x64, JAX would round 64-bit arrays. As NumPy arrays they keep their precision.
        self.makes_jax = jax.enable_x64.value or not contents.document["x64"]

    def value(self, data: Any) -> Any:
        match data:
            case list():
                return list(map(self.value, data))
            case {"tuple": list(items)}:
                return tuple(self.value(items))
            case {"dict": dict(items)}:
                return self._each(items)
            case {"class": str(name), "fields": dict(fields)}:
                if name not in CLASSES:
                    raise ValueError(f"the file holds a {name!r}, which this release does not know; upgrade jaxreg")
                return build(CLASSES[name], self._each(fields))
            case {"formula": int(position)}:
                return self.formulas[position]
            case {"npy": str(name)}:
                return self._placed(np.array(self.arrays[name]), data)
            case {"number": number, "dtype": str(name)}:
                return self._placed(_NUMBER_TYPES[name].type(constants.decoded(number)), data)
            case {"function": str(name)}:
                return self._supplied(name)
            case {"own": str(name), "fields": dict(fields)}:
                own = self._supplied(name)
                return build(own if isinstance(own, type) else type(own), self._each(fields))
            case {"own": str(name), "leaves": list(leaves)}:
                own_leaves, structure = jax.tree.flatten(self._instance(name))
                if len(own_leaves) != len(leaves):
                    raise ValueError(
                        f"context[{name!r}] must be a pytree of {len(leaves)} leaves, as when it was saved"
                    )
                return jax.tree.unflatten(structure, self.value(leaves))
            case {"own": str(name)}:
                return self._instance(name)
        try:
            return constants.decoded(data)
        except ValueError:
            raise damaged(f"it holds {reprlib.repr(data)}") from None

    def _each(self, items: dict[str, Any]) -> dict[str, Any]:
        return {name: self.value(item) for name, item in items.items()}

    def _placed(self, values: Any, data: dict[str, Any]) -> Any:
        return jax.device_put(values) if data.get("jax") and self.makes_jax else values

    def _supplied(self, name: str) -> Any:
        if name not in self.context:
            raise ValueError(f"the file uses your own {name!r}, which it cannot hold; pass context={{{name!r}: ...}}")
        return self.context[name]

    def _instance(self, name: str) -> Any:
        own = self._supplied(name)
        try:
            return own() if isinstance(own, type) else own
        except TypeError as error:
            raise ValueError(f"context[{name!r}] must be an instance, since the file lacks its arguments") from error
