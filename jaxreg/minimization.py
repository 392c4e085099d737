"""Minimise a function of your own plus a penalty, with the solvers that the models use."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxreg.core.boundary import Boundary
from jaxreg.core.failure import ConvergenceError, Status, nan_where, reason, status_where
from jaxreg.core.lanes import lane_max
from jaxreg.core.programs import compiled, forwarding, frozen
from jaxreg.core.tree import Array, Node, is_traced, present
from jaxreg.data.convert import as_array, data_type
from jaxreg.engine.arguments import cast_floats, checked_accuracy, checked_solver
from jaxreg.engine.grid import Grid
from jaxreg.penalties import L1, Penalty
from jaxreg.penalties.custom import Custom, checked_penalty
from jaxreg.solvers import FunctionDataFit, Solver
from jaxreg.solvers.accuracy import Accuracy
from jaxreg.solvers.base import State
from jaxreg.solvers.choose import Workload, choose_solver
from jaxreg.solvers.datafit import Point
from jaxreg.solvers.implicit import implicit_diff
from jaxreg.solvers.path import Objective, SolverResult


class Minimum(Node):
    """What `minimize` found. `kkt` is the optimality residual, on the scale of `tol`."""

    x: Array
    status: Array
    n_steps: Array
    kkt: Array

    @property
    def converged(self) -> Array:
        return self.status == np.int8(Status.OK)


def minimize(
    fun: Callable[..., Array],
    x0: Any,
    penalty: Any = None,
    *,
    args: tuple[Any, ...] = (),
    solver: Solver | None = None,
    tol: Any = None,
    max_steps: int | None = None,
) -> Minimum:
    """Minimise `fun(x, *args) + penalty.value(x)`.

    The answer differentiates in `args`, in the penalty's fields and in what `fun` closes over, by the implicit function
    theorem.

    Args:
        fun: A JAX function with two derivatives. If it is not convex, the answer is a stationary point.
        x0: The start, an array of any shape.
        penalty: One of `jr.penalties`, or your own convex pytree with `value(x)` and `prox(v, step)`.
        args: Further arguments of `fun`.
        solver: One of `jr.solvers`, in place of the automatic choice.
        tol: The optimality residual that is allowed, as a share of the gradient of `fun` at 0 or at `x0`, whichever is
            larger. By default the solve goes on to the precision of the dtype.
        max_steps: The most steps that the solver may take.

    Returns:
        A `Minimum`, whose `x` has the shape of `x0`.

    References:
        Bertrand and others (2022), "Implicit differentiation for fast hyperparameter selection in non-smooth convex
        learning".

    Examples:
        >>> def squares(b, X, y):
        ...     return jnp.mean((X @ b - y) ** 2) / 2
        >>> found = jr.minimize(squares, np.zeros(10), jr.penalties.L1(0.3), args=(X, y - y.mean()))
        >>> np.flatnonzero(found.x).tolist(), bool(found.converged)
        ([0, 1, 2], True)
    """
    start, args = as_array(x0, "x0"), args if isinstance(args, tuple) else (args,)
    if not start.size:
        raise ValueError(f"x0 must have at least one entry; got shape {start.shape}")
    penalty = _on_lanes(penalty, start.shape)
    boundary, datafit = _traced(fun, x0, start, args, (penalty, tol))
    if closed_over := [value for value in datafit.inputs if is_traced(value) and not boundary.traced]:
        boundary, datafit = _traced(fun, x0, start, args, closed_over)
    start, accuracy = boundary.cast(start), checked_accuracy(tol, max_steps, Grid.empty(), boundary)
    work = Workload(start.size, start.size, "function", start.size**2, False, type(penalty), device=boundary.device)
    chosen = choose_solver(work, checked_solver(solver)).solver
    result = boundary.call(_minimize, chosen, datafit, cast_floats(penalty, boundary), start, accuracy)
    if not boundary.traced and result.status == Status.BAD_INPUT.value:
        raise ValueError(
            "the objective or its gradient is not finite at x0; look for NaN or infinity in x0 and args, and for a "
            "negative lam or tol, an l1_ratio outside 0 to 1, or limits that cross"
        )
    if not boundary.traced and not result.converged:
        raise ConvergenceError(f"minimize failed: {_why(result.status)}")
    return result


def _traced(
    fun: Callable[..., Array], x0: Any, start: Array, args: Any, others: Any
) -> tuple[Boundary, FunctionDataFit]:
    """How the call meets its caller, and `fun` at that precision."""
    boundary = Boundary.of(data_type(x0, start), (start, args, others))
    with boundary.context():
        return boundary, FunctionDataFit.of(fun, boundary.cast(start), args)


def _on_lanes(penalty: Any, shape: tuple[int, ...]) -> Penalty:
    if penalty is None:
        return L1(0.0)
    if not isinstance(penalty, Penalty):
        return Custom(1.0, checked_penalty(penalty), shape)
    if np.ndim(penalty.lam):
        raise ValueError(f"the penalty's lam must be one number; got shape {np.shape(penalty.lam)}. Use factor=")
    return penalty.flattened(shape)


def _why(status: Array) -> str:
    if status == Status.IMPRECISE.value:
        return reason(status)
    return (
        "the solver ran out of steps or overflowed; see that fun is smooth and bounded below, or raise max_steps or tol"
    )


def _minimize(solver: Solver, datafit: FunctionDataFit, penalty: Penalty, x0: Array, accuracy: Accuracy) -> Minimum:
    objective, start, invalid = _objective(solver, *frozen((datafit, penalty, x0, accuracy)))
    state = objective.solve(objective.init_at(start))
    return _finish(objective, state, invalid, datafit, penalty, x0.shape)


@forwarding
def _objective(
    solver: Solver, datafit: FunctionDataFit, penalty: Penalty, x0: Array, accuracy: Accuracy
) -> tuple[Objective, Point, Array]:
    start, origin = (datafit.at(penalty.feasible(x)) for x in (x0.reshape(1, 1, -1), jnp.zeros_like(datafit.scale)))
    invalid = ~jnp.isfinite(datafit.value(start) + start.gradient).all() | ~penalty.is_valid
    invalid |= accuracy.tol is not None and ~(accuracy.tol >= 0)
    null = SolverResult.at(start._with(gradient=jnp.fmax(jnp.abs(start.gradient), _finite(origin.gradient))))
    datafit = datafit.calibrated(start, lane_max(null.point.gradient))
    accuracy = accuracy._with(max_steps=jnp.where(invalid, 0, accuracy.max_steps))
    return Objective(solver, datafit, penalty, null, accuracy), start, invalid


@compiled
def _finish(
    objective: Objective, state: State, invalid: Array, datafit: FunctionDataFit, penalty: Penalty, shape: Any
) -> Minimum:
    solved = objective.result(state)
    x = implicit_diff(datafit, penalty, solved.point, solved.lipschitz)[0].reshape(shape)
    status = jnp.maximum(solved.status.max(), status_where(invalid, Status.BAD_INPUT))
    return Minimum(
        nan_where(x, status > 0, (datafit, penalty)), status, present(solved.n_steps).max(), present(solved.kkt).max()
    )


def _finite(gradient: Array) -> Array:
    return jnp.where(jnp.isfinite(gradient), jnp.abs(gradient), 0)
