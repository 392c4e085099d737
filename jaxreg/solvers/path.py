"""Follow a path of solutions, a block of settings at a time. Each fold starts from its own last solutions."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.failure import Status, status_where
from jaxreg.core.lanes import lane_max
from jaxreg.core.linalg import divide, epsilon
from jaxreg.core.roots import find_root
from jaxreg.core.tree import Array, Node, index, select
from jaxreg.penalties.base import Penalty
from jaxreg.solvers.accuracy import ROUNDING_SHARE, Accuracy
from jaxreg.solvers.base import Forecast, Solver, State, StepSizes, kkt_error
from jaxreg.solvers.datafit import DataFit, Point

_LAST_LANE = np.s_[..., -1:, :]
_FURTHEST_FORECAST = 1.5  # times the change over the last block
_INFINITE_LAM = 1e25
_LINEAR_BELOW = 1e-6  # of the top: the search for a multiplier is logarithmic above this, and can reach 0 below


class SolverResult(Node):
    point: Point
    status: Array
    lipschitz: Array  # the derivative of a fit that is not convex must repeat the solver's step
    kkt: Array | None = None  # as a share of the null model's gradient
    n_steps: Array | None = None

    @classmethod
    def given(cls, point: Point, status: Array = 0) -> Self:
        """For a point that no solver has produced."""
        return cls(point, jnp.zeros(point.intercept.shape, np.int8) + status, jnp.ones_like(point.intercept))


def broadcast_lanes(point: Point, lanes: int) -> Point:
    return jax.tree.map(lambda a: jnp.broadcast_to(a, (*a.shape[:-2], lanes, a.shape[-1])), point)


def null_model(solver: Solver, datafit: DataFit, penalty: Penalty, max_steps: Array, free: bool) -> SolverResult:
    """The solution at an infinite lam, in one lane for each fold. It takes a solve only if some columns are `free`."""
    start = datafit.at(penalty.feasible(jnp.zeros_like(datafit.scale)))
    if not free:
        return SolverResult.given(start)
    infinite = penalty._with(lam=jnp.full_like(datafit.noise, _INFINITE_LAM))
    state = solver.solve(datafit, infinite, solver.init(datafit, infinite, start, max_steps=max_steps))
    return SolverResult.given(state.point, state.status)


def solve_to_accuracy(
    solver: Solver,
    datafit: DataFit,
    penalty: Penalty,
    start: Point,
    null: SolverResult,
    accuracy: Accuracy,
    **learned: Any,
) -> tuple[SolverResult, State]:
    """Solve to a tolerance that is measured against the gradient at `null`. `learned` goes to `solver.init`."""
    size = lane_max(jnp.abs(null.point.gradient / datafit.scale))
    # Where columns are not standardised, lam is converted to the scale of the unit columns' gradient.
    unit_lam = penalty.lam / jnp.maximum(divide(lane_max(jnp.abs(null.point.gradient)), size), 1)
    size_error = epsilon(size) * size
    tolerance = jnp.maximum((1 - ROUNDING_SHARE) * accuracy.goal(size, unit_lam) - size_error, 0)
    # Without a penalty, only a full solve can tell a flat loss from one that has no minimum.
    tolerance = jnp.where((penalty.lam == 0) & datafit.may_diverge, 0, tolerance)
    state = solver.init(datafit, penalty, start, tolerance=tolerance, max_steps=accuracy.max_steps, **learned)
    status = jnp.maximum(state.status, status_where(null.status == Status.UNBOUNDED, Status.UNBOUNDED))
    state = solver.solve(datafit, penalty, state._with(status=status, done=state.done | (status > 0)))
    status = state.status
    if size.dtype == np.float32:
        # Where y has no signal above its own rounding, no precision would do better.
        required = jnp.maximum(
            accuracy.required(size, unit_lam), (size <= 16 * epsilon(size) * datafit.noise) * state.kkt
        )
        imprecise = (state.kkt + kkt_error(datafit, state.point) + size_error > required) & (status == 0)
        status = jnp.maximum(status, status_where(imprecise, Status.IMPRECISE))
    return SolverResult(state.point, status, state.step_sizes.lipschitz, divide(state.kkt, size), state.n_steps), state


class WarmStart(Node):
    """The end of the last block, the change that led to it, and what the solver has learned on the way."""

    point: Point
    lam: Array
    change: Point
    lam_change: Array
    step_sizes: StepSizes
    factors: Any

    @classmethod
    def of(cls, solver: Solver, datafit: DataFit, penalty: Penalty, null: Point) -> Self:
        unknown = jnp.full_like(datafit.noise, jnp.inf)
        factors = solver.initial_factors(datafit, penalty, null)
        return cls(null, unknown, _change(null, null), unknown, StepSizes.initial(datafit), factors)

    def follow(
        self, solver: Solver, datafit: DataFit, penalty: Penalty, null: SolverResult, accuracy: Accuracy
    ) -> tuple[SolverResult, "WarmStart"]:
        """Solve the next block, whose lam should carry on falling."""
        lam = penalty.lam + jnp.zeros_like(self.lam)
        restarts = ~(lam[:, :1] <= self.lam)
        start = select(restarts, null.point, self.point)
        last_lam = jnp.where(restarts, jnp.inf, self.lam)
        reach = divide(lam - last_lam, self.lam_change)
        reach = jnp.where(jnp.isfinite(reach), jnp.clip(reach, 0, _FURTHEST_FORECAST), 0)
        learned = {"forecast": Forecast(self.change, reach), "step_sizes": self.step_sizes, "factors": self.factors}
        solved, state = solve_to_accuracy(
            solver, datafit, penalty, broadcast_lanes(start, lam.shape[1]), null, accuracy, **learned
        )

        status = solved.status[_LAST_LANE]
        failed = (status > 0) & (status != Status.IMPRECISE)
        end = select(failed, null.point, index(solved.point, _LAST_LANE))
        end_lam = jnp.where(failed, jnp.inf, lam[_LAST_LANE])
        step_sizes = state.step_sizes._with(lipschitz=jnp.where(failed, 1, state.step_sizes.lipschitz[_LAST_LANE]))
        return solved, WarmStart(end, end_lam, _change(start, end), end_lam - last_lam, step_sizes, state.factors)


def _change(start: Point, end: Point) -> Point:
    fitted = None if end.fitted is None else end.fitted - start.fitted
    return Point(end.coef - start.coef, end.gradient - start.gradient, end.intercept - start.intercept, fitted=fitted)


def meet_bound(
    solve: Callable[[Array, Any], tuple[Array, Array, Any]], bound: Array, top: Array, state: Any
) -> tuple[Array, Any]:
    """The multiplier in each lane at which a penalty's size meets `bound`, or 0 if it never reaches it.

    `solve(multiplier, state)` gives the size, a status and the next state. At `top` the size is small.
    """
    floor = _LINEAR_BELOW * top

    def spare(position: Array, state: Any) -> tuple[Array, Any]:
        size, status, state = solve(floor * jnp.expm1(position), state)
        return jnp.where(status > 0, -1, jnp.where(size == bound, 0, 1 - 2 * size / (bound + size))), state

    tolerance = 1e-10 if top.dtype == np.float64 else 1e-5
    position, state = find_root(
        spare, jnp.full_like(top, np.log1p(1 / _LINEAR_BELOW)), state, tolerance=tolerance, limits=(0, 60), growth=1.3
    )
    return floor * jnp.expm1(position), state
