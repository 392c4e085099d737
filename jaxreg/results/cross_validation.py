"""The outcome of a cross-validated sweep."""

from typing import Any, cast

import numpy as np

from jaxreg.core.tree import Array, Node, static
from jaxreg.results import text
from jaxreg.results.fit import Fit
from jaxreg.results.path import Path


class CrossValidation[FitType: Fit](Node):
    """Held-out losses along a grid, and the two fits on all rows that they choose. Several targets add a last axis.

    Attributes:
        grid: `(L,)`, or a dict of such arrays by the names of settings.
        fold_loss: `(K, L)`, each fold's mean held-out loss.
        mean: `(L,)`, their weighted mean.
        se: `(L,)`, its standard error.
        best: The fit at the lowest mean.
        best_1se: The simplest fit whose mean is within one standard error of that.
        index_min: The position of `best` in the grid.
        index_1se: The position of `best_1se`.
        at_edge: Whether `best` is at an end of the grid.
        path: The fits on all rows, or None if they were not kept.
        predictions: `(L, n)`, each row's held-out prediction, or None if they were not kept.
        loss: The name of the loss.

    Examples:
        >>> cv = jr.cross_validate(jr.Lasso(), X, y, folds=5)
        >>> cv.fold_loss.shape, bool(cv.best_1se.model.lam > cv.best.model.lam), bool(cv.at_edge)
        ((5, 100), True, False)
    """

    grid: Array | dict[str, Array]
    fold_loss: Array
    mean: Array
    se: Array
    status: Array
    index_min: Array
    index_1se: Array
    at_edge: Array
    best: FitType
    best_1se: FitType
    path: Path[FitType] | None
    predictions: Array | None
    loss: str = static()  # its name

    @property
    def converged(self) -> Array:
        """`(L,)`, false at a point where any fold failed."""
        return self.status == 0

    def up_to(self, length: int) -> CrossValidation:
        """The first `length` points, which must include the chosen ones."""
        cut = {
            name: value[:length]
            for name in ("grid", "mean", "se", "status", "path", "predictions")
            if (value := getattr(self, name)) is not None
        }
        return self._with(**cut, fold_loss=self.fold_loss[:, :length])

    def to_frame(self) -> Any:
        """A pandas table of the settings, `mean` and `se` at each point, with `df` if a linear model's path is kept.

        Its columns `best` and `best_1se` mark the chosen points. Several targets add an outer index.

        >>> jr.cross_validate(jr.Lasso(), X, y, folds=5).to_frame().columns.tolist()
        ['lam', 'mean', 'se', 'df', 'converged', 'best', 'best_1se']
        """
        settings = self.best._named_grid(self.grid)
        points = np.arange(len(self.mean)).reshape(-1, *[1] * self.best.metadata.targets)
        columns = {"mean": self.mean, "se": self.se}
        if self.path is not None and not self.best.is_costly:
            columns["df"] = self.path.df
        columns |= {"converged": self.converged, "best": points == self.index_min, "best_1se": points == self.index_1se}
        if not self.best.metadata.targets:
            return text.data_frame(settings | columns)
        targets = range(self.mean.shape[-1])
        return text.stacked_targets(
            [text.data_frame(settings | {k: v[:, j] for k, v in columns.items()}) for j in targets]
        )

    def __repr__(self) -> str:
        if not text.printable(self):
            return "CrossValidation(...)"
        lines = [
            f"Cross-validation of {self.best.given!r}: {len(self.fold_loss)} folds, "
            f"{text.tally(self.converged, 'points')}"
        ]
        if self.mean.ndim > 1:
            return f"{lines[0]} over {self.mean.shape[-1]} targets"
        chosen, fits = np.array([self.index_min, self.index_1se]), cast(Any, (self.best, self.best_1se))
        names = [name for name, value in self.best.settings.items() if not np.ndim(value)]
        columns: dict[str, Any] = {name: [fit.settings[name] for fit in fits] for name in names}
        columns |= {"loss": self.mean[chosen], "se": self.se[chosen], "df": [fit.df for fit in fits]}
        lines += text.modelled_class(self.best.classes) + text.table(["best", "best_1se"], columns)
        return "\n".join(
            lines + ["The best point is at an end of the grid."] * bool(self.at_edge and len(self.mean) > 1)
        )
