"""Greedy searches on the residual sum of squares, for one training set.

Each returns the coefficients `(most + 1, p)` of unit columns at every size up to `most`.
"""

from typing import Any, cast

import jax.numpy as jnp
from jax import lax

from jaxreg.core.flow import batch_max as any_lane
from jaxreg.core.linalg import divide, epsilon
from jaxreg.core.tree import Array, Node, Numeric
from jaxreg.data.columns import Gram
from jaxreg.direct.active_basis import ActiveBasis


class Search(Node):
    gram: Gram
    products: Array
    alive: Array
    forced: Array
    rank: Array

    def grow(self, basis: ActiveBasis, wanted: Numeric = True) -> ActiveBasis:
        """With a forced column that is still out, or else the one that lowers the error most."""
        gain = jnp.where(self.forced, jnp.inf, divide((self.products - basis.solution) ** 2, 1 - basis.squares))
        can_join = basis.can_join(self.alive)
        j = jnp.where(can_join, gain, -1).argmax()
        return basis.add(self.gram, j, self.products[j], wanted & can_join[j] & (basis.size < self.rank))

    def shrink(self, basis: ActiveBasis, wanted: Array) -> ActiveBasis:
        can_leave = basis.active & ~self.forced
        j = jnp.where(can_leave, divide(basis.solution**2, basis.squares), jnp.inf).argmin()
        return basis.drop(self.gram, j, wanted & can_leave[j])

    def explained(self, coef: Array) -> Array:
        return (coef * self.products).sum(-1)

    def filled(self, size: int) -> ActiveBasis:
        return lax.fori_loop(0, size, lambda _, basis: self.grow(basis), ActiveBasis.empty(size, self.products))

    def forward(self, most: int, swaps: bool = False) -> Array:
        def swap(state: tuple[ActiveBasis, Array]) -> tuple[ActiveBasis, Array]:
            basis, going = state
            larger = self.grow(basis, going)
            swapped = self.shrink(larger, larger.size > basis.size)
            to_beat = self.explained(basis.coef) * (1 + 64 * epsilon(basis.coef))
            return swapped, going & (self.explained(swapped.coef) > to_beat)

        def next_size(basis: ActiveBasis, _: Array | None) -> tuple[ActiveBasis, Array]:
            basis = self.grow(basis)
            if swaps:
                basis, _ = lax.while_loop(lambda state: any_lane(state[1]), swap, cast(Any, (basis, True)))
            return basis, basis.coef

        return jnp.pad(
            lax.scan(next_size, ActiveBasis.empty(most + 1, self.products), length=most)[1], ((1, 0), (0, 0))
        )

    def both(self, most: int) -> Array:
        """After each addition, swap columns while that helps. Never worse than plain forward search."""
        plain, swapped = self.forward(most), self.forward(most, swaps=True)
        return jnp.where((self.explained(swapped) > self.explained(plain))[:, None], swapped, plain)

    def backward(self, most: int) -> Array:
        def down_to(basis: ActiveBasis, size: Array) -> tuple[ActiveBasis, Array]:
            basis = self.shrink(basis, basis.size > size)
            return basis, basis.coef

        p = len(self.products)
        return lax.scan(down_to, self.filled(p), jnp.arange(p + 1), reverse=True)[1][: most + 1]
