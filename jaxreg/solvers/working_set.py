"""Solve on the few columns that matter, then check the others with one product."""

from functools import partial
from typing import Any, NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.failure import Status, status_where
from jaxreg.core.flow import batch_max, update_if
from jaxreg.core.lanes import put_columns, take_columns
from jaxreg.core.tree import Array, Node, Numeric, present
from jaxreg.penalties.base import Penalty
from jaxreg.solvers.accuracy import DEFAULT_MAX_STEPS
from jaxreg.solvers.active_set import ActiveSet
from jaxreg.solvers.base import Solver, State, StepSizes, end_round, kkt_residual
from jaxreg.solvers.datafit import DataFit, Point
from jaxreg.solvers.prox_newton import Factors
from jaxreg.solvers.row_datafit import RowDataFit
from jaxreg.solvers.splitting import Splitting

_LIKELY = 0.98  # the screening score from which a column is expected to enter
_POSSIBLE = 0.8  # and from which it is worth a place in a tableau
_RENEWED_UP_TO = 256  # columns of a tableau that is cheaper to make again than to compile an update for
_SINGLE_TOLERANCE = 5e-7  # the least that float32 steps reach, as a share of the gradient's terms
_SINGLE_DECADES = 8  # of those terms either side of 1, within which float32 holds their squares
_JUST_LEFT = 1e6  # the score of a column that is 0 but not in the forecast, or has no penalty
_INCOMPLETE_FORCING, _PRECISE_FORCING = 0.1, 1e-4  # the fall in the KKT residual that is worth a round on such a set


class Stage(NamedTuple):
    """Shapes are fixed when tracing, so a working set comes in a few sizes, each with the solver that suits it."""

    capacity: int
    solver: Solver
    shared: bool = False  # one set of columns serves all training sets, so X is copied once
    widths: tuple[int, ...] = ()  # its products run at the first of these that has room, or else at `capacity`
    reserve: bool = False  # it is used only once another stage has run out of `patience`
    growth: float = 2.0  # it needs room for no more than this many times the active columns,
    spare: int = 16  # and so many more
    patience: int = DEFAULT_MAX_STEPS  # steps in one round

    @property
    def float32_steps(self) -> bool:
        method = self.solver.method
        return isinstance(method, Splitting) and method.float32_steps

    def keeps_tableau(self, datafit: DataFit) -> bool:
        """The Hessian of least squares never changes, so its tableau needs only the new columns of each round."""
        return (
            isinstance(self.solver.method, ActiveSet)
            and not self.solver.precise
            and datafit.is_quadratic
            and not self.shared
            and self.capacity > _RENEWED_UP_TO
        )


class _Kept(Node):
    """One stage's columns `(K, m)`, and the tableau on them."""

    columns: Array
    factors: Factors
    current: Array  # the stage ran in the last round


class _Outcome(NamedTuple):
    point: Point  # without its gradient
    step_sizes: StepSizes
    status: Array
    n_steps: Array


