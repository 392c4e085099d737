"""A Gaussian ridge fit."""

from jaxreg.core.boundary import namespace
from jaxreg.core.linalg import contract, divide
from jaxreg.core.tree import Array, Node
from jaxreg.data.matrix import Matrix
from jaxreg.results.linear import LinearFit


class Hat(Node):
    """The diagonal of the hat matrix at any lam, for some rows."""

    squares: Array  # (r, m), each row's share of each direction
    base: Array  # (m,), from the intercept
    data: Array
    prior: Array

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

    @property
    def leverage(self) -> Array:
        return self._compute(_leverage) if self.held_leverage is None else self.held_leverage

    def _log_evidence(self, noise_var: Array | None) -> Array:
        """Exact, under the Gaussian prior that gives this fit as its mean."""
        xp, squares = namespace(self.deviance, noise_var), self.deviance + self.penalty_squares
        misfit = (self.count - self.free) * xp.log(squares) if noise_var is None else squares / noise_var
        return -(self.log_volume + misfit) / 2


def _leverage(fit: RidgeFit, X: Matrix, offset: None) -> Array:
    return fit.hat.at(fit.lam)
