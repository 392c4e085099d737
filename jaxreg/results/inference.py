"""Unpenalised fits, with Wald tests and intervals."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.distributions import t_critical_value
from jaxreg.core.linalg import contract, epsilon, safe_sqrt
from jaxreg.core.tree import Array, namespace
from jaxreg.data.matrix import Matrix
from jaxreg.results import text
from jaxreg.results.linear import LinearFit
from jaxreg.results.outputs import MultiOutputFit
from jaxreg.results.survival import SurvivalFit
from jaxreg.results.uncertain import CovarianceFit, checked_level


class Influence(NamedTuple):
    """For each row, as R's `hatvalues`, `rstandard(type="pearson")` and `cooks.distance`."""

    leverage: Array
    standardized: Array
    cooks_distance: Array


class WaldFit(LinearFit):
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
    dispersion: Array
    n_clusters: Array | None

    padded_axes = LinearFit.padded_axes | dict.fromkeys(("se", "t", "p_value", "dependent"), ("column",))

    @property
    def is_robust(self) -> bool:
        """Whether its standard errors are sandwich estimates."""
        return self.n_clusters is not None or self.given.cov_type != "classical"

    def _noise_df(self) -> Array:
        df = self.df_residual.astype(self.dispersion.dtype)
        return df + np.inf if self.given.family.known_dispersion else df

    def _df_for_tests(self) -> Array:
        """The residual degrees of freedom, as `anova` counts them."""
        return self.df_residual

    def _critical_value(self, level: Any) -> Array:
        """The two-sided critical value of t or z, shaped to broadcast with `coef`."""
        return self._compute(_critical_value, checked_level(level))

    def conf_int(self, level: Any = 0.95) -> Array:
        """Wald intervals for the coefficients, `(p, 2)`."""
        half = self._critical_value(level) * self.se
        return namespace(half).stack([self.coef - half, self.coef + half], -1 - self.metadata.targets)

    def _table(self) -> dict[str, Array]:
        columns, se = super()._table(), self._with_intercept(self.intercept_se, self.se)
        with np.errstate(divide="ignore", invalid="ignore"):
            t = columns["coef"] / se
        return columns | {"se": se, "t": t, "p_value": self._with_intercept(self.intercept_p_value, self.p_value)}

    def to_frame(self, level: Any = 0.95) -> Any:
        """The table of coefficients in pandas, with `se`, `t`, `p_value`, and the `lower` and `upper` Wald limits."""
        if self.metadata.targets:
            return text.stacked_targets([fit.to_frame(level) for fit in self._by_target()])
        return self._frame(level)

    def _frame(self, level: Any) -> Any:
        table = super().to_frame()
        half = self._critical_value(level).item() * table.se
        return table.assign(lower=table.coef - half, upper=table.coef + half)

    def _dependent_names(self) -> list[str]:
        return [name for name, dependent in zip(self.names, np.asarray(self.dependent)) if dependent]

    def _coefficient_lines(self) -> list[str]:
        table, letter = self._table(), "z" if self.given.family.known_dispersion else "t"
        headers = {"coef": "Estimate", "hazard_ratio": "Hazard ratio", "se": "Std. Error", "t": f"{letter} value"}
        columns: dict[str, Any] = {header: table[name] for name, header in headers.items() if name in table}
        columns |= text.p_values(f"Pr(>|{letter}|)", table["p_value"])
        dropped = self._dependent_names()
        return [
            "Coefficients:"
            + f" ({len(dropped)} not defined because of singularities: {', '.join(dropped)})" * bool(dropped),
            *text.table(self._row_names(), columns),
        ]

    def _summary(self, whole: bool) -> list[str]:
        lines = self._coefficient_lines()
        if self.n_clusters is not None:
            lines.append(f"Standard errors allow for {self.n_clusters} clusters.")
        elif self.is_robust:
            lines.append(f"Standard errors are robust to unequal variances ({self.given.cov_type}).")
        return [*lines, *self._goodness_of_fit()]

    def _goodness_of_fit(self) -> list[str]:
        number, null_df = text.number, round(float(self.df_residual + self.df))
        return [
            f"Dispersion: {number(self.dispersion)}",
            f"Null deviance: {number(self.null_deviance)} on {null_df} degrees of freedom",
            f"Residual deviance: {number(self.deviance)} on {number(self.df_residual)} degrees of freedom",
            *[f"AIC: {number(self.aic)}"] * bool(np.isfinite(self.aic)),
        ]


