"""One call of a verb: its arguments, checked and cast on the host, and opened again in compiled code."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.failure import Fault, any_fault
from jaxreg.core.tree import Array, Node, static
from jaxreg.data.centring import Staged
from jaxreg.data.dataset import Design, Survival, Target
from jaxreg.data.matrix import Matrix, RowSharded
from jaxreg.data.training import Training
from jaxreg.engine.chunks import Chunking
from jaxreg.engine.grid import Grid
from jaxreg.engine.scores import HeldOut, find_score
from jaxreg.engine.splits import Splits
from jaxreg.families.standard import ROW_AXES
from jaxreg.models.base import Model
from jaxreg.models.problem import Brief, Settings, Sizes
from jaxreg.solvers.accuracy import Accuracy


class Plan(NamedTuple):
    """The part of a job that is compiled in."""

    sizes: Sizes
    chunking: Chunking
    row_limit: int
    several_targets: bool
    loss: Any = None
    keep: tuple[str, ...] = ()
    row_shards: int = 1
    target_shards: int = 1
    x_epsilon: float = 0.0
    watched: bool = False  # long enough to report its progress, and to be stopped

    @property
    def grouped(self) -> bool:
        """Whether the training sets are worked on a few at a time."""
        return self.chunking.sets < self.sizes.sets


class Job(Node):
    model: Model
    X: Staged
    y: Staged  # the times, for a censored response
    event: Array | None
    weights: Array | None
    offset: Array | None
    splits: Splits | None
    grid: Grid | None
    accuracy: Accuracy
    start: Array | None
    plan: Plan = static()

    def open(self) -> "OpenJob":
        (values, origin), (y, y_origin) = self.X.finish(), self.y.finish()
        weights = jnp.ones(len(y), y.dtype) if self.weights is None else self.weights
        live = weights != 0 if self.splits is None else (weights != 0) & self.splits.used()
        count = live.sum().astype(y.dtype)
        weights = jnp.where(live, weights, 0)
        scale = jax.lax.stop_gradient(weights.max())
        scale *= (weights / scale).sum() / count
        design = Design(self._matrix(values), origin, weights / scale, scale, count, self.plan.x_epsilon)
        if self.weights is not None or self.splits is not None:
            # A deleted row takes a real response, since a loss may be undefined at 0.
            y = jnp.where(live, y.T, jax.lax.stop_gradient(y[live.argmax()])[..., None]).T
        offset = None if self.offset is None else jnp.where(live, self.offset.T, 0).T
        target = Target(y if self.event is None else Survival(y, jnp.where(live, self.event, 0)), offset, y_origin)
        opened = OpenJob(self, design, target, self.model.response)
        return opened._replace(invalid=any_fault(opened.faults(locate=False)))

    def _matrix(self, values: Array | Matrix) -> Matrix:
        if isinstance(values, Matrix):
            return values
        return RowSharded(values, self.plan.row_shards) if self.plan.row_shards > 1 else Matrix(values)


class OpenJob(NamedTuple):
    job: Job
    design: Design
    target: Target
    family: Any
    invalid: Array = False

    def at(self, settings: Settings) -> "OpenJob":
        """With other values of the model's settings, which are taken on trust."""
        return self._replace(job=self.job._with(model=self.job.model._with(**settings)))

    def flagged(self) -> Array:
        """Whether a plain call must look for a fault to report."""
        several = self.job.plan.several_targets
        return self.invalid | any_fault(self.target_faults(self.target)) if several else self.invalid

    def brief(self, splits: Splits | None) -> Brief:
        job, grid = self.job, self.job.grid
        accuracy = job.accuracy._with(max_steps=jnp.where(self.invalid, 0, job.accuracy.max_steps))
        counted = grid is not None and grid.counted is not None
        return Brief(
            accuracy,
            {} if grid is None else grid.given,
            splits and splits.test_rows,
            splits and splits.test_weights(self.design.weights),
            job.plan.sizes,
            job.plan.chunking.block,
            grid is not None,
            counted,
            job.splits is not None and job.splits.row_by_row,
        )

    def training(self, splits: Splits | None, with_all_rows: bool = True) -> Training:
        if splits is None:
            return Training.of_all_rows(self.design.weights, self.job.plan.row_limit)
        return splits.training(self.design.weights, self.job.plan.row_limit, with_all_rows)

    def held_out(self, splits: Splits, target: Target, fold: Array, test_weights: Array) -> HeldOut:
        rows = None if splits.test_rows is None else splits.test_rows[fold]
        return HeldOut(
            self.family, target, rows, test_weights, lambda: self.design.weights * splits.train[fold][splits.cell]
        )

    def fold_weights(self, splits: Splits, target: Target) -> Array:
        """What each fold counts for in the mean: nothing, if the loss ranks pairs of rows and it has none."""
        weights, pairs = splits.fold_weights(self.design.weights), find_score(self.job.plan.loss, self.family).pairs
        if pairs is None:
            return weights
        folds = jnp.arange(len(splits)), splits.test_weights(self.design.weights)
        return weights * (jax.vmap(lambda *fold: pairs(self.held_out(splits, target, *fold)))(*folds) > 0)

    def differentiable_inputs(self) -> Any:
        job = self.job
        return job.model, job.X.values, job.y.values, job.weights, job.offset

    def faults(self, locate: bool) -> Iterator[Fault]:
        """Every rule about values. A bad target among several fails alone, unless the faults are to be located."""
        job, design, target = self.job, self.design, self.target
        if job.weights is not None:
            yield Fault(
                ~((job.weights >= 0) & (job.weights < np.inf)), "weights must be finite and not negative", ROW_AXES
            )
            yield Fault(design.count == 0, "weights are 0 in every row, so there is nothing to fit")
        yield Fault(
            design.X.bad_cells(locate),
            "X has NaN or infinity, or a missing value; drop the row, give it weight 0 or fill it in",
            ("row", "column"),
        )
        if locate or not job.plan.several_targets:
            yield from self.target_faults(target)
        if job.grid is not None:
            yield from job.grid.faults(job.model)
        yield from job.model.faults(design)
        yield from self.family.smoothness_faults(design.weights.dtype)
        if job.accuracy.tol is not None:
            yield Fault(~((job.accuracy.tol >= 0) & (job.accuracy.tol < np.inf)), "tol must be finite and not negative")
        if job.splits is not None:
            yield from self._split_faults(job.splits)

    def target_faults(self, target: Target) -> Iterator[Fault]:
        y = target.y.time if isinstance(target.y, Survival) else target.y
        counted = (self.design.weights > 0).reshape(-1, *[1] * (y.ndim - 1))
        bad = ~jnp.isfinite(y) & counted
        if y.ndim == 2 and y.shape[1] > 1:  # a target that is missing throughout fails alone
            bad &= ~jnp.isnan(y).all(0)
        yield Fault(bad, "y has NaN or infinity, or a missing value; drop the row or give it weight 0", ROW_AXES)
        if target.offset is not None:
            yield Fault(~jnp.isfinite(target.offset), "offset has NaN or infinity", ROW_AXES)
        for fault in self.family.faults(target.y):
            yield fault._with(bad=fault.bad & counted) if fault.axes else fault

    def _split_faults(self, splits: Splits) -> Iterator[Fault]:
        for side in (splits.train, splits.test):
            if side.dtype != bool:
                yield Fault(
                    ~((side >= 0) & (side < np.inf)).all(-1), "folds must hold finite weights of at least 0", ("fold",)
                )
        yield Fault(
            self.training(splits, False).counts() == 0, "folds and weights leave a fold no training rows", ("fold",)
        )
        test_weights = splits.test_weights(self.design.weights)
        yield Fault(test_weights.sum() == 0, "folds and weights leave no row to test on")
        if not self.job.plan.several_targets:
            message = "loss ranks pairs of test rows, and no fold has one; use fewer folds, or jr.folds.stratified"
            yield Fault(self.fold_weights(splits, self.target).sum() == 0, message)
