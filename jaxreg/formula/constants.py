"""Levels, and values from a context, as JSON data.

Text, truth values, whole numbers, finite floats and lists are themselves. Any other is `{its type: its content}`.
"""

import datetime
import decimal
import math
from typing import Any

import numpy as np

from jaxreg.extras import require

_MICROSECOND = datetime.timedelta(microseconds=1)


def encoded(value: Any) -> Any:
    match value:
        case float() if not math.isfinite(value):
            return {"float": str(float(value))}
        case np.bool_() | np.integer() | np.floating() | np.str_() if not isinstance(value, np.timedelta64):
            return encoded(value.item())
        case None | bool() | int() | float() | str():
            return value
        case list() | tuple():
            items = list(map(encoded, value))
            return items if isinstance(value, list) else {"tuple": items}
        case np.ndarray() if value.dtype in (bool, np.int64, np.float64):
            return {"array": encoded(value.tolist())}
        case datetime.datetime():
            return {"datetime": value.isoformat()}
        case datetime.date():
            return {"date": value.isoformat()}
        case datetime.time():
            return {"time": value.isoformat()}
        case datetime.timedelta():
            return {"microseconds": value // _MICROSECOND}
        case decimal.Decimal():
            return {"decimal": str(value)}
        case _ if isinstance(value, require("pandas", "formula").Interval):
            return {"interval": encoded([value.left, value.right, value.closed])}
    raise ValueError(f"{value!r} is a {type(value).__name__}, which cannot be stored; convert it to text or numbers")


def decoded(data: Any) -> Any:
    match data:
        case None | bool() | int() | float() | str():
            return data
        case list():
            return list(map(decoded, data))
        case {"float": str(text)}:
            return float(text)
        case {"tuple": list(items)}:
            return tuple(decoded(items))
        case {"array": items}:
            return np.array(decoded(items))
        case {"datetime": str(text)}:
            return datetime.datetime.fromisoformat(text)
        case {"date": str(text)}:
            return datetime.date.fromisoformat(text)
        case {"time": str(text)}:
            return datetime.time.fromisoformat(text)
        case {"microseconds": int(count)}:
            return count * _MICROSECOND
        case {"decimal": str(text)}:
            return decimal.Decimal(text)
        case {"interval": [left, right, str(closed)]}:
            pandas = require("pandas", "formula")
            return pandas.Interval(*pandas.Series(decoded([left, right])).tolist(), closed)
    raise ValueError(f"{data!r} is not a stored value")
