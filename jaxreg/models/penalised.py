"""Models that minimise `mean weighted loss + lam * penalty`: any family with any penalty."""

import dataclasses
from typing import Any, ClassVar

from jaxreg.core.csr import entries_for_product
from jaxreg.core.programs import frozen
from jaxreg.core.tree import Array, Converted
from jaxreg.data.columns import Columns, Scaling
from jaxreg.data.dataset import Dataset
from jaxreg.data.duplicates import Duplicates
from jaxreg.families import as_family
from jaxreg.models.base import Model, option, setting
from jaxreg.models.iterative import BoundProblem, IterativeProblem, PathProblem, Prepared
from jaxreg.models.linear import Coefficients
from jaxreg.models.problem import Cost, Plan, Problem, Settings
from jaxreg.penalties import L1
from jaxreg.penalties.base import Penalty
from jaxreg.results.fit import Fit
from jaxreg.solvers.accuracy import Accuracy
from jaxreg.solvers.active_set import ActiveSet
from jaxreg.solvers.choose import Schedule, Workload, choose_solver, workspace_entries
from jaxreg.solvers.datafit import LowPrecisionGram
from jaxreg.solvers.row_datafit import LowPrecisionDesign


class PenalisedModel[FitType: Fit](Model[FitType]):
    lam: Converted[Array | None] = setting(kw_only=False)
    family: Any = dataclasses.field(default=as_family("gaussian"), kw_only=True)
    intercept: bool = option(default=True)
    standardize: bool = option(default=True)

    path_param = "lam"
    penalty_type: ClassVar[type[Penalty]]

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["family"] = as_family(self.family)

    def iterates(self, plan: Plan) -> bool:
        return True

    def make_penalty(self, scaling: Scaling) -> Penalty:
        """The penalty, for settings that broadcast against `(K, B, 1)`."""
        raise NotImplementedError

    @property
    def may_leave_columns_free(self) -> bool:
        """Whether the fit at an infinite lam can be other than 0."""
        return False

    @property
    def has_limits(self) -> bool:
        return False

    @property
    def size_limit(self) -> Array | None:
        """The constrained form's bound on `Penalty.size`."""
        return None

    def path_problem(self) -> type[PathProblem]:
        return PathProblem

    def bound_problem(self) -> type[BoundProblem]:
        return BoundProblem

    def df_of(self, problem: IterativeProblem, solution: Coefficients, settings: Settings) -> Array:
        """The degrees of freedom of the fits on all rows."""
        return solution.df

    def within_limits(self, coef: Array) -> Array:
        """Undo any rounding that carried a coefficient past a limit on its way to the caller's units."""
        return coef

    def uses_gram(self, plan: Plan) -> bool:
        reused = plan.points * plan.sets * plan.targets > 1 or plan.p <= 600
        return self.family.is_least_squares and plan.is_tall and reused

    def workload(self, plan: Plan) -> Workload:
        form: Any = "sparse" if plan.sparse else "dense" if plan.is_dense else "integer"
        entries = plan.x_bytes // (plan.itemsize + 4) if plan.sparse else plan.n * plan.p
        form, quadratic = "gram" if self.uses_gram(plan) else form, self.family.is_least_squares
        return Workload(
            plan.n,
            plan.p,
            form,
            entries,
            quadratic,
            self.penalty_type,
            plan.sets,
            self.has_limits,
            plan.precise,
            plan.first_try,
            plan.outputs,
            plan.device,
        )

    def schedule(self, plan: Plan) -> Schedule:
        return choose_solver(self.workload(plan), plan.solver)

    def keeps_folds(self, plan: Plan) -> bool:
        """Folds that predict by their fitted values need coefficients only for a derivative, or to undo centring."""
        return not self.workload(plan).keeps_fitted or plan.traced or self.family.shift_invariant

    def method(self, plan: Plan) -> tuple[Any, ...]:
        work = self.workload(plan)
        sweep, refit = self.schedule(plan), choose_solver(work._replace(sets=1, precise=True), plan.solver)
        return *super().method(plan), work.is_wide, sweep.low_precision, *map(type, sweep.solvers + refit.solvers)

    def cost(self, plan: Plan) -> Cost:
        n, p, fits = plan.n, plan.p, plan.sets * plan.points * plan.targets * plan.outputs
        work, schedule = self.workload(plan), self.schedule(plan)
        solver: dict[str, Any] = {"per_task": workspace_entries(work, schedule.solver), "block": schedule.block}
        if work.form == "gram":
            products = 3 if isinstance(schedule.solver.method, ActiveSet) else 60  # with the Gram matrix, for each fit
            operations: float = n * p * (p + plan.points * plan.targets) + products * fits * p * p
            size = p * plan.outputs
            return Cost(2.5 * p * p, 3 * size, operations, size, per_solve=12 * size, **solver)
        copies = min(plan.x_bytes, 1 << 28) / plan.itemsize * (2 if self.family.separable else 8)
        stores_hessian = not work.quadratic and getattr(schedule.solver.method, "stores_hessian", False)
        operations = 30 * fits * (work.entries + 20 * (n + p)) + stores_hessian * fits * n * p * p * plan.outputs / 2
        n, p = n * plan.outputs, p * plan.outputs
        per_lane = 3 * (p + n * work.keeps_fitted) / (1 if self.keeps_folds(plan) else plan.sets)
        if plan.sparse and plan.device.accelerator_schedule:
            copies += max(entries_for_product(work.entries, plan.n, plan.p), plan.device.chunk_bytes / plan.itemsize)
        cost = Cost(10 * p + 4 * n, per_lane, operations, p, copies, per_solve=12 * p + 10 * n, **solver)
        return cost._replace(batches_targets=n * p < 1e5)

    def prepare(self, data: Dataset, plan: Plan) -> Any:
        columns = Columns.of(data.X, data.training, centred=self.centres, gram=self.uses_gram(plan))
        fixed, fast = frozen(columns), None
        if (schedule := self.schedule(plan)).low_precision:
            fast = (LowPrecisionDesign if columns.gram is None else LowPrecisionGram).of(fixed)
            fast = fast if schedule.preconditioned else fast._with(preconditioner=None)
        any_split_fits = self.penalty_type is L1 and not (self.has_limits or self.family.has_outputs)
        return Prepared(columns, fast, Duplicates.of(fixed) if any_split_fits else None)

    def make_problem(self, prepared: Any, data: Dataset, accuracy: Accuracy, plan: Plan) -> Problem:
        problem_type = self.path_problem() if self.size_limit is None else self.bound_problem()
        return problem_type.of(self, prepared, data, accuracy, plan)


class FactorModel[FitType: Fit](PenalisedModel[FitType]):
    """A penalty that is a sum over columns, with a factor for each."""

    penalty_factor: Converted[Array | None] = setting(per="column")

    pads_columns = True

    @property
    def may_leave_columns_free(self) -> bool:
        return self.penalty_factor is not None or (self.standardize and not self.centres)


class BoundModel[FitType: Fit](FactorModel[FitType]):
    """Such a penalty with a constrained form."""

    bound: Converted[Array | None] = setting(simpler=-1)

    alternatives: ClassVar[tuple[str, ...]] = ("bound",)

    @property
    def size_limit(self) -> Array | None:
        return self.bound
