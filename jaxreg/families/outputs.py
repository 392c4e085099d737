"""Families with several linear predictors for each row, which are fitted together."""

from collections.abc import Iterator
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.distributions import stirling_remainder
from jaxreg.core.failure import Fault
from jaxreg.core.lanes import output_max, output_sum
from jaxreg.core.linalg import contract, gram, inner, safe_sqrt, x_log_x
from jaxreg.core.tree import Array, index, is_jax, is_traced, namespace
from jaxreg.data import frames
from jaxreg.data.convert import one_column
from jaxreg.data.survival import Survival
from jaxreg.data.variables import read_variable
from jaxreg.families.base import Curvature, ExponentialFamily, Family, Response
from jaxreg.families.standard import LEAST_SCORED_CHANCE, Gaussian, coded_as

_SHARE_ROUNDING = 1e-5
_FEW_CLASSES = 20  # beyond these, a y that is mostly distinct is taken for a measurement


class SeveralOutputs(Family):
    has_outputs = True

    def arrange(self, y: Array, weights: Array) -> Array:
        """With the outputs first, and room for the axes of lanes or points."""
        return y.T.reshape(y.shape[1], *[1] * max(weights.ndim - 1, 1), -1)

    def joint_df(self, df: Array, coef: Array) -> Array:
        return df.sum(0)

    def arrange_offset(self, offset: Array, weights: Array) -> Array:
        return self.arrange(offset, weights)

    def total(self, y: Array, eta: Array, weights: Array) -> Array:
        return super().total(y, eta, weights).sum(0)


class MultiGaussian(SeveralOutputs, Gaussian):
    """Half the squared error, summed over the outputs. Its likelihood gives them one variance."""

    def read(self, y: Any, n: int, classes: tuple[Any, ...] | None = None) -> Response:
        response = super().read(y, n)
        return response._replace(y=response.y.reshape(n, -1))

    def example(self, n: int) -> Array:
        return super().example(n)[:, None]

    def free_intercepts(self, y: Array) -> int:
        return len(y)

    def log_likelihood(self, y: Array, deviance: Array, weights: Array, count: Array) -> Array:
        return len(y) * super().log_likelihood(y, deviance / len(y), weights, count)


class SoftmaxCurvature(Curvature):
    """In each row, `diagonal` less the outer product of `root`."""

    root: Array  # the probabilities times the root of the weight

    def __call__(self, direction: Array) -> Array:
        return self.diagonal * direction - self.root * output_sum(self.root * direction)

    def of_lanes(self, lanes: Any) -> Self:
        return index(self, (slice(None), *lanes))

    def of_intercepts(self) -> Array:
        """The Hessian in the intercepts, `(..., classes, classes)`."""
        totals = jnp.moveaxis(self.diagonal.sum(-1), 0, -1)
        return totals[..., None] * np.eye(len(self.root), dtype=totals.dtype) - contract(
            "c...n,d...n->...cd", self.root, self.root
        )

    def scores(self, columns: Array, gradient: Array) -> Array:
        return (gradient[:, None] * columns).reshape(-1, columns.shape[-1])

    def gram(self, columns: Array) -> Array:
        classes, m = len(self.root), len(columns)
        blocks = contract("cin,jn->cij", self.diagonal[:, None] * columns, columns)
        blocks = blocks[:, :, None] * np.eye(classes, dtype=blocks.dtype)[:, None, :, None]
        shared = (self.root[:, None] * columns).reshape(classes * m, -1)
        return blocks.reshape(classes * m, -1) - gram(shared.T)


