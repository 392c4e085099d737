"""Cox's partial likelihood."""

from collections.abc import Iterator
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.failure import Fault
from jaxreg.core.lanes import take_columns
from jaxreg.core.linalg import contract, divide, inner, running_sum, safe_sqrt
from jaxreg.core.tree import Array, index, namespace, present, static
from jaxreg.data.convert import per_row
from jaxreg.data.survival import Survival
from jaxreg.families.base import SURVIVAL_IS_FOR_COX, Curvature, Family, Response
from jaxreg.families.risk_sets import RankedSurvival, RiskSets


class WeightedRiskSets(RiskSets):
    """With what follows from the weights alone, in sorted order."""

    time: Array
    weights: Array
    deaths: Array  # each row's weight as an event
    tied_weight: Array  # of the events at its time
    efron_fraction: Array | None  # of the tied events, that each leaves out of its risk set


class CoxCurvature(Curvature):
    """The exact Hessian: `diagonal`, less the outer products of each risk set's shares."""

    sets: WeightedRiskSets
    risk: Array
    inverse_total: Array
    deaths: Array
    efron_fraction: Array | None

    def __call__(self, direction: Array) -> Array:
        average = self.sets.at_risk(self.risk * self.sets.sort(direction), self.efron_fraction) * self.inverse_total
        shared = self.risk * self.sets.over_events(self.deaths * self.inverse_total * average, self.efron_fraction)
        return self.diagonal * direction - self.sets.unsort(shared)

    def of_lanes(self, lanes: Any) -> Self:
        names = ("diagonal", "risk", "inverse_total", "deaths", "efron_fraction")
        return self._with(**{name: index(getattr(self, name), lanes) for name in names})

    def gram(self, columns: Array) -> Array:
        weight = safe_sqrt(self.deaths) * self.inverse_total
        means = self.sets.at_risk(self.risk * self.sets.sort(columns), self.efron_fraction) * weight
        return super().gram(columns) - contract("in,jn->ij", means, means)

    def scores(self, columns: Array, gradient: Array) -> Array:
        """Score residuals, in which each row is measured from the mean of each risk set that it is in."""
        sets = self.sets
        means = sets.at_risk(self.risk * sets.sort(columns), self.efron_fraction) * self.inverse_total * self.deaths
        at_own_event = sets.tied_sum(means) * divide(sets.weights * sets.event, sets.tied_weight)
        while_at_risk = self.risk * sets.over_events(means * self.inverse_total, self.efron_fraction)
        return super().scores(columns, gradient) + sets.unsort(at_own_event - while_at_risk)


