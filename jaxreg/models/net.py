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
    """Minimise `mean weighted loss + lam * sum(v * abs(b))`, where v is `penalty_factor (p,)`.

    b is the coefficient of a column scaled to unit sd, unless `standardize=False`. `bound=s` in place of `lam`
    minimises the loss subject to `sum(v * abs(b)) <= s`. `lower` and `upper` limit the coefficients, in the
    caller's units. These two and `penalty_factor` may be dicts by column name.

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

    The options are those of `Lasso`; `bound` limits the sum.

    >>> cv = jr.cross_validate(jr.ElasticNet(), X, y, grid={"l1_ratio": [0.2, 0.8], "lam": 10})
    >>> cv.grid["lam"].shape, float(cv.best.model.l1_ratio)
    ((20,), 0.8)
    """

    l1_ratio: Converted[Array] = setting(default=0.5, high=1.0)

    penalty_type = ElasticNetPenalty

    def make_penalty(self, scaling: Scaling) -> ElasticNetPenalty:
        return ElasticNetPenalty(self.lam, self.l1_ratio, **self.column_options(scaling))
