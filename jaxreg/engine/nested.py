"""Choose the strength of `tune`'s prior by nested cross-validation.

Many factors can fit the noise in the folds that they are tuned on, so those folds cannot judge them. Each trial sets
some outer folds aside, tunes on the rest, and is scored on the outer ones.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.flow import zeros_for
from jaxreg.core.tree import Array
from jaxreg.engine.job import OpenJob
from jaxreg.engine.selection import mean_and_se
from jaxreg.engine.splits import Splits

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
    def on_all_folds(cls, opened: OpenJob, max_updates: int) -> Self:
        splits, weights = opened.job.splits, opened.design.weights
        return cls(
            splits, weights, splits.fold_weights(weights), jnp.asarray(_PRIOR_SDS[0], weights.dtype), max_updates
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
    folds, sds = len(plain.splits), jnp.asarray(_PRIOR_SDS, plain.prior_sd.dtype)
    if folds < _FEWEST_FOLDS:
        return descend(plain)[2]
    groups, descend = min(folds, _OUTER_GROUPS), jax.jit(descend)
    group_of_fold = np.arange(folds) % groups

    def next_trial(turn: Array, state: tuple[Array, Any]) -> tuple[Array, Any]:
        """The last turn, which has no outer folds, is in the same loop so that the optimiser is compiled once."""
        changes, (group, level) = state[0], divmod(turn, len(sds))
        outer, is_last = group_of_fold == group, group == groups
        trial = plain.without(outer)._replace(
            prior_sd=jnp.where(is_last, _best_sd(changes, plain.fold_weights, sds), sds[level]),
            max_updates=jnp.where(is_last, plain.max_updates, min(plain.max_updates, _UPDATES_IN_TRIAL)),
        )
        before, after, result = descend(trial)
        return changes.at[:, level].add(jnp.where(outer & jnp.isfinite(before), after - before, 0)), result

    start = jnp.zeros((folds, len(sds)), sds.dtype), zeros_for(jax.eval_shape(descend, plain)[2])
    return lax.fori_loop(0, groups * len(sds) + 1, next_trial, start)[1]


def _best_sd(changes: Array, fold_weights: Array, sds: Array) -> Array:
    """The one that lowers the outer loss most, among those that do so by over a standard error; or else 0."""
    mean, se = mean_and_se(changes, fold_weights)
    clear = mean + se < 0
    return jnp.where(clear.any(), sds[jnp.where(clear, mean, 0).argmin()], 0)
