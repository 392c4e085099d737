"""A penalised objective that goes to a solver: at given values of `lam`, or under a bound."""

from typing import Any, Self, cast

import jax.numpy as jnp
import numpy as np

from jaxreg.core.lanes import LAST_SET
from jaxreg.core.linalg import divide, epsilon, log_spaced
from jaxreg.core.programs import compiled, frozen, in_python
from jaxreg.core.tree import Array, Node, index, present, to_host
from jaxreg.data.columns import Columns, Scaling
from jaxreg.data.dataset import Dataset
from jaxreg.data.duplicates import Duplicates
from jaxreg.direct.spectrum import Spectrum
from jaxreg.models.linear import Coefficients, make_datafit
from jaxreg.models.penalised_problem import PenalisedProblem, penalty_of
from jaxreg.models.problem import Plan, Solution, lanes
from jaxreg.penalties import L1
from jaxreg.penalties.base import TALL_END, WIDE_END, Penalty
from jaxreg.results.fit import Fit
from jaxreg.solvers.accuracy import Accuracy
from jaxreg.solvers.base import Solver, State
from jaxreg.solvers.choose import choose_solver
from jaxreg.solvers.datafit import DataFit, LowPrecisionGram, Point
from jaxreg.solvers.path import (
    Blocks,
    Objective,
    Settings,
    SolverResult,
    broadcast_lanes,
    cold_start,
    meet_bound,
    null_model,
)
from jaxreg.solvers.row_datafit import LowPrecisionDesign

_FACTOR_OF_COPY = 100.0  # times its original's, which keeps it out
_EXACT_KKT = 32 * np.finfo(np.float64).eps
_STEPS_TO_REFINE = 100  # that the sweep's solver gets for a refit, before the precise one is compiled


class Prepared(Node):
    columns: Columns
    fast: LowPrecisionGram | LowPrecisionDesign | None
    duplicates: Duplicates | None
    spectrum: Spectrum | None = None  # of all rows, for ridge's degrees of freedom


def _precise_solver(model: Any, plan: Plan, sets: int) -> Solver:
    return choose_solver(model.workload(plan)._replace(sets=sets, precise=True), plan.solver).solver


