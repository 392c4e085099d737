"""Least angle regression and its relatives."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxreg.core.failure import Status, status_where
from jaxreg.core.flow import batch_max, if_any
from jaxreg.core.linalg import divide
from jaxreg.core.programs import compiled, frozen
from jaxreg.core.roots import tangent_of
from jaxreg.core.tree import Array, Converted, static
from jaxreg.data.columns import Gram, Scaling
from jaxreg.direct.knots import Knots, LarsPath
from jaxreg.models.base import option, setting
from jaxreg.models.least_squares import LeastSquaresModel, LeastSquaresProblem
from jaxreg.models.linear import Coefficients
from jaxreg.models.problem import Settings
from jaxreg.penalties.base import TALL_END
from jaxreg.results.linear import LinearFit

_KNOTS_PER_COLUMN = {"lasso": 3, "lar": 1, "stagewise": 8, "stepwise": 1}
_ROOM_GROWTH = 3


class Lars(LeastSquaresModel[LinearFit]):
    """An exact piecewise-linear path, on the scale of `Lasso`. The default grid is its knots.

    Args:
        lam: The largest gradient that is left. A stepwise fit is the first on its path that leaves no more.
        intercept: Whether to fit an intercept, which is never penalised.
        kind: "lasso"; "lar", which never drops a column; "stagewise", the limit of tiny stagewise steps; or "stepwise",
            which adds the column most correlated with the residual, and refits.
        standardize: Whether the columns are first scaled to unit sd.

    References:
        Efron, Hastie, Johnstone and Tibshirani (2004), "Least angle regression".

    Examples:
        >>> path = jr.path(jr.Lars(), X, y)
        >>> len(path), float(path.grid[-1]), np.allclose(path.coef[4], jr.fit(jr.Lasso(path.grid[4]), X, y).coef)
        (11, 0.0, True)
    """

    lam: Converted[Array | None] = setting(kw_only=False)
    kind: str = option(default="lasso")
    standardize: bool = option(default=True)
    knot_room: int = static(default=1, init=False)  # times the usual number of knots

    path_param = "lam"
    selects_columns = True
    ragged = True
    pads_columns = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kind not in _KNOTS_PER_COLUMN:
            raise ValueError(f"kind must be one of {', '.join(map(repr, _KNOTS_PER_COLUMN))}; got {self.kind!r}")

    def knot_capacity(self, n: int, p: int) -> int:
        per_column = _KNOTS_PER_COLUMN[self.kind]
        return self.knot_room * (per_column * min(n, p) + 1 + 8 * (per_column - 1))

    def with_longer_grid(self) -> Self | None:
        return self._with(knot_room=_ROOM_GROWTH * self.knot_room) if _KNOTS_PER_COLUMN[self.kind] > 1 else None

    def default_values(self, n: int, p: int, count: int | None) -> Array | int:
        return int(count or self.knot_capacity(n, p))

    def shared_grid(self, values: Array) -> Array:
        top = values[..., :1, :]
        return super().shared_grid(jnp.maximum(values, TALL_END * top))

    def problem_type(self) -> type[LeastSquaresProblem]:
        return LarsProblem


class LarsProblem(LeastSquaresProblem):
    @property
    def _factor(self) -> Array:
        return divide(self.columns.inverse_scale > 0, Scaling.of(self.columns, self.model.standardize).scale[:, 0])

    def _for_each_set(self, function: Callable[..., Any], *arguments: Any) -> Any:
        def of_set(gram: Gram, products: Array, factor: Array, rank: Array, *arguments: Any) -> Any:
            return function(LarsPath(gram, products, factor, rank, self.model.kind), *arguments)

        return self.columns.grams().each(of_set, self.products, self._factor, self.columns.ranks(), *arguments)

    def _first_knots(self, differentiable: bool) -> Knots:
        (n, p), least_lam = self.data.X.shape, frozen(self.model.lam)
        stop, capacity = jnp.where(self.accuracy.max_steps > 0, least_lam, jnp.inf), self.model.knot_capacity(n, p)
        return self._for_each_set(lambda path: path.follow(*path.start(min(n, p)), stop, capacity, differentiable))

    def with_shared_work(self) -> Self:
        knots = frozen(self)._first_knots(False)
        if self.model.kind == "stagewise":  # resting coefficients remember the whole path
            through = self._first_knots(True)
            knots = knots._with(lam=knots.lam + tangent_of(through.lam), coef=knots.coef + tangent_of(through.coef))
        return self._with(factors=knots)

    def knots(self, count: int) -> Array:
        return frozen(self.factors.lam[-1, :count]).at[-1].set(0)

    def default_grid(self, model: Any, count: int) -> Array:
        top = frozen(self.factors.lam[-1, 0])
        return top * TALL_END ** jnp.linspace(0, 1, count, dtype=top.dtype)

    def _between_knots(self, knots: Knots, lam: Array) -> tuple[Array, Array]:
        """The coefficients `(B, p)` at each `lam`, and whether the knots reach that far."""
        reached, stepwise = knots.lam <= lam[:, None], self.model.kind == "stepwise"
        after, exact = reached.argmax(-1), knots.lam == lam[:, None]
        if stepwise:
            after = jnp.where(exact.any(-1), exact.argmax(-1), after)
        before = jnp.maximum(after - 1, 0)
        share = divide(lam - knots.lam[after], knots.lam[before] - knots.lam[after])[:, None] * (not stepwise)
        return knots.coef[after] + share * (knots.coef[before] - knots.coef[after]), jnp.any(reached, -1)

    def _past_first_knots(self, lam: Array, unit: Array, reached: Array) -> tuple[Array, Array]:
        """Fill in the points that are not yet `reached`, from further stretches of the path."""

        def of_set(path: LarsPath, knots: Knots, unit: Array, reached: Array) -> tuple[Array, Array]:
            def next_stretch(state: tuple[Any, ...]) -> tuple[Any, ...]:
                basis, end, unit, reached, _ = state
                more = path.follow(basis, end, lam.min(), len(knots.lam))
                found, arrived = self._between_knots(more, lam)
                unit = jnp.where(reached[:, None], unit, found)
                return more.basis, more.end, unit, reached | arrived, more.end.tau < end.tau

            state = (knots.basis, knots.end, unit, reached, self.accuracy.max_steps > 0)
            return lax.while_loop(lambda s: batch_max(s[4] & ~s[3].all()), next_stretch, state)[2:4]

        return self._for_each_set(of_set, self.factors, unit, reached)

    @compiled
    def solve(self, settings: Settings, start: Array | None) -> Coefficients:
        lam, kind = self.values("lam", settings), self.model.kind
        unit, reached = jax.vmap(self._between_knots, (0, None))(self.factors, lam)
        if kind in ("lasso", "stagewise"):  # only these drop columns, and so have no bound on their knots
            fixed, first = frozen((self, (lam, unit, reached)))
            further, arrived = if_any(~reached, lambda: fixed._past_first_knots(*first), lambda: first[1:])
            # A stagewise path is differentiated along its first stretch alone.
            unknown = tangent_of(jnp.where(reached, 0, jnp.nan) * (lam + self.products.sum()))[..., None]
            unit, reached = jnp.where(reached[..., None], unit, further) + unknown, arrived
        mask = unit != 0
        if kind == "stepwise":
            unit = self.on_chosen(unit, mask)
        elif kind != "stagewise":
            signs = jnp.sign(frozen(-self.datafit.at(unit).gradient if kind == "lar" else unit))
            unit = self.on_chosen(unit, mask, lam[:, None], signs * self._factor[:, None])
        return self.coefficients(unit, mask.sum(-1), status_where(~reached, Status.OUT_OF_STEPS))
