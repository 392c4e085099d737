"""Ridge regression: in closed form for squared error, and by the shared solver for other families."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.boundary import namespace
from jaxreg.core.failure import Status, status_where
from jaxreg.core.flow import if_any
from jaxreg.core.linalg import contract, divide, epsilon, inner, largest, root
from jaxreg.core.roots import find_root, solve_increasing, tangent_of
from jaxreg.core.tree import Array, Node
from jaxreg.data.columns import Columns
from jaxreg.data.dataset import Design, Target
from jaxreg.data.training import Training, at_rows
from jaxreg.families import Gaussian
from jaxreg.models.base import setting
from jaxreg.models.linear import Coefficients
from jaxreg.models.penalised import PenalisedModel, PenalisedProblem, Prepared
from jaxreg.data.columns import Scaling
from jaxreg.models.problem import Brief, Cost, Problem, Sizes, lanes
from jaxreg.penalties.net import Net
from jaxreg.results.fit import Fit
from jaxreg.results.linear import LinearFit
from jaxreg.solvers.continuation import solved_at
from jaxreg.solvers.loss import Point
from jaxreg.solvers.spectrum import Spectrum
from jaxreg.solvers.steps import Steps


class RidgeFit(LinearFit):
    """Adds `gcv`, the exact leave-one-out mean squared error `loo`, and `leverage (n,)`."""

    gcv: Array
    loo: Array
    leverage: Array
    log_volume: Array  # log det(I + X X' / (n lam))
    penalty_squares: Array  # n lam times the sum of squared coefficients
    free: Array  # directions without a penalty, the intercept among them

    def _log_evidence(self, noise_var: Array | None) -> Array:
        """Exact, under the Gaussian prior that gives this fit as its mean."""
        xp, squares = namespace(self.deviance, noise_var), self.deviance + self.penalty_squares
        misfit = (self.count - self.free) * xp.log(squares) if noise_var is None else squares / noise_var
        return -(self.log_volume + misfit) / 2


class Ridge(PenalisedModel):
    """Minimise `mean weighted loss + lam * sum(v * b**2) / 2`, where v is `penalty_factor (p,)`.

    In place of `lam`, `df=` asks for that many degrees of freedom (Gaussian only), and `bound=s` for
    `sum(v * b**2) <= s`. A Gaussian fit also has `gcv`, `loo` and `leverage`.

    >>> fit = jr.fit(jr.Ridge(df=5), X, y)
    >>> round(float(fit.df), 6), bool(fit.model.lam > 0), fit.leverage.shape
    (5.0, True, (200,))
    """

    df: Array | None = setting(simpler=-1, open=True)
    bound: Array | None = setting(simpler=-1)
    penalty_factor: Array | None = setting(per="column")

    rivals = ("df", "bound")

    @property
    def may_leave_columns_free(self) -> bool:
        return self.penalty_factor is not None or (self.standardize and not self.centres)

    @property
    def size_limit(self) -> Array | None:
        return None if self.bound is None else self.bound / 2

    def make_penalty(self, scaling: Scaling) -> Net:
        return Net(self.lam, 0.0, scaling.factors(self.penalty_factor))

    def check(self, n: int, p: int) -> None:
        super().check(n, p)
        if self.df is not None and type(self.family) is not Gaussian:
            raise ValueError("df can stand in for lam only with the Gaussian family; give lam")

    def uses_gram(self, sizes: Sizes) -> bool:
        return type(self.family) is Gaussian and sizes.p <= sizes.n

    def cost(self, sizes: Sizes) -> Cost:
        n, p, short = sizes.n, sizes.p, min(sizes.n, sizes.p)
        if type(self.family) is not Gaussian:
            return super().cost(sizes)._replace(shared=n * p + 6 * short**2)
        operations = 2 * n * p * (short + sizes.points * sizes.targets) + 20 * sizes.sets * short**3
        return Cost(4 * short**2, 3 * (p + short), operations, p + n, (p > n) * n * p + 4 * short**2)

    def prepare(self, design: Design, training: Training, brief: Brief) -> "Factorised":
        gaussian, (n, p) = type(self.family) is Gaussian, design.X.shape
        columns = Columns.of(design.X, training if gaussian else training.last(), centred=self.centres, gram=p <= n)
        prepared = Prepared(columns, Steps.of(columns, single=False)) if gaussian else super().prepare(design, training, brief)
        scaling = Scaling.of(columns, self.standardize)
        factor = scaling.factors(self.penalty_factor)
        penalty = ((1 if factor is None else factor) / scaling.spread**2)[:, 0]
        given = brief.grid.get("lam", None if brief.needs_grid else self.lam)
        spectrum = Spectrum.of(columns, penalty, self.may_leave_columns_free, 0 if given is None else given.min())
        return Factorised(prepared, spectrum, penalty)

    def pose(self, prepared: Any, design: Design, target: Target, brief: Brief) -> Problem:
        if type(self.family) is Gaussian:
            return RidgeProblem.of(self, brief, design, target, prepared.prepared, factorised=prepared._with(prepared=None))
        problem = super().pose(prepared.prepared, design, target, brief)
        return IterativeRidgeProblem(**vars(problem), spectrum=prepared.spectrum)


class Factorised(Node):
    prepared: Prepared
    spectrum: Spectrum
    penalty: Array  # (K, p), on unit columns


class IterativeRidgeProblem(PenalisedProblem):
    spectrum: Spectrum = None  # type: ignore[assignment]

    def summarise(self, solution: Coefficients, settings: dict[str, Array]) -> Fit:
        """`df` is the ridge trace with every row given the fit's mean curvature."""
        loss, lam = self.loss.last(), (solution.found or settings).get("lam", self.model.lam)
        strength = loss.around(Point(None, None, solution.level[None, :, None] * 0, solution.eta[None]), True).strength
        return super().summarise(solution._with(df=self.spectrum.df(jnp.reshape(lam, (-1, 1)) / strength)[0, :, 0]), settings)


