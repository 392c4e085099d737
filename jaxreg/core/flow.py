"""Branches and loops that stay cheap under `vmap`. `scan` and `while_loop` run in Python in a plain call."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core import progress
from jaxreg.core.device import current_device
from jaxreg.core.programs import donating, in_python
from jaxreg.core.tree import Array, Numeric, index, join, to_host

_SHORTEST_RUN, _LONGEST_RUN = 1.0, 4.0  # seconds of a compiled loop between two returns to Python
_SECONDS_PER_ENTRY = 1.5e-7  # a larger state runs for longer, since each run pays for fresh memory
_FIRST_TURNS, _MAX_TURNS_PER_RUN = 3, 16  # the second bounds a run whose turns suddenly become slow


@jax.custom_batching.custom_vmap
def _batch_max(value: Array) -> Array:
    return value


@_batch_max.def_vmap
def _reduce_batch(size: int, batched: list[bool], value: Array) -> tuple[Array, bool]:
    return _batch_max(value.max(0)), False


def batch_max(value: Numeric) -> Array:
    """The largest of some integers or flags, over any enclosing `vmap` too.

    A branch on it stays a branch, where `vmap` would run both sides. The larger choice must suit every lane.
    """
    return _batch_max(jnp.max(value))


def if_any[Tree](needed: Numeric, thorough: Callable[[], Tree], quick: Callable[[], Tree]) -> Tree:
    """Take the thorough route if any lane needs it."""
    return lax.cond(batch_max(needed), thorough, quick)


def if_any_on_cpu[Tree](needed: Numeric, thorough: Callable[[], Tree], quick: Callable[[], Tree]) -> Tree:
    """`if_any`, where `thorough` is always right and costs an accelerator less than waiting for the host to choose."""
    return thorough() if current_device().accelerator_schedule else if_any(needed, thorough, quick)


def do_while[Tree](unfinished: Callable[[Tree], Array], step: Callable[[Tree], Tree], state: Tree) -> Tree:
    """`lax.while_loop`, where the first test is known to pass. An accelerator skips it, and compiles `step` twice."""
    return lax.while_loop(unfinished, step, step(state) if current_device().accelerator_schedule else state)


def several_turns[Tree](step: Callable[[Tree], Tree]) -> Callable[[Tree], Tree]:
    """For a loop whose `step` leaves a finished answer as it is. An accelerator waits for the host at each test."""
    turns = current_device().turns_per_test
    return step if turns == 1 else partial(lax.fori_loop, 0, turns, lambda _, state: step(state))


def update_if[Tree](needed: Array, update: Callable[[Tree], Tree], state: Tree) -> Tree:
    """As `if_any`, for a large state: a loop of one turn or none leaves it in place, where a branch would copy it.

    The compiler moves work out of a loop unless it depends on the state, so the costly part of `update` must.
    """
    return lax.fori_loop(0, batch_max(needed).astype(np.int32), lambda _, state: update(state), state)


def even_size(length: int, limit: int) -> int:
    """The size, at most `limit`, that cuts `length` into the fewest chunks with the least padding."""
    return -(-length // -(-length // max(limit, 1)))


def chunk_indices(length: int, size: int) -> Array:
    """Positions `(chunks, size)`; the last chunk repeats the last position."""
    return np.minimum(np.arange(-(-length // size) * size, dtype=np.int32), length - 1).reshape(-1, size)


def valid_mask(chunks: Array, length: int) -> Array:
    """A mask of the first `length` places in `chunks`."""
    return np.arange(chunks.size).reshape(chunks.shape) < length


def scan(step: Callable[[Any, Any], tuple[Any, Any]], carry: Any, inputs: Any) -> tuple[Any, Any]:
    """`lax.scan`, without the loop and its copies when there is one turn. `inputs` of None make one turn."""
    if inputs is not None and in_python():
        outputs = []
        for turn in progress.parts(len(jax.tree.leaves(inputs)[0])):
            carry, output = step(carry, index(inputs, turn))
            outputs.append(to_host(output))
        return carry, jax.tree.map(lambda *parts: np.array(parts), *outputs)
    if inputs is not None and len(jax.tree.leaves(inputs)[0]) > 1:
        return lax.scan(step, carry, inputs)
    carry, output = step(carry, index(inputs, 0))
    return carry, index(output, None)


def while_loop[Tree](
    fraction_done: Callable[[Any, Tree], Array], step: Callable[[Any, Tree], Tree], constants: Any, state: Tree
) -> Tree:
    """Apply `step(constants, state)` until `fraction_done(constants, state)` is 1. The first `state` is overwritten.

    In a plain call the compiled loop returns to Python every few seconds at most, so that Ctrl-C ends the work.
    """
    if not in_python():
        return lax.while_loop(
            lambda state: batch_max(fraction_done(constants, state) < 1), partial(step, constants), state
        )
    entries = sum(getattr(leaf, "size", 1) for leaf in jax.tree.leaves((constants, state)))
    seconds = np.clip(_SECONDS_PER_ENTRY * entries, _SHORTEST_RUN, _LONGEST_RUN)
    turns, fraction = float(_FIRST_TURNS), 0.0
    while fraction < 1:
        turns, started = min(max(turns, 1), _MAX_TURNS_PER_RUN), time.monotonic()
        state, reached = _some_turns(fraction_done, step, constants, np.array(turns, np.int32), state)
        fraction = float(to_host(reached))
        turns *= seconds / max(time.monotonic() - started, 1e-6)
        progress.report(fraction)
    return state


@donating
def _some_turns[Tree](fraction_done: Any, step: Any, constants: Any, turns: Array, state: Tree) -> tuple[Tree, Array]:
    def unfinished(carry: tuple[Array, Tree]) -> Array:
        return (carry[0] > 0) & (fraction_done(constants, carry[1]) < 1)

    _, state = lax.while_loop(unfinished, lambda carry: (carry[0] - 1, step(constants, carry[1])), (turns, state))
    return state, fraction_done(constants, state)


def each(function: Callable[[Any], Any], inputs: Any) -> Any:
    """Apply `function` along the leading axis, one entry at a time."""
    return scan(lambda _, entry: (None, function(entry)), None, inputs)[1]


def zeros_for[Tree](shapes: Tree) -> Tree:
    """Arrays for the result of `eval_shape`, to start a loop that overwrites them."""
    return jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), shapes)


def one_by_one(function: Callable[[Any], Any], inputs: Any) -> Any:
    """Map a long loop of small steps. A CPU keeps one lane's in cache; an accelerator needs them all to fill it."""
    return jax.vmap(function)(inputs) if current_device().accelerator_schedule else each(function, inputs)


def in_batches(function: Callable[[Any], Any], inputs: Any, bytes_each: int) -> Any:
    """As `one_by_one`, for entries so large that an accelerator can take only some of them at a time."""
    if not (device := current_device()).accelerator_schedule:
        return each(function, inputs)
    length = len(jax.tree.leaves(inputs)[0])
    return in_chunks(lambda chunk: jax.vmap(function)(index(inputs, chunk)), length, device.chunk_bytes // bytes_each)


def in_chunks(function: Callable[[Array], Any], length: int, limit: int) -> Any:
    """Call `function` on chunks of the positions `0..length`, and join the results' leading axes."""
    return join(each(function, jnp.asarray(chunk_indices(length, even_size(length, limit)))), length)
