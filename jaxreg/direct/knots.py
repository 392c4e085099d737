"""Every knot of the paths of least angle regression and its relatives, for one training set."""

from typing import Any, NamedTuple, cast

import jax.numpy as jnp
from jax import lax

from jaxreg.core.flow import batch_max
from jaxreg.core.linalg import divide, epsilon
from jaxreg.core.tree import Array, Index, Node, static
from jaxreg.data.columns import Gram
from jaxreg.direct.active_basis import ActiveBasis
from jaxreg.solvers.homotopy import Leaving, Position, Thresholds, next_knot

_LEAVING: dict[str, Leaving] = {"lasso": "at_zero", "lar": "never", "stagewise": "on_reversal"}
_PIVOTS_PER_KNOT = 4  # tied columns take several


class Knots(Node):
    """A stretch of the path, and where it ends. Unused places repeat the last knot."""

    lam: Array  # (capacity,)
    coef: Array  # (capacity, p)
    basis: ActiveBasis
    end: Position


class _Walk(NamedTuple):
    knots: Knots
    place: Array
    pivots: Index


class LarsPath(Node):
    """Column j joins when its correlation with the residual reaches `lam * factor[j]`."""

    gram: Gram
    products: Array
    factor: Array
    rank: Array
    kind: str = static()

    @property
    def _top(self) -> Array:
        return divide(jnp.abs(self.products), self.factor).max()

    def start(self, most_active: int) -> tuple[ActiveBasis, Position]:
        zero = jnp.zeros_like(self.products)
        return ActiveBasis.empty(most_active, zero), Position(zero, -self.products, zero, self._top)

    def _may_enter(self, basis: ActiveBasis) -> Array:
        return basis.can_join(self.factor > 0) & (basis.size < self.rank)

    def _refit(self, basis: ActiveBasis, at: Position) -> tuple[ActiveBasis, Position]:
        """One step of stepwise regression."""
        j = jnp.where(basis.can_join(self.factor > 0), divide(jnp.abs(at.gradient), self.factor), -1).argmax()
        basis = basis.add(self.gram, j, self.products[j], at.tau > 0)
        gradient = jnp.where(self._may_enter(basis), basis.solution - self.products, 0)
        return basis, Position(basis.coef, gradient, at.sign, divide(jnp.abs(gradient), self.factor).max())

    def _slide(
        self, basis: ActiveBasis, at: Position, tie: Array, differentiable: bool
    ) -> tuple[ActiveBasis, Position]:
        thresholds, zero = Thresholds(0, self.factor), jnp.zeros_like(at.tau)
        options: dict[str, Any] = {"parallel": 64 * epsilon(zero), "tie": tie, "leaving": _LEAVING[self.kind]}
        at, knot = next_knot(at, basis, thresholds, self._may_enter(basis), zero, **options)
        j, leaves = knot.column, basis.active[knot.column] & ~knot.stopped
        basis = basis.add(self.gram, j, knot.rhs, ~leaves & ~knot.stopped)
        if differentiable:
            return basis.drop(self.gram, j, leaves), at
        if self.kind != "lar":  # a loop of one turn or none, since a branch would copy the table
            basis, _ = lax.while_loop(
                lambda own: own[1],
                lambda own: (own[0].drop(self.gram, j, leaves), False),
                cast(Any, (basis, batch_max(leaves))),
            )
        return basis, at

    def follow(
        self, basis: ActiveBasis, at: Position, stop: Array, capacity: int, differentiable: bool = False
    ) -> Knots:
        """Go on until `lam` reaches `stop` or `capacity` knots are held. A `differentiable` loop has a fixed length."""
        tie, stepwise = 64 * epsilon(at.tau) * lax.stop_gradient(self._top), self.kind == "stepwise"

        def advance(walk: _Walk) -> _Walk:
            knots, before = walk.knots, walk.knots.end
            basis, at = (
                self._refit(knots.basis, before) if stepwise else self._slide(knots.basis, before, tie, differentiable)
            )
            at = at._replace(tau=jnp.where(at.tau > tie, at.tau, 0))
            place = walk.place + ((before.tau > 0) if stepwise else (at.tau < before.tau))
            knots = Knots(
                jnp.asarray(knots.lam).at[place].set(at.tau), jnp.asarray(knots.coef).at[place].set(at.coef), basis, at
            )
            return _Walk(knots, place, walk.pivots + 1)

        def has_room(walk: _Walk) -> Array | bool:
            # Stepwise regression adds a column at each knot, so its room is known beforehand.
            return stepwise or (walk.place < capacity - 1) & (walk.pivots < _PIVOTS_PER_KNOT * capacity)

        def going(walk: _Walk) -> Array | bool:
            return (walk.knots.end.tau > stop) & (walk.pivots < _PIVOTS_PER_KNOT * capacity)

        walk = _Walk(Knots(jnp.full(capacity, at.tau), jnp.tile(at.coef, (capacity, 1)), basis, at), jnp.int32(0), 0)
        if differentiable:
            walk = lax.fori_loop(
                0,
                2 * capacity,
                lambda _, walk: lax.cond(going(walk) & has_room(walk), advance, lambda w: w, walk),
                walk,
            )
        else:
            # Every set walks on until all may stop: a loop that masked some would copy their tables at each turn.
            walk = lax.while_loop(
                lambda w: batch_max(going(w)) & ~batch_max(jnp.logical_not(has_room(w))), advance, walk
            )
        used = jnp.minimum(jnp.arange(capacity), walk.place)
        return walk.knots._with(lam=walk.knots.lam[used], coef=walk.knots.coef[used])
