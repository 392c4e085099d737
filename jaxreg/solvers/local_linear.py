"""The local linear approximation, which solves a folded concave penalty as a series of weighted lassos."""

from typing import Any

import jax.numpy as jnp

from jaxreg.core.flow import if_any
from jaxreg.core.tree import Array
from jaxreg.penalties.base import Penalty
from jaxreg.solvers.base import Solver, State, end_round, kkt_residual
from jaxreg.solvers.datafit import DataFit, Point
from jaxreg.solvers.newton import newton_step
from jaxreg.solvers.prox_newton import Iterate

_NEWTON_BELOW = 1e-4  # of the gradient's terms: a KKT residual at which the local minimum is no longer in doubt
_NEWTON_FORCING = 1e-6


class LocalLinear(Solver):
    """Each round replaces the penalty by its tangent, and has `lasso` minimise that, which lowers the objective.

    Each such problem is convex, so the local minimum that is reached depends on the start alone, and not on the
    method. Zou and Li (2008), "One-step sparse estimates in nonconcave penalized likelihood models".
    """

    lasso: Solver

    def initial_subgradient(self, penalty: Penalty, start: Point) -> None:
        return None

    def initial_factors(self, datafit: DataFit, penalty: Any, start: Point) -> Any:
        return self.lasso.initial_factors(datafit, penalty.tangent(start.coef), start)

    def step(self, datafit: DataFit, penalty: Any, state: State) -> State:
        tangent = penalty.tangent(_after_newton_step(datafit, penalty, state) if self.precise else state.point.coef)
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
        return end_round(datafit, penalty, state, after, inner.n_steps)


def _after_newton_step(datafit: DataFit, penalty: Penalty, state: State) -> Array:
    """Close to a minimum, a tangent there converges quadratically, where one at the last answer would crawl."""
    point, wanted = state.point, ~state.done & (state.kkt < _NEWTON_BELOW * datafit.noise) & (state.n_rounds > 0)

    def stepped() -> Array:
        hessian = datafit.hessian(point)
        step = 1 / penalty.prox_metric(hessian.strength * hessian.scale**2)
        at = Iterate(point.coef, point.gradient, penalty.slope(point.coef))
        return newton_step(hessian, penalty, at, step, jnp.full_like(state.kkt, _NEWTON_FORCING), wanted)[0].coef

    return if_any(wanted, stepped, lambda: point.coef)
