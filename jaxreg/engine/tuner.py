"""The compiled loop of `tune`: descend the cross-validation loss in the settings."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxreg.core.linalg import divide
from jaxreg.core.tree import Array, Node, select, static
from jaxreg.engine import run
from jaxreg.engine.job import Job
from jaxreg.models.base import Range

MANY = 20  # an array with more free entries than this can overfit the folds
_PRIOR_SD = 1.0
_LINEAR_UNIT = 0.25  # a setting with two ends moves by this share of its range where another moves by a factor e
_FURTHEST = 25.0
_STALE_GAIN = 1e-5


class Search(Node):
    """What to tune. Positions are 0 at the model's own values, and logarithmic for a setting without an upper end."""

    blocks: dict[str, Array | None]  # for each setting, which position each of its entries follows
    second_start: dict[str, Array]  # tried after the model's own values
    sizes: tuple[tuple[str, tuple[int, ...]], ...] = static()
    many: tuple[str, ...] = static()  # the settings that get the prior; the second start then stays as it is
    optimizer: Any = static()
    max_updates: int = static()


def _value(within: Range, start: Array, position: Array) -> Array:
    if within.high < np.inf:
        return start + _LINEAR_UNIT * (within.high - within.low) * position
    return start * jnp.exp(position)


def _limits(within: Range, start: Array) -> tuple[Array, Array]:
    if within.high == np.inf:
        return jnp.full_like(start, -_FURTHEST), jnp.full_like(start, _FURTHEST)
    unit = _LINEAR_UNIT * (within.high - within.low)
    return (max(within.low, within.tuned_above) - start) / unit, (within.high - start) / unit


class _Point(NamedTuple):
    position: Array
    loss: Array
    objective: Array
    gradient: Array


class _State(NamedTuple):
    trial: Array
    current: _Point
    best: _Point
    optimizer: Any
    starts: Array | None
    history: Array
    stale: Array
    count: Array


