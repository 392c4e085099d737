from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import close, problem, slope
from scipy import optimize

import jaxreg as jr
from jaxreg.penalties import L1, Box, ElasticNet, Fused, Group

X, Y = problem()
X, Y = X - X.mean(0), Y - Y.mean()
GROUPS = np.arange(8) // 3
CASES = {
    "L1": (L1(0.1), jr.Lasso(0.1, standardize=False)),
    "ElasticNet": (ElasticNet(0.1, 0.3), jr.ElasticNet(0.1, l1_ratio=0.3, standardize=False)),
    "Group": (Group(0.1, GROUPS), jr.GroupLasso(0.1, groups=GROUPS, standardize=False)),
    "Fused": (Fused(0.1, 0.3), jr.FusedLasso(0.1, l1_ratio=0.3)),
    "Box": (Box(-0.2, 0.4), jr.Lasso(0.0, lower=-0.2, upper=0.4)),
}


def squares(b, X, y):
    return jnp.mean((X @ b - y) ** 2) / 2


@pytest.mark.parametrize("name", CASES)
def test_each_penalty_is_that_of_its_model(name):
    penalty, model = CASES[name]
    found = jr.minimize(squares, np.zeros(8), penalty, args=(X, Y))
    assert isinstance(found.x, np.ndarray) and found.converged and found.kkt < 1e-12
    close(found.x, jr.fit(model, X, Y).coef, 1e-9)


@pytest.mark.parametrize("name", CASES)
def test_prox_minimises_its_objective(name, x64):
    penalty, rng = CASES[name][0], np.random.default_rng(0)
    v = rng.normal(size=8)
    objective = jax.jit(jax.vmap(lambda x: ((x - v) ** 2).sum() / 2 + 3 * penalty.value(x)))
    best = penalty.prox(v, 3.0)
    nearby = best + 1e-3 * rng.normal(size=(500, 8)) * (rng.random((500, 8)) < 0.3)
    assert np.isfinite(objective(best[None])) and objective(best[None]) <= objective(nearby).min() + 1e-14


def test_a_function_that_is_not_convex_reaches_its_minimum():
    def rosenbrock(x):
        return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()

    close(jr.minimize(rosenbrock, [-1.2, 1.0]).x, [1, 1], 1e-8)


def test_rows_of_a_matrix_are_grouped_under_a_multinomial_loss():
    labels = np.eye(3)[np.digitize(Y, [-1, 1])]

    def loss(B):
        return -(labels * jax.nn.log_softmax(X @ B)).sum(1).mean()

    B = jr.minimize(loss, np.zeros((8, 3)), Group(0.1, np.arange(8), weights=np.ones(8))).x
    with jax.enable_x64(True):
        gradient = np.asarray(jax.grad(loss)(B))
    used = B.any(1)
    assert 0 < used.sum() < 8 and (np.linalg.norm(gradient[~used], axis=1) <= 0.1).all()
    close(gradient[used], -0.1 * B[used] / np.linalg.norm(B[used], axis=1, keepdims=True), 1e-9)


def test_an_own_penalty_on_many_unknowns():
    class NonNegative(NamedTuple):
        def value(self, x):
            return jnp.zeros(())

        def prox(self, v, step):
            return jnp.maximum(v, 0)

    X, y = problem(900, 610, correlation=0.0)
    close(jr.minimize(squares, np.zeros(610), NonNegative(), args=(X, y)).x, optimize.nnls(X, y)[0])


def test_derivatives_in_args_fields_and_closed_over_values(x64):
    def size(t):
        def fun(b, y):
            return squares(b, X * t, y)

        return (jr.minimize(fun, jnp.zeros(8), L1(0.1 * t**2, upper=0.8 * t), args=(Y + t * X[:, 4],)).x ** 2).sum()

    expected = slope(jax.jit(size), 1.0)
    close(jax.jit(jax.grad(size))(1.0), expected, 1e-5)
    close(jax.jit(jax.jacfwd(size))(1.0), expected, 1e-5)


def test_vmap_over_a_closed_over_value_flags_the_lane_that_fails():
    targets = jnp.array([[2.0, 0.5], [np.nan, 0.5]])
    found = jax.vmap(lambda t: jr.minimize(lambda x: ((x - t) ** 2).sum(), np.zeros(2), Box(0.0, 1.0)))(targets)
    assert found.converged.tolist() == [True, False] and np.isnan(found.x[1]).all()
    close(found.x[0], [1.0, 0.5])


def test_a_variable_that_changes_between_calls_is_seen():
    def fun(x):
        return ((x - target) ** 2).sum()

    for target in (1.0, 2.0, np.array([3.0])):
        close(jr.minimize(fun, [0.0]).x, np.ravel(target))


def test_failures_are_named():
    with pytest.raises(ValueError, match="negative lam"):
        jr.minimize(squares, np.zeros(8), L1(-1.0), args=(X, Y))
    with pytest.raises(ValueError, match="one number"):
        jr.minimize(lambda x: x, np.zeros(2))
    with pytest.raises(jr.ConvergenceError, match="bounded below"):
        jr.minimize(lambda x: x.sum(), np.zeros(2))