class IterativeProblem(PenalisedProblem):
    """The lasso fits as well with any split between duplicate columns, so the solver is given one of each."""

    null: SolverResult
    solver_penalty: Penalty  # it keeps those copies out
    duplicates: Duplicates | None
    spectrum: Spectrum | None

    @classmethod
    def of(cls, model: Any, prepared: Prepared, data: Dataset, accuracy: Accuracy, plan: Plan) -> Self:
        columns, duplicates = prepared.columns, prepared.duplicates
        datafit = make_datafit(columns, Scaling.of(columns, model.standardize).scale, model.family, data, prepared.fast)
        exact, penalty = frozen((datafit.full_precision(), penalty_of(model, columns)))
        needs_null = plan.sweeps or accuracy.tol is not None or model.size_limit is not None
        solver, free = _precise_solver(model, plan, len(exact.scale)), model.may_leave_columns_free and needs_null
        null = null_model(solver, exact, penalty, accuracy.max_steps, free)
        if duplicates is not None:
            given = cast(L1, penalty).factor
            factor = jnp.ones_like(exact.scale) * (1 if given is None else given)
            duplicates = duplicates.interchangeable(
                factor / exact.scale, null.point.gradient / exact.scale, exact.noise
            )
            penalty = penalty._with(factor=jnp.where(duplicates.is_copy, _FACTOR_OF_COPY * factor, factor))
        return cls(model, data, accuracy, plan, columns, datafit, null, penalty, duplicates, prepared.spectrum)

    def last(self) -> Self:
        fields = vars(self.solver_penalty).items()
        of_each_set = {name: value for name, value in fields if getattr(value, "ndim", 0) == 3}
        return self._with(
            columns=self.columns.last(),
            datafit=self.datafit.last().full_precision(),
            null=index(self.null, LAST_SET),
            solver_penalty=self.solver_penalty._with(**index(of_each_set, np.s_[-1:])),
            duplicates=index(self.duplicates, np.s_[-1:]),
        )

    def objective(self, solver: Solver, datafit: DataFit, accuracy: Accuracy) -> Objective:
        return frozen(Objective(solver, datafit, self.solver_penalty, self.null, accuracy, self.duplicates))

    def precise_objective(self) -> Objective:
        solver = _precise_solver(self.model, self.plan, len(self.datafit.scale))
        return self.objective(solver, self.datafit.full_precision(), self.accuracy._with(precise=np.True_))

    def start_at(self, penalty: Penalty, start: Array | None, lanes: int) -> Point:
        """From coefficients in the caller's units, or else from the null model."""
        if start is None:
            return broadcast_lanes(self.null.point, lanes)
        datafit, start, to_caller_units = frozen((self.datafit, self.outputs_first(start), self.to_caller_units))
        coef = divide(jnp.where(jnp.isfinite(start), start, 0), to_caller_units)
        return datafit.at(penalty.feasible(coef if self.duplicates is None else self.duplicates.gathered(coef)))

    def lambda_range(self, model: Any) -> tuple[Array, Array]:
        """The ends of the default grid, on the last training set."""
        last, model = frozen((self.last(), model))
        ratio = jnp.where(self.data.count < self.data.n_columns, WIDE_END, TALL_END)
        at, datafit = last.null.point, last.datafit
        metric = datafit.scale**2 * datafit.typical_curvature(at) * (last.columns.inverse_scale[:, None] > 0)
        top, bottom = penalty_of(model, last.columns).lambda_range(at.coef, at.gradient, metric, ratio)
        usable = (top > 0) & (top < jnp.inf) & (bottom > 0)
        top = jnp.where(usable | jnp.isnan(at.intercept.sum()), top, 1) * (1 + 16 * epsilon(top))
        return top, jnp.where(usable, bottom, ratio)

    def default_grid(self, model: Any, count: int) -> Array:
        return log_spaced(*self.lambda_range(model), count)

    def summarise(self, solution: Coefficients, settings: Settings) -> Fit:
        solution = solution._with(test_eta=None)
        return super().summarise(solution._with(df=self.model.df_of(self, solution, settings)), settings)


