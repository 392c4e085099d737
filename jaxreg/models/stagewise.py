"""Forward stagewise regression with a finite step."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxreg.core.linalg import largest
from jaxreg.core.tree import Array
from jaxreg.data.columns import Gram
from jaxreg.models.base import setting
from jaxreg.models.least_squares import LeastSquaresModel, LeastSquaresProblem, counts_up_to
from jaxreg.models.linear import Coefficients
from jaxreg.models.problem import Cost, Sizes

_DEFAULT_STEP = 0.01  # of the largest simple regression coefficient


class Stagewise(LeastSquaresModel):
    """`n_steps` times, move the standardised coefficient most correlated with the residual by `step`.

    `step` is in the units of y, and defaults to a hundredth of the largest simple regression coefficient.

    >>> fit = jr.fit(jr.Stagewise(20, step=0.05), X, y)
    >>> round(float(fit.coef[0] * X[:, 0].std()), 6), int(fit.df)
    (1.0, 1)
    """

    n_steps: int | None = setting(kw_only=False, simpler=-1, fixed=True, whole=True, high=1e7)
    step: Array | None = setting(open=True, simpler=-1)

    first = "n_steps"

    def default_values(self, n: int, p: int, count: int | None) -> Array | int:
        return counts_up_to(0, 99 * 5 * min(max(p, 2), 10), count or 100)

    def cost(self, sizes: Sizes) -> Cost:
        return super().cost(sizes)._replace(per_task=0, per_lane=3 * sizes.p)

    def problem_type(self) -> type[LeastSquaresProblem]:
        return StagewiseProblem


class StagewiseProblem(LeastSquaresProblem):
    def solve(self, settings: dict[str, Array], start: Array | None) -> Coefficients:
        wanted = self.values("n_steps", settings)
        default = _DEFAULT_STEP * largest(self.products)
        step = default if self.model.step is None else settings.get("step", self.model.step) + jnp.zeros_like(default)

        def counts(gram: Gram, products: Array, step: Array) -> Array:
            """The net number of moves of each coefficient, after each wanted number of steps."""

            def move(turn: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
                correlation, moves = state
                j = jnp.abs(correlation).argmax(-1)
                sign = jnp.sign(correlation[jnp.arange(len(j)), j])
                moves = moves.at[jnp.arange(len(wanted)), j].add(sign * (turn < wanted))
                return correlation - (step * sign)[:, None] * jax.vmap(gram.column)(j), moves

            start = (jnp.tile(products, (len(step), 1)), jnp.zeros((len(wanted), len(products)), products.dtype))
            return lax.fori_loop(0, wanted.max(), move, start)[1]

        frozen = lax.stop_gradient(self)
        moves = frozen.columns.grams().each(counts, frozen.products, lax.stop_gradient(step))
        return self.coefficients(moves * step[..., None], (moves != 0).sum(-1))
