"""Which solver a problem gets. Every threshold on its shape is in this file. Those for a CPU were measured there."""

import dataclasses
import functools
import math
from typing import Any, Literal, NamedTuple, cast

from jaxreg.core.csr import VECTORS_PER_BATCH
from jaxreg.core.device import CPU, Device
from jaxreg.penalties.base import Penalty
from jaxreg.penalties.concave import FoldedConcave
from jaxreg.penalties.elastic_net import L1
from jaxreg.solvers.accuracy import DEFAULT_MAX_STEPS
from jaxreg.solvers.active_set import ActiveSet
from jaxreg.solvers.base import Solver
from jaxreg.solvers.local_linear import LocalLinear
from jaxreg.solvers.prox_newton import ProxNewton
from jaxreg.solvers.row_hessian import WOODBURY_FROM
from jaxreg.solvers.splitting import ADMM, FISTA, Hybrid, Splitting
from jaxreg.solvers.working_set import Stage, WorkingSet

# A p x p Hessian is stored for each training set if the columns are few, or if the data is tall and they are not many.
_FEW_COLUMNS = 128
_MAX_COLUMNS_FOR_HESSIAN = 2000
_MIN_ROWS_PER_COLUMN_FOR_HESSIAN = 4

# Pivoting on more columns loses to FISTA if they are well-conditioned. Square data seldom is, so it goes further.
_MAX_COLUMNS_FOR_ACTIVE_SET = 600
_MAX_COLUMNS_FOR_ACTIVE_SET_IF_SQUARE = 1400
_MAX_ROWS_PER_COLUMN_IF_SQUARE = 30
_MAX_COLUMNS_FOR_ACTIVE_SET_IF_SLOW_FLOAT64 = 300  # a tableau needs float64, where FISTA's steps do not
# A precise solve makes a new tableau in each round, so its working sets are smaller.
_MAX_PRECISE_TABLEAU, _MAX_PRECISE_TABLEAU_IN_FOLDS = 512, 256
_MAX_TABLEAU_WITHOUT_HALF_STAGE = 256
_PENDING_UPDATES = ((100, 16), (400, 32), (900, 64), (math.inf, 128))  # for a tableau of under so many columns
_MAX_SIDE_FOR_CLASSES = 1000  # of a multinomial Hessian that is stored
_MAX_INVERTED = 4000  # the side of any matrix that is inverted

# Working sets.
_WIDE_FROM = 2.4  # columns for each row, from which a working set saves more than it costs
_VERY_FEW_ROWS, _FEW_ROWS = 128, 300  # up to the second, the lasso pivots from the start
_MANY_ROWS = 1000  # beyond this, a tableau takes so much memory that only wide data keeps one in reserve
_MAX_COPIED_ENTRIES = 1 << 26  # of X, in the copies that a working set takes
_SIZE_STEP, _MIN_SIZE = 16, 48  # of any working set
_ROOM_WITHOUT_FOLDS = 1.2  # columns for each row in a tableau, where no fold leaves rows out
_UNION_PER_ROW_LASSO, _UNION_PER_ROW_OTHERS, _MIN_UNION = 4, 8, 512  # columns that ten folds use between them
_UNION_ON_ACCELERATOR = 2  # times that, for its wider blocks
_WHOLE_UP_TO = 1.25  # times that union: up to so many columns, a stage takes them all
_SWEEP_WIDTHS, _PRECISE_WIDTHS = (3 / 16, 3 / 8, 9 / 16, 3 / 4), (1 / 8, 1 / 2)  # of products, as shares of that union
_SHARES_FOR_OUTPUTS, _MAX_COUNTED_OUTPUTS = (0.28, 0.7), 8  # a fold's own columns, as shares of rows times outputs
_MIN_COLUMNS_FOR_WIDTHS = 256
_SPARE_SHARED_COLUMNS = 100
_SPARSE_SHARE, _MIN_SPARSE_SIZE = 4, 8192  # a sparse X first tries one column in four, or this many if it has the rows
_PATIENCE_SQUARES, _PATIENCE_OTHERS = 100, 400  # FISTA's steps in one round, after which pivoting would be quicker
_ADMM_STEPS = 24  # that a round of ADMM typically takes

