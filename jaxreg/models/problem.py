"""The contract between a model and the one engine that fits, sweeps and cross-validates all of them."""

from dataclasses import KW_ONLY
from typing import Any, NamedTuple, Self, cast

import jax
import jax.numpy as jnp

from jaxreg.core.device import Device
from jaxreg.core.linalg import epsilon
from jaxreg.core.programs import forwarding
from jaxreg.core.tree import Array, Index, Node, index, static
from jaxreg.data.dataset import Dataset
from jaxreg.data.training import at_rows
from jaxreg.results.fit import Fit
from jaxreg.solvers.accuracy import Accuracy
from jaxreg.solvers.base import Solver
from jaxreg.solvers.path import Settings

SETS_AT_ONCE = 33  # training sets: 32 folds and all rows. More are solved in groups
_LEVERAGE_MARGIN = 0.4  # a leverage within this power of epsilon of 1 counts as 1


class Plan(NamedTuple):
    """What is known about a call before its values are, and how its work is cut up. Sizes include any padding."""

    n: int
    p: int
    sets: int  # training sets
    points: int
    targets: int
    itemsize: int
    x_bytes: int
    sparse: bool
    solver: Solver | None  # the caller's choice
    precise: bool  # every point is solved as a single fit is
    sweeps: bool
    traced: bool  # the call may be differentiated
    first_try: bool  # a plain call, which is repeated with more care if it fails
    device: Device
    repeats: int = 1  # points of the grid that share each of `points`
    outputs: int = 1  # of one fit
    row_shards: int = 1
    target_shards: int = 1
    # So many are worked on at once.
    chunk_sets: int = 1
    chunk_points: int = 1
    chunk_targets: int = 1
    block_size: int = 1  # of those points, the ones that are solved side by side

    @property
    def is_grouped(self) -> bool:
        """Whether the training sets are worked on a few at a time."""
        return self.chunk_sets < self.sets

    @property
    def is_dense(self) -> bool:
        """Whether X is held as plain floats."""
        return not self.sparse and self.x_bytes == self.n * self.p * self.itemsize

    @property
    def is_tall(self) -> bool:
        """Whether a product with a Gram matrix costs less than one with the rows, and those matrices are small."""
        held = 3 * min(self.sets, 32) * self.p**2 * self.itemsize
        cheap = not self.sparse or self.p**2 * self.itemsize <= self.x_bytes
        return cheap and self.p <= max(0.6 * self.n, 128) and held <= max(1.5 * self.x_bytes, 1 << 29)


class Cost(NamedTuple):
    """A rough bill, in array entries and operations, from which the engine chooses its padding and its chunks."""

    per_set: float
    per_lane: float  # for one training set, point and target
    operations: float
    per_fit: float  # held by each returned fit
    shared: float = 0
    per_task: float = 0  # for one training set and target
    per_solve: float = 0  # for a lane while it is being solved
    sets: int = SETS_AT_ONCE  # the training sets that are best solved together
    block: int = 1  # the points that are best solved together
    shares_work: bool = True  # between points and between training sets
    batches_targets: bool = True


class Solution(Node):
    """The answers for K training sets and B points. Every array starts with `(K, B)`."""

    status: Array
    _: KW_ONLY
    found: dict[str, Array] | None = None  # settings that were solved for

    def repeated(self, points: int) -> Self:
        """From the answers at one point, which hold at all."""
        return jax.tree.map(lambda values: jnp.repeat(values, points, 1), self)


class Problem(Node):
    """One model, one target and K training sets, of which the last is all rows if a fit on them is wanted.

    `settings` maps each swept setting to its values `(B,)`; it is empty for the model's own settings. The methods
    up to `refit` are called from Python in a plain call, so they do their arithmetic in `@compiled` functions.
    """

    model: Any
    data: Dataset
    accuracy: Accuracy
    plan: Plan = static()

    def solve(self, settings: Settings, start: Array | None) -> Solution:
        """Solve to full accuracy. `start` is a guess at the coefficients, `(K or 1, B, p)`."""
        raise NotImplementedError

    def solve_path(self, settings: Settings, carry: Any) -> tuple[Solution, Any]:
        """Solve the next points of a sweep, which come simplest first, from what the last ones left in `carry`."""
        return self.solve(settings, None), carry

    def start_path(self) -> Any:
        """The first `carry`."""
        return None

    def is_exact(self, fits: Any) -> bool:
        """Whether these fits from `solve_path` are as accurate as those of `solve`."""
        return True

    def refit(self, settings: Settings, start: Array | None) -> tuple[Solution, Settings]:
        """`solve` for the last training set. It may add points after those asked for, so it returns the settings."""
        return of_last_set(self).solve(settings, start), settings

    def last(self) -> Self:
        """The problem of the last training set alone."""
        raise NotImplementedError

    def default_grid(self, model: Any, count: int) -> Array:
        """Values of the `path_param` on the last training set, from the simplest model to the most complex."""
        raise NotImplementedError

    def knots(self, count: int) -> Array:
        """The default grid of a `ragged` model, padded by repeating its last point."""
        raise NotImplementedError

    def predict(self, solution: Any, fold: Index, rows: Array | None) -> Array:
        """One training set's linear predictor at some rows of the data, `(B, m)`, without the offset.

        Several outputs add a first axis.
        """
        raise NotImplementedError

    def with_offset(self, eta: Array, rows: Array | None) -> Array:
        data = self.data
        return (
            eta
            if data.offset is None
            else eta + at_rows(self.model.family.arrange_offset(data.offset, data.weights), rows)
        )

    def predict_left_out(self, solution: Any, settings: Settings) -> Array:
        """Each row's linear predictor from all the others, `(B, n)`, by its leverage. It is NaN where that is 1."""
        problem, count = self.last(), self.data.count
        if (lam := settings.get("lam", getattr(self.model, "lam", None))) is not None:
            settings = settings | {"lam": jnp.atleast_1d(lam) * (count - 1) / count}  # the loss is a mean over the rows
        solution = index(problem.solve(settings, None), -1)
        fits, y = cast(Any, problem.summarise(solution, settings)), self.data.y_less_offset
        slack = jnp.where(1 - fits.leverage > epsilon(y) ** _LEVERAGE_MARGIN, 1 - fits.leverage, jnp.nan)
        return y - (y - problem.predict(solution, -1, None)) / slack

    def squared_errors(self, solution: Any) -> tuple[Array, Array] | None:
        """Each fold's held-out mean squared error `(folds, B)` and whether to trust it, if there is a short cut."""
        return None

    def summarise(self, solution: Any, settings: Settings) -> Fit:
        """The fits, with a leading axis B, from the last training set's solution."""
        raise NotImplementedError

    def fit_fields(self, solution: Solution, settings: Settings) -> dict[str, Any]:
        """Those that every fit has."""
        settings = settings | (solution.found or {})
        return {"status": solution.status, "settings": settings, "given": self.model, "origin": self.data.origin}


@forwarding
def of_last_set(problem: Any) -> Any:
    return problem.last()


def lanes(settings: Settings) -> int:
    return max(map(len, settings.values()), default=1)