def _critical_value(fit: WaldFit, X: Matrix, level: Array) -> Array:
    return t_critical_value(level, fit._noise_df()).reshape([1] * fit.coef.ndim)


class InferenceFit(WaldFit, CovarianceFit):
    """An unpenalised fit with one linear predictor."""

    padded_axes = WaldFit.padded_axes | CovarianceFit.padded_axes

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
        leverage = observed.information() * self._at_rows(_whitened_squares, self._live_rows(X, weights))
        rest = one_less_leverage(leverage)
        with np.errstate(divide="ignore", invalid="ignore"):
            standardized = observed.residuals("pearson") / (self.sigma * rest**0.5)
            return Influence(
                leverage, standardized, standardized**2 * leverage / rest / (self.df + self.given.has_intercept)
            )


def one_less_leverage(leverage: Array) -> Array:
    """NaN for a row that is fitted exactly, whose residual is only rounding."""
    return namespace(leverage).where(1 - leverage > epsilon(leverage) ** 0.5, 1 - leverage, np.nan)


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

    def _goodness_of_fit(self) -> list[str]:
        number = text.number
        r2 = f"Multiple R-squared: {number(self.r2)}, Adjusted R-squared: {number(self.adj_r2)}"
        f = f"F-statistic: {number(self.f)} on {int(self.df)} and {self.df_residual} DF"
        return [
            f"Residual standard error: {number(self.sigma)} on {self.df_residual} degrees of freedom",
            *[r2] * bool(self.df),
            *[f"{f}, p-value: {number(self.f_p_value)}"] * bool(self.df and not self.is_robust),
        ]


class GLMFit(InferenceFit):
    """`dispersion` is 1 where the family fixes it, and else Pearson's estimate; the tests then use t."""


class CoxFit(GLMFit, SurvivalFit):
    """An unpenalised Cox fit. `loglik` is the log partial likelihood."""

    common = SurvivalFit.common

    def _goodness_of_fit(self) -> list[str]:
        ratio = text.number(self.null_deviance - self.deviance)
        return [
            f"Likelihood ratio: {ratio} on {text.number(self.df)} degrees of freedom",
            f"AIC: {text.number(self.aic)}",
        ]


class MultinomialFit(WaldFit, MultiOutputFit):
    """An unpenalised multinomial fit. Each column's coefficients sum to 0, so a test compares a class with their mean.

    `cov` is `(1 + p, classes, 1 + p, classes)`, with any intercept first. Its table has a row for each coefficient.
    """

    cov: Array
    cov_at_origin: Array  # the same for the linear predictor at `origin`, which always comes first

    padded_axes = WaldFit.padded_axes | dict.fromkeys(("cov", "cov_at_origin"), ("column", "class", "column"))

    def predict_se(self, X: Any, *, link: bool = False, offset: Any = None) -> Array:
        """The standard error of each probability `(m, classes)`, by the delta method, or of each linear predictor."""
        return self._at_rows(
            _se_of_links if link else _se_of_probabilities, X, offset=None if link else self._offset(X, offset)
        )

    def _row_names(self) -> list[str]:
        return [f"{name} [{label}]" for name in LinearFit._row_names(self) for label in self.output_names]

    def _with_intercept(self, intercept: Any, values: Any) -> Array:
        return super()._with_intercept(intercept, values).ravel()

    def _coefficient_columns(self, values: Array) -> dict[str, Array]:
        return {"coef": values}


def _cov_of_links(fit: MultinomialFit, X: Matrix) -> Array:
    rows = jnp.pad(X.dense(), ((0, 0), (1, 0)), constant_values=1)
    return contract("mi,icjd,mj->mcd", rows, fit.cov_at_origin, rows)


def _se_of_links(fit: MultinomialFit, X: Matrix, offset: None) -> Array:
    return safe_sqrt(jnp.diagonal(_cov_of_links(fit, X), axis1=1, axis2=2))


def _se_of_probabilities(fit: MultinomialFit, X: Matrix, offset: Array | None) -> Array:
    eta = fit._linear(X) + (0 if offset is None else offset.reshape(len(offset), -1))
    slopes = jax.vmap(jax.jacfwd(fit.given.family.mean))(eta)
    return safe_sqrt(contract("mac,mcd,mad->ma", slopes, _cov_of_links(fit, X), slopes))