_COLUMNS_PER_LANE_COST = 12  # a new Hessian costs as much as evaluating one lane for each so many columns
_LOW_PRECISION_FROM = 100_000  # entries in a product, from which float32 repays its copy

# Points of a path that are solved side by side. Wider blocks make larger products, but start further from the answers.
_USUAL_BLOCK, _WIDE_BLOCK = 3, 8
_BLOCK_FOR_WHOLE_PATH = 128  # least squares pivots through any number of points in one walk
_BLOCK_FOR_SMALL_GRAM, _SMALL_GRAM_COLUMNS = 4, 256
_BLOCK_FOR_LARGE_GLM, _LARGE_GLM_ENTRIES = 2, 500_000
_BLOCK_FOR_GLM_ON_FEW_ROWS, _BLOCK_FOR_VERY_FEW_ROWS = 4, 20


class Workload(NamedTuple):
    """What is known about a problem before its values are."""

    n: int
    p: int
    form: Literal["gram", "dense", "integer", "sparse", "function"]
    entries: int  # that X stores
    quadratic: bool
    penalty: type[Penalty]
    sets: int = 1
    has_bounds: bool = False  # on the coefficients, so any number of them may be other than 0
    precise: bool = True
    first_try: bool = False  # a failure will be tried again, so a stage that is hardly ever used can be left out
    outputs: int = 1
    device: Device = CPU

    @property
    def coupled(self) -> int:
        """The outputs that one Hessian spans."""
        return 1 if self.quadratic else self.outputs

    @property
    def is_lasso(self) -> bool:
        return issubclass(self.penalty, L1)

    @property
    def avoids_pivoting(self) -> bool:
        """A first try on an accelerator avoids it, since pivots run in sequence. A second try needs its robustness."""
        return self.device.accelerator_schedule and self.first_try

    @property
    def suits_pivoting(self) -> bool:
        """Outside least squares each lane and round takes a walk of its own, so the pivots are many."""
        return self.is_lasso and (self.quadratic or not self.avoids_pivoting)

    @property
    def keeps_fitted(self) -> bool:
        """Whether a sweep holds each lane's fitted values, which would cost more to work out again."""
        return self.form != "gram" and (self.form == "sparse" or self.n <= self.p)

    @property
    def is_wide(self) -> bool:
        return self.p > _WIDE_FROM * self.n


class Schedule(NamedTuple):
    solver: Solver
    block: int  # points of a path that are solved side by side
    low_precision: bool  # products may run in float32
    refines: bool  # the problem is small, and this solver can take a few lanes of it on to full precision

    @property
    def solvers(self) -> list[Solver]:
        """Those that take the steps."""
        solver = self.solver
        return [stage.solver.method for stage in solver.stages] if isinstance(solver, WorkingSet) else [solver.method]

    @property
    def pivots_first(self) -> bool:
        in_reserve = isinstance(self.solver, WorkingSet) and self.solver.stages[0].reserve
        return isinstance(self.solvers[0], ActiveSet) and not in_reserve

    @property
    def preconditioned(self) -> bool:
        return any(isinstance(solver, Splitting) and solver.preconditioned for solver in self.solvers)


def choose_solver(work: Workload, wanted: Solver | None = None) -> Schedule:
    """The solver for a problem.

    - The lasso on tall or nearly square data pivots on all columns: `ActiveSet`.
    - On wide data, the lasso and the penalties that set columns to 0 use a `WorkingSet`. With few rows the lasso
      pivots there. With more it starts with `FISTA`, and turns to pivoting if that proves slow.
    - Everything else gets `Hybrid`: `FISTA`, then `ADMM` if that proves slow. On few rows, a sweep that can have no
      working set turns to a semismooth Newton method in place of `ADMM`.
    - A sparse X that is not tall gets `FISTA`, on as many lanes as fill the sparse product's batches.

    - MCP and SCAD get `LocalLinear` around the lasso's solver, and take one point at a time.
    - The multinomial lasso pivots on one tableau for all classes if that is small. Wide data gets `FISTA`.
    - An accelerator takes more points side by side. A plain call there gets `ADMM` or `FISTA` where a CPU would pivot,
      except for least squares and the multinomial. If that fails, the second try pivots.

    A `wanted` solver replaces the method, and keeps the working sets.
    """
    schedule = _schedule(cast(Any, work), wanted)
    if schedule.pivots_first or issubclass(work.penalty, FoldedConcave):  # these take their points in sequence
        return schedule
    return schedule._replace(block=schedule.block * work.device.block_widening)


