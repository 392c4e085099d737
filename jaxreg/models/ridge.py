"""Ridge regression: in closed form for squared error, and by the shared solver for other families."""

from typing import Any

import jax.numpy as jnp

from jaxreg.core.tree import Array, Converted
from jaxreg.data.columns import Columns, Scaling
from jaxreg.data.dataset import Dataset
from jaxreg.data.training import Training
from jaxreg.direct.spectrum import Spectrum
from jaxreg.families import Gaussian
from jaxreg.models.base import setting
from jaxreg.models.iterative import IterativeProblem
from jaxreg.models.linear import Coefficients, make_datafit
from jaxreg.models.penalised import BoundModel
from jaxreg.models.problem import Cost, Plan, Problem, Settings
from jaxreg.models.spectral import Factorised, RidgeProblem
from jaxreg.penalties import ElasticNet
from jaxreg.results.ridge import RidgeFit
from jaxreg.solvers.accuracy import Accuracy
from jaxreg.solvers.datafit import Point

_MANY_TARGETS = 8
_MOST_SPARSE_FACTORISED = 2000  # beyond this, steps on a sparse X cost far less than its dense Gram matrix


class Ridge(BoundModel[RidgeFit]):
    """Minimise `mean weighted loss + lam * sum(v * b**2) / 2`.

    A Gaussian fit also has `gcv`, `loo` and `leverage`.

    Args:
        lam: The strength of the penalty, at least 0. Leave it out for a verb that sweeps it.
        family: The loss: a name such as "binomial", or one of `jr.families`.
        intercept: Whether to fit an intercept, which is never penalised.
        standardize: Whether b refers to columns that are scaled to unit sd. Results are always in your own units.
        penalty_factor: v, `(p,)` or a dict by column name. A factor of 0 leaves a column unpenalised.
        bound: In place of `lam`, a limit on `sum(v * b**2)`.
        df: In place of `lam`, the degrees of freedom to have. It needs the Gaussian family.

    References:
        Hoerl and Kennard (1970), "Ridge regression: biased estimation for nonorthogonal problems".

    Examples:
        >>> fit = jr.fit(jr.Ridge(df=5), X, y)
        >>> round(float(fit.df), 6), bool(fit.model.lam > 0), fit.leverage.shape
        (5.0, True, (200,))
    """

    df: Converted[Array | None] = setting(simpler=-1, open=True)

    alternatives = ("df", "bound")
    penalty_type = ElasticNet
    prepares_with = ("penalty_factor",)

    @property
    def size_limit(self) -> Array | None:
        return None if self.bound is None else self.bound / 2

    def make_penalty(self, scaling: Scaling) -> ElasticNet:
        return ElasticNet(self.lam, 0.0, factor=scaling.factors(self.penalty_factor))

    def iterates(self, plan: Plan) -> bool:
        return type(self.family) is not Gaussian or not _has_spectrum(plan)

    def leaves_out_by_leverage(self, weighted: bool) -> bool:
        """Standardising would scale the columns anew without each row."""
        return type(self.family) is Gaussian and self.lam is not None and not (weighted or self.standardize)

    def uses_gram(self, plan: Plan) -> bool:
        return not self.iterates(plan) and plan.p <= plan.n

    def _has_many_targets(self, plan: Plan) -> bool:
        return not self.iterates(plan) and plan.targets >= _MANY_TARGETS

    def check_plan(self, plan: Plan) -> None:
        if self.df is not None and self.iterates(plan):
            raise ValueError(
                "df can stand in for lam only with the Gaussian family, and not for a sparse X of over "
                f"{_MOST_SPARSE_FACTORISED} rows and columns; give lam"
            )

    def cost(self, plan: Plan) -> Cost:
        n, p, short = plan.n, plan.p, min(plan.n, plan.p)
        shared = _has_spectrum(plan) * ((p > n) * plan.x_bytes / plan.itemsize + 4 * short**2)
        if self.iterates(plan):
            cost = super().cost(plan)
            return cost._replace(shared=cost.shared + shared)
        operations = 2 * n * p * (short + plan.points * plan.targets) + 100 * plan.sets * short**3
        cost = Cost(4 * short**2, 2 * short + p, operations, p + 2 * n, shared, per_task=2 * n)
        if not self._has_many_targets(plan):
            return cost
        # A plain call holds no leverages, and along lam no fold needs coefficients.
        spared = self.lam is not None and p <= n and plan.points > 1
        per_lane = cost.per_lane / (plan.sets if spared else 1)
        return cost._replace(per_lane=per_lane, per_fit=p + n * plan.traced, shared=shared + 3 * n * short)

    def prepare(self, data: Dataset, plan: Plan) -> Any:
        if not self.iterates(plan):
            factorised = self._factorise(data, data.training)
            shares_more = self._has_many_targets(plan) and not data.splits.row_by_row
            return factorised.for_many_targets(data, plan) if shares_more else factorised
        spectrum = self._factorise(data, data.training.last()).spectrum if _has_spectrum(plan) else None
        return super().prepare(data, plan)._with(spectrum=spectrum)

    def _factorise(self, data: Dataset, training: Training) -> Factorised:
        n, p = data.X.shape
        columns = Columns.of(data.X, training, centred=self.centres, gram=p <= n)
        scaling = Scaling.of(columns, self.standardize)
        factor = scaling.factors(self.penalty_factor)
        penalty = ((1 if factor is None else factor) / scaling.scale**2)[:, 0]
        least_lam = 0 if self.lam is None else self.lam.min()
        spectrum = Spectrum.of(columns, columns.resolution(data), penalty, self.may_leave_columns_free, least_lam)
        return Factorised(columns, spectrum, penalty)

    def shared_fields(self, prepared: Any) -> dict[str, Any]:
        return {"hat": prepared.hat} if isinstance(prepared, Factorised) else {}

    def make_problem(self, prepared: Any, data: Dataset, accuracy: Accuracy, plan: Plan) -> Problem:
        if self.iterates(plan):
            return super().make_problem(prepared, data, accuracy, plan)
        columns = prepared.columns
        datafit = make_datafit(columns, Scaling.of(columns, self.standardize).scale, self.family, data)
        return RidgeProblem(self, data, accuracy, plan, datafit=datafit, **vars(prepared))

    def df_of(self, problem: IterativeProblem, solution: Coefficients, settings: Settings) -> Array:
        """The ridge trace, with every row given the fit's mean curvature. Without a spectrum it is unknown."""
        if problem.spectrum is None:
            return jnp.full(solution.status.shape, jnp.nan, solution.coef.dtype)
        lam, eta = (solution.found or settings).get("lam", self.lam), problem.predict(solution, -1, None)
        datafit, point = problem.datafit.last(), Point.of_answer(eta, jnp.zeros((), eta.dtype), eta[..., None, :, :])
        strength = datafit.full_precision().hessian(point).strength
        return problem.spectrum.df(jnp.reshape(lam, (-1, 1)) / strength)[0, :, 0] * self.family.free_intercepts(
            datafit.y
        )


def _has_spectrum(plan: Plan) -> bool:
    return not plan.sparse or min(plan.n, plan.p) <= _MOST_SPARSE_FACTORISED
