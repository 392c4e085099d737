"""The group lasso."""

from typing import Any, Self

import numpy as np

from jaxreg.core.tree import Array, Converted
from jaxreg.data.columns import Scaling
from jaxreg.data.convert import as_labels
from jaxreg.models.base import option, setting
from jaxreg.models.penalised import PenalisedModel
from jaxreg.penalties.group import Group
from jaxreg.results.linear import LinearFit


class GroupLasso(PenalisedModel[LinearFit]):
    """Minimise `mean weighted loss + lam * (l1_ratio * sum(abs(b)) + (1 - l1_ratio) * sum(w * norm(b_g)))`.

    The columns of a group g enter or leave together, unless `l1_ratio` is above 0.

    Args:
        lam: The strength of the penalty, at least 0. Leave it out for a verb that sweeps it.
        family: The loss: a name such as "binomial", or one of `jr.families`.
        intercept: Whether to fit an intercept, which is never penalised.
        standardize: Whether b refers to columns that are scaled to unit sd. Results are always in your own units.
        groups: A label for each column, `(p,)`, in any order. With a formula it defaults to the terms.
        group_weights: w, in the order of the sorted labels; by default the root of each group's size. A weight of 0
            leaves a group out of that sum.
        l1_ratio: The share of the first term, from 0 to 1.

    References:
        Yuan and Lin (2006), "Model selection and estimation in regression with grouped variables".

    Examples:
        >>> fit = jr.fit(jr.GroupLasso(0.2, groups=list("aaabbbcccc")), X, y)
        >>> np.flatnonzero(fit.coef).tolist()
        [0, 1, 2]
    """

    groups: Any = option(default=None)
    group_weights: Converted[Array | None] = setting(per="group")
    l1_ratio: Converted[Array] = setting(default=0.0, high=1.0)

    penalty_type = Group
    selects_columns = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.groups is not None:
            distinct, member = as_labels(self.groups, "groups")
            vars(self)["groups"] = tuple(distinct[member].tolist())

    def with_terms(self, terms: Array) -> Self:
        return self.replace(groups=terms) if self.groups is None else self

    @property
    def may_leave_columns_free(self) -> bool:
        return self.group_weights is not None

    def _member(self) -> Array:
        return as_labels(self.groups, "groups")[1].astype(np.int32)

    def check(self, n: int, p: int) -> None:
        super().check(n, p)
        if self.groups is None:
            raise TypeError("GroupLasso needs groups=, a label for each column of X, unless it is given a formula")
        if len(self.groups) != p:
            raise ValueError(f"groups must have one label for each of the {p} columns of X; got {len(self.groups)}")
        if self.group_weights is not None and np.shape(self.group_weights) != (count := len(set(self.groups)),):
            raise ValueError(
                f"group_weights must have one entry for each of the {count} groups; "
                f"got shape {np.shape(self.group_weights)}"
            )

    def in_effect(self, name: str, p: int) -> Array | None:
        if name == "group_weights" and self.group_weights is None:
            return np.sqrt(np.bincount(self._member()))
        return super().in_effect(name, p)

    def make_penalty(self, scaling: Scaling) -> Group:
        return Group(self.lam, self._member(), weights=self.group_weights, l1_ratio=self.l1_ratio)
