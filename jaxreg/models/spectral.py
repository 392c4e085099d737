"""Gaussian ridge regression in closed form, from each training set's spectrum."""

from dataclasses import KW_ONLY
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.failure import Status, status_where
from jaxreg.core.flow import each, if_any
from jaxreg.core.linalg import contract, divide, epsilon, inner, largest, safe_sqrt
from jaxreg.core.programs import compiled, frozen, in_python
from jaxreg.core.roots import find_root, solve_increasing, tangent_of
from jaxreg.core.tree import Array, Index, Node, index, to_host
from jaxreg.data.columns import Columns
from jaxreg.data.dataset import Dataset
from jaxreg.data.training import at_rows
from jaxreg.direct.held_out import HeldOutDirections
from jaxreg.direct.spectrum import Spectrum
from jaxreg.models.linear import Coefficients
from jaxreg.models.penalised_problem import PenalisedProblem
from jaxreg.models.problem import Plan, Settings, lanes
from jaxreg.results.fit import Fit
from jaxreg.results.ridge import Hat, RidgeFit
from jaxreg.solvers.datafit import Point
from jaxreg.solvers.path import SolverResult


class Factorised(Node):
    """What every target of a ridge model shares. The last two are worth holding only for many targets."""

    columns: Columns
    spectrum: Spectrum
    unit_penalty: Array  # (K, p)
    hat: Hat | None = None
    held_out: HeldOutDirections | None = None

    def for_many_targets(self, data: Dataset, plan: Plan) -> Self:
        columns, spectrum = self.columns, self.spectrum
        # The directions have no derivative, so a call that may be differentiated works out each fit's own leverages.
        ahead = self if plan.traced else self._with(hat=_hat(data, columns.last(), spectrum.last(), None))
        test_rows = data.splits.test_rows
        if test_rows is None or not plan.sweeps or (columns.gram is None and spectrum.free is not None):
            return ahead
        return ahead._with(held_out=HeldOutDirections.of(columns, spectrum, test_rows, data.test_weights))


def _hat(data: Dataset, columns: Columns, spectrum: Spectrum, rows: Array | None) -> Hat:
    """For one training set, of all rows."""
    weight, directions = at_rows(data.weights / data.count, rows), spectrum.directions[0]
    if columns.gram is None:
        squares = at_rows(directions, rows) ** 2 * spectrum.data[0, :, None]
    else:
        squares = contract("rp,mp->rm", directions, columns.rows(0, rows)) ** 2 * weight
    return Hat(squares, weight * columns.centred, spectrum.data[0], spectrum.prior[0])


class _Spectral(Coefficients):
    """Only the last training set's coefficients are real. A fold predicts `gains * components` of each direction."""

    _: KW_ONLY
    gains: Array
    components: Array
    centre: Array
    exact: Coefficients | None  # of every fold; they supply derivatives alone, and are otherwise never computed


