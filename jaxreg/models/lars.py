"""Least angle regression and its relatives."""

from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxreg.core.failure import Status, status_where
from jaxreg.core.linalg import divide
from jaxreg.core.roots import tangent_of
from jaxreg.core.tree import Array
from jaxreg.data.columns import Scaling
from jaxreg.models.base import option, setting
from jaxreg.models.least_squares import LeastSquaresModel, LeastSquaresProblem
from jaxreg.models.linear import Coefficients
from jaxreg.models.problem import Settings
from jaxreg.penalties.base import TALL_END
from jaxreg.solvers.homotopy import Knots, walk

_KNOTS_PER_COLUMN = {"lasso": 3, "lar": 1, "stagewise": 8, "stepwise": 1}


class Lars(LeastSquaresModel):
    """An exact piecewise-linear path, on the scale of `Lasso`. The default grid is its knots.

    `kind` is "lasso"; "lar", which never drops a column; "stagewise", the limit of tiny stagewise steps; or
    "stepwise", which adds the column most correlated with the residual and refits. A stepwise fit at `lam` is
    the first whose largest remaining gradient is at most `lam`.

    >>> path = jr.path(jr.Lars(), X, y)
    >>> len(path), float(path.grid[-1]), np.allclose(path.coef[4], jr.fit(jr.Lasso(path.grid[4]), X, y).coef)
    (11, 0.0, True)
    """

    lam: Array | None = setting(kw_only=False)
    kind: str = option(default="lasso")
    standardize: bool = option(default=True)

    first = "lam"
    ragged = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kind not in _KNOTS_PER_COLUMN:
            raise ValueError(f"kind must be one of {', '.join(map(repr, _KNOTS_PER_COLUMN))}; got {self.kind!r}")

    def most_knots(self, n: int, p: int) -> int:
        per_column = _KNOTS_PER_COLUMN[self.kind]
        return per_column * min(n, p) + 1 + 8 * (per_column - 1)

    def default_values(self, n: int, p: int, count: int | None) -> Array | int:
        return int(count or self.most_knots(n, p))

    def shared_grid(self, values: Array) -> Array:
        top = values[..., :1, :]
        return super().shared_grid(jnp.maximum(values, TALL_END * top))

    def problem_type(self) -> type[LeastSquaresProblem]:
        return LarsProblem


class LarsProblem(LeastSquaresProblem):
    @property
    def _price(self) -> Array:
        return divide(self.columns.inverse_scale > 0, Scaling.of(self.columns, self.model.standardize).scale[:, 0])

    def _walk(self, traced_through: bool) -> Knots:
        (n, p), brief = self.design.X.shape, self.brief
        stop = lax.stop_gradient(0 if brief.needs_grid else brief.grid.get("lam", self.model.lam).min())
        stop = jnp.where(brief.accuracy.max_steps > 0, stop, jnp.inf)
        sizes = min(n, p), self.model.most_knots(n, p)
        return self.columns.grams().each(
            partial(walk, kind=self.model.kind, stop=stop, sizes=sizes, traced_through=traced_through),
            self.products,
            self._price,
            self.ranks,
        )

    def worked_out(self) -> Self:
        knots = lax.stop_gradient(self)._walk(False)
        if self.model.kind == "stagewise":  # resting coefficients remember the whole path
            through = self._walk(True)
            knots = knots._with(lam=knots.lam + tangent_of(through.lam), coef=knots.coef + tangent_of(through.coef))
        return self._with(factors=knots)

    def default_grid(self, model: Any, count: int) -> Array:
        knots = lax.stop_gradient(self.factors.lam[-1])
        if count == len(knots):
            return knots.at[-1].set(0)
        return knots[0] * TALL_END ** jnp.linspace(0, 1, count, dtype=knots.dtype)

    def solve(self, settings: Settings, start: Array | None) -> Coefficients:
        lam, kind = self.values("lam", settings), self.model.kind

        def at(knots: Knots) -> tuple[Array, Array]:
            reached = knots.lam <= lam[:, None]
            after, exact = reached.argmax(-1), knots.lam == lam[:, None]
            if kind == "stepwise":
                after = jnp.where(exact.any(-1), exact.argmax(-1), after)
            before = jnp.maximum(after - 1, 0)
            share = divide(lam - knots.lam[after], knots.lam[before] - knots.lam[after])[:, None] * (kind != "stepwise")
            return knots.coef[after] + share * (knots.coef[before] - knots.coef[after]), ~reached.any(-1)

        unit, unreached = jax.vmap(at)(self.factors)
        mask = unit != 0
        if kind == "stepwise":
            unit = self.on_chosen(unit, mask)
        elif kind != "stagewise":
            signs = jnp.sign(lax.stop_gradient(-self.loss.at(unit).gradient if kind == "lar" else unit))
            unit = self.on_chosen(unit, mask, lam[:, None], signs * self._price[:, None])
        return self.coefficients(unit, mask.sum(-1), status_where(unreached, Status.OUT_OF_STEPS))
