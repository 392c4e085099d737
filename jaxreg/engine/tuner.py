"""The compiled loop of `tune`: descend the cross-validation loss in the settings."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.linalg import divide
from jaxreg.core.tree import Array, Node, select, static
from jaxreg.engine import nested, run
from jaxreg.engine.coordinates import Coordinates
from jaxreg.engine.fold_loop import Outcome, Poser
from jaxreg.engine.job import Job, OpenJob
from jaxreg.engine.selection import mean_and_se

_FIRST_STEP, _LONGEST_STEP = 0.5, 1.5  # in the position that moves most
_BACKTRACKING = 3  # a step that is refused is divided by this
_STALE_GAIN = 1e-5
_PATIENCE, _PATIENCE_OF_OWN_OPTIMIZER = 6, 25  # evaluations without a gain, after which the search ends


class Search(Node):
    """What to tune, and how."""

    blocks: dict[str, Array | None]  # for each setting, which position each of its entries follows
    second_start: dict[str, Array]  # tried after the model's own values
    sizes: tuple[tuple[str, tuple[int, ...]], ...] = static()
    regularised: tuple[str, ...] = static()  # the settings that get the prior; with it, the second start is not moved
    optimizer: Any = static()
    max_updates: int = static()


class _Point(NamedTuple):
    position: Array
    loss: Array
    by_fold: Array
    objective: Array
    gradient: Array


class _State(NamedTuple):
    candidate: Array
    current: _Point
    best: _Point
    optimizer: Any
    starts: Array | None  # each fold's latest coefficients
    history: Array
    stale: Array  # evaluations since the last gain
    count: Array
    first_status: Array
    first_by_fold: Array


def _objective(
    opened: OpenJob, search: Search, space: Coordinates, trial: nested.Trial
) -> Callable[..., tuple[Array, run.HeldOutLoss]]:
    """What the optimiser lowers, as a function of a position; and beside it the held-out loss."""
    job, names, prepared = opened.job, [name for name, _ in search.sizes], None
    if not job.plan.grouped and set(names).isdisjoint(job.model.prepares_with):
        prepared = Poser(opened.at(dict.fromkeys(names)), job.splits, False).prepared

    def objective(position: Array, starts: Array | None) -> tuple[Array, run.HeldOutLoss]:
        held_out = run.held_out_loss(opened.at(space.settings(position)), prepared, starts)
        loss = mean_and_se(held_out.by_fold[:, None], trial.fold_weights)[0][0]
        if search.optimizer is not None:
            return loss, held_out._replace(mean=loss)
        # The log of the loss has no units, and is in proportion to the log likelihood of the held-out rows.
        prior = divide(sum((space.parts(position)[name] ** 2).sum() for name in search.regularised), trial.prior_sd**2)
        log_loss = jnp.sign(loss) * jnp.log(jnp.where(loss == 0, 1, jnp.abs(loss)))
        return log_loss + prior / opened.design.count, held_out._replace(mean=loss)

    return objective


def _with_gradient(function: Callable[[Array], tuple[Array, Any]], position: Array) -> tuple[Array, Array, Any]:
    """Forward mode holds nothing for a backward pass, so it is the quicker for one number."""
    if position.size == 1:
        value, slope, outcome = jax.jvp(function, (position,), (jnp.ones_like(position),), has_aux=True)
        return value, slope[None], outcome
    (value, outcome), gradient = jax.value_and_grad(function, has_aux=True)(position)
    return value, gradient, outcome


def _clipped_descent_step(update: Array, gradient: Array, first: Array) -> Array:
    """An L-BFGS step that points downhill and is not too long. The `first` has no scale of its own."""
    update = jnp.where((update * gradient).sum() > 0, -update, update)
    longest = jnp.abs(update).max()
    return jnp.where(first, divide(_FIRST_STEP * update, longest), update / jnp.maximum(longest / _LONGEST_STEP, 1))


def tune(job: Job, search: Search) -> Outcome:
    """The best settings, their loss, its status, the loss at each evaluation, and how many there were."""
    opened, dtype = job.open(), job.y.values.dtype
    space = Coordinates(job.model, {name: jnp.zeros(shape, dtype) for name, shape in search.sizes}, search.blocks)

    def descend(trial: nested.Trial) -> tuple[Array, Array, Any]:
        end = _descend(opened._replace(job=job._with(splits=trial.splits)), search, space, trial)
        return end.first_by_fold, end.best.by_fold, (end.best, end.first_status, end.history, end.count)

    plain = nested.Trial.on_all_folds(opened, search.max_updates)
    best, status, history, count = nested.with_chosen_prior(descend, plain) if search.regularised else descend(plain)[2]
    found = jnp.isfinite(best.loss)
    history = history[jnp.minimum(jnp.arange(search.max_updates), count - 1)]
    result = jax.tree.map(lambda a: jnp.where(found, a, jnp.nan), (space.settings(best.position), best.loss))
    return (*result, jnp.where(found, 0, status), history, count), opened.flagged()


def _descend(opened: OpenJob, search: Search, space: Coordinates, trial: nested.Trial) -> _State:
    import optax  # slow to import, and needed only here

    job, model, dtype, by_default = opened.job, opened.job.model, space.origin.dtype, search.optimizer is None
    objective, flagged, low, high = _objective(opened, search, space, trial), opened.flagged(), space.low, space.high
    second = space.flat({name: jnp.log(value / getattr(model, name)) for name, value in search.second_start.items()})
    has_prior = bool(search.regularised) & (trial.prior_sd > 0)
    if search.regularised:
        second *= trial.prior_sd
    # Under a prior the first setting stays at its second start. A prior of sd 0 fixes the factors instead.
    fixed = dict.fromkeys(search.second_start, has_prior) | dict.fromkeys(search.regularised, ~has_prior)
    frozen = space.flat(fixed) > 0
    n_starts = 1 + bool(search.second_start)  # evaluations before the first step
    lbfgs = optax.chain(optax.scale_by_lbfgs(), optax.scale(-1.0))
    optimizer = optax.with_extra_args_support(lbfgs if by_default else search.optimizer)

    def advance(s: _State) -> _State:
        value, gradient, (loss, by_fold, status, coef) = _with_gradient(lambda at: objective(at, s.starts), s.candidate)
        blocked = frozen | ((s.candidate <= low) & (gradient > 0)) | ((s.candidate >= high) & (gradient < 0))
        point = _Point(s.candidate, loss, by_fold, value, jnp.where(blocked, 0, gradient))
        usable, at_start = jnp.isfinite(loss + point.gradient.sum()), s.count < n_starts
        # Only the default backtracks. Under the prior it takes the second start, even though its loss is higher.
        may_climb = jnp.where(at_start, has_prior, not by_default)
        # Logarithms cannot be compared across 0, which a loss of the user's may pass.
        same_sign = jnp.sign(loss) == jnp.sign(s.current.loss)
        fall = jnp.where(same_sign, s.current.objective - value, jnp.sign(s.current.loss - loss))
        accepted = usable & (may_climb | ~(fall < 0))
        gain = fall if by_default else divide(s.best.loss - loss, jnp.abs(loss))
        current = select(accepted, point, s.current)
        update, state = optimizer.update(
            current.gradient,
            s.optimizer,
            current.position,
            value=current.objective,
            grad=current.gradient,
            value_fn=lambda position: objective(position, s.starts)[0],
        )
        update = _clipped_descent_step(update, current.gradient, at_start) if by_default else update
        steps_on = (s.count >= n_starts - 1) & (accepted | (s.count == n_starts - 1))
        candidate = current.position + jnp.where(steps_on, update, (s.candidate - current.position) / _BACKTRACKING)
        return _State(
            candidate=jnp.clip(jnp.where(s.count < n_starts - 1, second, candidate), low, high),
            current=current,
            best=select(loss < s.best.loss, point, s.best),
            optimizer=select(steps_on, state, s.optimizer),
            starts=select(usable, coef, s.starts),
            history=s.history.at[s.count].set(loss),
            stale=jnp.where((usable & (gain > _STALE_GAIN)) | at_start, 0, s.stale + 1),
            count=s.count + 1,
            first_status=jnp.where(s.count == 0, status.max(), s.first_status),
            first_by_fold=jnp.where(s.count == 0, by_fold, s.first_by_fold),
        )

    def unfinished(s: _State) -> Array:
        moving = (s.candidate != s.current.position).any() & jnp.isfinite(s.best.loss)
        going = (s.count < n_starts) | (moving & (s.stale < (_PATIENCE if by_default else _PATIENCE_OF_OWN_OPTIMIZER)))
        return (s.count == 0) | (~flagged & going & (s.count < trial.max_updates))

    unknown, by_fold = jnp.array(jnp.inf, dtype), jnp.full_like(trial.fold_weights, jnp.inf)
    nowhere = _Point(space.origin, unknown, by_fold, unknown, space.origin)
    warm = model.iterates(job.plan.sizes) and not job.plan.several_targets and not job.plan.grouped
    start = _State(
        candidate=jnp.clip(space.origin, low, high),
        current=nowhere,
        best=nowhere,
        optimizer=optimizer.init(space.origin),
        starts=jnp.zeros((job.plan.sizes.sets, 1, job.plan.sizes.p), dtype) if warm else None,
        history=jnp.zeros(search.max_updates, dtype),
        stale=0,
        count=0,
        first_status=np.int8(0),
        first_by_fold=by_fold,
    )
    return lax.while_loop(unfinished, advance, start)
