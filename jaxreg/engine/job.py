"""One call of a verb, and the rules that its values must keep."""

from collections.abc import Iterator
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from jaxreg.core.failure import Fault, Status, any_fault, not_finite, status_where
from jaxreg.core.programs import fetched, forwarding, in_python
from jaxreg.core.tree import Array, Node, namespace, static
from jaxreg.data.centring import centre_in_program
from jaxreg.data.dataset import Dataset, weight_faults
from jaxreg.data.splits import Splits
from jaxreg.engine.grid import Grid
from jaxreg.families.base import ROW_AXES
from jaxreg.models.base import Model, Range
from jaxreg.models.problem import Plan, Problem
from jaxreg.scores import Score, has_pairs
from jaxreg.solvers.accuracy import Accuracy

_NONNEGATIVE = Range(low=0.0)


class Job(Node):
    model: Model  # each swept setting has the least value of its grid; one that is compiled in has the largest
    data: Dataset
    grid: Grid
    accuracy: Accuracy
    start: Array | None  # coefficients
    plan: Plan = static()
    score: Score = static()
    keep: tuple[str, ...] = static()
    uncentred: tuple[str, ...] = static()  # "X" and "y", if the host could not centre them

    @property
    def has_targets(self) -> bool:
        """Whether y has an axis of targets."""
        return bool(self.data.status.ndim)

    def with_splits(self, splits: Splits) -> Self:
        return self._with(data=self.data._with(splits=splits))

    def prepare(self) -> Any:
        """The work on X, for several problems to share."""
        data = self.data._with(y=None, y_origin=None, offset=None, status=None)
        model = self.model._with(**{name: getattr(self.model, name).min() for name in self.settings_by_target})
        return _prepare(model, data, self.plan)

    def problem(self, prepared: Any = None) -> Problem:
        """For a job of one target."""
        return _make_problem(self.model, prepared, self.data, self.accuracy, self.plan)

    @property
    def settings_by_target(self) -> list[str]:
        ranges = self.model.ranges().items()
        return [name for name, within in ranges if np.ndim(getattr(self.model, name)) > bool(within.per)]

    def fold_weights(self) -> Array:
        """What each fold counts for in the mean: nothing, if the loss ranks pairs of rows and it has none."""
        data = self.data
        weights = data.splits.fold_weights(data.weights)
        return weights * has_pairs(self.score, self.model.family, data) if self.score.pairs else weights

    def centred(self) -> Self:
        data, model, family = self.data, self.model, self.model.family
        typical = data.live & data.splits.trained_first() if self.uncentred else None
        if "X" in self.uncentred:
            X, origin = centre_in_program(data.X.values, data.origin, data.live, typical if model.centres else None)
            data = data._with(X=data.X._with(values=X), origin=fetched(origin))
        if "y" in self.uncentred:
            typical = typical if model.centres_y else None
            y, origin = centre_in_program(family.values(data.y), data.y_origin, data.live, typical)
            data = data._with(y=family.with_values(data.y, y), y_origin=origin)
        return self._with(data=data, uncentred=())

    def ready(self) -> Self:
        """With normalised weights, and a status for each target. A plain call has already raised any fault."""
        data, family = self.data, self.model.family
        bad = self._is_missing_throughout()
        if not in_python():
            bad |= any_fault(self._shared_faults())
            for fault in self._target_faults():
                bad |= fault.bad.any(0) if self.has_targets and fault.bad.ndim == 2 else fault.bad.any()
        y, status = family.prepare(data.y, data.live), status_where(bad, Status.BAD_INPUT)
        return self._with(data=data.normalised()._with(y=y, status=status))

    def faults(self) -> Iterator[Fault]:
        yield from self._shared_faults()
        yield from self._target_faults()
        if self.score.pairs and not self.has_targets:
            message = "loss ranks pairs of test rows, and no fold has one; use fewer folds, or jr.folds.stratified"
            yield Fault(self.fold_weights().sum() == 0, message)

    def _shared_faults(self) -> Iterator[Fault]:
        data, splits, tol = self.data, self.data.splits, self.accuracy.tol
        yield from weight_faults(data.weights, data.live)
        message = "X has NaN or infinity, or a missing value; drop the row, give it weight 0 or fill it in"
        yield Fault(data.X.bad_cells(), message, ("row", "column"))
        yield from self.grid.faults(self.model)
        yield from self.model._with(**dict.fromkeys(self.grid.settings_of(self.model))).faults()
        yield from self.model.family.smoothness_faults(data.weights.dtype)
        if tol is not None:
            yield Fault(_NONNEGATIVE.excludes(tol), "tol must be finite and not negative")
        if len(splits):
            for side in (splits.train, splits.test):
                if side.dtype != bool:
                    bad = _NONNEGATIVE.excludes(side).any(-1)
                    yield Fault(bad, "folds must hold finite weights of at least 0", ("fold",))
            untrained, untested = splits.lacks_rows(data.weights > 0)
            yield Fault(untrained, "folds and weights leave a fold no training rows", ("fold",))
            yield Fault(untested, "folds and weights leave no row to test on")

    def _target_faults(self) -> Iterator[Fault]:
        data = self.data
        yield from self.model.family.faults_in_rows(data.y, data.live, self._is_missing_throughout())
        if data.offset is not None:
            yield Fault((not_finite(data.offset).T & data.live).T, "offset has NaN or infinity", ROW_AXES)

    def _is_missing_throughout(self) -> Array:
        """Among several targets, such a one fails alone."""
        y, live = self.model.family.values(self.data.y), self.data.live
        xp = namespace(y, live)
        if self.data.status.size == 1 or (xp is np and not np.isnan(y[live.argmax()]).any()):
            return np.zeros(self.data.status.shape, bool)
        return xp.all(xp.isnan(y), 0, where=live[:, None])


@forwarding
def _prepare(model: Model, data: Dataset, plan: Plan) -> Any:
    return model.prepare(data, plan)


@forwarding
def _make_problem(model: Model, prepared: Any, data: Dataset, accuracy: Accuracy, plan: Plan) -> Problem:
    accuracy = accuracy._with(max_steps=jnp.where(data.status > 0, 0, accuracy.max_steps))
    return model.make_problem(model.prepare(data, plan) if prepared is None else prepared, data, accuracy, plan)
