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
from jaxreg.core.linalg import contract, divide, inner, root
from jaxreg.core.roots import find_root
from jaxreg.core.tree import Array, Node, index, static
from jaxreg.data.columns import Columns
from jaxreg.data.dataset import Target
from jaxreg.families import Family, Gaussian
from jaxreg.families.base import Curvature
from jaxreg.penalties.base import Penalty
from jaxreg.solvers.accuracy import Accuracy
from jaxreg.solvers.descent import Quadratic
from jaxreg.solvers.loss import Expansion, Loss, Point, Surroundings, in_range
from jaxreg.solvers.steps import Steps
from jaxreg.solvers.working_set import Layout, WorkingSet, layouts

_SINGLE_CHECK_FROM = 1e-5


def _cast(tree: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda a: a.astype(dtype) if is_float(a) else a, tree)


class _Rows(Node):
    """Derivatives in the linear predictor."""

    residual: Array
    curvature: Curvature
    strength: Array  # the curvature's total
    tilt: Array  # the weights to centre with

    def centre(self, values: Array) -> Array:
        return values - inner(self.tilt, values)

    def uncentre(self, residual: Array) -> Array:
        """The transpose of `centre`."""
        return residual - self.tilt * residual.sum(-1, keepdims=True)


class PooledHessian(Node):
    """One lane's Hessian `(p, p)`, standing in for every lane's while `trusted`."""

    matrix: Array
    strength: Array
    trusted: Array


