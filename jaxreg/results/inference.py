"""Unpenalised fits, with Wald tests and intervals."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxreg.core.tree import Array, namespace
from jaxreg.data.matrix import Matrix
from jaxreg.results import text
from jaxreg.results.survival import SurvivalFit
from jaxreg.results.uncertain import CovarianceFit, checked_level, either_side


class Influence(NamedTuple):
    """For each row, as R's `hatvalues`, `rstandard(type="pearson")` and `cooks.distance`."""

    leverage: Array
    standardized: Array
    cooks_distance: Array


class InferenceFit(CovarianceFit):
    """`se`, `t` and `p_value` line up with `coef`. A column that depends on earlier ones has 0 and NaN there."""

    se: Array
    t: Array
    p_value: Array
    intercept_se: Array
    intercept_p_value: Array
    dependent: Array
    rank: Array
    df_residual: Array
    loglik: Array
    n_clusters: Array | None

    padded_axes = CovarianceFit.padded_axes | dict.fromkeys(("se", "t", "p_value", "dependent"), ("column",))

    @property
    def dispersion(self) -> Array:
        return self.sigma**2

    def _noise_df(self) -> Array:
        df = self.df_residual.astype(self.sigma.dtype)
        return jnp.full_like(df, jnp.inf) if self.given.family.known_dispersion else df

    def conf_int(self, level: Any = 0.95) -> Array:
        """Wald intervals for the coefficients, `(p, 2)`."""
        ends = self._compute(_conf_int, checked_level(level))
        return ends[(slice(None),) * self.metadata.swept + (slice(1, 1 + self.origin.shape[1]),)]

    def influence(self, X: Any, y: Any = None, *, weights: Any = None, offset: Any = None) -> Influence:
        """How much each of the training rows, which must be given again, moves the fit.

        >>> fit = jr.fit(jr.OLS(), X, y)
        >>> np.allclose(fit.influence(X, y).leverage, fit.leverage)
        True
        """
        self._check_not_swept("influence")
        if not self.given.family.separable:
            raise ValueError("a row of a Cox fit has no leverage; look at its martingale or deviance residual")
        observed = self._observed(X, y, weights, offset)
        leverage = observed.information() * self._at_rows(_whitened_squares, X)
        with np.errstate(divide="ignore", invalid="ignore"):
            standardized = observed.residuals("pearson") / (self.sigma * namespace(leverage).sqrt(1 - leverage))
            return Influence(leverage, standardized, standardized**2 * leverage / (1 - leverage) / self.rank)

    def _table(self) -> dict[str, Array]:
        columns, se = super()._table(), self._with_intercept(self.intercept_se, self.se)
        with np.errstate(divide="ignore", invalid="ignore"):
            t = columns["coef"] / se
        return columns | {"se": se, "t": t, "p_value": self._with_intercept(self.intercept_p_value, self.p_value)}

    def to_frame(self, level: Any = 0.95) -> Any:
        """The table of coefficients in pandas, with `se`, `t`, `p_value`, and the `lower` and `upper` Wald limits."""
        if self.metadata.targets:
            return text.stacked_targets([fit.to_frame(level) for fit in self._by_target()])
        ends = np.asarray(self._compute(_conf_int, checked_level(level)))[: 1 + len(self.coef)]
        lower, upper = ends[int(not self.given.has_intercept) :].T
        return super().to_frame().assign(lower=lower, upper=upper)

    def _summary(self, whole: bool) -> list[str]:
        table, letter = self._table(), "z" if self.given.family.known_dispersion else "t"
        headers = {"coef": "Estimate", "hazard_ratio": "Hazard ratio", "se": "Std. Error", "t": f"{letter} value"}
        columns: dict[str, Any] = {header: table[name] for name, header in headers.items() if name in table}
        columns |= text.p_values(f"Pr(>|{letter}|)", table["p_value"])
        dropped = [name for name, dependent in zip(self.names, np.asarray(self.dependent)) if dependent]
        lines = [
            "Coefficients:"
            + f" ({len(dropped)} not defined because of singularities: {', '.join(dropped)})" * bool(dropped),
            *text.table(self._row_names(), columns),
        ]
        if self.n_clusters is not None:
            lines.append(f"Standard errors allow for {self.n_clusters} clusters.")
        elif self.meat is not None:
            lines.append(f"Standard errors are robust to unequal variances ({self.given.cov_type}).")
        return lines


def _conf_int(fit: InferenceFit, X: Matrix, level: Array) -> Array:
    """With the intercept first."""
    return either_side(
        jnp.append(fit.intercept, fit.coef), jnp.append(fit.intercept_se, fit.se), level, fit._noise_df()
    )


def _whitened_squares(fit: InferenceFit, X: Matrix) -> Array:
    return (fit._whitened(X) ** 2).sum(-1)


class OLSFit(InferenceFit):
    """Adds the figures of R's `summary.lm`. `f` and `f_p_value` assume equal variances, whatever the `cov_type`."""

    r2: Array
    adj_r2: Array
    f: Array
    f_p_value: Array
    leverage: Array

    padded_axes = InferenceFit.padded_axes | {"leverage": ("row",)}

    def _summary(self, whole: bool) -> list[str]:
        number = text.number
        r2 = f"Multiple R-squared: {number(self.r2)}, Adjusted R-squared: {number(self.adj_r2)}"
        f = f"F-statistic: {number(self.f)} on {int(self.df)} and {self.df_residual} DF"
        return [
            *super()._summary(whole),
            f"Residual standard error: {number(self.sigma)} on {self.df_residual} degrees of freedom",
            *[r2] * bool(self.df),
            *[f"{f}, p-value: {number(self.f_p_value)}"] * bool(self.df and self.meat is None),
        ]


class GLMFit(InferenceFit):
    """`dispersion` is 1 where the family fixes it, and else Pearson's estimate; the tests then use t."""

    def _summary(self, whole: bool) -> list[str]:
        return [*super()._summary(whole), *self._goodness_of_fit()]

    def _goodness_of_fit(self) -> list[str]:
        number, null_df = text.number, int(self.df_residual + self.df)
        return [
            f"Dispersion: {number(self.dispersion)}",
            f"Null deviance: {number(self.null_deviance)} on {null_df} degrees of freedom",
            f"Residual deviance: {number(self.deviance)} on {self.df_residual} degrees of freedom",
            *[f"AIC: {number(self.aic)}"] * bool(np.isfinite(self.aic)),
        ]


class CoxFit(GLMFit, SurvivalFit):
    """An unpenalised Cox fit. `loglik` is the log partial likelihood."""

    common = SurvivalFit.common

    def _goodness_of_fit(self) -> list[str]:
        ratio = text.number(self.null_deviance - self.deviance)
        return [f"Likelihood ratio: {ratio} on {int(self.df)} degrees of freedom", f"AIC: {text.number(self.aic)}"]
