"""The columns of X as each training set sees them: centred and scaled, without copying X."""

from typing import Self

import jax.numpy as jnp

from jaxreg.core.linalg import contract, divide, root
from jaxreg.core.tree import Array, Node, static
from jaxreg.data.matrix import Matrix
from jaxreg.data.moments import Moments
from jaxreg.data.training import Training


class Columns(Node):
    """In set k, column j stands for `(X[:, j] - centre[k, j]) * inverse_spread[k, j]`, of mean square 1.

    A column without spread is 0 there. Without an intercept nothing is centred.
    """

    X: Matrix
    training: Training
    moments: Moments
    centre: Array  # (K, p)
    inverse_spread: Array  # (K, p)
    gram: Array | None  # (K, p, p)
    centred: bool = static()

    @classmethod
    def of(cls, X: Matrix, training: Training, *, centred: bool, gram: bool) -> Self:
        moments = Moments.of(X, training, covariance=gram)
        centre = moments.mean if centred else jnp.zeros_like(moments.mean)
        left = moments.mean - centre
        inverse = divide(1, root(moments.variance + left**2))
        products = moments.covariance
        if products is not None:
            products = products if centred else products + left[:, :, None] * left[:, None]
            products = products * inverse[:, :, None] * inverse[:, None]
        return cls(X, training, moments._with(covariance=None), centre, inverse, products, centred)

    @property
    def sd(self) -> Array:
        return root(self.moments.variance)

    def last(self) -> Self:
        return self._with(
            training=self.training.last(),
            moments=self.moments.last(),
            centre=self.centre[-1:],
            inverse_spread=self.inverse_spread[-1:],
            gram=None if self.gram is None else self.gram[-1:],
        )

    def times(self, unit: Array) -> Array:
        """`(K, B, p) -> (K, B, n)`."""
        coef = unit * self.inverse_spread[:, None]
        return self.X.times(coef) - contract("kbp,kp->kb", coef, self.centre)[..., None]

    def transposed_times(self, residual: Array) -> Array:
        """`(K, B, n) -> (K, B, p)`."""
        products = self.X.transposed_times(residual) - residual.sum(-1, keepdims=True) * self.centre[:, None]
        return products * self.inverse_spread[:, None]

    def against(self, y: Array) -> tuple[Array, Array, Array]:
        """The centre `(K,)` of y, its mean square about that `(K,)`, and its mean products `(K, p)`."""
        mean, variance, covariance = self.moments.against(self.X, y)
        if self.centred:
            return mean, variance, covariance * self.inverse_spread
        products = covariance + mean[:, None] * self.moments.mean
        return jnp.zeros_like(mean), variance + mean**2, products * self.inverse_spread
