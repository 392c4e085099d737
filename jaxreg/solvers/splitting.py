"""Solvers that need only the penalty's proximal map, and so take any penalty."""

from typing import cast

import jax.numpy as jnp
import numpy as np

from jaxreg.core.flow import batch_max, if_any
from jaxreg.core.linalg import epsilon
from jaxreg.core.tree import Array, Index, Numeric, cast_to
from jaxreg.solvers.admm import admm
from jaxreg.solvers.augmented_lagrangian import augmented_lagrangian
from jaxreg.solvers.base import State, StepSizes
from jaxreg.solvers.fista import fista
from jaxreg.solvers.newton import newton_step
from jaxreg.solvers.prox_newton import Iterate, ProxNewton, Subproblem

_STEPS_PER_ROUND = 1000
_STEPS_BETWEEN_NEWTON_STEPS = 40  # for each round so far
_ROUGH_ROUNDS = 2  # in these the active set still changes, so a Newton step is not solved closely
# The share of its residual that a Newton system is left with: in those rounds, later, and later for least squares.
_ROUGH_FORCING, _MODEL_FORCING, _EXACT_MODEL_FORCING = 1e-3, 1e-4, 1e-7
_SAFETY = 0.3  # times the share that would just meet the tolerance


class Splitting(ProxNewton):
    """Its steps find the active set. A precise solve adds Newton steps there, which supply the last digits."""

    float32_steps: bool = False  # the steps run wholly in float32, which bounds the tolerance that they can reach
    preconditioned: bool = True  # in a sweep, they leave the few largest eigenvalues out of the step size

    def iterate(self, subproblem: Subproblem, state: State) -> tuple[Iterate, StepSizes, Array]:
        raise NotImplementedError

    def _fista(self, subproblem: Subproblem, state: State) -> tuple[Iterate, StepSizes, Array]:
        if not self.preconditioned:
            subproblem = subproblem._replace(datafit=subproblem.datafit._with(preconditioner=None))
        return fista(subproblem, state.step_sizes)

    def minimize(self, subproblem: Subproblem, state: State) -> tuple[Iterate, State, Array]:
        start, newton_steps, max_steps = subproblem.start, cast(Index, 0), jnp.asarray(_STEPS_PER_ROUND)
        if self.precise:
            start, newton_steps = _polished(subproblem, state)
            max_steps = jnp.minimum(max_steps, _STEPS_BETWEEN_NEWTON_STEPS * (state.n_rounds + 1))
        subproblem = subproblem._replace(start=start, max_steps=jnp.minimum(subproblem.max_steps, max_steps))
        arguments = cast_to((subproblem, state), np.float32) if self.float32_steps else (subproblem, state)
        answer, step_sizes, steps = cast_to(self.iterate(*arguments), state.kkt.dtype)
        return answer, state._with(step_sizes=step_sizes), steps + newton_steps


def _polished(subproblem: Subproblem, state: State) -> tuple[Iterate, Array]:
    datafit, hessian, penalty, start, _, _ = subproblem
    step = 1 / (state.step_sizes.lipschitz * hessian.strength * penalty.prox_metric(hessian.scale**2))
    enough = jnp.maximum(state.tolerance, epsilon(start.coef) * datafit.noise) / state.kkt
    forcing = _EXACT_MODEL_FORCING if datafit.is_quadratic else _MODEL_FORCING
    closest = jnp.where(state.n_rounds < _ROUGH_ROUNDS, _ROUGH_FORCING, forcing)
    wanted = ~state.done & (state.n_rounds > 0)
    return newton_step(hessian, penalty, start, step, jnp.maximum(_SAFETY * enough, closest), wanted)


