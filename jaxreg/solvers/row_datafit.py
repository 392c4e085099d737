"""Any family's loss, from the rows themselves. A fold is a set of row weights, so all share one X.

The intercept is not a coordinate of the solver. It follows the coefficients along the line that minimises
the quadratic model, which amounts to centring the columns with the curvature as weights.
"""

from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.failure import is_float
from jaxreg.core.flow import if_any, zeros_for
from jaxreg.core.linalg import contract, divide, inner, safe_sqrt
from jaxreg.core.roots import find_root
from jaxreg.core.tree import Array, Node, index, static
from jaxreg.data.columns import Columns
from jaxreg.data.dataset import Target
from jaxreg.families import Family, Gaussian
from jaxreg.families.base import Curvature
from jaxreg.penalties.base import Penalty
from jaxreg.solvers.accuracy import Accuracy
from jaxreg.solvers.datafit import DataFit, Expansion, Point, QuadraticModel, in_range
from jaxreg.solvers.fista import Quadratic
from jaxreg.solvers.low_precision import LowPrecisionDesign
from jaxreg.solvers.working_set import Layout, WorkingSet, layouts

_SINGLE_CHECK_FROM = 1e-5


def _cast(tree: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda a: a.astype(dtype) if is_float(a) else a, tree)


class _Rows(Node):
    """Derivatives in the linear predictor."""

    residual: Array
    curvature: Curvature
    strength: Array  # the curvature's total
    irls_weights: Array  # the weights to centre with

    def centre(self, values: Array) -> Array:
        return values - inner(self.irls_weights, values)

    def uncentre(self, residual: Array) -> Array:
        """The transpose of `centre`."""
        return residual - self.irls_weights * residual.sum(-1, keepdims=True)


class PooledHessian(Node):
    """One lane's Hessian `(p, p)`, standing in for every lane's while `trusted`."""

    matrix: Array
    strength: Array
    trusted: Array


