"""Models that minimise `mean weighted loss + lam * penalty`: any family with any penalty."""

import dataclasses
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.device import comfortable_bytes, on_cpu
from jaxreg.core.flow import chunk_indices, scan
from jaxreg.core.linalg import contract, divide, epsilon, log_spaced
from jaxreg.core.roots import follow_root
from jaxreg.core.tree import Array, Node, index
from jaxreg.data.columns import Columns, Scaling
from jaxreg.data.dataset import Design, Target
from jaxreg.data.training import Training
from jaxreg.families import Cox, Family, Gaussian, as_family
from jaxreg.models.base import Model, option, setting
from jaxreg.models.linear import Coefficients, LinearProblem, squares_by_gram
from jaxreg.models.problem import Brief, Cost, Problem, Settings, Sizes, lanes
from jaxreg.penalties.base import TALL_END, WIDE_END, Penalty
from jaxreg.solvers import continuation
from jaxreg.solvers.continuation import WarmStart
from jaxreg.solvers.datafit import DataFit, GramDataFit
from jaxreg.solvers.implicit import implicit_diff
from jaxreg.solvers.low_precision import LowPrecisionDesign
from jaxreg.solvers.prox_newton import Solved, prox_newton
from jaxreg.solvers.row_datafit import RowDataFit


class Prepared(Node):
    columns: Columns
    steps: LowPrecisionDesign


