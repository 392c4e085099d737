"""Turn what users pass (lists, arrays, series, frames) into arrays, or say why not."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.core.tree import Array, is_traced
from jaxreg.data import frames
from jaxreg.data.variables import read_variable


def is_numeric(array: Array) -> bool:
    return array.dtype.kind in "biuf" or jax.dtypes.issubdtype(array.dtype, np.floating)


def as_array(value: Any, name: str) -> Array:
    """A numeric NumPy or JAX array."""
    if isinstance(value, np.ndarray | jax.Array) and type(value) is not np.ma.MaskedArray and value.dtype.kind == "f":
        return np.asarray(value) if isinstance(value, np.ndarray) else value
    if frames.is_frame(value):
        return frames.frame_values(value, name)
    if frames.is_series(value):
        return frames.numbers_of(read_variable(value), name)
    if isinstance(value, list | tuple) and value and isinstance(value[0], jax.Array):
        return jnp.asarray(value)
    if isinstance(value, np.ma.MaskedArray):
        value = np.ma.filled(value.astype(float), np.nan)
    try:
        array = value if isinstance(value, jax.Array) else np.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a rectangular array of numbers ({error})") from None
    if array.dtype.kind in "OUTmM" and value is not None:
        return frames.numbers_of(read_variable(array.ravel()), name).reshape(array.shape)
    if not is_numeric(array):
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}; encode it as numbers first")
    return array


def as_durations(value: Any, name: str) -> tuple[Array, bool]:
    """Numbers as they are, or durations in days; and whether they were durations."""
    if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)) and not frames.is_frame(value):
        variable = read_variable(value if frames.is_series(value) else np.ravel(value))
        if variable.kind == "date":
            raise TypeError(f"{name} holds dates; subtract each row's start, to give the time that has passed")
        if variable.kind == "duration":
            return variable.numbers().reshape(np.shape(value)), True
    return as_array(value, name), False


def is_sparse(value: Any) -> bool:
    return hasattr(value, "tocsc")


def data_type(value: Any, array: Array) -> list[np.dtype[Any]]:
    """The precision that `value` asks for. A list asks for none."""
    return [] if isinstance(value, list | tuple) else [array.dtype]


def as_matrix(X: Any) -> Any:
    """X as `(n, p)`. A SciPy sparse matrix stays as it is."""
    array = X if is_sparse(X) and X.ndim == 2 else as_array(X, "X")
    if not is_numeric(array):
        raise TypeError(f"X must hold real numbers, not {array.dtype}")
    if array.ndim not in (1, 2):
        raise ValueError(f"X must have shape (n, p), or (n,) for one predictor; got {array.shape}")
    return array[:, None] if array.ndim == 1 else array


def per_row(value: Any, name: str, n: int, *also: tuple[int, ...]) -> Array:
    """An array of shape `(n,)`, or of one of the shapes in `also`."""
    array = as_array(value, name)
    if array.shape not in [(n,), *also]:
        raise ValueError(f"{name} must have one entry for each of the {n} rows of X; got shape {array.shape}")
    return array


def whole_number(value: Any, name: str, least: int) -> int:
    if not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}; got {value!r}")
    return int(value)


def as_labels(value: Any, name: str) -> tuple[Array, Array]:
    """The sorted distinct labels, and each entry's position among them. Labels are static."""
    if is_traced(value):
        raise TypeError(f"{name} must be known when tracing; pass a NumPy array that is not an argument of jit")
    labels = np.asarray(one_column(value))
    if labels.ndim != 1:
        raise ValueError(f"{name} must be a sequence of labels; got shape {labels.shape}")
    if labels.dtype.kind in "fmMO" and (missing := read_variable(labels).missing).any():
        raise ValueError(f"{name} has a missing label: first at position {missing.argmax()}")
    try:
        return np.unique(labels, return_inverse=True)
    except TypeError:
        raise ValueError(f"{name} has labels of mixed types; make them all numbers or all text") from None


def one_column(value: Any) -> Any:
    """The column of a frame or matrix that has just one. Anything else stays as it is."""
    if frames.is_frame(value):
        return frames.column_at(value, 0) if len(frames.frame_names(value)) == 1 else value
    if isinstance(value, list | tuple):  # beside text, NumPy would make text of numbers and of NaN
        value = np.asarray(value, object if np.asarray(value).dtype.kind == "U" else None)
    return value[:, 0] if getattr(value, "shape", ())[1:] == (1,) else value
