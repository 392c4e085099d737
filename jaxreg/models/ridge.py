"""Ridge regression: in closed form for squared error, and by the shared solver for other families."""

from typing import Any

import jax.numpy as jnp

from jaxreg.core.tree import Array
from jaxreg.data.columns import Columns, Scaling
from jaxreg.data.dataset import Design, Target
from jaxreg.data.training import Training
from jaxreg.families import Gaussian
from jaxreg.models.base import setting
from jaxreg.models.linear import Coefficients
from jaxreg.models.penalised import FactorModel, PenalisedProblem, Prepared
from jaxreg.models.problem import Brief, Cost, Problem, Sizes
from jaxreg.models.spectral import Factorised, RidgeProblem
from jaxreg.penalties.net import Net
from jaxreg.results.fit import Fit
from jaxreg.solvers.loss import Point
from jaxreg.solvers.spectrum import Spectrum
from jaxreg.solvers.steps import Steps

_MANY_TARGETS = 8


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
    prepares_with = ("penalty_factor",)

    @property
    def iterates(self) -> bool:
        return type(self.family) is not Gaussian

    @property
    def size_limit(self) -> Array | None:
        return None if self.bound is None else self.bound / 2

    def make_penalty(self, scaling: Scaling) -> Net:
        return Net(self.lam, 0.0, scaling.factors(self.penalty_factor))

    def check(self, n: int, p: int) -> None:
        super().check(n, p)
        if self.df is not None and self.iterates:
            raise ValueError("df can stand in for lam only with the Gaussian family; give lam")

    def uses_gram(self, sizes: Sizes) -> bool:
        return not self.iterates and sizes.p <= sizes.n

    def _has_many_targets(self, sizes: Sizes) -> bool:
        return not self.iterates and sizes.targets >= _MANY_TARGETS

    def cost(self, sizes: Sizes) -> Cost:
        n, p, short = sizes.n, sizes.p, min(sizes.n, sizes.p)
        if self.iterates:
            return super().cost(sizes)._replace(shared=n * p + 6 * short**2)
        operations = 2 * n * p * (short + sizes.points * sizes.targets) + 20 * sizes.sets * short**3
        cost = Cost(4 * short**2, 2 * short + p, operations, p + n, (p > n) * n * p + 4 * short**2, per_task=2 * n)
        if not self._has_many_targets(sizes):
            return cost
        # Leverages are not held, and along lam no fold needs coefficients.
        spared = self.lam is not None and p <= n and sizes.points > 1
        per_lane = cost.per_lane / (sizes.sets if spared else 1)
        return cost._replace(per_lane=per_lane, per_fit=p, shared=cost.shared + 2 * n * short)

    def prepare(self, design: Design, training: Training, brief: Brief) -> Factorised:
        (n, p), factorised_sets = design.X.shape, training.last() if self.iterates else training
        columns = Columns.of(design.X, factorised_sets, centred=self.centres, gram=p <= n)
        if self.iterates:
            prepared = super().prepare(design, training, brief)
        else:
            prepared = Prepared(columns, Steps.of(columns, single=False))
        scaling = Scaling.of(columns, self.standardize)
        factor = scaling.factors(self.penalty_factor)
        penalty = ((1 if factor is None else factor) / scaling.spread**2)[:, 0]
        given = brief.grid.get("lam", None if brief.needs_grid else self.lam)
        spectrum = Spectrum.of(columns, penalty, self.may_leave_columns_free, 0 if given is None else given.min())
        factorised = Factorised(prepared, spectrum, penalty)
        return factorised.for_many_targets(design, brief) if self._has_many_targets(brief.sizes) else factorised

    def attachments(self, prepared: Any) -> dict[str, Any]:
        return {} if prepared.hat is None else {"hat": prepared.hat}

    def pose(self, prepared: Any, design: Design, target: Target, brief: Brief) -> Problem:
        if self.iterates:
            problem = super().pose(prepared.prepared, design, target, brief)
            return IterativeRidgeProblem(**vars(problem), spectrum=prepared.spectrum)
        return RidgeProblem.of(self, brief, design, target, prepared.prepared, factorised=prepared._with(prepared=None))


class IterativeRidgeProblem(PenalisedProblem):
    spectrum: Spectrum = None  # type: ignore[assignment]

    def summarise(self, solution: Coefficients, settings: dict[str, Array]) -> Fit:
        """`df` is the ridge trace with every row given the fit's mean curvature."""
        loss, lam = self.loss.last(), (solution.found or settings).get("lam", self.model.lam)
        strength = loss.around(Point(None, None, solution.level[None, :, None] * 0, solution.eta[None]), True).strength
        df = self.spectrum.df(jnp.reshape(lam, (-1, 1)) / strength)[0, :, 0]
        return super().summarise(solution._with(df=df), settings)
