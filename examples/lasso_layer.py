"""Train features by gradient through a lasso: its last layer is solved exactly at every step."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxreg as jr

rng = np.random.default_rng(0)
X = rng.normal(size=(600, 3)).astype(np.float32)
y = np.sin(2 * X[:, 0]) + np.abs(X[:, 1]) + 0.1 * rng.normal(size=600).astype(np.float32)
params = {"weights": jnp.asarray(rng.normal(size=(3, 16)) / 2), "bias": jnp.zeros(16), "log_lam": jnp.log(0.01)}
optimizer = optax.adam(0.05)


def held_out_error(params):
    features = jnp.tanh(X @ params["weights"] + params["bias"])
    # Standardising a learned feature that is nearly constant would make the gradient explode.
    fit = jr.fit(jr.Lasso(jnp.exp(params["log_lam"]), standardize=False), features[:300], y[:300])
    return jnp.mean((fit.predict(features[300:]) - y[300:]) ** 2)


@jax.jit
def update(params, state):
    error, gradient = jax.value_and_grad(held_out_error)(params)
    change, state = optimizer.update(gradient, state)
    return optax.apply_updates(params, change), state, error


state = optimizer.init(params)
for step in range(61):
    params, state, error = update(params, state)
    if step % 20 == 0:
        print(f"step {step}: held-out error {error:.4f}")
