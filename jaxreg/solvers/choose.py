"""Which solver a problem gets. Every threshold of that choice is in this file; all were measured on a CPU."""

import dataclasses
from typing import Any, Literal, NamedTuple

from jaxreg.core.csr import VECTORS_PER_BATCH
from jaxreg.core.device import on_cpu
from jaxreg.penalties.base import Penalty
from jaxreg.penalties.elastic_net import L1
from jaxreg.solvers.accuracy import DEFAULT_MAX_STEPS
from jaxreg.solvers.active_set import ActiveSet
from jaxreg.solvers.base import Solver
from jaxreg.solvers.prox_newton import ProxNewton
from jaxreg.solvers.splitting import FISTA, Hybrid, Splitting
from jaxreg.solvers.working_set import Stage, WorkingSet

# Solving on all columns, with a p x p matrix for each training set.
_FEW_COLUMNS = 128  # it is cheap whatever the rows
_MOST_HELD = 2000  # columns, if there are also so many rows for each:
_ROWS_PER_HELD_COLUMN = 4
_MOST_PIVOTED = 600  # beyond this, pivoting loses to FISTA on well-conditioned columns
_MOST_PIVOTED_SQUARE = 1400  # but least squares on fewer rows than this for each column seldom has those:
_ROWS_PER_COLUMN_OF_SQUARE = 30
_WIDE_FROM = 2.4  # columns for each row, from which a working set saves more than it costs

# Working sets.
_FEW_ROWS = 300  # the lasso pivots from the start
_MANY_ROWS = 1000  # a tableau takes so much memory that only wide data keeps one in reserve
_MOST_PIVOTED_ALONE, _MOST_PIVOTED_IN_FOLDS = 512, 256  # in a precise solve
_MOST_KEPT_ENTRIES = 1 << 26  # of X, in the copies that a working set takes
_PATIENCE_SQUARES, _PATIENCE_OTHERS = 100, 400  # FISTA's steps in one round, after which pivoting would be quicker
_UNION_PER_ROW_LASSO, _UNION_PER_ROW_OTHERS = 4, 8  # about the most columns that ten folds use between them
_SWEEP_WIDTHS, _PRECISE_WIDTHS = (3 / 16, 3 / 8, 9 / 16, 3 / 4), (1 / 8, 1 / 2)  # as shares of those
_SPARSE_SHARE = 4  # a sparse X first tries a working set of one column in so many,
_FEWEST_SPARSE = 8192  # but of no fewer than this, or than it has rows

_MOST_INVERTED = 4000
_ADMM_STEPS = 24  # that a round of ADMM typically takes
_LOW_PRECISION_FROM = 100_000  # entries in a product, from which float32 repays its copy
_LARGE_PRODUCT = 500_000
_ACCELERATOR_WIDENING = 5  # wider blocks make larger products, but start further from their answers


class Workload(NamedTuple):
    """What is known about a problem before its values are."""

    n: int
    p: int
    form: Literal["gram", "dense", "integer", "sparse", "function"]
    entries: int  # that X stores
    quadratic: bool
    penalty: type[Penalty]
    sets: int = 1
    limited: bool = False  # coefficients have limits, so any number of them may be other than 0
    precise: bool = True

    @property
    def is_lasso(self) -> bool:
        return issubclass(self.penalty, L1)


class Schedule(NamedTuple):
    solver: Solver
    block: int  # points of a path that are solved side by side
    low_precision: bool  # products may run in float32


def choose_solver(work: Workload, wanted: Solver | None = None) -> Schedule:
    """The solver for a problem.

    - The lasso on tall or nearly square data pivots on all columns: `ActiveSet`.
    - On wide data, the lasso and the penalties that set columns to 0 use a `WorkingSet`. With few rows the lasso
      pivots there. With more it starts with `FISTA`, and turns to pivoting if that proves slow.
    - Everything else gets `Hybrid`: `FISTA`, then `ADMM` if that proves slow. On few rows, a sweep that can have no
      working set turns to a semismooth Newton method in place of `ADMM`.
    - A sparse X that is not tall gets `FISTA`, on as many lanes as fill the sparse product's batches.

    A `wanted` solver replaces the method, and keeps the working sets.
    """
    if wanted is not None:
        wanted.check(work.penalty)
    product_size = work.sets * work.p**2 if work.form == "gram" else work.entries
    low_precision = not work.precise and product_size >= _LOW_PRECISION_FROM
    pivots = isinstance(wanted, ActiveSet) or (wanted is None and _pivots_on_all_columns(work))
    solver: Solver
    if _holds_hessian(work) or (pivots and _is_square_lasso(work)):
        block = _block_on_matrix(work, pivots)
        solver = _active_set(work, work.p, block) if pivots else _splitting(work, work.p, block, wanted, held=True)
        low_precision &= not (pivots and work.form == "gram")
    elif work.penalty.screens and work.form != "function":
        block = _block_on_rows(work)
        solver = WorkingSet(precise=work.precise, stages=tuple(_stages(work, block, wanted)))
    else:
        block = _block_on_rows(work)
        solver = _splitting(work, work.p, block, wanted)
    return Schedule(solver, block if on_cpu() else block * _ACCELERATOR_WIDENING, low_precision)


