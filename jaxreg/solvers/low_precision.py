"""What the solver's steps use in place of X. It is made once, and shared by every target."""

from typing import Self

import jax.numpy as jnp
import numpy as np

from jaxreg.core.linalg import contract, divide
from jaxreg.core.tree import Array, Node, index
from jaxreg.data.columns import Columns
from jaxreg.data.matrix import Scaled
from jaxreg.solvers.preconditioner import LowRankPreconditioner, leading_directions

_SPIKE_RANK = 16
_FEWEST_FOR_SPIKES = 48
_SHARED_MARGIN = 1.1  # a fold may have a larger spike than all rows do


class LowPrecisionDesign(Node):
    """A sweep's steps run in float32. They are summed, checked and corrected as precisely as `tol` needs."""

    gram: Array | None
    X: Scaled | None
    own_scale: Array | None  # (K, 1, p), turns the columns of X into each training set's unit columns
    preconditioner: LowRankPreconditioner | None

    @classmethod
    def of(cls, columns: Columns, single: bool) -> Self:
        (n, p), inverse = columns.X.shape, columns.inverse_scale
        spiked = single and not columns.X.is_sparse and min(n, p) >= _FEWEST_FOR_SPIKES
        rank = min(_SPIKE_RANK, int(0.75 * p**0.5), n // 4)
        if columns.gram is not None:
            gram = columns.gram.astype(np.float32) if single else columns.gram
            if not spiked:
                return cls(gram, None, None, None)
            directions = leading_directions(lambda v: contract("krp,kpq->krq", v, gram), (len(gram), rank, p))
            return cls(gram, None, None, LowRankPreconditioner.of(directions))
        common = inverse.min(0, where=inverse > 0, initial=jnp.inf)
        common = jnp.where(jnp.isfinite(common), common, 0)
        X, own = columns.X.for_steps(common, single), divide(inverse, common)[:, None]
        if not spiked:
            return cls(None, X, own, None)
        weights = columns.training.last().row_weights()

        def hessian(v: Array) -> Array:
            fitted = X.times(v * own[-1])
            fitted -= contract("krn,n->kr", fitted, weights[0])[..., None] * columns.centred
            return (X.transposed_times(weights * fitted) * own[-1]).astype(np.float32)

        return cls(None, X, own, LowRankPreconditioner.of(_SHARED_MARGIN * leading_directions(hessian, (1, rank, p))))

    def last(self) -> Self:
        gram, own_scale = index((self.gram, self.own_scale), np.s_[-1:])
        preconditioner = self.preconditioner and self.preconditioner._with(
            directions=self.preconditioner.directions[-1:]
        )
        return self._with(gram=gram, own_scale=own_scale, preconditioner=preconditioner)
