"""Solve to a given accuracy: at some settings, or along a path of them, a block at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.failure import Status, status_where
from jaxreg.core.flow import batch_max, if_any, if_any_on_cpu, while_loop
from jaxreg.core.lanes import LAST_SET, lane_max, take_columns
from jaxreg.core.linalg import divide, epsilon
from jaxreg.core.programs import compiled, donating
from jaxreg.core.roots import find_root
from jaxreg.core.tree import Array, Index, Node, Numeric, index, present, select, static
from jaxreg.data.duplicates import Duplicates
from jaxreg.penalties.base import Penalty
from jaxreg.solvers.accuracy import ROUNDING_SHARE, Accuracy
from jaxreg.solvers.base import Forecast, Solver, State, StepSizes, kkt_error
from jaxreg.solvers.datafit import DataFit, Point
from jaxreg.solvers.row_datafit import RowDataFit

Settings = dict[str, Array]  # the values of each setting that is swept

_LAST_LANE = np.s_[..., -1:, :]
_FURTHEST_FORECAST = 1.5  # times the change over the last block
_ROUNDS_PER_TURN = 4  # calls of `step` in one turn of the loop along a path, which can stop only between turns
_SAME_POINT = 0.01  # of the gap between two values of lam
_INFINITE_LAM = 1e25
_LINEAR_BELOW = 1e-6  # of the top: the search for a multiplier is logarithmic above this, and can reach 0 below


class SolverResult(Node):
    point: Point
    status: Array
    lipschitz: Array  # the derivative of a fit that is not convex must repeat the solver's step
    kkt: Array | None = None  # as a share of the null model's gradient
    n_steps: Array | None = None

    @classmethod
    def at(cls, point: Point, status: Numeric = 0) -> Self:
        """For a point that no solver has produced."""
        lanes = point.intercept.shape[-3:]
        return cls(point, jnp.zeros(lanes, np.int8) + status, jnp.ones(lanes, point.intercept.dtype))


def broadcast_lanes(point: Point, lanes: int) -> Point:
    return jax.tree.map(lambda a: jnp.broadcast_to(a, (*a.shape[:-2], lanes, a.shape[-1])), point)


def null_model(solver: Solver, datafit: DataFit, penalty: Penalty, max_steps: Array, free: bool) -> SolverResult:
    """The solution at an infinite lam, in one lane for each fold. It takes a solve only if some columns are `free`."""
    start = datafit.at(penalty.feasible(datafit.zeros()))
    if not free:
        return SolverResult.at(start)
    infinite = penalty._with(lam=jnp.full_like(datafit.noise, _INFINITE_LAM))
    state = solver.solve(datafit, infinite, solver.init(datafit, infinite, start, max_steps=max_steps))
    return SolverResult.at(state.point, state.status)


class Objective(Node):
    """A data fit plus a penalty, and how it is to be minimised. Tolerances are shares of the gradient at `null`."""

    solver: Solver = static()
    datafit: DataFit
    penalty: Penalty
    null: SolverResult
    accuracy: Accuracy
    duplicates: Duplicates | None = None  # whose copies the penalty keeps out

    def at(self, settings: Settings) -> Self:
        """With these values of the penalty's fields: `(B,)`, or in the shape of coefficients."""
        fields = {name: values[None, :, None] if values.ndim == 1 else values for name, values in settings.items()}
        return self._with(penalty=self.penalty._with(**fields))

    def _gradient_and_lam(self) -> tuple[Array, Array]:
        """The size of the null model's gradient, and lam, both on the scale of unit columns."""
        gradient = self.null.point.gradient
        size = lane_max(jnp.abs(gradient / self.datafit.scale))
        return size, self.penalty.lam / jnp.maximum(divide(lane_max(jnp.abs(gradient)), size), 1)

    def init(self, start: Point, **learned: Any) -> State:
        """`learned` goes to the solver's `init`."""
        datafit, penalty, accuracy, (size, lam) = self.datafit, self.penalty, self.accuracy, self._gradient_and_lam()
        tolerance = jnp.maximum((1 - ROUNDING_SHARE) * accuracy.goal(size, lam) - epsilon(size) * size, 0)
        # Without a penalty, only a full solve can tell a flat loss from one that has no minimum.
        tolerance = jnp.where((penalty.lam == 0) & datafit.may_diverge, 0, tolerance)
        state = self.solver.init(datafit, penalty, start, tolerance=tolerance, max_steps=accuracy.max_steps, **learned)
        status = jnp.maximum(state.status, status_where(self.null.status == Status.UNBOUNDED, Status.UNBOUNDED))
        return state._with(status=status, done=state.done | (status > 0))

    @compiled
    def init_at(self, start: Point) -> State:
        """`init`, as a program of its own."""
        return self.init(start)

    def solve(self, state: State) -> State:
        return self.solver.solve(self.datafit, self.penalty, state)

    def result(self, state: State) -> SolverResult:
        status, (size, lam) = state.status, self._gradient_and_lam()
        if size.dtype == np.float32:
            # Where y has no signal above its own rounding, no precision would do better.
            no_signal = size <= 16 * epsilon(size) * self.datafit.noise
            required = jnp.maximum(self.accuracy.required(size, lam), no_signal * state.kkt)
            imprecise = state.kkt + kkt_error(self.datafit, state.point) + epsilon(size) * size > required
            status = jnp.maximum(status, status_where(imprecise & (status == 0), Status.IMPRECISE))
        return SolverResult(state.point, status, state.step_sizes.lipschitz, divide(state.kkt, size), state.n_steps)

    def with_copies(self, solved: SolverResult) -> SolverResult:
        """Duplicates share equally, so that no prediction depends on the order of the columns."""
        point, duplicates = solved.point, self.duplicates
        if duplicates is None:
            return solved

        def shared() -> tuple[Array, Array | None]:
            coef = duplicates.shared(point.coef)
            return coef, None if point.fitted is None else cast(RowDataFit, self.datafit).fitted_at(point, coef)

        coef, fitted = if_any_on_cpu(duplicates.is_copy, shared, lambda: (point.coef, point.fitted))
        return solved._with(point=point._with(coef=coef, fitted=fitted))


