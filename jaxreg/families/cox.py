"""Cox's partial likelihood, as cumulative sums over rows in order of falling time."""

from collections.abc import Iterator
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.failure import Fault
from jaxreg.core.flow import if_any
from jaxreg.core.lanes import take_columns
from jaxreg.core.linalg import contract, divide, inner, inverse_order, running_sum
from jaxreg.core.tree import Array, Node, index, namespace, static
from jaxreg.data.convert import per_row
from jaxreg.data.survival import Survival
from jaxreg.families.base import SURVIVAL_IS_FOR_COX, Curvature, Family, Response


class RiskSets(Node):
    """Rows sorted by falling time, with events after the rows censored at the same time."""

    order: Array
    rank: Array  # the inverse of `order`
    time: Array
    event: Array
    first: Array  # the first and last position of each row's run of equal time and event
    last: Array
    tied: Array  # whether any events share a time

    @classmethod
    def of(cls, y: Survival) -> "RiskSets":
        order = jnp.lexsort((y.event, -y.time))
        time, event, position = y.time[order], y.event[order], jnp.arange(len(order))
        changes = (time[1:] != time[:-1]) | (event[1:] != event[:-1])
        first = lax.cummax(jnp.where(jnp.append(True, changes), position, 0))
        last = lax.cummin(jnp.where(jnp.append(changes, True), position, len(order)), reverse=True)
        return cls(order, inverse_order(order), time, event, first, last, ((first != last) & (event > 0)).any())

    def sort(self, values: Array) -> Array:
        return take_columns(values, self.order)

    def unsort(self, values: Array) -> Array:
        return take_columns(values, self.rank)

    def tied_sum(self, values: Array) -> Array:
        return take_columns(jnp.zeros_like(values).at[..., self.first].add(values), self.first)

    def at_risk(self, values: Array, removed: Array | None) -> Array:
        """Sum over each event's risk set, less the share `removed` of its tied events."""
        running = running_sum(values)

        def with_ties() -> Array:
            through = take_columns(running, self.last)
            if removed is None:
                return through
            return through - removed * (through - take_columns(running - values, self.first))

        return if_any(self.tied, with_ties, lambda: running)

    def exposure(self, values: Array, removed: Array | None) -> Array:
        """The transpose of `at_risk`: sum over the events that each row was at risk for."""
        ahead = running_sum(values, reverse=True)

        def with_ties() -> Array:
            return take_columns(ahead, self.first) - (0 if removed is None else self.tied_sum(removed * values))

        return if_any(self.tied, with_ties, lambda: ahead)


class WeightedRiskSets(RiskSets):
    """With what follows from the weights alone, in sorted order."""

    weights: Array
    deaths: Array  # each row's weight as an event
    tied_weight: Array  # of the events at its time
    removed: Array | None  # Efron's share of those


class CoxCurvature(Curvature):
    """The exact Hessian: `diagonal`, less the outer products of each risk set's shares."""

    sets: RiskSets
    risk: Array
    inverse_total: Array
    deaths: Array
    removed: Array | None

    def __call__(self, direction: Array) -> Array:
        average = self.sets.at_risk(self.risk * self.sets.sort(direction), self.removed) * self.inverse_total
        shared = self.risk * self.sets.exposure(self.deaths * self.inverse_total * average, self.removed)
        return self.diagonal * direction - self.sets.unsort(shared)

    def of_lanes(self, lanes: Any) -> Self:
        names = ("diagonal", "risk", "inverse_total", "deaths", "removed")
        return self._with(**{name: index(getattr(self, name), lanes) for name in names})

    def gram(self, columns: Array) -> Array:
        weight = jnp.sqrt(self.deaths) * self.inverse_total
        means = self.sets.at_risk(self.risk * self.sets.sort(columns), self.removed) * weight
        return super().gram(columns) - contract("in,jn->ij", means, means)