class Multinomial(SeveralOutputs, ExponentialFamily):
    """The negative log-likelihood of classes whose probabilities are the softmax of one linear predictor each.

    y holds a label for each row. Under a transform, pass `(n, classes)` shares that sum to 1, such as a one-hot code.

    References:
        McCullagh and Nelder (1989), "Generalized Linear Models".

    Examples:
        >>> labels = np.array(["a", "b", "c"])[X[:, :3].argmax(1)]
        >>> fit = jr.fit(jr.Lasso(0.05, family="multinomial"), X, labels)
        >>> fit.coef.shape, fit.predict(X).shape, bool(np.mean(fit.classify(X) == labels) > 0.9)
        ((10, 3), (200, 3), True)
    """

    couples_outputs = True
    known_dispersion = True
    losses = (*Family.losses, "misclassification")
    residual_kinds = ("response", "pearson")

    def read(self, y: Any, n: int, classes: tuple[Any, ...] | None = None) -> Response:
        column = one_column(y)
        if isinstance(y, Survival) or frames.is_frame(column) or np.ndim(column) != 1:
            response = super().read(y, n)
            if response.y.shape[1:] < (2,):
                raise ValueError(f"y must hold a label for each row, or a share for each class; got {response.y.shape}")
            return response._replace(classes=classes or frames.column_names(y) or tuple(range(response.y.shape[1])))
        if is_traced(column):
            raise TypeError("the classes of a traced y are unknown; pass jax.nn.one_hot(y, classes) in its place")
        classes = classes or _classes_of(column)
        codes = super().read(coded_as(column, classes), n).y[:, None]
        shares = codes == np.arange(len(classes))
        shares = np.where(np.isnan(codes), np.nan, shares) if np.isnan(codes).any() else shares
        return Response(jnp.asarray(shares) if is_jax(column) else shares, [], classes)

    def example(self, n: int) -> Array:
        return np.eye(2)[np.arange(n) % 2]

    def faults(self, y: Array) -> Iterator[Fault]:
        bad = (y < 0).any(1, keepdims=True) | (namespace(y).abs(y.sum(1, keepdims=True) - 1) > _SHARE_ROUNDING)
        message = "y must hold labels, or shares that sum to 1 in each row; pass the totals of counts as weights"
        yield Fault(bad, message, ("row",))

    def mean(self, eta: Array) -> Array:
        odds = jnp.exp(_less_largest(eta))
        return odds * (1 / output_sum(odds))

    def loss(self, y: Array, eta: Array) -> Array:
        return x_log_x(y) - y * _log_softmax(eta)

    def held_out_loss(self, y: Array, eta: Array, test_weights: Array, train_weights: Any) -> Array:
        log_chance = jnp.clip(_log_softmax(eta), np.log(LEAST_SCORED_CHANCE), np.log1p(-LEAST_SCORED_CHANCE))
        return inner(test_weights, output_sum(jnp.where(test_weights > 0, x_log_x(y) - y * log_chance, 0)))

    def derivatives(self, y: Array, eta: Array, weights: Array) -> tuple[Array, SoftmaxCurvature]:
        return self.derivatives_from_odds(y, self.odds(eta, weights), weights)

    def odds(self, eta: Array, weights: Array) -> Array:
        """Against the likeliest class, in the rows that count."""
        return jnp.exp(_less_largest(jnp.where(weights > 0, eta, 0)))

    def derivatives_from_odds(self, y: Array, odds: Array, weights: Array) -> tuple[Array, SoftmaxCurvature]:
        chance = odds * (1 / output_sum(odds))
        return weights * (chance - y), SoftmaxCurvature(weights * chance, safe_sqrt(weights) * chance)

    def slopes(self, y: Array, eta: Array) -> tuple[Array, Array]:
        """The second is the variance as Pearson's statistic takes it."""
        return self.mean(eta) - y, self.mean(eta)

    def has_solution(self, y: Array, weights: Array) -> Array:
        return (inner(weights, y) > 0).sum(0) > 1

    def predicted_class(self, eta: Array) -> Array:
        return eta.argmax(0)

    def misclassified(self, y: Array, eta: Array) -> Array:
        return 1 - jnp.take_along_axis(y, self.predicted_class(eta)[None], 0)

    def joint_df(self, df: Array, coef: Array) -> Array:
        """A column that has a coefficient in every class has one more than the loss can tell apart."""
        return jnp.maximum(df.sum(0) - (coef != 0).all(0).sum(-1), 0)

    def free_intercepts(self, y: Array) -> int:
        return len(y) - 1

    def log_likelihood(self, y: Array, deviance: Array, weights: Array, count: Array) -> Array:
        """A share is that of `weights` trials."""
        return stirling_remainder(weights).sum() - stirling_remainder(weights * y).sum() - deviance / 2


def _less_largest(eta: Array) -> Array:
    return eta - output_max(lax.stop_gradient(eta))


def _log_softmax(eta: Array) -> Array:
    shifted = _less_largest(eta)
    return shifted - jnp.log(output_sum(jnp.exp(shifted)))


def _classes_of(labels: Any) -> tuple[Any, ...]:
    variable = read_variable(np.asarray(labels) if is_jax(labels) else labels)
    classes = variable.as_factor().levels
    if len(classes) < 2:
        raise ValueError(f"y must hold at least two classes for the multinomial family; got {list(classes)}")
    if not variable.declared and len(classes) > max(len(variable.values) / 2, _FEW_CLASSES):
        raise ValueError(f"y has {len(classes)} distinct values in {len(variable.values)} rows, too many for classes")
    return classes
