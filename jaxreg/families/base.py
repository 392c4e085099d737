"""What a solver needs to know about a loss."""

from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg.core.failure import Fault, not_finite
from jaxreg.core.linalg import contract, divide, inner, safe_sqrt
from jaxreg.core.programs import compiled, fetched, frozen
from jaxreg.core.tree import Array, Node, namespace
from jaxreg.data.convert import as_array, data_type
from jaxreg.data.survival import Survival

SURVIVAL_IS_FOR_COX = 'y must be jr.Survival(time, event) for family="cox", and for no other'
ROW_AXES = ("row", "target")
_PROBED_LOG_ETA, _PROBED_INTERVALS = 15.0, 61  # an odd count keeps 0 inside an interval
_LEAST_JUMP = 1e-3  # of the slope, that counts as a kink


class Curvature(Node):
    """The Hessian of a loss in the linear predictor. Here it is diagonal."""

    diagonal: Array

    def __call__(self, direction: Array) -> Array:
        return self.diagonal * direction

    def of_lanes(self, lanes: Any) -> Self:
        """For an index into the axes of training sets and settings."""
        return self._with(diagonal=self.diagonal[lanes])

    def gram(self, columns: Array) -> Array:
        """The Hessian in the coefficients of `columns (m, n)`, for one training set. Outputs are joined."""
        weighted = lax.optimization_barrier(columns * safe_sqrt(self.diagonal))
        return contract("...in,...jn->...ij", weighted, weighted)

    def scores(self, columns: Array, gradient: Array) -> Array:
        """Each row's part `(m, n)` of the gradient in those coefficients, given the `gradient` in eta."""
        return columns * gradient


class Response(NamedTuple):
    y: Any
    data_types: list[np.dtype[Any]]  # the precision that it asks for
    classes: tuple[Any, ...] | None = None  # if it came as two labels
    in_days: bool = False  # it came as durations
    strata: tuple[Any, ...] | None = None  # their labels


