"""Regression on a few directions derived from X: principal components, and partial least squares."""

from functools import partial
from typing import Any, Self, cast

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.flow import each
from jaxreg.core.linalg import contract, divide, epsilon, safe_sqrt
from jaxreg.core.programs import compiled
from jaxreg.core.roots import tangent_of
from jaxreg.core.tree import Array, Index, is_traced
from jaxreg.data.columns import Columns, Gram, Scaling
from jaxreg.data.dataset import Dataset
from jaxreg.direct.spectrum import Spectrum
from jaxreg.models.base import option, setting
from jaxreg.models.least_squares import LeastSquaresModel, LeastSquaresProblem, counts_up_to
from jaxreg.models.linear import Coefficients
from jaxreg.models.problem import Plan, Settings
from jaxreg.results.fit import Fit
from jaxreg.results.linear import LinearFit


class ComponentModel[FitType: Fit](LeastSquaresModel[FitType]):
    n_components: int | None = setting(kw_only=False, simpler=-1, fixed=True, whole=True)
    standardize: bool = option(default=True)

    path_param = "n_components"
    pads_columns = True

    def default_values(self, n: int, p: int, count: int | None) -> Array | int:
        return counts_up_to(0, min(p, n - self.intercept), count)

    def check(self, n: int, p: int) -> None:
        super().check(n, p)
        if (self.n_components or 0) > min(n, p):
            raise ValueError(
                f"n_components cannot exceed the {n} rows or the {p} columns of X; got {self.n_components}"
            )


class PCRFit(LinearFit):
    """A linear fit that also holds its principal components."""

    directions: Array
    variances: Array
    total_variance: Array

    common = (*LinearFit.common, "directions", "variances", "total_variance")
    padded_axes = LinearFit.padded_axes | {"directions": ("component", "column")}

    def _used(self, values: Array) -> Array:
        count = self.settings.get("n_components")
        return values if count is None or is_traced(count) else values[: int(np.max(np.asarray(count)))]

    def _resized(self, **added: int) -> Self:
        used = self._with(directions=self.components, variances=self.explained_variance)
        return LinearFit._resized(used, **added)

    @property
    def components(self) -> Array:
        """`(k, p)`, the directions on the standardised columns."""
        return self._used(self.directions)

    @property
    def explained_variance(self) -> Array:
        """`(k,)`, the variance along each."""
        return self._used(self.variances)

    @property
    def explained_variance_ratio(self) -> Array:
        """`(k,)`, as shares of the total."""
        return self.explained_variance / self.total_variance


class PCR(ComponentModel[PCRFit]):
    """Least squares on the first principal components of the centred columns.

    Args:
        n_components: The number of components. Leave it out for a verb that sweeps it.
        intercept: Whether to fit an intercept.
        standardize: Whether the columns are first scaled to unit sd.

    References:
        Massy (1965), "Principal components regression in exploratory statistical research".

    Examples:
        >>> fit = jr.fit(jr.PCR(3), X, y)
        >>> fit.components.shape, fit.explained_variance.shape
        ((3, 10), (3,))
    """

    needs_rank = False

    def uses_gram(self, plan: Plan) -> bool:
        return plan.p <= plan.n

    def factorise(self, columns: Columns, data: Dataset) -> Any:
        """Eigenvectors as rows, eigenvalues, and the change in the matrix on that basis, which is 0."""
        scale = Scaling.of(columns, self.standardize).scale[:, 0]
        spectrum = Spectrum.of(columns, columns.resolution(data), 1 / scale**2, False, 0)
        vectors = (
            spectrum.directions if columns.gram is None else divide(spectrum.directions, spectrum.prior_sd[:, None])
        )

        def on_basis(fold: Index) -> Array:
            if columns.gram is not None:
                return contract(
                    "rp,pq,sq->rs", vectors[fold] * scale[fold], columns.gram[fold], vectors[fold] * scale[fold]
                )
            loadings = contract("rn,np->rp", vectors[fold], columns.weighted_rows(fold, None)) * scale[fold]
            return contract("rp,sp->rs", loadings, loadings)

        return vectors, spectrum.data, tangent_of(each(on_basis, jnp.arange(len(scale)))), scale

    def problem_type(self) -> type[LeastSquaresProblem]:
        return PCRProblem


