"""The fused lasso, as a regression and for a signal."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.boundary import Boundary
from jaxreg.core.failure import Fault, any_fault, nan_where, not_finite, raise_first
from jaxreg.core.linalg import divide, largest
from jaxreg.core.programs import compiled, frozen
from jaxreg.core.roots import tangent_of
from jaxreg.core.tree import Array, Converted
from jaxreg.data.centring import centre_in_program, centre_on_host
from jaxreg.data.columns import Scaling
from jaxreg.data.convert import as_array, data_type
from jaxreg.models.base import Range, option, setting
from jaxreg.models.iterative import BoundProblem
from jaxreg.models.linear import Coefficients
from jaxreg.models.penalised import PenalisedModel
from jaxreg.models.problem import Settings
from jaxreg.penalties.base import soft_threshold
from jaxreg.penalties.fused import Fused, fused_sizes
from jaxreg.penalties.taut_string import local_guess, total_variation_prox
from jaxreg.results.linear import LinearFit
from jaxreg.solvers.implicit import implicit_diff
from jaxreg.solvers.path import SolverResult, meet_bound


class FusedLasso(PenalisedModel[LinearFit]):
    """Minimise `mean weighted loss + lam * (l1_ratio * sum(abs(b)) + (1 - l1_ratio) * sum(abs(diff(b))))`.

    The columns must be in their natural order. Fused neighbours are exactly equal.

    Args:
        lam: The strength of the penalty, at least 0. Leave it out for a verb that sweeps it.
        family: The loss: a name such as "binomial", or one of `jr.families`.
        intercept: Whether to fit an intercept, which is never penalised.
        standardize: Whether b refers to columns that are scaled to unit sd. Results are always in your own units.
        l1_ratio: The share of the first term, from 0 to 1.
        bound: In place of `lam`, a pair of limits on the two sums.

    References:
        Tibshirani, Saunders, Rosset, Zhu and Knight (2005), "Sparsity and smoothness via the fused lasso".

    Examples:
        >>> fit = jr.fit(jr.FusedLasso(0.05), X, X[:, 2:6].sum(1))
        >>> len(set(fit.coef[2:6])), float(fit.coef[-1]), int(fit.df)
        (1, 0.0, 1)
    """

    l1_ratio: Converted[Array] = setting(default=0.5, high=1.0)
    bound: Converted[Array | None] = setting(per="position", finite=False)
    standardize: bool = option(default=False)

    alternatives = ("bound",)
    penalty_type = Fused
    selects_columns = True

    @property
    def size_limit(self) -> Array | None:
        return self.bound

    def check(self, n: int, p: int) -> None:
        super().check(n, p)
        if self.bound is not None and np.shape(self.bound) != (2,):
            raise ValueError(f"bound must be a pair (s1, s2); got shape {np.shape(self.bound)}")

    def make_penalty(self, scaling: Scaling) -> Fused:
        return Fused(self.lam, self.l1_ratio)

    def bound_problem(self) -> type[BoundProblem]:
        return FusedProblem


def _settings(sparsity: Array, fusion: Array) -> dict[str, Array]:
    return {"lam": sparsity + fusion, "l1_ratio": divide(sparsity, sparsity + fusion)}


class FusedProblem(BoundProblem):
    def search(self, settings: Settings, begin: SolverResult) -> Coefficients:
        """Find both multipliers: for each trial of the second, the first that meets its own bound."""
        bound, top = frozen(self.model.bound), largest(self.null.point.gradient) + jnp.zeros_like(begin.lipschitz)
        top = jnp.where(top > 0, top, 1)

        def with_fusion(fusion: Array, state: tuple[Array, SolverResult]) -> tuple[Array, Array, Any]:
            def with_sparsity(sparsity: Array, begin: SolverResult) -> tuple[Array, Array, SolverResult]:
                solved = self.minimize(begin.point, **_settings(sparsity, fusion))
                return fused_sizes(solved.point.coef)[0], solved.status, solved

            sparsity, solved = meet_bound(with_sparsity, bound[0], top, state[1])
            return fused_sizes(solved.point.coef)[1], solved.status, (sparsity, solved)

        fusion, (sparsity, solved) = meet_bound(with_fusion, bound[1], top, (top, begin))
        return self.coefficients(solved, settings, **_settings(*self._following(solved, sparsity, fusion)))

    def _following(self, solved: SolverResult, *multipliers: Array) -> list[Array]:
        """The multipliers, with the derivatives that keep the binding bounds met."""

        def excess(*multipliers: Array) -> Array:
            penalty = self.penalty({}, **_settings(*multipliers))
            coef = implicit_diff(self.datafit, penalty, solved.point, solved.lipschitz)[0]
            return jnp.stack([size - bound for size, bound in zip(fused_sizes(coef), self.model.bound)])

        binds = jnp.stack(multipliers) > 0
        value, slope = jax.linearize(excess, *multipliers)
        one, zero = jnp.ones_like(multipliers[0]), jnp.zeros_like(multipliers[0])
        (a, c), (b, d) = frozen(jax.vmap(slope)(jnp.stack([one, zero]), jnp.stack([zero, one])))
        a, d, b, c = jnp.where(binds[0], a, 1), jnp.where(binds[1], d, 1), b * binds.all(0), c * binds.all(0)
        first, second = jnp.where(binds, value, 0)
        shifts = divide(d * first - b * second, a * d - b * c), divide(a * second - c * first, a * d - b * c)
        return [multiplier - tangent_of(shift) for multiplier, shift in zip(multipliers, shifts)]


def fused_signal(y: Any, fusion: Any, sparsity: Any = 0.0) -> Array:
    """Find the f that minimises `sum((y - f)**2) / 2 + fusion * sum(abs(diff(f))) + sparsity * sum(abs(f))`.

    Args:
        y: The signal, `(n,)`.
        fusion: The price of a step between neighbours.
        sparsity: The price of a level other than 0.

    Returns:
        f, `(n,)`.

    References:
        Davies and Kovac (2001), "Local extremes, runs, strings and multiresolution".

    Examples:
        >>> jr.fused_signal([0.0, 0.0, 3.0, 3.0], 1.0).tolist()
        [0.5, 0.5, 2.5, 2.5]
    """
    values, weights = as_array(y, "y"), (as_array(fusion, "fusion"), as_array(sparsity, "sparsity"))
    if values.ndim != 1 or not len(values):
        raise ValueError(f"y must have shape (n,), with at least one entry; got {values.shape}")
    if weights[0].ndim or weights[1].ndim:
        raise ValueError("fusion and sparsity must each be one number; use jax.vmap for several")
    boundary = Boundary.of(data_type(y, values), (values, weights))
    values, weights = boundary.fetch((values, weights))
    if not boundary.traced:
        raise_first(_signal_faults(values, *weights))
    every_row = np.ones(len(values), bool)
    centred = centre_on_host(values, values.shape, every_row, every_row, boundary)
    return boundary.call(_fused_signal, *centred, *map(boundary.cast, weights))


def _signal_faults(y: Array, fusion: Array, sparsity: Array) -> list[Fault]:
    rule = Range()
    return [
        Fault(not_finite(y), "y has NaN or infinity", ("row",)),
        Fault(rule.excludes(fusion), f"fusion must be {rule.describe()}"),
        Fault(rule.excludes(sparsity), f"sparsity must be {rule.describe()}"),
    ]


@compiled
def _fused_signal(y: Array, origin: Array, fusion: Array, sparsity: Array) -> Array:
    every_row = np.ones(len(y), bool)
    y, origin = centre_in_program(y, origin, every_row, every_row)
    invalid = any_fault(_signal_faults(y, fusion, sparsity))
    width = jnp.where(invalid, jnp.nan, fusion)
    signal = soft_threshold(total_variation_prox(y, width, local_guess(y, width)) + origin.sum(), sparsity)
    return nan_where(signal, invalid, (y, fusion, sparsity))