@functools.lru_cache(256)
def _schedule(work: Workload, wanted: Solver | None) -> Schedule:
    if issubclass(work.penalty, FoldedConcave):
        lasso = _schedule(cast(Any, work._replace(penalty=L1)), wanted)
        return Schedule(_local_linear(lasso.solver, work.precise), 1, lasso.low_precision, False)
    if wanted is not None:
        wanted.check(work.penalty)
    product_size = work.sets * work.p**2 if work.form == "gram" else work.entries
    low_precision = not work.precise and product_size >= _LOW_PRECISION_FROM
    pivots = isinstance(wanted, ActiveSet) or (wanted is None and _pivots_on_all_columns(work))
    solver: Solver
    if work.coupled > 1:
        return _schedule_for_classes(
            work, wanted, not work.precise and product_size * work.outputs >= _LOW_PRECISION_FROM
        )
    if _stores_hessian(work) or (pivots and _is_square_lasso(work)):
        block = _block_on_matrix(work, pivots)
        solver = _active_set(work, work.p, block) if pivots else _splitting(work, work.p, block, wanted, stored=True)
        low_precision &= not (pivots and work.form == "gram")
    elif work.penalty.screens and work.form != "function":
        block = _block_on_rows(work)
        solver = WorkingSet(precise=work.precise, stages=tuple(_stages(work, block, wanted)))
    else:
        block = _block_on_rows(work)
        solver = _splitting(work, work.p, block, wanted)
    refines = isinstance(solver, ActiveSet) and product_size < _LOW_PRECISION_FROM
    return Schedule(solver, block, low_precision, refines)


def _local_linear(lasso: Solver, precise: bool) -> Solver:
    """It goes inside a working set, so that its many rounds share one copy of the columns and one tableau."""
    if not isinstance(lasso, WorkingSet):
        return LocalLinear(precise=precise, lasso=lasso)
    stages = (stage._replace(solver=_local_linear(stage.solver, precise)) for stage in lasso.stages)
    return dataclasses.replace(lasso, stages=tuple(stages))


def _schedule_for_classes(work: Workload, wanted: Solver | None, low_precision: bool) -> Schedule:
    """The Hessian has a side of columns times classes, so it is stored only where that is small."""
    side, block = work.p * work.outputs, _USUAL_BLOCK
    solver: Solver
    if isinstance(wanted, ActiveSet | ADMM) and work.form != "dense":
        raise ValueError("solver must be FISTA() for a multinomial fit to a sparse or one-byte X, or pass floats")
    small = work.form == "dense" and side <= _MAX_SIDE_FOR_CLASSES and not work.is_wide
    if isinstance(wanted, ActiveSet) or (small and wanted is None and work.is_lasso):
        solver = _active_set(work, side, block)
    elif small or isinstance(wanted, ADMM):
        solver = _splitting(work, side, block, wanted, stored=True)
    elif work.penalty.screens:
        block = _block_on_rows(work)
        stages = _shared_stages(work, block, FISTA(), DEFAULT_MAX_STEPS)
        last = Stage(work.p, _splitting(work, work.p, block, FISTA()), shared=True)
        solver = WorkingSet(precise=work.precise, stages=tuple(_with_last_resort(stages, last)))
    else:
        solver = _splitting(work, work.p, block, FISTA())
    return Schedule(solver, block, low_precision, False)


