import numpy as np
import pytest
from helpers import close, problem, standardised
from scipy import optimize

import jaxreg as jr


@pytest.mark.parametrize("shape, family", [((80, 12), "gaussian"), ((50, 400), "gaussian"), ((80, 12), "binomial")])
def test_sparse_group_optimality(shape, family):
    X, y = problem(*shape, family=family)
    groups = np.random.default_rng(0).integers(0, shape[1] // 3, shape[1])
    labels, sizes = np.unique(groups, return_counts=True)
    group_weights = np.sqrt(sizes) * (labels != groups[-1])
    path = jr.path(
        jr.GroupLasso(groups=groups, group_weights=group_weights, l1_ratio=0.2, family=family),
        X,
        y,
        grid=8,
        tol=1e-9,
    )
    assert path.df[0] == 0 < path.df[1]
    for fit in path:
        (coef, pull), lam = standardised(fit, X, y), fit.model.lam
        pull = np.where(coef != 0, pull - 0.2 * lam * np.sign(coef), pull - np.clip(pull, -0.2 * lam, 0.2 * lam))
        for label, weight in zip(labels, 0.8 * lam * group_weights):
            b, g = coef[groups == label], pull[groups == label]
            assert (
                np.linalg.norm(g - weight * b / np.linalg.norm(b)) if b.any() else np.linalg.norm(g) - weight
            ) < 1e-8


@pytest.mark.parametrize("n", [1, 2, 50, 5000])
def test_fused_signal_satisfies_its_dual(n):
    rng = np.random.default_rng(n)
    for y in (
        rng.normal(size=n),
        rng.integers(0, 3, n) * 1.0,
        np.linspace(0, 3, n) ** 3,
        rng.normal(size=n).cumsum(),
    ):
        for fusion in (0.0, 0.3, 20.0):
            f = jr.fused_signal(y, fusion)
            dual, jumps = np.cumsum(f - y), np.diff(f)
            assert abs(dual[-1]) < 1e-8 and np.abs(dual).max() <= fusion + 1e-8
            assert np.abs(dual[:-1] - fusion * np.sign(jumps))[np.abs(jumps) > 1e-11].max(initial=0) < 1e-8
            close(jr.fused_signal(y.astype(np.float32), fusion), f, 1e-4)


def test_fused_lasso_is_a_fixed_point_and_its_bounds_bind():
    X, y = problem(50, 20)
    y += X[:, 8:14].sum(1)
    path = jr.path(jr.FusedLasso(), X, y, grid=10, tol=1e-10)
    assert path.df[0] == 0 < path.df[1]
    for fit in path:
        half = fit.model.lam / 2
        close(jr.fused_signal(fit.coef + (y - fit.predict(X)) @ X / 50, half, half) + 1, fit.coef + 1, 1e-8)
    fit = path[3]
    assert len(set(fit.coef[8:14])) < 6
    bounded = jr.fit(jr.FusedLasso(bound=(np.abs(fit.coef).sum(), np.abs(np.diff(fit.coef)).sum())), X, y)
    close(bounded.coef, fit.coef)
    close([bounded.model.lam, bounded.model.l1_ratio], [fit.model.lam, 0.5], 1e-5)


@pytest.mark.parametrize(
    "model", [jr.FusedLasso(), jr.GroupLasso(groups=np.arange(8) // 2, standardize=False)], ids=repr
)
def test_sweeps_finish_on_columns_of_very_different_scales(model):
    X, y = problem()
    X = X * 10.0 ** np.array([0, 3, -3, 2, -2, 1, -1, 0])
    path = jr.path(model, X, y, grid=10)
    close(path.deviance[-1], jr.fit(path[-1].model, X, y).deviance, 1e-3)


def test_a_sweep_over_the_power_of_a_bridge_settles():
    cv = jr.cross_validate(jr.Bridge(), *problem(), grid={"q": [0, 0.5, 1.5], "lam": 20})
    assert cv.converged.all() and cv.best.coef[:2].all()


def test_a_constant_column_leaves_the_default_grid_of_a_bridge_as_it_is():
    X, y = problem()
    with_constant, without = (jr.path(jr.Bridge(q=0.5), Z, y, grid=5) for Z in (np.column_stack([X, 0 * y + 1]), X))
    close(with_constant.grid, without.grid)
    assert with_constant.df[0] == 0 and with_constant.df[-1] == 8


def test_bridge_across_its_range():
    X, y = problem()
    close(jr.fit(jr.Bridge(0.1, q=1), X, y).coef, jr.fit(jr.Lasso(0.1), X, y).coef)
    Z = (X - X.mean(0)) / X.std(0)
    for q in (0.0, 0.5, 1.05, 1.5, 2.0):
        fit = jr.fit(jr.Bridge(0.1, q=q), X, y)
        coef, pull = standardised(fit, X, y)
        used = np.abs(coef) > 1e-9
        assert used[:2].all() and (q > 1 or not used.all())
        close(pull[used] + 1, 0.1 * q * np.sign(coef[used]) * np.abs(coef[used]) ** (q - 1) + 1, 1e-8)
    expected = optimize.minimize(
        lambda b: np.mean((y - y.mean() - Z @ b) ** 2) / 2 + 0.1 * (np.abs(b) ** 1.5).sum(),
        np.ones(8),
        tol=1e-12,
    )
    close(jr.fit(jr.Bridge(0.1, q=1.5), X, y).coef * X.std(0), expected.x, 1e-4)


def test_an_own_penalty_gets_the_default_grid_and_cross_validation():
    import jax.numpy as jnp

    class Absolute:
        def value(self, coef):
            return jnp.abs(coef).sum()

        def prox(self, v, step):
            return v - jnp.clip(v, -step, step)

    X, y = problem(family="poisson")
    own, lasso = (
        jr.cross_validate(model, X, y, grid=6, folds=3, tol=1e-10)
        for model in (jr.Penalized(penalty=Absolute(), family="poisson"), jr.Lasso(family="poisson"))
    )
    close(own.grid, lasso.grid)
    close(own.mean, lasso.mean)
