"""Gaussian ridge regression in closed form, from each training set's spectrum."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.failure import Status, status_where
from jaxreg.core.flow import each, if_any
from jaxreg.core.linalg import contract, divide, epsilon, gram, inner, largest, root
from jaxreg.core.roots import find_root, solve_increasing, tangent_of
from jaxreg.core.tree import Array, Node, index
from jaxreg.data.columns import Columns
from jaxreg.data.dataset import Design
from jaxreg.data.training import at_rows
from jaxreg.models.linear import Coefficients
from jaxreg.models.penalised import PenalisedProblem, Prepared
from jaxreg.models.problem import Brief, lanes
from jaxreg.results.fit import Fit
from jaxreg.results.ridge import Hat, RidgeFit
from jaxreg.solvers.continuation import solved_at
from jaxreg.solvers.loss import Point
from jaxreg.solvers.spectrum import Spectrum
from jaxreg.solvers.triangular import unit_rows


class Factorised(Node):
    prepared: Prepared
    spectrum: Spectrum
    penalty: Array  # (K, p), on unit columns
    hat: Hat | None = None
    tested: Array | None = None  # (folds, r, m): each direction's prediction at each fold's test rows
    overlap: Array | None = None  # (folds, r): the mean square of each of those
    coupling: Array | None = None  # (folds, r, r): their mean products, over the gap between their eigenvalues
    strongest: Array | None = None  # (folds, r), of each direction's couplings

    def for_many_targets(self, design: Design, brief: Brief) -> Self:
        """With the products of rows and directions done once, so that no fold needs coefficients."""
        columns, spectrum = self.prepared.columns, self.spectrum
        ahead = self._with(hat=_hat(design, columns.last(), spectrum.last(), None))
        if brief.test_rows is None or not brief.sweeps or (columns.gram is None and spectrum.free is not None):
            return ahead

        def of_fold(fold: Array) -> Array:
            rows = (design.X.rows(brief.test_rows[fold]) - columns.centre[fold]) * columns.inverse_spread[fold]
            if columns.gram is None:
                rows = contract("mp,np->mn", rows * spectrum.reach[fold] ** 2, unit_rows(columns, fold, None))
            return contract("rp,mp->rm", spectrum.directions[fold], rows)

        tested = each(of_fold, jnp.arange(len(brief.test_rows)))
        if spectrum.free is not None:
            return ahead._with(tested=tested)
        shares, data = (
            divide(brief.test_weights, brief.test_weights.sum(-1, keepdims=True)),
            spectrum.data[: len(tested)],
        )
        products = each(lambda own: gram(own[0].T * root(own[1])[:, None]), (tested, shares))
        apart = (data[:, None] > 0) & (data[:, :, None] > 0) & ~jnp.eye(data.shape[1], dtype=bool)
        coupling = jnp.where(apart, products / (data[:, None] - data[:, :, None]), 0)
        return ahead._with(
            tested=tested,
            overlap=jnp.diagonal(products, axis1=1, axis2=2),
            coupling=coupling,
            strongest=jnp.abs(coupling).max(-1),
        )


def _hat(design: Design, columns: Columns, spectrum: Spectrum, rows: Array | None) -> Hat:
    """For one training set, of all rows."""
    weight = at_rows(design.weights / design.count, rows)
    if columns.gram is None:
        squares = at_rows(spectrum.directions[0], rows) ** 2 * spectrum.data[0, :, None]
    else:
        squares = (
            contract(
                "rp,mp->rm", spectrum.directions[0], (design.X.rows(rows) - columns.centre) * columns.inverse_spread
            )
            ** 2
            * weight
        )
    return Hat(squares, weight * columns.centred, spectrum.data[0], spectrum.prior[0])


class _Spectral(Coefficients):
    """Only the last training set's coefficients are real. Folds predict from `loadings` on the directions."""

    loadings: Array = None
    centre: Array = None