def _stores_hessian(work: Workload) -> bool:
    if work.form == "function":
        return work.p <= _MAX_COLUMNS_FOR_ACTIVE_SET
    tall = _MIN_ROWS_PER_COLUMN_FOR_HESSIAN * work.p <= work.n and work.p <= _MAX_COLUMNS_FOR_HESSIAN
    cheaper_than_rows = work.p**2 <= 2 * work.entries
    return work.form == "gram" or (tall and cheaper_than_rows) or work.p <= _FEW_COLUMNS


def _pivots_on_all_columns(work: Workload) -> bool:
    square = work.quadratic and work.n <= _MAX_ROWS_PER_COLUMN_IF_SQUARE * work.p
    most = _MAX_COLUMNS_FOR_ACTIVE_SET_IF_SQUARE if square else _MAX_COLUMNS_FOR_ACTIVE_SET
    most = most if work.device.fast_float64 or work.precise else _MAX_COLUMNS_FOR_ACTIVE_SET_IF_SLOW_FLOAT64
    return work.suits_pivoting and work.p <= most


def _is_square_lasso(work: Workload) -> bool:
    most = _MAX_PRECISE_TABLEAU_IN_FOLDS if work.precise else _MAX_COLUMNS_FOR_ACTIVE_SET_IF_SQUARE
    return work.form == "dense" and work.quadratic and work.p <= most and not work.is_wide


def _block_on_matrix(work: Workload, pivots: bool) -> int:
    if not work.quadratic:
        return _BLOCK_FOR_LARGE_GLM if pivots and work.entries >= _LARGE_GLM_ENTRIES else _USUAL_BLOCK
    if pivots:
        return _BLOCK_FOR_WHOLE_PATH
    return _BLOCK_FOR_SMALL_GRAM if work.p <= _SMALL_GRAM_COLUMNS else _WIDE_BLOCK


