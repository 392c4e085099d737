"""Families for a response of any sign, and for a binary one."""

from collections.abc import Iterator
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.distributions import stirling_remainder
from jaxreg.core.failure import Fault
from jaxreg.core.linalg import inner, x_log_x
from jaxreg.core.tree import Array, Converted, is_jax, is_traced, namespace
from jaxreg.data import frames
from jaxreg.data.convert import data_type, one_column
from jaxreg.data.survival import Survival
from jaxreg.data.variables import Variable, read_variable
from jaxreg.families.base import ROW_AXES, ExponentialFamily, Family, Response

LEAST_SCORED_CHANCE = 1e-5  # as glmnet, so that one confident miss cannot decide the curve
_CLIPPED_LOGIT = float(np.log(1 / LEAST_SCORED_CHANCE - 1))


class Gaussian(Family):
    """Half the squared error, `(y - eta)**2 / 2`.

    Examples:
        >>> float(jr.families.Gaussian().loss(3.0, 1.0))
        2.0
    """

    shifts_with_y = True

    @property
    def is_least_squares(self) -> bool:
        return type(self).loss is Gaussian.loss

    def loss(self, y: Array, eta: Array) -> Array:
        return (y - eta) ** 2 / 2

    def slopes(self, y: Array, eta: Array) -> tuple[Array, Array]:
        return eta - y, jnp.ones((), eta.dtype)


class Huber(Family):
    """Half the squared error up to a residual of `delta`, and linear beyond.

    Args:
        delta: In the units of y.

    References:
        Huber (1964), "Robust estimation of a location parameter".

    Examples:
        >>> wild = y + 100 * (np.arange(len(y)) == 0)
        >>> robust = jr.fit(jr.Lasso(0.0, family=jr.families.Huber(1.0)), X, wild)
        >>> bool(abs(robust.intercept - 1) < 0.2)
        True
    """

    delta: Converted[Array] = cast(Any, 1.345)

    shifts_with_y = True

    def loss(self, y: Array, eta: Array) -> Array:
        slope, _ = self.slopes(y, eta)
        return slope * (eta - y - slope / 2)

    def slopes(self, y: Array, eta: Array) -> tuple[Array, Array]:
        inside = jnp.abs(eta - y) <= self.delta
        return jnp.where(inside, eta - y, self.delta * jnp.sign(eta - y)), inside.astype(eta.dtype)

    def curvature_bound(self, y: Array, eta: Array) -> Array:
        """The weights of iteratively reweighted least squares, which follow the units of y."""
        return self.delta / jnp.maximum(jnp.abs(eta - y), self.delta)

    def faults(self, y: Array) -> Iterator[Fault]:
        yield Fault(~(self.delta > 0), "delta of the Huber family must be positive")


def _two_labels(y: Any) -> tuple[Any, tuple[Any, ...] | None]:
    """Any two labels become 0 and 1, in their declared order or else sorted. Shares stay as they are."""
    column = one_column(y)
    if frames.is_frame(column) or np.ndim(column) != 1 or not len(column):
        return y, None
    variable = Variable("number", column) if is_jax(column) else read_variable(column)
    if variable.kind == "number":
        xp, values = namespace(column), variable.values
        known = xp.isfinite(values)
        low, high = xp.where(known, values, np.inf).min(), xp.where(known, values, -np.inf).max()
        if (low >= 0 and high <= 1) or low >= high or (known & (values != low) & (values != high)).any():
            return y, None
        return xp.where(known, values == high, values), tuple(np.array([low, high], values.dtype).tolist())
    if len(variable.levels) != 2:
        found = f"{len(variable.levels)}: {list(variable.levels[:5])}" if variable.levels else variable.describe()
        raise ValueError(f'y must hold two labels for the binomial family, or use "multinomial"; got {found}')
    codes = np.where(variable.missing, np.nan, variable.values) if variable.missing.any() else variable.values
    return codes, variable.levels


def coded_as(y: Any, classes: tuple[Any, ...]) -> Array:
    """The position of each label among the `classes`, or NaN if it is missing."""
    variable = read_variable(one_column(y)).as_factor()
    if unseen := [level for level in variable.levels if level not in classes]:
        raise ValueError(f"y has the label {unseen[0]!r}, and the fit was made with {list(classes)}")
    return np.array([*map(classes.index, variable.levels), np.nan])[variable.values]


class Binomial(ExponentialFamily):
    """The logistic loss, for y from 0 to 1. For 0 or 1 it is `log(1 + exp(eta)) - y * eta`.

    References:
        McCullagh and Nelder (1989), "Generalized Linear Models".

    Examples:
        >>> round(float(jr.families.Binomial().loss(1.0, 0.0)), 3)
        0.693
    """

    known_dispersion = True
    losses = (*Family.losses, "misclassification", "auc")

    def read(self, y: Any, n: int, classes: tuple[Any, ...] | None = None) -> Response:
        if isinstance(y, Survival) or any(map(is_traced, jax.tree.leaves(y))):
            return super().read(y, n)
        codes, classes = _two_labels(y) if classes is None else (coded_as(y, classes), classes)
        response = super().read(codes, n)
        return response._replace(data_types=data_type(y, response.y), classes=classes)

    def held_out_loss(self, y: Array, eta: Array, test_weights: Array, train_weights: Any) -> Array:
        return self.total(y, jnp.clip(eta, -_CLIPPED_LOGIT, _CLIPPED_LOGIT), test_weights)

    def loss(self, y: Array, eta: Array) -> Array:
        tail = jnp.log1p(jnp.exp(-jnp.where(eta > 0, eta, -eta)))
        return tail + eta * jnp.where(eta > 0, 1 - y, -y) + (x_log_x(y) + (1 - y) * jnp.log1p(-jnp.where(y < 1, y, 0)))

    def mean(self, eta: Array) -> Array:
        return jax.nn.sigmoid(eta)

    def initial_eta(self, mean: Array) -> Array:
        return jnp.log(mean) - jnp.log1p(-mean)

    def predicted_class(self, eta: Array) -> Array:
        return (eta > 0).astype(np.int32)

    def misclassified(self, y: Array, eta: Array) -> Array:
        return jnp.where(eta > 0, 1 - y, y)

    def slopes(self, y: Array, eta: Array) -> tuple[Array, Array]:
        odds = jnp.exp(-jnp.where(eta > 0, eta, -eta))
        rarer = odds / (1 + odds)  # the smaller probability keeps its digits when the other rounds to 1
        return jnp.where(eta > 0, (1 - y) - rarer, rarer - y), rarer * (1 - rarer)

    def faults(self, y: Array) -> Iterator[Fault]:
        message = "y must lie between 0 and 1, or hold just two labels, for the binomial family"
        yield Fault((y < 0) | (y > 1), message, ROW_AXES)

    def has_solution(self, y: Array, weights: Array) -> Array:
        return (inner(weights, y) > 0) & (inner(weights, 1 - y) > 0)

    def log_likelihood(self, y: Array, deviance: Array, weights: Array, count: Array) -> Array:
        """A share is that of `weights` trials, as in R's `glm`."""
        trials, successes, failures = stirling_remainder(weights * jnp.stack([jnp.ones_like(y), y, 1 - y]))
        return (trials - successes - failures).sum() - deviance / 2