class RowLoss(Loss):
    family: Family
    y: Any
    offset: Array
    weights: Array  # (K, 1, n)
    pools: bool = static()  # tall data: a step on a p x p matrix is far cheaper than one on the rows

    @classmethod
    def of(cls, columns: Columns, spread: Array, steps: Steps, family: Family, target: Target, pools: bool) -> Self:
        weights = columns.training.row_weights()[:, None]
        offset = jnp.zeros((), weights.dtype) if target.offset is None else target.offset
        loss = cls(columns, spread, steps, None, family, family.arrange(target.y), offset, weights, pools)
        frozen = lax.stop_gradient(loss)
        nothing = jnp.zeros_like(frozen.weights)
        level = frozen._best_level(nothing)
        rows = frozen._rows(nothing, level)
        noise = root(inner(divide(rows.residual, frozen.weights), rows.residual))
        return loss._with(noise=noise if family.shifts_with_y else noise + rows.strength * (1 + jnp.abs(level)))

    @property
    def is_quadratic(self) -> bool:
        return type(self.family) is Gaussian

    @property
    def may_run_off(self) -> bool:
        return not self.family.shifts_with_y

    @property
    def _has_level(self) -> bool:
        return self.columns.centred and self.family.has_intercept

    def last(self) -> Self:
        return super().last()._with(weights=self.weights[-1:])

    def has_solution(self) -> Array:
        return self.family.has_solution(self.y, self.weights) | (not self.columns.centred)

    def layouts(self, penalty: Penalty, precise: bool) -> tuple[Layout, ...]:
        if not penalty.screens or (self.pools and not precise):
            return ()
        return layouts(self.columns.X, penalty.columns_per_row, precise)

    def _rows(self, fitted: Array, level: Array) -> _Rows:
        residual, curvature = self.family.derivatives(self.y, fitted + level + self.offset, self.weights)
        strength = curvature.diagonal.sum(-1, keepdims=True)
        tilt = self.weights if self.columns.centred else jnp.zeros_like(self.weights)
        if self._has_level and not self.is_quadratic:
            tilt = jnp.where(strength > 0, divide(curvature.diagonal, strength), tilt)
        return _Rows(residual, curvature, strength, tilt)

    def _best_level(self, fitted: Array) -> Array:
        zero = jnp.zeros_like(fitted[..., :1])
        if not self._has_level:
            return zero
        guess = -inner(self.weights, fitted + self.offset)
        if self.is_quadratic:
            return guess + inner(self.weights, self.y)

        def slope(level: Array, _: None) -> tuple[Array, None]:
            total = self._rows(fitted, level).residual.sum(-1, keepdims=True)
            return jnp.where(self.has_solution(), jnp.nan_to_num(total, nan=1), 0), None

        stride = inner(self.weights, jnp.abs(self.y - self.offset - guess)) if self.family.shifts_with_y else 1
        return find_root(slope, guess, stride=stride)[0]

    def at(self, coef: Array, level: Array | None = None) -> Point:
        fitted = self.columns.times(coef * self.spread)
        if level is None or self.is_quadratic:
            return self._evaluate(coef, fitted, self._best_level(fitted))
        for _ in range(2 * self._has_level):  # at the root, two Newton steps give its derivatives
            rows = self._rows(fitted, level)
            level = level - divide(rows.residual.sum(-1, keepdims=True), rows.strength)
        return self._evaluate(coef, fitted, level)

    def _evaluate(self, coef: Array, fitted: Array, level: Array, tolerance: Array | None = None) -> Point:
        """With a `tolerance` a hundred times float32's error, the one large product may run in float32."""
        rows = self._rows(fitted, level)
        residual = rows.uncentre(rows.residual)

        def exact() -> Array:
            return self.columns.X.transposed_times(residual) * self.to_caller_units

        def single() -> Array:
            return in_range(self.steps.X.transposed_times, self.noise)(residual) * self.steps.own_scale * self.spread

        same = tolerance is None or self.steps.X.matrix.dtype == coef.dtype
        gradient = exact() if same else if_any(tolerance < _SINGLE_CHECK_FROM * self.noise, exact, single)
        if self.is_quadratic:
            return Point(coef, gradient, level, fitted)
        value = self.family.total(self.y, fitted + level + self.offset, self.weights)
        # By Cauchy-Schwarz, this also bounds what the intercept's error adds to any column's gradient.
        reach = root(inner(divide(rows.tilt, self.weights), rows.tilt)) * self._has_level
        return Point(coef, gradient, level, fitted, value, jnp.abs(rows.residual.sum(-1, keepdims=True)) * reach)

    def shortcut(self, point: Point, accuracy: Accuracy) -> PooledHessian | None:
        if accuracy.precise or not self.pools:
            return None
        rows = _cast(self.last()._rows(*index((point.fitted, point.level), np.s_[-1:, -1:])), np.float32)
        unit, own = self.steps.X.matrix.values, self.steps.own_scale[-1, 0].astype(np.float32)
        centred = unit - contract("pn,n->p", unit, rows.tilt[0, 0])[:, None]
        products = contract("in,jn->ij", rows.curvature(centred[None])[0], unit)
        return PooledHessian(divide(products * own * own[:, None], rows.strength[0]), rows.strength, jnp.array(True))

    def _rows_if_needed(self, point: Point, pooled: PooledHessian | None) -> _Rows:
        """Without an intercept to follow, a round on the pooled Hessian reads nothing but their strength."""
        exact = partial(self._rows, point.fitted, point.level)
        if pooled is None or self._has_level:
            return exact()

        def unread() -> _Rows:
            blank = zeros_for(jax.eval_shape(exact))
            return blank._with(strength=blank.strength + pooled.strength)

        return if_any(~pooled.trusted, exact, unread)

    def around(self, point: Point, precise: bool, damping: Array = 0, shortcut: Any = None) -> Surroundings:
        """`damping` adds that much squared error to the model, where the plain model has overshot."""
        rows = self._rows_if_needed(point, shortcut)
        strength = rows.strength + damping + jnp.zeros_like(point.level)
        strength = jnp.where(strength > 0, strength, 1)
        steps = self.steps_for(precise)
        near, damped = _cast((rows, damping * self.weights), steps.X.matrix.dtype)
        size = self.noise if self.family.shifts_with_y else 1.0

        def expand(working: WorkingSet) -> Expansion:
            times, transposed = working.products(steps.X)
            own = working.take(steps.own_scale)
            spread = working.take(self.spread)

            def on_rows(v: Array) -> Array:
                moved = near.centre(times((v * own).astype(near.tilt.dtype)))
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

            spikes = steps.spikes and steps.spikes._with(directions=working.take_in_use(steps.spikes.directions))
            hessian = Quadratic(in_range(unit, size), spread, strength, spikes)
            fitted_move = in_range(lambda v: times(v.astype(near.tilt.dtype)), size)
            return Expansion(hessian, lambda move: fitted_move(move * spread * own).astype(move.dtype))

        def evaluate(coef: Array, moved: Array, tolerance: Array) -> Point:
            level = point.level
            if self.columns.centred:
                moved = moved - inner(self.weights, moved)
            if self._has_level and not self.is_quadratic:
                level = level - inner(rows.tilt, moved) - rows.residual.sum(-1, keepdims=True) / strength
            return self._evaluate(coef, point.fitted + moved, level, None if precise else tolerance)

        return Surroundings(expand, evaluate, strength)
