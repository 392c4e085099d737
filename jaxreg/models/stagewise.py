"""Forward stagewise regression with a finite step."""

from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.linalg import inverse_order, largest
from jaxreg.core.programs import compiled, frozen
from jaxreg.core.tree import Array, Converted, Index
from jaxreg.data.columns import Gram
from jaxreg.models.base import setting
from jaxreg.models.least_squares import LeastSquaresModel, LeastSquaresProblem
from jaxreg.models.linear import Coefficients
from jaxreg.models.problem import Cost, Plan, Settings
from jaxreg.results.linear import LinearFit

_DEFAULT_STEP = 0.01  # of the largest simple regression coefficient
_USUAL_GAPS = 99  # between the points of the default grid
_GAP_PER_COLUMN, _FEW_COLUMNS = 5, 10  # its first gap is 5 steps for each of up to 10 columns


class Stagewise(LeastSquaresModel[LinearFit]):
    """Repeatedly move the standardised coefficient that is most correlated with the residual, by a small step.

    Args:
        n_steps: The number of steps. Leave it out for a verb that sweeps it.
        intercept: Whether to fit an intercept.
        step: In the units of y; by default a hundredth of the largest simple regression coefficient.

    References:
        Hastie, Taylor, Tibshirani and Walther (2007), "Forward stagewise regression and the monotone lasso".

    Examples:
        >>> fit = jr.fit(jr.Stagewise(20, step=0.05), X, y)
        >>> round(float(fit.coef[0] * X[:, 0].std()), 6), int(fit.df)
        (1.0, 1)
    """

    n_steps: int | None = setting(kw_only=False, simpler=-1, fixed=True, whole=True, high=1e7)
    step: Converted[Array | None] = setting(open=True, simpler=-1)

    path_param = "n_steps"
    selects_columns = True
    needs_rank = False
    pads_columns = True

    def default_values(self, n: int, p: int, count: int | None) -> Array | int:
        """Evenly spaced counts. With many columns the path is longer, so the gaps widen along it."""
        even = _USUAL_GAPS * _GAP_PER_COLUMN * min(max(p, 2), _FEW_COLUMNS)
        last = max(even, min(n, p) / _DEFAULT_STEP)
        power = 1 + np.log(last / even) / np.log(_USUAL_GAPS)
        return np.unique(np.round(last * np.linspace(0, 1, count or _USUAL_GAPS + 1) ** power).astype(np.int32))

    def cost(self, plan: Plan) -> Cost:
        return super().cost(plan)._replace(per_task=0, per_lane=3 * plan.p)

    def problem_type(self) -> type[LeastSquaresProblem]:
        return StagewiseProblem


class StagewiseProblem(LeastSquaresProblem):
    @compiled
    def solve(self, settings: Settings, start: Array | None) -> Coefficients:
        wanted = self.values("n_steps", settings)
        default = _DEFAULT_STEP * largest(self.products)
        step = default if self.model.step is None else settings.get("step", self.model.step) + jnp.zeros_like(default)

        def counts(gram: Gram, products: Array, step: Array) -> Array:
            """The net number of moves of each coefficient, after each wanted number of steps."""

            def move(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
                correlation, moves = state
                j = jnp.abs(correlation).argmax(-1)
                signs = jnp.where(jnp.arange(len(products)) == j[:, None], jnp.sign(correlation), 0)
                return correlation - (step * signs.sum(-1))[:, None] * jax.vmap(gram.column)(j), moves + signs

            def reach(state: tuple[Array, Any], lane: Index) -> tuple[tuple[Array, Any], Array]:
                walked = lax.fori_loop(state[0], wanted[lane], move, state[1])
                return (wanted[lane], walked), walked[1][lane % len(step)]

            correlation, order = jnp.tile(products, (len(step), 1)), jnp.argsort(wanted)
            start = jnp.zeros_like(wanted[0]), (correlation, jnp.zeros_like(correlation))
            return lax.scan(cast(Any, reach), start, order)[1][inverse_order(order)]

        fixed = frozen(self)
        moves = fixed.columns.grams().each(counts, fixed.products, frozen(step), light=True)
        return self.coefficients(moves * step[..., None], (moves != 0).sum(-1))
