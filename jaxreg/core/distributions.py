"""Tail areas and quantiles of F and t, and the factorials in a likelihood."""

import jax.numpy as jnp
from jax import lax
from jax.scipy.special import betainc, gammaincc, gammaln, ndtri

from jaxreg.core.linalg import x_log_x
from jaxreg.core.roots import find_root
from jaxreg.core.tree import Array, Numeric

_SERIES_FROM = 20.0


def stirling_remainder(x: Array) -> Array:
    """`log(x!) - (x * log(x) - x)`. The two would cancel for a large x, which takes Stirling's series instead."""
    small, large = jnp.minimum(x, _SERIES_FROM), jnp.maximum(x, _SERIES_FROM)
    series = jnp.log(2 * jnp.pi * large) / 2 + (1 / 12 - (1 / 360 - 1 / 1260 / large**2) / large**2) / large
    return jnp.where(x > _SERIES_FROM, series, gammaln(small + 1) - x_log_x(small) + small)


def f_tail(statistic: Array, top: Numeric, bottom: Array) -> Array:
    """The chance that F on `top` and `bottom` degrees of freedom exceeds `statistic`.

    t squared has `top` 1. With an infinite `bottom`, F is a chi-square over `top`.
    """
    top, bottom = lax.stop_gradient(jnp.broadcast_arrays(jnp.asarray(top, statistic.dtype), bottom, statistic)[:2])
    is_chi_square, bottom = bottom == jnp.inf, jnp.where(bottom == jnp.inf, 1, bottom)
    ratio = top * statistic / bottom
    # The beta function loses its digits on many rows, which is where Bartlett's chi-square becomes exact.
    many = is_chi_square | (bottom > (1e5 if statistic.dtype == jnp.float64 else 150) * top)
    shape, near = bottom / 2, ratio * bottom < top
    a, b = jnp.where(many, 1, shape), top / 2
    area = betainc(jnp.where(near, b, a), jnp.where(near, a, b), jnp.where(near, ratio, 1) / (1 + ratio))
    half_chi_square = jnp.where(is_chi_square, ratio / 2, (shape + top / 4 - 0.5) * jnp.log1p(ratio))
    return jnp.where(many, gammaincc(b, half_chi_square), jnp.where(near, 1 - area, area))


def t_critical_value(level: Array, df: Array) -> Array:
    """The half-width of the central interval of t that holds `level`. `df` may be infinite."""
    level, df = lax.stop_gradient((level, df))
    normal, finite = -ndtri((1 - level) / 2), jnp.where(df < jnp.inf, df, 1)
    log_t, _ = find_root(
        lambda x, _: (jnp.log1p(-level) - jnp.log(f_tail(jnp.exp(2 * x), 1, finite)), None),
        jnp.log(normal),
        stride=0.25,
    )
    return jnp.where(df == jnp.inf, normal, jnp.where(df > 0, jnp.exp(log_t), jnp.nan))
