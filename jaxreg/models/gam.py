"""Generalised additive models."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.flow import each
from jaxreg.core.linalg import contract, divide, log_spaced
from jaxreg.core.programs import compiled, forwarding, frozen
from jaxreg.core.tree import Array, Converted, index, join, present, static
from jaxreg.data.columns import Columns
from jaxreg.data.convert import whole_number
from jaxreg.data.dataset import Dataset
from jaxreg.data.matrix import Matrix
from jaxreg.families import as_family
from jaxreg.models.base import option, setting
from jaxreg.models.likelihood import LikelihoodModel, LikelihoodProblem, whitening_of
from jaxreg.models.linear import Coefficients
from jaxreg.models.problem import Cost, Plan, Problem, Settings, lanes
from jaxreg.results.additive import CoxGAMFit, GAMFit, cov_of_coefficients
from jaxreg.results.fit import Fit, put_back_common, set_aside_common
from jaxreg.smoothing.additive import AdditiveBasis, Smooth, Terms
from jaxreg.smoothing.criterion import Criterion
from jaxreg.smoothing.penalties import SmoothPenalties
from jaxreg.smoothing.significance import Estimates, smooth_fields
from jaxreg.smoothing.smoothness import Search
from jaxreg.solvers.accuracy import Accuracy
from jaxreg.solvers.base import State
from jaxreg.solvers.damped_newton import RidgeNewton
from jaxreg.solvers.path import Objective, SolverResult

_USUAL_FITS, _USUAL_FACTORISATIONS = 4, 100  # in a search for lam, for the memory plan's count of operations


class GAM(LikelihoodModel[GAMFit]):
    """Minimise `mean weighted loss + sum(lam[j] * integral(f_j''**2)) / 2`, over a sum of smooths f_j and other terms.

    In a formula, `s(x, k=10)` is a cubic spline with k knots, as mgcv's `s(x, bs="cr")`, and `s(x, by=factor)` gives
    one for each level. Without a formula, every column gets one. Weights are as in `GLM`.

    Args:
        lam: One number, or one for each smooth. If it is left out, `criterion` chooses it.
        cov_type: "classical", or "HC0" to "HC3" for standard errors that are robust to unequal variances.
        clusters: A label for each row, or a column's name. Standard errors then allow for correlation within clusters.
        family: The loss: a name such as "binomial", or one of `jr.families`.
        criterion: "reml"; or "gcv", which is UBRE where the dispersion is known.
        k: The knots of a smooth that does not give its own number.
        intercept: Whether to fit an intercept, which is never penalised.
        terms: The layout of the smooths, which a formula fills in. Leave it out.

    References:
        Wood (2017), "Generalized Additive Models".

    Examples:
        >>> frame = {"y": y + np.sin(2 * X[:, 1]), "a": X[:, 0], "b": X[:, 1], "c": X[:, 2]}
        >>> fit = jr.fit(jr.GAM(), "y ~ s(a) + s(b) + c", frame)
        >>> fit.smooth_names, (fit.edf > 4).tolist()
        (['s(a)', 's(b)'], [False, True])
    """

    lam: Converted[Array | None] = setting(kw_only=False, per="smooth")
    family: Any = dataclasses.field(default=as_family("gaussian"), kw_only=True)
    criterion: str = option(default="reml")
    k: int = option(default=10)
    intercept: bool = option(default=True)
    terms: Terms | None = static(default=None, kw_only=True, repr=False)  # from a formula

    path_param = "lam"
    optional = True
    pads_columns = False
    needs_columns = True
    takes_smooths = True

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["k"] = whole_number(self.k, "k", 3)
        if self.criterion not in ("reml", "gcv"):
            raise ValueError(f'criterion must be "reml" or "gcv"; got {self.criterion!r}')
        if self.family.has_outputs:
            raise ValueError(f"family of GAM must have one linear predictor; got {self.family!r}")

    def with_smooths(self, terms: Terms) -> Self:
        smooths = tuple(smooth._replace(k=smooth.k or self.k) for smooth in terms.smooths)
        return self._with(terms=terms._replace(smooths=smooths))

    def terms_for(self, p: int) -> Terms:
        return self.terms or Terms((), tuple(Smooth(column, self.k) for column in range(p)))

    def check(self, n: int, p: int) -> None:
        super().check(n, p)
        terms = self.terms_for(p)
        if p != (columns := 1 + max(max(column, by or 0) for column, _, by in terms.smooths)):
            raise ValueError(f"this model has the terms of a formula with {columns} columns; give it that formula")
        if np.shape(self.lam)[:1] not in ((), (len(terms.smooths),)):
            raise ValueError(
                f"lam must be one number, or one for each of the {len(terms.smooths)} smooths; got shape "
                f"{np.shape(self.lam)}"
            )

    def cost(self, plan: Plan) -> Cost:
        p = sum(self.terms_for(plan.p).widths)
        one = super().cost(plan._replace(p=p))
        searches = plan.sets * plan.targets * (self.lam is None)
        operations = (
            one.operations * (_USUAL_FITS if searches else plan.points) + searches * _USUAL_FACTORISATIONS * 8 * p**3
        )
        return one._replace(
            operations=operations, shared=one.shared + 2 * plan.n * p, per_task=one.per_task + 12 * p * p
        )

    def prepare(self, data: Dataset, plan: Plan) -> Any:
        basis, values = AdditiveBasis.learn(self.terms_for(plan.p), data.X, data.origin.sum(0), data.weights > 0)
        columns = Columns.of(Matrix(values), data.training, centred=self.centres, gram=True)
        # A penalised coefficient is always identifiable, so only the others are checked for dependence.
        free = basis.roughness == 0
        of_free = columns._with(
            inverse_scale=columns.inverse_scale * free, gram=present(columns.gram) * (free & free[:, None])
        )
        return basis, columns, whitening_of(of_free, _on_basis(data, basis, columns))

    def make_problem(self, prepared: Any, data: Dataset, accuracy: Accuracy, plan: Plan) -> Problem:
        basis, columns, whitening = prepared
        on_basis = _on_basis(data, basis, columns)
        whitening = self.informative(columns, whitening, on_basis)
        penalised = (basis.roughness > 0) & (columns.inverse_scale > 0)
        whitening = whitening._with(matrix=whitening.matrix + jax.vmap(jnp.diag)(penalised))
        datafit = self.make_datafit(columns, whitening, on_basis)
        return GAMProblem(self, on_basis, accuracy._with(precise=np.True_), plan, columns, datafit, basis, data.origin)


def _on_basis(data: Dataset, basis: AdditiveBasis, columns: Columns) -> Dataset:
    n_columns = jnp.full_like(data.n_columns, columns.X.shape[1])
    return data._with(X=columns.X, origin=basis.of_coefficients(data.origin), n_columns=n_columns)


class GAMProblem(LikelihoodProblem):
    """Its `data` holds the columns of the basis in place of X."""

    additive: AdditiveBasis
    origin_of_x: Array

    @property
    def penalties(self) -> SmoothPenalties:
        return SmoothPenalties.of(self.additive.terms, self.additive.roughness, self.datafit)

    def default_grid(self, model: Any, count: int) -> Array:
        return log_spaced(*self.last().penalties.grid_ends(), count)

    def solve(self, settings: Settings, start: Array | None) -> Coefficients:
        if "lam" in settings:
            by_point = each(self._solve_at, settings["lam"])._with(found=None)
            return jax.tree.map(lambda values: values[:, :, 0].swapaxes(0, 1), by_point)
        if self.model.lam is not None:
            return self._solve_at(self.model.lam, lanes(settings))
        return self._finish_search(*self._search().run(), lanes(settings))

    def _solve_at(self, lam: Array, points: int = 1) -> Coefficients:
        objective = self._objective(lam)
        return self._finish(objective, objective.solve(objective.init_at(objective.null.point)), lam, points)

    @forwarding
    def _objective(self, lam: Array) -> Objective:
        datafit, penalty = frozen((self.datafit, self.penalties.at(lam)))
        solver = RidgeNewton(hessian_cost=self.hessian_cost)
        return Objective(solver, datafit, penalty, SolverResult.at(datafit.at_null()), frozen(self.accuracy))

    @compiled
    def _finish(self, objective: Objective, state: State, lam: Array, points: int) -> Coefficients:
        return self._with_lam(objective.result(state), jnp.broadcast_to(lam, self.penalties.stiff_lam.shape), points)

    def _with_lam(self, solved: SolverResult, lam: Array, points: int) -> Coefficients:
        solution = self.coefficients(solved, self.penalties.at(lam))
        return solution._with(found={"lam": lam[:, None]}).repeated(points)

    def _criterion(self) -> Criterion:
        model, training, independent = self.model, self.columns.training, self.datafit.whitening.independent
        total_weight = training.unscaled_weights().sum(1) * self.data.weight_scale
        free, count = independent & (self.additive.roughness == 0), training.counts().astype(total_weight.dtype)
        return Criterion(model.criterion, model.family.known_dispersion, model.has_intercept, free, count, total_weight)

    @forwarding
    def _search(self) -> Search:
        return frozen(Search(self._objective(self.penalties.typical_lam), self.penalties, self._criterion()))

    @compiled
    def _finish_search(self, flexibility: Array, solved: SolverResult, points: int) -> Coefficients:
        if self.plan.traced:
            search = self._search()._with(penalties=self.penalties, criterion=self._criterion())
            flexibility = search.with_derivative(self.datafit, flexibility, solved)
        return self._with_lam(solved, self.penalties.lam(flexibility), points)

    def fit_type(self) -> type[GAMFit]:
        return GAMFit if self.model.family.separable else CoxGAMFit

    def summarise(self, solution: Coefficients, settings: Settings) -> Fit:
        def of_point(point: tuple[Coefficients, Settings]) -> Any:
            return set_aside_common(self._fit(*index(point, None)))

        own, common = each(of_point, (solution, settings))
        return put_back_common(join(own, len(solution.status)), index(common, 0))

    def _fit(self, solution: Coefficients, settings: Settings) -> Fit:
        """For one point."""
        (eta, pearson), lam = self.eta_and_pearson_squares(solution), (solution.found or settings)["lam"][0]
        ridge, inverse_scale = self.penalties.ridge(lam)[-1], self.columns.inverse_scale[-1]
        bread, independent = self.bread(eta, ridge), self.datafit.whitening.independent[-1]
        root = divide(bread.root, inverse_scale[:, None])  # for the unit columns
        penalised_root = root * (self.weights.sum() * ridge)[:, None]
        # With information H and penalty S, F = (H + S)^-1 H. Its trace is the edf, and that of 2F - FF is for tests.
        identity_less_f = contract("pq,rq->pr", root, penalised_root)
        edf = independent - jnp.diagonal(identity_less_f)
        reference_df = independent - (identity_less_f * identity_less_f.T).sum(1)

        fields, shared = self.own_fields(solution._with(df=edf.sum()[None]), settings)
        prior = jnp.pad(contract("pq,pr->qr", root, penalised_root), ((1, 0), (1, 0)))
        fields |= self.wald_fields(fields, bread, eta, pearson, prior)
        has_intercept, count = self.model.has_intercept, self.data.count
        fields |= {
            "rank": independent.sum(dtype=np.int32) + has_intercept,
            "df_residual": count - edf.sum() - has_intercept,
            "reference_df_residual": count - reference_df.sum() - has_intercept,
            "basis": self.additive,
        }
        noise_df = fields["df_residual"] + (jnp.inf if self.model.family.known_dispersion else 0)
        cov = cov_of_coefficients(fields["cov"], fields["dependent"])
        gram = present(self.columns.gram)[-1] * divide(1, inverse_scale * inverse_scale[:, None])
        tested = Estimates(fields["coef"], cov, noise_df, fields["n_clusters"])
        fields |= smooth_fields(self.additive.terms, tested, gram, edf, reference_df)
        return self.as_fit(fields, shared | {"origin": self.origin_of_x})
