"""The fit of an additive model."""

from typing import Any

import jax.numpy as jnp

from jaxreg.core.linalg import contract, safe_sqrt
from jaxreg.core.tree import Array
from jaxreg.data.matrix import Matrix
from jaxreg.results import text
from jaxreg.results.fit import Fit
from jaxreg.results.inference import CoxFit, GLMFit
from jaxreg.smoothing.additive import AdditiveBasis


class GAMFit(GLMFit):
    """`coef` has the ordinary columns, and then each smooth's basis. `cov` and the bands are Bayesian, as in mgcv.

    `edf`, `reference_df`, `smooth_statistic` and `smooth_p_value` line up with `smooth_names`. The statistic is a
    chi-square where the dispersion is known, and else F. `df` is the effective degrees of freedom of all terms.
    """

    edf: Array
    reference_df: Array  # a larger count, which allows for the smoothing bias and so suits tests
    smooth_statistic: Array
    smooth_p_value: Array
    reference_df_residual: Array
    basis: AdditiveBasis

    padded_axes = Fit.padded_axes

    @property
    def _column_names(self) -> list[str]:
        return text.column_names(self.metadata.names, self.origin.shape[1])

    @property
    def smooth_names(self) -> list[str]:
        """The names that `edf` and the smooths' tests line up with."""
        if self.given.terms is None:
            return [f"s({name})" for name in self._column_names]
        return [self._column_names[column if by is None else by] for column, _, by in self.basis.terms.smooths]

    @property
    def term_names(self) -> list[str]:
        """The ordinary terms, and then the smooths."""
        formula = self.metadata.formula
        names = self._column_names if formula is None else [term.name for term in formula.column_terms]
        return [names[term[0]] for term in self.basis.terms.ordinary] + self.smooth_names

    @property
    def names(self) -> list[str]:
        terms = self.basis.terms
        ordinary = [self._column_names[column] for column in terms.ordinary_columns]
        return ordinary + [
            f"{name}.{j}" for name, own in zip(self.smooth_names, terms.smooths) for j in range(1, own.k)
        ]

    def terms(self, X: Any) -> Array:
        """Each term's part of the linear predictor, `(m, terms)`, in the order of `term_names`.

        >>> fit = jr.fit(jr.GAM(), X[:, :2], y)
        >>> np.allclose(fit.intercept + fit.terms(X[:, :2]).sum(1), fit.predict(X[:, :2]))
        True
        """
        return self._at_rows(_terms, X)

    def terms_se(self, X: Any) -> Array:
        """The standard errors of `terms`."""
        return self._at_rows(_terms_se, X)

    def _design(self, X: Matrix) -> Matrix:
        return Matrix(self.basis.columns(X.dense()))

    def _warm_start(self) -> None:
        return None

    def _df_for_tests(self) -> Array:
        return self.reference_df_residual

    def _row_names(self) -> list[str]:
        return super()._row_names()[: self.given.has_intercept + len(self.basis.terms.ordinary_columns)]

    def _with_intercept(self, intercept: Any, values: Any) -> Array:
        return super()._with_intercept(intercept, values[: len(self.basis.terms.ordinary_columns)])

    def _dependent_names(self) -> list[str]:
        return [name for name in super()._dependent_names() if name in self._row_names()]

    def _frame(self, level: Any) -> Any:
        """Each smooth adds a row, with its `edf`, `reference_df`, `statistic` and `p_value`."""
        columns = {"edf": self.edf, "reference_df": self.reference_df, "statistic": self.smooth_statistic}
        smooths = text.data_frame(columns | {"p_value": self.smooth_p_value}, self.smooth_names)
        return text.joined_rows([super()._frame(level), smooths])

    def _coefficient_lines(self) -> list[str]:
        test = "Chisq" if self.given.family.known_dispersion else "F"
        columns: dict[str, Any] = {
            "edf": self.edf.round(3),
            "Ref. df": self.reference_df.round(3),
            test: self.smooth_statistic,
        }
        columns |= text.p_values("p-value", self.smooth_p_value)
        ordinary = super()._coefficient_lines() if self._row_names() else []
        return [*ordinary, "Approximate significance of the smooths:", *text.table(self.smooth_names, columns)]


class CoxGAMFit(GAMFit, CoxFit):
    """An additive Cox model, with its baseline hazard."""

    common = CoxFit.common


def cov_of_coefficients(cov: Array, dependent: Array) -> Array:
    """Without any intercept, and with 0 in place of the NaN of each `dependent` column."""
    return jnp.where(dependent | dependent[:, None], 0, cov[-len(dependent) :, -len(dependent) :])


def _uncentred_columns(fit: GAMFit, X: Matrix) -> Array:
    return fit._design(X).dense() + fit.basis.of_coefficients(fit.basis.origin)


def _terms(fit: GAMFit, X: Matrix) -> Array:
    return contract("mp,tp->mt", _uncentred_columns(fit, X), fit.basis.terms.membership * fit.coef)


def _terms_se(fit: GAMFit, X: Matrix) -> Array:
    columns = _uncentred_columns(fit, X)
    members = fit.basis.terms.membership.astype(columns.dtype)
    within_terms = cov_of_coefficients(fit.cov, fit.dependent) * (members.T @ members)
    return safe_sqrt(contract("mp,tp->mt", contract("mp,pq->mq", columns, within_terms) * columns, members))
