"""A least-squares fit with its classical inference."""

from typing import Any

import numpy as np

from jaxreg.core.tree import Array
from jaxreg.data.matrix import Matrix
from jaxreg.results import text
from jaxreg.results.uncertain import CovarianceFit, checked_level, either_side

_STARS = ((0.001, "***"), (0.01, "** "), (0.05, "*  "), (0.1, ".  "))


class OLSFit(CovarianceFit):
    """`se`, `t` and `p_value` line up with `coef`. A column that depends on earlier ones has 0 and NaN there."""

    se: Array
    t: Array
    p_value: Array
    intercept_se: Array
    intercept_p_value: Array
    dependent: Array
    rank: Array
    df_residual: Array
    r2: Array
    adj_r2: Array
    f: Array
    f_p_value: Array
    loglik: Array
    leverage: Array

    padded_axes = CovarianceFit.padded_axes | dict.fromkeys(("se", "t", "p_value", "dependent"), ("column",))
    padded_axes |= {"leverage": ("row",)}

    def _noise_df(self) -> Array:
        return self.df_residual.astype(self.sigma.dtype)

    def conf_int(self, level: Any = 0.95) -> Array:
        """Confidence intervals for the coefficients, `(p, 2)`."""
        return self._compute(_conf_int, checked_level(level))

    def _summary(self) -> list[str]:
        names, start = text.column_names(self.metadata.names, len(self.coef)), int(not self.given.has_intercept)
        estimate, se = np.append(self.intercept, self.coef)[start:], np.append(self.intercept_se, self.se)[start:]
        p_value = np.append(self.intercept_p_value, self.p_value)[start:]
        with np.errstate(divide="ignore", invalid="ignore"):
            columns = {"Estimate": estimate, "Std. Error": se, "t value": estimate / se}
        stars = [next((mark for limit, mark in _STARS if p < limit), "") for p in p_value]
        columns |= {"Pr(>|t|)": ["<2e-16" if p < 2e-16 else f"{p:.3g}" for p in p_value], "": stars}
        dropped, number = [names[j] for j in np.flatnonzero(self.dependent)], text.number
        return [
            "Coefficients:"
            + f" ({len(dropped)} not defined because of singularities: {', '.join(dropped)})" * bool(dropped),
            *text.table(["(Intercept)", *names][start:], columns),
            f"Residual standard error: {number(self.sigma)} on {self.df_residual} degrees of freedom",
            f"Multiple R-squared: {number(self.r2)}, Adjusted R-squared: {number(self.adj_r2)}",
            f"F-statistic: {number(self.f)} on {int(self.df)} and {self.df_residual} DF, "
            f"p-value: {number(self.f_p_value)}",
        ]


def _conf_int(fit: OLSFit, X: Matrix, offset: None, level: Array) -> Array:
    return either_side(fit.coef, fit.se, level, fit._noise_df())