class Cox(Family):
    """Cox's negative log partial likelihood. y is a `jr.Survival`.

    Under weights, Efron's rule gives tied events their mean weight, as R's `coxph` does.

    Args:
        ties: The rule for tied events: "efron" or "breslow".

    References:
        Cox (1972), "Regression models and life-tables".

    Examples:
        >>> time = np.random.default_rng(0).exponential(np.exp(-X[:, 0]))
        >>> model = jr.Lasso(0.1, family=jr.families.Cox(ties="breslow"))
        >>> fit = jr.fit(model, X, jr.Survival(time, time < 2))
        >>> fit.survival(X[:3], [0.5, 1.0]).shape
        (3, 2)
    """

    ties: str = static(default="efron")

    shift_invariant = True
    separable = False
    known_dispersion = True
    residual_kinds = ("martingale", "deviance")
    losses = ("deviance", "concordance")

    def __post_init__(self) -> None:
        if self.ties not in ("efron", "breslow"):
            raise ValueError(f'ties must be "efron" or "breslow", not {self.ties!r}')

    def read(self, y: Any, n: int, classes: tuple[Any, ...] | None = None) -> Response:
        if not isinstance(y, Survival):
            raise TypeError(SURVIVAL_IS_FOR_COX)
        for name in ("time", "event", "start", "strata"):
            if (values := getattr(y, name)) is not None:
                per_row(values, f"y.{name}", n)
        return Response(RankedSurvival.of(y), [], in_days=y.in_days, strata=y.levels)

    def values(self, y: Survival) -> Array:
        return y.time

    def with_values(self, y: Survival, values: Array) -> Survival:
        return y._with(time=values)

    def prepare(self, y: RankedSurvival, live: Array) -> RankedSurvival:
        """A deleted row is censored, so that it ties with no event."""
        y = y._with(event=namespace(y.event, live).where(live, y.event, 0))
        return y._with(sets=RiskSets.of(y))

    def example(self, n: int) -> Survival:
        return Survival(np.random.RandomState(0).exponential(size=n), super().example(n))

    def held_out_loss(self, y: RankedSurvival, eta: Array, test_weights: Array, train_weights: Any) -> Array:
        """That of all rows less that of the training rows, as in `cv.glmnet`."""
        weights = jnp.stack([jnp.maximum(train_weights, test_weights), train_weights])[:, None]
        both, train = self.total(self.arrange(y, weights), eta, weights)
        return both - train

    def faults(self, y: RankedSurvival) -> Iterator[Fault]:
        yield Fault((y.event != 0) & (y.event != 1), "y.event must be 0 or 1, or boolean", ("row",))
        if y.ranks is not None:
            yield Fault(y.start != y.start, "y.start has NaN or a missing value", ("row",))
            message = "y.start must come before y.time; drop the row or give it weight 0"
            yield Fault(y.ranks[:, 1] >= y.ranks[:, 0], message, ("row",))

    def arrange(self, y: RankedSurvival, weights: Array) -> WeightedRiskSets:
        sets = present(y.sets)
        weights = sets.sort_weights(weights)
        deaths = weights * sets.event
        tied_weight, efron_fraction = sets.tied_sum(deaths), None
        if self.ties == "efron":
            counted = (deaths > 0).astype(weights.dtype)
            before = running_sum(counted) - counted
            share = divide(counted, sets.tied_sum(counted))
            deaths, efron_fraction = tied_weight * share, (before - take_columns(before, sets.first)) * share
        own: dict[str, Any] = {
            "weights": weights,
            "deaths": deaths,
            "tied_weight": tied_weight,
            "efron_fraction": efron_fraction,
        }
        return WeightedRiskSets(**vars(sets), time=sets.sort(y.time), **own)

    def has_solution(self, y: WeightedRiskSets, weights: Array) -> Array:
        return inner(y.weights, y.event) > 0

    def total(self, y: WeightedRiskSets, eta: Array, weights: Array) -> Array:
        eta, risk = _sorted_risk(y, eta, weights)
        relative = divide(y.at_risk(risk, y.efron_fraction), y.tied_weight)  # against the saturated model
        return inner(y.deaths, jnp.log(jnp.where(y.deaths > 0, relative, 1))) - inner(y.weights * y.event, eta)

    def derivatives(self, y: WeightedRiskSets, eta: Array, weights: Array) -> tuple[Array, Curvature]:
        risk = _sorted_risk(y, eta, weights)[1]
        inverse_total = (y.deaths > 0) / jnp.where(y.deaths > 0, y.at_risk(risk, y.efron_fraction), 1)
        expected = y.unsort(risk * y.over_events(y.deaths * inverse_total, y.efron_fraction))
        curvature = CoxCurvature(expected, y, risk, inverse_total, y.deaths, y.efron_fraction)
        return expected - weights * y.unsort(y.event), curvature

    def baseline_hazard(self, y: WeightedRiskSets, eta: Array, weights: Array) -> dict[str, Any]:
        """Events by rising stratum and time, and at each the log cumulative hazard of a row with `eta` 0."""
        jumps = divide(y.deaths, y.at_risk(_sorted_risk(y, eta, weights)[1], y.efron_fraction))
        hazard = y.running_sum(jumps, reverse=True)
        log_hazard = jnp.where(hazard > 0, jnp.log(jnp.where(hazard > 0, hazard, 1)), -jnp.inf) - _middle(eta, weights)
        # An entry that is no event repeats the event before it. Any before the first event get stratum -1.
        size = len(y.order)
        event = lax.cummin(jnp.where(y.event > 0, jnp.arange(size), size), reverse=True)[::-1]
        strata = jnp.zeros(size, np.int32) if y.strata is None else y.strata.astype(np.int32)
        return {
            "_times": jnp.append(y.time, 0)[event],
            "_strata": jnp.append(strata, np.int32(-1))[event],
            "_log_hazard": take_columns(log_hazard, jnp.minimum(event, size - 1)),
        }

    def residuals(self, kind: str, y: WeightedRiskSets, eta: Array, weights: Array) -> Array:
        """As R's, they are not multiplied by the weights. The baseline hazard is that of these same rows."""
        event, martingale = y.unsort(y.event), divide(-self.derivatives(y, eta, weights)[0], weights)
        if kind == "martingale":
            return martingale
        log_expected = jnp.log(jnp.where(event > 0, event - martingale, 1))
        return jnp.sign(martingale) * safe_sqrt(-2 * (martingale + log_expected))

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
