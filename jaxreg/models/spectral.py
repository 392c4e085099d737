"""Gaussian ridge regression in closed form, from each training set's spectrum."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.failure import Status, status_where
from jaxreg.core.flow import each, if_any
from jaxreg.core.linalg import contract, divide, epsilon, inner, largest, safe_sqrt
from jaxreg.core.roots import find_root, solve_increasing, tangent_of
from jaxreg.core.tree import Array, Node, index
from jaxreg.data.columns import Columns
from jaxreg.data.dataset import Design
from jaxreg.data.training import at_rows
from jaxreg.direct.held_out import HeldOutDirections
from jaxreg.direct.spectrum import Spectrum
from jaxreg.models.linear import Coefficients
from jaxreg.models.penalised_problem import PenalisedProblem, Prepared
from jaxreg.models.problem import Brief, Settings, lanes
from jaxreg.results.fit import Fit
from jaxreg.results.ridge import Hat, RidgeFit
from jaxreg.solvers.datafit import Point
from jaxreg.solvers.path import SolverResult


class Factorised(Node):
    """What every target of a ridge model shares. The last two are worth holding only for many targets."""

    prepared: Prepared
    spectrum: Any  # a Spectrum, or None if X is too large for one
    penalty: Array  # (K, p), on unit columns
    hat: Hat | None = None
    held_out: HeldOutDirections | None = None

    def for_many_targets(self, design: Design, brief: Brief) -> Self:
        columns, spectrum = self.prepared.columns, self.spectrum
        # The directions are frozen, so a call that may be differentiated works out each fit's own leverages.
        ahead = self if brief.sizes.traced else self._with(hat=_hat(design, columns.last(), spectrum.last(), None))
        if brief.test_rows is None or not brief.sweeps or (columns.gram is None and spectrum.free is not None):
            return ahead
        return ahead._with(held_out=HeldOutDirections.of(columns, spectrum, brief.test_rows, brief.test_weights))


def _hat(design: Design, columns: Columns, spectrum: Spectrum, rows: Array | None) -> Hat:
    """For one training set, of all rows."""
    weight, directions = at_rows(design.weights / design.count, rows), spectrum.directions[0]
    if columns.gram is None:
        squares = at_rows(directions, rows) ** 2 * spectrum.data[0, :, None]
    else:
        squares = contract("rp,mp->rm", directions, columns.rows(0, rows)) ** 2 * weight
    return Hat(squares, weight * columns.centred, spectrum.data[0], spectrum.prior[0])


class _Spectral(Coefficients):
    """Only the last training set's coefficients are real. A fold predicts `gains * components` of each direction."""

    gains: Array = None
    components: Array = None
    centre: Array = None
    exact: Coefficients | None = None  # of every fold; they supply derivatives alone, and are otherwise never computed


