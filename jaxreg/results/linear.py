"""Fits that are a coefficient for each column."""

from typing import Any

import numpy as np

from jaxreg.core.linalg import divide
from jaxreg.core.tree import Array, namespace
from jaxreg.data.matrix import Matrix
from jaxreg.families.standard import Gaussian
from jaxreg.results import text
from jaxreg.results.fit import Fit


class LinearFit(Fit):
    """The fit of a linear model.

    Attributes:
        coef: `(p,)`, in your own units.
        intercept: 0 if the model has none.
        df: The degrees of freedom, without the intercept.
        deviance: For least squares, the residual sum of squares.
        null_deviance: That of the intercept and the offset alone.
        aic: Akaike's criterion, as in R.
        bic: The Bayesian criterion, as in R.
        n_steps: The steps that an iterative solver took.
        kkt: The violation of the optimality conditions that it left, on the scale of `tol`.
    """

    df: Array
    coef: Array
    intercept: Array
    eta_at_origin: Array  # the linear predictor at `origin`; predictions start from it, to keep their digits
    deviance: Array
    null_deviance: Array
    aic: Array
    bic: Array
    column_sd: Array  # (p,), weighted
    count: Array  # rows of positive weight
    n_steps: Array | None  # these two are None unless an iterative solver made the fit
    kkt: Array | None

    padded_axes = Fit.padded_axes | {"coef": ("column",), "column_sd": ("column",)}
    common = (*Fit.common, "column_sd")

    @property
    def names(self) -> list[str]:
        """Of the columns, in the order of `coef`. Columns without names are x0, x1 and so on."""
        return text.column_names(self.metadata.names, self.origin.shape[1])

    @property
    def deviance_ratio(self) -> Array:
        """The share of the null deviance that the fit explains."""
        return divide(self.null_deviance - self.deviance, self.null_deviance)

    def _design(self, X: Matrix) -> Matrix:
        """The columns that `coef` multiplies."""
        return X

    def _linear(self, X: Matrix) -> Array:
        return self._design(X).times(self.coef) + self.eta_at_origin

    def _warm_start(self) -> Array | None:
        return self.coef

    def _log_evidence(self, noise_var: Array | None) -> Array:
        """Under Zellner's unit-information prior on the `df` coefficients, up to a constant."""
        xp = namespace(self.deviance, noise_var)
        if type(self.given.family) is not Gaussian:
            return -self.bic / 2
        squares = self.deviance + (self.null_deviance - self.deviance) / (1 + self.count)
        misfit = (self.count - self.given.has_intercept) * xp.log(squares) if noise_var is None else squares / noise_var
        return -(self.df * xp.log1p(self.count) + misfit) / 2

    def _with_intercept(self, intercept: Any, values: Any) -> Array:
        """A column of the table."""
        return np.concatenate([np.asarray(intercept)[None], values])[int(not self.given.has_intercept) :]

    def _row_names(self) -> list[str]:
        return ["(Intercept)"] * self.given.has_intercept + self.names

    def _table(self) -> dict[str, Array]:
        return self._coefficient_columns(self._with_intercept(self.intercept, self.coef))

    def _coefficient_columns(self, values: Array) -> dict[str, Array]:
        return {"coef": values}

    def to_frame(self) -> Any:
        """The table of coefficients in pandas, indexed by name. Several targets add an outer index.

        >>> jr.fit(jr.Lasso(0.1), X, y).to_frame().index[:2].tolist()
        ['(Intercept)', 'x0']
        """
        if self.metadata.targets:
            return text.stacked_targets([fit.to_frame() for fit in self._by_target()])
        return text.data_frame(self._table(), self._row_names())

    def _summary(self, whole: bool) -> list[str]:
        coef, names, leading = np.asarray(self.coef), self._row_names(), int(self.given.has_intercept)
        used = np.flatnonzero(coef.reshape(len(coef), -1).any(1))
        shown = np.arange(len(coef)) if whole else used[: text.rows_shown(len(used))]
        rows, hidden = [*range(leading), *(shown + leading)], len(used) - len(shown)
        figures = text.figures(df=self.df, deviance=self.deviance, null_deviance=self.null_deviance)
        return [
            f"{np.count_nonzero(coef)} of {coef.size} coefficients are not 0; {figures}",
            *text.table([names[j] for j in rows], {name: own[rows] for name, own in self._table().items()}),
            *[f"... and {hidden} more, which summary() shows"] * (hidden > 0),
        ]
