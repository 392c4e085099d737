"""The smooth part of the objective, for K training sets, in the coordinates that the penalty sees."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax.numpy as jnp

from jaxreg.core.linalg import contract, inner, safe_sqrt
from jaxreg.core.tree import Array, Node
from jaxreg.data.columns import Columns
from jaxreg.penalties.base import Penalty
from jaxreg.solvers.accuracy import Accuracy
from jaxreg.solvers.fista import Quadratic
from jaxreg.solvers.low_precision import LowPrecisionDesign
from jaxreg.solvers.working_set import Layout, WorkingSet


class Point(Node):
    """Coefficients `(K, B, p)`, and what the loss is like there. The intercept is `intercept` on centred columns."""

    coef: Array
    gradient: Array
    intercept: Array
    fitted: Array | None = None  # (K, B, n), without the level and the offset
    value: Array | None = None  # only for a loss that is not quadratic
    intercept_kkt: Array | None = None


class Expansion(NamedTuple):
    """A quadratic model of the loss on a working set, and the change in `fitted` that a move there causes."""

    hessian: Quadratic
    fitted_move: Callable[[Array], Array | None]


class QuadraticModel(NamedTuple):
    """The loss around one point: how to model it, and how to evaluate it after a move."""

    expand: Callable[[WorkingSet], Expansion]
    evaluate: Callable[[Array, Array | None, Array], Point]  # of coefficients, the move, and the tolerance to check
    strength: Array


class DataFit(Node):
    """A coefficient times `scale` is that of the unit column, which the tolerance is measured on."""

    columns: Columns
    scale: Array  # (K, 1, p)
    steps: LowPrecisionDesign
    noise: Array  # (K, 1, 1), the size of the terms that a gradient is a sum of

    @property
    def is_quadratic(self) -> bool:
        return True

    @property
    def may_diverge(self) -> bool:
        """Whether the loss can keep falling along a ray."""
        return False

    @property
    def to_caller_units(self) -> Array:
        return self.scale * self.columns.inverse_scale[:, None]

    def last(self) -> Self:
        return self._with(
            columns=self.columns.last(), scale=self.scale[-1:], steps=self.steps.last(), noise=self.noise[-1:]
        )

    def steps_for(self, precise: bool) -> LowPrecisionDesign:
        return LowPrecisionDesign.of(self.columns, single=False) if precise else self.steps

    def has_solution(self) -> Array:
        return jnp.ones(self.noise.shape, bool)

    def layouts(self, penalty: Penalty, precise: bool) -> tuple[Layout, ...]:
        return ()

    def at(self, coef: Array, intercept: Array | None = None) -> Point:
        """The point with these coefficients and the best intercept, which `intercept` may already be.

        It is differentiable, provided that `intercept` is given where the loss is not quadratic.
        """
        raise NotImplementedError

    def shortcut(self, point: Point, accuracy: Accuracy) -> Any:
        """Whatever `around` can reuse for as long as the solver stays near `point`."""
        return None

    def around(self, point: Point, precise: bool, damping: Array = 0, shortcut: Any = None) -> QuadraticModel:
        raise NotImplementedError


class GramDataFit(DataFit):
    """Squared error through each training set's Gram matrix: no step touches the rows."""

    products: Array  # (K, 1, p), of the unit columns with y
    mean: Array  # (K, 1, 1), of y
    mean_square: Array  # (K, 1, 1), of y about `mean`

    @classmethod
    def of(cls, columns: Columns, scale: Array, steps: LowPrecisionDesign, y: Array) -> Self:
        mean, mean_square, products = columns.against(y)
        mean_square = mean_square[:, None, None]
        return cls(columns, scale, steps, safe_sqrt(mean_square), products[:, None], mean[:, None, None], mean_square)

    def last(self) -> Self:
        return super().last()._with(products=self.products[-1:], mean=self.mean[-1:], mean_square=self.mean_square[-1:])

    def at(self, coef: Array, intercept: Array | None = None) -> Point:
        gradient = self.scale * (contract("kbp,kpq->kbq", coef * self.scale, self.columns.gram) - self.products)
        return Point(coef, gradient, self.mean + jnp.zeros_like(inner(coef, coef)))

    def around(self, point: Point, precise: bool, damping: Array = 0, shortcut: Any = None) -> QuadraticModel:
        steps = self.steps_for(precise)
        gram = steps.gram
        unit = in_range(lambda v: contract("kbp,kpq->kbq", v.astype(gram.dtype), gram).astype(v.dtype), self.noise)
        hessian = Quadratic(unit, self.scale, jnp.ones_like(point.intercept), steps.preconditioner)
        return QuadraticModel(
            lambda _: Expansion(hessian, lambda _: None), lambda coef, *_: self.at(coef), hessian.strength
        )


def in_range(linear: Callable[[Array], Array], size: Array) -> Callable[[Array], Array]:
    """The same linear map, applied to inputs divided by their usual `size`, so that float32 can hold them."""
    size = jnp.where(size > 0, size, 1)
    return lambda v: linear(v * (1 / size)) * size