class WarmStart(Node):
    """The end of the last block, the change that led to it, and what the solver has learned on the way."""

    point: Point
    lam: Array
    change: Point
    lam_change: Array
    step_sizes: StepSizes

    def _start(self, objective: Objective) -> tuple[Point, Array]:
        """The point to start from, and its lam. A block whose lam does not go on falling starts from the null model."""
        restarts = ~(objective.penalty.lam[:, :1] <= self.lam)
        return select(restarts, objective.null.point, self.point), jnp.where(restarts, jnp.inf, self.lam)

    def begin(self, objective: Objective, lanes: int, factors: Any) -> State:
        start, last_lam = self._start(objective)
        multiple = divide(objective.penalty.lam + jnp.zeros((lanes, 1), last_lam.dtype) - last_lam, self.lam_change)
        forecast = Forecast(
            self.change, jnp.where(jnp.isfinite(multiple), jnp.clip(multiple, 0, _FURTHEST_FORECAST), 0)
        )
        start = broadcast_lanes(start, lanes)
        return objective.init(start, forecast=forecast, step_sizes=self.step_sizes, factors=factors)

    def after(self, objective: Objective, state: State) -> WarmStart:
        (start, last_lam), failed = self._start(objective), state.status[_LAST_LANE] > 0
        end = select(failed, objective.null.point, index(state.point, _LAST_LANE))
        end_lam = jnp.where(failed, jnp.inf, objective.penalty.lam[_LAST_LANE])
        step_sizes = state.step_sizes._with(lipschitz=jnp.where(failed, 1, state.step_sizes.lipschitz[_LAST_LANE]))
        return WarmStart(end, end_lam, end.change_from(start), end_lam - last_lam, step_sizes)


@compiled
def cold_start(objective: Objective) -> tuple[WarmStart, Any]:
    """What is known before a path begins: the null model, and the solver's blank factors."""
    datafit, null = objective.datafit, objective.null.point
    unknown = jnp.full_like(datafit.noise, jnp.inf)
    start = WarmStart(null, unknown, null.change_from(null), unknown, StepSizes.initial(datafit))
    return start, objective.solver.initial_factors(datafit, objective.penalty, null)


class Continuation(Node):
    """Values of lam, in equal ratios, that a path passes through whichever of its points are wanted."""

    top: Array
    bottom: Array
    count: int = static()

    def next_lam(self, last: Array, wanted: Array) -> Array:
        """The first of them below `last`, or `wanted` if that comes sooner. A path that rises starts again."""
        log_ratio = jnp.log(self.bottom / self.top) / (self.count - 1)
        passed = jnp.floor(jnp.log(last / self.top) / log_ratio + _SAME_POINT) + 1
        position = jnp.where(wanted > last, 0, jnp.maximum(passed, 0))
        lam = self.top * jnp.exp(position * log_ratio)
        return jnp.where((position < self.count) & (lam > wanted * jnp.exp(-_SAME_POINT * log_ratio)), lam, wanted)


class PathState(Node):
    block: Index  # that is being solved
    state: State
    warm_start: WarmStart  # from the block before
    results: SolverResult  # a lane for each point of every block

    @property
    def learned(self) -> tuple[WarmStart, Any]:
        return self.warm_start, self.state.factors