def tune(job: Job, search: Search) -> run.Outcome:
    """The best settings, their loss, its status, the loss at each evaluation, and how many there were."""
    import optax  # slow to import, and needed only here

    model, dtype, ranges = job.model, job.y.values.dtype, job.model.ranges()
    zeros = {name: jnp.zeros(shape, dtype) for name, shape in search.sizes}
    origin, unravel = ravel_pytree(zeros)
    ends = {
        name: _limits(ranges[name], zero + (getattr(model, name) if ranges[name].high < np.inf else 0))
        for name, zero in zeros.items()
    }
    low, high = (ravel_pytree({name: pair[side] for name, pair in ends.items()})[0] for side in (0, 1))
    held = (
        ravel_pytree({name: zero + bool(search.many and name in search.second_start) for name, zero in zeros.items()})[
            0
        ]
        > 0
    )
    own_optimizer = search.optimizer is None

    def settings(position: Array) -> dict[str, Array]:
        moved = {
            name: part if search.blocks.get(name) is None else part[search.blocks[name]]
            for name, part in unravel(position).items()
        }
        values = {name: _value(ranges[name], getattr(model, name), part) for name, part in moved.items()}
        return {
            name: value - lax.stop_gradient(value - jnp.clip(value, ranges[name].low, ranges[name].high))
            for name, value in values.items()
        }

    def objective(position: Array, starts: Array | None) -> tuple[Array, Any]:
        (loss, status, coef), flagged = run.cv_loss(job._with(model=model._with(**settings(position))), starts)
        scaled = divide(loss, lax.stop_gradient(jnp.abs(loss)))
        value = lax.stop_gradient(jnp.sign(loss) * jnp.log(jnp.abs(loss)) - scaled) + scaled if own_optimizer else loss
        if own_optimizer:
            # A prior on the log of each of many factors, against the log likelihood of n held-out rows.
            value += sum((unravel(position)[name] ** 2).sum() for name in search.many) / (
                _PRIOR_SD**2 * job.plan.sizes.n
            )
        return value, (loss, status, coef, flagged)

    optimizer = (
        optax.chain(optax.scale_by_lbfgs(), optax.scale(-1.0))
        if own_optimizer
        else optax.with_extra_args_support(search.optimizer)
    )
    rival = ravel_pytree(
        zeros
        | {name: zeros[name] + jnp.log(value / getattr(model, name)) for name, value in search.second_start.items()}
    )[0]
    scouts = 1 + bool(search.second_start)

    def advance(carry: tuple[_State, Array, Array]) -> tuple[_State, Array, Array]:
        s, first_status, flagged = carry
        (value, (loss, status, coef, bad)), gradient = jax.value_and_grad(objective, has_aux=True)(s.trial, s.starts)
        gradient = jnp.where(
            held | ((s.trial <= low) & (gradient > 0)) | ((s.trial >= high) & (gradient < 0)), 0, gradient
        )
        point, usable = _Point(s.trial, loss, value, gradient), jnp.isfinite(loss + gradient.sum())
        accepted = (
            usable & ~(value > s.current.objective)
            if own_optimizer
            else usable & ~((s.count < scouts) & (value > s.current.objective))
        )
        accepted |= usable & (s.count < scouts) & bool(search.many)
        gain = s.current.objective - value if own_optimizer else divide(s.best.loss - loss, jnp.abs(loss))
        best, current = select(loss < s.best.loss, point, s.best), select(accepted, point, s.current)
        update, state = optimizer.update(
            current.gradient,
            s.optimizer,
            current.position,
            value=current.objective,
            grad=current.gradient,
            value_fn=lambda position: objective(position, s.starts)[0],
        )
        if own_optimizer:
            update = jnp.where((update * current.gradient).sum() > 0, -update, update)
            longest = jnp.abs(update).max()
            update = jnp.where(s.count < scouts, divide(0.5 * update, longest), update / jnp.maximum(longest / 1.5, 1))
        steps_on = (s.count >= scouts - 1) & (accepted | (s.count == scouts - 1))
        trial = jnp.where(steps_on, current.position + update, current.position + (s.trial - current.position) / 3)
        trial = jnp.clip(jnp.where(s.count < scouts - 1, rival, trial), low, high)
        stale = jnp.where((usable & (gain > _STALE_GAIN)) | (s.count < scouts), 0, s.stale + 1)
        starts = None if s.starts is None else jnp.where(usable, coef, s.starts)
        following = _State(
            trial,
            current,
            best,
            select(steps_on, state, s.optimizer),
            starts,
            s.history.at[s.count].set(loss),
            stale,
            s.count + 1,
        )
        return following, jnp.where(s.count == 0, status.max(), first_status), flagged | bad

    def unfinished(carry: tuple[_State, Array, Array]) -> Array:
        s, _, flagged = carry
        going = (
            (s.stale < (6 if own_optimizer else 25)) & (s.trial != s.current.position).any() & jnp.isfinite(s.best.loss)
        )
        return ~flagged & (s.count < search.max_updates) & ((s.count < scouts) | going)

    nowhere = _Point(origin, jnp.array(jnp.inf, dtype), jnp.array(jnp.inf, dtype), origin)
    warm = model.starts_warm and not job.plan.several_targets and job.plan.chunking.folds == len(job.splits)  # type: ignore[arg-type]
    starts = jnp.zeros((len(job.splits), 1, job.plan.sizes.p), dtype) if warm else None  # type: ignore[arg-type]
    start = _State(
        jnp.clip(origin, low, high),
        nowhere,
        nowhere,
        optimizer.init(origin),
        starts,
        jnp.zeros(search.max_updates, dtype),
        0,
        0,
    )
    end, status, flagged = lax.while_loop(unfinished, advance, (start, np.int8(0), False))
    found = jnp.isfinite(end.best.loss)
    history = end.history[jnp.minimum(jnp.arange(search.max_updates), end.count - 1)]
    values = jax.tree.map(lambda value: jnp.where(found, value, jnp.nan), (settings(end.best.position), end.best.loss))
    return (*values, jnp.where(found, 0, status), history, end.count), flagged
