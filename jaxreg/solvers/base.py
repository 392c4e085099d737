"""What every solver is: `init` and `step` on a state of arrays, over a data fit and a penalty."""

import dataclasses
from typing import Any, Self, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.failure import Status, status_where
from jaxreg.core.flow import while_loop
from jaxreg.core.lanes import lane_max
from jaxreg.core.linalg import epsilon
from jaxreg.core.tree import Array, Node, Numeric, present
from jaxreg.penalties.base import Penalty
from jaxreg.solvers.accuracy import DEFAULT_MAX_STEPS
from jaxreg.solvers.datafit import DataFit, Point

_MAX_ROUNDS = 500
_STALL_WINDOW = 64  # times the rounding level: within it, a round that gains little ends the solve
_ROUNDS_FOR_TOLERANCE = 5  # but a tolerance that lies within that window gets this many tries
_ROUNDS_FOR_WIDER_WINDOW, _MAX_WIDENING = 12, 1e5


class Forecast(Node):
    """A guess at each lane's answer: its start plus `multiple (K, B, 1)` times a `change` along the path."""

    change: Point
    multiple: Array

    def from_point(self, point: Point) -> Point:
        names = [name for name in ("coef", "gradient", "intercept", "fitted") if getattr(self.change, name) is not None]
        return point._with(
            **{name: getattr(point, name) + self.multiple * getattr(self.change, name) for name in names}
        )


class StepSizes(Node):
    """What the splitting methods have learned about the problem."""

    lipschitz: Array  # (K, B, 1), FISTA's inverse step on unit columns
    rho: Array  # (K, 1, 1), the weight of ADMM's augmented term
    tuned: Array  # ADMM has run, so `rho` is more than a default
    ill_conditioned: Array  # FISTA has proved too slow

    @classmethod
    def initial(cls, datafit: DataFit) -> Self:
        ones = jnp.ones_like(datafit.noise)
        return cls(ones, ones, np.array(False), np.array(False))


class State(Node):
    """The progress of every lane. `point.coef` is the answer once `done` is set and `status` is 0."""

    point: Point
    subgradient: Array | None  # of the penalty
    kkt: Array  # the largest violation of the optimality conditions, on unit columns
    status: Array
    done: Array
    n_steps: Array
    n_rounds: Array  # calls of `step`
    tolerance: Array
    max_steps: Array
    damping: Array
    forecast: Forecast | None  # its multiple is 0 after the first round
    step_sizes: StepSizes
    factors: Any  # a solver's own matrices, which can serve the next solve along a path

    @property
    def steps_left(self) -> Array:
        return self.max_steps - jnp.where(self.done, self.max_steps, self.n_steps).min()

    @property
    def expected(self) -> Point:
        return self.point if self.forecast is None else self.forecast.from_point(self.point)


@dataclass_transform(frozen_default=True, kw_only_default=True)
@dataclasses.dataclass(frozen=True, kw_only=True)
class Solver:
    """Minimises a data fit plus a penalty, in many lanes at once. A solver holds only options, and is hashable.

    Args:
        precise: Whether it must be able to reach the precision of the dtype. The verbs set this.

    Examples:
        >>> datafit = jr.solvers.FunctionDataFit.of(lambda x: ((x - 3) ** 2).sum() / 2, jnp.zeros(2))
        >>> penalty, solver = jr.penalties.L1(1.0), jr.solvers.FISTA()
        >>> state = solver.init(datafit, penalty, datafit.at(jnp.zeros((1, 1, 2))))
        >>> while not state.done.all():
        ...     state = solver.step(datafit, penalty, state)
        >>> state.point.coef.round(4).tolist()
        [[[2.0, 2.0]]]
    """

    precise: bool = True  # it may have to reach the precision of the dtype, which takes more to compile

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_static(dataclasses.dataclass(frozen=True, kw_only=True)(cls))

    @property
    def method(self) -> Solver:
        """The solver that takes the steps."""
        return self

    def check(self, penalty: type[Penalty]) -> None:
        """Raise if it cannot take this kind of penalty."""

    def init(
        self,
        datafit: DataFit,
        penalty: Penalty,
        start: Point,
        *,
        tolerance: Numeric = 0.0,
        max_steps: Numeric = DEFAULT_MAX_STEPS,
        forecast: Forecast | None = None,
        step_sizes: StepSizes | None = None,
        factors: Any = None,
    ) -> State:
        """The state at `start`, which comes from `datafit.at`.

        A lane is done when its KKT residual is within `tolerance`, or as small as rounding allows. The last three
        arguments carry over what an earlier solve on the same data fit has learned.
        """
        zero = jnp.zeros_like(present(start.norm))
        step_sizes = step_sizes or StepSizes.initial(datafit)
        subgradient = self.initial_subgradient(penalty, start)
        kkt = self.initial_kkt(datafit, penalty, start, subgradient)
        status = status_where(~datafit.has_solution() & (zero == 0), Status.UNBOUNDED)
        status = jnp.maximum(status, status_where(max_steps <= 0, Status.OUT_OF_STEPS))
        return State(
            point=start,
            subgradient=subgradient,
            kkt=kkt,
            status=status,
            done=(status > 0) | ((kkt <= tolerance) & (forecast is None or forecast.multiple == 0)),
            n_steps=zero.astype(np.int32),
            n_rounds=np.array(0, np.int32),
            tolerance=tolerance + zero,
            max_steps=jnp.asarray(max_steps, np.int32),
            damping=zero,
            forecast=forecast,
            step_sizes=step_sizes._with(lipschitz=step_sizes.lipschitz + zero),
            factors=self.initial_factors(datafit, penalty, start) if factors is None else factors,
        )

    def initial_subgradient(self, penalty: Penalty, start: Point) -> Array | None:
        return penalty.slope(start.coef)

    def initial_kkt(self, datafit: DataFit, penalty: Penalty, start: Point, subgradient: Array | None) -> Array:
        return kkt_residual(datafit, penalty, start, subgradient)

    def initial_factors(self, datafit: DataFit, penalty: Penalty, start: Point) -> Any:
        return None

    def step(self, datafit: DataFit, penalty: Penalty, state: State) -> State:
        """One round, which ends by measuring the true KKT residual. Lanes that are done stay as they are."""
        raise NotImplementedError

    def solve(self, datafit: DataFit, penalty: Penalty, state: State) -> State:
        """Step until every lane is done."""
        return while_loop(_is_done, _step, (self, datafit, penalty), state)


