"""What the models share that choose columns or directions for squared error."""

from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.failure import Status, status_where
from jaxreg.core.linalg import contract
from jaxreg.core.tree import Array, index
from jaxreg.data.columns import Columns
from jaxreg.data.dataset import Design, Target
from jaxreg.data.training import Training
from jaxreg.direct.triangular import with_rank
from jaxreg.models.base import Model, option
from jaxreg.models.linear import Coefficients, LinearProblem, make_datafit, squares_by_gram
from jaxreg.models.problem import Brief, Cost, Problem, Settings, Sizes, lanes
from jaxreg.penalties.chosen import Chosen
from jaxreg.solvers.datafit import Point
from jaxreg.solvers.implicit import implicit_diff


class LeastSquaresModel(Model):
    intercept: bool = option(default=True)

    always_gram: ClassVar[bool] = False
    needs_rank: ClassVar[bool] = True  # it reads dependence between columns off the Gram matrix

    def problem_type(self) -> type["LeastSquaresProblem"]:
        raise NotImplementedError

    def uses_gram(self, sizes: Sizes) -> bool:
        return self.always_gram or sizes.is_tall

    def cost(self, sizes: Sizes) -> Cost:
        n, p, short = sizes.n, sizes.p, min(sizes.n, sizes.p)
        held = 4 * p * (p if self.uses_gram(sizes) else short)
        return Cost(held, 3 * p, 2 * n * p * short + 10 * sizes.sets * sizes.targets * held * short, p, per_task=held)

    def factorise(self, columns: Columns, design: Design) -> Any:
        """Work on the columns alone, with a leading axis of training sets."""
        return None

    def prepare(self, design: Design, training: Training, brief: Brief) -> Any:
        columns = Columns.of(design.X, training, centred=self.intercept, gram=self.uses_gram(brief.sizes))
        if self.needs_rank and columns.gram is not None:
            columns = with_rank(columns, columns.resolution(design))
        return columns, self.factorise(columns, design)

    def pose(self, prepared: Any, design: Design, target: Target, brief: Brief) -> Problem:
        columns, factors = prepared
        datafit = make_datafit(columns, jnp.ones_like(columns.centre)[:, None], self.response, target)
        null = datafit.at(jnp.zeros_like(datafit.scale))
        return self.problem_type()(self, brief, design, target, columns, datafit, null, factors).worked_out()


class LeastSquaresProblem(LinearProblem):
    columns: Columns
    datafit: Any  # a GramDataFit or a RowDataFit, as the model chose
    null: Point
    factors: Any

    @property
    def products(self) -> Array:
        """Of each unit column with y, `(K, p)`."""
        return -self.null.gradient[:, 0]

    def worked_out(self) -> Self:
        """With the work that all points of the grid share added to `factors`."""
        return self

    def values(self, name: str, settings: Settings) -> Array:
        """A setting in each lane, `(B,)`."""
        return jnp.broadcast_to(settings.get(name, getattr(self.model, name)), (lanes(settings),))

    def last(self) -> Self:
        return self._with(
            columns=self.columns.last(),
            datafit=self.datafit.last(),
            null=index(self.null, np.s_[-1:]),
            factors=index(self.factors, np.s_[-1:]),
        )

    def deviance(self, solution: Coefficients) -> Array:
        return squares_by_gram(self, self.columns, self.datafit, solution)

    def on_chosen(self, unit: Array, mask: Array, lam: Array = 0.0, tilt: Array = 0.0) -> Array:
        """Coefficients that solve least squares on `mask`, with their derivatives."""
        level = lax.stop_gradient(self.null.intercept) + jnp.zeros_like(unit[..., :1])
        penalty = Chosen(jnp.asarray(lam, unit.dtype), mask, jnp.asarray(tilt, unit.dtype))
        return implicit_diff(self.datafit, penalty, Point(lax.stop_gradient(unit), None, level), jnp.ones_like(level))[
            0
        ]

    def coefficients(self, unit: Array, df: Array, status: Array = 0, **found: Array) -> Coefficients:
        """The solution, from coefficients `(K, B, p)` of the unit columns."""
        coef = unit * self.columns.inverse_scale[:, None]
        level = self.null.intercept[..., 0] - contract("kbp,kp->kb", coef, self.columns.centre)
        status = jnp.maximum(status, status_where(~jnp.isfinite(level + self.null.gradient.sum(-1)), Status.OVERFLOW))
        return Coefficients(status, coef, level, df + jnp.zeros_like(level), found=found)


def counts_up_to(low: int, high: int, count: int | None) -> Array:
    """Every whole number in a range, or about `count` of them, evenly spread."""
    return np.unique(np.linspace(low, max(low, high), count or max(high - low, 0) + 1).round().astype(np.int32))
