"""Bridge regression."""

from jaxreg.core.tree import Array, Converted
from jaxreg.data.columns import Scaling
from jaxreg.models.base import setting
from jaxreg.models.penalised import PenalisedModel
from jaxreg.penalties.power import Power
from jaxreg.results.linear import LinearFit


class Bridge(PenalisedModel[LinearFit]):
    """Minimise `mean weighted loss + lam * sum(abs(b)**q)`.

    It is the lasso at q = 1, and ridge at twice the `lam` at q = 2. Below 1 the fit is a local minimum, which depends
    on where the solver starts.

    Args:
        lam: The strength of the penalty, at least 0. Leave it out for a verb that sweeps it.
        family: The loss: a name such as "binomial", or one of `jr.families`.
        intercept: Whether to fit an intercept, which is never penalised.
        standardize: Whether b refers to columns that are scaled to unit sd. Results are always in your own units.
        q: The power, from 0 to 2.

    References:
        Frank and Friedman (1993), "A statistical view of some chemometrics regression tools".

    Examples:
        >>> bridge, ridge = jr.fit(jr.Bridge(0.1, q=2), X, y), jr.fit(jr.Ridge(0.2), X, y)
        >>> np.allclose(bridge.coef, ridge.coef)
        True
    """

    q: Converted[Array] = setting(high=2.0, simpler=-1, tuned_above=1.01)

    penalty_type = Power
    pads_columns = True

    def check(self, n: int, p: int) -> None:
        super().check(n, p)
        if self.q is None:
            raise ValueError("Bridge needs q=, the power of the penalty, from 0 to 2")

    def make_penalty(self, scaling: Scaling) -> Power:
        return Power(self.lam, self.q)
