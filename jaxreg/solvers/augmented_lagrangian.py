"""The semismooth Newton augmented Lagrangian method on a quadratic plus a penalty, in every lane at once.

It is the proximal point method: each iteration adds `(x - anchor)**2 / (2 * step)` to the objective. With the Hessian
written as A'A, that problem has a smooth dual in one variable for each row of A, which Newton's method solves.
Li, Sun and Toh (2018), "On efficiently solving the subproblems of a level-set method for fused lasso problems".
"""

from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.flow import batch_max
from jaxreg.core.lanes import lane_max, lane_norm, lane_sum
from jaxreg.core.linalg import contract, divide, epsilon, times_rows, unfused
from jaxreg.core.tree import Array, Index, select
from jaxreg.solvers.admm import LEAST_RHO_POWER, rho_along_path
from jaxreg.solvers.base import State, StepSizes
from jaxreg.solvers.newton import conjugate_gradient
from jaxreg.solvers.prox_newton import Iterate, Subproblem

_STEPS_PER_ROUND = 100
_FIRST_SIGMA = 10.0  # the step on unit columns, in multiples of ADMM's
_SIGMA_GROWTH = 5.0  # each time the anchor moves
_FORCING = 1e-3  # the share of its residual that a Newton system is left with
_ARMIJO = 1e-4
_BACKTRACKS = 20
_SHORTEST_CUT, _LONGEST_CUT = 0.1, 0.5  # of a step that is refused


class _Dual(NamedTuple):
    variable: Array
    value: Array  # to be minimised
    gradient: Array
    point: Array  # the argument of the proximal map
    coef: Array


class _Run(NamedTuple):
    best: Iterate
    dual: _Dual
    anchor: Array
    sigma: Array
    done: Array
    steps: Array  # in each lane
    turn: Index


def augmented_lagrangian(subproblem: Subproblem, state: State) -> tuple[Iterate, StepSizes, Array]:
    """Returns the iterate, the step sizes and each lane's Newton steps."""
    _, hessian, penalty, start, goal, max_steps = subproblem
    hessian = hessian.first_lane()
    root, metric = hessian.root(), penalty.prox_metric(hessian.diagonal)
    largest_sigma = epsilon(root) ** -LEAST_RHO_POWER

    def evaluate(variable: Array, anchor: Array, sigma: Array, near: Array) -> _Dual:
        step, gradient = sigma / metric, start.gradient + contract("kbr,krm->kbm", variable, root)
        point = anchor - step * gradient
        coef = penalty.scaled_prox(point, step, near)
        change = coef - start.coef
        envelope = lane_sum(gradient * change + (coef - anchor) ** 2 / (2 * step)) + penalty.lane_value(coef)
        value = lane_sum(variable**2) / 2 - envelope
        return _Dual(variable, value, variable - times_rows(root, unfused(change)), point, coef)

    def newton_step(run: _Run) -> _Run:
        step = run.sigma / metric
        dual, linear = jax.linearize(lambda u: evaluate(u, run.anchor, run.sigma, run.dual.coef), run.dual.variable)
        # The matrix is the identity plus a term whose rank is the fit's df, so few steps solve with it.
        size = lane_norm(dual.gradient)
        target = jnp.where(run.done, 0, divide(-dual.gradient, size))
        direction = size * conjugate_gradient(lambda v: linear(v).gradient, target, 1, _FORCING, 2 * root.shape[1])[0]
        slope = lane_sum(direction * dual.gradient)
        rounding = 16 * epsilon(slope) * (jnp.abs(dual.value) + penalty.lane_value(dual.coef))

        def backtrack(search: tuple[_Dual, Array, Array, Array]) -> tuple[_Dual, Array, Array, Array]:
            best, length, searching, turn = search
            trial = evaluate(dual.variable + length * direction, run.anchor, run.sigma, best.coef)
            rise = trial.value - dual.value
            accepted = searching & (rise <= _ARMIJO * length * slope + rounding)
            cut = jnp.clip(divide(-length * slope, 2 * (rise - length * slope)), _SHORTEST_CUT, _LONGEST_CUT)
            return select(accepted, trial, best), length * cut, searching & ~accepted, turn + 1

        search = (dual, jnp.ones_like(slope), ~run.done, 0)
        dual, _, stuck, _ = lax.while_loop(lambda s: s[2].any() & (s[3] < _BACKTRACKS), cast(Any, backtrack), search)

        gradient = start.gradient + contract("kbr,krm->kbm", dual.variable - dual.gradient, root)
        at = Iterate(dual.coef, gradient, (dual.point - dual.coef) / step)
        kkt = lane_max(at.kkt_residuals(penalty, hessian.scale))
        # The anchor moves once it causes more of the KKT residual than the dual's error does.
        from_anchor = (run.anchor - dual.coef) / step
        from_dual = at.gradient + at.subgradient - from_anchor
        solved = lane_sum(from_dual**2 / metric) <= lane_sum(from_anchor**2 / metric)
        return _Run(
            best=select(run.done, run.best, at),
            dual=dual,
            anchor=jnp.where(solved, dual.coef, run.anchor),
            sigma=jnp.where(solved, jnp.minimum(run.sigma * _SIGMA_GROWTH, largest_sigma), run.sigma),
            done=run.done | stuck | ~(kkt > goal),
            steps=run.steps + ~run.done,
            turn=run.turn + 1,
        )

    done = lane_max(start.kkt_residuals(penalty, hessian.scale)) <= goal
    zero, variable = jnp.zeros(done.shape, root.dtype), jnp.zeros((*done.shape[:2], root.shape[1]), root.dtype)
    rho = rho_along_path(state, metric)
    sigma = jnp.minimum(_FIRST_SIGMA / rho, largest_sigma) + zero
    dual, limit = _Dual(variable, zero, variable, start.coef, start.coef), jnp.minimum(max_steps, _STEPS_PER_ROUND)
    run = _Run(start, dual, start.coef, sigma, done, zero.astype(np.int32), 0)
    run = lax.while_loop(lambda run: batch_max(~run.done & (run.turn < limit)), newton_step, run)
    return run.best, state.step_sizes._with(rho=rho), run.steps
