import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import close, curve, problem, slope, weights

import jaxreg as jr

pytestmark = pytest.mark.usefixtures("x64")

MODELS = {
    "wide lasso": (lambda t: jr.Lasso(0.2 * t), (40, 300)),
    "wide ridge": (lambda t: jr.Ridge(t, penalty_factor=t ** np.linspace(-1, 1, 50)), (30, 50)),
    "ridge df": (lambda t: jr.Ridge(df=3 * t), (60, 8)),
    "lasso bound": (lambda t: jr.Lasso(bound=1.5 * t), (60, 8)),
    "limits": (lambda t: jr.ElasticNet(0.05, l1_ratio=t / 2, upper=0.4 * t), (60, 8)),
    "huber": (lambda t: jr.Lasso(0.05, family=jr.families.Huber(t)), (60, 8)),
    "groups": (
        lambda t: jr.GroupLasso(0.2, groups=np.arange(8) // 2, group_weights=t ** np.arange(4.0)),
        (60, 8),
    ),
    "fused bound": (lambda t: jr.FusedLasso(bound=(t, 1.6 * t**2)), (60, 8)),
    "bridge": (lambda t: jr.Bridge(0.1, q=1.4 * t), (60, 8)),
    "stagewise lars": (lambda t: jr.Lars(0.02 * t, kind="stagewise"), (30, 8)),
    "wide pcr": (lambda t: jr.PCR(3), (30, 50)),
    "evidence": (lambda t: jr.BayesianRidge(), (60, 8)),
    "gcv spline": (lambda t: jr.SmoothingSpline(), None),
    "robust loess": (lambda t: jr.Loess(0.5, robust=1), None),
}


@pytest.mark.parametrize("name", MODELS)
def test_reverse_mode_matches_differences(name):
    """One number moves the settings, X, y and the weights together."""
    build, shape = MODELS[name]
    X, y = problem(*shape) if shape else curve()
    rng = np.random.default_rng(2)
    dX, dy, w = rng.normal(size=X.shape), rng.normal(size=len(y)), weights(len(y))

    def loss(t):
        fit = jr.fit(build(t), X + (t - 1) * dX, y + (t - 1) * dy, weights=w**t)
        return (fit.predict(X[:9] + 0.1) * dy[:9]).sum()

    both = jax.jit(jax.value_and_grad(loss))
    close(
        both(1.0)[1],
        slope(lambda t: both(t)[0], 1.0, 1e-6 if shape else 1e-5),
        2e-2 if name == "gcv spline" else 1e-4,
    )


def test_forward_mode_and_second_derivatives_of_cv_loss():
    X, y = problem(family="binomial")
    first = jax.jit(jax.jacfwd(lambda lam: jr.cv_loss(jr.Ridge(lam, family="binomial"), X, y, folds=3)))
    close(jax.grad(first)(0.1), slope(first, 0.1), 1e-5)


def test_columns_held_at_a_limit_of_zero_follow_it():
    X, y = problem(40, 300, correlation=0.0)
    both = jax.jit(jax.value_and_grad(lambda lower: jr.fit(jr.Lasso(0.05, lower=lower), X, y).predict(X[:3]).sum()))
    close(both(0.0)[1], (both(0.0)[0] - both(-1e-7)[0]) / 1e-7, 1e-4)


def test_a_failed_solve_has_a_nan_gradient():
    X, y = problem()
    gradient = jax.jit(jax.grad(lambda lam, y: jr.cv_loss(jr.Lasso(lam), X, y, folds=3), (0, 1)))
    assert np.isnan(gradient(-1.0, y)[0]) and np.isnan(gradient(100.0, y * np.r_[np.nan, np.ones(59)])[0])
    assert gradient(100.0, y)[0] == 0


def test_tune_ends_where_the_gradient_vanishes():
    X, y = problem(80, 12)
    blocks = np.arange(12) // 3
    tuned = jr.tune(jr.Ridge(), X, y, params=("lam", "penalty_factor"), blocks=blocks, folds=4)
    assert tuned.loss == tuned.history.min() < 0.97 * tuned.history[0] and len(tuned.history) < 200
    factors = tuned.model.penalty_factor
    assert (factors == factors[::3][blocks]).all() and factors.argmin() == 0
    gradient = jax.grad(
        lambda v: jr.cv_loss(tuned.model.replace(penalty_factor=factors * jnp.exp(v)[blocks]), X, y, folds=4)
    )
    assert np.abs(gradient(np.zeros(4))).max() < 2e-3


def test_tune_takes_any_optimiser_and_escapes_a_flat_start():
    X, y = problem()
    grid_best = jr.cross_validate(jr.Lasso(), X, y, folds=4, keep=()).mean.min()
    tuned = jax.jit(lambda lam: jr.tune(jr.Lasso(lam), X, y, folds=4, optimizer=optax.adam(0.05), max_updates=30))(
        100.0
    )
    assert tuned.loss <= grid_best * (1 + 1e-4) < tuned.history[0]


def test_tune_refuses_what_has_no_gradient():
    X, y = problem(family="binomial")
    with pytest.raises(ValueError, match="discrete"):
        jr.tune(jr.PCR(), X, y)
    with pytest.raises(ValueError, match="steps"):
        jr.tune(jr.Lasso(family="binomial"), X, y, loss="auc")
