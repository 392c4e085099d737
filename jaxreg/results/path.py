"""Fits along a grid of settings."""

from collections.abc import Iterator
from typing import Any, overload

import numpy as np

from jaxreg.core.failure import Status
from jaxreg.core.tree import Array, Index, Node, index, is_traced, namespace
from jaxreg.results import text
from jaxreg.results.fit import Fit
from jaxreg.results.linear import LinearFit

CRITERIA = ("aic", "bic", "cp", "gcv", "evidence", "adj_r2")
_FIGURES = ("df", "deviance", "deviance_ratio", "aic", "bic", "gcv", "loo", "converged")


class Path[FitType: Fit](Node):
    """Fits along a grid. It has a fit's arrays and methods, with a leading axis of the L points.

    `path[i]` is one `Fit`, and a slice is a shorter path.

    Attributes:
        grid: `(L,)`, or a dict of such arrays by the names of settings.

    Examples:
        >>> path = jr.path(jr.Lasso(), X, y, grid=20)
        >>> path.coef.shape, path.predict(X[:5]).shape, int(path[0].df), path.select("bic").coef.shape
        ((20, 10), (20, 5), 0, (10,))
    """

    grid: Array | dict[str, Array]
    fits: FitType

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "fits":
            raise AttributeError(name)
        return getattr(self.fits, name)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *(name for name in dir(self.fits) if not name.startswith("_"))})

    @property
    def model(self) -> Any:
        """The model, without the settings that were swept."""
        return self.fits.given

    def __len__(self) -> int:
        return len(self.fits.status)

    def __iter__(self) -> Iterator[FitType]:
        return (self[i] for i in range(len(self)))

    @overload
    def __getitem__(self, position: slice) -> Path[FitType]: ...
    @overload
    def __getitem__(self, position: Index) -> FitType: ...
    def __getitem__(self, position: Any) -> Any:
        if isinstance(position, slice):
            return Path(index(self.grid, position), self.fits._map(lambda leaf: leaf[position]))
        if not is_traced(position):
            position = np.asarray(position)
            if position.dtype.kind not in "iu" or position.shape not in ((), self.fits.status.shape[1:]):
                raise TypeError("a path is indexed by a whole number, by one for each target, or by a slice")
            if np.any((position >= len(self)) | (position < -len(self))):
                raise IndexError(f"position {position} is outside a path of {len(self)} points")
        return self.fits._point(position)

    def up_to(self, length: int) -> Path:
        """The first `length` points."""
        return self[:length]

    def criterion(self, name: str, noise_var: Any = None) -> Array:
        """The values `(L,)` that `select` minimises; so minus the log marginal likelihood, or the adjusted R^2."""
        fits = self.fits
        if name not in CRITERIA:
            raise ValueError(f"criterion must be one of {', '.join(map(repr, CRITERIA))}; got {name!r}")
        if name == "gcv" and hasattr(fits, "gcv"):
            return fits.gcv
        if not isinstance(fits, LinearFit):
            raise ValueError(f"criterion {name!r} is not defined for {type(self.model).__name__}; use cross_validate")
        if not is_traced(fits.df) and np.any(fits.converged & np.isnan(fits.df)):
            raise ValueError(f"criterion {name!r} needs df, which a large sparse ridge fit lacks; use cross_validate")
        if self.model.family.has_outputs:
            if name not in ("aic", "bic") or noise_var is not None:
                raise ValueError('a fit with several outputs has "aic" and "bic" alone, with no noise_var')
            return getattr(fits, name)
        if noise_var is not None and not self.model.family.shifts_with_y:
            raise ValueError("noise_var has no meaning for this family; leave it out")
        if noise_var is not None and not is_traced(noise_var) and not np.all(np.asarray(noise_var) > 0):
            raise ValueError(f"noise_var must be positive; got {noise_var}")
        xp, size = namespace(fits.deviance, noise_var), fits.df + self.model.has_intercept
        with np.errstate(divide="ignore", invalid="ignore"):
            if name == "gcv":
                return xp.where(size < fits.count, fits.deviance / fits.count / (1 - size / fits.count) ** 2, np.inf)
            if name == "adj_r2":
                total_df = fits.count - self.model.has_intercept
                unexplained = fits.deviance / (fits.count - size) / (fits.null_deviance / total_df)
                return xp.where(size < fits.count, unexplained - 1, np.inf)
            if not is_traced(fits.aic) and np.any(fits.converged & np.isnan(fits.aic)):
                raise ValueError(f"criterion {name!r} needs a likelihood, which this fit lacks; use cross_validate")
            if name == "evidence":
                return -fits._log_evidence(noise_var)
            if not self.model.family.shifts_with_y:
                return fits.bic if name == "bic" else fits.aic
            if noise_var is None:
                noise_var = _noise_of_largest(fits, size, name)
                if name != "cp":
                    return getattr(fits, name) + 0 * noise_var
            return fits.deviance / noise_var - fits.count + (xp.log(fits.count) if name == "bic" else 2) * size

    def select(self, criterion: str, noise_var: Any = None) -> FitType:
        """The fit at the best point by an information criterion.

        Args:
            criterion: "aic", "bic", "cp", "gcv", "evidence" or "adj_r2".
            noise_var: The variance of the noise, if it is known.
        """
        values = self.criterion(criterion, noise_var)
        xp = namespace(values)
        usable = self.fits.converged & ~xp.isnan(values)
        best = self.fits._point(xp.argmin(xp.where(usable, values, np.inf), 0))
        if not is_traced(values):
            return best
        factor = xp.where(usable.any(0), 1, np.nan).astype(values.dtype)
        best = best._map(lambda leaf: leaf * factor if leaf.dtype == factor.dtype else leaf)
        return best._with(status=xp.where(usable.any(0), best.status, np.int8(Status.UNREACHABLE)))

    def to_frame(self) -> Any:
        """A pandas table of the settings and figures at each point. Several targets add an outer index.

        >>> jr.path(jr.Lasso(), X, y, grid=20).to_frame().columns[:4].tolist()
        ['lam', 'df', 'deviance', 'deviance_ratio']
        """
        if self.fits.metadata.targets:
            return text.stacked_targets([Path(self.grid, fits).to_frame() for fits in self.fits._by_target()])
        figures = {name: getattr(self.fits, name) for name in _FIGURES if name in dir(self.fits)}
        return text.data_frame(self._settings_by_point() | figures)

    def _settings_by_point(self) -> dict[str, Array]:
        """A setting with several entries at each point gives a column for each."""
        columns: dict[str, Array] = {}
        for name, values in self.fits.settings.items():
            columns |= {name: values} if values.ndim == 1 else {f"{name}[{j}]": own for j, own in enumerate(values.T)}
        return columns

    def __repr__(self) -> str:
        if not text.printable(self):
            return "Path(...)"
        lines = [f"Path of {self.model!r}: {text.tally(self.fits.converged, 'fits')}"]
        lines += text.modelled_class(self.fits.classes)
        if self.fits.status.ndim == 1:
            shown = np.unique(np.linspace(0, len(self) - 1, min(len(self), 8)).round().astype(int))
            columns: dict[str, Any] = self._settings_by_point() | {
                name: getattr(self.fits, name, None) for name in ("df", "deviance") if not self.fits.is_costly
            }
            lines += text.table([str(i) for i in shown], {k: v[shown] for k, v in columns.items() if np.ndim(v) == 1})
        return "\n".join(lines)


def _noise_of_largest(fits: LinearFit, size: Array, name: str) -> Array:
    """The residual variance of the path's largest model, unless that model is on its way to interpolating y."""
    xp = namespace(size)
    size = xp.where(fits.converged, size, -1)
    deviance = xp.where(size == size.max(0), fits.deviance, np.inf).min(0)
    count, size = xp.where(fits.converged, fits.count, 0).max(0), size.max(0)
    unknown = (size >= 0) & ((size >= count) | ((fits.coef.shape[1] + 1 >= count) & (size > count / 2)))
    if not is_traced(unknown) and np.any(unknown):
        raise ValueError(
            f"{name!r} needs the noise variance, and the largest model leaves too few residuals to estimate it; "
            "pass noise_var=, or use cross_validate"
        )
    return xp.where(unknown, np.nan, deviance / (count - size))
