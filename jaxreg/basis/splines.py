"""B-splines and natural cubic splines."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.basis.base import Basis, exactly_one, learn
from jaxreg.core.failure import Fault
from jaxreg.core.linalg import contract, divide, safe_sqrt
from jaxreg.core.tree import Array, static
from jaxreg.data.convert import whole_number

_GAUSS_POINTS = (1 + np.array([-1, 1]) / np.sqrt(3)) / 2  # on [0, 1]; they integrate a quadratic exactly


def bspline_rows(x: Array, edges: Array, degree: int, derivative: int = 0) -> Array:
    """All B-splines on the knots and two ends in `edges`, at x. The end pieces continue beyond the ends."""
    if derivative:
        return jax.jvp(lambda x: bspline_rows(x, edges, degree, derivative - 1), (x,), (jnp.ones_like(x),))[1]
    knots, inner = jnp.pad(edges, degree, mode="edge"), edges[1:-1]
    piece = (((x[:, None] >= inner) | (inner == edges[0])) & (inner < edges[-1])).sum(-1, keepdims=True)
    rows = (piece + degree == np.arange(len(knots) - 1)).astype(x.dtype)
    for order in range(1, degree + 1):
        rising = (x[:, None] - knots[:-order]) * divide(1, knots[order:] - knots[:-order])
        rows = (rising * rows)[:, :-1] + ((1 - rising) * rows)[:, 1:]
    return rows


def linear_beyond(x: Array, edges: Array) -> Array:
    """Cubic B-splines that continue as straight lines beyond the ends."""
    inside = jnp.where(x < edges[0], edges[0], jnp.where(x > edges[-1], edges[-1], x))
    beyond, (left, right) = (x - inside)[:, None], bspline_rows(edges[np.array([0, -1])], edges, 3, 1)
    return bspline_rows(inside, edges, 3) + beyond * jnp.where(beyond < 0, left, right)


def roughness_root(edges: Array) -> Array:
    """R such that the cubic spline with B-spline coefficients b has `integral(f''**2) = norm(R b)**2`."""
    widths = jnp.diff(edges)[:, None]
    points = edges[:-1, None] + widths * _GAUSS_POINTS.astype(edges.dtype)
    return bspline_rows(points.reshape(-1), edges, 3, 2) * jnp.repeat(safe_sqrt(widths / 2), len(_GAUSS_POINTS), 0)


class BSpline(Basis):
    degree: int = static()
    edges: Array

    @property
    def knots(self) -> Array:
        return self.edges[1:-1] + self.origin.sum()

    @classmethod
    def _learn(cls, origin: Array, x: Array, given: Array | None, *options: Any) -> tuple[Self, list[Fault]]:
        degree, count = options
        low, high = jnp.nanmin(x), jnp.nanmax(x)
        knots = jnp.sort(given) if given is not None else _quantile_knots(x, count or 0, low, high)
        repeats = (knots == knots[:, None]).sum(-1)
        return cls(origin, degree, jnp.concatenate([low[None], knots, high[None]])), [
            Fault(low == high, "x is constant, so it has no spline basis"),
            Fault(~((knots >= low) & (knots <= high)), "knots must lie within the range of x", ("position",)),
            Fault(
                repeats > max(degree, 1),
                "x has so many ties that its knots pile up; lower df, or give distinct knots",
            ),
        ]

    def _rows(self, x: Array) -> Array:
        return bspline_rows(x, self.edges, self.degree)[:, 1:]


def _quantile_knots(x: Array, count: int, low: Array, high: Array) -> Array:
    """Knots on an end move an eighth of the way to the next one inside."""
    ordered, position = jnp.sort(x), np.arange(1, count + 1, dtype=np.int32) * ((~jnp.isnan(x)).sum() - 1)
    below, share = position // (count + 1), (position % (count + 1)).astype(x.dtype) / (count + 1)
    knots = ordered[below] + share * (ordered[below + 1] - ordered[below])
    knots = jnp.where(knots == low, low + (knots.min(where=knots > low, initial=high) - low) / 8, knots)
    return jnp.where(knots == high, high - (high - knots.max(where=knots < high, initial=low)) / 8, knots)


class NaturalSpline(BSpline):
    mixture: Array  # of B-splines, with no curvature at either end

    @classmethod
    def _learn(cls, origin: Array, x: Array, given: Array | None, *options: Any) -> tuple[Self, list[Fault]]:
        basis, faults = BSpline._learn(origin, x, given, *options)
        curvature = bspline_rows(basis.edges[np.array([0, -1])], basis.edges, 3, 2)[:, 1:]
        mixture = jnp.eye(curvature.shape[1], dtype=x.dtype)
        for end in range(2):  # Householder reflections, with the signs of R's
            mirror = contract("i,ij->j", curvature[end], mixture)
            mirror = mirror / jnp.abs(mirror).max()
            mirror = mirror.at[0].add(jnp.where(mirror[0] < 0, -1, 1) * jnp.sqrt((mirror**2).sum()))
            mixture = (mixture - 2 * contract("ij,j->i", mixture, mirror)[:, None] * mirror / (mirror**2).sum())[:, 1:]
        return cls(origin, basis.degree, basis.edges, mixture), faults

    def _rows(self, x: Array) -> Array:
        return contract("mi,ij->mj", linear_beyond(x, self.edges)[:, 1:], self.mixture)


def bspline(x: Any, df: int | None = None, knots: Any = None, degree: int = 3) -> Basis:
    """B-splines, as R's `bs` makes them.

    Args:
        x: The predictor, `(n,)`.
        df: In place of `knots`, the number of columns. It puts `df - degree` knots at quantiles of x.
        knots: The inner knots.
        degree: Of the pieces.

    Returns:
        A `Basis`. Calling it on `(m,)` values gives their rows, `(m, columns)`.

    References:
        de Boor (1978), "A Practical Guide to Splines".

    Examples:
        >>> basis = jr.basis.bspline(X[:, 0], df=5)
        >>> basis(X[:7, 0]).shape, len(basis.knots)
        ((7, 5), 2)
    """
    exactly_one(df=df, knots=knots)
    degree = whole_number(degree, "degree", 1)
    return learn(BSpline, (degree, None if df is None else whole_number(df, "df", degree) - degree), x, "knots", knots)


def natural_spline(x: Any, df: int | None = None, knots: Any = None) -> Basis:
    """Cubic splines that are linear beyond x, as R's `ns` makes them.

    Args:
        x: The predictor, `(n,)`.
        df: In place of `knots`, the number of columns. It puts `df - 1` knots at quantiles of x.
        knots: The inner knots.

    Returns:
        A `Basis`. Calling it on `(m,)` values gives their rows, `(m, columns)`.

    References:
        Green and Silverman (1994), "Nonparametric Regression and Generalized Linear Models".

    Examples:
        >>> far = jr.basis.natural_spline(X[:, 0], df=4)([10.0, 11.0, 12.0])
        >>> np.allclose(far[0] + far[2], 2 * far[1])
        True
    """
    exactly_one(df=df, knots=knots)
    return learn(NaturalSpline, (3, None if df is None else whole_number(df, "df", 1) - 1), x, "knots", knots)
