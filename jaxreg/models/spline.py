"""The cubic smoothing spline."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxreg.core.failure import Status, status_where
from jaxreg.core.flow import one_by_one
from jaxreg.core.linalg import epsilon, inverse_order
from jaxreg.core.programs import compiled, frozen
from jaxreg.core.roots import minimize_scalar, solve_increasing
from jaxreg.core.tree import Array, Converted, Index, present
from jaxreg.data.dataset import Dataset
from jaxreg.data.training import at_rows
from jaxreg.models.base import Model, option, setting
from jaxreg.models.problem import Cost, Plan, Problem, Settings, Solution
from jaxreg.models.smoother import SmootherProblem
from jaxreg.results.fit import Fit
from jaxreg.results.smooth import SplineFit
from jaxreg.smoothing.spline import Spline
from jaxreg.solvers.accuracy import Accuracy

_MOST_KNOTS = 2000
_ENTRIES_IN_FILTER, _ENTRIES_IN_SCAN = 24, 80  # for each row
_MOST_ROWS_FOR_FINE_SEARCH = 5128  # for the best lam. It is a size class, so the rows below it can be padded


class SmoothingSpline(Model[SplineFit]):
    """Minimise `mean(w * (y - f(x))**2) / 2 + lam / 2 * integral(f''**2)`, for one predictor x.

    The curve is straight beyond the data.

    Args:
        lam: The strength of the penalty.
        df: In place of `lam`, the trace that the smoother is to have.
        criterion: "gcv" or "loo". It chooses `lam` if neither of those two is given.
        knots: Inner knots, in place of a knot at every distinct x.

    References:
        Reinsch (1967), "Smoothing by spline functions".

    Examples:
        >>> x = np.linspace(0, 6, 100)
        >>> fit = jr.fit(jr.SmoothingSpline(df=12), x, np.sin(x))
        >>> fit.predict([np.pi / 2]).round(2).tolist(), fit.derivative([np.pi]).round(2).tolist()
        ([1.0], [-1.0])
    """

    lam: Converted[Array | None] = setting(kw_only=False)
    df: Converted[Array | None] = setting(low=2.0, simpler=-1)
    criterion: str = option(default="gcv")
    knots: Converted[Array | None] = setting(low=-np.inf, per="position")

    path_param = "lam"
    alternatives = ("df",)
    optional = True

    def check(self, n: int, p: int) -> None:
        super().check(n, p)
        if p != 1:
            raise ValueError(f"SmoothingSpline takes one predictor, and X has {p} columns; use Loess for several")
        if self.criterion not in ("gcv", "loo"):
            raise ValueError(f'criterion must be "gcv" or "loo"; got {self.criterion!r}')
        if self.knots is not None and not (np.ndim(self.knots) == 1 and 0 < len(self.knots) <= _MOST_KNOTS):
            raise ValueError(
                f"knots must list 1 to {_MOST_KNOTS} positions; leave it out for a knot at every x, at any size"
            )

    def leaves_out_by_leverage(self, weighted: bool) -> bool:
        return self.lam is not None and self.knots is None and not weighted

    def method(self, plan: Plan) -> tuple[Any, ...]:
        return *super().method(plan), plan.n <= _MOST_ROWS_FOR_FINE_SEARCH

    def cost(self, plan: Plan) -> Cost:
        width = 0 if self.knots is None else len(self.knots)
        operations = (5e3 + 4 * width**2) * plan.n * plan.sets * plan.points * plan.targets
        workspace = (
            _ENTRIES_IN_SCAN if plan.device.accelerator_schedule else _ENTRIES_IN_FILTER
        ) * plan.n + 6 * width**2
        cost = Cost(plan.n, 4 * plan.n, operations, 2 * plan.n, workspace)
        if plan.device.accelerator_schedule:  # it smooths all lanes at once
            cost = cost._replace(per_lane=cost.per_lane + workspace + 3 * width * plan.n)
        return cost._replace(shares_work=False, batches_targets=plan.n < 2000)

    def prepare(self, data: Dataset, plan: Plan) -> Any:
        return data.training, jnp.argsort(data.X.dense()[:, 0])

    def make_problem(self, prepared: Any, data: Dataset, accuracy: Accuracy, plan: Plan) -> Problem:
        return SplineProblem(self, data, accuracy, plan, *prepared)


class _Solved(Solution):
    lam: Array


class SplineProblem(SmootherProblem):
    order: Array

    def _rows(self, fold: Index) -> tuple[Array, Array, Array, Array | None]:
        high, low = self.data.origin[:, 0]
        knots = None if self.model.knots is None else self.model.knots - high - low
        return (
            self.data.X.dense()[self.order, 0],
            self.weights(fold)[self.order],
            self.data.y_less_offset[self.order],
            knots,
        )

    def default_grid(self, model: Any, count: int) -> Array:
        low, high = Spline.of(*self._rows(-1)).log_lam_range()
        return jnp.exp(jnp.linspace(high, low, count))

    @compiled
    def solve(self, settings: Settings, start: Array | None) -> _Solved:
        def one(fold: Index, model: SmoothingSpline) -> tuple[Array, Array]:
            spline = Spline.of(*self._rows(fold))
            (low, high), lam, missed = spline.log_lam_range(), model.lam, jnp.array(False)
            if model.df is not None:

                def shortfall(log_lam: Array) -> Array:
                    return jnp.log(present(model.df) / spline.criteria(jnp.exp(log_lam))["df"])

                guess = high - 4 * jnp.log(frozen(model.df))
                log_lam = solve_increasing(shortfall, guess, limits=(low - 40, high + 25), tolerance=16 * epsilon(low))
                lam, missed = jnp.exp(log_lam), ~(jnp.abs(shortfall(log_lam)) < 1e-3)
            elif lam is None:
                count = 48 if len(self.order) <= _MOST_ROWS_FOR_FINE_SEARCH else 14
                lam = jnp.exp(
                    minimize_scalar(
                        lambda log_lam: spline.criteria(jnp.exp(log_lam))[model.criterion], low, high + 5, count
                    )
                )
            return lam, status_where(missed | (spline.distinct < 2), Status.UNREACHABLE)

        lam, status = self.in_each_lane(one, settings, one_by_one)
        return _Solved(status, lam, found={"lam": lam} if self.model.lam is None else {})

    def predict(self, solution: _Solved, fold: Index, rows: Array | None) -> Array:
        spline, x = Spline.of(*self._rows(fold)), at_rows(self.data.X.dense()[:, 0], rows)
        return one_by_one(lambda lam: spline.curve(lam, x), solution.lam)

    def summarise(self, solution: _Solved, settings: Settings) -> Fit:
        x, weights, y, knots = rows = self._rows(-1)
        criteria, count = one_by_one(Spline.of(*rows).criteria, solution.lam), len(solution.lam)
        criteria["leverage"] = criteria["leverage"][:, inverse_order(self.order)]
        status = jnp.maximum(solution.status, status_where(~jnp.isfinite(criteria["deviance"]), Status.OVERFLOW))
        return SplineFit(
            **self.fit_fields(solution._with(status=status), settings),
            **criteria,
            lam=solution.lam,
            _y=jnp.tile(y, (count, 1)),
            eta_at_origin=jnp.full(count, self.data.y_origin.sum()),
            _x=x,
            _weights=weights,
            _knots=knots,
        )
