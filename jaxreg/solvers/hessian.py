"""The Hessian of a data fit, as an operator or as a matrix."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from jaxreg.core.flow import in_chunks
from jaxreg.core.lanes import join_outputs, outputs_as_lanes, split_outputs
from jaxreg.core.linalg import times_rows
from jaxreg.core.tree import Array, Node
from jaxreg.solvers.tableau import sweep

LinearMap = Callable[[Array], Array]

_LEAST_DIAGONAL = 1e-8  # of the typical one
_SINGLE_RIDGE = 3e-7  # times the root of the size: it outweighs float32 rounding, so a matrix stays positive definite
_VECTORS_AT_ONCE = 64


class Hessian(Node):
    """It acts as `scale * unit(scale * v)`, where `unit` is the Hessian for columns of mean square 1.

    The intercept is minimised out: it falls by `centre . v` when the unit coefficients move by v. The setting axis
    has length 1 where a training set's lanes share one Hessian.
    """

    scale: Array  # (K, 1, m)
    coef_size: Array  # (K, 1, 1), the order of magnitude of the unit coefficients
    strength: Array  # (K, B, 1), the curvature in the intercept, which is typical of the diagonal of `unit`
    unit_diagonal: Array  # (K, B, m), or an estimate
    centre: Array | None  # (K, B, m); None if the intercept does not move

    def unit(self, v: Array) -> Array:
        raise NotImplementedError

    def __call__(self, v: Array) -> Array:
        unit = self.unit if v.dtype == self.product_type else in_range(self.unit, self.coef_size)
        return self.scale * unit(self.scale * v)

    @property
    def diagonal(self) -> Array:
        """Positive, so that it can serve as a metric."""
        floored = jnp.maximum(self.unit_diagonal, _LEAST_DIAGONAL * self.strength)
        return self.scale**2 * jnp.where(self.unit_diagonal > 0, floored, self.strength)

    @property
    def product_type(self) -> Any:
        """The precision of its products."""
        return self.scale.dtype

    def for_many_products(self) -> Hessian:
        """The same, in float32 if that is at hand."""
        return self

    def unit_rows(self, positions: Array) -> Array:
        """Rows `(K, c, m)` of `unit_matrix`, at each training set's `positions (K, c)`."""
        identity = (positions[..., None] == jnp.arange(self.scale.shape[-1])).astype(self.scale.dtype)
        return with_rounding_ridge(self.first_lane()._times_identity(identity, positions), identity, self.product_type)

    def _times_identity(self, identity: Array, positions: Array) -> Array:
        return self.unit(identity)

    def unit_matrix(self, dtype: Any) -> Array:
        """`(K, m, m)`, for the first lane of each training set. `dtype` is the precision wanted of its products."""
        sets, _, m = self.scale.shape

        def rows(positions: Array) -> Array:
            return self.unit_rows(jnp.broadcast_to(positions, (sets, len(positions)))).swapaxes(0, 1)

        matrix = in_chunks(rows, m, max(_VECTORS_AT_ONCE // sets, 1)).swapaxes(0, 1)
        return (matrix + matrix.swapaxes(1, 2)) / 2

    def first_lane(self) -> Self:
        raise NotImplementedError

    def explicit(self, dtype: Any) -> MatrixHessian:
        """That of each training set's first lane, as a matrix that is made from products in `dtype`."""
        matrix, first = self.unit_matrix(dtype).astype(self.scale.dtype), self.first_lane()
        return MatrixHessian.of(
            matrix, self.scale, self.coef_size, first.strength, first.centre, matrix.astype(self.product_type)
        )

    def for_inverting(self) -> Hessian:
        """That of each training set's first lane, in the form whose `shifted_inverse` is cheapest."""
        matrix, first = self.unit_matrix(self.product_type), self.first_lane()
        return MatrixHessian.of(matrix, self.scale, self.coef_size, first.strength, first.centre)

    def shifted_inverse(self, shift: Array) -> LinearMap:
        """Multiplication by the inverse of `H + diag(shift)`, for the result of `for_inverting`."""
        raise NotImplementedError

    def root(self) -> Array:
        """`A (K, n, m)` with `H = A'A`, for the result of `first_lane`. Only a Hessian on dense rows has one."""
        raise NotImplementedError


class MatrixHessian(Hessian):
    matrix: Array  # (K, m, m); if the loss couples several outputs, m counts the columns of all
    single: Array | None  # the same in float32

    @classmethod
    def of(
        cls,
        matrix: Array,
        scale: Array,
        coef_size: Array,
        strength: Array,
        centre: Array | None = None,
        single: Array | None = None,
    ) -> Self:
        diagonal = jnp.diagonal(matrix, axis1=1, axis2=2)[:, None].astype(scale.dtype)
        diagonal = diagonal if diagonal.shape[-1] == scale.shape[-1] else split_outputs(diagonal, scale.shape[-1])
        return cls(scale, coef_size, strength, diagonal, centre, matrix, single)

    def with_outputs_joined(self) -> Self:
        scale = jnp.tile(self.scale, len(self.unit_diagonal))
        return self._with(scale=scale, unit_diagonal=join_outputs(self.unit_diagonal))

    @property
    def product_type(self) -> Any:
        return self.matrix.dtype

    def unit(self, v: Array) -> Array:
        return symmetric_times(self.matrix, v)

    def for_many_products(self) -> Hessian:
        return self if self.single is None else self._with(matrix=self.single)

    def unit_matrix(self, dtype: Any) -> Array:
        return self.matrix

    def first_lane(self) -> Self:
        return self

    def shifted_inverse(self, shift: Array) -> LinearMap:
        unit_shift = shift / self.scale**2
        if self.unit_diagonal.ndim > self.scale.ndim:
            unit_shift = join_outputs(jnp.broadcast_to(unit_shift, self.unit_diagonal.shape))
        inverse = inverted(self.matrix, unit_shift[:, 0])
        return lambda v: in_range(partial(symmetric_times, inverse), self.coef_size)(v / self.scale) / self.scale


def symmetric_times(matrices: Array, v: Array) -> Array:
    """`(K, m, m)` times lanes `(..., K, B, m)`, in the precision of the matrices."""
    if matrices.shape[-1] > v.shape[-1]:
        return split_outputs(symmetric_times(matrices, join_outputs(v)), v.shape[-1])
    return outputs_as_lanes(partial(times_rows, matrices), v.astype(matrices.dtype)).astype(v.dtype)


def inverted(matrices: Array, shift: Array) -> Array:
    """The inverse of each of `matrices (K, m, m)` plus a diagonal `shift (K, m)`."""
    shifted = matrices + jnp.eye(shift.shape[-1], dtype=matrices.dtype) * shift.astype(matrices.dtype)[:, None]
    norm = jnp.diagonal(shifted, axis1=1, axis2=2) ** -0.5
    outer = norm[:, None] * norm[..., None]
    return -sweep(shifted * outer, np.ones(shift.shape, bool)) * outer


def with_rounding_ridge(rows: Array, identity: Array, product_type: Any) -> Array:
    """Rows of a matrix, with its diagonal raised if they come from float32 products."""
    return (
        rows * (1 + _SINGLE_RIDGE * rows.shape[-1] ** 0.5 * identity.astype(rows.dtype))
        if product_type == np.float32
        else rows
    )


def in_range(linear: LinearMap, size: Array) -> LinearMap:
    """The same linear map, applied to inputs divided by their usual `size`, so that float32 can hold them."""
    size = jnp.where(size > 0, size, 1)
    return lambda v: linear(v * (1 / size)) * size
