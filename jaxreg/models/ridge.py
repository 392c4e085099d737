"""Ridge regression: in closed form for squared error, and by the shared solver for other families."""

from typing import Any

import jax.numpy as jnp

from jaxreg.core.tree import Array
from jaxreg.data.columns import Columns, Scaling
from jaxreg.data.dataset import Design, Target
from jaxreg.data.training import Training
from jaxreg.direct.spectrum import Spectrum
from jaxreg.families import Gaussian
from jaxreg.models.base import setting
from jaxreg.models.linear import Coefficients
from jaxreg.models.penalised import FactorModel
from jaxreg.models.penalised_problem import PenalisedProblem, Prepared
from jaxreg.models.problem import Brief, Cost, Problem, Settings, Sizes
from jaxreg.models.spectral import Factorised, RidgeProblem
from jaxreg.penalties import ElasticNet
from jaxreg.results.fit import Fit
from jaxreg.solvers.datafit import Point

_MANY_TARGETS = 8
_MOST_SPARSE_FACTORISED = 2000  # beyond this, steps on a sparse X cost far less than its dense Gram matrix


class Ridge(FactorModel):
    """Minimise `mean weighted loss + lam * sum(v * b**2) / 2`, where v is `penalty_factor (p,)`.

    In place of `lam`, `df=` asks for that many degrees of freedom (Gaussian only), and `bound=s` for
    `sum(v * b**2) <= s`. A Gaussian fit also has `gcv`, `loo` and `leverage`.

    >>> fit = jr.fit(jr.Ridge(df=5), X, y)
    >>> round(float(fit.df), 6), bool(fit.model.lam > 0), fit.leverage.shape
    (5.0, True, (200,))
    """

    df: Array | None = setting(simpler=-1, open=True)

    rivals = ("df", "bound")
    penalty_type = ElasticNet
    prepares_with = ("penalty_factor",)

    @property
    def size_limit(self) -> Array | None:
        return None if self.bound is None else self.bound / 2

    def make_penalty(self, scaling: Scaling) -> ElasticNet:
        return ElasticNet(self.lam, 0.0, factor=scaling.factors(self.penalty_factor))

    def iterates(self, sizes: Sizes) -> bool:
        return type(self.family) is not Gaussian or not _has_spectrum(sizes)

    def uses_gram(self, sizes: Sizes) -> bool:
        return not self.iterates(sizes) and sizes.p <= sizes.n

    def _has_many_targets(self, sizes: Sizes) -> bool:
        return not self.iterates(sizes) and sizes.targets >= _MANY_TARGETS

    def cost(self, sizes: Sizes) -> Cost:
        n, p, short = sizes.n, sizes.p, min(sizes.n, sizes.p)
        shared = _has_spectrum(sizes) * ((p > n) * sizes.x_bytes / sizes.itemsize + 4 * short**2)
        if self.iterates(sizes):
            if self.df is not None:
                raise ValueError(
                    "df can stand in for lam only with the Gaussian family, and not for a sparse X of over "
                    f"{_MOST_SPARSE_FACTORISED} rows and columns; give lam"
                )
            cost = super().cost(sizes)
            return cost._replace(shared=cost.shared + shared)
        operations = 2 * n * p * (short + sizes.points * sizes.targets) + 20 * sizes.sets * short**3
        cost = Cost(4 * short**2, 2 * short + p, operations, p + 2 * n, shared, per_task=2 * n)
        if not self._has_many_targets(sizes):
            return cost
        # A plain call holds no leverages, and along lam no fold needs coefficients.
        spared = self.lam is not None and p <= n and sizes.points > 1
        per_lane = cost.per_lane / (sizes.sets if spared else 1)
        return cost._replace(per_lane=per_lane, per_fit=p + n * sizes.traced, shared=shared + 3 * n * short)

    def prepare(self, design: Design, training: Training, brief: Brief) -> Factorised:
        sizes = brief.sizes
        if not self.iterates(sizes):
            columns = Columns.of(design.X, training, centred=self.centres, gram=sizes.p <= sizes.n)
            factorised = Factorised(Prepared(columns), *self._spectrum(columns, design, brief))
            return factorised.for_many_targets(design, brief) if self._has_many_targets(sizes) else factorised
        prepared = super().prepare(design, training, brief)
        if not _has_spectrum(sizes):
            return Factorised(prepared, None, None)
        all_rows = Columns.of(design.X, training.last(), centred=self.centres, gram=sizes.p <= sizes.n)
        return Factorised(prepared, *self._spectrum(all_rows, design, brief))

    def _spectrum(self, columns: Columns, design: Design, brief: Brief) -> tuple[Spectrum, Array]:
        """And the penalty on each unit column."""
        scaling = Scaling.of(columns, self.standardize)
        factor = scaling.factors(self.penalty_factor)
        penalty = ((1 if factor is None else factor) / scaling.scale**2)[:, 0]
        lam = brief.grid.get("lam", None if brief.needs_grid else self.lam)
        least_lam = 0 if lam is None else lam.min()
        return Spectrum.of(
            columns, columns.resolution(design), penalty, self.may_leave_columns_free, least_lam
        ), penalty

    def attachments(self, prepared: Any) -> dict[str, Any]:
        return {} if prepared.hat is None else {"hat": prepared.hat}

    def pose(self, prepared: Any, design: Design, target: Target, brief: Brief) -> Problem:
        if self.iterates(brief.sizes):
            problem = super().pose(prepared.prepared, design, target, brief)
            return IterativeRidgeProblem(**vars(problem), spectrum=prepared.spectrum)
        return RidgeProblem.of(self, brief, design, target, prepared.prepared, factorised=prepared._with(prepared=None))


def _has_spectrum(sizes: Sizes) -> bool:
    return not sizes.sparse or min(sizes.n, sizes.p) <= _MOST_SPARSE_FACTORISED


class IterativeRidgeProblem(PenalisedProblem):
    spectrum: Spectrum | None = None

    def summarise(self, solution: Coefficients, settings: Settings) -> Fit:
        """`df` is the ridge trace with every row given the fit's mean curvature. Without a spectrum it is unknown."""
        if self.spectrum is None:
            return super().summarise(solution._with(df=jnp.full_like(solution.level, jnp.nan)), settings)
        datafit, lam = self.datafit.last().full_precision(), (solution.found or settings).get("lam", self.model.lam)
        strength = datafit.hessian(Point(None, None, 0, fitted=solution.eta[None])).strength
        df = self.spectrum.df(jnp.reshape(lam, (-1, 1)) / strength)[0, :, 0]
        return super().summarise(solution._with(df=df), settings)
