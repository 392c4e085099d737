"""Choose all the smoothing parameters of an additive model together, in every training set at once.

Each round fits the model, expands the criterion about that fit, and minimises the expansion. So the rows are read in a
few rounds only, and a round that proposes no change is at a minimum of the criterion itself.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.failure import Status, status_where
from jaxreg.core.flow import while_loop
from jaxreg.core.linalg import contract, epsilon
from jaxreg.core.programs import compiled, frozen
from jaxreg.core.roots import tangent_of
from jaxreg.core.tree import Array, Node, present, select
from jaxreg.smoothing.criterion import Criterion, Expansion
from jaxreg.smoothing.penalties import SmoothPenalties
from jaxreg.solvers.box_newton import minimize_in_box
from jaxreg.solvers.datafit import Point
from jaxreg.solvers.implicit import implicit_diff
from jaxreg.solvers.path import Objective, SolverResult
from jaxreg.solvers.row_datafit import RowDataFit

_MAX_ROUNDS = 500  # most searches take under 10
_SHORTEST_STEP = 1e-3
_LOSS_ROUNDINGS = 16
# The sum of the IRLS weights, as a share of that at the null model, below which a fit separates the classes.
_NEARLY_SEPARATED, _SEPARATED = 0.03, 1e-4


class _Round(NamedTuple):
    """Each training set's best fit so far."""

    flexibility: Array
    solved: SolverResult
    expansion: Expansion
    value: Array  # of the criterion; infinite before the first fit


class _State(NamedTuple):
    best: _Round
    candidate: Array
    done: Array
    restarted: Array
    n_rounds: Array


