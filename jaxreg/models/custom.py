"""A model with the user's own penalty."""

import dataclasses
from typing import Any

from jaxreg.data.columns import Scaling
from jaxreg.models.penalised import PenalisedModel
from jaxreg.penalties.custom import Custom, checked_penalty
from jaxreg.results.linear import LinearFit


class Penalized(PenalisedModel[LinearFit]):
    """Minimise `mean weighted loss + lam * penalty.value(b)`, for a convex penalty of your own.

    Args:
        lam: The strength of the penalty, at least 0. Leave it out for a verb that sweeps it.
        family: The loss: a name such as "binomial", or one of `jr.families`.
        intercept: Whether to fit an intercept, which is never penalised.
        standardize: Whether b refers to columns that are scaled to unit sd. Results are always in your own units.
        penalty: A pytree, such as a NamedTuple, with `value(coef)` and `prox(v, step)`. The second minimises
            `norm(x - v)**2 / 2 + step * value(x)` for one `(p,)` vector. Its float fields can be differentiated.

    References:
        Parikh and Boyd (2014), "Proximal algorithms".

    Examples:
        >>> from typing import NamedTuple
        >>> class Norm(NamedTuple):
        ...     def value(self, coef):
        ...         return jnp.linalg.norm(coef)
        ...     def prox(self, v, step):
        ...         return v * jnp.maximum(1 - step / jnp.linalg.norm(v).clip(1e-30), 0)
        >>> own, built_in = jr.Penalized(0.5, penalty=Norm()), jr.GroupLasso(0.5, groups=[0] * 10, group_weights=[1])
        >>> np.allclose(jr.fit(own, X, y).coef, jr.fit(built_in, X, y).coef)
        True
    """

    penalty: Any = dataclasses.field(default=None, kw_only=True)

    penalty_type = Custom

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["penalty"] = checked_penalty(self.penalty)

    @property
    def may_leave_columns_free(self) -> bool:
        return True

    def make_penalty(self, scaling: Scaling) -> Custom:
        return Custom(self.lam, self.penalty, scaling.scale.shape[-1:])