def _is_done(problem: Any, state: State) -> Array:
    return jnp.all(state.done)


def _step(problem: tuple[Solver, DataFit, Penalty], state: State) -> State:
    solver, datafit, penalty = problem
    return solver.step(datafit, penalty, state)


def column_residuals(penalty: Penalty, coef: Array, gradient: Array, subgradient: Array | None, scale: Array) -> Array:
    """How far each unit column is from optimal."""
    return jnp.abs(penalty.residual(coef, gradient, subgradient)) * (1 / scale)


def kkt_residual(datafit: DataFit, penalty: Penalty, point: Point, subgradient: Array | None) -> Array:
    worst = lane_max(column_residuals(penalty, point.coef, point.gradient, subgradient, datafit.scale))
    if point.intercept_gradient is None:
        return worst
    return jnp.maximum(worst, lane_max(jnp.abs(point.intercept_gradient)))


def rounding_level(datafit: DataFit, point: Point, step_sizes: StepSizes) -> Array:
    """The KKT residual that rounding alone may leave."""
    return epsilon(point.coef) * datafit.noise + jnp.maximum(step_sizes.lipschitz, 1) * datafit.rounding(point)


def kkt_error(datafit: DataFit, point: Point) -> Array:
    """How far the measured KKT residual may be from the true one: the coefficients are rounded, and so is the data."""
    return 2 * datafit.rounding(point)


def attainable(datafit: DataFit, state: State) -> Array:
    """The tolerance, less room for rounding; or a level at which to give up, if that is higher."""
    level = rounding_level(datafit, state.point, state.step_sizes)
    # float32 has no digits to spare, so it goes on for as long as it gains.
    floor = level * (0.1 if level.dtype == np.float32 else 2)
    return jnp.maximum(state.tolerance - kkt_error(datafit, state.point), floor)


def _stall_window(datafit: DataFit, penalty: Penalty, n_rounds: Array) -> Numeric:
    """A linking penalty takes one step for all columns, so its subgradient is rounded as the largest column's is."""
    if not penalty.links:
        return _STALL_WINDOW
    ratio = datafit.scale.max(-1, keepdims=True) / datafit.scale.min(-1, keepdims=True)
    return _STALL_WINDOW * jnp.where(n_rounds >= _ROUNDS_FOR_WIDER_WINDOW, jnp.minimum(ratio, _MAX_WIDENING), 1)


def end_round(datafit: DataFit, penalty: Penalty, before: State, after: State, steps: Array) -> State:
    """Count a round of `steps`, and decide which lanes are done."""
    level = rounding_level(datafit, after.point, after.step_sizes)
    stalled = (after.kkt <= _stall_window(datafit, penalty, before.n_rounds) * level) & (after.kkt >= before.kkt / 2)
    stalled &= before.n_rounds >= jnp.where(before.tolerance > 0, _ROUNDS_FOR_TOLERANCE, 1)
    converged = (after.kkt <= attainable(datafit, after)) | stalled
    n_steps = before.n_steps + jnp.where(before.done, 0, jnp.maximum(steps, 1)).astype(np.int32)
    exhausted = (n_steps >= before.max_steps) | (before.n_rounds >= _MAX_ROUNDS)
    status = jnp.maximum(after.status, status_where(~converged & exhausted, Status.OUT_OF_STEPS))
    status = jnp.maximum(status, status_where(~jnp.isfinite(after.kkt), Status.OVERFLOW))
    status = jnp.where(before.done, before.status, status)
    forecast = before.forecast and before.forecast._with(multiple=jnp.zeros_like(before.forecast.multiple))
    done = before.done | converged | (status > 0)
    return after._with(status=status, done=done, n_steps=n_steps, n_rounds=before.n_rounds + 1, forecast=forecast)
