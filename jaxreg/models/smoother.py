"""What the smoothers share: each training set and setting is worked on alone, from the rows themselves."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxreg.core.tree import Array, Index, index
from jaxreg.data.training import Training
from jaxreg.models.problem import Problem, Settings, lanes


class SmootherProblem(Problem):
    training: Training

    def last(self) -> Self:
        return self._with(training=self.training.last())

    def weights(self, fold: Index) -> Array:
        """One training set's row weights, of mean 1 over its rows."""
        weights = self.training.of_set(fold).row_weights()[0]
        return weights * (weights > 0).sum()

    def in_each_lane(
        self, function: Callable[[Index, Any], Any], settings: Settings, mapped: Callable[..., Any]
    ) -> Any:
        """`function(fold, model)` for every training set and setting, with leading axes `(K, B)`.

        `mapped` runs the loop over the lanes: it is `each` or `one_by_one`.
        """
        count = lanes(settings)

        def of_lane(lane: Index) -> Any:
            return function(lane // count, self.model._with(**index(settings, lane % count)))

        results = mapped(of_lane, jnp.arange(self.training.size * count))
        return jax.tree.map(lambda a: a.reshape(self.training.size, count, *a.shape[1:]), results)
