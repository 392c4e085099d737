"""The active-set method for an L1 penalty: exact, and as quick on ill-conditioned data as on any other."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.device import current_device
from jaxreg.core.flow import batch_max, even_size, several_turns, update_if
from jaxreg.core.lanes import FIRST_LANE, join_outputs, split_outputs, take_lanes
from jaxreg.core.linalg import divide, epsilon
from jaxreg.core.tree import Array, Index, Node, present
from jaxreg.penalties.base import Penalty
from jaxreg.penalties.elastic_net import L1
from jaxreg.solvers.base import State, attainable
from jaxreg.solvers.datafit import GramDataFit
from jaxreg.solvers.hessian import Hessian
from jaxreg.solvers.homotopy import Position, Thresholds, next_knot
from jaxreg.solvers.prox_newton import Factors, Iterate, ProxNewton, Subproblem
from jaxreg.solvers.tableau import Tableau, sweep

# The least pivots. A small one costs the tableau as many digits, and a floor leaves a bias for the next round.
_PRECISE_PIVOT_FLOOR, _SWEEP_PIVOT_FLOOR, _SINGLE_PIVOT_FLOOR = 1e-12, 1e-9, 5e-5
_SLACK = 0.25  # of the tolerance: a column stays out for less, so that rounding lets in no copy of an active one
_BATCHES_PER_WIDTH, _LEAST_BATCH = 12, 16  # new columns come in batches of this share of the matrix
_PIVOTS_PER_COLUMN = 20  # a walk that takes more is cycling, and starts afresh in the next round


class _Vertex(Node):
    """Where the pivoting stands in each training set. Coefficients are times `norm`, for a diagonal of 1."""

    tableau: Tableau
    n_pending: Array  # updates, the same in every set
    coef: Array  # the rest are (K, m)
    sign: Array
    norm: Array


class _Segment(NamedTuple):
    """One straight line in the thresholds, which answers lanes `first` to `last` as `tau` passes their `stops`."""

    thresholds: Thresholds
    stops: Array  # (K, B)
    first: Array
    last: Array
    allowed: Array  # steps for each lane


class _Walk(NamedTuple):
    """One training set on its way to the answers of some lanes."""

    tableau: Tableau
    at: Position
    lane: Array  # the next to be answered
    lane_steps: Array  # taken on the way to that lane


class _Log(NamedTuple):
    """What one training set did in each step since its matrix was last updated."""

    lane: Array  # (room,), that the step led towards
    coef: Array  # (room, m)


class _Answers(NamedTuple):
    coef: Array  # (K, B, m)
    steps: Array  # (K, B, 1)

    def with_log(self, log: _Log) -> _Answers:
        """Each lane gets the coefficients of the last step towards it."""
        towards = log.lane[:, None] == jnp.arange(self.steps.shape[1])[:, None]
        latest = jnp.where(towards, jnp.arange(towards.shape[-1]), 0).max(-1, keepdims=True)
        steps = towards.sum(-1, keepdims=True, dtype=np.int32)
        return _Answers(jnp.where(steps > 0, take_lanes(log.coef, latest), self.coef), self.steps + steps)


class ActiveSet(ProxNewton):
    """Follows the piecewise-linear path from one answer to the next, with a pivot for each change of active set.

    It takes `L1` and `Box` penalties, and holds two p x p matrices for each training set. A step is one pivot.

    Args:
        precise: Whether it must be able to reach the precision of the dtype. The verbs set this.
        stores_hessian: Whether the Hessian is held as a matrix. The verbs set this.
        hessian_cost: The rounds that a new Hessian is worth. The verbs set this.
        pending_updates: The pivots between two updates of the whole matrix.

    References:
        Osborne, Presnell and Turlach (2000), "On the LASSO and its dual".

    Examples:
        >>> fit = jr.fit(jr.Lasso(0.1), X, y, solver=jr.solvers.ActiveSet())
        >>> int(fit.df), bool(fit.kkt < 1e-12)
        (3, True)
    """

    stores_hessian: bool = True
    pending_updates: int = 16  # pivots between two updates of the whole matrix

    def check(self, penalty: type[Penalty]) -> None:
        if not issubclass(penalty, L1):
            raise ValueError("solver=ActiveSet() takes only the lasso's penalty or a box; use ADMM() or FISTA()")

    @property
    def _room(self) -> int:
        """For pending updates. The steps between two tests must not run past it."""
        return self.pending_updates + -self.pending_updates % current_device().turns_per_test

    def _pivot_floor(self, like: Array) -> float:
        if like.dtype == np.float32:
            return _SINGLE_PIVOT_FLOOR
        return _PRECISE_PIVOT_FLOOR if self.precise else _SWEEP_PIVOT_FLOOR

    def factorise(self, hessian: Hessian, penalty: Penalty, coef: Array) -> _Vertex:
        if coef.ndim > hessian.scale.ndim:
            return self.factorise(*_with_outputs_joined(hessian, penalty), join_outputs(coef))
        dtype = coef.dtype
        matrix, squares = hessian.unit_matrix(hessian.product_type).astype(dtype), hessian.unit_diagonal[:, 0]
        root = jnp.sqrt(jnp.where(squares > 0, squares, hessian.strength[:, 0]))
        active, norm, inverse = penalty.active(coef)[:, 0], root * hessian.scale[:, 0], 1 / root
        # The ridge lets the sweep pass active columns that depend on each other.
        ridge = active.astype(dtype) * self._pivot_floor(matrix)
        matrix = matrix * inverse[:, None] * inverse[..., None] + ridge[:, None] * jnp.eye(len(ridge[0]), dtype=dtype)
        tableau = jax.vmap(partial(Tableau.of, room=self._room))(sweep(matrix, active), active)
        return _Vertex(tableau, np.array(0, np.int32), coef[:, 0] * norm, jnp.sign(coef[:, 0]), norm)

    def start_at_forecast(self, hessian: Hessian, penalty: Penalty, forecast: Iterate, last: Array) -> Iterate:
        """Any point of the model will do, since the pivoting starts from where it last stood."""
        return forecast

    def with_new_columns(self, factors: Factors, hessian: Hessian, slots: Array, count: Array) -> Factors:
        """Factors for a Hessian whose columns at the first `count (K, 1)` of `slots (K, c)` are new, and inactive."""
        m = hessian.scale.shape[-1]
        size = even_size(slots.shape[-1], max(m // _BATCHES_PER_WIDTH, _LEAST_BATCH))
        slots = jnp.pad(slots, ((0, 0), (0, -slots.shape[-1] % size)))

        def replace_batch(batch: Array, tableau: Tableau) -> Tableau:
            own = lax.dynamic_slice_in_dim(slots, batch * size, size, 1)
            # Least squares has a unit diagonal, so the rows need no scaling.
            rows = hessian.unit_rows(own).astype(tableau.matrix.dtype)
            return jax.vmap(Tableau.with_new_rows)(tableau, rows, own, batch * size + jnp.arange(size) < count)

        batches, vertex = batch_max(-(-count // size)), factors.factorisation
        tableau, n_pending = _updated_if(batches > 0, vertex.tableau, vertex.n_pending)
        tableau = lax.fori_loop(0, batches, replace_batch, tableau)
        return factors._with(factorisation=vertex._with(tableau=tableau, n_pending=n_pending, norm=hessian.scale[:, 0]))

    def minimize(self, subproblem: Subproblem, state: State) -> tuple[Iterate, State, Array]:
        """Raise the L1 thresholds until the last vertex is optimal, and pivot while they fall to a lane's own.

        Each such fall is a segment. The next lane starts from the vertex where this one ends.
        """
        if subproblem.start.coef.ndim > subproblem.hessian.scale.ndim:
            return self._minimize_joined(subproblem, state)
        start, hessian, vertex = subproblem.start, subproblem.hessian, state.factors.factorisation
        (_, lanes, m), norm = start.coef.shape, vertex.norm[:, None]
        penalty: L1 = subproblem.penalty  # type: ignore[assignment]
        lower, upper = penalty.limits
        limits = (lower * norm)[:, 0], (upper * norm)[:, 0]
        l1 = jnp.broadcast_to(penalty.weights()[0] / norm, start.coef.shape)
        lam = jnp.broadcast_to(penalty.lam, state.kkt.shape)[..., 0]
        unsolved = ~state.done[..., 0].all(0)
        # For least squares all lanes lie on one path, so a single walk passes through all but the first.
        on_one_path = (state.n_rounds == 0) & subproblem.datafit.is_quadratic
        if np.ndim(penalty.factor) == start.coef.ndim:
            on_one_path &= ~batch_max(penalty.factor != present(penalty.factor)[FIRST_LANE])
        unsolved |= on_one_path
        slack = _SLACK * attainable(subproblem.datafit, state).min(1) * (hessian.scale / norm)[:, 0]
        allowed = jnp.minimum(subproblem.max_steps, _PIVOTS_PER_COLUMN * (m + 1))

        needs_refinement = lanes > 1 and (self.precise or norm.dtype == np.float32 or batch_max(state.tolerance == 0))

        def gradient_at(vertex: _Vertex, lane: Index) -> Array:
            coef, gradient = (lax.dynamic_slice_in_dim(a, lane, 1, 1) for a in (start.coef, start.gradient))
            return ((gradient + hessian(vertex.coef[:, None] / norm - coef)) / norm)[:, 0]

        def next_segment(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            first, repeats, vertex, answers = carry
            along_path = on_one_path & (first > 0)
            last = jnp.where(along_path, lanes - 1, first)
            if isinstance(subproblem.datafit, GramDataFit):
                # With no update pending, a set's rounding does not depend on how long the others walked.
                tableau, _ = _updated_if(batch_max(vertex.tableau.weights != 0), vertex.tableau, vertex.n_pending)
                vertex = vertex._with(tableau=tableau, n_pending=np.int32(0))
            gradient = gradient_at(vertex, last)
            stops = jnp.where(along_path, divide(lam - lam[:, -1:], lam[:, :1] - lam[:, -1:]), 0)
            slope = jnp.where(
                along_path, l1[:, 0] - l1[:, -1], _threshold_slope(vertex, gradient, l1[:, last], *limits)
            )
            segment = _Segment(Thresholds(l1[:, last], slope, *limits, slack), stops, first, last, allowed)
            vertex, answers = self._walk(vertex, gradient, segment, answers)
            # A walk leaves rounding in proportion to its length, which a second, very short one removes.
            repeats = ~repeats & batch_max(state.n_rounds > 0) & needs_refinement
            return jnp.where(repeats, first, _next_unsolved(unsolved, last + 1)), repeats, vertex, answers

        answers = _Answers(start.coef * norm, jnp.zeros_like(state.n_steps))
        carry = (_next_unsolved(unsolved, 0), np.False_, vertex, answers)
        _, _, vertex, (scaled, steps) = lax.while_loop(lambda carry: carry[0] < lanes, next_segment, carry)
        coef = jnp.where(
            scaled <= limits[0][:, None], lower, jnp.where(scaled >= limits[1][:, None], upper, scaled / norm)
        )
        # Rounding can ruin a tableau. Its answers are then dropped, and the next round makes a new one.
        ruined = ~jnp.isfinite(coef).all(-1, keepdims=True)
        wasted = jnp.where(ruined.any(), np.float32(np.inf), state.factors.wasted_rounds)
        after = state._with(factors=state.factors._with(factorisation=vertex, wasted_rounds=wasted))
        return start._with(coef=jnp.where(ruined, state.point.coef, coef)), after, steps

    def _minimize_joined(self, subproblem: Subproblem, state: State) -> tuple[Iterate, State, Array]:
        """The coefficients of all outputs are the columns of one tableau."""
        start, (hessian, penalty) = subproblem.start, _with_outputs_joined(subproblem.hessian, subproblem.penalty)
        joined = subproblem._replace(hessian=hessian, penalty=penalty, start=jax.tree.map(join_outputs, start))
        point = state.point._with(coef=join_outputs(state.point.coef))
        answer, after, steps = self.minimize(joined, state._with(point=point))
        return start._with(coef=split_outputs(answer.coef, start.coef.shape[-1])), after._with(point=state.point), steps

    def _walk(self, vertex: _Vertex, gradient: Array, segment: _Segment, answers: _Answers) -> tuple[_Vertex, _Answers]:
        """Take `tau` from 1 to 0, each training set at its own pace."""
        (sets, m), room = gradient.shape, self._room
        floor, parallel = self._pivot_floor(gradient), epsilon(gradient) ** 0.5

        def step(slot: Array, walk: _Walk, log: _Log, thresholds: Thresholds, stops: Array) -> tuple[_Walk, _Log]:
            going = walk.lane <= segment.last
            stop = jnp.clip(stops[jnp.minimum(walk.lane, segment.last)], 0, walk.at.tau)
            stop = jnp.where(going, stop, walk.at.tau)
            at, knot = next_knot(walk.at, walk.tableau, thresholds, True, stop, parallel=parallel)
            tableau = walk.tableau.pivot(knot.column, knot.rhs, ~knot.stopped, slot, floor)
            moves_on = going & (knot.stopped | (walk.lane_steps + 1 >= segment.allowed))
            entry = _Log(jnp.where(going, walk.lane, -1), at.coef)
            log = jax.tree.map(lambda log, entry: lax.dynamic_update_index_in_dim(log, entry, slot, 0), log, entry)
            return _Walk(tableau, at, walk.lane + moves_on, jnp.where(moves_on, 0, walk.lane_steps + 1)), log

        def step_all(carry: tuple[Array, _Walk, _Log]) -> tuple[Array, _Walk, _Log]:
            slot, walk, log = carry
            return slot + 1, *jax.vmap(partial(step, slot))(walk, log, segment.thresholds, segment.stops)

        def unfinished(walk: _Walk) -> Array:
            return batch_max(walk.lane <= segment.last)

        def steps_then_update(carry: tuple[Array, _Walk, _Answers]) -> tuple[Array, _Walk, _Answers]:
            n_pending, walk, answers = carry
            log = _Log(jnp.full((sets, room), -1, np.int32), jnp.zeros((sets, room, m), gradient.dtype))
            n_pending, walk, log = lax.while_loop(
                lambda c: (c[0] < room) & unfinished(c[1]), several_turns(step_all), (n_pending, walk, log)
            )
            tableau, n_pending = _updated_if(n_pending == room, walk.tableau, n_pending)
            return n_pending, walk._replace(tableau=tableau), answers.with_log(log)

        tableau = jax.vmap(Tableau.solved)(vertex.tableau, -(gradient + vertex.sign * segment.thresholds.l1))
        at = Position(vertex.coef, gradient, vertex.sign, jnp.ones(sets, gradient.dtype))
        walk = _Walk(tableau, at, jnp.full(sets, segment.first), jnp.zeros(sets, np.int32))
        carry = (batch_max(vertex.n_pending), walk, answers)
        n_pending, walk, answers = lax.while_loop(lambda carry: unfinished(carry[1]), steps_then_update, carry)
        return vertex._with(tableau=walk.tableau, n_pending=n_pending, coef=walk.at.coef, sign=walk.at.sign), answers


def _with_outputs_joined(hessian: Any, penalty: Any) -> tuple[Hessian, Penalty]:
    outputs = len(hessian.unit_diagonal)

    def joined(values: Array) -> Array:
        return join_outputs(values) if values.ndim > hessian.scale.ndim else jnp.tile(values, outputs)

    return hessian.with_outputs_joined(), penalty.map_columns(joined)


def _updated_if(needed: Array, tableau: Tableau, n_pending: Array) -> tuple[Tableau, Array]:
    return update_if(needed, jax.vmap(Tableau.updated), tableau), jnp.where(needed, 0, n_pending)


def _threshold_slope(vertex: _Vertex, gradient: Array, l1: Array, lower: Array, upper: Array) -> Array:
    """A rise in each column's threshold that makes the vertex optimal. Columns outside share one, so that few tie."""
    residual = L1(l1, lower=lower, upper=upper).residual(vertex.coef, gradient, None)
    outside = jnp.where(~vertex.tableau.active, jnp.abs(residual), 0).max(-1, keepdims=True)
    return jnp.where(vertex.tableau.active, jnp.abs(gradient + vertex.sign * l1), outside)


def _next_unsolved(unsolved: Array, lane: Index) -> Array:
    """The first from `lane` on that any problem of an enclosing `vmap` needs, or the count of lanes."""
    lanes = jnp.arange(len(unsolved), dtype=np.int32)
    return -batch_max(-jnp.where(unsolved & (lanes >= lane), lanes, len(unsolved)))
