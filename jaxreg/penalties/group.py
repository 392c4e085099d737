"""The group lasso, mixed with the lasso."""

import functools
from dataclasses import KW_ONLY, field
from typing import Any, Self, cast

import jax.numpy as jnp
import numpy as np

from jaxreg.core.lanes import in_every_lane, lane_sum, output_axes, take_columns
from jaxreg.core.linalg import divide, safe_sqrt
from jaxreg.core.tree import Array, Converted, static
from jaxreg.data.convert import as_array, as_labels
from jaxreg.penalties.base import Penalty, is_share, kept_share, magnitude, soft_threshold

_LONGEST_RUN = 8  # groups of adjacent columns up to this size are summed by shifts, which beat a scatter


class Group(Penalty):
    """`lam * (l1_ratio * sum(abs(x)) + (1 - l1_ratio) * sum(weights * norm(x_g)))`, over groups g.

    Args:
        lam: The strength of the penalty, at least 0.
        groups: A label for each entry of x, or for each row of a matrix.
        weights: In the order of the sorted labels; by default the root of each group's size.
        l1_ratio: The share of the first term, from 0 to 1.

    References:
        Yuan and Lin (2006), "Model selection and estimation in regression with grouped variables".

    Examples:
        >>> jr.penalties.Group(2.5, ["a", "a", "b"], weights=[1.0, 1.0]).prox([3.0, 4.0, 1.0], 1.0).tolist()
        [1.5, 2.0, 0.0]
    """

    groups: Any = static()
    _: KW_ONLY
    weights: Converted[Array | None] = cast(Any, None)
    l1_ratio: Converted[Array] = cast(Any, 0.0)
    columns: Array | None = field(default=None, init=False)  # those of a working set; None for all

    screens = True

    def __post_init__(self) -> None:
        vars(self)["groups"] = tuple(as_labels(np.ravel(self.groups), "groups")[1].tolist())
        if self.weights is not None:
            vars(self)["weights"] = as_array(self.weights, "weights")
            if self.weights.shape != (count := len(set(self.groups)),):
                raise ValueError(
                    f"weights must have one entry for each of the {count} groups; got {self.weights.shape}"
                )

    def flattened(self, shape: tuple[int, ...]) -> Self:
        size = int(np.prod(shape))
        if len(self.groups) not in (size, *shape[:1]):
            raise ValueError(f"groups must label each entry or each row of x, of shape {shape}; got {len(self.groups)}")
        return self._with(groups=tuple(np.repeat(self.groups, size // len(self.groups)).tolist()))

    @property
    def is_valid(self) -> Array:
        return super().is_valid & is_share(self.l1_ratio) & (self.weights is None or jnp.all(self.weights >= 0))

    def take(self, columns: Array) -> Self:
        return self._with(columns=columns)

    def _of_columns(self, values: Array) -> Array:
        return jnp.asarray(values) if self.columns is None else take_columns(values, self.columns)

    def _column_weights(self, dtype: Any) -> Array:
        member, sizes, _ = _layout(self.groups)
        weights = np.sqrt(sizes) if self.weights is None else self.weights
        return self._of_columns(jnp.asarray(weights, dtype)[member])

    def _over_group(self, values: Array, largest: bool = False) -> Array:
        """For each column, the sum or the largest of its group's `values`, which are not negative."""
        member, sizes, adjacent = _layout(self.groups)
        member, reach, m = self._of_columns(member), int(sizes.max()) - 1, values.shape[-1]
        if not adjacent or reach >= _LONGEST_RUN:
            totals = jnp.zeros((*values.shape[:-1], len(sizes)), values.dtype).at[in_every_lane(values.shape, member)]
            return take_columns((totals.max if largest else totals.add)(values, mode="promise_in_bounds"), member)
        padded, neighbour = (jnp.pad(a, [(0, 0)] * (a.ndim - 1) + [(reach, reach)]) for a in (values, member))
        shifts = [np.s_[..., shift : shift + m] for shift in range(2 * reach + 1)]
        terms = [jnp.where(neighbour[shift] == member, padded[shift], 0) for shift in shifts]
        return functools.reduce(jnp.maximum if largest else jnp.add, terms)

    def _norms(self, values: Array) -> Array:
        """For each column, the norm of its group over all outputs."""
        return safe_sqrt(self._over_group((values**2).sum(output_axes(values))))

    def _thresholds(self, like: Array) -> tuple[Array, Array]:
        """For each column, and for its group."""
        return self.lam * self.l1_ratio, self.lam * (1 - self.l1_ratio) * self._column_weights(like.dtype)

    def size(self, coef: Array) -> Array:
        share_of_norm = self._column_weights(coef.dtype) * divide(coef**2, self._norms(coef))
        return lane_sum(self.l1_ratio * magnitude(coef) + (1 - self.l1_ratio) * share_of_norm)

    def prox_metric(self, curvature: Array) -> Array:
        return self._over_group(curvature.max(output_axes(curvature)), largest=True)

    def scaled_prox(self, point: Array, step: Array, near: Array) -> Array:
        by_column, by_group = self._thresholds(point)
        point = soft_threshold(point, step * by_column)
        return point * kept_share(self._norms(point), step * by_group)

    def slope(self, coef: Array) -> Array:
        by_column, by_group = self._thresholds(coef)
        return by_column * jnp.sign(coef) + coef * divide(by_group, self._norms(coef))

    def residual(self, coef: Array, gradient: Array, subgradient: Array | None) -> Array:
        by_column, by_group = self._thresholds(coef)
        excess = soft_threshold(gradient, by_column)
        unabsorbed = jnp.where(self._norms(coef) > 0, 1, kept_share(self._norms(excess), by_group))
        return jnp.where(coef == 0, excess * unabsorbed, gradient + self.slope(coef))

    def screening_score(self, gradient: Array) -> Array:
        by_column, by_group = self._thresholds(gradient)
        alone = jnp.where(by_column > 0, jnp.abs(gradient) * jnp.reciprocal(by_column), jnp.inf)
        return jnp.where(by_group > 0, divide(self._norms(soft_threshold(gradient, by_column)), by_group), alone)


@functools.lru_cache(maxsize=8)
def _layout(groups: tuple[int, ...]) -> tuple[Array, Array, bool]:
    """Each column's group, each group's size, and whether every group is one run of columns."""
    member = np.array(groups, np.int32)
    sizes = np.bincount(member)
    return member, sizes, np.count_nonzero(np.diff(member)) == len(sizes) - 1
