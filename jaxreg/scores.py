"""Held-out losses. Each takes one fold's linear predictors `(B, m)`, or `(outputs, B, m)`, and returns `(B,)`."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.linalg import divide
from jaxreg.core.programs import compiled, fetched
from jaxreg.core.tree import Array, Numeric
from jaxreg.data.dataset import Dataset
from jaxreg.data.training import response_at
from jaxreg.families import Family
from jaxreg.families.cox import RiskSets

_PROBE_SPREAD = 20.0  # the log of the largest prediction at which a loss is probed


class HeldOut(NamedTuple):
    """One fold's test rows."""

    family: Family
    all_y: Any  # of all rows, less `y_origin`
    y_origin: Array
    rows: Array | None
    weights: Array  # of the test rows
    train_weights: Array | None = None  # of all rows, for a family that is not separable

    @property
    def y(self) -> Any:
        """For a family that is a sum over rows."""
        return self.family.arrange(response_at(self.all_y, self.rows), self.weights)

    def average(self, values: Array) -> Array:
        return divide(jnp.where(self.weights > 0, self.weights * values, 0).sum(-1), self.weights.sum())

    def total(self, values: Array) -> Array:
        """The `average`, summed over any outputs."""
        return self.average(values).sum(tuple(range(values.ndim - 2)))

    def everywhere(self, values: Array, fill: Numeric = 0) -> Array:
        """Values of the test rows, placed among all rows."""
        if self.rows is None:
            return values
        n = len(self.all_y)
        return (jnp.zeros((*values.shape[:-1], n), values.dtype) + fill).at[..., self.rows].set(values, mode="drop")


class Score(NamedTuple):
    function: Callable[..., Array]
    smooth: bool = True
    pairs: Callable[[HeldOut], Array] | None = None  # the weight of the pairs that it compares
    all_rows: bool = False  # it needs predictions at the training rows too
    own: Callable[..., Array] | None = None  # the caller's loss, which `function` takes first

    def __call__(self, held: HeldOut, eta: Array) -> Array:
        return self.function(held, eta) if self.own is None else self.function(self.own, held, eta)

    @property
    def name(self) -> str:
        if self.own is not None:
            return getattr(self.own, "__name__", "loss").strip("<>")
        return next(name for name, score in _BY_NAME.items() if score.function is self.function)

    @property
    def is_squared_error(self) -> bool:
        """For the Gaussian family."""
        return self.function in (_deviance, _squared_error)


def _deviance(held: HeldOut, eta: Array) -> Array:
    y, weights = (held.y, held.weights) if held.family.separable else (held.all_y, held.everywhere(held.weights))
    return 2 * divide(held.family.held_out_loss(y, eta, weights, held.train_weights)[:, 0], held.weights.sum())


def _squared_error(held: HeldOut, eta: Array) -> Array:
    return held.total((held.y - held.family.mean(eta)) ** 2)


def _absolute_error(held: HeldOut, eta: Array) -> Array:
    return held.total(jnp.abs(held.y - held.family.mean(eta)))


def _misclassification(held: HeldOut, eta: Array) -> Array:
    return held.total(held.family.misclassified(held.y, eta))


def _ranks(values: Array) -> Array:
    return jnp.searchsorted(jnp.sort(values), values, method="scan")


def _lead(ranks: Array, mass_by_rank: Array) -> Array:
    """The mass ranked below each of `ranks`, less the mass ranked above."""
    through = jnp.cumsum(mass_by_rank)
    return (2 * through - mass_by_rank - through[-1])[ranks]


def _class_pairs(held: HeldOut) -> Array:
    return (held.weights * held.y).sum() * (held.weights * (1 - held.y)).sum()


def _auc(held: HeldOut, eta: Array) -> Array:
    def lead(eta: Array) -> Array:
        ranks = _ranks(eta)
        negatives = jnp.zeros_like(eta).at[ranks].add(held.weights * (1 - held.y))
        return (held.weights * held.y * _lead(ranks, negatives)).sum()

    return (1 - divide(jax.vmap(lead)(eta), _class_pairs(held))) / 2


def _risk_sets(held: HeldOut) -> RiskSets:
    """Of the test rows. In strata, each row gets a start before all times, so that it leaves with its stratum."""
    y = response_at(held.all_y._with(sets=None), held.rows)
    if y.strata is not None and y.ranks is None:
        y = y._with(ranks=jnp.stack([y.time, jnp.full_like(y.time, -jnp.inf)], -1))
    return RiskSets.of(y)


def _survival_pairs(held: HeldOut) -> Array:
    sets = _risk_sets(held)
    weights = sets.sort_weights(held.weights)
    return (weights * sets.event * (sets.running_sum(weights) - weights)[sets.first]).sum()


