"""Choose the strength of `tune`'s prior by nested cross-validation.

Many factors can fit the noise in the folds that they are tuned on, so those folds cannot judge them. Each trial sets
some outer folds aside, tunes on the rest, and is scored on the outer ones.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxreg.core.flow import scan, zeros_for
from jaxreg.core.programs import in_python
from jaxreg.core.tree import Array, Index, namespace
from jaxreg.data.dataset import Dataset
from jaxreg.data.splits import Splits
from jaxreg.engine.selection import mean_and_se

_PRIOR_SDS = (0.5, 1.0)  # of each log factor; beside these, 0 leaves the factors as they are
_OUTER_GROUPS = 5
_FEWEST_FOLDS = 3  # one to score on, one to tune on and one to train on
_UPDATES_IN_TRIAL = 15


class Trial(NamedTuple):
    """One run of the optimiser."""

    splits: Splits
    row_weights: Array
    fold_weights: Array  # in the loss that it lowers
    prior_sd: Array
    max_updates: Array

    @classmethod
    def on_all_folds(cls, data: Dataset, max_updates: int) -> Self:
        prior_sd = np.asarray(_PRIOR_SDS[0], data.weights.dtype)
        return cls(
            data.splits, data.weights, data.splits.fold_weights(data.weights), prior_sd, np.array(max_updates, np.int32)
        )

    def without(self, outer: Array) -> Self:
        """The test rows of the `outer` folds are used for nothing else, and those folds do not count."""
        set_aside = ((self.splits.test != 0) & outer[:, None]).any(0)
        train, test = self.splits.train * ~set_aside, self.splits.test * (outer[:, None] | ~set_aside)
        splits = self.splits._with(train=train, test=test)
        counted = ~outer & (train != 0).any(-1)
        return self._replace(splits=splits, fold_weights=splits.fold_weights(self.row_weights) * counted)


def with_chosen_prior(descend: Callable[[Trial], tuple[Array, Array, Any]], plain: Trial) -> Any:
    """The result of a last trial on all folds.

    `descend` returns each fold's loss before tuning, the same after it, and its result.
    """
    folds, dtype = len(plain.splits), plain.prior_sd.dtype
    if folds < _FEWEST_FOLDS:
        return descend(plain)[2]
    xp, groups, result = np if in_python() else jax.numpy, min(folds, _OUTER_GROUPS), None
    sds, group_of_fold = xp.asarray(_PRIOR_SDS, dtype), np.arange(folds) % groups
    if not in_python():
        descend = jax.jit(descend)
        result = zeros_for(jax.eval_shape(descend, plain)[2])

    def next_trial(state: tuple[Array, Any], turn: Index) -> tuple[tuple[Array, Any], None]:
        """The last turn, which has no outer folds, is in the same loop so that the optimiser is compiled once."""
        changes, (group, level) = state[0], divmod(turn, len(sds))
        outer, is_last = group_of_fold == group, group == groups
        trial = plain.without(outer)._replace(
            prior_sd=xp.where(is_last, _best_sd(changes, plain.fold_weights, sds), sds[level]),
            max_updates=xp.minimum(plain.max_updates, xp.where(is_last, plain.max_updates, _UPDATES_IN_TRIAL)),
        )
        before, after, result = descend(trial)
        change = xp.where(outer & xp.isfinite(before), after - before, 0)
        return (changes + xp.where(np.arange(len(sds)) == level, change[:, None], 0), result), None

    return scan(next_trial, (xp.zeros((folds, len(sds)), dtype), result), np.arange(groups * len(sds) + 1))[0][1]


def _best_sd(changes: Array, fold_weights: Array, sds: Array) -> Array:
    """The one that lowers the outer loss most, among those that do so by over a standard error; or else 0."""
    xp, (mean, se) = namespace(changes), mean_and_se(changes, fold_weights)
    clear = mean + se < 0
    return xp.where(clear.any(), sds[xp.where(clear, mean, 0).argmin()], 0)
