"""A linear fit with several outputs."""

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

    def _coefficient_columns(self, values: Array) -> dict[str, Array]:
        return dict(zip(self.output_names, values.T))
