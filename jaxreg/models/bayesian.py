"""Ridge regression as a Gaussian posterior."""

from typing import Any

import jax.numpy as jnp

from jaxreg.core.flow import each
from jaxreg.core.linalg import divide, gram, safe_sqrt
from jaxreg.core.programs import compiled, frozen
from jaxreg.core.tree import Array, Converted, Index, index
from jaxreg.data.columns import Columns, Scaling
from jaxreg.data.dataset import Dataset
from jaxreg.direct.posterior import Posterior
from jaxreg.models.base import option, setting
from jaxreg.models.least_squares import LeastSquaresModel, LeastSquaresProblem
from jaxreg.models.linear import Coefficients
from jaxreg.models.problem import Cost, Plan, Settings, lanes
from jaxreg.results.fit import Fit
from jaxreg.results.uncertain import Bread, CovarianceFit

_VARIANCES = ("noise_var", "prior_var")


class BayesianFit(CovarianceFit):
    """`coef` and `cov` are the posterior's; `log_evidence` is the log marginal likelihood."""

    log_evidence: Array

    def _noise_df(self) -> Array:
        return jnp.full_like(self.sigma, jnp.inf)

    def _log_evidence(self, noise_var: Array | None) -> Array:
        return self.log_evidence


class BayesianRidge(LeastSquaresModel[BayesianFit]):
    """The posterior of a linear model with normal noise, and a normal prior on the coefficients.

    The mean is the fit of `Ridge(noise_var / (n * prior_var))`. A variance that is left out is chosen to maximise the
    marginal likelihood.

    Args:
        intercept: Whether to fit an intercept, which has a flat prior.
        noise_var: The variance of the noise.
        prior_var: The prior variance of each coefficient.
        standardize: Whether that prior is on columns that are scaled to unit sd.

    References:
        MacKay (1992), "Bayesian interpolation".

    Examples:
        >>> fit = jr.fit(jr.BayesianRidge(), X, y)
        >>> lam = fit.model.noise_var / (len(y) * fit.model.prior_var)
        >>> np.allclose(fit.coef, jr.fit(jr.Ridge(lam), X, y).coef), fit.cov.shape
        (True, (11, 11))
    """

    noise_var: Converted[Array | None] = setting(open=True)
    prior_var: Converted[Array | None] = setting(open=True, simpler=-1)
    standardize: bool = option(default=True)

    pads_columns = True

    def uses_gram(self, plan: Plan) -> bool:
        """Products of rows would lose the digits of small columns, unless all have one size."""
        return plan.p <= plan.n or not (self.standardize and self.intercept)

    def cost(self, plan: Plan) -> Cost:
        n, p, fits = plan.n, plan.p, plan.points * plan.targets
        short = p if self.uses_gram(plan) else n
        operations = 2 * n * p * short + plan.sets * (100 + fits) * short**3 + 2 * fits * p**3
        return Cost(6 * short**2, 3 * short**2 + 3 * p * p / plan.sets, operations, 2 * p * p, (short < p) * 3 * n * p)

    def factorise(self, columns: Columns, data: Dataset) -> Any:
        """Each training set's scales of the unit columns, its product, and the eigenvalues and vectors of that."""
        scale = Scaling.of(columns, self.standardize).scale[:, 0]

        def of_set(fold: Index) -> tuple[Array, Any]:
            if columns.gram is None:
                product = gram((columns.weighted_rows(fold, None) * scale[fold]).T)
            else:
                product = columns.gram[fold] * scale[fold] * scale[fold, :, None]
            return product, tuple(jnp.linalg.eigh(frozen(product)))

        return scale, *each(of_set, jnp.arange(len(scale)))

    def problem_type(self) -> type[LeastSquaresProblem]:
        return BayesianProblem


class BayesianProblem(LeastSquaresProblem):
    def _posterior(self, fold: Index, variances: Settings) -> Posterior:
        columns, (scale, product, _) = self.columns, index(self.factors, fold)
        if columns.gram is None:
            seen = safe_sqrt(self.datafit.weights[fold, 0]) * (self.data.y_less_offset - self.null.intercept[fold, 0])
            rows, mean_square = columns.weighted_rows(fold, None) * scale, (seen**2).sum()
        else:
            seen, rows, mean_square = self.products[fold] * scale, None, self.datafit.mean_square[fold, 0, 0]
        count = columns.training.counts()[fold].astype(seen.dtype)
        given = (variances.get(name) for name in _VARIANCES)
        return Posterior(product, seen, rows, mean_square, count, count - self.model.intercept, *given)

    def _given(self, settings: Settings) -> Settings:
        return {name: self.values(name, settings) for name in _VARIANCES if getattr(self.model, name) is not None}

    @compiled
    def solve(self, settings: Settings, start: Array | None) -> Coefficients:
        def one(fold: Index, variances: Settings) -> tuple[Array, Settings]:
            posterior, (scale, _, eigen) = self._posterior(fold, variances), index(self.factors, fold)
            lam = posterior.lam(*eigen)
            noise = posterior.judge(lam)[1]
            best = {"noise_var": noise, "prior_var": noise / (posterior.count * lam)}
            return posterior.mean(lam) * scale, {name: best[name] for name in _VARIANCES if name not in variances}

        given = self._given(settings), jnp.arange(lanes(settings))
        unit, found = each(lambda fold: each(lambda lane: one(fold, lane[0]), given), jnp.arange(len(self.products)))
        return self.coefficients(unit, 0, **found)

    def summarise(self, solution: Coefficients, settings: Settings) -> Fit:
        data, columns, intercept = self.data, self.columns, self.model.intercept
        constant = jnp.log(jnp.where(data.weights > 0, data.weights, 1)).sum() - intercept * jnp.log(data.count)
        to_caller = self.factors[0][-1] * columns.inverse_scale[-1] / jnp.sqrt(data.count)
        centre_ratio = divide(intercept, data.count)

        def one(variances: Settings) -> dict[str, Array]:
            posterior, sigma = self._posterior(-1, variances), jnp.sqrt(variances["noise_var"])
            lam = variances["noise_var"] / (data.count * variances["prior_var"])
            cov_root, df = posterior.root_and_df(lam)
            fields = Bread(cov_root * to_caller[:, None], columns.centre[-1], centre_ratio).fields(
                sigma, data.origin, intercept
            )
            return fields | {"log_evidence": (constant - posterior.judge(lam)[0]) / 2, "df": df}

        own = each(one, self._given(settings) | (solution.found or {}))
        return BayesianFit(**self.linear_fields(solution._with(df=own["df"]), settings) | own)
