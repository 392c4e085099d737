"""What every fitted model has, and how its methods meet the caller's arrays."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from functools import partial
from typing import Any, ClassVar, NamedTuple, Protocol, Self, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.boundary import Boundary, aligned_empty
from jaxreg.core.device import current_device
from jaxreg.core.failure import Fault, Status, nan_where, raise_first
from jaxreg.core.flow import each
from jaxreg.core.padding import coarse_class, resized, size_class
from jaxreg.core.programs import compiled
from jaxreg.core.tree import Array, Node, index, is_traced, namespace, static, to_host
from jaxreg.data import frames
from jaxreg.data.centring import in_two_parts, measured_from, narrows, pack, split, subtract_into
from jaxreg.data.convert import as_matrix, is_sparse, per_row
from jaxreg.data.matrix import Matrix
from jaxreg.results import text
from jaxreg.results.observed import Observed
from jaxreg.scores import find_score

_FEWEST_ROWS, _FEWEST_COSTLY_ROWS, _FEWEST_COLUMNS = 128, 64, 64  # in a program that predicts


class FormulaTerm(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def variables(self) -> tuple[str, ...]: ...


class Formula(Protocol):
    """What a formula has learned from a frame. It reads the parts of a new one."""

    @property
    def text(self) -> str: ...

    @property
    def variables(self) -> tuple[str, ...]:
        """The columns of the frame that `predictors` reads."""

    @property
    def column_terms(self) -> Sequence[FormulaTerm]:
        """The term that each column of X belongs to."""

    @property
    def has_offset(self) -> bool: ...

    def live_rows(self, frame: Any, live: Array) -> Any:
        """What the methods below take in place of a frame, so that they never look at its other rows."""

    def predictors(self, frame: Any) -> Array: ...

    def offset(self, frame: Any) -> Array | None: ...

    def strata(self, frame: Any) -> Any: ...

    def response(self, frame: Any) -> tuple[Any, Array | None]:
        """y, and the number of trials in each row if y is a share of them."""


class FitMetadata(NamedTuple):
    """What a fit remembers about the call that made it."""

    swept: bool = False  # arrays have a leading axis of grid points
    targets: bool = False  # arrays have a last axis of targets
    offset: bool = False  # new rows need one, beside any that the formula has
    names: tuple[str, ...] | None = None
    classes: tuple[Any, ...] | None = None
    in_days: bool = False  # survival times came as durations
    strata: tuple[Any, ...] | None = None  # their labels
    formula: Formula | None = None
    outputs: tuple[str, ...] | None = None  # the names of the columns of y, if one fit has them all

    @property
    def has_any_offset(self) -> bool:
        return self.offset or (self.formula is not None and self.formula.has_offset)


class Fit(Node):
    """What every fitted model has. With several targets, each array gains a last axis.

    Examples:
        >>> fit = jr.fit(jr.Lasso(0.1), X, y)
        >>> fit.predict(X[:5]).shape, bool(fit.converged), int(fit.df)
        ((5,), True, 3)
    """

    status: Array
    _: KW_ONLY
    settings: dict[str, Array]
    given: Any
    origin: Array
    metadata: FitMetadata = static(default=FitMetadata())

    common: ClassVar[tuple[str, ...]] = ("given", "origin")  # fields without the axes of points and targets
    padded_axes: ClassVar[dict[str, tuple[str, ...]]] = {"origin": ("part", "column")}  # after that of points
    is_costly: ClassVar[bool] = False  # predicting goes back to the training rows, so a path goes point by point

    @property
    def model(self) -> Any:
        """The model, with any settings that were swept or solved for filled in."""
        return self.given.with_params(self.settings)

    @property
    def converged(self) -> Array:
        """False where the fit failed, and its numbers are NaN."""
        return self.status == np.int8(Status.OK)

    @property
    def classes(self) -> tuple[Any, ...] | None:
        """The labels of y, unless it is binomial and held 0 and 1. A binomial fit predicts the chance of the last."""
        return self.metadata.classes

    def predict(self, X: Any, *, offset: Any = None, link: bool = False) -> Array:
        """Predict on the scale of the response.

        Args:
            X: The new rows, `(m, p)`. It is a frame if the fit came from a formula.
            offset: That of these rows, if the fit had one that its formula does not supply.
            link: Whether to give the linear predictor instead.

        Returns:
            `(m,)`, with a last axis for any targets or outputs.
        """
        return self._at_rows(_link if link else _response, X, offset=self._offset(X, offset))

    def classify(self, X: Any, *, offset: Any = None) -> Array:
        """The most probable label of each row `(m,)`, for the binomial and multinomial families.

        Labels that are not numbers come as a NumPy array, so under a transform they must be numbers.

        Args:
            X: The new rows, `(m, p)`. It is a frame if the fit came from a formula.
            offset: That of these rows, if the fit had one that its formula does not supply.

        Examples:
            >>> fit = jr.fit(jr.Lasso(0.01, family="binomial"), X, np.where(y > 1, "high", "low"))
            >>> fit.classify([[9.0] + [0.0] * 9]).tolist()
            ['high']
        """
        positions = self._at_rows(_predicted_class, X, offset=self._offset(X, offset))
        if not is_traced(positions):
            raise_first(
                [Fault(positions < 0, "X has a missing value, or the fit has failed, so there is no class", ())]
            )
        labels = np.array(self.classes or (0, 1))
        xp = namespace(positions) if labels.dtype.kind in "biuf" else np
        return xp.asarray(labels)[positions]

    def score(self, X: Any, y: Any = None, loss: Any = None, weights: Any = None, *, offset: Any = None) -> Array:
        """The mean loss on some rows, as `cross_validate` measures it, so lower is better.

        Args:
            X: The new rows, `(m, p)`. It is a frame if the fit came from a formula.
            y: Their response, unless the frame holds it.
            loss: As in `cross_validate`; by default the deviance.
            weights: `(m,)`.
            offset: That of these rows, if the fit had one that its formula does not supply.

        Examples:
            >>> fit = jr.fit(jr.OLS(), X[:150], y[:150])
            >>> np.allclose(fit.score(X[150:], y[150:]), np.mean((y - fit.predict(X))[150:] ** 2))
            True
        """
        return self._observed(X, y, weights, offset).score(find_score(loss, self.given.family))

    def residuals(
        self, X: Any, y: Any = None, kind: str | None = None, *, weights: Any = None, offset: Any = None
    ) -> Array:
        """Residuals `(m,)` as R defines them, and NaN in rows of weight 0.

        Args:
            X: The rows, `(m, p)`. It is a frame if the fit came from a formula.
            y: Their response, unless the frame holds it.
            kind: "response", the default, "pearson" or "deviance". For Cox: "martingale", the default, or "deviance".
            weights: `(m,)`.
            offset: That of these rows, if the fit had one that its formula does not supply.

        Examples:
            >>> fit = jr.fit(jr.GLM("binomial"), X[:, :2], y > 1)
            >>> np.allclose((fit.residuals(X[:, :2], y > 1, "deviance") ** 2).sum(), fit.deviance)
            True
        """
        return self._observed(X, y, weights, offset).residuals(kind or self.given.family.residual_kinds[0])

    def summary(self) -> text.Summary:
        """What `print` shows, with no row left out."""
        self._check_not_swept("summary")
        if not self.metadata.targets:
            return text.Summary(self._printed(whole=True))
        return text.Summary("\n\n".join(f"Target {j}: {fit.summary()}" for j, fit in enumerate(self._by_target())))

    def _named_grid(self, grid: Array | dict[str, Array]) -> dict[str, Array]:
        """The grid of the sweep that it came from."""
        return (
            grid if isinstance(grid, dict) else {"point" if "point" in self.settings else self.given.path_param: grid}
        )

    def _check_not_swept(self, method: str) -> None:
        if self.metadata.swept:
            raise TypeError(f"{method} is for one fit; choose a point first, as path[i] or path.select do")

    def _by_target(self) -> list[Self]:
        targets = range(self.status.shape[-1])
        return [self._map(operator.itemgetter(np.s_[..., j]), targets=False) for j in targets]

    def _observed(self, X: Any, y: Any, weights: Any, offset: Any) -> Observed:
        family, swept, trials = self.given.family, self.metadata.swept, None
        y, weights = frames.column_if_named(X, y, "y"), frames.column_if_named(X, weights, "weights")
        offset = frames.column_if_named(X, offset, "offset")
        frames.check_aligned(X=X, y=y, weights=weights, offset=offset)
        X = self._live_rows(X, weights)
        if y is None:
            if self.metadata.formula is None:
                raise TypeError("y is needed, since this fit was not made from a formula")
            y, trials = self.metadata.formula.response(X)
        eta = self.predict(X, offset=offset, link=True)
        eta = eta if swept else eta[None]
        m, response = eta.shape[1], family.read(y, eta.shape[1], self.classes)
        if response.classes != self.classes:
            raise ValueError(f"y holds the labels {response.classes}, and the fit was made with 0 and 1")
        if self.metadata.strata is not None and response.strata is None:
            raise ValueError("this fit has strata, so y needs them too")
        if response.y.shape != eta.shape[1:]:
            raise ValueError(f"y must have the shape of the predictions, {eta.shape[1:]}; got {response.y.shape}")
        weights = np.ones(m, bool) if weights is None else per_row(weights, "weights", m)
        return Observed(family, response.y, eta, weights if trials is None else weights * np.asarray(trials), swept)

    def _live_rows(self, X: Any, weights: Any) -> Any:
        """X, for a formula that must not look at the rows of weight 0."""
        formula = self.metadata.formula
        if formula is None or weights is None or is_traced(weights) or not frames.is_frame(X):
            return X
        live = np.asarray(per_row(frames.column_if_named(X, weights, "weights"), "weights", len(X))) != 0
        return formula.live_rows(X, live) if live.any() else X

    def _offset(self, X: Any, offset: Any) -> Any:
        if offset is None and self.metadata.offset:
            raise ValueError("this fit was made with an offset, so pass offset= for the new rows too")
        if offset is not None and self.metadata.has_any_offset and not self.metadata.offset:
            raise ValueError("this fit reads its offset from the frame, so offset= would count it twice; leave it out")
        offset, formula = frames.column_if_named(X, offset, "offset"), self.metadata.formula
        if formula is None or (own := formula.offset(X)) is None:
            return offset
        frames.check_aligned(X=X, offset=offset)
        return own if offset is None else own + per_row(offset, "offset", len(own))

    def _linear(self, X: Matrix) -> Array:
        """The linear predictor of one fit, at rows measured from `origin`."""
        raise NotImplementedError

    def _warm_start(self) -> Array | None:
        return None

    def _at_rows(self, function: Callable[..., Array], X: Any, *options: Any, **by_row: Any) -> Array:
        """Evaluate `function(one fit, rows, *options, **by_row)` for every point and target."""
        frames.check_aligned(X=X, **by_row)
        if self.metadata.formula is not None:
            X = self.metadata.formula.predictors(X)
        return self._at_design(function, as_matrix(frames.select(X, self.metadata.names)), options, by_row)

    def _at_design(self, function: Callable[..., Array], values: Any, options: Any, by_row: dict[str, Any]) -> Array:
        if values.shape[1] != self.origin.shape[1]:
            raise ValueError(f"X must have the {self.origin.shape[1]} columns of the fit; got shape {values.shape}")
        m = values.shape[0]
        wide = (
            [(m, cast(Any, self).eta_at_origin.shape[-1])]
            if self.metadata.targets or self.given.family.has_outputs
            else []
        )
        by_row = {name: None if own is None else per_row(own, name, m, *wide) for name, own in by_row.items()}
        boundary = Boundary.of([self.origin.dtype], (self, values, options, by_row))
        options, by_row = jax.tree.map(boundary.cast, (options, by_row))
        fit = self._for_predicting()
        if narrows(self.origin, boundary.dtype):
            fit = fit._with(origin=np.stack(split(self.origin.sum(0), boundary.dtype)))
        values = values.toarray() if self.is_costly and is_sparse(values) else values
        packed = None if self.is_costly else pack(values, values.shape, np.ones(values.shape[0], bool), None, boundary)
        if boundary.on_host and boundary.in_python and values.shape[0] and not packed:
            return boundary.call(_evaluate_in_runs, function, fit, values, options, by_row)
        return boundary.call(
            _evaluate, function, fit, packed[0] if packed else in_two_parts(values, boundary), options, by_row
        )

    def _compute(self, function: Callable[..., Array], *options: Any) -> Array:
        """As `_at_rows`, for a `function` that ignores the rows."""
        return self._at_design(function, np.zeros((0, self.origin.shape[1]), self.origin.dtype), options, {})

    def _parts(self) -> tuple[Self, dict[str, Any]]:
        """The fit without its common fields, and those fields."""
        return self._with(**dict.fromkeys(self.common)), {name: getattr(self, name) for name in self.common}

    def _map(self, function: Callable[[Array], Array], **metadata: Any) -> Self:
        own, common = self._parts()
        return jax.tree.map(function, own)._with(**common, metadata=self.metadata._replace(**metadata))

    def _point(self, position: Any) -> Self:
        """From a swept fit, one point, or one for each target."""
        xp = namespace(position, self.status)
        if np.ndim(position) == 0:
            return self._map(lambda leaf: xp.asarray(leaf)[position], swept=False)
        return self._map(
            lambda leaf: xp.take_along_axis(leaf, position.reshape(*[1] * (leaf.ndim - 1), -1), 0)[0],
            swept=False,
        )

    def _nan_if_failed(self, status: Array, inputs: Any = ()) -> Self:
        """With NaN in place of every number that `status`, or its own status, says is not to be trusted."""
        status = namespace(self.status, status).maximum(self.status, status)
        own, common = self._with(settings=None)._parts()
        return nan_where(own, status > 0, inputs)._with(**common, status=status, settings=self.settings)

    def _resized(self, **added: int) -> Self:
        """With so many zeros added to each axis of rows or columns, or so many entries cut off if it is negative."""
        fields = {}
        for name, axes in self.padded_axes.items():
            values = getattr(self, name)
            for axis, kind in enumerate(axes, self.metadata.swept and name not in self.common):
                if values is not None and added.get(kind):
                    values = resized(values, values.shape[axis] + added[kind], axis)
            fields[name] = values
        return self._with(**fields)

    def _for_predicting(self) -> Self:
        """Without what would make a program specific to the training data."""
        fit, metadata = Fit._without_rows(self), FitMetadata(self.metadata.swept, self.metadata.targets)
        return fit._with(given=fit.given._with(**dict.fromkeys(fit.given.settings_by_column())), metadata=metadata)

    def _without_rows(self) -> Self:
        """Without anything that has an entry for each training row, unless `predict` needs it."""
        unused = [name for name, axes in self.padded_axes.items() if "row" in axes]
        return self._with(**dict.fromkeys(unused), given=self.given.without_rows())

    def _summary(self, whole: bool) -> list[str]:
        raise NotImplementedError

    def _printed(self, whole: bool) -> str:
        formula = [] if self.metadata.formula is None else [f"Formula: {self.metadata.formula.text}"]
        summary = self._summary(whole) if self.converged else ["not converged"]
        return "\n".join([f"Fit of {self.model!r}", *formula, *text.modelled_class(self.classes), *summary])

    def __repr__(self) -> str:
        if not text.printable(self) or is_traced(self.status):
            return f"{type(self).__name__}(...)"
        if np.ndim(self.status):
            return f"Fit of {self.given!r}: {text.tally(self.converged, 'targets')}"
        return self._printed(whole=False)


def map_fits(function: Callable[[Fit], Any], tree: Any) -> Any:
    nodes, structure = jax.tree.flatten(tree, is_leaf=lambda node: isinstance(node, Fit))
    return jax.tree.unflatten(structure, [function(node) if isinstance(node, Fit) else node for node in nodes])


def set_aside_common(tree: Any) -> tuple[Any, list[dict[str, Any]]]:
    """The tree without the fields of its fits that all points and targets share, and those fields."""
    common: list[dict[str, Any]] = []
    map_fits(lambda fit: common.append(fit._parts()[1]), tree)
    return map_fits(lambda fit: fit._parts()[0], tree), common


def put_back_common(tree: Any, common: list[dict[str, Any]]) -> Any:
    parts = iter(common)
    return map_fits(lambda fit: fit._with(**next(parts)), tree)


def _link(fit: Fit, X: Matrix, offset: Array | None) -> Array:
    return fit._linear(X) if offset is None else (fit._linear(X).T + offset.T).T


def _response(fit: Fit, X: Matrix, offset: Array | None) -> Array:
    return fit.given.family.mean(_link(fit, X, offset).T).T


def _predicted_class(fit: Fit, X: Matrix, offset: Array | None) -> Array:
    """-1 where the prediction is NaN."""
    eta = _link(fit, X, offset).T
    return jnp.where(jnp.isnan(eta).any(range(eta.ndim - 1)), -1, fit.given.family.predicted_class(eta))


class _Shifted(Matrix):
    """A sparse or narrow matrix less a row, without making it dense."""

    origin: Array

    def rows(self, rows: Array | None) -> Array:
        return self.values.rows(rows) - self.origin

    def times(self, coef: Array, rows: Array | None = None) -> Array:
        return self.values.times(coef, rows) - (coef * self.origin).sum(-1, keepdims=True)


def _evaluate_in_runs(
    function: Callable[..., Array], fit: Fit, X: Array, options: Any, by_row: dict[str, Any]
) -> Array:
    """Host rows go through one buffer of a size class, since a whole copy would cost more than its use."""
    (m, p), dtype, axis = X.shape, fit.origin.dtype, int(fit.metadata.swept)
    origin, width = fit.origin.sum(0, dtype=np.result_type(X.dtype, dtype)), p
    if fit.is_costly:
        length = size_class(max(m, _FEWEST_COSTLY_ROWS), 8)
    else:
        width = size_class(p) if p > _FEWEST_COLUMNS else _FEWEST_COLUMNS
        most = max(current_device().chunk_bytes // 32 // (width * dtype.itemsize), _FEWEST_ROWS)
        length = min(coarse_class(m, _FEWEST_ROWS) if fit.status.size == 1 else size_class(m, 4), most)
    buffer, fit, results = aligned_empty((length, width), dtype), fit._resized(column=width - p), []
    for start in range(0, m, length):
        rows = X[start : start + length]
        part = jax.tree.map(partial(resized, length=length), index(by_row, np.s_[start : start + length]))
        result = to_host(_evaluate(function, fit, subtract_into(buffer, rows, origin), options, part))
        results.append(result[(slice(None),) * axis + (slice(len(rows)),)])
    return np.concatenate(results, axis)


@compiled
def _evaluate(function: Callable[..., Array], fit: Fit, rows: Any, options: Any, by_row: dict[str, Any]) -> Array:
    """`rows` is a packed matrix, the two parts of a dense one, or an array that is measured from `origin` already."""
    if isinstance(rows, Matrix):
        X: Matrix = _Shifted(rows, fit.origin.sum(0))
    else:
        X = Matrix(measured_from(fit.origin, rows) if isinstance(rows, tuple) else rows)
    own, common = fit._parts()

    def one(own: Fit, by_row: dict[str, Any]) -> Array:
        return function(own._with(**common), X, *options, **by_row)

    if fit.metadata.targets:
        one = jax.vmap(one, (-1, jax.tree.map(lambda values: None if values.ndim == 1 else -1, by_row)), -1)
    if not fit.metadata.swept:
        return one(own, by_row)
    return each(lambda own: one(own, by_row), own) if fit.is_costly else jax.vmap(one, (0, None))(own, by_row)
