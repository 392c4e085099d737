"""The loop of `tune`: descend the cross-validation loss in the settings."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
lazy import optax

from jaxreg.core.flow import while_loop
from jaxreg.core.linalg import divide
from jaxreg.core.programs import Mode, compiled, fetched, mode
from jaxreg.core.tree import Array, Node, select, static
from jaxreg.engine import nested, run
from jaxreg.engine.coordinates import Coordinates
from jaxreg.engine.job import Job
from jaxreg.engine.selection import mean_and_se
from jaxreg.models.base import Model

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
    position: jax.Array
    loss: Array
    by_fold: Array
    objective: Array
    gradient: Array


class _State(NamedTuple):
    candidate: jax.Array
    current: _Point
    best: _Point
    optimizer: Any
    starts: Array | None  # each fold's latest coefficients
    history: Array
    stale: Array  # evaluations since the last gain
    n_evaluations: Array
    first_status: Array
    first_by_fold: Array


def _with_gradient(function: Callable[[jax.Array], tuple[Array, Any]], position: jax.Array) -> tuple[Array, Array, Any]:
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


def tune(job: Job, search: Search) -> tuple[Any, ...]:
    """The best settings, their loss, its status, the loss at each evaluation, their count, and the rows in a fold."""
    names = [name for name, _ in search.sizes]

    def descend(trial: nested.Trial) -> tuple[Array, Array, _State]:
        own, prepared = job.with_splits(trial.splits), None
        if not job.plan.is_grouped and set(names).isdisjoint(job.model.prepares_with):
            prepared = own._with(model=job.model._with(**dict.fromkeys(names))).prepare()
        descent = _Descent(own, search, trial, prepared)
        end = fetched(while_loop(_Descent.fraction_done, _Descent.advance, descent, descent.start()))
        return end.first_by_fold, end.best.by_fold, end

    plain = nested.Trial.on_all_folds(job.data, search.max_updates)
    end = nested.with_chosen_prior(descend, plain) if search.regularised else descend(plain)[2]
    return *fetched(_best(job.model, search, end)), job.data.splits.used()


def _coordinates(model: Model, search: Search, dtype: Any) -> Coordinates:
    return Coordinates(model, {name: jnp.zeros(shape, dtype) for name, shape in search.sizes}, search.blocks)


@compiled
def _best(model: Model, search: Search, end: _State) -> tuple[Any, ...]:
    found = jnp.isfinite(end.best.loss)
    settings = _coordinates(model, search, end.history.dtype).settings(end.best.position)
    history = end.history[jnp.minimum(jnp.arange(search.max_updates), end.n_evaluations - 1)]
    settings, loss = jax.tree.map(lambda a: jnp.where(found, a, jnp.nan), (settings, end.best.loss))
    return settings, loss, jnp.where(found, 0, end.first_status), history, end.n_evaluations


class _Descent(Node):
    """One run of the optimiser."""

    job: Job
    search: Search
    trial: nested.Trial
    prepared: Any  # None if it depends on the settings

    @property
    def space(self) -> Coordinates:
        return _coordinates(self.job.model, self.search, self.trial.prior_sd.dtype)

    @property
    def optimizer(self) -> Any:
        return optax.with_extra_args_support(
            self.search.optimizer or optax.chain(optax.scale_by_lbfgs(), optax.scale(-1.0))
        )

    @property
    def n_starts(self) -> int:
        """The evaluations before the first step."""
        return 1 + bool(self.search.second_start)

    def objective(self, position: jax.Array, starts: Array | None) -> tuple[Array, run.HeldOutLoss]:
        """What the optimiser lowers, and beside it the held-out loss."""
        space, search = self.space, self.search
        with mode(Mode.TRANSFORM):
            job = self.job._with(model=self.job.model._with(**space.settings(position)))
            held_out = run.held_out_loss(job, self.prepared, starts)
        loss = mean_and_se(held_out.by_fold[:, None], self.trial.fold_weights)[0][0]
        if search.optimizer is not None:
            return loss, held_out._replace(mean=loss)
        # The log of the loss has no units, and is in proportion to the log likelihood of the held-out rows.
        squares = sum((space.parts(position)[name] ** 2).sum() for name in search.regularised)
        log_loss = jnp.sign(loss) * jnp.log(jnp.where(loss == 0, 1, jnp.abs(loss)))
        return log_loss + divide(squares, self.trial.prior_sd**2) / job.data.count, held_out._replace(mean=loss)

    @compiled
    def start(self) -> _State:
        job, space, by_fold = self.job, self.space, jnp.full_like(self.trial.fold_weights, jnp.inf)
        unknown, dtype = by_fold[0], by_fold.dtype
        nowhere = _Point(space.origin, unknown, by_fold, unknown, space.origin)
        warm = job.model.takes_start and job.model.iterates(job.plan) and not (job.has_targets or job.plan.is_grouped)
        return _State(
            candidate=jnp.clip(space.origin, space.low, space.high),
            current=nowhere,
            best=nowhere,
            optimizer=self.optimizer.init(space.origin),
            starts=jnp.zeros((job.plan.sets, 1, job.plan.p, *job.data.y_origin.shape[1:]), dtype) if warm else None,
            history=jnp.zeros(self.search.max_updates, dtype),
            stale=np.array(0, np.int32),
            n_evaluations=np.array(0, np.int32),
            first_status=np.array(0, np.int8),
            first_by_fold=by_fold,
        )

    def fraction_done(self, s: _State) -> Array:
        moving = (s.candidate != s.current.position).any() & jnp.isfinite(s.best.loss)
        patience = _PATIENCE if self.search.optimizer is None else _PATIENCE_OF_OWN_OPTIMIZER
        going = (s.n_evaluations < self.n_starts) | (moving & (s.stale < patience))
        going &= (s.n_evaluations < self.trial.max_updates) & ~self.job.data.status.any()
        return jnp.where((s.n_evaluations == 0) | going, s.n_evaluations / (self.trial.max_updates + 1), 1)

    def advance(self, s: _State) -> _State:
        """Evaluate the candidate, and propose the next."""
        search, space, trial, n_starts = self.search, self.space, self.trial, self.n_starts
        by_default, low, high = search.optimizer is None, space.low, space.high
        ratios = {name: value / getattr(self.job.model, name) for name, value in search.second_start.items()}
        second = space.flat(jax.tree.map(jnp.log, ratios)) * (trial.prior_sd if search.regularised else 1)
        has_prior = bool(search.regularised) & (trial.prior_sd > 0)
        # Under a prior the first setting stays at its second start. A prior of sd 0 fixes the factors instead.
        fixed = space.flat(
            dict.fromkeys(search.second_start, has_prior) | dict.fromkeys(search.regularised, ~has_prior)
        )

        value, gradient, (loss, by_fold, status, coef) = _with_gradient(
            lambda at: self.objective(at, s.starts), s.candidate
        )
        blocked = (fixed > 0) | ((s.candidate <= low) & (gradient > 0)) | ((s.candidate >= high) & (gradient < 0))
        point = _Point(s.candidate, loss, by_fold, value, jnp.where(blocked, 0, gradient))
        usable, at_start = jnp.isfinite(loss + point.gradient.sum()), s.n_evaluations < n_starts
        # Only the default backtracks. Under the prior it takes the second start, even though its loss is higher.
        may_climb = jnp.where(at_start, has_prior, not by_default)
        # Logarithms cannot be compared across 0, which a loss of the user's may pass.
        same_sign = jnp.sign(loss) == jnp.sign(s.current.loss)
        fall = jnp.where(same_sign, s.current.objective - value, jnp.sign(s.current.loss - loss))
        accepted = usable & (may_climb | ~(fall < 0))
        gain = fall if by_default else divide(s.best.loss - loss, jnp.abs(loss))
        current = select(accepted, point, s.current)
        update, state = self.optimizer.update(
            current.gradient,
            s.optimizer,
            current.position,
            value=current.objective,
            grad=current.gradient,
            value_fn=lambda position: self.objective(position, s.starts)[0],
        )
        update = _clipped_descent_step(update, current.gradient, at_start) if by_default else update
        steps_on = (s.n_evaluations >= n_starts - 1) & (accepted | (s.n_evaluations == n_starts - 1))
        candidate = current.position + jnp.where(steps_on, update, (s.candidate - current.position) / _BACKTRACKING)
        return _State(
            candidate=jnp.clip(jnp.where(s.n_evaluations < n_starts - 1, second, candidate), low, high),
            current=current,
            best=select(loss < s.best.loss, point, s.best),
            optimizer=select(steps_on, state, s.optimizer),
            starts=select(usable, coef, s.starts),
            history=jnp.asarray(s.history).at[s.n_evaluations].set(loss),
            stale=jnp.where((usable & (gain > _STALE_GAIN)) | at_start, 0, s.stale + 1),
            n_evaluations=s.n_evaluations + 1,
            first_status=jnp.where(s.n_evaluations == 0, status.max(), s.first_status),
            first_by_fold=jnp.where(s.n_evaluations == 0, by_fold, s.first_by_fold),
        )
