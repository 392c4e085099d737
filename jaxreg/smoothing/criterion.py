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

    coef: Array  # 0 where there is no penalty, since only moves count there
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
    """Minus a log likelihood, up to a constant: REML; or for "gcv", UBRE if the dispersion is known and else GCV."""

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
        """It has two derivatives in `variance`, each of which costs p^2 operations and not p^3.

        They come from a Taylor series in `change`, which is 0 but carries the derivative.
        """
        fixed, penalised = jnp.where(self.free, 1, lax.stop_gradient(variance)), (~self.free).astype(variance.dtype)
        change = penalised * (variance - fixed)
        matrix = jnp.diag(penalised) + at.hessian * fixed
        inverse = jnp.linalg.inv(matrix)
        response = contract("pq,qr->pr", inverse, at.hessian)
        shrinkage = contract("pq,qr->pr", inverse * penalised, response)

        def of_series(first: Array, second: Array) -> Array:
            return contract("p,p->", jnp.diagonal(first) - contract("pq,q->p", second, change), change)

        scaled = contract("pq,q->p", inverse, contract("pq,q->p", at.hessian, at.coef) - at.gradient)
        scaled -= contract("pq,q->p", response, change * (scaled - contract("pq,q->p", response, change * scaled)))
        coef = (fixed + change) * scaled
        return _Solved(
            move=coef - at.coef,
            penalty=(penalised * coef * scaled).sum() / 2,
            log_determinant=jnp.linalg.slogdet(matrix)[1] + of_series(response, response**2 / 2),
            edf=(1 - penalised * jnp.diagonal(inverse)).sum() + of_series(shrinkage, shrinkage * response),
        )
