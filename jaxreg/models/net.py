"""The lasso and the elastic net."""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from jaxreg.core.failure import Fault
from jaxreg.core.linalg import divide, epsilon
from jaxreg.core.programs import frozen
from jaxreg.core.tree import Array, Converted
from jaxreg.data.columns import Scaling
from jaxreg.models.base import setting
from jaxreg.models.penalised import BoundModel
from jaxreg.penalties import L1
from jaxreg.penalties import ElasticNet as ElasticNetPenalty
from jaxreg.results.linear import LinearFit


class NetModel(BoundModel[LinearFit]):
    lower: Converted[Array | None] = setting(low=-np.inf, per="column", finite=False, unnamed=-np.inf)
    upper: Converted[Array | None] = setting(low=-np.inf, per="column", finite=False, unnamed=np.inf)

    selects_columns = True

    @property
    def has_limits(self) -> bool:
        return self.lower is not None or self.upper is not None

    def column_options(self, scaling: Scaling) -> dict[str, Array | None]:
        """The penalty's factors and limits, for the coefficients that it sees."""

        def scaled(limit: Array | None) -> Array | None:
            if limit is None:
                return None
            infinite = jnp.isinf(limit)
            return jnp.where(infinite, frozen(limit), divide(jnp.where(infinite, 0, limit), scaling.to_caller))

        return {
            "factor": scaling.factors(self.penalty_factor),
            "lower": scaled(self.lower),
            "upper": scaled(self.upper),
        }

    def within_limits(self, coef: Array) -> Array:
        for limit in frozen((self.lower, self.upper)):
            if limit is not None:
                gap = frozen(limit - coef)
                coef += jnp.where(jnp.abs(gap) <= 4 * epsilon(coef) * jnp.abs(coef), gap, 0)
        return coef

    def faults(self) -> Iterator[Fault]:
        yield from super().faults()
        lower, upper = ((-np.inf if self.lower is None else self.lower), (np.inf if self.upper is None else self.upper))
        if self.lower is not None or self.upper is not None:
            crossed = (lower > upper) | (lower == np.inf) | (upper == -np.inf)
            yield Fault(crossed, "lower and upper must leave room for a coefficient", ("column",))


class Lasso(NetModel):
    """Minimise `mean weighted loss + lam * sum(v * abs(b))`, which sets some coefficients b to exactly 0.

    Args:
        lam: The strength of the penalty, at least 0. Leave it out for a verb that sweeps it.
        family: The loss: a name such as "binomial", or one of `jr.families`.
        intercept: Whether to fit an intercept, which is never penalised.
        standardize: Whether b refers to columns that are scaled to unit sd. Results are always in your own units.
        penalty_factor: v, `(p,)` or a dict by column name. A factor of 0 leaves a column unpenalised.
        bound: In place of `lam`, a limit on the sum that `lam` multiplies.
        lower: The least value of each coefficient, in your own units: one number, `(p,)` or a dict by column name.
        upper: The largest value, likewise.

    References:
        Tibshirani (1996), "Regression shrinkage and selection via the lasso".

    Examples:
        >>> np.flatnonzero(jr.fit(jr.Lasso(0.1), X, y).coef).tolist()
        [0, 1, 2]
        >>> round(float(abs(jr.fit(jr.Lasso(bound=2.0, standardize=False), X, y).coef).sum()), 6)
        2.0
    """

    penalty_type = L1

    def make_penalty(self, scaling: Scaling) -> L1:
        return L1(self.lam, **self.column_options(scaling))


class ElasticNet(NetModel):
    """Minimise `mean weighted loss + lam * sum(v * (l1_ratio * abs(b) + (1 - l1_ratio) * b**2 / 2))`.

    It selects columns as the lasso does, and tends to keep correlated ones together.

    Args:
        lam: The strength of the penalty, at least 0. Leave it out for a verb that sweeps it.
        family: The loss: a name such as "binomial", or one of `jr.families`.
        intercept: Whether to fit an intercept, which is never penalised.
        standardize: Whether b refers to columns that are scaled to unit sd. Results are always in your own units.
        penalty_factor: v, `(p,)` or a dict by column name. A factor of 0 leaves a column unpenalised.
        bound: In place of `lam`, a limit on the sum that `lam` multiplies.
        lower: The least value of each coefficient, in your own units: one number, `(p,)` or a dict by column name.
        upper: The largest value, likewise.
        l1_ratio: The share of the first term, from 0 to 1.

    References:
        Zou and Hastie (2005), "Regularization and variable selection via the elastic net".

    Examples:
        >>> cv = jr.cross_validate(jr.ElasticNet(), X, y, grid={"l1_ratio": [0.2, 0.8], "lam": 10})
        >>> cv.grid["lam"].shape, float(cv.best.model.l1_ratio)
        ((20,), 0.8)
    """

    l1_ratio: Converted[Array] = setting(default=0.5, high=1.0)

    penalty_type = ElasticNetPenalty

    def make_penalty(self, scaling: Scaling) -> ElasticNetPenalty:
        return ElasticNetPenalty(self.lam, self.l1_ratio, **self.column_options(scaling))
