"""Any family's loss, from the rows themselves. A fold is a set of row weights, so all share one X."""

from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.device import current_device
from jaxreg.core.flow import if_any, if_any_on_cpu
from jaxreg.core.lanes import LAST_SET, lane_inner, lane_max, lane_norm, lane_sum, take_columns
from jaxreg.core.linalg import contract, divide, epsilon, inner, safe_sqrt
from jaxreg.core.roots import find_root
from jaxreg.core.tree import Array, Node, Numeric, cast_to, index, present, static
from jaxreg.data.columns import Columns
from jaxreg.data.matrix import Scaled
from jaxreg.data.tiered import Tiered
from jaxreg.families import Family
from jaxreg.families.base import Curvature
from jaxreg.solvers.accuracy import ROUNDING_SHARE
from jaxreg.solvers.datafit import DataFit, Point
from jaxreg.solvers.hessian import Hessian, in_range
from jaxreg.solvers.preconditioner import LowRankPreconditioner
from jaxreg.solvers.row_hessian import RowHessian, Whitening

_SINGLE_ROUNDING = float(np.finfo(np.float32).eps) / 2
_SUM_ROUNDINGS = 4  # that a sum over the rows may be off by
_FOLD_MARGIN = 1.1  # a fold's largest eigenvalues may exceed those of all rows


class LowPrecisionDesign(Node):
    """What a sweep's products use in place of X: its unit columns in float32. It is made once, for all targets."""

    design: Scaled
    preconditioner: LowRankPreconditioner | None

    @classmethod
    def of(cls, columns: Columns) -> Self:
        inverse = columns.inverse_scale
        common = inverse.min(0, where=inverse > 0, initial=jnp.inf)
        common = jnp.where(jnp.isfinite(common), common, 0)
        single = columns.X.single_precision(common)
        design = Scaled(single.matrix, single.scale * divide(inverse, common)[:, None])
        all_rows, weights = design._with(scale=design.scale[-1]), columns.training.last().row_weights()

        def hessian(v: Array) -> Array:
            fitted = all_rows.times(v.astype(weights.dtype))
            fitted -= contract("krn,n->kr", fitted, weights[0])[..., None] * columns.centred
            return (_FOLD_MARGIN**2 * all_rows.transposed_times(weights * fitted)).astype(np.float32)

        return cls(design, None if columns.X.is_sparse else LowRankPreconditioner.of(hessian, 1, *columns.X.shape))


