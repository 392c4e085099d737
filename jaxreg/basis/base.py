"""How a basis learns from x, and meets the caller's arrays."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.boundary import Boundary
from jaxreg.core.failure import Fault, any_fault, nan_where, raise_first
from jaxreg.core.padding import coarse_class, resized, size_class
from jaxreg.core.programs import compiled, fetched, in_python
from jaxreg.core.tree import Array, Node
from jaxreg.data.centring import in_two_parts, measured_from, narrows, split, typical_row
from jaxreg.data.convert import as_array, data_type

_FEWEST_VALUES = 128  # in a program of a plain call
_FEW_VALUES = 8192  # up to here, padding x fourfold costs next to nothing


class Basis(Node):
    """Positions such as knots are held measured from `origin`, which is 0 unless float64 x became float32."""

    origin: Array

    @classmethod
    def _learn(cls, origin: Array, x: Array, given: Array | None, *options: Any) -> tuple[Self, list[Fault]]:
        raise NotImplementedError

    def _rows(self, x: Array) -> Array:
        raise NotImplementedError

    def __call__(self, x: Any) -> Array:
        values = _vector(x, "x")
        boundary = Boundary.of([self.origin.dtype], (self, values))
        return boundary.call(_evaluate_padded, self, in_two_parts(values, boundary))

    def __repr__(self) -> str:
        return f"{type(self).__name__} basis of {self(np.zeros(0)).shape[1]} columns"


def _vector(value: Any, name: str) -> Array:
    values = as_array(value, name)
    if values.ndim > 2 or values.shape[1:] not in ((), (1,)):
        raise ValueError(f"{name} must be one sequence of numbers; got shape {values.shape}")
    return values.reshape(-1)


def _padded(parts: Any) -> Any:
    """In a plain call, x is filled with NaN to a size class, so that nearby lengths share their programs."""
    if not in_python():
        return parts
    length = len(parts[0])
    size = coarse_class(length, _FEWEST_VALUES) if length <= _FEW_VALUES else size_class(length, 4)
    return jax.tree.map(lambda part: resized(part, size, fill=np.nan), parts)


def _evaluate_padded(basis: Basis, parts: Any) -> Array:
    return fetched(_evaluate(basis, _padded(parts)))[: len(parts[0])]


def _learn_padded(kind: type[Basis], origin: Array, parts: Any, given: Any, options: Any) -> tuple[Basis, list[Fault]]:
    return _learn(kind, origin, _padded(parts), given, options)


@compiled
def _evaluate(basis: Basis, parts: Any) -> Array:
    x = measured_from(basis.origin, parts)
    return basis._rows(x) + jnp.where(jnp.isfinite(x), 0, jnp.nan)[:, None]


@compiled
def _learn(kind: type[Basis], origin: Array, parts: Any, given: Any, options: Any) -> tuple[Basis, list[Fault]]:
    x = measured_from(origin, parts)
    basis, faults = kind._learn(origin, x, given and measured_from(origin, given), *options)
    faults = [
        Fault(jnp.isinf(x), "x has infinity", ("row",)),
        Fault(jnp.isnan(x).all(), "x is NaN throughout"),
        *faults,
    ]
    return nan_where(basis, any_fault(faults)), faults


def learn(kind: type[Basis], options: tuple[Any, ...], x: Any, name: str = "", given: Any = None) -> Any:
    """A basis from x, and from the knots or breaks that are `given`."""
    values, given = _vector(x, "x"), None if given is None else _vector(given, name)
    if not len(values):
        raise ValueError("x must have at least one value")
    boundary = Boundary.of(data_type(x, values), (values, given))
    origin = typical_row(values, np.isfinite(values)) if narrows(values, boundary.dtype) else np.zeros(())
    origin = np.stack(split(np.asarray(origin), boundary.dtype))
    given = None if given is None else in_two_parts(given, boundary)
    basis, faults = boundary.call(_learn_padded, kind, origin, in_two_parts(values, boundary), given, options)
    if not boundary.traced:
        raise_first(faults)
    return basis


def exactly_one(**options: Any) -> None:
    if sum(value is not None for value in options.values()) != 1:
        raise ValueError(f"give exactly one of {' and '.join(options)}")
