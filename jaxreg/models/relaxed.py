"""The relaxed lasso."""

from typing import Any, Self, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.linalg import divide
from jaxreg.core.programs import compiled, fetched, forwarding, frozen
from jaxreg.core.tree import Array, Converted, namespace, present
from jaxreg.data.columns import Scaling
from jaxreg.models.base import setting
from jaxreg.models.iterative import PathProblem
from jaxreg.models.linear import Coefficients
from jaxreg.models.penalised import FactorModel
from jaxreg.models.problem import Cost, Plan, Problem, Settings, Solution, lanes
from jaxreg.penalties import L1
from jaxreg.results.linear import LinearFit
from jaxreg.solvers.path import Blocks, broadcast_lanes

_GAMMAS = (0.0, 0.25, 0.5, 0.75, 1.0)
_EXCLUDING_THRESHOLD = 10.0  # times the size of a gradient's terms, which no gradient reaches


class RelaxedLasso(FactorModel[LinearFit]):
    """`gamma` times the fit of `Lasso(lam)`, plus `1 - gamma` times the unpenalised fit on its active columns.

    Args:
        lam: The strength of the penalty, at least 0. Leave it out for a verb that sweeps it.
        family: The loss: a name such as "binomial", or one of `jr.families`.
        intercept: Whether to fit an intercept, which is never penalised.
        standardize: As in `Lasso`.
        penalty_factor: As in `Lasso`.
        gamma: From 0 to 1. If it is left out, a sweep tries 0, 0.25, 0.5, 0.75 and 1, all from one lasso path.

    References:
        Hastie, Tibshirani and Tibshirani (2020), "Best subset, forward stepwise or lasso?".

    Examples:
        >>> np.allclose(jr.fit(jr.RelaxedLasso(0.2, gamma=0.0), X, y).coef[:3], jr.fit(jr.OLS(), X[:, :3], y).coef)
        True
    """

    gamma: Converted[Array | None] = setting(high=1.0)

    penalty_type = L1
    selects_columns = True
    shares_path_with = ("gamma",)

    def check(self, n: int, p: int) -> None:
        super().check(n, p)
        if self.gamma is None:
            raise ValueError("RelaxedLasso needs a value of gamma here, from 0 to 1; path and cross_validate sweep it")

    def default_axes(self) -> dict[str, Array]:
        return {"gamma": np.array(_GAMMAS)} if self.gamma is None else {}

    def make_penalty(self, scaling: Scaling) -> L1:
        return L1(self.lam, factor=scaling.factors(self.penalty_factor))

    def keeps_folds(self, plan: Plan) -> bool:
        return True

    def cost(self, plan: Plan) -> Cost:
        cost = super().cost(plan)
        return cost._replace(per_lane=cost.per_lane * (2 + plan.repeats / 2), operations=2 * cost.operations)

    def path_problem(self) -> type[PathProblem]:
        return RelaxedProblem


class RelaxedProblem(PathProblem):
    """The unpenalised fit is a lasso too, with a factor of 0 for the active columns and a large one for the others.

    Both lassos take a factor for each lane, so that they share their programs.
    """

    def start_path(self) -> Any:
        return super().start_path(), super().start_path()

    def solve_path(self, settings: Settings, carry: Any) -> tuple[Coefficients, Any]:
        lam = {"lam": settings["lam"][:: self.plan.repeats]} if "lam" in settings else self._own_lam(settings)
        lasso, first = PathProblem.solve_path(self._as_lasso(lam), lam, carry[0])
        unpenalised, second = PathProblem.solve_path(self._on_active(lasso, lam), lam, carry[1])
        return self._blended(lasso, unpenalised, settings), (first, second)

    def solve(self, settings: Settings, start: Array | None) -> Coefficients:
        lam = {name: values for name, values in settings.items() if name == "lam"}
        lasso = PathProblem.solve(self, lam, start)
        return self._blended(lasso, PathProblem.solve(self._on_active(lasso, lam), lam, frozen(lasso.coef)), settings)

    def _own_lam(self, settings: Settings) -> Settings:
        lam = fetched(self.model.lam)
        return {"lam": namespace(lam).full(lanes(settings) // self.plan.repeats, lam)}

    def refit(self, settings: Settings, start: Array | None) -> tuple[Solution, Settings]:
        return Problem.refit(self, settings, start)

    def _blocks(self, settings: Settings) -> Blocks:
        blocks = super()._blocks(settings)
        factor = _by_block(present(cast(L1, self.solver_penalty).factor), self.plan.block_size)
        return blocks._with(settings=blocks.settings | {"factor": factor})

    @forwarding
    def _as_lasso(self, lam: Settings) -> Self:
        factor = cast(L1, self.solver_penalty).factor
        zeros = broadcast_lanes(self.null.point, lanes(lam)).coef * 0
        return self._with(solver_penalty=self.solver_penalty._with(factor=zeros + (1 if factor is None else factor)))

    @forwarding
    def _on_active(self, lasso: Coefficients, lam: Settings) -> Self:
        datafit, active = frozen(self.datafit), self.outputs_first(lasso.coef) != 0
        excluding = divide(_EXCLUDING_THRESHOLD * datafit.noise * datafit.scale, frozen(self.penalty(lam).lam))
        solved_for = active if self.duplicates is None else active & ~self.duplicates.is_copy
        return self._with(
            model=self.model._with(penalty_factor=jnp.where(active, 0, excluding)),
            solver_penalty=self.solver_penalty._with(factor=jnp.where(solved_for, 0, excluding)),
        )

    @compiled
    def _blended(self, lasso: Coefficients, unpenalised: Coefficients, settings: Settings) -> Coefficients:
        gamma = jnp.broadcast_to(settings.get("gamma", self.model.gamma), lanes(settings))
        repeats = len(gamma) // lasso.status.shape[1]
        lasso, unpenalised = jax.tree.map(lambda a: jnp.repeat(a, repeats, 1), (lasso, unpenalised))
        failed = (unpenalised.status > 0) & (gamma < 1)  # at 1 it is the lasso, whatever became of the other

        def blend(name: str) -> Array | None:
            if (shrunk := getattr(lasso, name)) is None:
                return None
            axes = (..., *[None] * (shrunk.ndim - 2))
            other = jnp.where(unpenalised.status[axes] > 0, shrunk, getattr(unpenalised, name))
            return gamma[axes] * shrunk + (1 - gamma[axes]) * other

        return lasso._with(
            **{name: blend(name) for name in ("coef", "eta_at_origin", "eta")},
            status=jnp.maximum(lasso.status, unpenalised.status * failed),
            kkt=jnp.maximum(present(lasso.kkt), jnp.where(gamma < 1, present(unpenalised.kkt), 0)),
            n_steps=present(lasso.n_steps) + present(unpenalised.n_steps),
        )


@compiled
def _by_block(values: Array, size: int) -> Array:
    """`(..., K, blocks * size, p)` as `(blocks, ..., K, size, p)`."""
    return jnp.moveaxis(values.reshape(*values.shape[:-2], -1, size, values.shape[-1]), -3, 0)
