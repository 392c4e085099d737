"""Any smooth JAX function as a data fit."""

import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from jaxreg.core.lanes import lane_norm
from jaxreg.core.linalg import scrambled
from jaxreg.core.tree import Array, Numeric, index, static
from jaxreg.solvers.datafit import DataFit, Point
from jaxreg.solvers.hessian import Hessian

_UNSEEN_ROUNDING = 32  # the function's own terms are unknown, and may be this much larger than its gradient


class _Traced:
    """A traced function of constants, x and inputs. Two are equal if they are the same program.

    The function object itself would not do as a key: it may read a variable that has changed since the last call.
    """

    def __init__(self, closed: Any, x: Array) -> None:
        self.jaxpr, self.shape = closed.jaxpr, x.shape
        self.n_constants, self.x64 = len(closed.consts), jax.dtypes.canonicalize_dtype(float) == np.float64

    def __call__(self, x: Array, inputs: list[Array]) -> Array:
        closed = ClosedJaxpr(self.jaxpr, inputs[: self.n_constants])
        return jaxpr_as_fun(closed)(x.reshape(self.shape), *inputs[self.n_constants :])[0].astype(x.dtype)

    @functools.cached_property
    def _program(self) -> str:
        constants, (x, *inputs) = (
            [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in variables]
            for variables in (self.jaxpr.constvars, self.jaxpr.invars)
        )
        with jax.enable_x64(self.x64):
            return jax.jit(jax.value_and_grad(self.__call__)).lower(x, constants + inputs).as_text()

    def __hash__(self) -> int:
        return hash(self._program)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, _Traced) and self._program == other._program)


class FunctionDataFit(DataFit):
    """`fun(x, *args)`, with x laid out as one vector in each lane. What `fun` closes over becomes an input too."""

    function: _Traced = static()
    inputs: list[Any]

    is_convex = False

    @classmethod
    def of(cls, fun: Callable[..., Array], x0: Array, args: tuple[Any, ...] = ()) -> Self:
        """For one problem: its points have shape `(1, 1, x0.size)`."""
        leaves, structure = jax.tree.flatten(args)
        numeric = {i: a for i, a in enumerate(leaves) if isinstance(a, float | np.ndarray | np.generic | jax.Array)}

        def flat_fun(x: Array, values: dict[int, Array]) -> Array:
            value = fun(x, *jax.tree.unflatten(structure, [values.get(i, leaf) for i, leaf in enumerate(leaves)]))
            if np.shape(value) != ():
                raise ValueError(f"fun must return one number; got shape {np.shape(value)}")
            return value

        closed, ones = jax.make_jaxpr(flat_fun)(x0, numeric), np.ones((1, 1, x0.size), x0.dtype)
        return cls(ones, ones[..., :1], ones[..., :1], None, _Traced(closed, x0), [*closed.consts, *numeric.values()])

    def calibrated(self, start: Point, gradient_size: Array) -> Self:
        """With the sizes that rounding is judged by: that of its gradient, and its curvature at `start`."""
        return self._with(noise=_UNSEEN_ROUNDING * gradient_size, strength=self._typical_curvature(start.coef))

    @property
    def is_quadratic(self) -> bool:
        return False

    def _values(self, coef: Array) -> Array:
        return jnp.vectorize(lambda x: self.function(x, self.inputs), signature="(p)->()")(coef)[..., None]

    def _gradient(self, coef: Array) -> Array:
        return jax.grad(lambda coef: self._values(coef).sum())(coef)

    def curvature_times(self, coef: Array, direction: Array) -> Array:
        return jax.jvp(self._gradient, (jnp.broadcast_to(coef, direction.shape),), (direction,))[1]

    def _typical_curvature(self, coef: Array) -> Array:
        """Along one fixed, irregular direction."""
        probe = scrambled(coef.shape[-1:], coef.dtype) + jnp.zeros_like(coef)
        curvature = lane_norm(self.curvature_times(coef, probe)) / lane_norm(probe)
        return jnp.where(jnp.isfinite(curvature), curvature, 0)

    def at(self, coef: Array, intercept: Array | None = None) -> Point:
        return Point(coef, self._gradient(coef), jnp.zeros_like(coef[..., :1]), norm=lane_norm(lax.stop_gradient(coef)))

    def value(self, point: Point) -> Array:
        return self._values(point.coef)

    def hessian(self, point: Point, damping: Numeric = 0) -> Hessian:
        typical = self._typical_curvature(point.coef)
        typical = jnp.where(typical > 0, typical, 1)
        strength = typical * (1 + damping)
        return _FunctionHessian(
            self.scale, self.scale[..., :1], strength, strength * self.scale, None, self, point.coef, damping * typical
        )


class _FunctionHessian(Hessian):
    datafit: FunctionDataFit
    coef: Array
    damping: Array

    def unit(self, v: Array) -> Array:
        return self.datafit.curvature_times(self.coef, v) + self.damping * v

    def first_lane(self) -> Self:
        own = {name: getattr(self, name) for name in ("strength", "unit_diagonal", "coef", "damping")}
        return self._with(**index(own, np.s_[:, :1]))
