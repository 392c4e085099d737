"""REML and GCV near one fit of an additive model, as functions of its smoothing parameters that touch no row.

The loss is replaced by its quadratic expansion, and the criterion's dependence on the IRLS weights by a linear term.
The result has the exact gradient at the fit, and for least squares it is exact everywhere. Wood (2011), "Fast stable
restricted maximum likelihood and marginal likelihood estimation of semiparametric generalized linear models".

Everything is for one training set, whose weights sum to 1. The penalty is `sum(coef**2 / variance) / 2` over the
penalised coefficients. Written in their prior `variance`, the criterion stays smooth as a term becomes linear.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxreg.core.linalg import contract
from jaxreg.core.tree import Array, Node, static


class Expansion(NamedTuple):
    """The loss about a fit, in whitened coefficients, with the intercept minimised out."""

    coef: Array  # an unpenalised one is measured from its value at the fit, and so is 0
    loss: Array
    gradient: Array
    hessian: Array
    intercept_curvature: Array
    scaled_loss: Array  # the loss plus the penalty, over the dispersion
    weights_slope: Array  # the criterion's gradient in the coefficients, by way of the IRLS weights


class _Solved(NamedTuple):
    """The penalised minimum of an expansion."""

    move: Array
    penalty: Array
    log_determinant: Array  # of the penalised Hessian, over that of the penalty
    edf: Array


class Criterion(Node):
    """Minus the log restricted likelihood; or for "gcv", UBRE or log GCV, scaled to be of the same size."""

    name: str = static()
    known_dispersion: bool = static()
    has_intercept: bool = static()
    free: Array  # a mask of the independent coefficients without a penalty
    count: Array  # of rows
    total_weight: Array

    def __call__(self, variance: Array, at: Expansion, reference: Expansion) -> Array:
        """Values with the same `reference` can be compared. They leave out its loss, which would cost them digits."""
        solved = self._solve(variance, at)
        slope = at.gradient + contract("pq,q->p", at.hessian, solved.move) / 2
        rise = at.loss - reference.loss + (slope * solved.move).sum()
        through_weights = (at.weights_slope * solved.move).sum()
        if self.name == "gcv":
            return self._prediction_error(rise, solved.edf + self.has_intercept, reference) + through_weights
        log_determinant = solved.log_determinant + self.has_intercept * jnp.log(at.intercept_curvature)
        return self._restricted_misfit(rise + solved.penalty, reference) + log_determinant / 2 + through_weights

    def _prediction_error(self, rise: Array, edf: Array, reference: Expansion) -> Array:
        if self.known_dispersion:
            return self.total_weight * rise + edf
        return self.count * (jnp.log1p(rise / reference.loss) / 2 - jnp.log1p(-edf / self.count))

    def _restricted_misfit(self, rise: Array, reference: Expansion) -> Array:
        """An unknown dispersion is profiled out, as for least squares, and with the right slope for any family."""
        if self.known_dispersion:
            return self.total_weight * rise
        return reference.scaled_loss * jnp.log1p(rise / reference.loss)

    def _solve(self, variance: Array, at: Expansion) -> _Solved:
        """With Hessian H, gradient g, T = diag(variance) and E = diag(penalised), and T = 1 where E = 0:

            A = E + H T,  coef = T A^-1 (H at.coef - g),  edf = trace(I - A^-1 E).

        Each is written as a Taylor series in `change`, which is 0 but carries the derivative in `variance`. That gives
        two exact derivatives for p^2 operations each, where differentiating the inverse would take p^3.
        """
        fixed, penalised = jnp.where(self.free, 1, lax.stop_gradient(variance)), (~self.free).astype(variance.dtype)
        change = penalised * (variance - fixed)
        matrix = jnp.diag(penalised) + at.hessian * fixed
        inverse = jnp.linalg.inv(matrix)
        slope_of_determinant = contract("pq,qr->pr", inverse, at.hessian)  # A^-1 H
        slope_of_edf = contract("pq,qr->pr", inverse * penalised, slope_of_determinant)  # A^-1 E A^-1 H

        def first_order(vector: Array) -> Array:
            """What `A^-1 v` falls by, given `A^-1 v`."""
            return contract("pq,q->p", slope_of_determinant, change * vector)

        def taylor_terms(slope: Array, curvature: Array) -> Array:
            return contract("p,p->", jnp.diagonal(slope) - contract("pq,q->p", curvature, change), change)

        over_variance = contract("pq,q->p", inverse, contract("pq,q->p", at.hessian, at.coef) - at.gradient)
        over_variance -= first_order(over_variance - first_order(over_variance))
        coef = (fixed + change) * over_variance
        log_determinant, edf = jnp.linalg.slogdet(matrix)[1], (1 - penalised * jnp.diagonal(inverse)).sum()
        return _Solved(
            move=coef - at.coef,
            penalty=(penalised * coef * over_variance).sum() / 2,
            log_determinant=log_determinant + taylor_terms(slope_of_determinant, slope_of_determinant**2 / 2),
            edf=edf + taylor_terms(slope_of_edf, slope_of_edf * slope_of_determinant),
        )