class Search(Node):
    objective: Objective  # at any lam
    penalties: SmoothPenalties
    criterion: Criterion  # with a first axis of training sets

    def run(self) -> tuple[Array, SolverResult]:
        """The best flexibility, and the fit there."""
        return self._result(while_loop(Search._fraction_done, Search._advance, self, self._start()))

    @property
    def _tolerance(self) -> float:
        return epsilon(self.penalties.factor) ** 0.5

    @compiled
    def _start(self) -> _State:
        start, null = self.penalties.flexibility(self.penalties.typical_lam), self.objective.null
        zero = jnp.zeros_like(null.lipschitz)
        blank = jax.eval_shape(self._expand, self.objective.datafit, null.point, start)
        blank = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), blank)
        best = _Round(start, null._with(kkt=zero, n_steps=zero.astype(np.int32)), blank, zero[:, 0, 0] + jnp.inf)
        return _State(best, start, jnp.zeros(len(start), bool), jnp.zeros(len(start), bool), np.int32(0))

    def _fraction_done(self, state: _State) -> Array:
        return jnp.where(state.done.all(), 1, state.n_rounds / _MAX_ROUNDS)

    @compiled
    def _result(self, state: _State) -> tuple[Array, SolverResult]:
        solved, unfinished = state.best.solved, status_where(~state.done, Status.OUT_OF_STEPS)
        return state.best.flexibility, solved._with(status=jnp.maximum(solved.status, unfinished[:, None, None]))

    def _advance(self, state: _State) -> _State:
        """Fit the candidate. Keep it if the criterion has fallen, and else halve the step."""
        last, is_first = state.best, state.best.value == jnp.inf
        trial, proposed = self._fit_and_propose(state.candidate, last.solved)
        failed = trial.solved.status[:, 0, 0] > 0
        accepted = ~state.done & (is_first | (~failed & self._is_no_worse(trial, last)))
        best = jax.vmap(select)(accepted, trial, last)
        candidate = jnp.where(accepted[:, None], proposed, (trial.flexibility + last.flexibility) / 2)
        moves = jnp.abs(candidate - best.flexibility).max(1) > jnp.where(accepted, 0, _SHORTEST_STEP)
        done = state.done | (is_first & failed) | ~moves
        candidate = jnp.where(done[:, None], best.flexibility, candidate)
        after = _State(best, candidate, done, state.restarted, state.n_rounds + 1)
        return self._away_from_separation(after) if self.objective.datafit.may_diverge else after

    def _fit_and_propose(self, flexibility: Array, last: SolverResult) -> tuple[_Round, Array]:
        """The fit at `flexibility`, and the minimum of the expansion about it."""
        objective = self.objective._with(penalty=self.penalties.at(self.penalties.lam(flexibility)))
        solved = objective.result(objective.solve(objective.init(last.point)))
        solved = solved._with(n_steps=present(solved.n_steps) + present(last.n_steps))
        expansion = self._expand(objective.datafit, solved.point, flexibility)

        def of_set(
            criterion: Criterion, penalties: SmoothPenalties, at: Expansion, start: Array
        ) -> tuple[Array, Array]:
            def value(flexibility: Array) -> Array:
                return criterion(penalties.prior_variance(flexibility), at, at)

            return minimize_in_box(value, start, 0, penalties.flexibility(penalties.least_lam), self._tolerance)

        proposed, value = jax.vmap(of_set)(self.criterion, self.penalties, expansion, flexibility)
        return _Round(flexibility, solved, expansion, value), proposed

    def _is_no_worse(self, trial: _Round, last: _Round) -> Array:
        criterion, variance = self.criterion, self.penalties.prior_variance(trial.flexibility)
        value = jax.vmap(Criterion.__call__)(criterion, variance, trial.expansion, last.expansion)
        size = criterion.total_weight * jnp.abs(trial.expansion.loss) if criterion.known_dispersion else criterion.count
        return value <= last.value + _LOSS_ROUNDINGS * epsilon(value) * size

    def _away_from_separation(self, state: _State) -> _State:
        """With few events, flexible curves can separate the classes, and the criterion then falls for ever.

        Such a search starts again from straight lines. If it returns to separation, there is no finite solution.
        """
        best, null = state.best, self.objective.null
        share = best.expansion.intercept_curvature / self.objective.datafit.strength[:, 0, 0]
        separated, restarts = share < _SEPARATED, (share < _NEARLY_SEPARATED) & ~state.restarted
        unbounded = status_where(separated, Status.UNBOUNDED)[:, None, None]
        ended = best._replace(solved=best.solved._with(status=jnp.maximum(best.solved.status, unbounded)))
        fresh = best._replace(solved=best.solved._with(point=null.point), value=jnp.full_like(best.value, jnp.inf))
        return state._replace(
            best=jax.vmap(select)(restarts, fresh, ended),
            candidate=jnp.where(restarts[:, None], 0, state.candidate),
            done=(state.done | separated) & ~restarts,
            restarted=state.restarted | restarts,
        )

    def _expand(self, datafit: Any, point: Point, flexibility: Array) -> Expansion:
        family, whitening, hessian = datafit.family, datafit.whitening, datafit.hessian(point)
        eta, coef = present(point.fitted) + point.intercept + datafit.offset, point.coef[:, 0]
        # A perfect fit would leave a loss of 0, which has no logarithm.
        rounding = jnp.where(datafit.noise > 0, epsilon(coef) ** 1.5 * datafit.noise**2, 1)
        loss = (datafit.value(point) + rounding)[:, 0, 0]
        at = Expansion(
            coef=coef * (self.penalties.factor > 0),
            loss=loss,
            gradient=contract("kp,kpq->kq", point.gradient[:, 0], whitening.matrix),
            hessian=hessian.whitened_matrix(whitening, datafit.centre),
            intercept_curvature=hessian.strength[:, 0, 0],
            scaled_loss=self._scaled_loss(datafit, eta[:, 0], coef, loss, flexibility),
            weights_slope=jnp.zeros_like(coef),
        )
        if family.is_least_squares:
            return at
        slopes = jax.vmap(jax.grad(Criterion.__call__, 2))(
            self.criterion, self.penalties.prior_variance(flexibility), at, at
        )
        return at._replace(weights_slope=_through_weights(datafit, hessian, eta, slopes))

    def _scaled_loss(self, datafit: Any, eta: Array, coef: Array, loss: Array, flexibility: Array) -> Array:
        family, criterion, weights = datafit.family, self.criterion, datafit.weights[:, 0]
        residual_df = jnp.maximum(criterion.count - criterion.free.sum(1) - criterion.has_intercept, 1)
        if family.known_dispersion or family.is_least_squares:
            return residual_df / 2
        penalty = (self.penalties.ridge(self.penalties.lam(flexibility)) * coef**2).sum(1)
        pearson = (jax.vmap(partial(family.residuals, "pearson", datafit.y))(eta, weights) ** 2).sum(1)
        deviance, pearson = 2 * loss + penalty, pearson + epsilon(loss) * loss + penalty
        return deviance / 2 / jax.vmap(family.restricted_dispersion)(deviance, pearson, weights, residual_df)

    def with_derivative(self, datafit: RowDataFit, flexibility: Array, solved: SolverResult) -> Array:
        """`flexibility`, with the first derivative in the data that keeps the criterion's gradient at 0."""

        def gradient(search: Search, datafit: RowDataFit, flexibility: Array) -> Array:
            penalty = search.penalties.at(search.penalties.lam(flexibility))
            coef, intercept, _ = implicit_diff(datafit, penalty, solved.point, solved.lipschitz)
            at = search._expand(datafit, datafit.at(coef, intercept), flexibility)

            def total(flexibility: Array) -> Array:
                return jax.vmap(Criterion.__call__)(
                    search.criterion, search.penalties.prior_variance(flexibility), at, at
                ).sum()

            return jax.grad(total)(flexibility)

        # The training sets are independent, so one shift serves them all.
        hessian = jax.jacfwd(lambda shift: gradient(*frozen((self, datafit)), flexibility + shift))(0 * flexibility[0])
        inside = (flexibility > 0) & (flexibility < self.penalties.flexibility(self.penalties.least_lam))
        inside &= jnp.diagonal(hessian, axis1=1, axis2=2) > self._tolerance
        hessian = jnp.where(
            inside[:, None] & inside[..., None], hessian, np.eye(flexibility.shape[1], dtype=flexibility.dtype)
        )
        step = jnp.linalg.solve(frozen(hessian), (inside * gradient(self, datafit, flexibility))[..., None])[..., 0]
        return flexibility - tangent_of(step)


def _through_weights(datafit: Any, hessian: Any, eta: Array, slopes: Expansion) -> Array:
    """The gradient in the whitened coefficients of a function of the Hessian, whose gradient in that is in `slopes`."""
    family, whitening = datafit.family, datafit.whitening
    if family.separable:
        of_rows = hessian.row_forms(whitening, datafit.centre, slopes.hessian) + slopes.intercept_curvature[:, None]

    def linearised(eta: Array) -> Array:
        curvature = family.derivatives(datafit.y, eta, datafit.weights)[1]
        if family.separable:
            return (curvature.diagonal[:, 0] * of_rows).sum()
        return (datafit.hessian_of(curvature).whitened_matrix(whitening, datafit.centre) * slopes.hessian).sum()

    in_eta = jax.grad(linearised)(eta)
    in_coef = datafit.design.transposed_times(in_eta) - hessian.means(datafit.centre) * in_eta.sum(-1, keepdims=True)
    return contract("kp,kpq->kq", in_coef[:, 0], whitening.matrix)
