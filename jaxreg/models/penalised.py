"""Models that minimise `mean weighted loss + lam * penalty`: any family with any penalty."""

import dataclasses
from typing import Any, ClassVar

from jax import lax

from jaxreg.core.tree import Array
from jaxreg.data.columns import Columns, Scaling
from jaxreg.data.dataset import Design, Target
from jaxreg.data.duplicates import Duplicates
from jaxreg.data.training import Training
from jaxreg.families import Cox, Family, Gaussian, as_family
from jaxreg.models.base import Model, option, setting
from jaxreg.models.penalised_problem import PenalisedProblem, Prepared
from jaxreg.models.problem import Brief, Cost, Problem, Sizes
from jaxreg.penalties import L1
from jaxreg.penalties.base import Penalty
from jaxreg.solvers.choose import Schedule, Workload, choose_solver, workspace_entries
from jaxreg.solvers.datafit import LowPrecisionGram
from jaxreg.solvers.path import null_model
from jaxreg.solvers.row_datafit import LowPrecisionDesign


class PenalisedModel(Model):
    lam: Array | None = setting(kw_only=False)
    family: Any = dataclasses.field(default=as_family("gaussian"), kw_only=True)
    intercept: bool = option(default=True)
    standardize: bool = option(default=True)

    first = "lam"
    penalty_type: ClassVar[type[Penalty]]

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["family"] = as_family(self.family)

    @property
    def response(self) -> Family:
        return self.family

    def iterates(self, sizes: Sizes) -> bool:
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

    def problem_type(self) -> type[PenalisedProblem]:
        return PenalisedProblem

    def within_limits(self, coef: Array) -> Array:
        """Undo any rounding that carried a coefficient past a limit on its way to the caller's units."""
        return coef

    def uses_gram(self, sizes: Sizes) -> bool:
        reused = sizes.points * sizes.sets * sizes.targets > 1 or sizes.p <= 600
        return type(self.family) is Gaussian and sizes.is_tall and reused

    def workload(self, sizes: Sizes) -> Workload:
        form: Any = "sparse" if sizes.sparse else "dense" if sizes.is_dense else "integer"
        entries = sizes.x_bytes // (sizes.itemsize + 4) if sizes.sparse else sizes.n * sizes.p
        form, quadratic = "gram" if self.uses_gram(sizes) else form, type(self.family) is Gaussian
        return Workload(
            sizes.n, sizes.p, form, entries, quadratic, self.penalty_type, sizes.sets, self.has_limits, sizes.precise
        )

    def schedule(self, sizes: Sizes) -> Schedule:
        return choose_solver(self.workload(sizes), sizes.solver)

    def cost(self, sizes: Sizes) -> Cost:
        n, p, fits = sizes.n, sizes.p, sizes.sets * sizes.points * sizes.targets
        work, schedule = self.workload(sizes), self.schedule(sizes)
        matrices, block = workspace_entries(work, schedule.solver), schedule.block
        if work.form == "gram":
            return Cost(2.5 * p * p, 12 * p, 2 * n * p * p + 60 * fits * p * p, p, per_task=matrices, block=block)
        copies = min(sizes.x_bytes, 1 << 28) / sizes.itemsize * (8 if isinstance(self.family, Cox) else 2)
        operations, small = 30 * fits * work.entries, n * p < 1e5
        per_set, per_lane = 10 * p + 4 * n, 12 * p + 10 * n
        return Cost(
            per_set, per_lane, operations, p, copies, matrices, block=block, streams=True, batches_targets=small
        )

    def prepare(self, design: Design, training: Training, brief: Brief) -> Any:
        columns = Columns.of(design.X, training, centred=self.centres, gram=self.uses_gram(brief.sizes))
        frozen, fast = lax.stop_gradient(columns), None
        if self.schedule(brief.sizes).low_precision:
            fast = (LowPrecisionDesign if columns.gram is None else LowPrecisionGram).of(frozen)
        any_split_fits = self.penalty_type is L1 and not self.has_limits
        return Prepared(columns, fast, Duplicates.of(frozen) if any_split_fits else None)

    def pose(self, prepared: Any, design: Design, target: Target, brief: Brief) -> Problem:
        problem = self.problem_type().of(self, brief, design, target, prepared)
        free = self.may_leave_columns_free and (
            brief.sweeps or brief.accuracy.tol is not None or self.size_limit is not None
        )
        frozen = lax.stop_gradient(problem)
        datafit, penalty = frozen.datafit.full_precision(), frozen.penalty({})
        null = null_model(frozen.precise_solver(), datafit, penalty, brief.accuracy.max_steps, free)
        if prepared.duplicates is None:
            return problem._with(null=null)
        unit_factor = (1 if penalty.factor is None else penalty.factor) / datafit.scale  # type: ignore[attr-defined]
        duplicates = prepared.duplicates.interchangeable(
            unit_factor, null.point.gradient / datafit.scale, datafit.noise
        )
        return problem._with(null=null, duplicates=duplicates)


class FactorModel(PenalisedModel):
    """A penalty that is a sum over columns, with a factor for each, and a constrained form."""

    bound: Array | None = setting(simpler=-1)
    penalty_factor: Array | None = setting(per="column")

    rivals: ClassVar[tuple[str, ...]] = ("bound",)

    @property
    def may_leave_columns_free(self) -> bool:
        return self.penalty_factor is not None or (self.standardize and not self.centres)

    @property
    def size_limit(self) -> Array | None:
        return self.bound
