"""What the models share that choose columns or directions for squared error."""

from dataclasses import KW_ONLY
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np

from jaxreg.core.failure import Status, status_where
from jaxreg.core.linalg import contract
from jaxreg.core.programs import frozen
from jaxreg.core.tree import Array, Numeric, index
from jaxreg.data.columns import Columns
from jaxreg.data.dataset import Dataset
from jaxreg.direct.triangular import with_rank
from jaxreg.models.base import Model, option
from jaxreg.models.linear import Coefficients, LinearProblem, make_datafit, squares_by_gram
from jaxreg.models.problem import Cost, Plan, Problem, Settings, lanes
from jaxreg.penalties.chosen import Chosen
from jaxreg.results.fit import Fit
from jaxreg.solvers.accuracy import Accuracy
from jaxreg.solvers.datafit import Point
from jaxreg.solvers.implicit import implicit_diff


class LeastSquaresModel[FitType: Fit](Model[FitType]):
    _: KW_ONLY
    intercept: bool = option(default=True)

    always_gram: ClassVar[bool] = False
    needs_rank: ClassVar[bool] = True  # it reads dependence between columns off the Gram matrix

    def problem_type(self) -> type[LeastSquaresProblem]:
        raise NotImplementedError

    def uses_gram(self, plan: Plan) -> bool:
        return self.always_gram or plan.is_tall

    def cost(self, plan: Plan) -> Cost:
        n, p, short = plan.n, plan.p, min(plan.n, plan.p)
        held = 4 * p * (p if self.uses_gram(plan) else short)
        return Cost(held, 3 * p, 2 * n * p * short + 10 * plan.sets * plan.targets * held * short, p, per_task=held)

    def factorise(self, columns: Columns, data: Dataset) -> Any:
        """Work on the columns alone, with a leading axis of training sets."""
        return None

    def prepare(self, data: Dataset, plan: Plan) -> Any:
        columns = Columns.of(data.X, data.training, centred=self.intercept, gram=self.uses_gram(plan))
        if self.needs_rank and columns.gram is not None:
            columns = with_rank(columns, columns.resolution(data))
        return columns, self.factorise(columns, data)

    def make_problem(self, prepared: Any, data: Dataset, accuracy: Accuracy, plan: Plan) -> Problem:
        columns, factors = prepared
        datafit = make_datafit(columns, jnp.ones_like(columns.centre)[:, None], self.family, data)
        null = datafit.at(jnp.zeros_like(datafit.scale))
        return self.problem_type()(self, data, accuracy, plan, columns, datafit, null, factors).with_shared_work()


class LeastSquaresProblem(LinearProblem):
    null: Point
    factors: Any

    @property
    def products(self) -> Array:
        """Of each unit column with y, `(K, p)`."""
        return -self.null.gradient[:, 0]

    def with_shared_work(self) -> Self:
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

    def on_chosen(self, unit: Array, mask: Array, lam: Numeric = 0.0, price: Numeric = 0.0) -> Array:
        """Coefficients that solve least squares on `mask`, with their derivatives."""
        intercept = frozen(self.null.intercept) + jnp.zeros_like(unit[..., :1])
        penalty = Chosen(jnp.asarray(lam, unit.dtype), mask, jnp.asarray(price, unit.dtype))
        return implicit_diff(self.datafit, penalty, Point.of_answer(frozen(unit), intercept), jnp.ones_like(intercept))[
            0
        ]

    def coefficients(self, unit: Array, df: Numeric, status: Numeric = 0, **found: Array) -> Coefficients:
        """The solution, from coefficients `(K, B, p)` of the unit columns."""
        coef = unit * self.columns.inverse_scale[:, None]
        intercept = self.null.intercept[..., 0] - contract("kbp,kp->kb", coef, self.columns.centre)
        status = jnp.maximum(
            status, status_where(~jnp.isfinite(intercept + self.null.gradient.sum(-1)), Status.OVERFLOW)
        )
        return Coefficients(status, coef, intercept, df + jnp.zeros_like(intercept), found=found)


def counts_up_to(low: int, high: int, count: int | None) -> Array:
    """Every whole number in a range, or about `count` of them, evenly spread."""
    return np.unique(np.linspace(low, max(low, high), count or max(high - low, 0) + 1).round().astype(np.int32))
