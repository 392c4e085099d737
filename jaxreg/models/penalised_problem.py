"""A penalised model on K training sets: it poses the objective to a solver, and returns to the caller's units."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.flow import chunk_indices, if_any, scan
from jaxreg.core.lanes import lane_inner
from jaxreg.core.linalg import contract, divide, epsilon, log_spaced
from jaxreg.core.roots import follow_root
from jaxreg.core.tree import Array, Node, index
from jaxreg.data.columns import Columns, Scaling
from jaxreg.data.dataset import Design, Target
from jaxreg.data.duplicates import Duplicates
from jaxreg.models.linear import Coefficients, LinearProblem, make_datafit, squares_by_gram
from jaxreg.models.problem import Brief, Settings, lanes
from jaxreg.penalties.base import TALL_END, WIDE_END, Penalty
from jaxreg.solvers.base import Solver
from jaxreg.solvers.choose import choose_solver
from jaxreg.solvers.datafit import DataFit, LowPrecisionGram, Point
from jaxreg.solvers.implicit import implicit_diff
from jaxreg.solvers.path import SolverResult, WarmStart, broadcast_lanes, meet_bound, solve_to_accuracy
from jaxreg.solvers.row_datafit import LowPrecisionDesign

_FACTOR_OF_COPY = 100.0  # times its original's, which keeps it out


class Prepared(Node):
    columns: Columns
    fast: LowPrecisionGram | LowPrecisionDesign | None = None
    duplicates: Duplicates | None = None


class PenalisedProblem(LinearProblem):
    columns: Columns
    datafit: DataFit
    null: SolverResult | None = None
    duplicates: Duplicates | None = None

    @classmethod
    def of(cls, model: Any, brief: Brief, design: Design, target: Target, prepared: Prepared, **rest: Any) -> Self:
        columns = prepared.columns
        datafit = make_datafit(
            columns, Scaling.of(columns, model.standardize).scale, model.family, target, prepared.fast
        )
        return cls(model, brief, design, target, columns, datafit, **rest)

    @property
    def to_caller_units(self) -> Array:
        """0 for a constant column, unless the penalty may link its coefficient to others."""
        factors = self.datafit.scale * self.columns.inverse_scale[:, None]
        return jnp.where(factors > 0, factors, 1) if self.model.penalty_type.links else factors

    def sweep_solver(self) -> Solver:
        return self.model.schedule(self.brief.sizes).solver

    def precise_solver(self) -> Solver:
        work = self.model.workload(self.brief.sizes)._replace(sets=len(self.datafit.scale), precise=True)
        return choose_solver(work, self.brief.sizes.solver).solver

    def deviance(self, solution: Coefficients) -> Array:
        return squares_by_gram(self, self.columns, self.datafit, solution)

    def last(self) -> Self:
        return self._with(
            columns=self.columns.last(),
            datafit=self.datafit.last().full_precision(),
            null=index(self.null, np.s_[-1:]),
            duplicates=index(self.duplicates, np.s_[-1:]),
        )

    def at(self, settings: Settings) -> Any:
        return self.model._with(**{name: values[:, None] for name, values in settings.items()})

    def penalty(self, settings: Settings, **found: Array) -> Penalty:
        """The penalty at `settings`, each `(B,)`, and at settings that were `found` for each lane, `(K, B, 1)`."""
        model, columns = self.at(settings)._with(**found), self.columns
        lam = jnp.zeros((1, 1, 1), self.datafit.scale.dtype) + (0 if model.lam is None else model.lam)
        return model._with(lam=lam).make_penalty(Scaling.of(columns, model.standardize))

    def without_copies(self, penalty: Any) -> Penalty:
        """The lasso fits as well with any split between duplicate columns, so the solver is given one of each."""
        if self.duplicates is None:
            return penalty
        factor = (1 if penalty.factor is None else penalty.factor) * jnp.ones_like(self.datafit.scale)
        return penalty._with(factor=jnp.where(self.duplicates.is_copy, _FACTOR_OF_COPY * factor, factor))

    def with_copies(self, point: Point) -> Point:
        """Duplicates then share equally, so that no prediction depends on the order of the columns."""
        if self.duplicates is None:
            return point
        datafit, duplicates = lax.stop_gradient((self.datafit, self.duplicates))

        def shared() -> tuple[Array, Array | None]:
            coef = duplicates.shared(point.coef)
            return coef, None if point.fitted is None else datafit.fitted_at(point, coef)  # type: ignore[attr-defined]

        coef, fitted = if_any(duplicates.is_copy, shared, lambda: (point.coef, point.fitted))
        return point._with(coef=coef, fitted=fitted)

    def lambda_range(self, model: Any) -> tuple[Array, Array]:
        """The ends of the default grid, for a problem of one training set."""
        frozen = lax.stop_gradient(self._with(model=model))
        ratio = jnp.where(self.design.count < self.design.X.shape[1], WIDE_END, TALL_END)
        at, datafit = frozen.null.point, frozen.datafit.full_precision()
        metric = datafit.scale**2 * datafit.typical_curvature(at) * (frozen.columns.inverse_scale[:, None] > 0)
        top, bottom = frozen.penalty({}).lambda_range(at.coef, at.gradient, metric, ratio)
        usable = (top > 0) & (top < jnp.inf) & (bottom > 0)
        top = jnp.where(usable | jnp.isnan(at.intercept.sum()), top, 1) * (1 + 16 * epsilon(top))
        return top, jnp.where(usable, bottom, ratio)

    def default_grid(self, model: Any, count: int) -> Array:
        return log_spaced(*self.last().lambda_range(model), count)

    def begin(self) -> WarmStart | None:
        if self.model.size_limit is not None:
            return None
        frozen = lax.stop_gradient(self)
        return WarmStart.of(
            self.sweep_solver(), frozen.datafit, frozen.without_copies(frozen.penalty({})), frozen.null.point
        )

    def advance(self, settings: Settings, carry: WarmStart) -> tuple[Coefficients, WarmStart]:
        if self.model.size_limit is not None:
            return self.solve(settings, None), carry
        frozen, count, solver = lax.stop_gradient(self), lanes(settings), self.sweep_solver()

        def next_block(warm_start: WarmStart, block: Settings) -> tuple[WarmStart, SolverResult]:
            penalty, accuracy = frozen.without_copies(frozen.penalty(block)), frozen.brief.accuracy
            solved, warm_start = warm_start.follow(solver, frozen.datafit, penalty, frozen.null, accuracy)
            return warm_start, solved

        blocks = index(lax.stop_gradient(settings), chunk_indices(count, min(count, self.brief.block)))
        carry, solved = scan(next_block, carry, blocks)
        solved = jax.tree.map(lambda a: a.swapaxes(0, 1).reshape(a.shape[1], -1, a.shape[-1])[:, :count], solved)
        return self.finish(solved, settings), carry

    def solve(self, settings: Settings, start: Array | None) -> Coefficients:
        frozen, still = lax.stop_gradient((self, settings))
        begin = broadcast_lanes(frozen.null.point, lanes(settings))
        if start is not None:
            coef = divide(lax.stop_gradient(jnp.where(jnp.isfinite(start), start, 0)), frozen.to_caller_units)
            coef = coef if self.duplicates is None else self.duplicates.gathered(coef)
            begin = frozen.datafit.at(frozen.penalty(still).feasible(coef))
        if self.model.size_limit is None:
            return self.finish(frozen.minimize(frozen.penalty(still), begin), settings)
        return self.solve_bounded(settings, frozen.no_result(begin))

    def minimize(self, penalty: Penalty, begin: Point) -> SolverResult:
        datafit, accuracy = self.datafit.full_precision(), self.brief.accuracy._with(precise=True)
        return solve_to_accuracy(
            self.precise_solver(), datafit, self.without_copies(penalty), begin, self.null, accuracy
        )[0]

    def no_result(self, begin: Point) -> SolverResult:
        """A start, in the form of the results that a loop replaces it with."""
        zero = jnp.zeros_like(begin.intercept)
        return SolverResult.given(begin)._with(kkt=zero, n_steps=zero.astype(np.int32))

    def solve_bounded(self, settings: Settings, begin: SolverResult) -> Coefficients:
        frozen, still = lax.stop_gradient((self, settings))

        def solve_at(lam: Array, begin: SolverResult) -> tuple[Array, Array, SolverResult]:
            penalty = frozen.penalty(still, lam=lam)
            solved = frozen.minimize(penalty, begin.point)
            return penalty.size(solved.point.coef), solved.status, solved

        top = frozen.last().lambda_range(frozen.model)[0] + jnp.zeros_like(begin.lipschitz)
        lam, solved = meet_bound(solve_at, frozen.at(still).size_limit, top, begin)
        return self.finish(solved, settings, lam=self.bound_multiplier(solved, settings, lam))

    def bound_multiplier(self, solved: SolverResult, settings: Settings, lam: Array) -> Array:
        """`lam`, with the derivative that keeps the bound met."""

        def spare(lam: Array) -> Array:
            penalty = self.penalty(settings, lam=lam)
            coef = implicit_diff(self.datafit, penalty, self.with_copies(solved.point), solved.lipschitz)[0]
            return self.at(settings).size_limit - penalty.size(coef)

        return jnp.where(lam > 0, follow_root(spare, lam), 0)

    def finish(self, solved: SolverResult, settings: Settings, **found: Array) -> Coefficients:
        """A solution in the caller's units, with its derivatives."""
        penalty, to_caller_units = self.penalty(settings, **found), self.to_caller_units
        own, centred_level, fitted = implicit_diff(
            self.datafit, penalty, self.with_copies(solved.point), solved.lipschitz
        )
        coef = self.model.within_limits(own * to_caller_units)
        level = centred_level - lane_inner(coef, self.columns.centre[:, None])
        if not self.model.response.has_intercept:
            centred_level += contract("kbp,op->kb", coef, self.design.origin)[..., None] - level
            level = contract("kbp,op->kb", coef, self.design.origin)[..., None]
        df = penalty.df(jnp.where(to_caller_units > 0, own, 0)[-1])  # only all rows report it
        df, eta = jnp.broadcast_to(df, level.shape[:2]), None if fitted is None else fitted + centred_level
        status, level, n_steps, kkt, found = index(
            (solved.status, level, solved.n_steps, solved.kkt, found), np.s_[..., 0]
        )
        return Coefficients(status, coef, level, df, eta, n_steps, kkt, found=found)
