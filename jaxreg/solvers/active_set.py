"""The active-set method for an L1 penalty: exact, and as quick on ill-conditioned data as on any other."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.flow import batch_max, even_size, update_if
from jaxreg.core.lanes import take_lanes
from jaxreg.core.linalg import divide, epsilon
from jaxreg.core.tree import Array, Node
from jaxreg.penalties.base import Penalty
from jaxreg.penalties.elastic_net import L1
from jaxreg.solvers.base import State, attainable
from jaxreg.solvers.datafit import GramDataFit
from jaxreg.solvers.hessian import Hessian
from jaxreg.solvers.homotopy import Position, Prices, next_knot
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
    n_held: Array  # updates, the same in every set
    coef: Array  # the rest are (K, m)
    sign: Array
    norm: Array


class _Leg(NamedTuple):
    """One straight line in the prices, which answers lanes `first` to `last` as `tau` passes their `stops`."""

    prices: Prices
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

    lane: Array  # (held,), that the step led towards
    coef: Array  # (held, m)


class _Answers(NamedTuple):
    coef: Array  # (K, B, m)
    steps: Array  # (K, B, 1)

    def with_log(self, log: _Log) -> "_Answers":
        """Each lane gets the coefficients of the last step towards it."""
        towards = log.lane[:, None] == jnp.arange(self.steps.shape[1])[:, None]
        latest = jnp.where(towards, jnp.arange(towards.shape[-1]), 0).max(-1, keepdims=True)
        steps = towards.sum(-1, keepdims=True, dtype=np.int32)
        return _Answers(jnp.where(steps > 0, take_lanes(log.coef, latest), self.coef), self.steps + steps)


class ActiveSet(ProxNewton):
    """Follows the piecewise-linear path from one answer to the next, with a pivot for each change of active set.

    It takes `L1` and `Box` penalties, and holds two p x p matrices for each training set. A step is one pivot.
    Osborne, Presnell and Turlach (2000), "On the LASSO and its dual".

    >>> fit = jr.fit(jr.Lasso(0.1), X, y, solver=jr.solvers.ActiveSet())
    >>> int(fit.df), bool(fit.kkt < 1e-12)
    (3, True)
    """

    holds_hessian: bool = True
    held_updates: int = 16  # pivots between two updates of the whole matrix

    def check(self, penalty: type[Penalty]) -> None:
        if not issubclass(penalty, L1):
            raise ValueError("solver=ActiveSet() takes only the lasso's penalty or a box; use ADMM() or FISTA()")

    def _pivot_floor(self, like: Array) -> float:
        if like.dtype == np.float32:
            return _SINGLE_PIVOT_FLOOR
        return _PRECISE_PIVOT_FLOOR if self.precise else _SWEEP_PIVOT_FLOOR

    def factorise(self, hessian: Hessian, penalty: Penalty, coef: Array) -> _Vertex:
        dtype = coef.dtype
        matrix, squares = hessian.unit_matrix(hessian.product_type).astype(dtype), hessian.unit_diagonal[:, 0]
        root = jnp.sqrt(jnp.where(squares > 0, squares, hessian.strength[:, 0]))
        active, norm, inverse = penalty.active(coef)[:, 0], root * hessian.scale[:, 0], 1 / root
        # The ridge lets the sweep pass active columns that depend on each other.
        ridge = active.astype(dtype) * self._pivot_floor(matrix)
        matrix = matrix * inverse[:, None] * inverse[..., None] + ridge[:, None] * jnp.eye(len(ridge[0]), dtype=dtype)
        tableau = jax.vmap(partial(Tableau.of, held=self.held_updates))(sweep(matrix, active), active)
        return _Vertex(tableau, np.int32(0), coef[:, 0] * norm, jnp.sign(coef[:, 0]), norm)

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

        batches, vertex = batch_max(-(-count // size)), factors.own
        tableau, n_held = _updated_if(batches > 0, vertex.tableau, vertex.n_held)
        tableau = lax.fori_loop(0, batches, replace_batch, tableau)
        return factors._with(own=vertex._with(tableau=tableau, n_held=n_held, norm=hessian.scale[:, 0]))

    def minimize(self, subproblem: Subproblem, state: State) -> tuple[Iterate, State, Array]:
        start, hessian, vertex = subproblem.start, subproblem.hessian, state.factors.own
        (_, lanes, m), norm = start.coef.shape, vertex.norm[:, None]
        penalty: L1 = subproblem.penalty  # type: ignore[assignment]
        lower, upper = penalty.limits
        limits = (lower * norm)[:, 0], (upper * norm)[:, 0]
        l1 = jnp.broadcast_to(penalty.weights()[0] / norm, start.coef.shape)
        lam = jnp.broadcast_to(penalty.lam, state.kkt.shape)[..., 0]
        pending = ~state.done[..., 0].all(0)
        # For least squares all lanes lie on one path, so a single walk passes through all but the first.
        on_one_path = (state.n_rounds == 0) & subproblem.datafit.is_quadratic
        pending |= on_one_path
        slack = _SLACK * attainable(subproblem.datafit, state).min(1) * (hessian.scale / norm)[:, 0]
        allowed = jnp.minimum(subproblem.max_steps, _PIVOTS_PER_COLUMN * (m + 1))

        short_of_digits = lanes > 1 and (self.precise or norm.dtype == np.float32)

        def gradient_at(vertex: _Vertex, lane: Array) -> Array:
            coef, gradient = (lax.dynamic_slice_in_dim(a, lane, 1, 1) for a in (start.coef, start.gradient))
            return ((gradient + hessian(vertex.coef[:, None] / norm - coef)) / norm)[:, 0]

        def next_leg(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            first, repeats, vertex, answers = carry
            along_path = on_one_path & (first > 0)
            last = jnp.where(along_path, lanes - 1, first)
            if isinstance(subproblem.datafit, GramDataFit):
                # With no update held over, a set's rounding does not depend on how long the others walked.
                tableau, _ = _updated_if(batch_max(vertex.tableau.weights != 0), vertex.tableau, vertex.n_held)
                vertex = vertex._with(tableau=tableau, n_held=np.int32(0))
            gradient = gradient_at(vertex, last)
            stops = jnp.where(along_path, divide(lam - lam[:, -1:], lam[:, :1] - lam[:, -1:]), 0)
            margin = jnp.where(along_path, l1[:, 0] - l1[:, -1], _margin(vertex, gradient, l1[:, last], *limits))
            leg = _Leg(Prices(l1[:, last], margin, *limits, slack), stops, first, last, allowed)
            vertex, answers = self._walk(vertex, gradient, leg, answers)
            # A walk leaves rounding in proportion to its length, which a second, very short one removes.
            repeats = ~repeats & batch_max(state.n_rounds > 0) & short_of_digits
            return jnp.where(repeats, first, _next_pending(pending, last + 1)), repeats, vertex, answers

        answers = _Answers(start.coef * norm, jnp.zeros_like(state.n_steps))
        carry = (_next_pending(pending, 0), np.False_, vertex, answers)
        _, _, vertex, (scaled, steps) = lax.while_loop(lambda carry: carry[0] < lanes, next_leg, carry)
        coef = jnp.where(
            scaled <= limits[0][:, None], lower, jnp.where(scaled >= limits[1][:, None], upper, scaled / norm)
        )
        # Rounding can ruin a tableau. Its answers are then dropped, and the next round makes a new one.
        ruined = ~jnp.isfinite(coef).all(-1, keepdims=True)
        wasted = jnp.where(ruined.any(), np.float32(np.inf), state.factors.wasted_rounds)
        after = state._with(factors=state.factors._with(own=vertex, wasted_rounds=wasted))
        return start._with(coef=jnp.where(ruined, state.point.coef, coef)), after, steps

    def _walk(self, vertex: _Vertex, gradient: Array, leg: _Leg, answers: _Answers) -> tuple[_Vertex, _Answers]:
        """Take `tau` from 1 to 0, each training set at its own pace."""
        (sets, m), held = gradient.shape, self.held_updates
        floor, parallel = self._pivot_floor(gradient), epsilon(gradient) ** 0.5

        def step(slot: Array, walk: _Walk, log: _Log, prices: Prices, stops: Array) -> tuple[_Walk, _Log]:
            going = walk.lane <= leg.last
            stop = jnp.clip(stops[jnp.minimum(walk.lane, leg.last)], 0, walk.at.tau)
            stop = jnp.where(going, stop, walk.at.tau)
            at, knot = next_knot(walk.at, walk.tableau, prices, True, stop, parallel=parallel)
            tableau = walk.tableau.pivot(knot.column, knot.right, ~knot.stopped, slot, floor)
            moves_on = going & (knot.stopped | (walk.lane_steps + 1 >= leg.allowed))
            entry = _Log(jnp.where(going, walk.lane, -1), at.coef)
            log = jax.tree.map(lambda log, entry: lax.dynamic_update_index_in_dim(log, entry, slot, 0), log, entry)
            return _Walk(tableau, at, walk.lane + moves_on, jnp.where(moves_on, 0, walk.lane_steps + 1)), log

        def step_all(carry: tuple[Array, _Walk, _Log]) -> tuple[Array, _Walk, _Log]:
            slot, walk, log = carry
            return slot + 1, *jax.vmap(partial(step, slot))(walk, log, leg.prices, leg.stops)

        def unfinished(walk: _Walk) -> Array:
            return batch_max(walk.lane <= leg.last)

        def steps_then_update(carry: tuple[Array, _Walk, _Answers]) -> tuple[Array, _Walk, _Answers]:
            n_held, walk, answers = carry
            log = _Log(jnp.full((sets, held), -1, np.int32), jnp.zeros((sets, held, m), gradient.dtype))
            n_held, walk, log = lax.while_loop(
                lambda c: (c[0] < held) & unfinished(c[1]), step_all, (n_held, walk, log)
            )
            tableau, n_held = _updated_if(n_held == held, walk.tableau, n_held)
            return n_held, walk._replace(tableau=tableau), answers.with_log(log)

        tableau = jax.vmap(Tableau.solved)(vertex.tableau, -(gradient + vertex.sign * leg.prices.l1))
        at = Position(vertex.coef, gradient, vertex.sign, jnp.ones(sets, gradient.dtype))
        walk = _Walk(tableau, at, jnp.full(sets, leg.first), jnp.zeros(sets, np.int32))
        carry = (batch_max(vertex.n_held), walk, answers)
        n_held, walk, answers = lax.while_loop(lambda carry: unfinished(carry[1]), steps_then_update, carry)
        return vertex._with(tableau=walk.tableau, n_held=n_held, coef=walk.at.coef, sign=walk.at.sign), answers


def _updated_if(needed: Array, tableau: Tableau, n_held: Array) -> tuple[Tableau, Array]:
    return update_if(needed, jax.vmap(Tableau.updated), tableau), jnp.where(needed, 0, n_held)


def _margin(vertex: _Vertex, gradient: Array, l1: Array, lower: Array, upper: Array) -> Array:
    """A rise in each column's price that makes the vertex optimal. Columns outside share one, so that few tie."""
    residual = L1(l1, lower=lower, upper=upper).residual(vertex.coef, gradient, None)
    outside = jnp.where(~vertex.tableau.active, jnp.abs(residual), 0).max(-1, keepdims=True)
    return jnp.where(vertex.tableau.active, jnp.abs(gradient + vertex.sign * l1), outside)


def _next_pending(pending: Array, lane: Array) -> Array:
    """The first from `lane` on that any problem of an enclosing `vmap` needs, or the count of lanes."""
    lanes = jnp.arange(len(pending), dtype=np.int32)
    return -batch_max(-jnp.where(pending & (lanes >= lane), lanes, len(pending)))