class PenalisedModel(Model):
    lam: Array | None = setting(kw_only=False)
    family: Any = dataclasses.field(default=as_family("gaussian"), kw_only=True)
    intercept: bool = option(default=True)
    standardize: bool = option(default=True)

    first = "lam"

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
    def size_limit(self) -> Array | None:
        """The constrained form's bound on `Penalty.size`."""
        return None

    def problem_type(self) -> type["PenalisedProblem"]:
        return PenalisedProblem

    def within_limits(self, coef: Array) -> Array:
        """Undo any rounding that carried a coefficient past a limit on its way to the caller's units."""
        return coef

    def uses_gram(self, sizes: Sizes) -> bool:
        reused = sizes.points * sizes.sets * sizes.targets > 1 or sizes.p <= 600
        return type(self.family) is Gaussian and sizes.is_tall and reused

    def pools_hessian(self, sizes: Sizes) -> bool:
        """Whether steps on one p x p matrix, shared by all lanes, cost far less than steps on the rows."""
        n, p = sizes.n, sizes.p
        return type(self.family) is not Gaussian and sizes.is_dense and 4 * p <= n and n * p >= 1e5 and p <= 2000

    def cost(self, sizes: Sizes) -> Cost:
        n, p, fits = sizes.n, sizes.p, sizes.sets * sizes.points * sizes.targets
        # Wider blocks make larger products but start further from their answers. Accelerators want the former.
        wider = 1 if on_cpu() else 5
        if self.uses_gram(sizes):
            block = min(max(p // 100, 3), 10) * wider
            return Cost(3.5 * p * p, 12 * p, 2 * n * p * p + 60 * fits * p * p, p, block=block)
        cost = Cost(10 * p + 4 * n, 14 * p + 8 * n, 30 * fits * n * p, p, streams=True, batches_targets=n * p < 1e5)
        if not sizes.sparse:
            held = min(sizes.x_bytes, 1 << 28) / sizes.itemsize
            pooling = self.pools_hessian(sizes) * n * p * (8 if isinstance(self.family, Cox) else 0.5)
            return cost._replace(shared=held + pooling, block=3 * wider)
        # The solver's vectors can outweigh a sparse X many times over, and more lanes hardly speed its products.
        room = max(sizes.x_bytes, comfortable_bytes()) / sizes.itemsize
        sets = min(max(int(room // (cost.per_set + wider * cost.per_lane)), 1), cost.sets)
        return cost._replace(operations=30 * fits * sizes.x_bytes, sets=sets, block=wider)

    def prepare(self, design: Design, training: Training, brief: Brief) -> Any:
        columns = Columns.of(design.X, training, centred=self.centres, gram=self.uses_gram(brief.sizes))
        return Prepared(columns, LowPrecisionDesign.of(lax.stop_gradient(columns), single=not brief.accuracy.precise))

    def pose(self, prepared: Any, design: Design, target: Target, brief: Brief) -> Problem:
        problem = self.problem_type().of(self, brief, design, target, prepared)
        fit_free = self.may_leave_columns_free and (
            brief.sweeps or brief.accuracy.tol is not None or self.size_limit is not None
        )
        frozen = lax.stop_gradient(problem)
        return problem._with(null=continuation.null_model(frozen.loss, frozen.penalty({}), brief.accuracy, fit_free))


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


class PenalisedProblem(LinearProblem):
    loss: DataFit
    null: Solved | None = None

    @classmethod
    def of(
        cls, model: PenalisedModel, brief: Brief, design: Design, target: Target, prepared: Prepared, **rest: Any
    ) -> Self:
        columns = prepared.columns
        scale = Scaling.of(columns, model.standardize).scale
        problem = cls(model, brief, design, target, None, **rest)  # type: ignore[arg-type]
        if columns.gram is not None:
            return problem._with(loss=GramDataFit.of(columns, scale, prepared.steps, problem.response))
        pools = model.pools_hessian(brief.sizes)
        return problem._with(loss=RowDataFit.of(columns, scale, prepared.steps, model.family, target, pools))

    def deviance(self, solution: Coefficients) -> Array:
        return squares_by_gram(self, self.loss, solution)

    def last(self) -> Self:
        return self._with(loss=self.loss.last(), null=index(self.null, np.s_[-1:]))

    def at(self, settings: Settings) -> Any:
        return self.model._with(**{name: values[:, None] for name, values in settings.items()})

    def penalty(self, settings: Settings, **found: Array) -> Penalty:
        """The penalty at `settings`, each `(B,)`, and at settings that were `found` for each lane, `(K, B, 1)`."""
        model, columns = self.at(settings)._with(**found), self.loss.columns
        lam = jnp.zeros((1, 1, 1), self.loss.scale.dtype) + (0 if model.lam is None else model.lam)
        return model._with(lam=lam).make_penalty(Scaling.of(columns, model.standardize))

    def lambda_range(self, model: PenalisedModel) -> tuple[Array, Array]:
        """The ends of the default grid, for a problem of one training set."""
        frozen = lax.stop_gradient(self._with(model=model))
        ratio = jnp.where(self.design.count < self.design.X.shape[1], WIDE_END, TALL_END)
        at, loss = frozen.null.point, frozen.loss
        metric = loss.scale**2 * loss.around(at, precise=True).strength * (loss.to_caller_units > 0)
        top, bottom = frozen.penalty({}).lambda_range(at.coef, at.gradient, metric, ratio)
        usable = (top > 0) & (top < jnp.inf) & (bottom > 0)
        top = jnp.where(usable | jnp.isnan(at.intercept.sum()), top, 1) * (1 + 16 * epsilon(top))
        return top, jnp.where(usable, bottom, ratio)

    def default_grid(self, model: Any, count: int) -> Array:
        return log_spaced(*self.last().lambda_range(model), count)

    def begin(self) -> WarmStart:
        return WarmStart.of(self.null)

    def advance(self, settings: Settings, carry: WarmStart) -> tuple[Coefficients, WarmStart]:
        if self.model.size_limit is not None:
            return self.solve(settings, None), carry
        frozen, count = lax.stop_gradient(self), lanes(settings)

        def next_block(warm_start: WarmStart, block: Settings) -> tuple[WarmStart, Solved]:
            solved, warm_start = warm_start.follow(
                frozen.loss, frozen.penalty(block), frozen.null, frozen.brief.accuracy
            )
            return warm_start, solved

        blocks = index(lax.stop_gradient(settings), chunk_indices(count, min(count, self.brief.block)))
        carry, solved = scan(next_block, carry, blocks)
        solved = jax.tree.map(lambda a: a.swapaxes(0, 1).reshape(a.shape[1], -1, a.shape[-1])[:, :count], solved)
        return self.finish(solved, settings), carry

    def solve(self, settings: Settings, start: Array | None) -> Coefficients:
        frozen, still = lax.stop_gradient((self, settings))
        loss = frozen.loss
        begin = continuation.widen(frozen.null, lanes(settings))
        if start is not None:
            coef = divide(lax.stop_gradient(jnp.where(jnp.isfinite(start), start, 0)), loss.to_caller_units)
            begin = begin._with(point=loss.at(frozen.penalty(still).feasible(coef)))

        if self.model.size_limit is None:
            return self.finish(frozen.prox_newton(frozen.penalty(still), begin), settings)
        return self.solve_bounded(settings, begin)

    def prox_newton(self, penalty: Penalty, begin: Solved) -> Solved:
        accuracy = self.brief.accuracy._with(precise=True, relaxed=False)
        return prox_newton(
            self.loss, penalty, begin, continuation.tolerance(self.loss, self.null, penalty.lam, accuracy), accuracy
        )

    def solve_bounded(self, settings: Settings, begin: Solved) -> Coefficients:
        frozen, still = lax.stop_gradient((self, settings))

        def solve_at(lam: Array, begin: Solved) -> tuple[Array, Array, Solved]:
            penalty = frozen.penalty(still, lam=lam)
            solved = frozen.prox_newton(penalty, begin)
            return penalty.size(solved.point.coef), solved.status, solved

        top = frozen.last().lambda_range(frozen.model)[0] + jnp.zeros_like(begin.lipschitz)
        lam, solved = continuation.meet_bound(solve_at, frozen.at(still).size_limit, top, begin)
        return self.finish(solved, settings, lam=self.bound_multiplier(solved, settings, lam))

    def bound_multiplier(self, solved: Solved, settings: Settings, lam: Array) -> Array:
        """`lam`, with the derivative that keeps the bound met."""

        def spare(lam: Array) -> Array:
            penalty = self.penalty(settings, lam=lam)
            coef = implicit_diff(self.loss, penalty, solved.point, solved.lipschitz)[0]
            return self.at(settings).size_limit - penalty.size(coef)

        return jnp.where(lam > 0, follow_root(spare, lam), 0)

    def finish(self, solved: Solved, settings: Settings, **found: Array) -> Coefficients:
        """A solution in the caller's units, with its derivatives."""
        penalty, loss = self.penalty(settings, **found), self.loss
        own, centred_level, fitted = implicit_diff(loss, penalty, solved.point, solved.lipschitz)
        coef = self.model.within_limits(own * loss.to_caller_units)
        level = centred_level - contract("kbp,kp->kb", coef, loss.columns.centre)[..., None]
        if not self.model.response.has_intercept:
            centred_level += contract("kbp,op->kb", coef, self.design.origin)[..., None] - level
            level = contract("kbp,op->kb", coef, self.design.origin)[..., None]
        df = penalty.df(jnp.where(loss.to_caller_units > 0, own, 0)[-1])  # only all rows report it
        df, eta = jnp.broadcast_to(df, level.shape[:2]), None if fitted is None else fitted + centred_level
        return Coefficients(solved.status[..., 0], coef, level[..., 0], df, eta, found=index(found, np.s_[..., 0]))
