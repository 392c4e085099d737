"""Ridge's directions at each fold's test rows, so that many targets are scored without any fold's coefficients."""

from typing import Self

import jax.numpy as jnp
import numpy as np

from jaxreg.core.flow import each
from jaxreg.core.linalg import contract, divide, epsilon, gram, inner, largest, safe_sqrt
from jaxreg.core.tree import Array, Index, Node, present
from jaxreg.data.columns import Columns
from jaxreg.direct.spectrum import Spectrum


class HeldOutDirections(Node):
    """`coupling` and what follows it are None if some columns have no penalty."""

    predictions: Array  # (folds, r, m)
    shares: Array  # (folds, m), the test weights, summing to 1
    coupling: Array | None = None  # (folds, r, r), mean products of predictions over the gap between eigenvalues
    squares: Array | None = None  # (folds, r), mean squares of predictions
    strongest: Array | None = None  # (folds, r), of each direction's couplings

    @classmethod
    def of(cls, columns: Columns, spectrum: Spectrum, test_rows: Array, test_weights: Array) -> Self:
        def of_fold(fold: Index) -> Array:
            def add(total: Array, some: Columns, at: Array) -> Array:
                tested = some.rows(fold, test_rows[fold]) * spectrum.prior_sd[fold, at] ** 2
                return total + contract("mp,np->mn", tested, some.weighted_rows(fold, None))

            if columns.gram is None:
                rows = columns.over_tiles(add, jnp.zeros((test_rows.shape[1], columns.X.shape[0]), columns.X.dtype))
            else:
                rows = columns.rows(fold, test_rows[fold])
            return contract("rp,mp->rm", spectrum.directions[fold], rows)

        predictions = each(of_fold, jnp.arange(len(test_rows)))
        shares, data = divide(test_weights, test_weights.sum(-1, keepdims=True)), spectrum.data[: len(test_rows)]
        if spectrum.free is not None:
            return cls(predictions, shares)
        products = each(lambda own: gram(own[0].T * safe_sqrt(own[1])[:, None]), (predictions, shares))
        apart = (data[:, None] > 0) & (data[:, :, None] > 0) & ~jnp.eye(data.shape[1], dtype=bool)
        coupling = jnp.where(apart, products / (data[:, None] - data[:, :, None]), 0)
        return cls(predictions, shares, coupling, jnp.diagonal(products, axis1=1, axis2=2), jnp.abs(coupling).max(-1))

    def squared_errors(self, gains: Array, components: Array, deviation: Array) -> tuple[Array, Array]:
        """Mean squared errors `(folds, B)`, and whether to trust them. `deviation` is y less its training mean.

        For gains `g = 1 / (a + lam)`, `g_i g_j = (g_i - g_j) / (a_j - a_i)`, so one product serves every lam.
        """

        def over_directions(gains: Array, values: Array) -> Array:
            return contract("kbr,kr->kb", gains, values)

        coupling, squares, strongest = map(present, (self.coupling, self.squares, self.strongest))
        weighted = self.shares * deviation
        linear = contract("krs,ks->kr", coupling, components) - contract("krm,km->kr", self.predictions, weighted)
        total = inner(weighted, deviation)
        errors = total + over_directions(gains**2, components**2 * squares)
        errors += 2 * over_directions(gains, components * linear)
        # Close eigenvalues, or a near-perfect fit, cancel too many digits.
        terms = total + over_directions(gains, jnp.abs(components) * strongest) * largest(components)
        accurate = epsilon(errors) * terms <= (1e-8 if errors.dtype == np.float64 else 1e-4) * errors
        return errors, accurate | jnp.isnan(total)