class RidgeProblem(PenalisedProblem):
    datafit: Any  # a GramLoss, or a RowLoss when there are more columns than rows
    factorised: Factorised = None  # type: ignore[assignment]

    @property
    def _primal(self) -> bool:
        return self.columns.gram is not None

    def last(self) -> Self:
        spectrum, penalty = self.factorised.spectrum.last(), self.factorised.penalty[-1:]
        return self._with(
            columns=self.columns.last(),
            datafit=self.datafit.last(),
            factorised=self.factorised._with(spectrum=spectrum, penalty=penalty, held_out=None),
        )

    def _sensitive(self) -> Spectrum:
        return self.factorised.spectrum.sensitive(self.columns, self.factorised.penalty)

    def _span(self) -> tuple[Array, Array]:
        """For each training set, a lam that leaves a tenth of a degree of freedom, and one that hardly shrinks."""
        data = (self.factorised.spectrum.data * self.factorised.spectrum.prior)[:, None]
        top, weakest = (10 * data.sum(-1, keepdims=True), jnp.where(data > 0, data, jnp.inf).min(-1, keepdims=True))
        return jnp.where(top > 0, top, 1), jnp.where(top > 0, weakest / 100, 1e-4)

    def default_grid(self, model: Any, count: int) -> Array:
        top, bottom = (end[-1, 0] for end in self._span())
        return jnp.exp(jnp.linspace(jnp.log(top[0]), jnp.log(bottom[0]), count))

    def begin(self) -> None:  # type: ignore[override]
        return None

    def advance(self, settings: Settings, carry: Any) -> tuple[Coefficients, Any]:
        refine, sets = self.brief.accuracy.precise, len(self.datafit.scale)
        if self.factorised.held_out is None or self.model.lam is None:
            return self._solve(settings, refine), carry
        lam = self.at(settings).lam + jnp.zeros((1, lanes(settings), 1), self.model.lam.dtype)
        last = jax.tree.map(lambda a: jnp.broadcast_to(a, (sets, *a.shape[1:])), self.last()._solve(settings, refine))
        exact = self._solve(settings, refine) if self.brief.sizes.traced else None
        gains, components = self.factorised.spectrum.gains(lam), self._components()[:, 0]
        return _Spectral(
            **vars(last), gains=gains, components=components, centre=self._centre()[:, 0], exact=exact
        ), carry

    def predict(self, solution: Coefficients, fold: Array, rows: Array | None) -> Array:
        if (held_out := self.factorised.held_out) is None or not isinstance(solution, _Spectral):
            return super().predict(solution, fold, rows)
        loadings = solution.gains * solution.components
        eta = lax.stop_gradient(contract("br,rm->bm", loadings, held_out.predictions[fold]) + solution.centre)
        return eta if solution.exact is None else eta + tangent_of(super().predict(solution.exact, fold, rows))

    def squared_errors(self, solution: Coefficients, settings: Settings) -> tuple[Array, Array] | None:
        held_out = self.factorised.held_out
        if held_out is None or held_out.coupling is None or not isinstance(solution, _Spectral):
            return None
        folds = index(solution, np.s_[: len(held_out.coupling)])
        deviation = at_rows(self.response, self.brief.test_rows) - folds.centre
        return held_out.squared_errors(folds.gains, folds.components, deviation)

    def _centre(self) -> Array:
        return self.datafit.mean if self._primal else inner(self.datafit.weights, self.response) * self.columns.centred

    def solve(self, settings: Settings, start: Array | None) -> Coefficients:
        return self._solve(settings, refine=True)

    def _lam_for(self, model: Any, zero: Array) -> tuple[Array | None, Array]:
        """The lam that gives the model's `df` or `bound`, if it has either, and its status."""
        frozen = lax.stop_gradient(self)
        spectrum, floor, status = frozen.factorised.spectrum, frozen._span()[1], zero.astype(np.int8)
        search: dict[str, Any] = {"limits": (0, 0.8 * np.log(np.finfo(zero.dtype).max)), "stride": 2.0}

        def lam_at(position: Array) -> Array:
            """Logarithmic above `floor` and linear below, so that a search can reach 0."""
            return floor * jnp.expm1(position)

        if model.df is not None:
            sensitive = self._sensitive()
            lam = lam_at(solve_increasing(lambda x: model.df - sensitive.df(lam_at(x)), zero + 5, **search))
            return lam, status_where(jnp.abs(spectrum.df(lam) - model.df) > 1e-4 * model.df, Status.UNREACHABLE)
        if model.bound is None:
            return None, status
        squares = frozen._components() ** 2 * (spectrum.prior * (1 if self._primal else spectrum.data))[:, None]

        def spare(position: Array, _: None) -> tuple[Array, None]:
            return lax.stop_gradient(model.bound) - inner(squares, spectrum.gains(lam_at(position)) ** 2), None

        return lam_at(find_root(spare, zero + 5, **search)[0]), status

    def _solve(self, settings: Settings, refine: bool) -> Coefficients:
        model, frozen = self.at(settings), lax.stop_gradient(self)
        spectrum, datafit = frozen.factorised.spectrum, frozen.datafit
        zero = jnp.zeros((len(datafit.scale), lanes(settings), 1), datafit.scale.dtype)
        found, status = self._lam_for(model, zero)
        lam = lax.stop_gradient(model.lam if found is None else found) + zero
        # The status does not read the coefficients, so a sweep that keeps no path never computes them.
        unit, trouble = if_any(
            spectrum.ill_conditioned,
            lambda: frozen._checked(lam, refine),
            lambda: (frozen._unit_coefficients(lam), zero > 0),
        )
        trouble |= ~jnp.isfinite(contract("kbr,kcr->kbc", spectrum.gains(lam), frozen._components()))
        status = jnp.maximum(status, status_where(trouble, Status.OVERFLOW))
        solved = SolverResult.given(Point(unit / datafit.scale, None, frozen._centre() + zero), status)
        if model.bound is not None:
            found = self.bound_multiplier(solved, settings, lam)
        return self.finish(solved, settings, **({} if found is None else {"lam": found}))

    def _weighted_response(self) -> Array:
        weights = self.columns.training.row_weights()[:, None]
        return safe_sqrt(weights) * (self.response - inner(weights, self.response) * self.columns.centred)

    def _seen(self) -> Array:
        """y in the space of the directions: its products with the unit columns, or else its weighted rows."""
        return self.datafit.products if self._primal else self._weighted_response()

    def _components(self) -> Array:
        return self.factorised.spectrum.along(self._seen())

    def _unit_coefficients(self, lam: Array) -> Array:
        return self.factorised.spectrum.solve(self.columns, lam, self._seen())

    def _checked(self, lam: Array, refine: bool) -> tuple[Array, Array]:
        """On ill-conditioned data: correct against the rows themselves, and flag what is still not optimal."""
        spectrum, columns = self.factorised.spectrum, self.columns
        unit, shrink = self._unit_coefficients(lam), lam * self.factorised.penalty[:, None]
        if refine and self._primal:
            roots = safe_sqrt(columns.training.row_weights()[:, None])
            for _ in range(2):
                slope = columns.transposed_times(roots * (roots * columns.times(unit) - self._weighted_response()))
                unit -= spectrum.combine(spectrum.gains(lam) * spectrum.along(slope + shrink * unit))
        slope = self.datafit.at(unit / self.datafit.scale).gradient / self.datafit.scale + shrink * unit
        return unit, ~(largest(slope) <= 3 * np.sqrt(epsilon(unit)) * (self.datafit.noise + largest(unit)))

    def summarise(self, solution: Coefficients, settings: Settings) -> Fit:
        last, design = self.last(), self.design
        lam = (solution.found or settings).get("lam", self.model.lam) + jnp.zeros_like(solution.level)
        spectrum, columns, intercept = last.factorised.spectrum, last.columns, self.model.has_intercept
        hat, penalty, weights = self.factorised.hat, last.factorised.penalty, design.weights / design.count

        def on_rows(rows: Array | None) -> tuple[Array, Array, Array]:
            weight = at_rows(weights, rows)
            leverage = lax.stop_gradient((hat or _hat(design, columns, spectrum, rows)).at(lam))
            moving = each(lambda lam: spectrum.leverage_form(columns, penalty, lam, rows), lam)
            leverage += tangent_of(moving + weight * intercept)
            residual = at_rows(self.response, rows) - design.X.times(solution.coef, rows) - solution.level[:, None]
            return leverage, (weight * residual**2).sum(-1), (weight * (residual / (1 - leverage)) ** 2).sum(-1)

        width = max(len(lam), design.X.shape[1])
        leverage, squares, loo = each(on_rows, None) if hat else self.over_rows(on_rows, width)
        leverage = leverage.swapaxes(0, 1).reshape(len(lam), -1)[:, : len(weights)]
        df, mean_square = last._sensitive().df(lam[None, :, None])[0, :, 0], squares.sum(0)
        unit, shrunk = solution.coef * divide(1, columns.inverse_scale), spectrum.data * spectrum.prior > 0
        return RidgeFit(
            **self.linear_fields(solution._with(df=df), design.count * mean_square),
            gcv=mean_square / (1 - (df + intercept) / design.count) ** 2,
            loo=loo.sum(0),
            lam=lam,
            held_leverage=None if hat else leverage,
            hat=None,
            log_volume=jnp.where(shrunk, jnp.log1p(spectrum.data / lam[:, None]), 0).sum(-1),
            penalty_squares=design.count * lam * (penalty * unit**2).sum(-1),
            free=jnp.zeros_like(lam) + ((spectrum.data > 0) & (spectrum.prior == 0)).sum() + intercept,
        )