class WorkingSet(Solver):
    """Each round takes the active columns and those most likely to enter, and solves on those alone.

    It uses the first of its `stages` that has room. If none has, the lanes run out of steps. Tibshirani and others
    (2012), "Strong rules for discarding predictors in lasso-type problems".
    """

    stages: tuple[Stage, ...]

    def initial_subgradient(self, penalty: Penalty, start: Point) -> None:
        return None

    def initial_kkt(self, datafit: DataFit, penalty: Penalty, start: Point, subgradient: Array | None) -> Array:
        """Each stage measures its own, on far fewer columns."""
        return jnp.full_like(present(start.norm), jnp.inf)

    def initial_factors(self, datafit: Any, penalty: Penalty, start: Point) -> list[_Kept | None]:
        def blank(stage: Stage) -> _Kept:
            columns = jnp.zeros((len(datafit.scale), 1, stage.capacity), np.int32)
            restricted = (datafit.restrict(columns), penalty.take(columns), _on_columns(start, columns))
            return _Kept(columns[:, 0], stage.solver.initial_factors(*restricted), np.array(False))

        return [blank(stage) if stage.keeps_tableau(datafit) else None for stage in self.stages]

    def step(self, datafit: Any, penalty: Penalty, state: State) -> State:
        """Score the columns, run the first stage that suits them, and extend its gradient to all columns."""
        expected = state.expected
        score = jnp.where(state.done, 0, penalty.screening_score(expected.gradient))
        score = jnp.where(expected.coef != 0, _JUST_LEFT, jnp.minimum(score, _JUST_LEFT))
        score = jnp.where(state.point.coef != 0, jnp.inf, score).astype(np.float32)
        by_set = score.max((*range(score.ndim - 3), -2))
        scores = {False: by_set, True: by_set.max(0)}  # by whether a stage's columns are shared
        suits = jnp.stack([*(_suits(stage, scores[stage.shared], datafit, state) for stage in self.stages), True])
        chosen = suits.argmax()

        def run(position: int, last: tuple[_Outcome, _Kept | None]) -> tuple[_Outcome, _Kept | None]:
            stage = self.stages[position]
            return self._solve_on(stage, last[1], scores[stage.shared], datafit, penalty, state)

        # Stages that keep a tableau run outside the switch, which would copy it.
        idle = _Outcome(state.point._with(gradient=None), state.step_sizes, state.status, state.n_steps), None
        kept = list(state.factors)
        branches: list[Any] = [(lambda: idle) if tableau else partial(run, i, idle) for i, tableau in enumerate(kept)]
        outcome = lax.switch(chosen, [*branches, lambda: idle])[0]
        for i, tableau in enumerate(kept):
            if tableau is not None:
                tableau = tableau._with(current=tableau.current & (chosen == i))
                outcome, kept[i] = update_if(chosen == i, partial(run, i), (outcome, tableau))
        point = datafit.extend(state.point, outcome.point, state.tolerance)
        status = jnp.where(outcome.status == Status.OUT_OF_STEPS, state.status, outcome.status)  # it is counted anew
        after = state._with(
            point=point,
            kkt=kkt_residual(datafit, penalty, point, None),
            step_sizes=outcome.step_sizes,
            status=jnp.maximum(status, status_where(chosen == len(self.stages), Status.OUT_OF_STEPS)),
            factors=kept,
        )
        return end_round(datafit, penalty, state, after, outcome.n_steps)

    def _solve_on(
        self, stage: Stage, kept: _Kept | None, score: Array, datafit: RowDataFit, penalty: Penalty, state: State
    ) -> tuple[_Outcome, _Kept | None]:
        p, start, forecast, factors = score.shape[-1], state.point, state.forecast, None
        columns, wanted = None, cast(Numeric, True)
        if stage.capacity == p and not stage.widths:
            restricted = datafit.restrict(None)
        elif kept is None:
            columns, wanted = _best_columns(stage, score, datafit.is_sparse)
            columns = columns if stage.shared else columns[:, None]
            restricted = datafit.restrict(columns, wanted, stage.widths)
        else:
            columns, restricted, factors = _exchange(stage, kept, score, datafit, start)
        if columns is not None:
            penalty, start = penalty.take(columns), _on_columns(start, columns, wanted)
            forecast = forecast and forecast._with(change=_on_columns(forecast.change, columns, wanted))
        if isinstance(stage.solver, ActiveSet) and datafit.is_quadratic:
            forecast = None  # an exact walk needs none
        inner = stage.solver.init(
            restricted,
            penalty,
            start,
            tolerance=state.tolerance,
            max_steps=jnp.minimum(state.steps_left, stage.patience),
            forecast=forecast,
            step_sizes=state.step_sizes,
            factors=factors,
        )
        tolerance = jnp.maximum(state.tolerance, self._forcing(score, stage).astype(inner.kkt.dtype) * inner.kkt)
        inner = stage.solver.solve(restricted, penalty, inner._with(tolerance=tolerance, done=inner.done | state.done))
        coef = inner.point.coef if columns is None else put_columns(inner.point.coef, columns, p)
        slow = inner.step_sizes.ill_conditioned | (inner.status == Status.OUT_OF_STEPS).any()
        step_sizes = inner.step_sizes._with(ill_conditioned=slow)
        outcome = _Outcome(inner.point._with(coef=coef, gradient=None), step_sizes, inner.status, inner.n_steps)
        return outcome, kept and _Kept(present(columns)[:, 0], inner.factors, jnp.isfinite(inner.factors.wasted_rounds))

    def _forcing(self, score: Array, stage: Stage) -> Array:
        """A set that is bound to change again is not worth solving closely."""
        forcing = jnp.where((score > 1).sum(-1).max() > _taken(stage, score), _INCOMPLETE_FORCING, 0)
        entering = ((score > 1) & (score < _JUST_LEFT)).any()
        return jnp.maximum(forcing, _PRECISE_FORCING * entering) if self.precise else forcing


