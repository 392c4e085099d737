"""Least squares on a subset of the columns, found exactly or greedily."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.failure import Status, status_where
from jaxreg.core.flow import each
from jaxreg.core.linalg import contract, whitener
from jaxreg.core.programs import compiled, frozen
from jaxreg.core.tree import Array
from jaxreg.data import frames
from jaxreg.data.columns import Gram
from jaxreg.direct.exhaustive import enumerate_subsets, enumeration_work, jitter, leaps_and_bounds
from jaxreg.direct.greedy import Search
from jaxreg.models.base import option, setting
from jaxreg.models.least_squares import LeastSquaresModel, LeastSquaresProblem, counts_up_to
from jaxreg.models.linear import Coefficients
from jaxreg.models.problem import Cost, Plan, Settings
from jaxreg.results.linear import LinearFit

_MOST_SEARCHED = 50
_QUICK_ENUMERATION, _MOST_ENUMERATION = 2e7, 2e10


class SubsetModel(LeastSquaresModel[LinearFit]):
    size: int | None = setting(kw_only=False, simpler=-1, fixed=True, whole=True)
    include: Any = option(default=())

    path_param = "size"
    selects_columns = True

    def __post_init__(self) -> None:
        super().__post_init__()
        include = np.atleast_1d(() if self.include is None else self.include)
        if include.ndim != 1 or (include.size and include.dtype.kind not in "iuUO"):
            raise TypeError(f"include must list names or positions of columns, such as [0, 3]; got {self.include!r}")
        vars(self)["include"] = tuple(sorted(set(include.tolist())))

    def with_column_names(self, names: tuple[str, ...] | None) -> Self:
        if not any(isinstance(column, str) for column in self.include):
            return self
        masks = [frames.columns_named(column, names, "include") for column in self.include]
        return self.replace(include=np.flatnonzero(np.any(masks, 0)))

    def default_values(self, n: int, p: int, count: int | None) -> Array | int:
        return counts_up_to(len(self.include), min(p, n - 1 - self.intercept), count)

    def check(self, n: int, p: int) -> None:
        super().check(n, p)
        if any(not 0 <= j < p for j in self.include):
            raise ValueError(f"include must list columns from 0 to {p - 1}; got {list(self.include)}")
        if not len(self.include) <= (self.size or 0) <= p:
            raise ValueError(
                f"size counts the {len(self.include)} included columns, and cannot exceed the {p} of X; got {self.size}"
            )


class SubsetProblem(LeastSquaresProblem):
    """`factors` holds the coefficients at every size, and whether the search finished."""

    def searches(self, function: Any, *more: Array) -> Any:
        fixed, forced = (frozen(self), np.isin(np.arange(self.data.X.shape[1]), self.model.include))

        def one(gram: Gram, products: Array, alive: Array, rank: Array, *more: Array) -> Any:
            return function(Search(gram, products, alive, forced, rank), *more)

        return fixed.columns.grams().each(
            one, fixed.products, fixed.columns.inverse_scale > 0, fixed.columns.ranks(), *more
        )

    @compiled
    def solve(self, settings: Settings, start: Array | None) -> Coefficients:
        size, (coefs, finished) = self.values("size", settings), self.factors
        unit = coefs[:, size]
        status = jnp.maximum(
            status_where(~finished[:, None], Status.OUT_OF_STEPS),
            status_where(size < len(self.model.include), Status.UNREACHABLE),
        )
        return self.coefficients(self.on_chosen(unit, unit != 0), (unit != 0).sum(-1), status)


class Stepwise(SubsetModel):
    """Least squares on columns that are chosen greedily, by the residual sum of squares.

    Args:
        size: The number of columns. Leave it out for a verb that sweeps it.
        intercept: Whether to fit an intercept.
        include: Columns that are always in, by name or position. They count towards `size`.
        direction: "forward", "backward", or "both", which swaps columns after each addition while that helps.

    References:
        Miller (2002), "Subset Selection in Regression".

    Examples:
        >>> np.flatnonzero(jr.fit(jr.Stepwise(3, include=[9]), X, y).coef).tolist()
        [0, 1, 9]
    """

    direction: str = option(default="forward")

    pads_columns = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.direction not in ("forward", "backward", "both"):
            raise ValueError(f'direction must be "forward", "backward" or "both"; got {self.direction!r}')

    def check(self, n: int, p: int) -> None:
        super().check(n, p)
        if self.direction == "backward" and p + self.intercept > n:
            raise ValueError(
                'direction="backward" starts from all columns, so it needs more rows than columns; use "forward"'
            )

    def problem_type(self) -> type[LeastSquaresProblem]:
        return StepwiseProblem


class StepwiseProblem(SubsetProblem):
    def with_shared_work(self) -> Self:
        coefs = self.searches(lambda search: getattr(search, self.model.direction)(self.model.size))
        return self._with(factors=(coefs, jnp.ones(len(coefs), bool)))


class BestSubset(SubsetModel):
    """Least squares on the columns with the least residual sum of squares, found by exact search.

    Any size can be searched among up to 50 columns beyond those in `include`, given more rows than columns. With more
    columns only small sizes can, such as 4 of 200.

    Args:
        size: The number of columns. Leave it out for a verb that sweeps it.
        intercept: Whether to fit an intercept.
        include: Columns that are always in, by name or position. They count towards `size`.

    References:
        Furnival and Wilson (1974), "Regressions by leaps and bounds".

    Examples:
        >>> np.flatnonzero(jr.fit(jr.BestSubset(3), X, y).coef).tolist()
        [0, 1, 2]
    """

    always_gram = True

    def enumerates(self, n: int, p: int) -> bool:
        free, size = p - len(self.include), (self.size or 0) - len(self.include)
        work = sum(enumeration_work(free, k) for k in range(min(size, 12) + 1)) if size <= 12 else math.inf
        branches = free <= (_MOST_SEARCHED if n > p + 1 else 24)
        if not branches and work > _MOST_ENUMERATION:
            raise ValueError(
                f"an exact search for size {self.size} among {p} columns and {n} rows would not finish; ask for "
                f"smaller sizes, give at most {_MOST_SEARCHED} columns and more rows than columns, or use jr.Stepwise"
            )
        return not branches or (size <= 2 and work <= _QUICK_ENUMERATION)

    def check(self, n: int, p: int) -> None:
        super().check(n, p)
        self.enumerates(n, p)

    def cost(self, plan: Plan) -> Cost:
        visited = min(1.7 ** min(plan.p, 60), float(plan.p) ** min(self.size or 0, 12))
        operations = min(1e3 * plan.sets * plan.targets * visited, 1e15)
        return super().cost(plan)._replace(operations=operations, batches_targets=False)

    def problem_type(self) -> type[LeastSquaresProblem]:
        return BestSubsetProblem


class BestSubsetProblem(SubsetProblem):
    def _greedy_fit(self, size: int) -> tuple[Array, Array]:
        """Coefficients `(K, p)`, corrected against the rows, and each column's product with their residual."""
        basis, columns = self.searches(lambda search: search.filled(size)), self.columns
        inverse_root, weights = basis.table * basis.active[:, None], columns.training.row_weights()[:, None]

        def with_residual(unit: Array) -> Array:
            residual = self.data.y_less_offset - self.null.intercept - columns.times(unit[:, None])
            return columns.transposed_times(weights * residual)[:, 0]

        unit = basis.coef + contract("krp,krq,kq->kp", inverse_root, inverse_root, with_residual(basis.coef))
        return unit, with_residual(unit)

    def with_shared_work(self) -> Self:
        model, (n, p), fixed = self.model, self.data.X.shape, frozen(self)
        forced = np.array(model.include, int)
        free, most = np.setdiff1d(np.arange(p), forced), model.size - len(forced)
        wanted = jnp.arange(len(free) + 1) <= most if self.plan.sweeps else jnp.arange(len(free) + 1) == most
        enumerates = model.enumerates(n, p)

        def search(own: tuple[Array, ...]) -> tuple[Array, Array]:
            whole, products, reference, with_residual = own
            gram, reference = whole[np.ix_(free, free)], reference[free]
            if len(forced):
                whiten = whitener(whole[np.ix_(forced, forced)][None], jitter(gram))[0]
                loadings = contract("ij,jp->ip", whiten, whole[np.ix_(forced, free)])
                gram -= contract("ip,iq->pq", loadings, loadings)
            if not enumerates:
                first, max_turns = -jnp.abs(products[free]), self.accuracy.max_steps
                masks, finished = leaps_and_bounds(gram, reference, wanted, first, max_turns)
                return masks[: most + 1], finished
            subsets = [enumerate_subsets(gram, reference, with_residual[free], k + 1, most) for k in range(most)]
            return jnp.stack([jnp.zeros(len(free), bool), *subsets]), jnp.array(True)

        reference = fixed._greedy_fit(model.size if enumerates else p)
        masks, finished = each(search, (fixed.columns.gram, fixed.products, *reference))
        masks = jnp.ones((len(masks), model.size + 1, p), bool).at[:, len(forced) :, free].set(masks)

        def refit(search: Search, masks: Array) -> Array:
            return jax.vmap(lambda mask: search._with(alive=search.alive & mask).filled(model.size).coef)(masks)

        return self._with(factors=(self.searches(refit, masks), finished))
