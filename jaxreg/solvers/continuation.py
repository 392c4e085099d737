"""Follow a path of solutions, a block of settings at a time. Each fold starts from its own last solutions."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.failure import Status
from jaxreg.core.linalg import divide, largest
from jaxreg.core.roots import find_root
from jaxreg.core.tree import Array, Node, index, select
from jaxreg.penalties.base import Penalty
from jaxreg.solvers.accuracy import SWEEP_TOL, SWEEP_TOL_OF_LAM, Accuracy
from jaxreg.solvers.datafit import DataFit, Point
from jaxreg.solvers.prox_newton import Solved, prox_newton

_LAST_LANE = np.s_[:, -1:]


def solved_at(point: Point) -> Solved:
    """A starting point about which nothing else is known."""
    return Solved(point, jnp.ones_like(point.intercept), jnp.zeros(point.intercept.shape, np.int8))


def widen(start: Solved, lanes: int) -> Solved:
    return jax.tree.map(lambda a: jnp.broadcast_to(a, (len(a), lanes, a.shape[-1])), start)


def null_model(loss: DataFit, penalty: Penalty, accuracy: Accuracy, fit_free_columns: bool) -> Solved:
    """The solution at an infinite lam, in one lane for each fold."""
    null = solved_at(loss.at(penalty.feasible(jnp.zeros_like(loss.scale))))
    if not fit_free_columns:
        return null
    infinite = penalty._with(lam=jnp.full_like(loss.noise, 1e25))
    solved = prox_newton(loss, infinite, null, jnp.zeros_like(loss.noise), accuracy._with(precise=True))
    return solved._with(lipschitz=null.lipschitz)


def tolerance(loss: DataFit, null: Solved, lam: Array, accuracy: Accuracy) -> Array:
    """The violation to reach in each lane, `(K, B, 1)`."""
    size = largest(null.point.gradient / loss.scale)
    if accuracy.tol is not None:
        # Without a penalty, only a full solve can tell a flat loss from one that has no minimum.
        return jnp.where((lam == 0) & loss.may_diverge, 0, 0.98 * accuracy.tol * size)
    if not accuracy.relaxed:
        return jnp.zeros_like(size * lam)
    unit_lam = lam / jnp.maximum(divide(largest(null.point.gradient), size), 1)
    return 0.98 * jnp.minimum(SWEEP_TOL * size, SWEEP_TOL_OF_LAM * unit_lam)  # room for rounding in the check


class WarmStart(Node):
    """The ends of the last two blocks, which the next block is extrapolated from."""

    latest: Solved
    lam: Array
    earlier_coef: Array
    earlier_gradient: Array
    earlier_lam: Array

    @classmethod
    def of(cls, start: Solved) -> Self:
        unknown = jnp.full_like(start.point.intercept, jnp.inf)
        return cls(start, unknown, start.point.coef, start.point.gradient, unknown)

    def follow(self, loss: DataFit, penalty: Penalty, null: Solved, accuracy: Accuracy) -> tuple[Solved, "WarmStart"]:
        """Solve the next block, whose lam should carry on falling."""
        lam = penalty.lam + jnp.zeros_like(self.lam)
        hopeless = accuracy.gives_up & (self.latest.status == Status.OUT_OF_STEPS).any()
        accuracy = accuracy._with(max_steps=jnp.where(hopeless, 0, accuracy.max_steps))
        lost = (self.latest.status > 0) | (lam[:, :1] > self.lam)
        warm_start = select(lost, WarmStart.of(null), self)
        point = warm_start.latest.point
        reach = divide(warm_start.lam - lam, warm_start.earlier_lam - warm_start.lam)
        reach = jnp.where(jnp.isfinite(reach), jnp.clip(reach, 0, 1.5), 0)
        coef = point.coef + reach * (point.coef - warm_start.earlier_coef)
        coef = penalty.feasible(jnp.where(coef * point.coef > 0, coef, 0))
        gradient = point.gradient + reach * (point.gradient - warm_start.earlier_gradient)
        start = widen(warm_start.latest, lam.shape[1])
        solved = prox_newton(loss, penalty, start, tolerance(loss, null, lam, accuracy), accuracy, (coef, gradient))
        return solved, WarmStart(index(solved, _LAST_LANE), lam[_LAST_LANE], point.coef, point.gradient, warm_start.lam)


def meet_bound(
    solve: Callable[[Array, Any], tuple[Array, Array, Any]], bound: Array, top: Array, state: Any
) -> tuple[Array, Any]:
    """The multiplier in each lane at which a penalty's size meets `bound`, or 0 if it never reaches it.

    `solve(multiplier, state)` gives the size, a status and the next state. At `top` the size is small.
    """
    floor = 1e-6 * top  # the search is logarithmic above this, and linear below, so that it can reach 0

    def spare(position: Array, state: Any) -> tuple[Array, Any]:
        size, status, state = solve(floor * jnp.expm1(position), state)
        return jnp.where(status > 0, -1, jnp.where(size == bound, 0, 1 - 2 * size / (bound + size))), state

    tolerance = 1e-10 if top.dtype == np.float64 else 1e-5
    position, state = find_root(
        spare, jnp.full_like(top, np.log1p(1e6)), state, tolerance=tolerance, limits=(0, 60), growth=1.3
    )
    return floor * jnp.expm1(position), state