def _needs_double(datafit: DataFit, state: State) -> Array:
    """Whether steps in float32 would round the coefficients by more than the tolerance allows, or overflow."""
    size = datafit.noise + datafit.strength * present(state.point.norm)
    extreme = jnp.abs(jnp.log10(datafit.noise * datafit.scale)) > _SINGLE_DECADES
    return (state.tolerance < _SINGLE_TOLERANCE * size).any() | extreme.any()


def _needed(stage: Stage, score: Array) -> Array:
    """The room that a round needs. A cold start admits columns gradually, since most that violate at first stay out."""
    return jnp.minimum((score > _LIKELY).sum(-1), stage.growth * jnp.isinf(score).sum(-1) + stage.spare).max()


def _taken(stage: Stage, score: Array) -> Array:
    sizes = np.array([*stage.widths, stage.capacity], np.int32)
    return jnp.where(batch_max(_needed(stage, score)) <= sizes, sizes, stage.capacity).min()


def _best_columns(stage: Stage, score: Array, sparse: bool) -> tuple[Array, Numeric]:
    """The columns of highest score, and a mask of those in use. These come first, in their own order."""
    top, columns = lax.top_k(score, stage.capacity)
    if not (sparse or stage.widths):
        return jnp.sort(columns), True
    # A sparse product costs only what its columns hold, so spare places stay empty.
    wanted = top > _LIKELY if sparse else jnp.arange(stage.capacity) < _taken(stage, score)
    return jnp.sort(jnp.where(wanted, columns, columns + len(score))) % len(score), wanted


def _suits(stage: Stage, score: Array, datafit: DataFit, state: State) -> Array:
    unfit = _needed(stage, score) > stage.capacity
    if stage.float32_steps:
        unfit |= _needs_double(datafit, state)
    return ~batch_max(unfit) & (batch_max(state.step_sizes.ill_conditioned) | (not stage.reserve))


def _on_columns(point: Point, columns: Array, wanted: Numeric = True) -> Point:
    return point._with(coef=take_columns(point.coef, columns), gradient=take_columns(point.gradient, columns) * wanted)


def _exchange(
    stage: Stage, kept: _Kept, score: Array, datafit: RowDataFit, start: Point
) -> tuple[Array, RowDataFit, Factors]:
    """Give the places of the least likely columns to the most likely ones outside, and update the tableau."""
    (sets, p), count = score.shape, min(stage.capacity // 2, score.shape[-1] - stage.capacity)
    inside = jnp.where(kept.factors.factorisation.coef != 0, jnp.inf, take_columns(score, kept.columns))
    inside = jnp.where(kept.factors.factorisation.tableau.active, jnp.inf, inside)
    outside = jnp.where(put_columns(jnp.ones(kept.columns.shape, bool), kept.columns, p), 0, score)
    (lowest, slots), (highest, entrants) = lax.top_k(-inside, count), lax.top_k(outside, count)
    swaps = highest > jnp.maximum(-lowest, _POSSIBLE)
    # Every column that is not 0 must get a place, and so must the worst violator. Otherwise start afresh.
    placed = jnp.maximum(jnp.isinf(outside).sum(-1), (outside > 1).any(-1)) <= swaps.sum(-1)
    renews = batch_max(~kept.current | ~placed)

    def exchanged() -> Array:
        staying = take_columns(kept.columns, slots)
        return jnp.asarray(kept.columns).at[jnp.arange(sets)[:, None], slots].set(jnp.where(swaps, entrants, staying))

    columns = lax.cond(renews, lambda: lax.top_k(score, stage.capacity)[1], exchanged)[:, None]
    restricted, solver = datafit.restrict(columns), cast(ActiveSet, stage.solver.method)
    hessian = restricted.hessian(_on_columns(start, columns))
    factors = solver.with_new_columns(kept.factors, hessian, slots, swaps.sum(-1, keepdims=True) * ~renews)
    wasted_rounds = jnp.where(renews, np.float32(np.inf), factors.wasted_rounds)
    return columns, restricted, factors._with(wasted_rounds=wasted_rounds)