class RowDataFit(DataFit):
    """At least one of `exact` and `fast` is there. Products with `fast` only ever add a change to what is known."""

    exact: Scaled | None  # the unit columns, before centring
    fast: Scaled | None  # the same in float32
    centre: Array  # (K, 1, p), the mean of each of those columns, or 0 if they are not centred
    family: Family
    y: Any  # (n,), or (outputs, 1, 1, n)
    offset: Array
    weights: Array  # (K, 1, n)
    null_intercept: Array  # (K, 1, 1), the best one when every coefficient is 0
    centred: bool = static()
    whitening: Whitening | None = None  # for Newton's method without a penalty

    @classmethod
    def of(
        cls,
        columns: Columns,
        scale: Array,
        family: Family,
        y: Any,
        offset: Array | None = None,
        fast: LowPrecisionDesign | None = None,
    ) -> Self:
        weights, exact = columns.training.row_weights()[:, None], Scaled(columns.X, columns.inverse_scale[:, None])
        offset = jnp.zeros((), weights.dtype) if offset is None else family.arrange_offset(offset, weights)
        single, preconditioner = (None, None) if fast is None else (fast.design, fast.preconditioner)
        one, centre = jnp.ones_like(weights[..., :1]), columns.centre[:, None] * exact.scale
        y = family.arrange(y, weights)
        fit = cls(
            scale, one, one, preconditioner, exact, single, centre, family, y, offset, weights, one, columns.centred
        )
        return fit._with(**lax.stop_gradient(fit)._sizes_at_null())

    def _sizes_at_null(self) -> dict[str, Array]:
        nothing = self._nothing_fitted()
        intercept = self._best_intercept(nothing)
        # Under a link, the terms at an eta of 0 may be far larger than those of any fit.
        typical = (
            intercept
            if self.centred or self.family.shifts_with_y
            else self._with(centred=True)._best_intercept(nothing)
        )
        residual, curvature = self._derivatives(nothing, typical)
        noise, strength = safe_sqrt(lane_sum(divide(residual, self.weights) * residual)), self._strength(curvature)
        if not self.family.shifts_with_y:
            noise += strength * (1 + lane_max(jnp.abs(typical)))
        else:  # a robust loss may be flat at the null model, but a fit brings some rows into its curved part
            strength = jnp.maximum(strength, lane_norm(self.weights))
        return {"noise": noise, "strength": strength, "null_intercept": intercept}

    def _strength(self, curvature: Any) -> Array:
        return lane_sum(curvature.diagonal)

    def zeros(self) -> Array:
        return (
            jnp.zeros((len(self.y), *self.scale.shape), self.scale.dtype)
            if self.family.has_outputs
            else super().zeros()
        )

    @property
    def is_quadratic(self) -> bool:
        return self.family.is_least_squares

    @property
    def may_diverge(self) -> bool:
        return not self.family.shifts_with_y

    @property
    def design(self) -> Scaled:
        """The one that steps use."""
        return self.fast or present(self.exact)

    @property
    def is_sparse(self) -> bool:
        return self.design.matrix.is_sparse

    @property
    def _has_intercept(self) -> bool:
        return self.centred and not self.family.shift_invariant

    @property
    def _coef_size(self) -> Array:
        return self.noise if self.family.shifts_with_y else jnp.ones_like(self.noise)

    def has_solution(self) -> Array:
        return self.family.has_solution(self.y, self.weights) | (not self.centred)

    def _derivatives(self, fitted: Array, intercept: Array) -> tuple[Array, Any]:
        return self.family.derivatives(self.y, fitted + intercept + self.offset, self.weights)

    def _best_intercept(self, fitted: Array) -> Array:
        if not self._has_intercept:
            return jnp.zeros_like(fitted[..., :1])
        guess = -inner(self.weights, fitted + self.offset)
        if self.is_quadratic:
            return guess + inner(self.weights, self.y)

        def slope(intercept: Array, _: None) -> tuple[Array, None]:
            residual = self._derivatives(fitted, intercept)[0]
            total, size = lane_sum(residual), lane_sum(jnp.abs(residual))
            is_rounding = jnp.abs(total) < _SUM_ROUNDINGS * epsilon(total) * size
            return jnp.where(solvable & ~is_rounding, jnp.nan_to_num(total, nan=1), 0), None

        solvable = self.has_solution()
        stride = inner(self.weights, jnp.abs(self.y - self.offset - guess)) if self.family.shifts_with_y else 1
        guess += jnp.nan_to_num(self.family.initial_eta(inner(self.weights, self.y)), posinf=0, neginf=0)
        return find_root(slope, guess, stride=stride)[0]

    def _fitted(self, times: Any, coef: Array) -> Array:
        unit = coef * self.scale
        return times(unit) - lane_inner(self.centre, unit)

    def _gradient(self, design: Scaled, residual: Array, total: Array | None = None) -> Array:
        """`total` is the sum of `residual`, if that is known."""
        total = residual.sum(-1, keepdims=True) if total is None else total
        size = jnp.where(self.noise > 0, self.noise, 1)  # so that float32 can hold it
        return (design.transposed_times(residual * (1 / size)) * size - self.centre * total) * self.scale

    def _point(self, coef: Array, intercept: Array, fitted: Array, drift: Numeric = 0) -> Point:
        """Without its gradient."""
        residual = self._derivatives(fitted, intercept)[0]
        total = residual.sum(-1, keepdims=True) if self._has_intercept and not self.is_quadratic else None
        norm = lane_norm(lax.stop_gradient(coef * self.scale))
        point = Point.of_answer(coef, intercept, fitted)
        return point._with(norm=norm, intercept_gradient=total, residual=residual, drift=drift + jnp.zeros_like(norm))

    def _with_exact_gradient(self, point: Point) -> Point:
        return point._with(
            gradient=self._gradient(present(self.exact), present(point.residual), point.intercept_gradient)
        )

    def _with_updated_gradient(self, before: Point, after: Point) -> Point:
        total = (
            None if after.intercept_gradient is None else after.intercept_gradient - present(before.intercept_gradient)
        )
        return after._with(
            gradient=before.gradient
            + self._gradient(self.design, present(after.residual) - present(before.residual), total)
        )

    def _exact_point(self, coef: Array, intercept: Array, fitted: Array | None = None) -> Point:
        if fitted is None:
            fitted = self._fitted(present(self.exact).times, coef)
            intercept = self._intercept_after_move(fitted, intercept)
        return self._with_exact_gradient(self._point(coef, intercept, fitted))

    def at(self, coef: Array, intercept: Array | None = None) -> Point:
        fitted = self._fitted(present(self.exact).times, coef)
        if intercept is None or self.is_quadratic:
            return self._exact_point(coef, self._best_intercept(fitted), fitted)
        for _ in range(2 * self._has_intercept):  # at the root, two Newton steps give its derivatives
            intercept = intercept + self._intercept_step(*self._derivatives(fitted, intercept))
        return self._exact_point(coef, intercept, fitted)

    def at_null(self) -> Point:
        """As `at`, for coefficients of 0, without its derivatives."""
        return self._exact_point(self.zeros(), self.null_intercept, self._nothing_fitted())

    def _nothing_fitted(self) -> Array:
        return jnp.zeros((*self.zeros().shape[:-1], self.weights.shape[-1]), self.weights.dtype)

    def _intercept_step(self, residual: Array, curvature: Any) -> Array:
        return -divide(residual.sum(-1, keepdims=True), curvature.diagonal.sum(-1, keepdims=True))

    def _intercept_after_move(self, fitted: Array, intercept: Array) -> Array:
        """The solver has already moved it, along with the coefficients."""
        return intercept

    def _unless_drifted(self, updated: Any, drift: Array, tolerance: Array, coef: Array, intercept: Array) -> Point:
        if self.exact is None:
            return updated()
        choose = if_any_on_cpu if current_device().fast_float64 else if_any
        return choose(drift > ROUNDING_SHARE * tolerance, lambda: self._exact_point(coef, intercept), updated)

    def move(self, point: Point, coef: Array, intercept: Array, tolerance: Array) -> Point:
        if self.fast is None:
            return self._exact_point(coef, intercept)
        change = coef - point.coef
        drift = present(point.drift) + _SINGLE_ROUNDING * self.strength * lane_norm(change * self.scale)

        def updated() -> Point:
            fitted = self.fitted_at(point, coef)
            moved = self._point(coef, self._intercept_after_move(fitted, intercept), fitted, drift)
            return self._with_updated_gradient(point, moved)

        return self._unless_drifted(updated, drift, tolerance, coef, intercept)

    def fitted_at(self, point: Point, coef: Array) -> Array:
        """From those at `point`, with a rounding error in proportion to the change."""
        times = present(self.exact).times if self.fast is None else in_range(self.fast.times, self._coef_size)
        return present(point.fitted) + self._fitted(times, coef - point.coef)

    def restrict(self, columns: Array | None, wanted: Numeric = True, widths: tuple[int, ...] = ()) -> Self:
        """The data fit of some columns, with the others at 0. `columns` is as for `take_columns`, or None for all.

        Those that are not `wanted` come last, and are left out. A dense X then has products of these `widths`.
        """
        design, scale, centre, preconditioner = self.design, self.scale, self.centre, self.preconditioner
        if columns is not None:
            matrix, own = design.matrix, take_columns(design.scale, columns)
            if matrix.is_sparse:
                matrix = matrix.take(columns, wanted)
            elif widths:
                matrix = Tiered.of(matrix, columns, jnp.sum(wanted), widths)
            else:
                matrix = matrix.take(columns) if columns.ndim == 1 else matrix.take_for_each_set(columns[:, 0])
            design = Scaled(matrix, own * wanted)
            scale, centre = take_columns(scale, columns), take_columns(centre, columns) * (design.scale != 0)
            preconditioner = preconditioner and preconditioner.take(columns)
        exact, fast = (design, None) if self.fast is None else (None, design)
        return self._with(scale=scale, preconditioner=preconditioner, centre=centre, exact=exact, fast=fast)

    def extend(self, before: Point, after: Point, tolerance: Array) -> Point:
        """`after`, which a restricted data fit has moved to from `before`, with its gradient on all columns."""
        if self.fast is None:
            return self._with_exact_gradient(after)
        updated = partial(self._with_updated_gradient, before, after)
        return self._unless_drifted(updated, present(after.drift), tolerance, after.coef, after.intercept)

    def value(self, point: Point) -> Array:
        return lane_sum(self.family.total(self.y, present(point.fitted) + point.intercept + self.offset, self.weights))

    def hessian(self, point: Point, damping: Numeric = 0) -> Hessian:
        eta = present(point.fitted) + point.intercept + self.offset
        curvature = self.family.derivatives(self.y, eta, self.weights)[1]
        if not self.is_quadratic:
            # A loss that is flat in every row has no Newton step at all without damping.
            damping = jnp.where(curvature.diagonal.sum(-1, keepdims=True) > 0, damping, jnp.maximum(damping, 1))
            added = damping * jnp.where(self.weights > 0, self.weights * self.family.curvature_bound(self.y, eta), 0)
            curvature = curvature._with(diagonal=curvature.diagonal + added)
        return self.hessian_of(curvature)

    def hessian_of(self, curvature: Curvature) -> RowHessian:
        design, centre, centring = self.design, None, self.weights if self.centred else None
        strength = curvature.diagonal.sum(-1, keepdims=True)
        if self._has_intercept and not self.is_quadratic:
            centring = jnp.where(strength > 0, curvature.diagonal * divide(1, strength), self.weights)
            centre = design.transposed_times(centring) - self.centre
        strength = jnp.where(strength > 0, strength, 1)
        diagonal: Array = strength * (design.scale != 0)
        if design.matrix.is_sparse and not self.is_quadratic:  # the few rows of a column may be far from typical
            diagonal = design.transposed_times(curvature.diagonal, power=2)
            diagonal -= 0 if centre is None else strength * (self.centre + centre) ** 2
        curvature, centring = cast_to((curvature, centring), design.matrix.dtype)
        return RowHessian(self.scale, self._coef_size, strength, diagonal, centre, design, curvature, centring)

    def typical_curvature(self, null: Point) -> Array:
        """A robust loss is flat in most rows when y is large, so take the secant of its slope to a perfect fit."""
        if not self.family.shifts_with_y:
            return super().typical_curvature(null)
        miss = present(null.fitted) + null.intercept + self.offset - self.y
        return divide(lane_sum(null.residual * miss), lane_sum(self.weights * miss**2))

    def full_precision(self) -> Self:
        return self._with(fast=None, preconditioner=None)

    def last(self) -> Self:
        exact, fast = (design and design._with(scale=design.scale[-1:]) for design in (self.exact, self.fast))
        y = jax.tree.map(lambda part: part[-1:] if part.ndim == self.weights.ndim else part, self.y)
        own = {name: getattr(self, name)[LAST_SET] for name in ("centre", "weights", "null_intercept")}
        return super().last()._with(exact=exact, fast=fast, y=y, whitening=index(self.whitening, np.s_[-1:]), **own)