class RidgeProblem(PenalisedProblem):
    loss: Any  # a GramLoss, or a RowLoss when there are more columns than rows
    factorised: Factorised = None  # type: ignore[assignment]

    @property
    def _primal(self) -> bool:
        return self.loss.columns.gram is not None

    def last(self) -> Self:
        spectrum, penalty = self.factorised.spectrum.last(), self.factorised.penalty[-1:]
        return self._with(
            loss=self.loss.last(), factorised=self.factorised._with(spectrum=spectrum, penalty=penalty, tested=None)
        )

    def _sensitive(self) -> Spectrum:
        return self.factorised.spectrum.sensitive(self.loss.columns, self.factorised.penalty)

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

    def advance(self, settings: dict[str, Array], carry: Any) -> tuple[Coefficients, Any]:
        if self.factorised.tested is None or self.model.lam is None:
            return self._solve(settings, refine=self.brief.accuracy.precise), carry
        loadings = (
            self.factorised.spectrum.gains(
                self.at(settings).lam + jnp.zeros((1, lanes(settings), 1), self.model.lam.dtype)
            )
            * self._components()
        )
        last = self.last()._solve(settings, refine=self.brief.accuracy.precise)
        last = jax.tree.map(lambda a: jnp.broadcast_to(a, (len(loadings), *a.shape[1:])), last)
        return _Spectral(**vars(last), loadings=loadings, centre=self._centre()[:, 0]), carry

    def predict(self, solution: Coefficients, fold: Array, rows: Array | None) -> Array:
        if isinstance(solution, _Spectral):
            return contract("br,rm->bm", solution.loadings, self.factorised.tested[fold]) + solution.centre
        return super().predict(solution, fold, rows)

    def squared_errors(self, solution: Coefficients, settings: dict[str, Array]) -> tuple[Array, Array] | None:
        """Since `g_i g_j = (g_i - g_j) / (a_j - a_i)` for gains `g = 1 / (a + lam)`, one product serves every lam."""
        known, brief = self.factorised, self.brief
        if not isinstance(solution, _Spectral) or known.coupling is None:
            return None
        folds = len(known.coupling)
        deviation = at_rows(self.response, brief.test_rows) - solution.centre[:folds]
        weighted = divide(brief.test_weights, brief.test_weights.sum(-1, keepdims=True)) * deviation
        components, loadings = self._components()[:folds, 0], solution.loadings[:folds]
        linear = contract("krs,ks->kr", known.coupling, components) - contract("krm,km->kr", known.tested, weighted)
        total = inner(weighted, deviation)
        errors = total + (loadings * (loadings * known.overlap[:, None] + 2 * linear[:, None])).sum(-1)
        # Close eigenvalues, or a near-perfect fit, cancel too many digits.
        terms = total + contract("kbr,kr->kb", jnp.abs(loadings), known.strongest) * largest(components)
        accurate = epsilon(errors) * terms <= (1e-8 if errors.dtype == np.float64 else 1e-4) * errors
        return errors, accurate | jnp.isnan(total)

    def _centre(self) -> Array:
        return self.loss.mean if self._primal else inner(self.loss.weights, self.response) * self.loss.columns.centred

    def solve(self, settings: dict[str, Array], start: Array | None) -> Coefficients:
        return self._solve(settings, refine=True)

    def _solve(self, settings: dict[str, Array], refine: bool) -> Coefficients:
        model, frozen = self.at(settings), lax.stop_gradient(self)
        spectrum, loss = frozen.factorised.spectrum, frozen.loss
        zero = jnp.zeros((len(loss.spread), lanes(settings), 1), loss.spread.dtype)
        status, floor, found = zero.astype(np.int8), frozen._span()[1], None
        search: dict[str, Any] = {"limits": (0, 0.8 * np.log(np.finfo(zero.dtype).max)), "stride": 2.0}
        if model.df is not None:
            sensitive = self._sensitive()
            found = floor * jnp.expm1(
                solve_increasing(lambda x: model.df - sensitive.df(floor * jnp.expm1(x)), zero + 5, **search)
            )
            status = status_where(jnp.abs(spectrum.df(found) - model.df) > 1e-4 * model.df, Status.UNREACHABLE)
        elif model.bound is not None:
            squares = frozen._components() ** 2 * (spectrum.prior * (1 if self._primal else spectrum.data))[:, None]
            bound = lax.stop_gradient(model.bound)
            position, _ = find_root(
                lambda x, _: (bound - inner(squares, spectrum.gains(floor * jnp.expm1(x)) ** 2), None),
                zero + 5,
                **search,
            )
            found = floor * jnp.expm1(position)
        lam = lax.stop_gradient(model.lam if found is None else found) + zero
        unit = frozen._unit_coefficients(lam)
        unit, trouble = if_any(spectrum.delicate, lambda: frozen._checked(unit, lam, refine), lambda: (unit, zero > 0))
        trouble |= ~jnp.isfinite(unit.sum(-1, keepdims=True))
        solved = solved_at(Point(unit / loss.spread, None, frozen._centre() + zero))
        solved = solved._with(status=jnp.maximum(status, status_where(trouble, Status.OVERFLOW)))
        if model.bound is not None:
            found = self.bound_multiplier(solved, settings, lam)
        return self.finish(solved, settings, **({} if found is None else {"lam": found}))

    def _weighted_response(self) -> Array:
        weights = self.loss.columns.training.row_weights()[:, None]
        return root(weights) * (self.response - inner(weights, self.response) * self.loss.columns.centred)

    def _components(self) -> Array:
        return self.factorised.spectrum.along(self.loss.products if self._primal else self._weighted_response())

    def _unit_coefficients(self, lam: Array) -> Array:
        spectrum, columns = self.factorised.spectrum, self.loss.columns
        gains = spectrum.gains(lam)
        if self._primal:
            return spectrum.combine(gains * self._components())
        roots = root(self.loss.weights)
        unit = columns.transposed_times(roots * spectrum.combine(gains * spectrum.prior[:, None] * self._components()))
        unit *= spectrum.reach[:, None] ** 2
        if spectrum.free is None:
            return unit
        left = spectrum.along(self._weighted_response() - roots * columns.times(unit))
        return unit + spectrum.free[:, None] * columns.transposed_times(
            roots * spectrum.combine(gains * (1 - spectrum.prior[:, None]) * left)
        )

    def _checked(self, unit: Array, lam: Array, refine: bool) -> tuple[Array, Array]:
        """On ill-conditioned data: correct against the rows themselves, and flag what is still not optimal."""
        spectrum, columns, shrink = (
            self.factorised.spectrum,
            self.loss.columns,
            lam * self.factorised.penalty[:, None],
        )
        if refine and self._primal:
            roots = root(columns.training.row_weights()[:, None])
            for _ in range(2):
                slope = columns.transposed_times(roots * (roots * columns.times(unit) - self._weighted_response()))
                unit -= spectrum.combine(spectrum.gains(lam) * spectrum.along(slope + shrink * unit))
        slope = self.loss.at(unit / self.loss.spread).gradient / self.loss.spread + shrink * unit
        return unit, largest(slope) > 3 * np.sqrt(epsilon(unit)) * (self.loss.noise + largest(unit))

    def summarise(self, solution: Coefficients, settings: dict[str, Array]) -> Fit:
        last, design = self.last(), self.design
        lam = (solution.found or settings).get("lam", self.model.lam) + jnp.zeros_like(solution.level)
        spectrum, columns, intercept = last.factorised.spectrum, last.loss.columns, self.model.has_intercept
        hat, weights = self.factorised.hat, design.weights / design.count

        def on_rows(rows: Array | None) -> tuple[Array, Array, Array]:
            weight, leverage = at_rows(weights, rows), (hat or _hat(design, columns, spectrum, rows)).at(lam)
            residual = at_rows(self.response, rows) - design.X.times(solution.coef, rows) - solution.level[:, None]
            return (leverage, (weight * residual**2).sum(-1), (weight * (residual / (1 - leverage)) ** 2).sum(-1))

        leverage, squares, loo = (
            index(on_rows(None), None) if hat else self.over_rows(on_rows, max(len(lam), design.X.shape[1]))
        )
        leverage = leverage.swapaxes(0, 1).reshape(len(lam), -1)[:, : len(weights)]
        # The directions are frozen, which is exact for df but not for single rows: say so with NaN.
        unknown = tangent_of(jnp.nan * (columns.inverse_spread.sum() + last.factorised.penalty.sum()))
        df, mean_square = last._sensitive().df(lam[None, :, None])[0, :, 0], squares.sum(0)
        unit = solution.coef * divide(1, columns.inverse_spread)
        return RidgeFit(
            **self.linear_fields(solution._with(df=df), design.count * mean_square),
            gcv=mean_square / (1 - (df + intercept) / design.count) ** 2,
            loo=loo.sum(0) + unknown,
            lam=lam,
            held_leverage=None if hat else leverage + unknown,
            hat=None,
            log_volume=jnp.where(spectrum.data * spectrum.prior > 0, jnp.log1p(spectrum.data / lam[:, None]), 0).sum(
                -1
            ),
            penalty_squares=design.count * lam * (last.factorised.penalty * unit**2).sum(-1),
            free=jnp.zeros_like(lam) + ((spectrum.data > 0) & (spectrum.prior == 0)).sum() + intercept,
        )
