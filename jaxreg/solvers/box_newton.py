"""Newton's method for a few bounded unknowns, where the function need not be convex."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.flow import batch_max
from jaxreg.core.linalg import contract
from jaxreg.core.tree import Array, Numeric, select

_LONGEST_STEP = 3.0  # along any eigenvector of the Hessian
_MAX_TRIALS = 200


class _Trial(NamedTuple):
    x: Array
    value: Array
    step: Array
    gain: Array  # that the gradient predicts for the step


def minimize_in_box(
    function: Callable[[Array], Array], start: Array, low: Numeric, high: Numeric, tolerance: float
) -> tuple[Array, Array]:
    """A local minimum, from which no step would gain over `tolerance`, and the value at `start`. Not differentiable.

    Bertsekas (1982), "Projected Newton methods for optimization problems with simple constraints".
    """

    def slope(x: Array) -> tuple[Array, tuple[Array, Array]]:
        value, gradient = jax.value_and_grad(function)(x)
        return gradient, (value, gradient)

    def trial_at(x: Array) -> _Trial:
        hessian, (value, gradient) = jax.jacfwd(slope, has_aux=True)(x)
        # An unknown that would reach a bound on its own moves on its own, so that clipping it leaves a descent.
        alone = x - gradient / jnp.maximum(jnp.abs(jnp.diagonal(hessian)), tolerance)
        coupled = (alone > low) & (alone < high)
        curvatures, axes = jnp.linalg.eigh(
            jnp.where(coupled & coupled[:, None], hessian, np.eye(len(x), dtype=x.dtype))
        )
        lengths = contract("ij,i->j", axes, coupled * gradient) / jnp.maximum(jnp.abs(curvatures), tolerance)
        together = -contract("ij,j->i", axes, jnp.clip(lengths, -_LONGEST_STEP, _LONGEST_STEP))
        step = jnp.where(coupled, together, jnp.clip(jnp.clip(alone, low, high) - x, -_LONGEST_STEP, _LONGEST_STEP))
        return _Trial(x, value, step, -(gradient * step).sum())

    def advance(state: tuple[_Trial, Array, Array]) -> tuple[_Trial, Array, Array]:
        best, first_value, turn = state
        trial, halved = (
            trial_at(jnp.clip(best.x + best.step, low, high)),
            best._replace(step=best.step / 2, gain=best.gain / 2),
        )
        accepted = (turn == 0) | ((trial.value < best.value) & (best.gain > tolerance))
        return select(accepted, trial, halved), jnp.where(turn == 0, trial.value, first_value), turn + 1

    def unfinished(state: tuple[_Trial, Array, Array]) -> Array:
        return batch_max((state[0].gain > tolerance) & (state[2] < _MAX_TRIALS))

    unknown = jnp.full((), jnp.inf, start.dtype)
    state: Any = _Trial(start, unknown, 0 * start, unknown), unknown, np.int32(0)
    best, first_value, _ = lax.while_loop(unfinished, advance, state)
    return best.x, first_value