class RidgeProblem(PenalisedProblem):
    factorised: Factorised = None  # type: ignore[assignment]

    @property
    def _primal(self) -> bool:
        return self.loss.columns.gram is not None

    def last(self) -> Self:
        spectrum, penalty = self.factorised.spectrum.last(), self.factorised.penalty[-1:]
        return self._with(loss=self.loss.last(), factorised=self.factorised._with(spectrum=spectrum, penalty=penalty))

    def _sensitive(self) -> Spectrum:
        return self.factorised.spectrum.sensitive(self.loss.columns, self.factorised.penalty)

    def _span(self) -> tuple[Array, Array]:
        """For each training set, a lam that leaves a tenth of a degree of freedom, and one that hardly shrinks."""
        data = (self.factorised.spectrum.data * self.factorised.spectrum.prior)[:, None]
        top, weakest = 10 * data.sum(-1, keepdims=True), jnp.where(data > 0, data, jnp.inf).min(-1, keepdims=True)
        return jnp.where(top > 0, top, 1), jnp.where(top > 0, weakest / 100, 1e-4)

    def default_grid(self, model: Any, count: int) -> Array:
        top, bottom = (end[-1, 0] for end in self._span())
        return jnp.exp(jnp.linspace(jnp.log(top[0]), jnp.log(bottom[0]), count))

    def begin(self) -> None:  # type: ignore[override]
        return None

    def advance(self, settings: dict[str, Array], carry: Any) -> tuple[Coefficients, Any]:
        return self._solve(settings, refine=self.brief.accuracy.precise), carry

    def solve(self, settings: dict[str, Array], start: Array | None) -> Coefficients:
        return self._solve(settings, refine=True)

    def _solve(self, settings: dict[str, Array], refine: bool) -> Coefficients:
        model, frozen = self.at(settings), lax.stop_gradient(self)
        spectrum, loss = frozen.factorised.spectrum, frozen.loss
        zero = jnp.zeros((len(loss.spread), lanes(settings), 1), loss.spread.dtype)
        status, floor, found = zero.astype(np.int8), frozen._span()[1], None
        search = {"limits": (0, 0.8 * np.log(np.finfo(zero.dtype).max)), "stride": 2.0}
        if model.df is not None:
            sensitive = self._sensitive()
            found = floor * jnp.expm1(solve_increasing(lambda x: model.df - sensitive.df(floor * jnp.expm1(x)), zero + 5, **search))
            status = status_where(jnp.abs(spectrum.df(found) - model.df) > 1e-4 * model.df, Status.UNREACHABLE)
        elif model.bound is not None:
            squares = frozen._components() ** 2 * (spectrum.prior * (1 if self._primal else spectrum.data))[:, None]
            bound = lax.stop_gradient(model.bound)
            position, _ = find_root(lambda x, _: (bound - inner(squares, spectrum.gains(floor * jnp.expm1(x)) ** 2), None), zero + 5, **search)
            found = floor * jnp.expm1(position)
        lam = lax.stop_gradient(model.lam if found is None else found) + zero
        unit = frozen._unit_coefficients(lam)
        unit, trouble = if_any(spectrum.delicate, lambda: frozen._checked(unit, lam, refine), lambda: (unit, zero > 0))
        trouble |= ~jnp.isfinite(unit.sum(-1, keepdims=True))
        level = (loss.mean if self._primal else inner(loss.weights, frozen.response) * loss.columns.centred) + zero
        solved = solved_at(Point(unit / loss.spread, None, level))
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
        return unit + spectrum.free[:, None] * columns.transposed_times(roots * spectrum.combine(gains * (1 - spectrum.prior[:, None]) * left))

    def _checked(self, unit: Array, lam: Array, refine: bool) -> tuple[Array, Array]:
        """On ill-conditioned data: correct against the rows themselves, and flag what is still not optimal."""
        spectrum, columns, shrink = self.factorised.spectrum, self.loss.columns, lam * self.factorised.penalty[:, None]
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
        gains, weights = spectrum.gains(lam[None, :, None])[0], design.weights / design.count

        def on_rows(rows: Array | None) -> tuple[Array, Array, Array]:
            weight = at_rows(weights, rows)
            if self._primal:
                unit = (design.X.rows(rows) - columns.centre) * columns.inverse_spread
                squares = contract("rp,mp->rm", spectrum.directions[0], unit) ** 2 * weight
            else:
                squares = at_rows(spectrum.directions[0], rows) ** 2 * spectrum.data[0, :, None]
            leverage = contract("br,rm->bm", gains, squares) + weight * intercept
            residual = at_rows(self.response, rows) - self.predict(solution, -1, rows)
            return leverage, (weight * residual**2).sum(-1), (weight * (residual / (1 - leverage)) ** 2).sum(-1)

        leverage, squares, loo = self.over_rows(on_rows, max(len(lam), design.X.shape[1]))
        leverage = leverage.swapaxes(0, 1).reshape(len(lam), -1)[:, : len(weights)]
        # The directions are frozen, which is exact for df but not for single rows: say so with NaN.
        unknown = tangent_of(jnp.nan * (columns.inverse_spread.sum() + last.factorised.penalty.sum()))
        df, mean_square = last._sensitive().df(lam[None, :, None])[0, :, 0], squares.sum(0)
        unit = solution.coef * divide(1, columns.inverse_spread)
        return RidgeFit(
            **self.linear_fields(solution._with(df=df), design.count * mean_square),
            gcv=mean_square / (1 - (df + intercept) / design.count) ** 2,
            loo=loo.sum(0) + unknown,
            leverage=leverage + unknown,
            log_volume=jnp.where(spectrum.data * spectrum.prior > 0, jnp.log1p(spectrum.data / lam[:, None]), 0).sum(-1),
            penalty_squares=design.count * lam * (last.factorised.penalty * unit**2).sum(-1),
            free=jnp.zeros_like(lam) + ((spectrum.data > 0) & (spectrum.prior == 0)).sum() + intercept,
        )
