"""MCP and SCAD."""

from typing import Any, cast

from jaxreg import penalties
from jaxreg.core.programs import compiled, fetched
from jaxreg.core.tree import Array, Converted
from jaxreg.data.columns import Scaling
from jaxreg.models.base import DEFAULT_POINTS, setting
from jaxreg.models.iterative import PathProblem
from jaxreg.models.linear import Coefficients
from jaxreg.models.penalised import FactorModel
from jaxreg.models.problem import Plan, Settings, Solution, of_last_set
from jaxreg.penalties.base import Penalty
from jaxreg.results.linear import LinearFit
from jaxreg.solvers.path import Blocks, Continuation


class ConcaveModel(FactorModel[LinearFit]):
    gamma: Converted[Array] = setting()

    selects_columns = True

    def make_penalty(self, scaling: Scaling) -> Penalty:
        return cast(Any, self.penalty_type)(self.lam, self.gamma, factor=scaling.factors(self.penalty_factor))

    def keeps_folds(self, plan: Plan) -> bool:
        return super().keeps_folds(plan) or not plan.sweeps

    def path_problem(self) -> type[PathProblem]:
        return ConcaveProblem


class MCP(ConcaveModel):
    """Minimise `mean weighted loss + sum(lam * t - t**2 / (2 * gamma))`, where t is `min(abs(b), gamma * lam)`.

    It selects as the lasso does, and leaves large coefficients unshrunk. The fit is the local minimum that the default
    path reaches from the largest `lam`.

    Args:
        lam: The strength of the penalty, at least 0. Leave it out for a verb that sweeps it.
        family: The loss: a name such as "binomial", or one of `jr.families`.
        intercept: Whether to fit an intercept, which is never penalised.
        standardize: Whether b refers to columns that are scaled to unit sd. Results are always in your own units.
        penalty_factor: `(p,)` or a dict by column name. It multiplies `lam`.
        gamma: Above 1. Coefficients beyond `gamma * lam` are not shrunk.

    References:
        Zhang (2010), "Nearly unbiased variable selection under minimax concave penalty".

    Examples:
        >>> np.allclose(jr.fit(jr.MCP(0.12), X, y).coef[:3], jr.fit(jr.OLS(), X[:, :3], y).coef)
        True
    """

    gamma: Converted[Array] = setting(default=3.0, low=1.0, open=True)

    penalty_type = penalties.MCP


class SCAD(ConcaveModel):
    """As `MCP`, for the penalty that is the lasso's up to `lam`, and whose slope then falls to 0 at `gamma * lam`.

    Args:
        lam: The strength of the penalty, at least 0. Leave it out for a verb that sweeps it.
        family: The loss: a name such as "binomial", or one of `jr.families`.
        intercept: Whether to fit an intercept, which is never penalised.
        standardize: Whether b refers to columns that are scaled to unit sd. Results are always in your own units.
        penalty_factor: `(p,)` or a dict by column name. It multiplies `lam`.
        gamma: Above 2. Coefficients beyond `gamma * lam` are not shrunk.

    References:
        Fan and Li (2001), "Variable selection via nonconcave penalized likelihood and its oracle properties".

    Examples:
        >>> np.flatnonzero(jr.fit(jr.SCAD(0.12), X, y).coef).tolist()
        [0, 1, 2]
    """

    gamma: Converted[Array] = setting(default=3.7, low=2.0, open=True)

    penalty_type = penalties.SCAD


class ConcaveProblem(PathProblem):
    """Every fit is reached through the points of the default grid that lie above it."""

    def _blocks(self, settings: Settings) -> Blocks:
        return super()._blocks(settings)._with(continuation=self._continuation())

    @compiled
    def _continuation(self) -> Continuation:
        top, bottom = self.lambda_range(self.model)
        return Continuation(top, bottom, DEFAULT_POINTS)

    def solve(self, settings: Settings, start: Array | None) -> Coefficients:
        blocks = self._blocks(settings or {"lam": fetched(self.model.lam).reshape(1)})
        return self._finish_path(blocks.solve(blocks.begin(None)).results, settings)

    def refit(self, settings: Settings, start: Array | None) -> tuple[Solution, Settings]:
        """The sweep has already chosen each local minimum."""
        return PathProblem.solve(of_last_set(self), settings, start), settings