class Family(Node):
    """A loss that is smooth and convex in the linear predictor `eta`, and a sum over rows.

    Subclass it and write `loss`; derivatives come from JAX. Annotated attributes become constructor
    arguments that can be differentiated. Write `mean` too if the link is not the identity.

    Examples:
        >>> class LogCosh(jr.families.Family):
        ...     def loss(self, y, eta):
        ...         return jnp.logaddexp(y - eta, eta - y) - jnp.log(2.0)
        >>> bool(jr.fit(jr.Lasso(0.1, family=LogCosh()), X, y).converged)
        True
    """

    shifts_with_y: ClassVar[bool] = False  # the loss depends on y - eta alone
    shift_invariant: ClassVar[bool] = False  # a shift of eta or of y leaves it as it is, so there is no intercept
    separable: ClassVar[bool] = True  # it is a sum over rows
    has_outputs: ClassVar[bool] = False  # y is `(n, outputs)` for one fit, and eta has a first axis of them
    couples_outputs: ClassVar[bool] = False  # the Hessian has terms between them
    known_dispersion: ClassVar[bool] = False  # it is 1, so tests use the normal distribution
    residual_kinds: ClassVar[tuple[str, ...]] = ("response", "pearson", "deviance")  # the first is the default
    losses: ClassVar[tuple[str, ...]] = ("deviance", "mse", "mae")  # that can score its held-out rows

    @property
    def is_least_squares(self) -> bool:
        return False

    def loss(self, y: Array, eta: Array) -> Array:
        """Each row's loss, elementwise. Twice this is the deviance, so make it 0 at a perfect fit."""
        raise NotImplementedError(f"family {type(self).__name__} must define loss(self, y, eta)")

    def mean(self, eta: Array) -> Array:
        """The prediction on the response scale."""
        return eta

    def initial_eta(self, mean: Array) -> Array:
        """Where the search for an intercept starts, given the mean of y. The link, if it is known, is best."""
        return jnp.zeros_like(mean)

    def read(self, y: Any, n: int, classes: tuple[Any, ...] | None = None) -> Response:
        """The caller's y, for n rows of X. `classes` are the labels of an earlier fit."""
        if isinstance(y, Survival):
            raise TypeError(SURVIVAL_IS_FOR_COX)
        values = as_array(y, "y")
        if values.ndim not in (1, 2) or len(values) != n or not values.size:
            raise ValueError(f"y must have shape ({n},) or ({n}, targets), to match the rows of X; got {values.shape}")
        return Response(values, data_type(y, values))

    def values(self, y: Any) -> Array:
        """The part of a response that is measured on a scale, and may be centred."""
        return y

    def with_values(self, y: Any, values: Array) -> Any:
        return values

    def prepare(self, y: Any, live: Array) -> Any:
        """Once for each call. A deleted row takes a real response, since a loss may be undefined at 0."""
        xp = namespace(y, live)
        return y if xp is np and live.all() else xp.where(live, y.T, frozen(y[live.argmax()])[..., None]).T

    def example(self, n: int) -> Any:
        """Some response that it accepts."""
        return np.arange(n) % 2.0

    def held_out_loss(self, y: Any, eta: Array, test_weights: Array, train_weights: Any) -> Array:
        """The `total` of the test rows. The arguments are at those rows if it is `separable`, and else at all rows."""
        return self.total(y, eta, test_weights)

    def predicted_class(self, eta: Array) -> Array:
        """Its position among the classes."""
        raise ValueError(f"the {type(self).__name__} family has no classes; use predict")

    def misclassified(self, y: Array, eta: Array) -> Array:
        """The share of each row that is not in the predicted class."""
        raise NotImplementedError

    def joint_df(self, df: Array, coef: Array) -> Array:
        """A fit's degrees of freedom, from those of each output."""
        return df

    def free_intercepts(self, y: Any) -> int:
        return 1

    def baseline_hazard(self, y: Any, eta: Array, weights: Array) -> dict[str, Any] | None:
        """For a survival model, the fields that `SurvivalFit` adds."""
        return None

    def faults(self, y: Any) -> Iterator[Fault]:
        """Rules about the response and the family's own parameters."""
        return iter(())

    def faults_in_rows(self, y: Any, live: Array, exempt: Any = np.False_) -> Iterator[Fault]:
        """All rules about the response, in the `live` rows. The `exempt` targets may be NaN."""
        values = self.values(y)
        live = live.reshape(-1, *[1] * (values.ndim - 1))
        if np.ndim(missing := not_finite(values)):
            message = "y has NaN or infinity, or a missing value; drop the row or give it weight 0"
            yield Fault(missing & live & ~exempt, message, ROW_AXES)
        for fault in self.faults(y):
            yield fault._with(bad=fault.bad & live) if fault.axes else fault

    def smoothness_faults(self, dtype: Any) -> Iterator[Fault]:
        """The solvers take Newton steps, so the slope of a user's `loss` must not jump."""
        if type(self).slopes is Family.slopes and type(self).derivatives is Family.derivatives:
            yield Fault(
                fetched(frozen(self)._has_kink(np.dtype(dtype).name)),
                f"the loss of family {type(self).__name__} is not smooth: its slope jumps. Round the corner off, as "
                "jr.families.Huber does for the absolute error",
            )

    @compiled
    def _has_kink(self, dtype: str) -> Array:
        """Halve intervals of `eta`, keeping the half whose change in slope the curvature explains least.

        y is 1, which lies in the range of every usual family.
        """
        edges = jnp.sinh(jnp.linspace(-_PROBED_LOG_ETA, _PROBED_LOG_ETA, _PROBED_INTERVALS + 1, dtype=dtype))
        y = jnp.ones_like(edges[1:])

        def unexplained(low: Array, high: Array) -> Array:
            (slope_low, curvature_low), (slope_high, curvature_high) = self.slopes(y, low), self.slopes(y, high)
            return jnp.abs(slope_high - slope_low) - (high - low) * jnp.maximum(curvature_low, curvature_high)

        def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = ends
            middle = (low + high) / 2
            lower = unexplained(low, middle) >= unexplained(middle, high)
            return jnp.where(lower, low, middle), jnp.where(lower, middle, high)

        low, high = jax.lax.fori_loop(0, jnp.finfo(dtype).nmant + 1, halve, (edges[:-1], edges[1:]))
        size = jnp.abs(self.slopes(y, edges[:-1])[0]) + jnp.abs(self.slopes(y, edges[1:])[0])
        return (unexplained(low, high) > _LEAST_JUMP * size + np.sqrt(jnp.finfo(dtype).eps)).any()

    def arrange(self, y: Any, weights: Array) -> Any:
        """The response in the form that `total` and `derivatives` take, beside these same weights."""
        return y

    def arrange_offset(self, offset: Array, weights: Array) -> Array:
        """In the form of eta."""
        return offset

    def has_solution(self, y: Any, weights: Array) -> Array:
        """Whether the model with an intercept alone has a finite fit, for each set of weights."""
        return jnp.ones((*weights.shape[:-1], 1), bool)

    def total(self, y: Any, eta: Array, weights: Array) -> Array:
        """The weighted loss, summed over the last axis, which is kept."""
        return inner(weights, self.loss(y, _counted(eta, weights)))

    def derivatives(self, y: Any, eta: Array, weights: Array) -> tuple[Array, Curvature]:
        """The gradient and Hessian of `total` in `eta`."""
        slope, curvature = self.slopes(y, _counted(eta, weights))
        return weights * slope, Curvature(weights * curvature)

    def slopes(self, y: Array, eta: Array) -> tuple[Array, Array]:
        """The first two derivatives of `loss`."""
        return jax.jvp(jax.grad(lambda eta: self.loss(y, eta).sum()), (eta,), (jnp.ones_like(eta),))

    def information(self, y: Any, eta: Array, weights: Array) -> Curvature:
        """What standard errors are based on. Without a distribution to take its mean over, it is the Hessian."""
        return self.derivatives(y, eta, weights)[1]

    def residuals(self, kind: str, y: Any, eta: Array, weights: Array) -> Array:
        """One of `residual_kinds`. The squares of Pearson's sum to the dispersion times their degrees of freedom."""
        if kind == "response":
            return y - self.mean(eta)
        slope = self.slopes(y, eta)[0]
        if kind == "deviance":
            return -jnp.sign(slope) * safe_sqrt(2 * weights * self.loss(y, eta))
        return -slope * safe_sqrt(divide(weights, self._variance_of_slope(y, eta, weights)))

    def _variance_of_slope(self, y: Array, eta: Array, weights: Array) -> Array:
        """Over the dispersion. Huber's choice for an M-estimator is the mean curvature."""
        return self.information(y, eta, weights).diagonal.sum() / weights.sum()

    def restricted_dispersion(self, deviance: Array, pearson: Array, weights: Array, residual_df: Array) -> Array:
        """For REML, from the penalised deviance and Pearson statistic. Many zeros in y would bias the first."""
        return pearson / residual_df

    def curvature_bound(self, y: Any, eta: Array) -> Array:
        """Curvature for each row, of which a damped Newton step adds a share to the true one."""
        return jnp.ones((), eta.dtype)

    def log_likelihood(self, y: Any, deviance: Array, weights: Array, count: Array) -> Array:
        """Where y has units, its scale is unknown and is estimated, as for least squares."""
        if not self.shifts_with_y:
            return -deviance / 2
        log_weights = jnp.log(jnp.where(weights > 0, weights, 1)).sum()
        return (log_weights - count * jnp.log(2 * jnp.pi * deviance / count) - count) / 2

    @property
    def scale_parameters(self) -> int:
        """Those that `log_likelihood` estimates, for AIC to count."""
        return int(self.shifts_with_y)

    def sample_size(self, y: Any, weights: Array, count: Array) -> Array:
        """The n of BIC."""
        return count

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value}' for name, value in vars(self).items())})"


class ExponentialFamily(Family):
    """A family whose loss is half the deviance of an exponential dispersion model."""

    def information(self, y: Array, eta: Array, weights: Array) -> Curvature:
        """Fisher's. The Hessian is linear in y, so its mean is its value at the mean of y."""
        return super().information(self.mean(_counted(eta, weights)), eta, weights)

    def _variance_of_slope(self, y: Array, eta: Array, weights: Array) -> Array:
        return self.slopes(self.mean(eta), eta)[1]


def _counted(eta: Array, weights: Array) -> Array:
    """A held-out row may overflow `exp`, and a weight of 0 does not hide infinity."""
    return jnp.where(weights > 0, eta, 0)