class Blocks(Node):
    """Points of a path, in the order in which they are solved. Those in one block are solved side by side."""

    objective: Objective
    settings: Settings  # (blocks, B), or an array in the shape of coefficients for each block
    count: Index  # the blocks to solve
    keeps_fitted: bool = static()
    rows: Array | None  # (K, 1, m). If given, only these fitted values are kept, and the last set's coefficients
    continuation: Continuation | None = None  # for blocks of one point

    @property
    def shape(self) -> tuple[int, ...]:
        return min((values.shape for values in self.settings.values()), key=len)

    def at(self, block: Index) -> Objective:
        return self.objective.at(index(self.settings, jnp.minimum(block, self.shape[0] - 1)))

    def towards(self, block: Index, before: WarmStart) -> Objective:
        """The next objective to solve: that of the block, or one on the way there."""
        objective = self.at(block)
        if self.continuation is None:
            return objective
        lam = self.continuation.next_lam(before.lam.min(), objective.penalty.lam)
        return objective._with(penalty=objective.penalty._with(lam=lam))

    def result(self, block: Index, state: State) -> SolverResult:
        point = state.point if self.keeps_fitted else state.point._with(fitted=None)
        solved = self.objective.with_copies(self.at(block).result(state)._with(point=point))
        coef, fitted = solved.point.coef, solved.point.fitted
        if self.rows is not None:
            coef, fitted = coef[LAST_SET], take_columns(present(fitted), self.rows)
        return solved._with(point=Point.of_answer(coef, point.intercept, fitted))

    @donating
    def begin(self, learned: tuple[WarmStart, Any] | None) -> PathState:
        """From what earlier blocks have `learned`, if any came before."""
        (blocks, lanes), (warm_start, factors), first = self.shape, learned or cold_start(self.objective), np.int32(0)
        state = warm_start.begin(self.towards(first, warm_start), lanes, factors)
        shapes = jax.eval_shape(self.result, first, state)
        results = jax.tree.map(lambda a: jnp.zeros((*a.shape[:-2], blocks * lanes, a.shape[-1]), a.dtype), shapes)
        return PathState(first, state, warm_start, results)

    def solve(self, path: PathState) -> PathState:
        return while_loop(Blocks._fraction_done, Blocks._advance, self, path)

    def _fraction_done(self, path: PathState) -> Array:
        return jnp.where(path.block < self.count, path.block / self.count, 1)

    def _advance(self, path: PathState) -> PathState:
        """Take a few rounds on the current block. If that solves it, begin the next."""
        objective, (blocks, lanes) = self.towards(path.block, path.warm_start), self.shape
        last_round = path.state.n_rounds + _ROUNDS_PER_TURN
        state = lax.while_loop(
            lambda state: batch_max(~state.done & (state.n_rounds < last_round)),
            partial(objective.solver.step, objective.datafit, objective.penalty),
            path.state,
        )
        write = partial(lax.dynamic_update_slice_in_dim, start_index=path.block * lanes, axis=-2)
        results = jax.tree.map(write, path.results, self.result(path.block, state))
        factors, state = state.factors, state._with(factors=())  # a branch would copy them

        following = path.block + 1
        if self.continuation is not None:
            on_the_way = (objective.penalty.lam > self.at(path.block).penalty.lam) & (state.status == 0)
            following -= batch_max(on_the_way)

        def next_block() -> tuple[State, WarmStart]:
            warm_start = path.warm_start.after(objective, state)
            if blocks == 1 and self.continuation is None:
                return state, warm_start
            return warm_start.begin(self.towards(following, warm_start), lanes, ()), warm_start

        unsolved = batch_max(~state.done)
        state, warm_start = if_any(unsolved, lambda: (state, path.warm_start), next_block)
        return PathState(jnp.where(unsolved, path.block, following), state._with(factors=factors), warm_start, results)


def meet_bound(
    solve: Callable[[Array, Any], tuple[Array, Array, Any]], bound: Array, top: Array, state: Any
) -> tuple[Array, Any]:
    """The multiplier in each lane at which a penalty's size meets `bound`, or 0 if it never reaches it.

    `solve(multiplier, state)` gives the size, a status and the next state. At `top` the size is small.
    """
    floor = _LINEAR_BELOW * top

    def slack(position: Array, state: Any) -> tuple[Array, Any]:
        size, status, state = solve(floor * jnp.expm1(position), state)
        return jnp.where(status > 0, -1, jnp.where(size == bound, 0, 1 - 2 * size / (bound + size))), state

    tolerance = 1e-10 if top.dtype == np.float64 else 1e-5
    position, state = find_root(
        slack, jnp.full_like(top, np.log1p(1 / _LINEAR_BELOW)), state, tolerance=tolerance, limits=(0, 60), growth=1.3
    )
    return floor * jnp.expm1(position), state
