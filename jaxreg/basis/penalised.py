"""The cubic regression spline of an additive model, in a basis that makes its penalty diagonal."""

from typing import Self

import jax.numpy as jnp
import numpy as np

from jaxreg.basis.splines import NaturalSpline, roughness_root
from jaxreg.core.linalg import contract, gram, whitener
from jaxreg.core.programs import frozen
from jaxreg.core.tree import Array, Node


class RegressionSpline(Node):
    """The natural cubic splines on k knots, less the constant: the span of mgcv's "cr" basis.

    Its k - 1 columns run from the roughest to x itself. They are orthogonal at the knots, as in Demmler and Reinsch
    (1975), "Oscillation matrices with spline smoothing".
    """

    curves: NaturalSpline  # of `x / width`, for all but the last column
    width: Array  # the range of x
    roughness: Array  # (k - 1,); `integral(f''**2)` is the sum of these times the squared coefficients

    @classmethod
    def of(cls, x: Array, live: Array, k: int) -> Self:
        """With knots at evenly spaced quantiles of the distinct x in the `live` rows."""
        knots = _distinct_quantiles(x, live, k)
        width = knots[-1] - knots[0]
        knots = jnp.where(width > 0, knots, np.linspace(0, 1, k, dtype=x.dtype))  # a constant x gets constant columns
        width = jnp.where(width > 0, width, 1)
        knots /= width
        natural = NaturalSpline._learn(jnp.zeros(2, x.dtype), knots, knots[1:-1], 3, None)[0]
        root = contract("gi,ij->gj", roughness_root(knots)[:, 1:], natural.mixture)

        directions, sizes = _principal_curves(*frozen((natural._rows(knots), root)))
        # Any basis gives the same fit, so the SVD needs no derivative. This step keeps the penalty diagonal.
        whitening = whitener(gram(contract("gi,ij->gj", root, directions / sizes))[None], 0)[0]
        mixture = contract("ai,ij,kj->ak", natural.mixture, directions / sizes, whitening) * sizes
        return cls(natural._with(mixture=mixture), width, jnp.append(sizes**2 / width**3, 0))

    def rows(self, x: Array) -> Array:
        return jnp.column_stack([self.curves._rows(x / self.width), x / self.width])


def _distinct_quantiles(x: Array, live: Array, count: int) -> Array:
    ordered = jnp.sort(jnp.where(live, x, x[live.argmax()]))
    rank = jnp.cumsum(jnp.diff(ordered, prepend=ordered[0]) > 0).astype(x.dtype)
    return jnp.interp(rank[-1] * np.linspace(0, 1, count, dtype=x.dtype), rank, ordered)


def _principal_curves(at_knots: Array, root: Array) -> tuple[Array, Array]:
    """Mixtures of the columns, of mean square 1 at the knots and with no trend, and the roots of their roughness."""
    k = len(at_knots)
    from_values = jnp.linalg.inv(jnp.pad(at_knots, ((0, 0), (1, 0)), constant_values=1))[1:] * k**0.5
    _, sizes, values = jnp.linalg.svd(contract("gi,ij->gj", root, from_values), full_matrices=False)
    return contract("ij,cj->ic", from_values, values[: k - 2]), sizes[: k - 2]
