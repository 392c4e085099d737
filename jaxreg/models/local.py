"""Loess and kernel regression."""

import math
from dataclasses import KW_ONLY
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxreg.core.failure import Status, status_where
from jaxreg.core.flow import each
from jaxreg.core.linalg import epsilon, inverse_order, log_spaced, safe_sqrt
from jaxreg.core.programs import compiled, frozen
from jaxreg.core.tree import Array, Converted, Index, Numeric, present
from jaxreg.data.convert import whole_number
from jaxreg.data.dataset import Dataset
from jaxreg.models.base import Model, option, setting
from jaxreg.models.problem import Cost, Plan, Problem, Settings, Solution
from jaxreg.models.smoother import SmootherProblem
from jaxreg.results.fit import Fit
from jaxreg.results.smooth import LocalFit
from jaxreg.smoothing.local import LocalSmoother
from jaxreg.smoothing.residuals import EXACT_DF_UP_TO, robust_weights
from jaxreg.smoothing.windows import KERNELS
from jaxreg.solvers.accuracy import Accuracy

_MOST_TERMS = 45
_MOST_SECONDS = 3600
_CHUNKS_HELD = 3  # by an accelerator's batch of blocks
_GAUSSIAN_RADIUS = 6  # standard deviations, within which a row is sure to count


class LocalModel(Model[LocalFit]):
    _: KW_ONLY
    degree: int = option(default=1)

    @property
    def window(self) -> Numeric:
        """The one number that sizes a window."""
        raise NotImplementedError

    @property
    def refits(self) -> int:
        return 0

    def smoother(self, X: Array, weights: Array, y: Array, window: Array, left_out: int = 0) -> LocalSmoother:
        raise NotImplementedError

    def terms(self, p: int) -> int:
        return math.comb(p + self.degree, p)

    def check(self, n: int, p: int) -> None:
        super().check(n, p)
        if not isinstance(self.degree, int | np.integer) or self.degree not in (0, 1, 2):
            raise ValueError(f"degree must be 0, 1 or 2; got {self.degree!r}")
        if self.terms(p) > _MOST_TERMS:
            raise ValueError(
                f"degree {self.degree} on the {p} columns of X has too many local terms; "
                "lower degree, or use fewer columns"
            )

    def method(self, plan: Plan) -> tuple[Any, ...]:
        return *super().method(plan), plan.n <= EXACT_DF_UP_TO

    def check_plan(self, plan: Plan) -> None:
        limit = _MOST_SECONDS * plan.device.operations_per_second
        if (plan.sets > 1 or self.refits) and self.cost(plan).operations > limit:
            raise ValueError(
                f"an exact local fit at each of {plan.n:,} rows would take hours; choose the window on a sample of "
                "the rows, use a smaller grid, or use jr.SmoothingSpline, whose time is linear in the rows"
            )

    def cost(self, plan: Plan) -> Cost:
        n, passes = plan.n, 1 + self.refits * plan.sets
        operations = 20 * self.terms(plan.p) * n * n * passes * plan.points * plan.targets
        blocks = (1 << 21) + plan.device.accelerator_schedule * _CHUNKS_HELD * plan.device.chunk_bytes / plan.itemsize
        cost = Cost(n, 3 * n, operations, 2 * n, blocks + 8 * n * self.terms(plan.p))
        return cost._replace(shares_work=False, batches_targets=n < 2000)

    def prepare(self, data: Dataset, plan: Plan) -> Any:
        order = jnp.argsort(data.X.dense()[:, 0])
        return data.training, order, inverse_order(order)

    def make_problem(self, prepared: Any, data: Dataset, accuracy: Accuracy, plan: Plan) -> Problem:
        return LocalProblem(self, data, accuracy, plan, *prepared)


