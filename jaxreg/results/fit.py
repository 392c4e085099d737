"""What every fitted model has, and how its methods meet the caller's arrays."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.boundary import LARGE_BYTES, Boundary, is_traced, namespace
from jaxreg.core.failure import Status, nan_where
from jaxreg.core.flow import each
from jaxreg.core.tree import Array, Node, static
from jaxreg.data import frames
from jaxreg.data.centring import in_runs, in_two_parts, measured_from, narrows, pack, split
from jaxreg.data.convert import as_matrix, is_sparse, per_row
from jaxreg.data.matrix import Matrix
from jaxreg.results import text


class Form(NamedTuple):
    """What a fit remembers about the call that made it."""

    swept: bool = False  # arrays have a leading axis of grid points
    targets: bool = False  # arrays have a last axis of targets
    offset: bool = False
    names: tuple[str, ...] | None = None
    classes: tuple[Any, Any] | None = None
    in_days: bool = False  # survival times came as durations


class Fit(Node):
    """A fitted model. `model` has the settings that were swept or solved for filled in.

    >>> fit = jr.fit(jr.Lasso(0.1), X, y)
    >>> fit.predict(X[:5]).shape, bool(fit.converged), int(fit.df)
    ((5,), True, 3)
    """

    status: Array
    _: KW_ONLY
    settings: dict[str, Array] = None  # type: ignore[assignment]
    given: Any = None
    origin: Array = None
    form: Form = static(default=Form())

    common: ClassVar[tuple[str, ...]] = ("given", "origin")  # fields without the axes of points and targets
    is_costly: ClassVar[bool] = False  # predicting goes back to the training rows, so a path goes point by point

    @property
    def model(self) -> Any:
        return self.given.filled(self.settings)

    @property
    def converged(self) -> Array:
        return self.status == np.int8(Status.OK)

    @property
    def classes(self) -> tuple[Any, Any] | None:
        """The two labels of a binomial y, unless it held 0 and 1. `predict` gives the chance of the last."""
        return self.form.classes

    def predict(self, X: Any, *, offset: Any = None, link: bool = False) -> Array:
        """Predictions `(m,)` on the response scale, or the linear predictor if `link`."""
        return self._at_rows(_link if link else _response, X, self._offset(offset))

    def _offset(self, offset: Any) -> Any:
        if offset is None and self.form.offset:
            raise ValueError("this fit was made with an offset, so pass offset= for the new rows too")
        return offset

    def _linear(self, X: Matrix) -> Array:
        """The linear predictor of one fit, at rows measured from `origin`."""
        raise NotImplementedError

    def _warm_start(self) -> Array | None:
        return None

    def _at_rows(self, function: Callable[..., Array], X: Any, offset: Any = None, *options: Any) -> Array:
        """Evaluate `function(one fit, rows, offset, *options)` for every point and target."""
        values = as_matrix(frames.select(X, self.form.names))
        frames.check_aligned(X=X, offset=offset)
        if values.shape[1] != self.origin.shape[1]:
            raise ValueError(f"X must have the {self.origin.shape[1]} columns of the fit; got shape {values.shape}")
        if offset is not None:
            wide = [(values.shape[0], self.status.shape[-1])] if self.form.targets else []
            offset = per_row(offset, "offset", values.shape[0], *wide)
        boundary = Boundary.of([self.origin.dtype], (self, values, offset, options))
        offset, options = jax.tree.map(boundary.cast, (offset, options))
        fit = self._with(form=self.form._replace(names=None, classes=None))
        if narrows(self.origin, boundary.dtype):
            fit = fit._with(origin=np.stack(split(self.origin.sum(0), boundary.dtype)))

        def evaluate(rows: Any, offset: Array | None) -> Array:
            return boundary.run(_evaluate, _Method(function), fit, rows, offset, options)

        if self.is_costly:
            return evaluate(in_two_parts(values.toarray() if is_sparse(values) else values, boundary), offset)
        if packed := pack(values, np.ones(values.shape[0], bool), None, boundary):
            return evaluate(packed[0], offset)
        if not boundary.on_host or values.nbytes <= LARGE_BYTES:
            return evaluate(in_two_parts(values, boundary), offset)
        results = [
            evaluate(rows, None if offset is None else offset[run])[(slice(None),) * self.form.swept + (fresh,)]
            for rows, run, fresh in in_runs(values, self.origin, boundary.dtype)
        ]
        return np.concatenate(results, int(self.form.swept))

    def _compute(self, function: Callable[..., Array], *options: Any) -> Array:
        """As `_at_rows`, for a `function` that ignores the rows."""
        return self._at_rows(function, np.zeros((0, self.origin.shape[1]), self.origin.dtype), None, *options)

    def _parts(self) -> tuple[Self, dict[str, Any]]:
        """The fit without its common fields, and those fields."""
        return self._with(**dict.fromkeys(self.common)), {name: getattr(self, name) for name in self.common}

    def _map(self, function: Callable[[Array], Array], **form: Any) -> Self:
        own, common = self._parts()
        return jax.tree.map(function, own)._with(**common, form=self.form._replace(**form))

    def _point(self, position: Array) -> Self:
        """From a swept fit, one point, or one for each target."""
        xp = namespace(position, self.status)
        if np.ndim(position) == 0:
            return self._map(lambda leaf: xp.asarray(leaf)[position], swept=False)
        return self._map(
            lambda leaf: xp.take_along_axis(leaf, position.reshape(*[1] * (leaf.ndim - 1), -1), 0)[0],
            swept=False,
        )

    def _marked(self, status: Array, inputs: Any = ()) -> Self:
        """With NaN in place of every number that `status`, or its own status, says is not to be trusted."""
        status = jnp.maximum(self.status, status)
        own, common = self._with(settings=None)._parts()
        return nan_where(own, status > 0, inputs)._with(**common, status=status, settings=self.settings)

    def _summary(self) -> list[str]:
        raise NotImplementedError

    def __repr__(self) -> str:
        if not text.printable(self) or is_traced(self.status):
            return f"{type(self).__name__}(...)"
        if np.ndim(self.status):
            return f"Fit of {self.given!r}: {text.tally(self.converged, 'targets')}"
        summary = self._summary() if self.converged else ["not converged"]
        return "\n".join([f"Fit of {self.model!r}", *text.modelled_class(self.classes), *summary])


def map_fits(function: Callable[[Fit], Any], tree: Any) -> Any:
    nodes, structure = jax.tree.flatten(tree, is_leaf=lambda node: isinstance(node, Fit))
    return jax.tree.unflatten(structure, [function(node) if isinstance(node, Fit) else node for node in nodes])


def _link(fit: Fit, X: Matrix, offset: Array | None) -> Array:
    return fit._linear(X) if offset is None else fit._linear(X) + offset


def _response(fit: Fit, X: Matrix, offset: Array | None) -> Array:
    return fit.given.response.mean(_link(fit, X, offset))


class _Shifted(Matrix):
    """A sparse or narrow matrix less a row, without making it dense."""

    origin: Array

    def rows(self, rows: Array | None) -> Array:
        return self.values.rows(rows) - self.origin

    def times(self, coef: Array, rows: Array | None = None) -> Array:
        return self.values.times(coef, rows) - (coef * self.origin).sum(-1, keepdims=True)


class _Method(Node):
    function: Callable[..., Array] = static()


def _evaluate(method: _Method, fit: Fit, rows: Any, offset: Array | None, options: Any) -> Array:
    """`rows` is a packed matrix, the two parts of a dense one, or an array that is measured from `origin` already."""
    if isinstance(rows, Matrix):
        X: Matrix = _Shifted(rows, fit.origin.sum(0))
    else:
        X = Matrix(measured_from(fit.origin, rows) if isinstance(rows, tuple) else rows)
    own, common = fit._parts()

    def one(own: Fit, offset: Array | None) -> Array:
        return method.function(own._with(**common), X, offset, *options)

    if fit.form.targets:
        one = jax.vmap(one, (-1, None if offset is None or offset.ndim == 1 else -1), -1)
    if not fit.form.swept:
        return one(own, offset)
    return each(lambda own: one(own, offset), own) if fit.is_costly else jax.vmap(one, (0, None))(own, offset)
