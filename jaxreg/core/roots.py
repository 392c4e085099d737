"""Roots of increasing functions, many at once."""

from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxreg.core.linalg import divide, epsilon
from jaxreg.core.tree import Array, Index, Node, Numeric

_MAX_TURNS = 200


class _Search(Node):
    at: Array
    low: Array
    high: Array
    low_value: Array
    high_value: Array
    last_value: Array
    stride: Array
    done: Array
    turn: Index
    state: Any


def find_root(
    function: Callable[[Array, Any], tuple[Array, Any]],
    guess: Array,
    state: Any = None,
    *,
    tolerance: Numeric = 0.0,
    limits: tuple[Numeric, Numeric] = (-jnp.inf, jnp.inf),
    stride: Numeric = 1.0,
    growth: float = 2.0,
) -> tuple[Array, Any]:
    """Where each entry of `function(x, state) -> (value, state)` crosses 0, or the limit that it runs into.

    Strides out from `guess` until the root is bracketed, then closes in by the Illinois rule. A NaN counts
    as negative. Returns the root and the state that was computed there. Not differentiable.
    """

    def advance(s: _Search) -> _Search:
        value, state = function(s.at, s.state)
        above = value > 0
        low, high = jnp.where(above, s.low, s.at), jnp.where(above, s.at, s.high)
        stuck_end = jnp.where(above == (s.last_value > 0), 0.5, 1.0)
        low_value = jnp.where(above, stuck_end * s.low_value, value)
        high_value = jnp.where(above, value, stuck_end * s.high_value)
        share = low_value / (low_value - high_value)
        share = jnp.where(jnp.isfinite(share) & (s.turn % 6 != 5), jnp.clip(share, 1e-6, 1 - 1e-6), 0.5)
        outward = jnp.clip(s.at + jnp.where(above, -s.stride, s.stride), *limits)
        following = jnp.where(jnp.isfinite(high - low), low + share * (high - low), outward)
        narrow = high - low <= 4 * epsilon(guess) * jnp.abs(s.at)
        done = s.done | (jnp.abs(value) <= tolerance) | narrow | (following == s.at) | jnp.isnan(s.at)
        done |= s.turn >= _MAX_TURNS
        at = jnp.where(done, s.at, following)
        return _Search(at, low, high, low_value, high_value, value, s.stride * growth, done, s.turn + 1, state)

    zero = jnp.zeros_like(guess)
    start = _Search(guess, zero - jnp.inf, zero + jnp.inf, zero, zero, zero, zero + stride, zero > 0, 0, state)
    end = lax.while_loop(lambda s: ~s.done.all(), advance, start)
    return end.at, end.state


def follow_root(function: Callable[[Array], Array], at: Array) -> Array:
    """A root of an elementwise `function`, unchanged, with the derivative that keeps it a root."""
    return lax.custom_root(
        function, at, lambda _, at: at, lambda slope, change: divide(change, slope(jnp.ones_like(change)))
    )


def tangent_of(value: Array) -> Array:
    """Zero, with the derivative of `value`. Where nothing is differentiated, `value` is never computed."""
    return _tangent_of.bind(jnp.asarray(value))


# Under `vmap`, a `custom_jvp` fails if its tangent is batched and its value is not.
_tangent_of = Primitive("jaxreg_tangent_of")
_tangent_of.def_impl(jnp.zeros_like)
_tangent_of.def_abstract_eval(lambda value: value)
mlir.register_lowering(_tangent_of, mlir.lower_fun(jnp.zeros_like, multiple_results=False))
ad.defjvp(_tangent_of, lambda tangent, _: tangent)
batching.defvectorized(_tangent_of)


def solve_increasing(function: Callable[[Array], Array], guess: Array, **options: Any) -> Array:
    """The differentiable root of an elementwise increasing function."""
    frozen = lax.stop_gradient(options)
    at, _ = find_root(lambda x, _: (lax.stop_gradient(function(x)), None), lax.stop_gradient(guess), **frozen)
    return follow_root(function, at)


def minimize_scalar(function: Callable[[Array], Array], low: Array, high: Array, count: int) -> Array:
    """The differentiable minimiser of a smooth function of one number, to an absolute precision.

    The best of `count` evenly spaced points is refined by parabolas, with golden sections as a safeguard.
    """
    grid = jnp.linspace(*lax.stop_gradient((low, high)), count)
    resolution = epsilon(grid) ** 0.35

    def trial(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        points, values, turn = state
        best = values.argmin()
        x, unknown = points[best], jnp.isinf(values)
        left = jnp.where((points < x) & ~unknown, points, -jnp.inf).argmax()
        right = jnp.where((points > x) & ~unknown, points, jnp.inf).argmin()
        inside = (points[left] < x) & (points[right] > x) & ~unknown[left] & ~unknown[right]
        wider = jnp.where(x - points[left] > points[right] - x, points[left], points[right]) - x
        _, second, third = lax.top_k(-values, 3)[1]
        a, b = points[second] - x, points[third] - x
        rise_a, rise_b = values[second] - values[best], values[third] - values[best]
        move = (a * a * rise_b - b * b * rise_a) / (2 * (a * rise_b - b * rise_a))
        trusted = (x + move > points[left]) & (x + move < points[right]) & (turn % 5 != (count + 4) % 5)
        finished = (turn >= count) & (
            ~inside | (jnp.abs(wider) < resolution) | ((jnp.abs(move) < resolution) & (jnp.abs(b) < 0.1))
        )
        at = jnp.where(
            turn < count,
            points[turn],
            x + jnp.where(trusted & (jnp.abs(move) >= resolution), move, 0.382 * wider),
        )
        value = jnp.nan_to_num(lax.stop_gradient(function(at)), nan=jnp.inf, posinf=jnp.inf)
        return (
            jnp.asarray(points).at[turn].set(at),
            jnp.asarray(values).at[turn].set(value),
            jnp.where(finished, len(points), turn + 1),
        )

    points = jnp.pad(grid, (0, 30))
    points, values, _ = lax.while_loop(
        lambda s: s[2] < len(points), cast(Any, trial), (points, jnp.full_like(points, jnp.inf), 0)
    )
    at = points[values.argmin()]
    followed = follow_root(lambda x: jax.jvp(function, (x,), (jnp.ones_like(x),))[1], at)
    return jnp.where((at > grid[0]) & (at < grid[-1]), followed, at)
