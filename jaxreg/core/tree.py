"""The immutable pytree that models, results and solver states are made of."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Self, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core import progress

type Array = jax.Array | np.ndarray[Any, Any]
type Numeric = Array | np.number[Any] | np.bool_ | float  # an array, or one number for all its entries
type Index = Array | np.integer[Any] | int
_HOST_TYPES = (np.ndarray, np.generic, float, int)


class Converted[Value]:
    """For type checkers: a field that is given as anything array-like, and is a `Value` by the time it is used."""

    def __get__(self, node: Any, owner: Any) -> Value:
        raise NotImplementedError

    def __set__(self, node: Any, value: Any) -> None:
        raise NotImplementedError


def present[Value](value: Value | None) -> Value:
    """An optional part that this kind of problem always has."""
    assert value is not None
    return value


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_jax(value: Any) -> bool:
    """The first test is much the quicker, which shows on small calls."""
    return not isinstance(value, _HOST_TYPES) and isinstance(value, jax.Array)


def namespace(*arrays: Any) -> Any:
    """NumPy, unless one of the arrays is JAX's."""
    return jnp if any(map(is_jax, arrays)) else np


def to_host[Tree](tree: Tree) -> Tree:
    """As NumPy arrays, of which those that come from JAX are read-only."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [np.asarray(progress.wait(leaf)) if is_jax(leaf) else leaf for leaf in leaves])


def static(**options: Any) -> Any:
    """A hashable field that is compiled in: a new value compiles again."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(dataclasses.field, static))
class Node:
    """Every subclass is a frozen dataclass and a pytree. Flattening never runs `__post_init__`."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclasses.dataclass(frozen=True, eq=False, repr=cls.__repr__ is object.__repr__)(cls)
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        fixed = [field.name for field in fields if field.metadata.get("static")]
        traced = [field.name for field in fields if field.name not in fixed]
        keys = [jax.tree_util.GetAttrKey(name) for name in traced]

        def flatten(node: Node) -> tuple[list[Any], tuple[Any, ...]]:
            return [getattr(node, name) for name in traced], tuple([getattr(node, name) for name in fixed])

        def flatten_with_keys(node: Node) -> tuple[list[Any], tuple[Any, ...]]:
            children, constants = flatten(node)
            return list(zip(keys, children)), constants

        def unflatten(constants: Iterable[Any], children: Iterable[Any]) -> Node:
            node = object.__new__(cls)
            vars(node).update(zip(traced, children))
            vars(node).update(zip(fixed, constants))
            return node

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    def _with(self, **changes: Any) -> Self:
        """A copy with some fields changed, unchecked."""
        node = object.__new__(type(self))
        vars(node).update(vars(self), **changes)
        return node


def select[Tree](condition: Array, chosen: Tree, otherwise: Tree) -> Tree:
    """`where` over two pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)


def index[Tree](tree: Tree, where: Any) -> Tree:
    """The same index into every leaf."""
    return jax.tree.map(lambda leaf: leaf[where], tree)


def cast_to[Tree](tree: Tree, dtype: Any) -> Tree:
    """With every float array in `dtype`."""
    return jax.tree.map(
        lambda a: a.astype(dtype) if jnp.issubdtype(jnp.result_type(a), jnp.floating) and hasattr(a, "astype") else a,
        tree,
    )


def join[Tree](tree: Tree, length: int) -> Tree:
    """Merge the two leading axes of chunked results, and drop the padding after `length`."""
    return jax.tree.map(lambda a: a.reshape(a.shape[0] * a.shape[1], *a.shape[2:])[:length], tree)
