"""The multi-task lasso."""

import dataclasses
from typing import Any

from jaxreg.core.tree import Array, Converted
from jaxreg.data.columns import Scaling
from jaxreg.families.outputs import MultiGaussian
from jaxreg.families.standard import Gaussian
from jaxreg.models.base import setting
from jaxreg.models.penalised import BoundModel
from jaxreg.penalties.multi_task import MultiTask
from jaxreg.results.outputs import MultiOutputFit


class MultiTaskLasso(BoundModel[MultiOutputFit]):
    """One fit for `y (n, T)`, in which each column is used for all outputs or for none.

    It minimises half the squared error, summed over the outputs and averaged over the rows, plus
    `lam * sum(v * (l1_ratio * norm(B_j) + (1 - l1_ratio) * norm(B_j)**2 / 2))`, where B_j holds column j's
    coefficients. The fit has `coef (p, T)`.

    Args:
        lam: The strength of the penalty, at least 0. Leave it out for a verb that sweeps it.
        family: "gaussian", as glmnet's "mgaussian"; or "multinomial", whose outputs are the classes.
        intercept: Whether to fit an intercept, which is never penalised.
        standardize: Whether B refers to columns that are scaled to unit sd. Results are always in your own units.
        penalty_factor: v, `(p,)` or a dict by column name. A factor of 0 leaves a column unpenalised.
        bound: In place of `lam`, a limit on the sum that `lam` multiplies.
        l1_ratio: The share of the first term, from 0 to 1.

    References:
        Obozinski, Taskar and Jordan (2010), "Joint covariate selection and joint subspace selection for multiple
        classification problems".

    Examples:
        >>> fit = jr.fit(jr.MultiTaskLasso(0.3), X, np.column_stack([y, X[:, 0] + X[:, 5]]))
        >>> fit.coef.shape, np.flatnonzero(fit.coef.all(1)).tolist()
        ((10, 2), [0, 1, 2, 5])
    """

    l1_ratio: Converted[Array] = setting(default=1.0, high=1.0)
    family: Any = dataclasses.field(default=MultiGaussian(), kw_only=True)

    penalty_type = MultiTask
    selects_columns = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if type(self.family) is Gaussian:
            vars(self)["family"] = MultiGaussian()
        if not self.family.has_outputs:
            raise ValueError(f'family of MultiTaskLasso must be "gaussian" or "multinomial"; got {self.family!r}')

    def make_penalty(self, scaling: Scaling) -> MultiTask:
        return MultiTask(self.lam, self.l1_ratio, factor=scaling.factors(self.penalty_factor))
