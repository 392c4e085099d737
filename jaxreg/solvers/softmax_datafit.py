"""The multinomial loss as a data fit. Its intercepts depend on each other, so each move solves for them anew."""

from typing import Any, Self, cast

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.lanes import lane_max
from jaxreg.core.linalg import contract, divide, epsilon, inner, small_inverse
from jaxreg.core.tree import Array, Numeric, cast_to, present
from jaxreg.families.base import Curvature
from jaxreg.families.outputs import Multinomial, SoftmaxCurvature
from jaxreg.solvers.datafit import Point
from jaxreg.solvers.hessian import Hessian
from jaxreg.solvers.row_datafit import RowDataFit
from jaxreg.solvers.row_hessian import RowHessian

_ABSENT_INTERCEPT = -60.0  # of a class that a training set lacks: its probability is then 0 to rounding
_CLOSE_STEP = 1e-3  # Newton's method squares the error, so it stops after a step this short
_MAX_INTERCEPT_STEPS = 30
_RIDGE = 16  # roundings
_LEAST_CLASS_CURVATURE = 0.03  # of the largest, in the metric of the steps


def with_shift_pinned(hessian: Array, classes: int) -> Array:
    """Adding one number to a coefficient in every class changes nothing, so the Hessian needs a term to be inverted.

    The term is in proportion to each class's own curvature, and so leaves out a class that has no rows.
    """
    m = hessian.shape[-1] // classes
    own = jnp.diagonal(hessian, axis1=-2, axis2=-1).reshape(*hessian.shape[:-2], classes, m)
    share = divide(own, own.sum(-2, keepdims=True))
    term = own[..., None, None] * share[..., None, None, :, :] * np.eye(m, dtype=own.dtype)[:, None]
    return hessian + term.reshape(hessian.shape)


def _inverse_for_intercepts(curvature: SoftmaxCurvature) -> Array:
    matrix, classes = curvature.of_intercepts(), len(curvature.root)
    return small_inverse(
        with_shift_pinned(matrix, classes) + _RIDGE * epsilon(matrix) * np.eye(classes, dtype=matrix.dtype)
    )


class ProfiledCurvature(Curvature):
    """That of a multinomial loss whose intercepts follow every change, so as to stay the best."""

    own: SoftmaxCurvature
    inverse: Array  # (K, B, classes, classes), of its Hessian in the intercepts

    def __call__(self, direction: Array) -> Array:
        shift = contract("kbcd,dkb->ckb", self.inverse, self.own(direction).sum(-1))
        return self.own(direction - shift[..., None])

    def of_lanes(self, lanes: Any) -> Self:
        own = self.own.of_lanes(lanes)
        return type(self)(own.diagonal, own, self.inverse[lanes])

    def gram(self, columns: Array) -> Array:
        classes, m = len(self.inverse), len(columns)
        joint = self.own.gram(jnp.pad(columns, ((0, 1), (0, 0)), constant_values=1)).reshape(
            classes, m + 1, classes, -1
        )
        coupling = joint[:, :m, :, m].reshape(classes * m, classes)
        explained = contract("ic,cd,jd->ij", coupling, self.inverse.astype(joint.dtype), coupling)
        return joint[:, :m, :, :m].reshape(classes * m, -1) - explained


class SoftmaxDataFit(RowDataFit):
    @property
    def _shares(self) -> Array:
        return inner(self.weights, self.y)

    def _strength(self, curvature: SoftmaxCurvature) -> Array:
        return lane_max(_by_class(curvature))

    def _best_intercept(self, fitted: Array) -> Array:
        if not self._has_intercept:
            return jnp.zeros_like(fitted[..., :1])
        guess = jnp.log(jnp.where(self._shares > 0, self._shares, 1)) - inner(self.weights, fitted + self.offset)
        return self._solve_intercept(fitted, guess, epsilon(fitted) ** 0.5, fitted.dtype)

    def _intercept_after_move(self, fitted: Array, intercept: Array) -> Array:
        if not self._has_intercept:
            return intercept
        return self._solve_intercept(fitted, intercept, _CLOSE_STEP, self.design.matrix.dtype)

    def _intercept_step(self, residual: Array, curvature: SoftmaxCurvature) -> Array:
        step = -contract("kbcd,dkb->ckb", _inverse_for_intercepts(curvature), residual.sum(-1))[..., None]
        return jnp.where(self._shares > 0, step, 0)

    def _solve_intercept(self, fitted: Array, intercept: Array, close: float, dtype: Any) -> Array:
        """Newton steps of length `log(1 + r) / r`, where r is the range of the step, always lower this loss."""
        intercept = jnp.where(self._shares > 0, intercept, _ABSENT_INTERCEPT)
        family = cast(Multinomial, self.family)
        # A shift only rescales each class's odds, so the loop needs no exponential of the rows.
        odds = family.odds(fitted + intercept + self.offset, self.weights)
        y, odds, weights = cast_to((self.y, odds, self.weights), dtype)

        def improve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            shift, _, turn = state
            step = self._intercept_step(*family.derivatives_from_odds(y, odds * jnp.exp(shift), weights))
            spread = step.max(0) - step.min(0)
            return shift + step * divide(jnp.log1p(spread), spread), (spread > close).any(), turn + 1

        start = (jnp.zeros_like(odds[..., :1]), np.True_, np.int32(0))
        return intercept + lax.while_loop(lambda s: s[1] & (s[2] < _MAX_INTERCEPT_STEPS), improve, cast(Any, start))[0]

    def hessian(self, point: Point, damping: Numeric = 0) -> Hessian:
        design, own = self.design, self._derivatives(present(point.fitted), point.intercept)[1]
        own = own._with(diagonal=own.diagonal + damping * self.weights)
        by_class, curvature = _by_class(own), own
        strength = jnp.where(lane_max(by_class) > 0, lane_max(by_class), 1)
        if self._has_intercept:
            curvature = ProfiledCurvature(own.diagonal, own, _inverse_for_intercepts(own))
        curvature, centring = cast_to((curvature, self.weights if self.centred else None), design.matrix.dtype)
        diagonal = jnp.maximum(by_class, _LEAST_CLASS_CURVATURE * strength) * (design.scale != 0)
        return RowHessian(self.scale, self._coef_size, strength, diagonal, None, design, curvature, centring)


def _by_class(curvature: SoftmaxCurvature) -> Array:
    """The curvature in each intercept."""
    return (curvature.diagonal - curvature.root**2).sum(-1, keepdims=True)