class PathProblem(IterativeProblem):
    """Minimise `loss + lam * penalty`."""

    def solve(self, settings: Settings, start: Array | None) -> Coefficients:
        objective = self.precise_objective().at(frozen(settings))
        state = self._init(objective, start, lanes(settings))
        return self._finish(objective, objective.solve(state), settings)

    @compiled
    def _init(self, objective: Objective, start: Array | None, lanes: int) -> State:
        return objective.init(self.start_at(objective.penalty, start, lanes))

    @compiled
    def _finish(self, objective: Objective, state: State, settings: Settings) -> Coefficients:
        return self.coefficients(objective.with_copies(objective.result(state)), settings)

    @compiled
    def _finish_path(self, solved: SolverResult, settings: Settings) -> Coefficients:
        if not self._keeps_test_rows_alone:
            return self.coefficients(solved, settings)
        last = self.last().coefficients(index(solved, LAST_SET), settings)
        test_eta = self.outputs_last(present(solved.point.fitted) + solved.point.intercept)
        return last._with(status=solved.status[..., 0], eta=None, test_eta=test_eta)

    @property
    def _keeps_test_rows_alone(self) -> bool:
        return not self.model.keeps_folds(self.plan) and self.data.splits.test_rows is not None

    def _sweep_objective(self) -> Objective:
        return self.objective(self.model.schedule(self.plan).solver, self.datafit, self.accuracy)

    def _blocks(self, settings: Settings) -> Blocks:
        blocks = {name: values.reshape(-1, self.plan.block_size) for name, values in frozen(settings).items()}
        count = np.int32(lanes(settings) // self.plan.block_size)
        keeps_fitted = self.model.workload(self.plan).keeps_fitted
        rows = None
        if self._keeps_test_rows_alone:  # padding, and the set of all rows, take any row
            test_rows = present(self.data.splits.test_rows)
            rows = test_rows[np.arange(len(self.datafit.scale)) % len(test_rows), None] % self.plan.n
        return Blocks(self._sweep_objective(), blocks, count, keeps_fitted, rows)

    def start_path(self) -> Any:
        return cold_start(self._sweep_objective()) if self.plan.chunk_points < self.plan.points else None

    def solve_path(self, settings: Settings, carry: Any) -> tuple[Coefficients, Any]:
        blocks = self._blocks(settings)
        path_state = blocks.solve(blocks.begin(carry))
        return self._finish_path(path_state.results, settings), path_state.learned

    def is_exact(self, fits: Any) -> bool:
        """Pivoting on least squares mostly leaves no more than rounding."""
        measured = in_python() and not self.model.schedule(self.plan).low_precision
        return measured and bool((fits.kkt <= _EXACT_KKT).all())

    def refit(self, settings: Settings, start: Array | None) -> tuple[Solution, Settings]:
        """On small data the sweep's programs serve again, since others would take far longer to compile than to run."""
        plan, wanted = self.plan, lanes(settings)
        if in_python() and self.model.schedule(plan).refines and plan.block_size >= wanted and not plan.is_grouped:
            repeated = np.minimum(np.arange(plan.chunk_points), wanted - 1)
            padded, blocks = index(settings, repeated), self._blocks(index(settings, repeated))
            max_steps = np.minimum(self.accuracy.max_steps, _STEPS_TO_REFINE)
            accuracy = Accuracy(self.accuracy.tol, max_steps, np.array(True))
            blocks = blocks._with(objective=blocks.objective._with(accuracy=accuracy), count=np.int32(1))
            path_state = blocks.begin(self.start_path())
            state = self._restart(blocks, path_state.state, present(start)[:, repeated[: plan.block_size]], wanted)
            solution = self._finish_path(blocks.solve(path_state._with(state=state)).results, padded)
            if not to_host(solution.status)[-1, :wanted].any():
                return solution, padded
        return super().refit(settings, start)

    @compiled
    def _restart(self, blocks: Blocks, state: State, start: Array, wanted: int) -> State:
        """The first block from `start`, with only the `wanted` lanes of the last training set left to solve."""
        objective, (sets, lanes, _) = blocks.at(np.int32(0)), state.done.shape
        point = self.start_at(objective.penalty, start, lanes)
        state = objective.init(point, forecast=state.forecast, factors=state.factors)
        others = (np.arange(sets)[:, None] < sets - 1) | (np.arange(lanes) >= wanted)
        return state._with(done=state.done | others[..., None], n_rounds=np.int32(1))


class BoundProblem(IterativeProblem):
    """Minimise the loss subject to `penalty <= bound`, by a search for the multiplier."""

    @compiled
    def solve(self, settings: Settings, start: Array | None) -> Coefficients:
        point = self.start_at(self.solver_penalty, start, lanes(settings))
        zero = jnp.zeros_like(present(point.norm))
        return self.search(settings, SolverResult.at(point)._with(kkt=zero, n_steps=zero.astype(np.int32)))

    def minimize(self, start: Point, **fields: Array) -> SolverResult:
        """With these values of the penalty's fields in each lane."""
        objective = self.precise_objective()
        objective = objective._with(penalty=objective.penalty._with(**frozen(fields)))
        return objective.result(objective.solve(objective.init(start)))

    def search(self, settings: Settings, begin: SolverResult) -> Coefficients:
        model, penalty = frozen((self.model_at(settings), self.penalty(settings)))
        swept = {name: getattr(penalty, name) for name in settings if name != "bound"}

        def solve_at(lam: Array, begin: SolverResult) -> tuple[Array, Array, SolverResult]:
            solved = self.minimize(begin.point, lam=lam, **swept)
            return penalty.size(solved.point.coef), solved.status, solved

        top = self.lambda_range(self.model)[0] + jnp.zeros_like(begin.lipschitz)
        lam, solved = meet_bound(solve_at, model.size_limit, top, begin)
        solved = self.precise_objective().with_copies(solved)
        return self.coefficients(solved, settings, lam=self.bound_multiplier(solved, settings, lam))
