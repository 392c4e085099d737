"""The compiled loop of `tune`: descend the cross-validation loss in the settings."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.linalg import divide
from jaxreg.core.tree import Array, Node, select, static
from jaxreg.engine import run
from jaxreg.engine.coordinates import Coordinates
from jaxreg.engine.job import Job

MANY = 20  # an array with more free entries than this can overfit the folds
_PRIOR_SD = 1.0
_STALE_GAIN = 1e-5


class Search(Node):
    """What to tune, and how."""

    blocks: dict[str, Array | None]  # for each setting, which position each of its entries follows
    second_start: dict[str, Array]  # tried after the model's own values
    sizes: tuple[tuple[str, tuple[int, ...]], ...] = static()
    many: tuple[str, ...] = static()  # the settings that get the prior; the second start then stays as it is
    optimizer: Any = static()
    max_updates: int = static()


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

    model, dtype, own_optimizer = job.model, job.y.values.dtype, search.optimizer is None
    space = Coordinates(model, {name: jnp.zeros(shape, dtype) for name, shape in search.sizes}, search.blocks)
    origin, low, high, settings = space.origin, space.low, space.high, space.settings
    second = space.flat({name: jnp.log(value / getattr(model, name)) for name, value in search.second_start.items()})
    held = space.flat(dict.fromkeys(search.second_start, float(bool(search.many)))) > 0
    scouts = 1 + bool(search.second_start)  # evaluations before the first step
    if own_optimizer:
        optimizer = optax.chain(optax.scale_by_lbfgs(), optax.scale(-1.0))
    else:
        optimizer = optax.with_extra_args_support(search.optimizer)

    def objective(position: Array, starts: Array | None) -> tuple[Array, Any]:
        (loss, status, coef), flagged = run.cv_loss(job._with(model=model._with(**settings(position))), starts)
        value = loss
        if own_optimizer:
            # The log of the loss has no units, and is in proportion to the log likelihood of the held-out rows.
            prior = sum((space.parts(position)[name] ** 2).sum() for name in search.many) / _PRIOR_SD**2
            value = jnp.sign(loss) * jnp.log(jnp.where(loss == 0, 1, jnp.abs(loss))) + prior / job.plan.sizes.n
        return value, (loss, status, coef, flagged)

    def advance(carry: tuple[_State, Array, Array]) -> tuple[_State, Array, Array]:
        s, first_status, flagged = carry
        (value, (loss, status, coef, bad)), gradient = jax.value_and_grad(objective, has_aux=True)(s.trial, s.starts)
        gradient = jnp.where(
            held | ((s.trial <= low) & (gradient > 0)) | ((s.trial >= high) & (gradient < 0)), 0, gradient
        )
        point, usable = _Point(s.trial, loss, value, gradient), jnp.isfinite(loss + gradient.sum())
        scouting, uphill = s.count < scouts, value > s.current.objective
        # Only the default backtracks. With many factors it takes the second start, even though its loss is higher.
        accepted = usable & jnp.where(scouting, ~uphill | bool(search.many), ~uphill | (not own_optimizer))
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
            update = jnp.where(scouting, divide(0.5 * update, longest), update / jnp.maximum(longest / 1.5, 1))
        steps_on = (s.count >= scouts - 1) & (accepted | (s.count == scouts - 1))
        trial = jnp.where(steps_on, current.position + update, current.position + (s.trial - current.position) / 3)
        trial = jnp.clip(jnp.where(s.count < scouts - 1, second, trial), low, high)
        stale = jnp.where((usable & (gain > _STALE_GAIN)) | scouting, 0, s.stale + 1)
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
    warm = model.iterates and not job.plan.several_targets and not job.plan.grouped
    starts = jnp.zeros((len(job.splits), 1, job.plan.sizes.p), dtype) if warm else None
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
