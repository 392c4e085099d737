"""The local linear approximation, which solves a folded concave penalty as a series of weighted lassos."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.flow import if_any
from jaxreg.core.lanes import lane_sum
from jaxreg.core.linalg import divide
from jaxreg.core.tree import Array, present
from jaxreg.penalties.base import Penalty
from jaxreg.solvers.base import Forecast, Solver, State, end_round, kkt_residual
from jaxreg.solvers.datafit import DataFit, Point
from jaxreg.solvers.newton import newton_step
from jaxreg.solvers.prox_newton import Iterate

_NEWTON_BELOW = 1e-4  # of the gradient's terms: a KKT residual at which the local minimum is no longer in doubt
_NEWTON_FORCING = 1e-6
_MULTIPLES = np.append(0, 2.0 ** np.arange(-2, 8))  # of the last change, at which a line search reads the slope
_MAX_EXTRAPOLATED_ROUNDS = 100  # later ones are plain, and so are sure to descend


class LocalLinear(Solver):
    """Each round replaces the penalty by its tangent, and has `lasso` minimise that, which lowers the objective.

    The tangent is taken at the first minimum along the last change, which saves most rounds on correlated columns.
    Zou and Li (2008), "One-step sparse estimates in nonconcave penalized likelihood models".
    """

    lasso: Solver

    @property
    def method(self) -> Solver:
        return self.lasso

    def init(self, datafit: DataFit, penalty: Penalty, start: Point, **options: Any) -> State:
        state = super().init(datafit, penalty, start, **options)
        return state._with(forecast=state.forecast or Forecast(start.change_from(start), jnp.zeros_like(state.kkt)))

    def initial_subgradient(self, penalty: Penalty, start: Point) -> None:
        return None

    def initial_factors(self, datafit: DataFit, penalty: Any, start: Point) -> Any:
        return self.lasso.initial_factors(datafit, penalty.tangent(start.coef), start)

    def step(self, datafit: DataFit, penalty: Any, state: State) -> State:
        coef = _extrapolated(penalty, state)
        tangent = penalty.tangent(_or_newton_step(datafit, penalty, state, coef) if self.precise else coef)
        learned = {"step_sizes": state.step_sizes, "factors": state.factors}
        inner = self.lasso.init(
            datafit, tangent, state.point, tolerance=state.tolerance / 2, max_steps=state.steps_left, **learned
        )
        inner = self.lasso.solve(datafit, tangent, inner._with(done=inner.done | state.done))
        after = state._with(
            point=inner.point,
            kkt=kkt_residual(datafit, penalty, inner.point, None),
            status=inner.status,
            step_sizes=inner.step_sizes,
            factors=inner.factors,
        )
        forecast = Forecast(inner.point.change_from(state.point), jnp.zeros_like(state.kkt))
        return end_round(datafit, penalty, state, after, inner.n_steps)._with(forecast=forecast)


def _extrapolated(penalty: Penalty, state: State) -> Array:
    """The coefficients where the objective stops falling along the last change. The gradient is taken as linear."""
    point, change = state.point, present(state.forecast).change

    def slope_at(multiple: Array) -> Array:
        slope = point.gradient + multiple * change.gradient + penalty.slope(point.coef + multiple * change.coef)
        return lane_sum(slope * change.coef)

    multiples = jnp.asarray(_MULTIPLES, point.coef.dtype)
    slopes = jax.vmap(slope_at)(multiples)
    before, after = slopes[:-1], slopes[1:]
    # The share of each interval that is downhill, if all before it were.
    falling = jnp.cumprod(before < 0, 0, dtype=slopes.dtype)
    shares = jnp.where(falling > 0, jnp.where(after > 0, divide(before, before - after), 1), 0)
    multiple = (shares * jnp.diff(multiples)[:, None, None, None]).sum(0)
    wanted = (multiple > 0) & (state.n_rounds < _MAX_EXTRAPOLATED_ROUNDS)
    return jnp.where(wanted, point.coef + multiple * change.coef, point.coef)


def _or_newton_step(datafit: DataFit, penalty: Penalty, state: State, coef: Array) -> Array:
    """Close to a minimum, a tangent there converges quadratically, where one at the last answer would crawl."""
    point, wanted = state.point, ~state.done & (state.kkt < _NEWTON_BELOW * datafit.noise) & (state.n_rounds > 0)

    def stepped() -> Array:
        hessian = datafit.hessian(point)
        step = 1 / penalty.prox_metric(hessian.strength * hessian.scale**2)
        at = Iterate(point.coef, point.gradient, penalty.slope(point.coef))
        answer = newton_step(hessian, penalty, at, step, jnp.full_like(state.kkt, _NEWTON_FORCING), wanted)[0]
        return jnp.where(wanted, answer.coef, coef)

    return if_any(wanted, stepped, lambda: coef)