class FISTA(Splitting):
    """Accelerated proximal gradient. Its steps are the cheapest, but their number grows with the condition number.

    Args:
        precise: Whether it must be able to reach the precision of the dtype. The verbs set this.
        stores_hessian: Whether the Hessian is held as a matrix. The verbs set this.
        hessian_cost: The rounds that a new Hessian is worth. The verbs set this.
        float32_steps: Whether the steps run in float32, which bounds the tolerance that they can reach.
        preconditioned: Whether a sweep's FISTA steps leave the few largest eigenvalues out of the step size.

    References:
        Beck and Teboulle (2009), "A fast iterative shrinkage-thresholding algorithm for linear inverse problems".

    Examples:
        >>> fit = jr.fit(jr.Lasso(0.1), X, y, solver=jr.solvers.FISTA())
        >>> int(fit.df), bool(fit.kkt < 1e-12)
        (3, True)
    """

    def iterate(self, subproblem: Subproblem, state: State) -> tuple[Iterate, StepSizes, Array]:
        return self._fista(subproblem, state)


class ADMM(Splitting):
    """The alternating direction method of multipliers, for a convex penalty.

    Each round inverts a shifted Hessian, so large eigenvalues do not slow it.

    Args:
        precise: Whether it must be able to reach the precision of the dtype. The verbs set this.
        stores_hessian: Whether the Hessian is held as a matrix. The verbs set this.
        hessian_cost: The rounds that a new Hessian is worth. The verbs set this.
        float32_steps: Whether the steps run in float32, which bounds the tolerance that they can reach.
        preconditioned: Whether a sweep's FISTA steps leave the few largest eigenvalues out of the step size.

    References:
        Boyd, Parikh, Chu, Peleato and Eckstein (2011), "Distributed optimization and statistical learning via the
        alternating direction method of multipliers".

    Examples:
        >>> fit = jr.fit(jr.FusedLasso(0.1), X, y, solver=jr.solvers.ADMM())
        >>> bool(fit.kkt < 1e-12)
        True
    """

    def shares_hessian(self, state: State) -> Numeric:
        return True

    def iterate(self, subproblem: Subproblem, state: State) -> tuple[Iterate, StepSizes, Array]:
        return admm(subproblem, state)


class Hybrid(Splitting):
    """`FISTA` until it proves slow, and then `ADMM` for the rest of the path.

    Args:
        precise: Whether it must be able to reach the precision of the dtype. The verbs set this.
        stores_hessian: Whether the Hessian is held as a matrix. The verbs set this.
        hessian_cost: The rounds that a new Hessian is worth. The verbs set this.
        float32_steps: Whether the steps run in float32, which bounds the tolerance that they can reach.
        preconditioned: Whether a sweep's FISTA steps leave the few largest eigenvalues out of the step size.
        patience: The steps of FISTA in one round that count as slow: about what ADMM would have cost.
        second_order: Whether semismooth Newton steps take the place of ADMM, which suits wide dense data.

    Examples:
        >>> fit = jr.fit(jr.ElasticNet(0.1), X, y, solver=jr.solvers.Hybrid(patience=20))
        >>> bool(fit.kkt < 1e-12)
        True
    """

    patience: int = 40
    second_order: bool = False  # for wide dense data: semismooth Newton steps take the place of ADMM

    def shares_hessian(self, state: State) -> Numeric:
        return batch_max(state.step_sizes.ill_conditioned)

    def iterate(self, subproblem: Subproblem, state: State) -> tuple[Iterate, StepSizes, Array]:
        convex = subproblem.penalty.is_convex

        def by_fista() -> tuple[Iterate, StepSizes, Array]:
            patience = jnp.where(jnp.all(convex), self.patience, _STEPS_PER_ROUND)
            limited = subproblem._replace(max_steps=jnp.minimum(subproblem.max_steps, patience))
            answer, step_sizes, steps = self._fista(limited, state)
            return answer, step_sizes._with(ill_conditioned=steps.max() >= self.patience), steps

        slow = batch_max(state.step_sizes.ill_conditioned) & ~batch_max(jnp.logical_not(convex))
        method = augmented_lagrangian if self.second_order else admm
        return if_any(slow, lambda: method(subproblem, state), by_fista)
