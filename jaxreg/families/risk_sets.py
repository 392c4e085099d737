"""Sums over the rows that are at risk at each event, as running sums in order of falling time.

A row with a start time counts twice in that order: at its own time, and with the opposite sign at its start.
"""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.flow import if_any_on_cpu
from jaxreg.core.lanes import take_columns
from jaxreg.core.linalg import inverse_order, running_sum, running_sum_within
from jaxreg.core.tree import Array, Node, index, namespace, static
from jaxreg.data.survival import Survival

_EXACT_PARTS = 2


class RiskSets(Node):
    """Entries sorted by falling stratum and time, with events after the others of the same time."""

    order: Array
    rank: Array  # the inverse of `order`
    event: Array
    strata: Array | None
    first: Array  # the first and last position of each entry's run of equal stratum, time and event
    last: Array
    tied: Array  # whether any events share a time
    known_tied: bool | None = static()  # the same if it is known on the host, so that one case alone is compiled
    n: int = static()  # rows

    @classmethod
    def of(cls, y: RankedSurvival) -> RiskSets:
        entries = y.entries()
        xp = namespace(*entries)
        time, event, strata = entries
        order = xp.lexsort([event, -time] if strata is None else [event, -time, -strata]).astype(np.int32)
        time, event, strata = index(jax.tree.map(xp.asarray, entries), order)
        changes, position = (time[1:] != time[:-1]) | (event[1:] != event[:-1]), np.arange(len(order), dtype=np.int32)
        changes |= strata is not None and strata[1:] != strata[:-1]
        first = _running_max(xp.where(xp.append(True, changes), position, 0))
        last = position[-1] - _running_max(xp.where(xp.append(True, changes[::-1]), position, 0))[::-1]
        tied = xp.asarray(((first != last) & (event > 0)).any())
        return cls(
            order, inverse_order(order), event, strata, first, last, tied, bool(tied) if xp is np else None, len(y)
        )

    @property
    def has_starts(self) -> bool:
        return len(self.order) > self.n

    def sort(self, values: Array) -> Array:
        """From rows to entries."""
        return take_columns(values, self.order % self.n if self.has_starts else self.order)

    def sort_weights(self, weights: Array) -> Array:
        """Negative at a start, where the row leaves the risk set."""
        return self.sort(weights) * jnp.where(self.order < self.n, 1, -1) if self.has_starts else self.sort(weights)

    def unsort(self, values: Array) -> Array:
        """The transpose of `sort`."""
        values = take_columns(values, self.rank)
        return values[..., : self.n] + values[..., self.n :] if self.has_starts else values

    def running_sum(self, values: Array, reverse: bool = False) -> Array:
        return running_sum(values, reverse) if self.strata is None else running_sum_within(values, self.strata, reverse)

    def tied_sum(self, values: Array) -> Array:
        return take_columns(jnp.zeros_like(values).at[..., self.first].add(values), self.first)

    def at_risk(self, values: Array, efron_fraction: Array | None) -> Array:
        """Sum over each event's risk set, less the `efron_fraction` of its tied events."""
        running = _in_exact_parts(self.running_sum, values) if self.has_starts else self.running_sum(values)

        def with_ties() -> Array:
            through = take_columns(running, self.last)
            if efron_fraction is None:
                return through
            return through - efron_fraction * (through - take_columns(running - values, self.first))

        return self._if_tied(with_ties, running)

    def over_events(self, values: Array, efron_fraction: Array | None) -> Array:
        """The transpose of `at_risk`: sum over the events that each row was at risk for."""
        if self.has_starts:
            return self._over_events_since_start(values, efron_fraction)
        ahead = self.running_sum(values, reverse=True)

        def with_ties() -> Array:
            return take_columns(ahead, self.first) - (
                0 if efron_fraction is None else self.tied_sum(efron_fraction * values)
            )

        return self._if_tied(with_ties, ahead)

    def _over_events_since_start(self, values: Array, efron_fraction: Array | None) -> Array:
        """A row's whole sum is at its own time, and its start has 0."""
        start = self.rank[self.order % self.n + self.n]

        def since_start(values: Array) -> Array:
            ahead = self.running_sum(values, reverse=True)
            return take_columns(ahead, self.first) - take_columns(ahead, self.first[start])

        total = _in_exact_parts(since_start, values)
        if efron_fraction is None:
            return total
        return total - jnp.where(self.order < self.n, self.tied_sum(efron_fraction * values), 0)

    def _if_tied(self, with_ties: Callable[[], Array], without: Array) -> Array:
        if self.known_tied is None:
            return if_any_on_cpu(self.tied, with_ties, lambda: without)
        return with_ties() if self.known_tied else without


def _running_max(values: Array) -> Array:
    return np.maximum.accumulate(values) if namespace(values) is np else lax.cummax(jnp.asarray(values))


class RankedSurvival(Survival):
    """With what is best worked out once, on the host if the values are known there."""

    ranks: Array | None = None  # (n, 2), of `time` and `start` among both; rounding would upset their ties
    sets: RiskSets | None = None

    @classmethod
    def of(cls, y: Survival) -> Self:
        ranks = None
        if y.start is not None:
            xp = namespace(y.time, y.start)
            both = xp.stack([y.time, y.start], -1)
            options = {} if xp is np else {"size": both.size}
            ranks = xp.unique(both, return_inverse=True, **options)[1].reshape(both.shape)
        return cls(y.time, y.event)._with(start=y.start, strata=y.strata, ranks=ranks)

    def entries(self) -> tuple[Array, Array, Array | None]:
        """The time, event and stratum of each row, and then of each start. The times serve only to sort."""
        if self.ranks is None:
            return self.time, self.event, self.strata
        xp = namespace(self.ranks, self.event, self.strata)
        strata = None if self.strata is None else xp.tile(self.strata, 2)
        return self.ranks.T.reshape(-1), xp.append(self.event, xp.zeros_like(self.event)), strata


def _in_exact_parts(summation: Callable[[Array], Array], values: Array) -> Array:
    """`summation(values)`, for sums whose terms cancel, as a large row's do when it leaves a risk set.

    The values are split into multiples of powers of 2 that are so large that their sums are exact, and a remainder.
    """
    parts = []
    for _ in range(_EXACT_PARTS):
        fixed = lax.stop_gradient(values)
        size = jnp.abs(fixed).sum(-1, keepdims=True) * jnp.finfo(values.dtype).eps
        unit = jnp.ldexp(jnp.ones_like(size), jnp.frexp(size)[1])
        parts.append(jnp.round(fixed / unit) * unit)
        values = values - parts[-1]
    first, *others = jax.vmap(summation)(jnp.stack([*parts, values]))
    return sum(others, first)
