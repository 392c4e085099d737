"""The derivative of a penalised solution, for every data fit and penalty.

The solver itself is never differentiated. Its answer is a fixed point of a proximal step, and stays one
as the inputs move; that gives a linear system on the active set, whatever route the solver took.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxreg.core.flow import batch_max
from jaxreg.core.lanes import put_columns, take_columns
from jaxreg.core.linalg import epsilon
from jaxreg.core.tree import Array
from jaxreg.penalties.base import Penalty
from jaxreg.solvers.choose import derivative_capacities
from jaxreg.solvers.datafit import DataFit, Point
from jaxreg.solvers.newton import ActiveSystem
from jaxreg.solvers.row_datafit import RowDataFit


@jax.custom_jvp
def implicit_diff(
    datafit: DataFit, penalty: Penalty, solution: Point, lipschitz: Array
) -> tuple[Array, Array, Array | None]:
    """A solution's `coef`, `intercept` and `fitted`, with their derivatives in the data fit and the penalty."""
    return solution.coef, solution.intercept, solution.fitted


def _tangents(primals: Any, tangents: Any) -> Any:
    datafit, penalty, _, lipschitz = primals
    coef, intercept, fitted = implicit_diff(*primals)  # through the rule again, so that second derivatives hold too
    frozen_fit, frozen_penalty, frozen_coef, frozen_intercept = lax.stop_gradient((datafit, penalty, coef, intercept))
    frozen_fit = frozen_fit.full_precision()
    point = frozen_fit.at(frozen_coef, frozen_intercept)
    # Any step will do for a convex penalty. For another, only the solver's own leaves the solution fixed.
    lipschitz = jnp.where(frozen_penalty.is_convex, 1, jnp.maximum(lax.stop_gradient(lipschitz), 1))
    metric = frozen_penalty.prox_metric(frozen_fit.hessian(point).strength * frozen_fit.scale**2)
    step = 1 / (lipschitz * metric) + jnp.zeros_like(frozen_coef)

    def proximal_step(coef: Array, datafit: DataFit, penalty: Penalty) -> tuple[Array, Any]:
        at = datafit.at(coef, frozen_intercept)
        stepped = penalty.scaled_prox(coef - step * at.gradient, step, frozen_coef)
        return stepped, (at.intercept, None if fitted is None else at.fitted)

    push, direct = _jvp_of_perturbed(lambda inputs: proximal_step(coef, *inputs), (datafit, penalty), tangents[:2])
    _, respond = jax.linearize(lambda coef: proximal_step(coef, datafit, penalty), coef)
    solve = partial(_solve_on_active_set, frozen_fit, frozen_penalty, point, step)
    change = lax.custom_linear_solve(
        lambda v: v - respond(v)[0], push, lambda _, v: solve(v, False), lambda _, v: solve(v, True)
    )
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


def _solve_on_active_set(
    datafit: DataFit, penalty: Penalty, point: Point, step: Array, vector: Array, transposed: bool
) -> Array:
    """Apply the inverse of `I - J + J H`, or of its transpose. On wide data, only the columns that move are read."""
    p = point.coef.shape[-1]
    if not (penalty.screens and isinstance(datafit, RowDataFit)):
        return vector + _correction(datafit, penalty, point, step, vector, transposed)
    responsive = jnp.any(penalty.responsive(point.coef, point.gradient).reshape(-1, p), 0)

    def on_columns(capacity: int) -> Array:
        if capacity == p:
            return _correction(datafit, penalty, point, step, vector, transposed)
        columns = jnp.sort(lax.top_k(responsive.astype(np.float32), capacity)[1])
        coef, gradient, own_step, part = (take_columns(a, columns) for a in (point.coef, point.gradient, step, vector))
        restricted, at = datafit.restrict(columns, responsive[columns]), point._with(coef=coef, gradient=gradient)
        return put_columns(_correction(restricted, penalty.take(columns), at, own_step, part, transposed), columns, p)

    capacities = derivative_capacities(datafit.weights.shape[-1], p)
    size = (batch_max(responsive.sum()) > np.array(capacities)).sum()
    return vector + lax.switch(size, [partial(on_columns, capacity) for capacity in capacities])


def _correction(
    datafit: DataFit, penalty: Penalty, point: Point, step: Array, vector: Array, transposed: bool
) -> Array:
    system = ActiveSystem.at(datafit.hessian(point), penalty, point.coef - step * point.gradient, step, point.coef)
    scaled = vector * system.scale if transposed else vector / system.scale
    force = scaled if transposed else scaled - system.hessian(scaled)
    moved, reached, _ = system.solve_active(force, epsilon(vector) ** 0.7)
    moved *= jnp.where(reached, 1, jnp.nan)
    return (moved - system.hessian(moved)) / system.scale if transposed else moved * system.scale