def _concordance(held: HeldOut, eta: Array) -> Array:
    """Harrell's C in time m^1.5: rows meet their own block directly, and earlier blocks through a histogram."""
    sets = _risk_sets(held)
    m, weights = len(sets.order), sets.sort_weights(held.weights)
    size = int(np.sqrt(m)) + 1
    earlier = np.tri(size, k=-1, dtype=bool)

    def lead(ranks: Array, order: Array) -> Array:
        def add_block(seen: Array, block: tuple[Array, ...]) -> tuple[Array, Array]:
            rank, weight, event = block
            within = (jnp.sign(rank[:, None] - rank) * earlier * weight).sum(-1)
            return jnp.asarray(seen).at[rank].add(weight), (weight * event * (_lead(rank, seen) + within)).sum()

        blocks = [jnp.pad(a[order], (0, -m % size)).reshape(-1, size) for a in (ranks, weights, sets.event)]
        return lax.scan(cast(Any, add_block), jnp.zeros(sets.n, eta.dtype), tuple(blocks))[1].sum()

    # Events at one time are not comparable. Taken in both orders, their pairs cancel.
    orders = jnp.stack([jnp.arange(m), sets.first + sets.last - jnp.arange(m)])
    total = jax.vmap(lambda eta: jax.vmap(lead, (None, 0))(sets.sort(_ranks(eta)), orders).mean())(eta)
    return (1 - divide(total, _survival_pairs(held))) / 2


def _custom(function: Callable[..., Array], held: HeldOut, eta: Array) -> Array:
    y = held.family.with_values(held.all_y, held.family.values(held.all_y) + held.y_origin.sum(0))
    weights = held.everywhere(held.weights)

    def of_point(prediction: Array) -> Array:
        try:
            prediction = held.everywhere(prediction, held.average(prediction)[..., None]).T
            value = jnp.asarray(function(y, prediction, weights), eta.dtype)
        except jax.errors.JAXTypeError as error:
            raise TypeError("loss is compiled, so write it with jax.numpy and mask rows by their weights") from error
        if value.shape:
            raise ValueError(f"loss must return one number; got shape {value.shape}")
        return value

    predictions = jnp.moveaxis(response_scale(held, eta), -2, 0)
    return lax.map(of_point, predictions, batch_size=max(1, min(len(predictions), (1 << 20) // len(weights))))


STEP_LOSS = "loss moves in steps, so it is not smooth and has no useful gradient; use the deviance, or cross_validate"


@jax.custom_jvp
def without_derivative(loss: Array) -> Array:
    """Its gradient would be 0, which looks like an optimum."""
    return loss


@without_derivative.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> Any:
    raise ValueError(STEP_LOSS)


def moves_in_steps(loss: Any, family: Family, n: int) -> bool:
    """A user's own function does if its gradient is 0 at random predictions, both small and large."""
    if not callable(loss):
        return not find_score(loss, family).smooth
    random = np.random.RandomState(0)
    y, weights = family.example(n), np.ones(n)
    probes = random.uniform(size=y.shape), np.sinh(_PROBE_SPREAD * random.uniform(-1, 1, y.shape))
    try:
        with jax.ensure_compile_time_eval():
            y, weights = jax.tree.map(jnp.asarray, (y, weights))
            slope = jax.jit(jax.grad(lambda prediction: 1.0 * jnp.sum(loss(y, prediction, weights))))
            return all(bool((slope(probe) == 0).all()) for probe in probes)
    except jax.errors.JAXTypeError:  # it closes over a traced value, or has a fault that the sweep will report
        return False


def response_scale(held: HeldOut, eta: Array) -> Array:
    return held.family.mean(eta + held.y_origin.sum(0)[..., None, None] * held.family.shifts_with_y)


_BY_NAME = {
    "deviance": Score(_deviance),
    "mse": Score(_squared_error),
    "mae": Score(_absolute_error),
    "misclassification": Score(_misclassification, smooth=False),
    "auc": Score(_auc, smooth=False, pairs=_class_pairs),
    "concordance": Score(_concordance, smooth=False, pairs=_survival_pairs),
}


def find_score(loss: Any, family: Family) -> Score:
    if callable(loss):
        return Score(_custom, own=loss)
    name = "deviance" if loss is None else loss
    if not isinstance(name, str) or name not in _BY_NAME:
        raise ValueError(f"loss must be one of {', '.join(map(repr, _BY_NAME))} or a function; got {loss!r}")
    if name not in family.losses:
        raise ValueError(
            f"loss={name!r} does not suit the {family!r} family; use {' or '.join(map(repr, family.losses))}"
        )
    return _BY_NAME[name]._replace(all_rows=name == "deviance" and not family.separable)


def has_pairs(score: Score, family: Family, data: Dataset) -> Array:
    """Whether each fold has a pair of test rows that `score` can compare."""
    return (
        fetched(_pair_weights(score.pairs, family, data.y, data.y_origin, data.splits.test_rows, data.test_weights)) > 0
    )


@compiled
def _pair_weights(pairs: Any, family: Family, y: Any, origin: Array, rows: Array | None, weights: Array) -> Array:
    return jax.vmap(lambda rows, weights: pairs(HeldOut(family, y, origin, rows, weights)))(rows, weights)
