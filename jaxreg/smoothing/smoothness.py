"""Choose all the smoothing parameters of an additive model together, in every training set at once.

Each round fits the model, expands the criterion about that fit, and minimises the expansion. So the rows are read in a
few rounds only, and a round that proposes no change is at a minimum of the criterion itself.
"""

from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.failure import Status, status_where
from jaxreg.core.flow import while_loop
from jaxreg.core.linalg import contract, divide, epsilon
from jaxreg.core.programs import compiled, frozen
from jaxreg.core.roots import tangent_of
from jaxreg.core.tree import Array, Node, present, select, static
from jaxreg.penalties import ElasticNet
from jaxreg.smoothing.additive import Terms
from jaxreg.smoothing.criterion import Criterion, Expansion
from jaxreg.solvers.box_newton import minimize_in_box
from jaxreg.solvers.datafit import Point
from jaxreg.solvers.implicit import implicit_diff
from jaxreg.solvers.path import Objective, SolverResult
from jaxreg.solvers.row_datafit import RowDataFit

_NEARLY_LINEAR = 0.3  # the prior variance, over the sampling variance, of a term's smoothest curve at `unit_variance`
_LEAST_VARIANCE = 1e-7  # of `unit_variance`, so that lam stays finite
_MAX_ROUNDS = 500  # most searches take under 10
_SHORTEST_STEP = 1e-3
_LOSS_ROUNDINGS = 16


class Roughness(Node):
    """The penalty of each smooth, on the unit columns of K training sets.

    A search moves `position = log(1 + 1 / (lam * unit_variance))`. That is `-log(lam)` for a flexible term, and reaches
    0 with a slope that does not vanish as the term becomes linear.
    """

    terms: Terms = static()
    factor: Array  # (K, p), of each squared coefficient; 0 if it has no penalty or its column is constant
    unit_variance: Array  # the rest are (K, smooths)
    start: Array  # as in mgcv, a position at which the penalty and the information have equal traces
    highest: Array  # and one at which it has next to no penalty

    @classmethod
    def of(cls, terms: Terms, roughness: Array, datafit: RowDataFit) -> Self:
        """`roughness (p,)` is for coefficients in the caller's units."""
        inverse_scale, members = present(datafit.exact).scale[:, 0], terms.smooth_membership & (roughness > 0)
        squares = divide(1, inverse_scale**2)
        information = datafit.strength[:, 0] * contract("kp,sp->ks", squares, members / members.sum(1, keepdims=True))
        information = jnp.where(information > 0, information, 1)
        by_smooth = jnp.where(members, roughness, jnp.nan)
        least, typical, most = (pick(by_smooth, 1) for pick in (jnp.nanmin, jnp.nanmean, jnp.nanmax))
        start, highest = (
            jnp.log1p(own / least / _NEARLY_LINEAR) + jnp.zeros_like(information)
            for own in (typical, most / epsilon(most) ** 0.5)
        )
        return cls(terms, roughness * inverse_scale**2, *frozen((_NEARLY_LINEAR * least / information, start, highest)))

    def lam(self, position: Array) -> Array:
        return 1 / (self.unit_variance * (jnp.expm1(position) + _LEAST_VARIANCE))

    def variance(self, position: Array) -> Array:
        """The inverse of `ridge`, or 0."""
        return self._spread(self.unit_variance * (jnp.expm1(position) + _LEAST_VARIANCE)) * divide(1, self.factor)

    def ridge(self, lam: Array) -> Array:
        return self._spread(lam) * self.factor

    def penalty(self, lam: Array) -> ElasticNet:
        one = jnp.ones((), lam.dtype)
        return ElasticNet(one, 0 * one, factor=self.ridge(lam)[:, None])

    def _spread(self, values: Array) -> Array:
        return values[..., self.terms.smooth_membership.argmax(0)]


class _Round(NamedTuple):
    """Each training set's best fit so far."""

    position: Array
    solved: SolverResult
    expansion: Expansion
    value: Array  # of the criterion


class _State(NamedTuple):
    best: _Round
    candidate: Array
    done: Array
    n_rounds: Array


