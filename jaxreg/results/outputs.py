"""A linear fit with several outputs."""

from typing import Any

import numpy as np

from jaxreg.core.tree import Array
from jaxreg.data.matrix import Matrix
from jaxreg.results.linear import LinearFit


class MultiOutputFit(LinearFit):
    """`coef` is `(p, outputs)`, `intercept` `(outputs,)` and `predict` `(m, outputs)`. `df` counts all outputs."""

    def _linear(self, X: Matrix) -> Array:
        return X.times(self.coef.T).T + self.eta_at_origin

    @property
    def output_names(self) -> list[str]:
        """The classes, or the names of the columns of y."""
        names = self.metadata.classes or self.metadata.outputs
        return [f"y{j}" for j in range(self.coef.shape[-1])] if names is None else list(map(str, names))

    def _with_intercept(self, intercept: Any, values: Any) -> Array:
        return np.concatenate([np.asarray(intercept)[None], values])[int(not self.given.has_intercept) :]

    def _table(self) -> dict[str, Array]:
        return dict(zip(self.output_names, self._with_intercept(self.intercept, self.coef).T))
