"""The models that undo the lasso's shrinkage: the relaxed lasso, MCP and SCAD."""

import jax
import numpy as np
import pytest
from helpers import close, problem, slope, standardised

import jaxreg as jr

X, y = problem(60, 12, correlation=0.9)


def penalty_slope(name, size, lam, gamma):
    if name == "MCP":
        return np.maximum(lam - size / gamma, 0)
    return np.where(size <= lam, lam, np.maximum(gamma * lam - size, 0) / (gamma - 1))


def test_one_relaxed_sweep_blends_the_lasso_with_least_squares_on_its_columns():
    path = jr.path(jr.RelaxedLasso(), X, y, grid=10)
    assert path.grid["gamma"][:6].tolist() == [0, 0.25, 0.5, 0.75, 1, 0]
    for fit, lasso in zip(path, path.coef[4::5].repeat(5, 0)):
        refit = np.linalg.lstsq((X - X.mean(0)) * (lasso != 0), y - y.mean())[0]
        close(fit.coef + 1, fit.model.gamma * lasso + (1 - fit.model.gamma) * refit + 1)
    close(path.coef[4::5], [jr.fit(jr.Lasso(lam), X, y).coef for lam in path.grid["lam"][4::5]])


def test_a_fully_relaxed_logistic_fit_is_the_unpenalised_one_on_its_columns():
    X, y = problem(family="binomial")
    fit = jr.fit(jr.RelaxedLasso(0.08, gamma=0.0, family="binomial"), X, y)
    assert 0 < fit.df < 8
    close(fit.coef, jr.fit(jr.GLM("binomial"), X * (fit.coef != 0), y).coef)


@pytest.mark.parametrize("name", ["MCP", "SCAD"])
@pytest.mark.parametrize("step", [0.5, 6.0])
def test_the_prox_is_the_global_minimum(name, step):
    penalty, v, x = getattr(jr.penalties, name)(0.7, 3.0), np.linspace(-6, 6, 41), np.linspace(0, 6, 6001)
    values = np.append(0, np.cumsum(penalty_slope(name, (x[1:] + x[:-1]) / 2, 0.7, 3.0) * np.diff(x)))
    best = np.sign(v) * x[((x - abs(v[:, None])) ** 2 / 2 + step * values).argmin(1)]
    close(penalty.prox(v, step), best, 1e-3)
    close(penalty.value(x[::500]), values[::500].sum(), 1e-5)


def test_a_concave_fit_is_stationary_and_is_that_point_of_the_path():
    path = jr.path(jr.SCAD(), X, y)
    for point in path[10::20]:
        fit = jr.fit(point.model, X, y)
        coef, pull = standardised(fit, X, y)
        slopes = penalty_slope("SCAD", abs(coef), point.model.lam, 3.7)
        assert np.where(coef != 0, abs(pull - np.sign(coef) * slopes), abs(pull) - slopes).max() < 1e-12
        close(fit.coef, point.coef, 1e-2)


def test_a_wide_concave_path_is_stationary_at_every_point():
    X, y = problem(40, 300, correlation=0.9)
    path = jr.path(jr.MCP(), X, y)
    coef, pull = standardised(path, X, y)
    slopes = penalty_slope("MCP", abs(coef), path.grid[:, None], 3.0)
    assert np.where(coef != 0, abs(pull - np.sign(coef) * slopes), abs(pull) - slopes).max() < 1e-4 * path.grid[0]
    for point in path[20::25]:
        close(jr.fit(point.model, X, y).coef, point.coef, 1e-2)


def test_a_concave_fit_differentiates(x64):
    size = jax.jit(jax.value_and_grad(lambda lam: (jr.fit(jr.MCP(lam), *problem()).coef ** 2).sum()))
    close(size(0.3)[1], slope(lambda lam: size(lam)[0], 0.3), 1e-5)
    assert size(0.3)[1] != 0