def _block_on_rows(work: Workload) -> int:
    if work.form == "sparse":
        # Least squares takes so few steps that copying the working set is a large part of each block.
        batches = 2 if work.quadratic else 1
        return min(max(batches * VECTORS_PER_BATCH // work.sets, 1), _WIDE_BLOCK)
    if not (work.is_lasso and work.form == "dense"):
        return _USUAL_BLOCK
    if work.n > _FEW_ROWS:
        return _WIDE_BLOCK if work.quadratic and work.n > _MANY_ROWS and work.is_wide else _USUAL_BLOCK
    if not work.quadratic:
        return _BLOCK_FOR_GLM_ON_FEW_ROWS
    return _BLOCK_FOR_VERY_FEW_ROWS if work.n <= _VERY_FEW_ROWS else _WIDE_BLOCK


def _newton_options(work: Workload, m: int, block: int) -> dict[str, Any]:
    """For m columns. A precise solve renews its Hessian in every round, as if that were free."""
    rounds = 0.0 if work.precise else max(m / (_COLUMNS_PER_LANE_COST * block), 1.0)
    return {"precise": work.precise, "hessian_cost": 1.0 if work.quadratic else rounds}


def _active_set(work: Workload, m: int, block: int) -> ActiveSet:
    pending = next(count for below, count in _PENDING_UPDATES if m < below)
    return ActiveSet(**_newton_options(work, m, block), pending_updates=pending)


def _splitting(work: Workload, m: int, block: int, wanted: Solver | None, stored: bool = False) -> Solver:
    """For m columns, on a Hessian that is `stored` as a matrix or else applied through the rows."""
    stores_hessian = isinstance(wanted, ActiveSet) or (stored and not work.quadratic)
    options = _newton_options(work, m, block) | {"stores_hessian": stores_hessian}
    if wanted is not None:
        return dataclasses.replace(wanted, **options) if isinstance(wanted, ProxNewton) else wanted
    side = min(m, work.n) if work.form == "dense" else m
    if side > _MAX_INVERTED or (work.form in ("sparse", "integer") and not stored):
        return FISTA(**options)
    if stores_hessian and work.device.accelerator_schedule and work.is_lasso:  # in place of the pivoting
        return ADMM(**options)
    if work.form == "gram" or stores_hessian:
        operations_in_step, operations_in_inverse = 2.0 * m**2, 2.0 * m**3
    else:
        entries = work.entries * m / work.p
        operations_in_step, operations_in_inverse = 4 * entries, 2 * side**3 + 2 * entries * side
    patience = _ADMM_STEPS + int(operations_in_inverse / (operations_in_step * block))
    few_rows = work.form == "dense" and work.is_wide and work.n <= _FEW_ROWS and not stored
    return Hybrid(**options, patience=patience, second_order=few_rows and not (work.precise or work.penalty.screens))


def _rounded(size: float) -> int:
    return max(math.ceil(size / _SIZE_STEP) * _SIZE_STEP, _MIN_SIZE)


def _stages(work: Workload, block: int, wanted: Solver | None) -> list[Stage]:
    """In the order in which a round tries them: pivoting, then steps on shared columns, then steps on all."""
    asked = isinstance(wanted, ActiveSet)
    if asked and work.form != "dense":
        raise ValueError(
            "solver=ActiveSet() cannot take a sparse or one-byte X with this many columns; use FISTA(), or pass floats"
        )
    worth_memory = work.precise or work.n <= _MANY_ROWS or work.is_wide
    if not (asked or (wanted is None and work.is_lasso and work.form == "dense" and worth_memory)):
        stages = _stages_for_outputs(work, block, wanted) or _shared_stages(work, block, wanted, DEFAULT_MAX_STEPS)
        return _with_last_resort(stages, Stage(work.p, _splitting(work, work.p, block, wanted), shared=True))

    short_walks = work.n <= _FEW_ROWS or (work.precise and not work.avoids_pivoting)
    pivots_first = asked or (short_walks and work.suits_pivoting)
    stages = _pivoting_stages(work, block, reserve=not pivots_first)
    may_outgrow_tableau = work.n > _FEW_ROWS or stages[-1].capacity <= work.n or work.has_bounds
    needs_steps = may_outgrow_tableau or not pivots_first
    if work.first_try and not needs_steps:
        return stages
    if needs_steps:
        patience = _PATIENCE_SQUARES if work.quadratic else _PATIENCE_OTHERS
        stages += _shared_stages(work, block, FISTA(), DEFAULT_MAX_STEPS if pivots_first else patience)
    # The lasso seldom outgrows those, so the stage for all columns is the one that is cheapest to compile.
    plainest = FISTA(precise=False, preconditioned=False)
    return _with_last_resort(stages, Stage(work.p, plainest, shared=True, patience=_PATIENCE_SQUARES))


def _with_last_resort(stages: list[Stage], for_all_columns: Stage) -> list[Stage]:
    complete = stages[-1].capacity == for_all_columns.capacity and not stages[-1].float32_steps
    return stages if complete else [*stages, for_all_columns]


def _pivoting_stages(work: Workload, block: int, reserve: bool) -> list[Stage]:
    """The lasso keeps fewer columns than there are rows, and a fold has fewer rows than the data."""
    room = _rounded(work.n * (1 if work.sets > 2 else _ROOM_WITHOUT_FOLDS) + _SIZE_STEP)
    most = max(min(room, work.p - 1, _MAX_COPIED_ENTRIES // (work.sets * work.n), _MAX_INVERTED), 1)
    if work.precise:
        most = min(most, _MAX_PRECISE_TABLEAU if work.sets == 1 else _MAX_PRECISE_TABLEAU_IN_FOLDS)
    top = Stage(most, _active_set(work, most, block), reserve=reserve, growth=1.0, spare=1)
    used_for_long = not reserve or (work.quadratic and work.n > _MANY_ROWS)
    if work.precise or most <= _MAX_TABLEAU_WITHOUT_HALF_STAGE or not used_for_long:
        return [top]
    half = _rounded(most / 2)
    return [Stage(half, _active_set(work, half, block), reserve=reserve, growth=1.5), top]


def _solver_of_stage(work: Workload, capacity: int, block: int, wanted: Solver | None) -> Solver:
    """A wide path ends at a tolerance that float32 can reach. Where it does not, the next stage takes over."""
    solver = _splitting(work, capacity, block, wanted)
    if isinstance(solver, Splitting) and work.n <= work.p and work.entries >= _LOW_PRECISION_FROM:
        return dataclasses.replace(solver, float32_steps=not (work.precise or work.has_bounds))
    return solver


def _stages_for_outputs(work: Workload, block: int, wanted: Solver | None) -> list[Stage]:
    """Several outputs give each fold enough lanes to repay a copy of its own columns, if the copies fit."""
    usual = work.n * min(work.outputs, _MAX_COUNTED_OUTPUTS)
    sizes = [_rounded(share * usual) for share in _SHARES_FOR_OUTPUTS]
    suitable = work.outputs > 1 and work.form == "dense" and not work.precise
    if not suitable or 2 * sizes[-1] > work.p or work.sets * sizes[-1] * work.n > _MAX_COPIED_ENTRIES:
        return []
    return [Stage(size, _solver_of_stage(work, size, block, wanted), growth=1.5) for size in sizes]


def _shared_stages(work: Workload, block: int, wanted: Solver | None, patience: int) -> list[Stage]:
    """With room for the columns that the folds usually need between them."""
    n, p = work.n, work.p
    union = _rounded(max(n * (_UNION_PER_ROW_LASSO if work.is_lasso else _UNION_PER_ROW_OTHERS), _MIN_UNION))
    union *= _UNION_ON_ACCELERATOR if work.device.accelerator_schedule else 1
    if work.form == "sparse":
        capacity, widths = min(max(p // _SPARSE_SHARE, min(n, _MIN_SPARSE_SIZE)), p), []
    else:
        capacity = p if work.precise or work.has_bounds or p <= _WHOLE_UP_TO * union else union
        widths = [_rounded(min(union, p) * share) for share in (_PRECISE_WIDTHS if work.precise else _SWEEP_WIDTHS)]
        widths = [width for width in widths if width * n <= _MAX_COPIED_ENTRIES and p > _MIN_COLUMNS_FOR_WIDTHS]
    solver = _solver_of_stage(work, capacity, block, wanted)
    stage = Stage(capacity, solver, shared=True, widths=tuple(widths), spare=_SPARE_SHARED_COLUMNS, patience=patience)
    if work.device.accelerator_schedule:  # a choice of width in each product would wait for the host
        return [stage._replace(capacity=size, widths=()) for size in (*widths[::2], capacity)]
    if not (stage.float32_steps and widths):
        return [stage]
    # Most of a path needs few columns, and all but a stage's products run on its whole capacity.
    return [stage._replace(capacity=widths[0], widths=()), stage._replace(widths=tuple(widths[1:]))]


def workspace_entries(work: Workload, solver: Solver) -> float:
    """About the most array entries that a solver's own matrices take up, for one training set."""
    stages = solver.stages if isinstance(solver, WorkingSet) else (Stage(work.p, solver, shared=True),)

    def of_stage(stage: Stage) -> float:
        m, method = stage.capacity, stage.solver.method
        side = min(m, WOODBURY_FROM * work.n) if work.form == "dense" and not isinstance(method, ActiveSet) else m
        side = side if work.coupled == 1 else m * work.coupled
        inverses = 0 if isinstance(method, FISTA) else 3
        hessians = 2 if isinstance(method, ProxNewton) and method.stores_hessian and not work.quadratic else 0
        return (
            (inverses + hessians) * side**2
            + (0 if stage.shared else m * work.n)
            + (hessians > 0) * m * min(work.n, work.device.tile_rows)
            + (work.coupled > 1) * hessians * side * work.n / work.sets
        )

    return max(map(of_stage, stages))


def derivative_capacities(n: int, p: int) -> list[int]:
    """The sizes of working set on which a derivative is solved. The last is p."""
    return [size for size in (_rounded(n / 2), _rounded(2 * n)) if p > _FEW_COLUMNS and 2 * size <= p] + [p]
