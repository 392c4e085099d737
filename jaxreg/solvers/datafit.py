"""The smooth part of the objective, for K training sets, in the coordinates that the penalty sees."""

from dataclasses import KW_ONLY
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.lanes import LAST_SET, lane_norm
from jaxreg.core.linalg import contract, epsilon, safe_sqrt
from jaxreg.core.tree import Array, Node, Numeric, index, present
from jaxreg.data.columns import Columns
from jaxreg.solvers.hessian import Hessian, MatrixHessian
from jaxreg.solvers.preconditioner import LowRankPreconditioner


class Point(Node):
    """Coefficients in lanes, and what a data fit knows there. The intercept is that of centred columns."""

    coef: Array
    gradient: Array
    intercept: Array
    _: KW_ONLY
    norm: Array | None = None  # (K, B, 1), of the unit coefficients
    intercept_gradient: Array | None = None  # None where the intercept is known to be the best
    fitted: Array | None = None  # (K, B, n), without the intercept and the offset
    residual: Array | None = None  # the gradient in `fitted`
    drift: Array | None = None  # a bound on the error that float32 products have left in `gradient`

    @classmethod
    def of_answer(cls, coef: Array, intercept: Array, fitted: Array | None = None) -> Self:
        """For where no gradient is read. An empty one takes its place."""
        return cls(coef, coef[..., :0], intercept, fitted=fitted)

    def change_from(self, start: Point) -> Point:
        fitted = None if self.fitted is None else self.fitted - present(start.fitted)
        coef, gradient = self.coef - start.coef, self.gradient - start.gradient
        return Point(coef, gradient, self.intercept - start.intercept, fitted=fitted)


class DataFit(Node):
    """A coefficient times `scale` is that of the column of unit sd, on which the KKT residual is measured."""

    scale: Array  # (K, 1, p)
    noise: Array  # (K, 1, 1), the size of the terms that a gradient is a sum of
    strength: Array  # (K, 1, 1), the typical curvature on unit columns
    preconditioner: LowRankPreconditioner | None

    is_convex: ClassVar[bool] = True

    @property
    def is_quadratic(self) -> bool:
        return True

    @property
    def may_diverge(self) -> bool:
        """Whether it can keep falling along a ray."""
        return False

    def zeros(self) -> Array:
        """Coefficients of 0, in one lane for each training set."""
        return jnp.zeros_like(self.scale)

    def has_solution(self) -> Array:
        return jnp.ones(self.noise.shape, bool)

    def at(self, coef: Array, intercept: Array | None = None) -> Point:
        """The point with these coefficients and the best intercept, which `intercept` may already be.

        It is differentiable, provided that `intercept` is given where the data fit is not quadratic.
        """
        raise NotImplementedError

    def move(self, point: Point, coef: Array, intercept: Array, tolerance: Array) -> Point:
        """The point with these coefficients and this intercept, with its gradient right to well within `tolerance`."""
        return self.at(coef, intercept)

    def value(self, point: Point) -> Array:
        """In each lane. Only a data fit that is not quadratic needs it."""
        raise NotImplementedError

    def hessian(self, point: Point, damping: Numeric = 0) -> Hessian:
        """`damping` adds curvature, for where the plain Newton step has overshot."""
        raise NotImplementedError

    def typical_curvature(self, null: Point) -> Array:
        """On unit columns, along a path from the `null` model."""
        return self.hessian(null).strength

    def rounding(self, point: Point) -> Array:
        """How far rounding the coefficients moves the gradient."""
        return epsilon(point.coef) * self.strength * present(point.norm)

    def full_precision(self) -> Self:
        """Without its float32 copies."""
        return self

    def last(self) -> Self:
        """For the last training set alone."""
        preconditioner = self.preconditioner and self.preconditioner.last()
        return self._with(
            scale=self.scale[-1:], noise=self.noise[-1:], strength=self.strength[-1:], preconditioner=preconditioner
        )


class LowPrecisionGram(Node):
    """What first-order steps use in place of the Gram matrices. It is made once, for all targets."""

    gram: Array
    preconditioner: LowRankPreconditioner | None

    @classmethod
    def of(cls, columns: Columns) -> Self:
        gram = present(columns.gram).astype(np.float32)
        sets, p = columns.centre.shape
        preconditioner = LowRankPreconditioner.of(
            lambda v: contract("krp,kpq->krq", v, gram), sets, columns.X.shape[0], p
        )
        return cls(gram, preconditioner)


class GramDataFit(DataFit):
    """Half the mean squared error, through each training set's Gram matrix: no step touches the rows."""

    gram: Array  # (K, p, p), of the unit columns
    single: Array | None  # the same in float32
    products: Array  # (K, 1, p), of the unit columns with y
    mean: Array  # (K, 1, 1), of y
    mean_square: Array  # (K, 1, 1), of y about `mean`

    @classmethod
    def of(cls, columns: Columns, scale: Array, y: Array, fast: LowPrecisionGram | None = None) -> Self:
        """y is `(n,)`, or `(n, outputs)`."""
        mean, mean_square, products = columns.against(y) if y.ndim == 1 else jax.vmap(columns.against, 1)(y)
        mean, mean_square = mean[..., None, None], mean_square.reshape(-1, len(scale), 1, 1).sum(0)
        single, preconditioner = (None, None) if fast is None else (fast.gram, fast.preconditioner)
        noise = safe_sqrt(mean_square)
        return cls(
            scale,
            noise,
            jnp.ones_like(noise),
            preconditioner,
            present(columns.gram),
            single,
            products[..., None, :],
            mean,
            mean_square,
        )

    def zeros(self) -> Array:
        return jnp.zeros_like(self.products)

    @property
    def null_intercept(self) -> Array:
        return self.mean

    def at(self, coef: Array, intercept: Array | None = None) -> Point:
        gradient = self.scale * (contract("...kbp,kpq->...kbq", coef * self.scale, self.gram) - self.products)
        norm = lane_norm(lax.stop_gradient(coef * self.scale))
        return Point(coef, gradient, self.mean + jnp.zeros_like(norm), norm=norm)

    def hessian(self, point: Point, damping: Numeric = 0) -> Hessian:
        return MatrixHessian.of(self.gram, self.scale, self.noise, self.strength, single=self.single)

    def full_precision(self) -> Self:
        return self._with(single=None, preconditioner=None)

    def last(self) -> Self:
        own = {name: getattr(self, name) for name in ("gram", "single", "products", "mean", "mean_square")}
        return super().last()._with(**index(own, LAST_SET))
