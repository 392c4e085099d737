"""The exact proximal map of total variation, with no loop over coordinates.

The running sum of the answer is the shortest string that stays within `width` of the running sum of the
signal. Between two points where the string touches that tube, the place where the straight line strays
furthest outside it is a touching point too. So each round splits every segment at once, as quickhull does.
"""

from typing import Any, cast

import jax.numpy as jnp
from jax import lax

from jaxreg.core.flow import do_while, several_turns
from jaxreg.core.linalg import epsilon
from jaxreg.core.tree import Array

_GUESSED_ROUNDS = 12
_WINDOW, _MARGIN = 8192, 512
_ONE_SUM_UP_TO = 1024  # longer running sums carry their rounding error in a second term


def total_variation_prox(signal: Array, width: Array, near: Array | None = None) -> Array:
    """Minimise `sum((x - signal)^2) / 2 + width * sum(abs(diff(x)))` along the last axis. `near` guesses x."""
    side, start, end, intercept = _touching_points(*lax.stop_gradient((signal, width, near)))
    # One correction to each segment's level restores its last digits, and is linear in the inputs.
    excess = (signal - intercept) + width * jnp.diff(side)
    return intercept + _at(_by_segment(excess, start).add(excess), start) / (end - start).astype(signal.dtype)


def local_guess(signal: Array, width: Array) -> Array | None:
    """For one long signal, a staircase that steps where overlapping windows do. Each of those takes few rounds."""
    if len(signal) < 4 * _WINDOW:
        return None
    signal, width = lax.stop_gradient((signal, width))
    padded = jnp.pad(signal, (_MARGIN, _MARGIN + -len(signal) % _WINDOW), mode="edge")

    def window(start: Array) -> Array:
        side = _touching_points(lax.dynamic_slice_in_dim(padded, start, _WINDOW + 2 * _MARGIN), width, None)[0]
        return side[_MARGIN : _MARGIN + _WINDOW]

    return jnp.cumsum(lax.map(window, jnp.arange(0, len(signal), _WINDOW)).reshape(-1)[: len(signal)])


def _at(values: Array, positions: Array) -> Array:
    return jnp.take_along_axis(values, positions, -1, mode="promise_in_bounds")


def _by_segment(like: Array, start: Array) -> Any:
    """A scatter into zeros, to each entry's segment's first position."""
    return jnp.zeros_like(like).at[(*jnp.indices(start.shape, sparse=True)[:-1], start)]


def _touching_points(signal: Array, width: Array, near: Array | None) -> tuple[Array, ...]:
    """The side that the string touches at each of the p + 1 gaps; each entry's segment; and its level."""
    p, axis = signal.shape[-1], signal.ndim - 1
    position, mean = jnp.arange(p, dtype=jnp.int32), signal.mean(-1, keepdims=True)

    def padded(values: Array, after: int = 0) -> Array:
        return jnp.pad(values, [(0, 0)] * axis + [(1, after)])

    sums = [padded(jnp.cumsum(signal - mean, -1))]
    if p > _ONE_SUM_UP_TO:
        sums.append(padded(jnp.cumsum(signal - mean - jnp.diff(sums[0]), -1)))
    summed = signal - mean if len(sums) > 1 else sums[0]
    rounding = 4 * epsilon(signal) * (width + jnp.abs(summed).max(-1, keepdims=True))

    def refine(state: tuple[Array, ...]) -> tuple[Array, ...]:
        side, _, _, _, _, turn = state
        start = lax.cummax(jnp.where(side[..., :-1] != 0, position, 0), axis)
        end = lax.cummin(jnp.where(side[..., 1:] != 0, position + 1, p), axis, reverse=True)
        first, last = width * _at(side, start), width * _at(side, end)
        rise = sum(_at(part, end) - _at(part, start) for part in sums)
        slope = (rise + (last - first)) / (end - start).astype(signal.dtype)
        string = first + slope * (position + 1 - start).astype(signal.dtype)
        height = string - sum(part[..., 1:] - _at(part, start) for part in sums)
        stray = jnp.where(end > position + 1, jnp.abs(height) - width - rounding, 0)
        furthest = (stray > 0) & (stray == _at(_by_segment(stray, start).max(stray), start))
        inner = jnp.where(furthest, jnp.sign(height), side[..., 1:])[..., :-1]
        if near is not None:
            # A guessed point that bends the string the wrong way goes. If guesses keep failing, start afresh.
            inner = jnp.where((turn < _GUESSED_ROUNDS) & (side[..., 1:-1] * jnp.diff(slope) < 0), 0, inner)
            unsettled = (inner != side[..., 1:-1]).any(-1, keepdims=True)
            afresh = unsettled & (turn == _GUESSED_ROUNDS - 1)
            return padded(jnp.where(afresh, 0, inner), 1), start, end, slope, unsettled.any(), turn + 1
        return padded(inner, 1), start, end, slope, furthest.any(), turn + 1

    side = padded(jnp.zeros_like(signal) if near is None else jnp.sign(jnp.diff(near, append=near[..., -1:])))
    blank = jnp.zeros(signal.shape, jnp.int32)
    side, start, end, slope, _, _ = do_while(
        lambda s: s[4] & (s[5] < p + 2 * _GUESSED_ROUNDS),
        several_turns(cast(Any, refine)),
        (side, blank, blank, signal, True, 0),
    )
    return side, start, end, slope + mean
