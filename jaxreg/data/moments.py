"""Each training set's means, variances and covariances, from one pass over X.

Every chunk of rows is centred on its own mean, and sets are sums of chunks, never differences. So a wild
held-out row cannot cost a training set its digits.
"""

from typing import Self

import jax.numpy as jnp

from jaxreg.core.flow import scan
from jaxreg.core.linalg import contract, divide, epsilon, gram, safe_sqrt
from jaxreg.core.tree import Array, Node, present
from jaxreg.data.matrix import Matrix
from jaxreg.data.training import Chunks, Training, at_rows


class Moments(Node):
    """Weighted moments of the columns in K training sets, with divisor n."""

    mean: Array  # (K, p)
    variance: Array  # (K, p), exactly 0 for a constant column
    covariance: Array | None  # (K, p, p)
    chunks: Chunks | None  # these two serve `against`, which goes with `covariance`
    chunk_mean: Array | None  # (M, p)

    @classmethod
    def of(cls, X: Matrix, training: Training, *, covariance: bool) -> Self:
        if not (X.is_dense or covariance):
            weights = training.row_weights()
            mean, square = X.transposed_times(weights), X.transposed_times(weights, power=2)
            variance = square - mean**2
            return cls(mean, jnp.where(variance <= 256 * epsilon(mean) * square, 0, variance), None, None, None)
        chunks, p = training.chunks(), X.shape[1]

        def add_chunk(sums: Array, chunk: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            rows, weights, block = chunk
            values = X.rows(rows)
            mean = contract("m,mp->p", divide(weights, weights.sum()), values)
            if covariance:
                return jnp.asarray(sums).at[block].add(gram((values - mean) * safe_sqrt(weights)[:, None])), mean
            return jnp.asarray(sums).at[block].add(contract("m,mp->p", weights, (values - mean) ** 2)), mean

        empty = jnp.zeros((chunks.mix.shape[1], *[p] * (1 + covariance)), X.dtype)
        sums, chunk_mean = scan(add_chunk, empty, (chunks.rows, chunks.weights, chunks.block))
        mass = _mass(chunks)
        mean = contract("km,mp->kp", mass, chunk_mean)
        between_chunks = chunk_mean - mean[:, None]
        second = contract("kc,c...->k...", chunks.mix, sums)
        if covariance:
            second += contract("kmp,kmq->kpq", between_chunks * mass[..., None], between_chunks)
            variance = jnp.diagonal(second, axis1=1, axis2=2)
        else:
            variance = second + (between_chunks**2 * mass[..., None]).sum(1)
        # Rounding in the mean must not give a constant column a spread to divide by.
        variance = jnp.where(variance <= (64 * epsilon(mean) * mean) ** 2, 0, variance)
        return cls(mean, variance, second if covariance else None, chunks, chunk_mean)

    def last(self) -> Self:
        return self._with(
            mean=self.mean[-1:],
            variance=self.variance[-1:],
            covariance=None if self.covariance is None else self.covariance[-1:],
            chunks=self.chunks and self.chunks._with(mix=self.chunks.mix[-1:]),
        )

    def against(self, X: Matrix, y: Array) -> tuple[Array, Array, Array]:
        """The mean `(K,)` and variance `(K,)` of y, and its covariance with each column `(K, p)`."""
        chunks, column_means = present(self.chunks), present(self.chunk_mean)
        mass = _mass(chunks)
        values = at_rows(y, chunks.rows)
        chunk_mean = divide((chunks.weights * values).sum(-1), chunks.weights.sum(-1))
        deviation = values - chunk_mean[:, None]

        def product(_: None, chunk: tuple[Array, Array]) -> tuple[None, Array]:
            return None, contract("m,mp->p", chunk[1], X.rows(chunk[0]))

        weighted = chunks.weights * deviation
        within = scan(product, None, (chunks.rows, weighted))[1] - weighted.sum(-1)[:, None] * column_means
        mean = contract("km,m->k", mass, chunk_mean)
        between_chunks, mix = chunk_mean - mean[:, None], chunks.mix[:, chunks.block]
        variance = contract("km,m->k", mix, (weighted * deviation).sum(-1)) + (mass * between_chunks**2).sum(-1)
        between = contract("km,kmp->kp", mass * between_chunks, column_means - self.mean[:, None])
        return mean, variance, contract("km,mp->kp", mix, within) + between


def _mass(chunks: Chunks) -> Array:
    """Each chunk's share of each training set, `(K, M)`."""
    return chunks.mix[:, chunks.block] * chunks.weights.sum(-1)
