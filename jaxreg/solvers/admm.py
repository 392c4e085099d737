"""ADMM on a quadratic plus a penalty, in every lane at once."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.flow import batch_max, several_turns
from jaxreg.core.lanes import lane_max, lane_sum
from jaxreg.core.linalg import epsilon
from jaxreg.core.tree import Array, Index, select
from jaxreg.solvers.base import State, StepSizes
from jaxreg.solvers.prox_newton import Iterate, Subproblem

_RELAXATION = 1.7
_STEPS_PER_REVIEW = 4
_STEPS_PER_INVERSE = 60  # after these, rho is chosen again
_MAX_RHO_CHANGE = 30.0
_MAX_RHO = 1e3
LEAST_RHO_POWER = 0.6  # of the machine epsilon: a smaller rho leaves the shifted Hessian too few digits
_RHO_ALONG_PATH = 0.7  # rho falls with lam, and the estimate is one block behind


class _Run(NamedTuple):
    at: Iterate
    done: Array
    steps: Array  # in each lane
    turn: Index


def admm(subproblem: Subproblem, state: State) -> tuple[Iterate, StepSizes, Array]:
    """Returns the iterate, the step sizes with a new rho, and each lane's steps.

    The best rho makes the subgradient and the coefficients go equally far in the method's own metric, so it is
    taken from how far each has just moved: along the path, or in this round.
    """
    datafit, hessian, penalty, start, goal, max_steps = subproblem
    hessian = hessian.for_inverting()
    metric = penalty.prox_metric(hessian.diagonal)
    least_rho = jnp.finfo(hessian.product_type).eps ** LEAST_RHO_POWER

    gradient = state.expected.gradient
    nearest = penalty.residual(start.coef, gradient, -gradient) - gradient
    dual = jnp.where((state.n_rounds == 0) | ~state.step_sizes.tuned, nearest, start.subgradient)
    rho = jnp.clip(rho_along_path(state, metric), least_rho, _MAX_RHO)
    shift = rho * metric
    inverse, step = hessian.shifted_inverse(shift), 1 / shift

    def steps_then_review(run: _Run) -> _Run:
        # Each solve is for the change since the review, which corrects the errors of a float32 inverse.
        def take_step(_: Array, both: tuple[Array, Array]) -> tuple[Array, Array]:
            coef, dual = both
            smooth = run.at.coef + inverse(shift * (coef - run.at.coef) - run.at.gradient - dual)
            point = coef + _RELAXATION * (smooth - coef) + step * dual
            coef = penalty.scaled_prox(point, step, coef)
            return coef, shift * (point - coef)

        coef, dual = lax.fori_loop(0, _STEPS_PER_REVIEW, take_step, (run.at.coef, run.at.subgradient))
        at = Iterate(coef, run.at.gradient + hessian(coef - run.at.coef), dual)
        done = run.done | ~(lane_max(at.kkt_residuals(penalty, hessian.scale)) > goal)
        steps = run.steps + np.int32(_STEPS_PER_REVIEW) * ~run.done
        return _Run(select(run.done, run.at, at), done, steps, run.turn + _STEPS_PER_REVIEW)

    done = lane_max(start.kkt_residuals(penalty, hessian.scale)) <= goal
    first = start._with(subgradient=jnp.where(done, start.subgradient, dual))
    limit = jnp.minimum(max_steps, _STEPS_PER_INVERSE)
    run = _Run(first, done, jnp.zeros(done.shape, np.int32), 0)

    def raises_model(at: Iterate) -> Array:
        change = lane_sum((start.gradient + at.gradient) * (at.coef - start.coef)) / 2
        return change + penalty.lane_value(at.coef) > (1 + 16 * epsilon(change)) * penalty.lane_value(start.coef)

    def unfinished(run: _Run) -> Array:
        wanted = run.turn < limit
        if not datafit.is_quadratic:  # the steps are not monotone, and a line search needs one that lowers the model
            wanted |= raises_model(run.at) & (run.turn < max_steps)
        return batch_max(~run.done & wanted)

    run = lax.while_loop(unfinished, several_turns(steps_then_review), run)

    seen = _balance(run.at.coef - first.coef, run.at.subgradient - first.subgradient, metric, ~run.done)
    factor = jnp.clip(jnp.where(jnp.isnan(seen), 1, jnp.sqrt(seen / rho)), 1 / _MAX_RHO_CHANGE, _MAX_RHO_CHANGE)
    return run.at, state.step_sizes._with(rho=rho * factor, tuned=np.True_), run.steps


def rho_along_path(state: State, metric: Array) -> Array:
    """The rho that suits the last change along the path, unless this solve has already tuned its own."""
    if state.forecast is None:
        return state.step_sizes.rho
    change = state.forecast.change
    rho = _RHO_ALONG_PATH * _balance(change.coef, change.gradient, metric, np.array(True))
    fresh = (state.n_rounds == 0) | ~state.step_sizes.tuned
    return jnp.where(fresh & (rho > 0) & (rho < jnp.inf), rho, state.step_sizes.rho)


def _balance(primal: Array, dual: Array, metric: Array, counted: Array) -> Array:
    """The length of a change in the subgradient over that of a change in the coefficients, for each training set."""
    primal_size, dual_size = (
        jnp.where(counted, lane_sum(squares), 0).sum(1, keepdims=True)
        for squares in (primal**2 * metric, dual**2 / metric)
    )
    return jnp.sqrt(dual_size / primal_size)