class Search(Node):
    objective: Objective  # at any lam
    roughness: Roughness
    criterion: Criterion  # with a first axis of training sets

    def run(self) -> tuple[Array, SolverResult]:
        """The best position, and the fit there."""
        return self._result(while_loop(Search._fraction_done, Search._advance, self, self._start()))

    @property
    def _tolerance(self) -> float:
        return epsilon(self.roughness.start) ** 0.5

    @compiled
    def _start(self) -> _State:
        start, null = self.roughness.start, self.objective.null
        zero = jnp.zeros_like(null.lipschitz)
        blank = jax.eval_shape(self._expand, self.objective.datafit, null.point, start)
        blank = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), blank)
        best = _Round(start, null._with(kkt=zero, n_steps=zero.astype(np.int32)), blank, zero[:, 0, 0])
        return _State(best, start, jnp.zeros(len(start), bool), np.int32(0))

    def _fraction_done(self, state: _State) -> Array:
        return jnp.where(state.done.all(), 1, state.n_rounds / _MAX_ROUNDS)

    @compiled
    def _result(self, state: _State) -> tuple[Array, SolverResult]:
        solved, unfinished = state.best.solved, status_where(~state.done, Status.OUT_OF_STEPS)
        return state.best.position, solved._with(status=jnp.maximum(solved.status, unfinished[:, None, None]))

    def _advance(self, state: _State) -> _State:
        position, last = state.candidate, state.best
        objective = self.objective._with(penalty=self.roughness.penalty(self.roughness.lam(position)))
        solved = objective.result(objective.solve(objective.init(last.solved.point)))
        solved = solved._with(n_steps=present(solved.n_steps) + present(last.solved.n_steps))
        at = self._expand(objective.datafit, solved.point, position)

        def proposal(criterion: Criterion, roughness: Roughness, at: Expansion, start: Array) -> tuple[Array, Array]:
            def value(position: Array) -> Array:
                return criterion(roughness.variance(position), at, at)

            return minimize_in_box(value, start, 0, roughness.highest, self._tolerance)

        proposed, value = jax.vmap(proposal)(self.criterion, self.roughness, at, position)
        beside_last = jax.vmap(Criterion.__call__)(
            self.criterion, self.roughness.variance(position), at, last.expansion
        )
        scale = self.criterion.total_weight * at.loss if self.criterion.known_dispersion else self.criterion.count
        failed, is_first = solved.status[:, 0, 0] > 0, state.n_rounds == 0
        fell = ~failed & (beside_last <= last.value + _LOSS_ROUNDINGS * epsilon(value) * jnp.abs(scale))
        accepted = ~state.done & (is_first | fell)
        best = jax.vmap(select)(accepted, _Round(position, solved, at, value), last)
        candidate = jnp.where(accepted[:, None], proposed, (position + last.position) / 2)
        shortest = jnp.where(accepted, 0, _SHORTEST_STEP)
        done = state.done | (is_first & failed) | ~(jnp.abs(candidate - best.position).max(1) > shortest)
        return _State(best, jnp.where(done[:, None], best.position, candidate), done, state.n_rounds + 1)

    def _expand(self, datafit: Any, point: Point, position: Array) -> Expansion:
        family, whitening, hessian = datafit.family, datafit.whitening, datafit.hessian(point)
        eta, coef = present(point.fitted) + point.intercept + datafit.offset, point.coef[:, 0]
        # A perfect fit would leave a loss of 0, which has no logarithm.
        loss = (datafit.value(point) + epsilon(coef) ** 1.5 * datafit.noise**2 + jnp.finfo(coef.dtype).tiny)[:, 0, 0]
        at = Expansion(
            coef=coef * (self.roughness.factor > 0),
            loss=loss,
            gradient=contract("kp,kpq->kq", point.gradient[:, 0], whitening.matrix),
            hessian=hessian.whitened_matrix(whitening, datafit.centre),
            intercept_curvature=hessian.strength[:, 0, 0],
            scaled_loss=self._scaled_loss(datafit, eta[:, 0], coef, loss, position),
            weights_slope=jnp.zeros_like(coef),
        )
        if family.is_least_squares:
            return at
        slopes = jax.vmap(jax.grad(Criterion.__call__, 2))(self.criterion, self.roughness.variance(position), at, at)
        return at._replace(weights_slope=_through_weights(datafit, hessian, eta, slopes))

    def _scaled_loss(self, datafit: Any, eta: Array, coef: Array, loss: Array, position: Array) -> Array:
        family, criterion, weights = datafit.family, self.criterion, datafit.weights[:, 0]
        residual_df = jnp.maximum(criterion.count - criterion.free.sum(1) - criterion.has_intercept, 1)
        if family.known_dispersion or family.is_least_squares:
            return residual_df / 2
        penalty = (self.roughness.ridge(self.roughness.lam(position)) * coef**2).sum(1)
        pearson = (jax.vmap(partial(family.residuals, "pearson", datafit.y))(eta, weights) ** 2).sum(1)
        deviance, pearson = 2 * loss + penalty, pearson + epsilon(loss) * loss + penalty
        return deviance / 2 / jax.vmap(family.restricted_dispersion)(deviance, pearson, weights, residual_df)

    def following(self, datafit: RowDataFit, position: Array, solved: SolverResult) -> Array:
        """`position`, with the first derivative in the data that keeps the criterion's gradient at 0."""

        def gradient(search: Search, datafit: RowDataFit, position: Array) -> Array:
            penalty = search.roughness.penalty(search.roughness.lam(position))
            coef, intercept, _ = implicit_diff(datafit, penalty, solved.point, solved.lipschitz)
            at = search._expand(datafit, datafit.at(coef, intercept), position)

            def total(position: Array) -> Array:
                return jax.vmap(Criterion.__call__)(search.criterion, search.roughness.variance(position), at, at).sum()

            return jax.grad(total)(position)

        # The training sets are independent, so one shift serves them all.
        hessian = jax.jacfwd(lambda shift: gradient(*frozen((self, datafit)), position + shift))(0 * position[0])
        inside = (position > 0) & (position < self.roughness.highest)
        inside &= jnp.diagonal(hessian, axis1=1, axis2=2) > self._tolerance
        hessian = jnp.where(
            inside[:, None] & inside[..., None], hessian, np.eye(position.shape[1], dtype=position.dtype)
        )
        step = jnp.linalg.solve(frozen(hessian), (inside * gradient(self, datafit, position))[..., None])[..., 0]
        return position - tangent_of(step)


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
