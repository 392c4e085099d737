"""What the verbs need to know about any model."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.failure import Fault
from jaxreg.core.linalg import log_spaced
from jaxreg.core.padding import resized
from jaxreg.core.tree import Array, Node, is_traced, namespace, static
from jaxreg.data import frames
from jaxreg.data.convert import as_array
from jaxreg.data.dataset import Dataset
from jaxreg.families import Family, Gaussian
from jaxreg.models.problem import Cost, Plan, Problem, Settings
from jaxreg.results import text
from jaxreg.results.fit import Fit
from jaxreg.smoothing.additive import Terms
from jaxreg.solvers.accuracy import Accuracy

DEFAULT_POINTS = 100  # of a grid


class Range(NamedTuple):
    """The values that a setting may take."""

    low: float = 0.0
    high: float = np.inf
    simpler: int = 1  # +1 if larger values give simpler models, -1 if smaller ones do
    per: str | None = None  # such as "column" or "group" for an array; None for one number
    open: bool = False  # `low` itself is excluded
    finite: bool = True
    fixed: bool = False  # compiled in: a count, or a share of the rows
    whole: bool = False
    tuned_above: float = -np.inf  # below this the fit has no derivative in it
    unnamed: float = 1.0  # for the columns that a dict by name leaves out

    def excludes(self, value: Array) -> Array:
        inside = (value > self.low if self.open else value >= self.low) & (value <= self.high)
        return ~(inside & (value > -np.inf) & (value < np.inf) if self.finite else inside)

    def describe(self) -> str:
        if self.low == -np.inf:
            return "a number"
        kind = "a whole number" if self.whole else "a finite number"
        start = f"{kind} {'above' if self.open else 'of at least'} {self.low:g}"
        return start if self.high == np.inf else f"{start} and at most {self.high:g}"


def setting(*, default: Any = None, kw_only: bool = True, **limits: Any) -> Any:
    """A numeric field that verbs can check, sweep and tune."""
    within = Range(**limits)
    return dataclasses.field(default=default, kw_only=kw_only, metadata={"range": within, "static": within.fixed})


def option(*, default: Any) -> Any:
    """A string or a flag, which is compiled in."""
    return static(default=default, kw_only=True)


class Model[FitType: Fit](Node):
    """An immutable description of what to fit. `replace` gives a changed copy."""

    path_param: ClassVar[str | None] = None  # the setting that a path runs along
    alternatives: ClassVar[tuple[str, ...]] = ()  # other ways to fix the first setting
    optional: ClassVar[bool] = False  # the model can choose the first setting itself
    ragged: ClassVar[bool] = False  # the default grid is padded by repeating its last point
    ends_at_failure: ClassVar[bool] = False  # the default grid may run past what the rows support, and is cut there
    selects_columns: ClassVar[bool] = False  # it sets the coefficients of some to exactly 0
    prepares_with: ClassVar[tuple[str, ...]] = ()  # the continuous settings that `prepare` cannot do without
    pads_columns: ClassVar[bool] = False  # columns of zeros change neither the fit nor its program

    shares_path_with: ClassVar[tuple[str, ...]] = ()  # the settings whose values are all served by one path
    needs_columns: ClassVar[bool] = True  # it cannot fit an intercept alone
    takes_start: ClassVar[bool] = True  # its solver, if it iterates, can begin from a guess at the coefficients
    takes_smooths: ClassVar[bool] = False  # `s()` in a formula. Its first setting has an entry for each

    family = cast(Family, Gaussian())  # a field, in the models that take one
    solved: bool = static(default=False, init=False)  # the first setting was worked out from an alternative

    def __post_init__(self) -> None:
        for name, within in self.ranges().items():
            value = getattr(self, name)
            if value is None or (isinstance(value, jax.Array) and not within.fixed):
                continue
            if isinstance(value, Mapping) and within.per == "column":
                vars(self)[name] = {str(column): entry for column, entry in value.items()}
                continue
            if within.fixed:
                vars(self)[name] = fixed_value(name, value, within)
            elif not isinstance(value, int | float):
                vars(self)[name] = as_array(value, name)
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            if isinstance(field.default, bool) and not isinstance(getattr(self, field.name), bool | np.bool_):
                raise TypeError(f"{field.name} must be True or False; got {getattr(self, field.name)!r}")

    @classmethod
    @functools.cache
    def ranges(cls) -> dict[str, Range]:
        return {f.name: f.metadata["range"] for f in dataclasses.fields(cls) if "range" in f.metadata}  # type: ignore[arg-type]

    @classmethod
    def settings_by_column(cls) -> list[str]:
        return [name for name, within in cls.ranges().items() if within.per == "column"]

    @property
    def has_intercept(self) -> bool:
        return getattr(self, "intercept", True) and not self.family.shift_invariant

    @property
    def centres(self) -> bool:
        """Whether a shift of X leaves the fit as it is."""
        return self.has_intercept or self.family.shift_invariant

    @property
    def centres_y(self) -> bool:
        """The same for y."""
        return (self.family.shifts_with_y and self.has_intercept) or self.family.shift_invariant

    def iterates(self, plan: Plan) -> bool:
        """Whether it uses the shared solver, which can run out of steps."""
        return False

    def method(self, plan: Plan) -> tuple[Any, ...]:
        """The choices of algorithm that follow from the sizes. Padding must leave them as they are."""
        return plan.is_tall, plan.p <= plan.n, plan.p + 1 < plan.n, self.iterates(plan)

    def replace(self, **changes: Any) -> Self:
        """A copy with some settings changed. Setting `lam` clears `bound` or `df`, and the reverse."""
        return dataclasses.replace(self.unset(*changes), **changes)  # type: ignore[type-var]

    def unset(self, *names: str) -> Self:
        """Without a first setting that was solved for, nor anything that would compete with `names`."""
        group = (self.path_param, *self.alternatives)
        if any(name in group for name in names):
            return self._with(**{name: None for name in group if name}, solved=False)
        return self._with(**{str(self.path_param): None}, solved=False) if self.solved else self

    def with_params(self, settings: Settings) -> Self:
        ranges = self.ranges()
        known = {
            name: value.item() if ranges[name].fixed and not (value.ndim or is_traced(value)) else value
            for name, value in settings.items()
            if name in ranges
        }
        model = self._with(**known)
        return model._with(solved=any(getattr(model, name) is not None for name in self.alternatives))

    def with_column_names(self, names: tuple[str, ...] | None) -> Self:
        """With an array in place of each setting that is a dict by column name."""
        arrays = {}
        for name in self.settings_by_column():
            if isinstance(by_name := getattr(self, name), dict):
                xp = namespace(*by_name.values())
                values = xp.full(len(names or ()), self.ranges()[name].unnamed)
                for column, value in sorted(by_name.items()):  # a term comes before its own columns
                    values = xp.where(frames.columns_named(column, names, name), value, values)
                arrays[name] = values if by_name else None
        return self._with(**arrays)

    def padded_to(self, n: int, p: int) -> Self:
        """With its arrays padded as the rows and columns of X are."""
        arrays = {name: getattr(self, name) for name in self.settings_by_column()}
        return self._with(**{name: resized(value, p, fill=1) for name, value in arrays.items() if np.ndim(value)})

    def without_rows(self) -> Self:
        """Without any option that has an entry for each row."""
        return self

    def with_terms(self, terms: Array) -> Self:
        """For a formula. `terms (p,)` numbers the term that each column came from."""
        return self

    def with_smooths(self, terms: Terms) -> Self:
        """For a formula, if it `takes_smooths`."""
        raise NotImplementedError

    def in_effect(self, name: str, p: int) -> Array | None:
        """A setting's value, with its default written out."""
        value = getattr(self, name)
        if self.ranges()[name].per == "column" and np.ndim(value) == 0:
            return np.ones(p, np.float32) * (1 if value is None else value)
        return value

    def check(self, n: int, p: int) -> None:
        """Raise if the settings do not suit each other, or data of this shape."""
        chosen = [name for name in (self.path_param, *self.alternatives) if name and getattr(self, name) is not None]
        if len(chosen) > 1:
            raise ValueError(f"give only one of {' and '.join(chosen)}")
        if self.path_param and not chosen and not self.optional:
            ways = " or ".join((self.path_param, *self.alternatives))
            raise ValueError(f"{type(self).__name__} needs a value of {ways} here; path and cross_validate sweep it")
        for name, within in self.ranges().items():
            value = getattr(self, name)
            if within.per == "column" and value is not None and np.shape(value) not in ((), (p,)):
                raise ValueError(
                    f"{name} must have one entry for each of the {p} columns of X; got shape {np.shape(value)}"
                )

    def faults(self) -> Iterator[Fault]:
        """Rules about the values of the settings."""
        for name, within in self.ranges().items():
            if not within.fixed and (value := getattr(self, name)) is not None:
                axes = (within.per or "position",) * np.ndim(value)
                yield Fault(within.excludes(value), f"{name} must be {within.describe()}", axes)

    def leaves_out_cheaply(self, p: int) -> bool:
        """Whether its problem can predict each row from all the others in one pass, if its splits are `row_by_row`."""
        return False

    def leaves_out_by_leverage(self, weighted: bool) -> bool:
        """Whether the fit without a row follows exactly from that row's residual and leverage."""
        return False

    def default_values(self, n: int, p: int, count: int | None) -> Array | int:
        """The default grid if the shape of X decides it; else its length, for `Problem.default_grid` to fill."""
        return int(count or DEFAULT_POINTS)

    def default_axes(self) -> dict[str, Array]:
        """Values of any other settings that a sweep visits because they are unset."""
        return {}

    def with_longer_grid(self) -> Self | None:
        """For a `ragged` default grid that has no padding left: a copy with room for more points, if it may need it."""
        return None

    def shared_grid(self, values: Array) -> Array:
        """One grid from the default grids `(..., count, targets)`: from the simplest start to the furthest end."""
        top, bottom = jnp.nanmax(values[..., :1, :], -1), jnp.nanmin(values[..., -1:, :], -1)
        return log_spaced(top, bottom, values.shape[-2])

    def check_plan(self, plan: Plan) -> None:
        """Refuse a job that this model cannot do at these sizes, which are not padded."""

    def cost(self, plan: Plan) -> Cost:
        raise NotImplementedError

    def prepare(self, data: Dataset, plan: Plan) -> Any:
        """The work on X that every target and every point of the grid shares."""
        raise NotImplementedError

    def shared_fields(self, prepared: Any) -> dict[str, Any]:
        """Large fields that all its fits share, which are added after the loops so that they are held once."""
        return {}

    def make_problem(self, prepared: Any, data: Dataset, accuracy: Accuracy, plan: Plan) -> Problem:
        raise NotImplementedError

    def __repr__(self) -> str:
        shown = {
            field.name: getattr(self, field.name)
            for field in sorted(dataclasses.fields(self), key=lambda field: bool(field.kw_only))  # type: ignore[arg-type]
            if field.init and field.repr and text.number(getattr(self, field.name)) != text.number(field.default)
        }
        return f"{type(self).__name__}({', '.join(f'{name}={text.number(value)}' for name, value in shown.items())})"


def fixed_value(name: str, value: Any, within: Range) -> float:
    if is_traced(value):
        raise TypeError(f"{name} is compiled in, so it cannot be traced; pass a Python number")
    number = as_array(value, name)
    if number.ndim or within.excludes(number) or (within.whole and number != int(number)):
        raise ValueError(f"{name} must be {within.describe()}; got {value}")
    return int(number) if within.whole else float(number)