class RowDataFit(DataFit):
    family: Family
    y: Any
    offset: Array
    weights: Array  # (K, 1, n)
    pools: bool = static()  # tall data: a step on a p x p matrix is far cheaper than one on the rows

    @classmethod
    def of(
        cls, columns: Columns, scale: Array, steps: LowPrecisionDesign, family: Family, target: Target, pools: bool
    ) -> Self:
        weights = columns.training.row_weights()[:, None]
        offset = jnp.zeros((), weights.dtype) if target.offset is None else target.offset
        loss = cls(columns, scale, steps, None, family, family.arrange(target.y), offset, weights, pools)
        frozen = lax.stop_gradient(loss)
        nothing = jnp.zeros_like(frozen.weights)
        intercept = frozen._best_intercept(nothing)
        rows = frozen._rows(nothing, intercept)
        noise = safe_sqrt(inner(divide(rows.residual, frozen.weights), rows.residual))
        return loss._with(noise=noise if family.shifts_with_y else noise + rows.strength * (1 + jnp.abs(intercept)))

    @property
    def is_quadratic(self) -> bool:
        return type(self.family) is Gaussian

    @property
    def may_diverge(self) -> bool:
        return not self.family.shifts_with_y

    @property
    def _has_intercept(self) -> bool:
        return self.columns.centred and self.family.has_intercept

    def last(self) -> Self:
        return super().last()._with(weights=self.weights[-1:])

    def has_solution(self) -> Array:
        return self.family.has_solution(self.y, self.weights) | (not self.columns.centred)

    def layouts(self, penalty: Penalty, precise: bool) -> tuple[Layout, ...]:
        if not penalty.screens or (self.pools and not precise):
            return ()
        return layouts(self.columns.X, penalty.active_per_row, precise)

    def _rows(self, fitted: Array, intercept: Array) -> _Rows:
        residual, curvature = self.family.derivatives(self.y, fitted + intercept + self.offset, self.weights)
        strength = curvature.diagonal.sum(-1, keepdims=True)
        irls_weights = self.weights if self.columns.centred else jnp.zeros_like(self.weights)
        if self._has_intercept and not self.is_quadratic:
            irls_weights = jnp.where(strength > 0, divide(curvature.diagonal, strength), irls_weights)
        return _Rows(residual, curvature, strength, irls_weights)

    def _best_intercept(self, fitted: Array) -> Array:
        zero = jnp.zeros_like(fitted[..., :1])
        if not self._has_intercept:
            return zero
        guess = -inner(self.weights, fitted + self.offset)
        if self.is_quadratic:
            return guess + inner(self.weights, self.y)

        def slope(intercept: Array, _: None) -> tuple[Array, None]:
            total = self._rows(fitted, intercept).residual.sum(-1, keepdims=True)
            return jnp.where(self.has_solution(), jnp.nan_to_num(total, nan=1), 0), None

        stride = inner(self.weights, jnp.abs(self.y - self.offset - guess)) if self.family.shifts_with_y else 1
        return find_root(slope, guess, stride=stride)[0]

    def at(self, coef: Array, intercept: Array | None = None) -> Point:
        fitted = self.columns.times(coef * self.scale)
        if intercept is None or self.is_quadratic:
            return self._evaluate(coef, fitted, self._best_intercept(fitted))
        for _ in range(2 * self._has_intercept):  # at the root, two Newton steps give its derivatives
            rows = self._rows(fitted, intercept)
            intercept = intercept - divide(rows.residual.sum(-1, keepdims=True), rows.strength)
        return self._evaluate(coef, fitted, intercept)

    def _evaluate(self, coef: Array, fitted: Array, intercept: Array, tolerance: Array | None = None) -> Point:
        """With a `tolerance` a hundred times float32's error, the one large product may run in float32."""
        rows = self._rows(fitted, intercept)
        residual = rows.uncentre(rows.residual)

        def exact() -> Array:
            return self.columns.X.transposed_times(residual) * self.to_caller_units

        def single() -> Array:
            return in_range(self.steps.X.transposed_times, self.noise)(residual) * self.steps.own_scale * self.scale

        same = tolerance is None or self.steps.X.matrix.dtype == coef.dtype
        gradient = exact() if same else if_any(tolerance < _SINGLE_CHECK_FROM * self.noise, exact, single)
        if self.is_quadratic:
            return Point(coef, gradient, intercept, fitted)
        value = self.family.total(self.y, fitted + intercept + self.offset, self.weights)
        # By Cauchy-Schwarz, this also bounds what the intercept's error adds to any column's gradient.
        reach = safe_sqrt(inner(divide(rows.irls_weights, self.weights), rows.irls_weights)) * self._has_intercept
        return Point(coef, gradient, intercept, fitted, value, jnp.abs(rows.residual.sum(-1, keepdims=True)) * reach)

    def shortcut(self, point: Point, accuracy: Accuracy) -> PooledHessian | None:
        if accuracy.precise or not self.pools:
            return None
        rows = _cast(self.last()._rows(*index((point.fitted, point.intercept), np.s_[-1:, -1:])), np.float32)
        unit, own = self.steps.X.matrix.values, self.steps.own_scale[-1, 0].astype(np.float32)
        centred = unit - contract("pn,n->p", unit, rows.irls_weights[0, 0])[:, None]
        products = contract("in,jn->ij", rows.curvature(centred[None])[0], unit)
        return PooledHessian(divide(products * own * own[:, None], rows.strength[0]), rows.strength, jnp.array(True))

    def _rows_if_needed(self, point: Point, pooled: PooledHessian | None) -> _Rows:
        """Without an intercept to follow, a round on the pooled Hessian reads nothing but their strength."""
        exact = partial(self._rows, point.fitted, point.intercept)
        if pooled is None or self._has_intercept:
            return exact()

        def unread() -> _Rows:
            blank = zeros_for(jax.eval_shape(exact))
            return blank._with(strength=blank.strength + pooled.strength)

        return if_any(~pooled.trusted, exact, unread)

    def around(self, point: Point, precise: bool, damping: Array = 0, shortcut: Any = None) -> QuadraticModel:
        """`damping` adds that much squared error to the model, where the plain model has overshot."""
        rows = self._rows_if_needed(point, shortcut)
        strength = rows.strength + damping + jnp.zeros_like(point.intercept)
        strength = jnp.where(strength > 0, strength, 1)
        steps = self.steps_for(precise)
        near, damped = _cast((rows, damping * self.weights), steps.X.matrix.dtype)
        size = self.noise if self.family.shifts_with_y else 1.0

        def expand(working: WorkingSet) -> Expansion:
            times, transposed = working.products(steps.X)
            own = working.take(steps.own_scale)
            scale = working.take(self.scale)

            def on_rows(v: Array) -> Array:
                moved = near.centre(times((v * own).astype(near.irls_weights.dtype)))
                pulled = near.curvature(moved)
                if not self.is_quadratic:
                    pulled = near.uncentre(pulled + damped * moved)
                return transposed(pulled) * own

            def unit(v: Array) -> Array:
                if shortcut is None:
                    return on_rows(v)
                alive = own > 0

                def pooled() -> Array:
                    return contract("kbp,pq->kbq", (v * alive).astype(np.float32), shortcut.matrix) * strength * alive

                return if_any(~shortcut.trusted, lambda: on_rows(v), pooled)

            preconditioner = steps.preconditioner and steps.preconditioner._with(
                directions=working.take_in_use(steps.preconditioner.directions)
            )
            hessian = Quadratic(in_range(unit, size), scale, strength, preconditioner)
            fitted_move = in_range(lambda v: times(v.astype(near.irls_weights.dtype)), size)
            return Expansion(hessian, lambda move: fitted_move(move * scale * own).astype(move.dtype))

        def evaluate(coef: Array, moved: Array, tolerance: Array) -> Point:
            intercept = point.intercept
            if self.columns.centred:
                moved = moved - inner(self.weights, moved)
            if self._has_intercept and not self.is_quadratic:
                intercept = (
                    intercept - inner(rows.irls_weights, moved) - rows.residual.sum(-1, keepdims=True) / strength
                )
            return self._evaluate(coef, point.fitted + moved, intercept, None if precise else tolerance)

        return QuadraticModel(expand, evaluate, strength)