class Loess(LocalModel):
    """At each point, a polynomial fitted with tricube weights to the nearest rows.

    It is R's `loess(surface="direct")`: exact at every point, with several predictors divided by their trimmed sd.
    `Loess(span, degree=1, robust=3)` is lowess.

    Args:
        span: The share of the rows in each window.
        degree: Of the polynomial: 0, 1 or 2.
        robust: The number of refits that give outliers less weight, by the bisquare function.

    References:
        Cleveland (1979), "Robust locally weighted regression and smoothing scatterplots".

    Examples:
        >>> x = np.linspace(0, 6, 100)
        >>> fit = jr.fit(jr.Loess(0.3), x, np.sin(x))
        >>> fit.predict([np.pi / 2]).round(2).tolist(), fit.interval(x).shape
        ([1.0], (100, 2))
    """

    span: float = setting(default=0.75, kw_only=False, open=True, fixed=True)
    _: KW_ONLY
    degree: int = option(default=2)
    robust: int = option(default=0)

    path_param = "span"

    @property
    def window(self) -> Numeric:
        return self.span

    @property
    def refits(self) -> int:
        return self.robust

    def leaves_out_cheaply(self, p: int) -> bool:
        return p == 1 and not self.robust

    def default_values(self, n: int, p: int, count: int | None) -> Array | int:
        return np.geomspace(1, min(max(4 * (self.terms(p) + 1) / n, 0.02), 0.9), count or 20)

    def check(self, n: int, p: int) -> None:
        super().check(n, p)
        whole_number(self.robust, "robust, the count of refits,", 0)
        if self.span * n + 1e-5 < 1:
            raise ValueError(f"span {self.span:g} of {n} rows is less than one row; raise span")

    def smoother(self, X: Array, weights: Array, y: Array, window: Array, left_out: int = 0) -> LocalSmoother:
        live = weights > 0
        count = live.sum() - left_out
        rows = count * window
        k = jnp.clip(jnp.floor(rows + jnp.maximum(1e-5, 2 * epsilon(rows) * rows)).astype(count.dtype), 1, count)
        divisor = _trimmed_sd(X, live) if X.shape[1] > 1 else jnp.ones(1, X.dtype)
        return LocalSmoother(X, weights, y, divisor, jnp.sqrt(jnp.maximum(window, 1)), k, "tricube", self.degree)


