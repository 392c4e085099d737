"""Polynomials and step functions."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from jaxreg.basis.base import Basis, exactly_one, learn
from jaxreg.core.failure import Fault
from jaxreg.core.linalg import divide
from jaxreg.core.tree import Array, static
from jaxreg.data.convert import whole_number


class Powers(Basis):
    degree: int = static()

    @classmethod
    def _learn(cls, origin: Array, x: Array, given: Array | None, *options: Any) -> tuple[Self, list[Fault]]:
        return cls(origin, *options), []

    def _rows(self, x: Array) -> Array:
        return jnp.stack([(x + self.origin.sum()) ** (k + 1) for k in range(self.degree)], -1)


class Polynomial(Basis):
    """The three-term recurrence of the polynomials that are orthonormal on x."""

    degree: int = static()
    mean: Array
    first: Array  # the constant polynomial
    centres: Array
    norms: Array

    @classmethod
    def _learn(cls, origin: Array, x: Array, given: Array | None, *options: Any) -> tuple[Self, list[Fault]]:
        (degree,) = options
        known, mean, ordered = ~jnp.isnan(x), jnp.nanmean(x), jnp.sort(x)
        x, first = jnp.where(known, x - mean, 0), 1 / jnp.sqrt(known.sum().astype(x.dtype))
        before, current, centres, norms = 0 * x, known * first, [], [0 * first]
        for _ in range(degree):
            centres.append((x * current**2).sum())
            following = (x - centres[-1]) * current - norms[-1] * before
            norms.append(jnp.sqrt((following**2).sum()))
            before, current = current, jnp.asarray(divide(following, norms[-1]))
        too_few = Fault(
            (jnp.diff(ordered) > 0).sum() < degree,
            "degree must be less than the number of distinct values of x",
        )
        return cls(origin, degree, mean, first, jnp.stack(centres), jnp.stack(norms[1:])), [too_few]

    def _rows(self, x: Array) -> Array:
        columns = [jnp.zeros_like(x), jnp.full_like(x, self.first)]
        for k in range(self.degree):
            columns.append(
                ((x - self.mean - self.centres[k]) * columns[-1] - self.norms[k - 1] * columns[-2]) / self.norms[k]
            )
        return jnp.stack(columns[2:], -1)


def polynomial(x: Any, degree: int, raw: bool = False) -> Basis:
    """Polynomials that are orthonormal on x, as R's `poly` makes them.

    Args:
        x: The predictor, `(n,)`.
        degree: The highest degree, which is the number of columns.
        raw: Whether to give the plain powers instead.

    Returns:
        A `Basis`. Calling it on `(m,)` values gives their rows, `(m, columns)`.

    References:
        Forsythe (1957), "Generation and use of orthogonal polynomials for data-fitting with a digital computer".

    Examples:
        >>> columns = jr.basis.polynomial(X[:, 0], 3)(X[:, 0])
        >>> np.allclose(columns.T @ columns, np.eye(3))
        True
    """
    return learn(Powers if raw else Polynomial, (whole_number(degree, "degree", 1),), x)


class Step(Basis):
    right: bool = static()
    edges: Array

    @property
    def breaks(self) -> Array:
        return self.edges + self.origin.sum()

    @classmethod
    def _learn(cls, origin: Array, x: Array, given: Array | None, *options: Any) -> tuple[Self, list[Fault]]:
        bins, right = options
        if given is not None:
            edges = jnp.sort(given)
            return cls(origin, right, edges), [Fault(~(jnp.diff(edges) > 0).all(), "breaks must be distinct numbers")]
        low, high = jnp.nanmin(x), jnp.nanmax(x)
        edges = low + np.arange(bins + 1, dtype=x.dtype) * ((high - low) / bins)
        edges = edges.at[0].set(low - (high - low) / 1000).at[-1].set(high + (high - low) / 1000)
        return cls(origin, right, edges), [Fault(low == high, "x is constant, so it cannot be cut into bins")]

    def _rows(self, x: Array) -> Array:
        bins = (x[:, None] > self.edges if self.right else x[:, None] >= self.edges).sum(-1, keepdims=True)
        columns = (bins == np.arange(2, len(self.edges))).astype(x.dtype)
        return jnp.where((bins > 0) & (bins < len(self.edges)), columns, jnp.nan)


def step(x: Any, bins: int | None = None, breaks: Any = None, right: bool = True) -> Basis:
    """An indicator for each bin but the first, as R's `cut` makes them.

    As in R, a value in no bin gives NaN. That includes the lowest of given `breaks` when bins are closed on the right.

    Args:
        x: The predictor, `(n,)`.
        bins: The number of bins, of equal width.
        breaks: In place of `bins`, their edges, with both outer ones.
        right: Whether bins are closed on the right, and not on the left.

    Returns:
        A `Basis`. Calling it on `(m,)` values gives their rows, `(m, columns)`.

    Examples:
        >>> jr.basis.step([1.0, 2.0, 3.0], breaks=[0, 1, 2, 3])([1.0, 2.5]).tolist()
        [[0.0, 0.0], [0.0, 1.0]]
    """
    exactly_one(bins=bins, breaks=breaks)
    if breaks is not None and np.size(breaks) < 3:
        raise ValueError("breaks must hold both outer edges and at least one between them")
    return learn(Step, (None if bins is None else whole_number(bins, "bins", 2), bool(right)), x, "breaks", breaks)
