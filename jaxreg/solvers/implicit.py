"""The derivative of a penalised solution, for every loss and penalty.

The solver itself is never differentiated. Its answer is a fixed point of a proximal step, and stays one
as the inputs move; that gives a linear system on the active set, whatever route the solver took.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxreg.core.linalg import epsilon
from jaxreg.core.tree import Array
from jaxreg.penalties.base import Penalty
from jaxreg.solvers.datafit import DataFit, Point
from jaxreg.solvers.newton import ActiveSystem
from jaxreg.solvers.working_set import WorkingSet


@jax.custom_jvp
def implicit_diff(
    loss: DataFit, penalty: Penalty, solution: Point, lipschitz: Array
) -> tuple[Array, Array, Array | None]:
    """A solution's `coef`, `intercept` and `fitted`, with their derivatives in the loss and the penalty."""
    return solution.coef, solution.intercept, solution.fitted


def _tangents(primals: Any, tangents: Any) -> Any:
    loss, penalty, _, lipschitz = primals
    coef, intercept, fitted = implicit_diff(*primals)  # through the rule again, so that second derivatives hold too
    frozen_loss, frozen_penalty, frozen_coef, frozen_intercept = lax.stop_gradient((loss, penalty, coef, intercept))
    point = frozen_loss.at(frozen_coef, frozen_intercept)
    quadratic_model = frozen_loss.around(point, precise=True)
    # Any step will do for a convex penalty. For another, only the solver's own leaves the solution fixed.
    lipschitz = jnp.where(frozen_penalty.is_convex, 1, lax.stop_gradient(lipschitz))
    step = 1 / (lipschitz * quadratic_model.strength * frozen_penalty.pool(frozen_loss.scale**2))

    def proximal_step(coef: Array, loss: DataFit, penalty: Penalty) -> tuple[Array, Any]:
        at = loss.at(coef, frozen_intercept)
        stepped = penalty.prox(coef - step * at.gradient, step, frozen_coef)
        return stepped, (at.intercept, None if fitted is None else at.fitted)

    push, direct = _jvp_of_perturbed(lambda inputs: proximal_step(coef, *inputs), (loss, penalty), tangents[:2])
    _, respond = jax.linearize(lambda coef: proximal_step(coef, loss, penalty), coef)
    solve, solve_transposed = _solvers(frozen_loss, frozen_penalty, point, step)
    change = lax.custom_linear_solve(lambda v: v - respond(v)[0], push, solve, solve_transposed)
    return (coef, intercept, fitted), (change, *jax.tree.map(jnp.add, direct, respond(change)[1]))


implicit_diff.defjvp(_tangents, symbolic_zeros=True)


def _jvp_of_perturbed(function: Any, inputs: Any, tangents: Any) -> Any:
    """A directional derivative that spends nothing on inputs that hold still, as X mostly does."""
    structure: Any
    leaves, structure = jax.tree.flatten(inputs)
    moving = {i: t for i, t in enumerate(structure.flatten_up_to(tangents)) if not isinstance(t, SymbolicZero)}

    def of_moving(values: dict[int, Array]) -> Any:
        return function(structure.unflatten([values.get(i, leaf) for i, leaf in enumerate(leaves)]))

    return jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))[1]


def _solvers(loss: DataFit, penalty: Penalty, point: Point, step: Array) -> tuple[Any, Any]:
    """Functions that apply the inverse of `I - J + J H`, and of its transpose."""
    p = point.coef.shape[-1]
    working, local = WorkingSet(p), penalty
    if layouts := loss.layouts(penalty, precise=True):
        free = penalty.responsive(point.coef, point.gradient).any((0, 1))
        working = WorkingSet.of_best(2.0 * free, free.sum(), layouts[0])
        local = penalty if working.columns is None else penalty.take(working.columns)
    coef, local_step = working.take(point.coef), working.take(step)
    reduction = epsilon(coef) ** 0.7

    def system() -> ActiveSystem:
        hessian = loss.around(point, precise=True).expand(working).hessian
        return ActiveSystem.at(
            hessian, local, coef - local_step * working.take_in_use(point.gradient), local_step, coef
        )

    def solve_active(active: ActiveSystem, force: Array) -> Array:
        moved, reached, _ = active.solve_active(force, reduction)
        return moved * jnp.where(reached, 1, jnp.nan)

    def solve(_: Any, push: Array) -> Array:
        active = system()
        scaled = working.take(push) / active.scale
        return push + working.put(active.scale * solve_active(active, scaled - active.hessian(scaled)))

    def solve_transposed(_: Any, pull: Array) -> Array:
        active = system()
        moved = solve_active(active, active.scale * working.take(pull))
        return pull + working.put((moved - active.hessian(moved)) / active.scale)

    return solve, solve_transposed