def _holds_hessian(work: Workload) -> bool:
    if work.form == "function":
        return work.p <= _MOST_PIVOTED
    tall = _ROWS_PER_HELD_COLUMN * work.p <= work.n and work.p <= _MOST_HELD and work.p**2 <= 2 * work.entries
    return work.form == "gram" or tall or work.p <= _FEW_COLUMNS


def _pivots_on_all_columns(work: Workload) -> bool:
    square = work.quadratic and work.n <= _ROWS_PER_COLUMN_OF_SQUARE * work.p
    return work.is_lasso and work.p <= (_MOST_PIVOTED_SQUARE if square else _MOST_PIVOTED)


def _is_square_lasso(work: Workload) -> bool:
    most = _MOST_PIVOTED_IN_FOLDS if work.precise else _MOST_PIVOTED_SQUARE
    return work.form == "dense" and work.quadratic and work.p <= min(_WIDE_FROM * work.n, most)


def _block_on_matrix(work: Workload, pivots: bool) -> int:
    if not work.quadratic:
        return 2 if pivots and work.entries >= _LARGE_PRODUCT else 3
    return 128 if pivots else 8 if work.p > 2 * _FEW_COLUMNS else 4  # one walk passes through any number of points


def _block_on_rows(work: Workload) -> int:
    if work.form == "sparse":
        return min(max(VECTORS_PER_BATCH // work.sets, 1), 8)
    if not (work.is_lasso and work.form == "dense"):
        return 3
    if work.n <= _FEW_ROWS:
        return 4 if not work.quadratic else 20 if work.n <= _FEW_COLUMNS else 8
    return 8 if work.quadratic and work.n > _MANY_ROWS and work.p > _WIDE_FROM * work.n else 3


def _newton_options(work: Workload, m: int, block: int) -> dict[str, Any]:
    """A new Hessian of m columns costs about as much as evaluating m / 12 lanes."""
    cost = 1.0 if work.quadratic else 0.0 if work.precise else max(m / (12 * block), 1.0)
    return {"precise": work.precise, "hessian_cost": cost}


def _active_set(work: Workload, m: int, block: int) -> ActiveSet:
    held_updates = 16 if m < 100 else 32 if m < 400 else 64 if m < 900 else 128
    return ActiveSet(**_newton_options(work, m, block), held_updates=held_updates)


def _splitting(work: Workload, m: int, block: int, wanted: Solver | None, held: bool = False) -> Solver:
    """For m columns, on a Hessian that is `held` as a matrix or else applied through the rows."""
    options = _newton_options(work, m, block) | {
        "holds_hessian": isinstance(wanted, ActiveSet) or (held and not work.quadratic)
    }
    if wanted is not None:
        return dataclasses.replace(wanted, **options) if isinstance(wanted, ProxNewton) else wanted
    side = min(m, work.n) if work.form == "dense" else m
    if side > _MOST_INVERTED or (work.form in ("sparse", "integer") and not held):
        return FISTA(**options)
    on_rows = work.form != "gram" and not options["holds_hessian"]
    entries = work.entries * m / work.p
    step, inverse = (4 * entries, 2 * side**3 + 2 * entries * side) if on_rows else (2 * m * m, 2 * m**3)
    wide = work.form == "dense" and work.n <= min(_FEW_ROWS, m / _WIDE_FROM) and not held
    second_order = wide and not (work.precise or work.penalty.screens)
    return Hybrid(**options, patience=_ADMM_STEPS + int(inverse / (step * block)), second_order=second_order)


def _rounded(size: float) -> int:
    return max(int(-(-size // 16) * 16), 48)


def _stages(work: Workload, block: int, wanted: Solver | None) -> list[Stage]:
    asked = isinstance(wanted, ActiveSet)
    worth_memory = work.precise or work.n <= _MANY_ROWS or work.p > _WIDE_FROM * work.n
    pivots = work.is_lasso and work.form == "dense" and (asked or (wanted is None and worth_memory))
    at_once = asked or work.precise or work.n <= _FEW_ROWS
    stages = _pivoting_stages(work, block, reserve=not at_once) if pivots else []
    if not pivots:
        return _shared_stages(work, block, FISTA() if asked else wanted, DEFAULT_MAX_STEPS)
    if work.n > _FEW_ROWS or stages[-1].capacity <= work.n or work.limited:
        patience = DEFAULT_MAX_STEPS if at_once else _PATIENCE_SQUARES if work.quadratic else _PATIENCE_OTHERS
        stages += _shared_stages(work, block, FISTA(), patience, to_the_end=False)
    if stages[-1].capacity == work.p and not stages[-1].single:
        return stages
    # The lasso seldom outgrows those, so the stage for all columns is the one that is cheapest to compile.
    return [*stages, Stage(work.p, FISTA(precise=False, preconditioned=False), shared=True, patience=_PATIENCE_SQUARES)]


def _pivoting_stages(work: Workload, block: int, reserve: bool) -> list[Stage]:
    """The lasso keeps fewer columns than there are rows, and a fold has fewer rows than the data."""
    room = _rounded(work.n * (1 if work.sets > 2 else 1.2) + 16)
    most = max(min(room, work.p - 1, _MOST_KEPT_ENTRIES // (work.sets * work.n), _MOST_INVERTED), 1)
    if work.precise:
        most = min(most, _MOST_PIVOTED_ALONE if work.sets == 1 else _MOST_PIVOTED_IN_FOLDS)
    top = Stage(most, _active_set(work, most, block), reserve=reserve, growth=1.0, spare=1)
    in_long_use = not reserve or (work.quadratic and work.n > _MANY_ROWS)
    if work.precise or most <= _MOST_PIVOTED_IN_FOLDS or not in_long_use:
        return [top]
    half = _rounded(most / 2)
    return [Stage(half, _active_set(work, half, block), reserve=reserve, growth=1.5), top]


def _shared_stages(
    work: Workload, block: int, wanted: Solver | None, patience: int, to_the_end: bool = True
) -> list[Stage]:
    """Those with room for the columns that the folds usually need between them; then, if asked, one for all."""
    n, p = work.n, work.p
    union = _rounded(max(n * (_UNION_PER_ROW_LASSO if work.is_lasso else _UNION_PER_ROW_OTHERS), 512))
    if work.form == "sparse":
        capacity, widths = min(max(p // _SPARSE_SHARE, min(n, _FEWEST_SPARSE)), p), []
    else:
        capacity = p if work.precise or work.limited or p <= 1.25 * union else union
        widths = [_rounded(min(union, p) * share) for share in (_PRECISE_WIDTHS if work.precise else _SWEEP_WIDTHS)]
        widths = [width for width in widths if width * n <= _MOST_KEPT_ENTRIES and p > 2 * _FEW_COLUMNS]
    solver = _splitting(work, capacity, block, wanted)
    # A wide path ends at a tolerance that float32 can reach. Where it does not, the next stage takes over.
    if isinstance(solver, Splitting) and n <= p and work.entries >= _LOW_PRECISION_FROM:
        solver = dataclasses.replace(solver, single=not (work.precise or work.limited))
    stage = Stage(capacity, solver, shared=True, widths=tuple(widths), spare=100, patience=patience)
    stages = [stage]
    if stage.single and widths:  # most of a path needs few columns, and a stage's arithmetic runs on all its places
        stages = [stage._replace(capacity=widths[0], widths=()), stage._replace(widths=tuple(widths[1:]))]
    if (capacity == p and not stage.single) or not to_the_end:
        return stages
    return [*stages, Stage(p, _splitting(work, p, block, wanted), shared=True)]


def held_entries(work: Workload, solver: Solver) -> float:
    """About the most array entries that a solver's own matrices take up, for one training set."""
    stages = solver.stages if isinstance(solver, WorkingSet) else (Stage(work.p, solver, shared=True),)

    def of_stage(stage: Stage) -> float:
        m, own = stage.capacity, stage.solver
        side = min(m, 1.5 * work.n) if work.form == "dense" and not isinstance(own, ActiveSet) else m
        inverses = 0 if isinstance(own, FISTA) else 3
        hessians = 2 if isinstance(own, ProxNewton) and own.holds_hessian and not work.quadratic else 0
        return (inverses + hessians) * side**2 + (0 if stage.shared else m * work.n)

    return max(map(of_stage, stages))


def derivative_capacities(n: int, p: int) -> list[int]:
    """The sizes of working set on which a derivative is solved. The last is p."""
    return [size for size in (_rounded(n / 2), _rounded(2 * n)) if p > _FEW_COLUMNS and 2 * size <= p] + [p]