def _trimmed_sd(X: Array, live: Array) -> Array:
    """Without a tenth of the rows at each end; or with them, for a column that is constant in between."""
    count, position = live.sum(), jnp.arange(len(X))[:, None]
    ordered = jnp.sort(jnp.where(live[:, None], X, jnp.inf), 0)

    def sd(trim: Index) -> Array:
        kept, size = (position >= trim) & (position < count - trim), count - 2 * trim
        values = jnp.where(kept, ordered - ordered[trim], 0)
        return safe_sqrt((kept * (values - values.sum(0) / size) ** 2).sum(0) / jnp.maximum(size - 1, 1))

    trimmed, whole = sd(jnp.minimum(-(-count // 10), (count - 1) // 2)), sd(0)
    return jnp.where(trimmed > 0, trimmed, jnp.where(whole > 0, whole, 1))


class LocalRegression(LocalModel):
    """At each point, a polynomial fitted with weights that fall with Euclidean distance.

    Args:
        bandwidth: The sd of the Gaussian kernel, or the half-width of any other.
        degree: Of the polynomial: 0, 1 or 2.
        neighbors: In place of `bandwidth`: equal weights for so many nearest rows, and any that are tied with them.
        kernel: "gaussian", "uniform", "epanechnikov" or "tricube".

    References:
        Fan and Gijbels (1996), "Local Polynomial Modelling and Its Applications".

    Examples:
        >>> x = np.linspace(0, 6, 200)
        >>> cv = jr.cross_validate(jr.LocalRegression(), x, np.sin(x) + 0.3 * X[:, 0], folds="loo")
        >>> bool(0.1 < cv.best.model.bandwidth < 0.6), cv.fold_loss.shape
        (True, (200, 30))
    """

    bandwidth: Converted[Array | None] = setting(kw_only=False, open=True)
    neighbors: int | None = setting(low=1.0, fixed=True, whole=True)
    kernel: str = option(default="gaussian")

    path_param = "bandwidth"
    alternatives = ("neighbors",)
    ends_at_failure = True

    @property
    def window(self) -> Numeric:
        return present(self.bandwidth) if self.neighbors is None else self.neighbors

    def leaves_out_cheaply(self, p: int) -> bool:
        return True

    def default_values(self, n: int, p: int, count: int | None) -> Array | int:
        return int(count or 30)

    def check(self, n: int, p: int) -> None:
        super().check(n, p)
        if self.kernel not in KERNELS:
            raise ValueError(f"kernel must be one of {', '.join(map(repr, KERNELS))}; got {self.kernel!r}")
        if (self.neighbors or 0) > n:
            raise ValueError(f"neighbors cannot exceed the {n} rows of X; got {self.neighbors}")

    def smoother(self, X: Array, weights: Array, y: Array, window: Array, left_out: int = 0) -> LocalSmoother:
        one = jnp.ones(X.shape[1], X.dtype)
        if self.neighbors is None:
            return LocalSmoother(X, weights, y, one, window, None, self.kernel, self.degree)
        return LocalSmoother(X, weights, y, one, one[0], jnp.round(window).astype(np.int32), "nearest", self.degree)


class _Solved(Solution):
    window: Array
    robustness: Array | None


class LocalProblem(SmootherProblem):
    order: Array
    rank: Array

    def _smoother(self, fold: Index, window: Array) -> LocalSmoother:
        rows = self.data.X.dense()[self.order], self.weights(fold)[self.order], self.data.y_less_offset[self.order]
        return self.model.smoother(*rows, window, int(self.data.splits.row_by_row))

    def default_grid(self, model: Any, count: int) -> Array:
        """From windows that hold all rows, down to where the most isolated row still has a few neighbours.

        Gaussian weights have no edge, so on a skewed X they go on to where a typical row has a few.
        """
        X, live = frozen(self.data.X.dense()), self.data.weights > 0
        extent = X.max(0, where=live[:, None], initial=-jnp.inf) - X.min(0, where=live[:, None], initial=jnp.inf)
        top = safe_sqrt((extent**2).sum())
        few = frozen(self._smoother(-1, top))._with(k=jnp.int32(3 * model.terms(X.shape[1]) + 1), width=1)
        spacing = jnp.where(live, few.windows(X).width[:, 0], jnp.nan)
        isolated, typical = jnp.nanmax(spacing), jnp.nanmedian(spacing)
        top = jnp.where(top > 0, top, 1) * (1 if model.kernel == "gaussian" else 2)
        bottom = jnp.clip(
            isolated / _GAUSSIAN_RADIUS if model.kernel == "gaussian" else isolated, top / self.data.count, top / 2
        )
        if model.kernel == "gaussian":
            bottom = jnp.where((typical > 0) & (typical < bottom), typical / 2, bottom)
        return log_spaced(top, bottom, count)

    @compiled
    def solve(self, settings: Settings, start: Array | None) -> _Solved:
        def one(fold: Index, model: LocalModel) -> _Solved:
            smoother = self._smoother(fold, window := jnp.asarray(model.window, self.data.y_less_offset.dtype))
            robustness = robust_weights(smoother, model.refits)
            failed: Any = (
                smoother.k is not None and smoother.k > (smoother.weights > 0).sum() - self.data.splits.row_by_row
            )
            failed |= robustness is not None and jnp.isnan(robustness).any()
            return _Solved(status_where(failed, Status.UNREACHABLE), window, robustness)

        return self.in_each_lane(one, settings, each)  # one lane's blocks fill an accelerator

    def predict(self, solution: _Solved, fold: Index, rows: Array | None, own: Array | None = None) -> Array:
        def of_lane(lane: _Solved) -> Array:
            smoother = self._smoother(fold, lane.window)._with(robustness=lane.robustness)
            return smoother.at(self.data.X.rows(rows), own=own).value

        return each(of_lane, solution)

    def predict_left_out(self, solution: _Solved, settings: Settings) -> Array:
        return self.predict(solution, 0, None, self.rank)

    def summarise(self, solution: _Solved, settings: Settings) -> Fit:
        smoother, count = self._smoother(-1, solution.window[0]), len(solution.window)
        return LocalFit(
            **self.fit_fields(solution, settings),
            _y=jnp.tile(smoother.y, (count, 1)),
            eta_at_origin=jnp.full(count, self.data.y_origin.sum()),
            window=solution.window,
            _robustness=solution.robustness,
            _X=smoother.X,
            _weights=smoother.weights,
            _rank=self.rank,
        )