class Cox(Family):
    """Cox's negative log partial likelihood, with `"efron"` or `"breslow"` ties. y is a `jr.Survival`.

    Under weights, Efron's rule gives tied events their mean weight, as R's `coxph` does.

    >>> time = np.random.default_rng(0).exponential(np.exp(-X[:, 0]))
    >>> model = jr.Lasso(0.1, family=jr.families.Cox(ties="breslow"))
    >>> fit = jr.fit(model, X, jr.Survival(time, time < 2))
    >>> fit.survival(X[:3], [0.5, 1.0]).shape
    (3, 2)
    """

    ties: str = static(default="efron")

    shift_invariant = True
    separable = False
    losses = ("deviance", "concordance")

    def __post_init__(self) -> None:
        if self.ties not in ("efron", "breslow"):
            raise ValueError(f'ties must be "efron" or "breslow", not {self.ties!r}')

    def read(self, y: Any, n: int) -> Response:
        if not isinstance(y, Survival):
            raise TypeError(SURVIVAL_IS_FOR_COX)
        checked = y._with(time=per_row(y.time, "y.time", n), event=per_row(y.event, "y.event", n))
        return Response(checked, [], in_days=y.in_days)

    def values(self, y: Survival) -> Array:
        return y.time

    def with_values(self, y: Survival, values: Array) -> Survival:
        return y._with(time=values)

    def fill_deleted(self, y: Survival, live: Array) -> Survival:
        """A deleted row is censored, so that it ties with no event."""
        return y._with(event=namespace(y.event, live).where(live, y.event, 0))

    def example(self, n: int) -> Survival:
        return Survival(np.random.RandomState(0).exponential(size=n), super().example(n))

    def held_out_loss(self, y: Survival, eta: Array, test_weights: Array, train_weights: Any) -> Array:
        """That of all rows less that of the training rows, as in Verweij and van Houwelingen (1993)."""
        weights = jnp.stack([jnp.maximum(train_weights, test_weights), train_weights])[:, None]
        both, train = self.total(self.arrange(y, weights), eta, weights)
        return both - train

    def faults(self, y: Survival) -> Iterator[Fault]:
        yield Fault((y.event != 0) & (y.event != 1), "y.event must be 0 or 1, or boolean", ("row",))

    def arrange(self, y: Survival, weights: Array) -> WeightedRiskSets:
        sets = RiskSets.of(y)
        weights = sets.sort(weights)
        deaths = weights * sets.event
        tied_weight, removed = sets.tied_sum(deaths), None
        if self.ties == "efron":
            counted = (deaths > 0).astype(weights.dtype)
            before = running_sum(counted) - counted
            share = divide(counted, sets.tied_sum(counted))
            deaths, removed = tied_weight * share, (before - take_columns(before, sets.first)) * share
        return WeightedRiskSets(**vars(sets), weights=weights, deaths=deaths, tied_weight=tied_weight, removed=removed)

    def has_solution(self, y: WeightedRiskSets, weights: Array) -> Array:
        return inner(y.weights, y.event) > 0

    def total(self, y: WeightedRiskSets, eta: Array, weights: Array) -> Array:
        eta, risk = _sorted_risk(y, eta, weights)
        relative = divide(y.at_risk(risk, y.removed), y.tied_weight)  # against the saturated model
        return inner(y.deaths, jnp.log(jnp.where(y.deaths > 0, relative, 1))) - inner(y.weights * y.event, eta)

    def derivatives(self, y: WeightedRiskSets, eta: Array, weights: Array) -> tuple[Array, Curvature]:
        risk = _sorted_risk(y, eta, weights)[1]
        inverse_total = (y.deaths > 0) / jnp.where(y.deaths > 0, y.at_risk(risk, y.removed), 1)
        expected = y.unsort(risk * y.exposure(y.deaths * inverse_total, y.removed))
        curvature = CoxCurvature(expected, y, risk, inverse_total, y.deaths, y.removed)
        return expected - weights * y.unsort(y.event), curvature

    def baseline_hazard(self, y: WeightedRiskSets, eta: Array, weights: Array) -> dict[str, Array]:
        """Each row's time, rising, and there the log of the cumulative hazard of a row with `eta` 0."""
        jumps = divide(y.deaths, y.at_risk(_sorted_risk(y, eta, weights)[1], y.removed))
        return {
            "_times": y.time[::-1],
            "_log_hazard": jnp.log(jnp.cumsum(jumps[..., ::-1], -1)) - _middle(eta, weights),
        }

    def log_likelihood(self, y: RiskSets, deviance: Array, weights: Array, count: Array) -> Array:
        deaths = y.sort(weights) * y.event
        return -deviance / 2 - (deaths * jnp.log(jnp.where(deaths > 0, y.tied_sum(deaths), 1))).sum()

    def sample_size(self, y: RiskSets, weights: Array, count: Array) -> Array:
        return (y.event * (y.sort(weights) > 0)).sum()


def _sorted_risk(y: WeightedRiskSets, eta: Array, weights: Array) -> tuple[Array, Array]:
    """eta less a constant, and each row's weighted risk."""
    eta = y.sort(jnp.where(weights > 0, eta - _middle(eta, weights), 0))
    return eta, y.weights * jnp.exp(eta)


def _middle(eta: Array, weights: Array) -> Array:
    """The shift that leaves `exp` the most room on both sides."""
    eta = lax.stop_gradient(eta)
    highest = jnp.where(weights > 0, eta, -jnp.inf).max(-1, keepdims=True)
    lowest = jnp.where(weights > 0, eta, jnp.inf).min(-1, keepdims=True)
    return jnp.where(highest >= lowest, (highest + lowest) / 2, 0)
