"""A Gaussian ridge fit."""

from typing import Self

from jaxreg.core.boundary import Boundary
from jaxreg.core.linalg import contract, divide
from jaxreg.core.padding import resized
from jaxreg.core.programs import compiled
from jaxreg.core.tree import Array, Node, namespace
from jaxreg.results.linear import LinearFit


class Hat(Node):
    """The diagonal of the hat matrix at any lam, for some rows."""

    squares: Array  # (r, m), each row's share of each direction
    base: Array  # (m,), from the intercept
    data: Array
    prior: Array

    @compiled
    def at(self, lam: Array) -> Array:
        gains = divide(self.data > 0, self.data + lam[..., None] * self.prior)
        return contract("...r,rm->...m", gains, self.squares) + self.base


class RidgeFit(LinearFit):
    """Adds `gcv`, the exact leave-one-out mean squared error `loo`, and `leverage (n,)`."""

    gcv: Array
    loo: Array
    lam: Array
    log_volume: Array  # log det(I + X X' / (n lam))
    penalty_squares: Array  # n lam times the sum of squared coefficients
    free: Array  # directions without a penalty, the intercept among them
    held_leverage: Array | None
    hat: Hat | None  # in its place when there are many targets, since it would be as large as y

    common = (*LinearFit.common, "hat")
    padded_axes = LinearFit.padded_axes | {"held_leverage": ("row",)}

    @property
    def leverage(self) -> Array | None:
        """`(n,)`, the diagonal of the hat matrix."""
        if self.hat is None:
            return self.held_leverage
        values = Boundary.of([self.lam.dtype], self).call(Hat.at, self.hat, self.lam)
        return values.swapaxes(-1, -2) if self.metadata.targets else values

    def _resized(self, **added: int) -> Self:
        grown, hat = super()._resized(**added), self.hat
        if hat is None:
            return grown
        rows = len(hat.base) + added.get("row", 0)
        return grown._with(hat=hat._with(squares=resized(hat.squares, rows, 1), base=resized(hat.base, rows)))

    def _for_predicting(self) -> Self:
        return super()._for_predicting()._with(hat=None)

    def _without_rows(self) -> Self:
        return super()._without_rows()._with(hat=None)

    def _log_evidence(self, noise_var: Array | None) -> Array:
        """Exact, under the Gaussian prior that gives this fit as its mean."""
        xp, squares = namespace(self.deviance, noise_var), self.deviance + self.penalty_squares
        misfit = (self.count - self.free) * xp.log(squares) if noise_var is None else squares / noise_var
        return -(self.log_volume + misfit) / 2