class PCRProblem(LeastSquaresProblem):
    @compiled
    def solve(self, settings: Settings, start: Array | None) -> Coefficients:
        (vectors, values, change, scale), primal = self.factors, self.columns.gram is not None
        kept = (jnp.arange(values.shape[1]) < self.values("n_components", settings)[:, None]) & (values[:, None] > 0)
        gains, roots = divide(kept, values[:, None]), safe_sqrt(self.columns.training.row_weights())[:, None]
        seen = self.products * scale if primal else (roots * (self.data.y_less_offset - self.null.intercept))[:, 0]
        scores = contract("kp,krp->kr", seen, vectors)
        # The derivative of a function of a matrix, by divided differences: equal eigenvalues do it no harm.
        inverse, apart = divide(1, values), divide(1, values[:, :, None] - values[:, None])
        inside, outside = kept * scores[:, None], ~kept * scores[:, None]
        act, solved = partial(contract, "krs,kbs->kbr"), inside * inverse[:, None]
        turn = gains * (act(change * apart, outside) - act(change, solved)) - ~kept * act(change * apart, solved)
        combined = contract("kbr,krp->kbp", gains * scores[:, None] + tangent_of(turn), vectors)
        unit = combined if primal else self.columns.transposed_times(roots * combined) * scale[:, None]
        return self.coefficients(unit * scale[:, None], kept.sum(-1))

    def summarise(self, solution: Coefficients, settings: Settings) -> Fit:
        last, most = self.last(), self.model.n_components
        vectors, values, change, scale = (factor[0] for factor in last.factors)
        turned = contract("rs,sp->rp", (change * divide(1, values[:, None] - values))[:most], vectors)
        directions, variances = vectors[:most] + tangent_of(turned), (values + jnp.diagonal(change))
        if self.columns.gram is None:
            loadings = last.columns.transposed_times(safe_sqrt(last.datafit.weights) * directions)[0]
            directions = loadings * scale * divide(1, safe_sqrt(variances[:most, None]))
        signs = jnp.sign(jnp.take_along_axis(directions, jnp.abs(directions).argmax(-1, keepdims=True), -1))
        return PCRFit(
            **self.linear_fields(solution, settings),
            directions=directions * signs,
            variances=variances[:most],
            total_variance=variances.sum(),
        )


class PLS(ComponentModel[LinearFit]):
    """Partial least squares: each component has the largest covariance with what is left of y.

    Args:
        n_components: The number of components. Leave it out for a verb that sweeps it.
        intercept: Whether to fit an intercept.
        standardize: Whether the columns are first scaled to unit sd.

    References:
        Helland (1988), "On the structure of partial least squares regression".

    Examples:
        >>> np.allclose(jr.fit(jr.PLS(10), X, y).coef, jr.fit(jr.OLS(), X, y).coef)
        True
    """

    def problem_type(self) -> type[LeastSquaresProblem]:
        return PLSProblem


class PLSProblem(LeastSquaresProblem):
    def with_shared_work(self) -> Self:
        most = self.model.n_components

        def all_counts(gram: Gram, products: Array, scale: Array, rank: Array, rounding: Array) -> Array:
            """Conjugate gradients, with each direction made orthogonal to all earlier ones twice over."""
            floor = rounding**2 * (products**2).sum()

            def add(state: tuple[Array, Array, Array], count: Array) -> tuple[tuple[Array, Array, Array], Array]:
                left, directions, images = state
                direction = left * scale**2
                for _ in range(2):
                    direction -= contract("r,rp->p", contract("rp,p->r", images, direction), directions)
                image = gram.times(direction)
                square = (direction * image).sum()
                independent = square > 16 * epsilon(left) * (direction**2).sum()
                useful = (count < rank) & ((left**2).sum() > floor) & independent
                to_unit = divide(1, safe_sqrt(jnp.where(useful, square, 0)))
                direction, image = direction * to_unit, image * to_unit
                score = (direction * left).sum()
                state = (
                    left - score * image,
                    jnp.asarray(directions).at[count].set(direction),
                    jnp.asarray(images).at[count].set(image),
                )
                return state, score * direction

            empty = jnp.zeros((max(most, 1), len(products)), products.dtype)
            moves = lax.scan(cast(Any, add), (products, empty, empty), jnp.arange(most))[1]
            return jnp.cumsum(jnp.pad(moves, ((1, 0), (0, 0))), 0)

        scale = Scaling.of(self.columns, self.model.standardize).scale[:, 0]
        # With dependent columns, part of the rounding in the products is outside their span, and is never used up.
        ranks, resolution = self.columns.ranks(), self.columns.resolution(self.data).min(-1)
        rounding = jnp.where(ranks < (self.columns.inverse_scale > 0).sum(-1), resolution, 16 * epsilon(scale))
        return self._with(factors=self.columns.grams().each(all_counts, self.products, scale, ranks, rounding))

    @compiled
    def solve(self, settings: Settings, start: Array | None) -> Coefficients:
        count = self.values("n_components", settings)
        return self.coefficients(self.factors[:, count], jnp.minimum(count, self.columns.ranks()[:, None]))
