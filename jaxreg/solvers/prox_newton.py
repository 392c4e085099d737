"""The proximal Newton method, which every solver of a whole problem is a form of.

Each round models the data fit as a quadratic, minimises that plus the penalty, and steps towards the answer.
Solvers differ in how they minimise the model. For least squares the model is exact, and further rounds only
remove rounding. Lee, Sun and Saunders (2014), "Proximal Newton-type methods for minimizing composite functions".
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.failure import Status, status_where
from jaxreg.core.flow import batch_max, if_any, if_any_on_cpu, zeros_for
from jaxreg.core.lanes import lane_sum, take_lanes
from jaxreg.core.linalg import inner
from jaxreg.core.tree import Array, Node, Numeric, present, select
from jaxreg.penalties.base import Penalty
from jaxreg.solvers.base import Solver, State, attainable, column_residuals, end_round, kkt_residual
from jaxreg.solvers.datafit import DataFit, Point
from jaxreg.solvers.hessian import Hessian
from jaxreg.solvers.line_search import diverges, line_search

_USUAL_ROUNDS = 2  # a solve that takes more counts against a stored Hessian
_FULL_PRECISION_FROM = 5  # rounds, after which a new Hessian is formed in the data's own precision
_MAX_STALE_ROUNDS = 15  # the most rounds that are added to those, since an old Hessian also slows a solve
_RESCALED_FROM = 8  # rounds that a Hessian costs; a cheaper one is renewed before it is far off in size
_MAX_RESCALING = 1.25  # in one round
_FORCING = 0.01  # a rough model is minimised until the KKT residual falls to this share
_MODEL_SHARE = 0.6  # of the tolerance, that the residual of a rough model may take up
_GOAL_SHARE = 0.98  # leaves room for the rounding between the model's gradient and the true one
_LEAST_DAMPING, _DAMPING_DECAY, _MAX_DAMPING_GROWTH = 1e-3, 8, 100
_DAMPED_BELOW = 0.25  # a step this short shows that the Hessian is close to singular


class Iterate(Node):
    coef: Array
    gradient: Array  # of the quadratic model
    subgradient: Array  # of the penalty

    def kkt_residuals(self, penalty: Penalty, scale: Array) -> Array:
        return column_residuals(penalty, self.coef, self.gradient, self.subgradient, scale)


class Subproblem(NamedTuple):
    """A quadratic model plus the penalty, to be minimised from `start` until the KKT residual is within `goal`."""

    datafit: DataFit
    hessian: Hessian
    penalty: Penalty
    start: Iterate
    goal: Array  # infinite in the lanes that are done
    max_steps: Array

    def with_hessian_times(self, ratio: Array) -> Subproblem:
        """Divides the gradient and the penalty instead, which has the same minimiser and keeps the factors valid."""
        start = Iterate(self.start.coef, self.start.gradient / ratio, self.start.subgradient / ratio)
        return self._replace(
            penalty=self.penalty._with(lam=self.penalty.lam / ratio), start=start, goal=self.goal / ratio
        )


class Factors(Node):
    """Matrices that are kept from round to round, until the rounds that they waste would pay for new ones."""

    hessian: Hessian | None
    factorisation: Any
    wasted_rounds: Array
    curvature_ratio: Array | None = None  # (K, 1, 1), of the true Hessian to this one, along the last steps


class ProxNewton(Solver):
    stores_hessian: bool = False  # as a matrix for each training set, which all its lanes share
    hessian_cost: float = 0.0  # in rounds

    def minimize(self, subproblem: Subproblem, state: State) -> tuple[Iterate, State, Array]:
        """The answer, the state with new step sizes or factors, and the steps taken."""
        raise NotImplementedError

    def factorise(self, hessian: Hessian, penalty: Penalty, coef: Array) -> Any:
        """What `minimize` keeps for as long as the Hessian is stored."""
        return None

    def start_at_forecast(self, hessian: Hessian, penalty: Penalty, forecast: Iterate, last: Array) -> Iterate:
        """The forecast, with any coefficient stopped that it takes across 0 or a limit since the `last` answer."""
        coef = penalty.feasible(jnp.where(forecast.coef * last > 0, forecast.coef, 0))
        return Iterate(coef, forecast.gradient + hessian.for_many_products()(coef - forecast.coef), penalty.slope(coef))

    def shares_hessian(self, state: State) -> Numeric:
        """Whether `minimize` needs one Hessian for all the lanes of a training set, even if it is not stored."""
        return False

    def initial_factors(self, datafit: DataFit, penalty: Penalty, start: Point) -> Factors | None:
        if not self.stores_hessian:
            return None
        zero = jnp.zeros_like(datafit.noise)
        first = _gather_lanes(start, zero.astype(np.int32))
        blank = zeros_for(jax.eval_shape(lambda: self.new_factors(datafit, penalty, first, zero, False)))
        return blank._with(wasted_rounds=np.float32(np.inf))

    def step(self, datafit: DataFit, penalty: Penalty, state: State) -> State:
        hessian, exact, state = self._hessian(datafit, penalty, state)
        expected, subproblem = state.expected, self._subproblem(datafit, penalty, state, hessian)
        ratio = state.factors.curvature_ratio if self.stores_hessian else None
        answer, after, steps = self.minimize(
            subproblem if ratio is None else subproblem.with_hessian_times(ratio), state
        )
        if datafit.is_quadratic:
            coef, subgradient = select(
                state.done, (state.point.coef, state.subgradient), (answer.coef, answer.subgradient)
            )
            point = datafit.move(state.point, coef, state.point.intercept, state.tolerance)
            kkt = kkt_residual(datafit, penalty, point, subgradient)
            return end_round(datafit, penalty, state, after._with(point=point, subgradient=subgradient, kkt=kkt), steps)

        intercept, subgradient, strength = expected.intercept, answer.subgradient, hessian.strength
        if ratio is not None:
            subgradient, strength = ratio * subgradient, ratio * strength
        if hessian.centre is not None:
            intercept -= inner(hessian.centre, hessian.scale * (answer.coef - expected.coef))
            intercept -= present(expected.intercept_gradient) / strength
        point, kkt, length = line_search(datafit, penalty, state, answer.coef, intercept, subgradient)
        after = after._with(
            point=point,
            kkt=kkt,
            subgradient=jnp.where(length > 0, subgradient, present(state.subgradient)),
            damping=_next_damping(state, length, exact),
        )
        if datafit.may_diverge:
            unbounded = diverges(datafit, penalty, state, point)
            after = after._with(status=jnp.maximum(after.status, status_where(unbounded, Status.UNBOUNDED)))
        if ratio is not None:
            ratio = _secant_ratio(hessian, expected, point, ~state.done & (length == 1), ratio)
            after = after._with(factors=after.factors._with(curvature_ratio=ratio))
        if self.stores_hessian:
            misled = (~state.done & ((length < 1) | (state.damping > 0))).any()
            after = after._with(factors=_charged(after.factors, jnp.where(misled, self.hessian_cost, 0)))
        return end_round(datafit, penalty, state, after, steps)

    def _subproblem(self, datafit: DataFit, penalty: Penalty, state: State, hessian: Hessian) -> Subproblem:
        """The model is taken about the forecast, so that an old Hessian has only a short way to be wrong over."""
        point, expected = state.point, state.expected
        start = Iterate(point.coef, _profiled_gradient(hessian, expected), present(state.subgradient))
        if state.forecast is not None:
            forecast = start._with(coef=expected.coef)
            is_first, last = batch_max(state.n_rounds == 0), start
            start = if_any_on_cpu(
                is_first,
                lambda: select(is_first, self.start_at_forecast(hessian, penalty, forecast, point.coef), last),
                lambda: last,
            )
        goal = attainable(datafit, state)
        if self.precise or not datafit.is_quadratic:
            goal = jnp.maximum(_MODEL_SHARE * goal, _FORCING * state.kkt)
        return Subproblem(
            datafit, hessian, penalty, start, jnp.where(state.done, jnp.inf, _GOAL_SHARE * goal), state.steps_left
        )

    def _hessian(self, datafit: DataFit, penalty: Penalty, state: State) -> tuple[Hessian, Array, State]:
        """This round's Hessian, a mask of the lanes for which it is exact, and the state with any new factors.

        One that is applied through the rows is new in each round. A stored one is renewed when the extra rounds that
        it has caused add up to `hessian_cost`.
        """
        # A shared Hessian is that of a lane that is not done, so that at least this one makes progress.
        lanes, pending = jnp.arange(state.done.shape[1], dtype=np.int32)[:, None], ~state.done
        middle = (2 * jnp.cumsum(pending, 1) > pending.sum(1, keepdims=True)).argmax(1, keepdims=True)
        # Each round after the first starts at its `expected` point, so only then is a Hessian there exact.
        exact = (state.n_rounds > 0) | (state.forecast is None)
        if not self.stores_hessian:
            shared = self.shares_hessian(state)
            if datafit.is_quadratic or shared is False:
                return datafit.hessian(state.expected, state.damping), exact, state
            source = jnp.where(shared, middle, lanes)
            return (
                datafit.hessian(*_gather_lanes((state.expected, state.damping), source)),
                exact & (source == lanes),
                state,
            )

        def renewed() -> Factors:
            at = state.point if datafit.is_quadratic else state.expected._with(coef=state.point.coef)
            point, damping = _gather_lanes((at, state.damping), middle)
            struggling = state.n_rounds >= _FULL_PRECISION_FROM + min(self.hessian_cost, _MAX_STALE_ROUNDS)
            return self.new_factors(datafit, penalty, point, damping, struggling)

        stored = _charged(state.factors, state.n_rounds >= _USUAL_ROUNDS)
        due = stored.wasted_rounds >= self.hessian_cost
        due &= (state.n_rounds > 0) | (stored.wasted_rounds == np.inf) | (not datafit.is_quadratic)
        factors = if_any(due, renewed, lambda: stored)
        return (
            factors.hessian or datafit.hessian(state.point),
            exact & due & (lanes == middle),
            state._with(factors=factors),
        )

    def new_factors(
        self, datafit: DataFit, penalty: Penalty, point: Point, damping: Array, struggling: Numeric
    ) -> Factors:
        hessian = datafit.hessian(point, damping)
        if datafit.is_quadratic:
            return Factors(None, self.factorise(hessian, penalty, point.coef), np.array(0, np.float32))
        usual, dtype = hessian.product_type, point.coef.dtype
        if usual == dtype:
            stored = hessian.explicit(dtype)
        else:
            stored = if_any(struggling, lambda: hessian.explicit(dtype), lambda: hessian.explicit(usual))
        ratio = jnp.ones_like(datafit.noise) if self.hessian_cost >= _RESCALED_FROM else None
        return Factors(stored, self.factorise(stored, penalty, point.coef), np.array(0, np.float32), ratio)


def _profiled_gradient(hessian: Hessian, point: Point) -> Array:
    """The gradient once the intercept has been minimised out of the model."""
    if hessian.centre is None:
        return point.gradient
    return point.gradient - hessian.scale * hessian.centre * present(point.intercept_gradient)


def _secant_ratio(hessian: Hessian, start: Point, end: Point, counted: Array, ratio: Array) -> Array:
    """The curvature that the `counted` lanes met over that of `hessian`: Oren and Luenberger's (1974) self-scaling."""
    move = end.coef - start.coef
    met = lane_sum((_profiled_gradient(hessian, end) - _profiled_gradient(hessian, start)) * move)
    seen = met / lane_sum(hessian.for_many_products()(move) * move)
    mean = seen.mean(1, keepdims=True, where=counted & jnp.isfinite(seen))
    return jnp.where(jnp.isnan(mean), ratio, jnp.clip(mean, ratio / _MAX_RESCALING, ratio * _MAX_RESCALING))


def _gather_lanes(tree: Any, lanes: Array) -> Any:
    return jax.tree.map(lambda values: take_lanes(values, lanes), tree)


def _charged(factors: Factors, rounds: Array) -> Factors:
    return factors._with(wasted_rounds=factors.wasted_rounds + jnp.asarray(rounds, np.float32))


def _next_damping(state: State, length: Array, exact: Array) -> Array:
    """As in Levenberg and Marquardt's method. A short step says nothing unless its model was `exact`."""
    short = (length < _DAMPED_BELOW) & ~state.done & exact
    raised = jnp.maximum(state.damping, _LEAST_DAMPING) / jnp.maximum(length, 1 / _MAX_DAMPING_GROWTH)
    lowered = jnp.where(length == 1, state.damping / _DAMPING_DECAY, state.damping)
    return jnp.where(short, raised, jnp.where(lowered > _LEAST_DAMPING**3, lowered, 0))
