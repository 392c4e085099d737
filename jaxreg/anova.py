"""Tests between nested fits."""

import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxreg.core.boundary import Boundary
from jaxreg.core.distributions import f_tail
from jaxreg.core.linalg import epsilon
from jaxreg.core.programs import compiled
from jaxreg.core.tree import Array, Node, namespace, static
from jaxreg.results import text
from jaxreg.results.additive import GAMFit
from jaxreg.results.inference import WaldFit


class Anova(Node):
    """`df`, `statistic` and `p_value` have an entry for each step; `df_residual` and `deviance` one for each fit."""

    df: Array
    statistic: Array
    p_value: Array
    df_residual: Array
    deviance: Array
    test: str = static()  # "F" or "Chisq"
    models: tuple[str, ...] = static()

    def to_frame(self) -> Any:
        """The table in pandas, with a row for each fit."""
        steps = {name: np.append(np.nan, getattr(self, name)) for name in ("df", "statistic", "p_value")}
        return text.data_frame({"df_residual": self.df_residual, "deviance": self.deviance} | steps, self.models)

    def __repr__(self) -> str:
        if not text.printable(self):
            return "Anova(...)"
        steps = {"Df": self.df, self.test: self.statistic} | text.p_values(f"Pr(>{self.test})", self.p_value)
        columns: dict[str, Any] = {"Resid. Df": self.df_residual, "Deviance": self.deviance}
        columns |= {name: ["", *values] for name, values in steps.items()}
        legend = [f"Model {position}: {model}" for position, model in enumerate(self.models)]
        return "\n".join([*legend, *text.table(list(map(str, range(len(self.models)))), columns)])


def anova(*fits: WaldFit) -> Anova:
    """Test each of some nested fits against the one before, as R's `anova` does.

    Where the dispersion is estimated, the statistic is F, with the dispersion of the largest fit. Otherwise it is the
    likelihood ratio, which is the fall in deviance. Between additive models the tests are approximate.

    Args:
        *fits: Fits of `OLS`, `GLM` or `GAM` to the same rows, from the smallest up.

    Returns:
        An `Anova`, with an entry for each step.

    References:
        McCullagh and Nelder (1989), "Generalized Linear Models".

    Examples:
        >>> table = jr.anova(*(jr.fit(jr.OLS(), X[:, :p], y) for p in (2, 3, 10)))
        >>> table.df.tolist(), (table.p_value < 0.01).tolist()
        ([1, 7], [True, False])
    """
    _check_comparable(fits)
    boundary, largest = Boundary.of([fit.deviance.dtype for fit in fits], fits), fits[-1]
    if not boundary.traced:
        _check_nested(fits)
    xp, is_f = namespace(*(fit.deviance for fit in fits)), not largest.given.family.known_dispersion
    deviance, df_residual = xp.stack([fit.deviance for fit in fits]), xp.stack([fit._df_for_tests() for fit in fits])
    tests = boundary.call(_tests, boundary.cast(deviance), df_residual, boundary.cast(largest.dispersion), is_f)
    return Anova(*tests, df_residual, deviance, "F" if is_f else "Chisq", tuple(map(_describe, fits)))


@compiled
def _tests(deviance: Array, df_residual: Array, dispersion: Array, is_f: bool) -> tuple[Array, Array, Array]:
    df, fall = -jnp.diff(df_residual), jnp.maximum(-jnp.diff(deviance), 0)
    f = jnp.where(df > 0, fall / df / dispersion, jnp.nan)
    return df, f if is_f else fall, f_tail(f, df, jnp.asarray(df_residual[-1] if is_f else jnp.inf, f.dtype))


def _describe(fit: WaldFit) -> str:
    if fit.metadata.formula is not None:
        return fit.metadata.formula.text
    names = fit.term_names if isinstance(fit, GAMFit) else fit.names
    shown = text.rows_shown(len(names))
    return " + ".join(names[:shown] + [f"{len(names) - shown} more"] * (shown < len(names))) or "1"


def _check_comparable(fits: tuple[WaldFit, ...]) -> None:
    if len(fits) < 2:
        raise TypeError(f"anova needs two or more nested fits, from the smallest up; got {len(fits)}")
    for position, fit in enumerate(fits):
        if not isinstance(fit, WaldFit) or np.ndim(fit.status):
            raise TypeError(f"anova takes OLS, GLM or GAM fits of one target, and argument {position} is not one")
        if fit.is_robust:
            raise ValueError("anova's tests assume classical errors; fit without cov_type and clusters")
        if type(fit.given.family) is not type(fits[0].given.family):
            raise ValueError(f"anova needs fits of one family; got {fits[0].given.family} and {fit.given.family}")


def _check_nested(fits: tuple[WaldFit, ...]) -> None:
    """As far as their results show."""
    for position, (small, large) in enumerate(itertools.pairwise(fits)):
        pair = f"fits {position} and {position + 1}"
        rounding = epsilon(small.deviance) ** 0.5 * max(small.null_deviance, large.null_deviance)
        if small.count != large.count:
            raise ValueError(f"{pair} have {small.count:.0f} and {large.count:.0f} rows; fit both to the same rows")
        if repr(small.given.family) != repr(large.given.family) or small.metadata.strata != large.metadata.strata:
            raise ValueError(f"{pair} differ in their families or strata, so their deviances cannot be compared")
        same_null = small.given.has_intercept == large.given.has_intercept
        same_null &= not (small.metadata.has_any_offset or large.metadata.has_any_offset)
        if same_null and abs(small.null_deviance - large.null_deviance) > rounding:
            raise ValueError(f"{pair} have different null deviances; fit both to the same y, with the same weights")
        if small.rank > large.rank:
            raise ValueError(f"{pair} have ranks {small.rank} and {large.rank}; give the fits from the smallest up")
        if isinstance(small, GAMFit) or isinstance(large, GAMFit):  # the larger may be smoothed more, and fit worse
            continue
        if large.deviance > small.deviance + rounding or (
            small.rank == large.rank and large.deviance < small.deviance - rounding
        ):
            raise ValueError(f"{pair} are not nested; compare their aic or bic instead")