class RidgeProblem(PenalisedProblem):
    spectrum: Spectrum  # these four are as in `Factorised`
    unit_penalty: Array
    hat: Hat | None
    held_out: HeldOutDirections | None

    @property
    def _primal(self) -> bool:
        return self.columns.gram is not None

    def last(self) -> Self:
        return self._with(
            columns=self.columns.last(),
            datafit=self.datafit.last(),
            spectrum=self.spectrum.last(),
            unit_penalty=self.unit_penalty[-1:],
            held_out=None,
        )

    def _sensitive(self) -> Spectrum:
        return self.spectrum.sensitive(self.columns, self.unit_penalty)

    def _span(self) -> tuple[Array, Array]:
        """For each training set, a lam that leaves a tenth of a degree of freedom, and one that hardly shrinks."""
        strength = (self.spectrum.data * self.spectrum.prior)[:, None]
        top = 10 * strength.sum(-1, keepdims=True)
        weakest = jnp.where(strength > 0, strength, jnp.inf).min(-1, keepdims=True)
        return jnp.where(top > 0, top, 1), jnp.where(top > 0, weakest / 100, 1e-4)

    def default_grid(self, model: Any, count: int) -> Array:
        top, bottom = (end[-1, 0] for end in self._span())
        return jnp.exp(jnp.linspace(jnp.log(top[0]), jnp.log(bottom[0]), count))

    def is_exact(self, fits: Any) -> bool:
        """A sweep skips the correction that ill-conditioned data needs."""
        return self.plan.precise or (in_python() and not to_host(self.spectrum.ill_conditioned)[-1])

    @compiled
    def solve_path(self, settings: Settings, carry: Any) -> tuple[Coefficients, Any]:
        refine, sets = self.plan.precise, len(self.datafit.scale)
        if self.held_out is None or self.model.lam is None:
            return self._solve(settings, refine), carry
        lam = self.model_at(settings).lam + jnp.zeros((1, lanes(settings), 1), self.model.lam.dtype)
        last = jax.tree.map(lambda a: jnp.broadcast_to(a, (sets, *a.shape[1:])), self.last()._solve(settings, refine))
        exact = self._solve(settings, refine) if self.plan.traced else None
        gains, components = self.spectrum.gains(lam), self._components()[:, 0]
        return _Spectral(
            **vars(last), gains=gains, components=components, centre=self._centre()[:, 0], exact=exact
        ), carry

    def predict(self, solution: Coefficients, fold: Index, rows: Array | None) -> Array:
        if (held_out := self.held_out) is None or not isinstance(solution, _Spectral):
            return super().predict(solution, fold, rows)
        loadings = solution.gains * solution.components
        eta = frozen(contract("br,rm->bm", loadings, held_out.predictions[fold]) + solution.centre)
        return eta if solution.exact is None else eta + tangent_of(super().predict(solution.exact, fold, rows))

    def squared_errors(self, solution: Coefficients) -> tuple[Array, Array] | None:
        held_out = self.held_out
        if held_out is None or held_out.coupling is None or not isinstance(solution, _Spectral):
            return None
        folds = index(solution, np.s_[: len(held_out.coupling)])
        deviation = at_rows(self.data.y_less_offset, self.data.splits.test_rows) - folds.centre
        return held_out.squared_errors(folds.gains, folds.components, deviation)

    def _centre(self) -> Array:
        return (
            self.datafit.mean
            if self._primal
            else inner(self.datafit.weights, self.data.y_less_offset) * self.columns.centred
        )

    @compiled
    def solve(self, settings: Settings, start: Array | None) -> Coefficients:
        return self._solve(settings, refine=True)

    def _lam_for(self, model: Any, zero: Array) -> tuple[Array | None, Array]:
        """The lam that gives the model's `df` or `bound`, if it has either, and its status."""
        fixed = frozen(self)
        spectrum, floor, status = fixed.spectrum, fixed._span()[1], zero.astype(np.int8)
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
        squares = fixed._components() ** 2 * (spectrum.prior * (1 if self._primal else spectrum.data))[:, None]

        def slack(position: Array, _: None) -> tuple[Array, None]:
            return frozen(model.bound) - inner(squares, spectrum.gains(lam_at(position)) ** 2), None

        return lam_at(find_root(slack, zero + 5, **search)[0]), status

    def _solve(self, settings: Settings, refine: bool) -> Coefficients:
        model, fixed = self.model_at(settings), frozen(self)
        spectrum, datafit = fixed.spectrum, fixed.datafit
        zero = jnp.zeros((len(datafit.scale), lanes(settings), 1), datafit.scale.dtype)
        found, status = self._lam_for(model, zero)
        lam = frozen(model.lam if found is None else found) + zero
        # The status does not read the coefficients, so a sweep that keeps no path never computes them.
        unit, trouble = if_any(
            spectrum.ill_conditioned,
            lambda: fixed._checked(lam, refine),
            lambda: (fixed._unit_coefficients(lam), zero > 0),
        )
        trouble |= ~jnp.isfinite(contract("kbr,kcr->kbc", spectrum.gains(lam), fixed._components()))
        status = jnp.maximum(status, status_where(trouble, Status.OVERFLOW))
        solved = SolverResult.at(Point.of_answer(unit / datafit.scale, fixed._centre() + zero), status)
        if model.bound is not None:
            found = self.bound_multiplier(solved, settings, lam)
        return self.coefficients(solved, settings, **({} if found is None else {"lam": found}))

    def _weighted_response(self) -> Array:
        weights = self.columns.training.row_weights()[:, None]
        return safe_sqrt(weights) * (
            self.data.y_less_offset - inner(weights, self.data.y_less_offset) * self.columns.centred
        )

    def _seen(self) -> Array:
        """y in the space of the directions: its products with the unit columns, or else its weighted rows."""
        return self.datafit.products if self._primal else self._weighted_response()

    def _components(self) -> Array:
        return self.spectrum.along(self._seen())

    def _unit_coefficients(self, lam: Array) -> Array:
        return self.spectrum.solve(self.columns, lam, self._seen())

    def _checked(self, lam: Array, refine: bool) -> tuple[Array, Array]:
        """On ill-conditioned data: correct against the rows themselves, and flag what is still not optimal."""
        spectrum, columns = self.spectrum, self.columns
        unit, shrink = self._unit_coefficients(lam), lam * self.unit_penalty[:, None]
        if refine and self._primal:
            roots = safe_sqrt(columns.training.row_weights()[:, None])
            for _ in range(2):
                slope = columns.transposed_times(roots * (roots * columns.times(unit) - self._weighted_response()))
                unit -= spectrum.combine(spectrum.gains(lam) * spectrum.along(slope + shrink * unit))
        slope = self.datafit.at(unit / self.datafit.scale).gradient / self.datafit.scale + shrink * unit
        return unit, ~(largest(slope) <= 3 * np.sqrt(epsilon(unit)) * (self.datafit.noise + largest(unit)))

    def summarise(self, solution: Coefficients, settings: Settings) -> Fit:
        last, data = self.last(), self.data
        lam = (solution.found or settings).get("lam", self.model.lam) + jnp.zeros_like(solution.eta_at_origin)
        spectrum, columns, intercept = last.spectrum, last.columns, self.model.has_intercept
        hat, penalty, weights = self.hat, last.unit_penalty, data.weights / data.count

        def on_rows(rows: Array | None) -> tuple[Array, Array, Array]:
            weight = at_rows(weights, rows)
            leverage = frozen((hat or _hat(data, columns, spectrum, rows)).at(lam))
            if self.plan.traced:
                moving = each(lambda lam: spectrum.leverage_form(columns, penalty, lam, rows), lam)
                leverage += tangent_of(moving + weight * intercept)
            residual = (
                at_rows(self.data.y_less_offset, rows)
                - data.X.times(solution.coef, rows)
                - solution.eta_at_origin[:, None]
            )
            return leverage, (weight * residual**2).sum(-1), (weight * (residual / (1 - leverage)) ** 2).sum(-1)

        width = max(len(lam), data.X.shape[1])
        leverage, squares, loo = each(on_rows, None) if hat else self.over_rows(on_rows, width)
        leverage = leverage.swapaxes(0, 1).reshape(len(lam), -1)[:, : len(weights)]
        df, mean_square = last._sensitive().df(lam[None, :, None])[0, :, 0], squares.sum(0)
        unit, shrunk = solution.coef * divide(1, columns.inverse_scale), spectrum.data * spectrum.prior > 0
        return RidgeFit(
            **self.linear_fields(solution._with(df=df), settings, data.count * mean_square),
            gcv=mean_square / (1 - (df + intercept) / data.count) ** 2,
            loo=loo.sum(0),
            lam=lam,
            held_leverage=None if hat else leverage,
            hat=None,
            log_volume=jnp.where(shrunk, jnp.log1p(spectrum.data / lam[:, None]), 0).sum(-1),
            penalty_squares=data.count * lam * (penalty * unit**2).sum(-1),
            free=jnp.zeros_like(lam) + ((spectrum.data > 0) & (spectrum.prior == 0)).sum() + intercept,
        )
