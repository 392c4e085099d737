"""Each solver and its parts, apart from any model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import close, problem, spectra
from scipy import sparse
from sklearn import linear_model

import jaxreg as jr
from jaxreg.core.csr import sparse_product
from jaxreg.data.columns import Columns
from jaxreg.data.matrix import Matrix
from jaxreg.data.sparse import Sparse
from jaxreg.data.splits import Splits
from jaxreg.penalties import L1, Group
from jaxreg.solvers import ADMM, FISTA, ActiveSet, Hybrid
from jaxreg.solvers.choose import Workload, choose_solver
from jaxreg.solvers.row_datafit import RowDataFit
from jaxreg.solvers.tableau import Tableau, sweep
from jaxreg.solvers.working_set import Stage, WorkingSet

pytestmark = pytest.mark.usefixtures("x64")


def on_rows(X, y, family):
    training = Splits.without_folds(len(X), len(X)).training(jnp.ones(len(X)))
    columns = Columns.of(Matrix(jnp.asarray(X)), training, centred=True, gram=False)
    return RowDataFit.of(columns, jnp.ones((1, 1, X.shape[1])), family, jnp.asarray(y))


def solve(solver, X, y, family, penalty, shape):
    @jax.jit
    def run(X, y):
        datafit = on_rows(X, y, family)
        return solver.solve(datafit, penalty, solver.init(datafit, penalty, datafit.at(jnp.zeros(shape))))

    state = run(X, y)
    assert not state.status.any()
    return state


def standardise(X):
    return (X - X.mean(0)) / X.std(0)


STAGES = (Stage(8, ActiveSet()), Stage(20, FISTA(), shared=True), Stage(30, ADMM(), shared=True))


@pytest.mark.parametrize(
    "solver",
    [ActiveSet(), FISTA(), ADMM(), Hybrid(patience=4), WorkingSet(stages=STAGES)],
    ids=lambda s: type(s).__name__,
)
def test_each_solver_meets_the_logistic_lassos_optimality_conditions_in_every_lane(solver):
    X, y = problem(80, 30, family="binomial")
    lam = np.array([0.1, 0.02])[None, :, None]
    point = solve(solver, X, y, jr.families.Binomial(), L1(lam), (1, 2, 30)).point
    residual = y - jax.nn.sigmoid(point.coef @ standardise(X).T + point.intercept)
    pull = residual @ standardise(X) / 80
    assert np.where(point.coef != 0, abs(pull - lam * np.sign(point.coef)), abs(pull) - lam).max() < 1e-12
    assert abs(residual.mean(-1)).max() < 1e-12


@pytest.mark.parametrize("solver", [FISTA(), ADMM(), WorkingSet(stages=STAGES[1:])], ids=lambda s: type(s).__name__)
def test_coefficients_may_have_an_axis_of_outputs(solver):
    X, y = problem(80, 30)
    Y = y + np.random.default_rng(0).normal(size=(3, 80))
    penalty = Group(0.3, np.arange(30))
    state = solve(solver, X, Y[:, None, None], jr.families.Gaussian(), penalty, (3, 1, 1, 30))
    peer = linear_model.MultiTaskLasso(0.3, tol=1e-14, max_iter=10**5).fit(standardise(X), Y.T)
    close(state.point.coef[:, 0, 0], peer.coef_)


def test_the_steps_of_the_active_set_method_do_not_grow_with_the_condition_number():
    X, y = spectra()
    lam = 1e-4 * abs(standardise(X).T @ y).max() / len(y)
    state = solve(ActiveSet(), X, y, jr.families.Gaussian(), L1(lam), (1, 1, 50))
    assert np.linalg.cond(np.corrcoef(X.T)) > 1e8 and state.n_steps.item() < 4 * 50 and state.kkt.item() < 1e-12


def swept_by_inverse(H, active):
    inverse = np.zeros_like(H)
    inverse[np.ix_(active, active)] = np.linalg.inv(H[np.ix_(active, active)])
    rows = np.where(active, -np.eye(len(H)), H)
    return np.outer(~active, ~active) * H - rows.T @ inverse @ rows


def test_sweeping_pivoting_and_replacing_rows_agree_with_the_inverse():
    rng = np.random.default_rng(0)
    X, active = standardise(rng.normal(size=(90, 42))), np.arange(40) % 3 > 0
    H = X[:, :40].T @ X[:, :40] / 90
    tableau = Tableau.of(sweep(H[None], active[None])[0], active, room=4)
    close(tableau.matrix, swept_by_inverse(H, active), 1e-12)

    right = rng.normal(size=40)
    tableau = tableau.solved(right)
    for slot, j in enumerate([0, 1, 2, 1]):
        tableau, active = tableau.pivot(j, right[j], True, slot, 0.0), active ^ (np.arange(40) == j)
    close(tableau.solution[active], np.linalg.solve(H[np.ix_(active, active)], right[active]), 1e-12)
    close(tableau.solved(right).solution, tableau.solution, 1e-12)

    X[:, [3, 6]] = X[:, 40:]
    H = X[:, :40].T @ X[:, :40] / 90
    tableau = tableau.updated().with_new_rows(H[[3, 6]], jnp.array([3, 6]), jnp.array([True, True]))
    close(np.where(np.eye(40), tableau.diagonal, tableau.matrix), swept_by_inverse(H, active), 1e-12)


def test_a_sparse_product_batches_transposes_and_takes_columns():
    X = sparse.random_array((30, 50), density=0.2, rng=0)
    matrix = jax.tree.map(jnp.asarray, Sparse.of(X, X.shape, np.ones(30, bool), [], np.float64)[0])
    vectors, X = np.random.default_rng(0).normal(size=(3, 50)), X.toarray()
    close(jax.vmap(matrix.times)(vectors), vectors @ X.T)
    close(jax.jacrev(lambda v: sparse_product(matrix.values, matrix.transposed, v))(vectors[0]), X)
    columns, wanted = jnp.array([40, 3, 17, 8]), jnp.array([True, True, False, True])
    close(matrix.take(columns, wanted).times(vectors[:, :4]), vectors[:, :4] @ (X[:, columns] * wanted).T)
    close(matrix.take(columns, wanted).dense(), X[:, columns] * wanted)


def test_the_last_stage_of_every_working_set_takes_any_problem():
    rng = np.random.default_rng(0)
    for _ in range(2000):
        n, p = (int(10 ** rng.uniform(0, 5.5)) for _ in range(2))
        form, penalty = rng.choice(["dense", "integer", "sparse"]), [L1, Group][rng.integers(2)]
        quadratic, limited, precise = map(bool, rng.integers(2, size=3))
        work = Workload(n, p, form, n * p, quadratic, penalty, int(rng.choice([1, 11])), limited, precise)
        solver = choose_solver(work).solver
        if isinstance(solver, WorkingSet):
            *_, last = solver.stages
            assert last.capacity == p and not (last.reserve or last.float32_steps), work
            assert all(0 < size <= p for stage in solver.stages for size in (stage.capacity, *stage.widths)), work


@pytest.mark.parametrize("solver", [ActiveSet(), FISTA(), ADMM()], ids=lambda s: type(s).__name__)
def test_a_verb_takes_a_solver(solver):
    X, y = problem(40, 200)
    fit = jr.fit(jr.Lasso(0.1), X, y, solver=solver)
    assert fit.n_steps > 0 and fit.kkt < 1e-12
    close(fit.coef, linear_model.Lasso(0.1, tol=1e-14, max_iter=10**6).fit(standardise(X), y).coef_ / X.std(0))


def test_a_solver_that_does_not_suit_is_refused():
    X, y = problem()
    with pytest.raises(ValueError, match="ActiveSet"):
        jr.fit(jr.FusedLasso(0.1), X, y, solver=ActiveSet())
    with pytest.raises(ValueError, match="direct method"):
        jr.fit(jr.OLS(), X, y, solver=FISTA())
    with pytest.raises(TypeError, match="solver must be"):
        jr.fit(jr.Lasso(0.1), X, y, solver="fista")
