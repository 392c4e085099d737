"""A penalised objective on K training sets, and the way from its minimiser to the caller's units."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxreg.core.roots import follow_root
from jaxreg.core.tree import Array, index
from jaxreg.data.columns import Columns, Scaling
from jaxreg.models.linear import Coefficients, LinearProblem, squares_by_gram
from jaxreg.penalties.base import Penalty
from jaxreg.solvers.implicit import implicit_diff
from jaxreg.solvers.path import Settings, SolverResult


def penalty_of(model: Any, columns: Columns) -> Penalty:
    """With a `lam` that has the axes of lanes, even where the model has none."""
    lam = jnp.zeros((1, 1, 1), columns.centre.dtype) + (0 if model.lam is None else model.lam)
    return model._with(lam=lam).make_penalty(Scaling.of(columns, model.standardize))


class PenalisedProblem(LinearProblem):
    @property
    def to_caller_units(self) -> Array:
        """0 for a constant column, unless the penalty may link its coefficient to others."""
        factors = self.datafit.scale * self.columns.inverse_scale[:, None]
        return jnp.where(factors > 0, factors, 1) if self.model.penalty_type.links else factors

    def deviance(self, solution: Coefficients) -> Array:
        return squares_by_gram(self, self.columns, self.datafit, solution)

    def model_at(self, settings: Settings) -> Any:
        return self.model._with(**index(settings, np.s_[:, None]))

    def penalty(self, settings: Settings, **found: Array) -> Penalty:
        """The penalty at `settings`, each `(B,)`, and at settings that were `found` for each lane, `(K, B, 1)`."""
        return penalty_of(self.model_at(settings)._with(**found), self.columns)

    def bound_multiplier(self, solved: SolverResult, settings: Settings, lam: Array) -> Array:
        """`lam`, with the derivative that keeps the bound met."""

        def spare(lam: Array) -> Array:
            penalty = self.penalty(settings, lam=lam)
            coef = implicit_diff(self.datafit, penalty, solved.point, solved.lipschitz)[0]
            return self.model_at(settings).size_limit - penalty.size(coef)

        return jnp.where(lam > 0, follow_root(spare, lam), 0)

    def coefficients(self, solved: SolverResult, settings: Settings, **found: Array) -> Coefficients:
        """A solution in the caller's units, with its derivatives."""
        penalty, to_caller_units = self.penalty(settings, **found), self.to_caller_units
        own, at_centre, fitted = implicit_diff(self.datafit, penalty, solved.point, solved.lipschitz)
        coef = self.model.within_limits(own * to_caller_units)
        at_origin, eta = self.measured_from_origin(coef, at_centre, fitted, self.columns.centre)
        df = penalty.df(jnp.where(to_caller_units > 0, own, 0)[..., -1, :, :])  # only all rows report it
        df = self.model.family.joint_df(df, own[..., -1, :, :])
        status, n_steps, kkt, found = index((solved.status, solved.n_steps, solved.kkt, found), np.s_[..., 0])
        return Coefficients(
            status,
            self.outputs_last(coef),
            at_origin,
            jnp.broadcast_to(df, status.shape),
            eta,
            n_steps,
            kkt,
            found=found,
        )
