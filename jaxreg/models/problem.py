"""The contract between a model and the one engine that fits, sweeps and cross-validates all of them."""

from dataclasses import KW_ONLY
from typing import Any, NamedTuple, Self

from jaxreg.core.tree import Array, Node, static
from jaxreg.data.dataset import Design, Target
from jaxreg.results.fit import Fit
from jaxreg.solvers.accuracy import Accuracy
from jaxreg.solvers.base import Solver

Settings = dict[str, Array]  # each swept setting's values


class Sizes(NamedTuple):
    n: int
    p: int
    sets: int  # training sets
    points: int
    targets: int
    itemsize: int
    x_bytes: int
    sparse: bool = False
    precise: bool = True  # every point is solved as a single fit is
    solver: Solver | None = None  # the caller's choice
    traced: bool = False  # the call may be differentiated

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
    """A rough bill, in array entries and operations, from which the engine chooses its chunks."""

    per_set: float
    per_lane: float  # for one training set, point and target
    operations: float
    per_fit: float  # held by each returned fit
    shared: float = 0
    per_task: float = 0  # for one training set and target
    sets: int = 33  # the training sets that are best solved together
    block: int = 1  # the points that are best solved together
    streams: bool = False  # more than `block` points at once would gain nothing
    batches_targets: bool = True


class Brief(Node):
    """What a call will ask of a problem."""

    accuracy: Accuracy
    grid: dict[str, Array]  # the swept values that are known beforehand
    test_rows: Array | None  # (folds, m), where each fold will be asked to predict, if that is not all rows
    test_weights: Array | None
    sizes: Sizes = static()
    block: int = static()
    sweeps: bool = static()
    needs_grid: bool = static()
    leave_one_out: bool = static()  # the one fold is all rows, and each row is to be predicted from the others


class Solution(Node):
    """The answers for K training sets and B points. Every array starts with `(K, B)`."""

    status: Array
    _: KW_ONLY
    found: dict[str, Array] | None = None  # settings that were solved for


class Problem(Node):
    """One model, one target and K training sets, of which the last is all rows if a fit on them is wanted.

    `settings` maps each swept setting to its values `(B,)`; it is empty for the model's own settings.
    """

    model: Any
    brief: Brief
    design: Design
    target: Target

    @property
    def response(self) -> Array:
        """y less the offset, for a loss that depends on no more."""
        return self.target.y if self.target.offset is None else self.target.y - self.target.offset

    def default_grid(self, model: Any, count: int) -> Array:
        """Values of the first setting on the last training set, from the simplest model to the most complex."""
        raise NotImplementedError

    def begin(self) -> Any:
        """What `advance` carries from one chunk of the grid to the next."""
        return None

    def advance(self, settings: Settings, carry: Any) -> tuple[Solution, Any]:
        """Solve the next points of a sweep, which come simplest first."""
        return self.solve(settings, None), carry

    def solve(self, settings: Settings, start: Array | None) -> Solution:
        """Solve to full accuracy. `start` is a guess at the coefficients, `(K or 1, B, p)`."""
        raise NotImplementedError

    def last(self) -> Self:
        """The problem of the last training set alone."""
        raise NotImplementedError

    def predict(self, solution: Any, fold: Array, rows: Array | None) -> Array:
        """One training set's linear predictor at some rows of the data, `(B, m)`, without the offset."""
        raise NotImplementedError

    def squared_errors(self, solution: Any, settings: Settings) -> tuple[Array, Array] | None:
        """Each fold's held-out mean squared error `(folds, B)` and whether to trust it, if there is a short cut."""
        return None

    def summarise(self, solution: Any, settings: Settings) -> Fit:
        """The fits, with a leading axis B, from the last training set's solution."""
        raise NotImplementedError


def lanes(settings: Settings) -> int:
    return max(map(len, settings.values()), default=1)
