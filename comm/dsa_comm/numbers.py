"""What counts as an integer or a number in the public API: Python's and NumPy's, but no bool."""

import math
import operator
from numbers import Real
from typing import Any

from dsa_comm.errors import SetupError


def as_int(value: Any) -> int | None:
    """`value` as a plain `int` if it could index a list and is not a bool; otherwise None."""
    if type(value) is int:
        return value
    if isinstance(value, bool) or str(getattr(value, "dtype", "")).endswith("bool"):
        return None
    try:
        return int(operator.index(value))
    except TypeError:
        return None


def as_float(value: Any) -> float | None:
    """`value` as a plain `float` if it is a real number and not a bool; otherwise None."""
    if isinstance(value, Real) and not isinstance(value, bool):
        return float(value)
    whole = as_int(value)
    return None if whole is None else float(whole)


def index_below(name: str, value: Any, end: int) -> int:
    """`value` as a plain `int` from 0 to `end - 1`. The error calls it `name`."""
    number = as_int(value)
    if number is None or not 0 <= number < end:
        raise SetupError(f"{name} must be from 0 to {end - 1}, got {value!r}")
    return number


def positive_seconds(name: str, value: Any) -> float:
    """`value` as a plain, finite `float` above 0. The error calls it `name`."""
    seconds = as_float(value)
    if seconds is None or not 0 < seconds < math.inf:
        raise SetupError(f"{name} must be a positive number of seconds, got {value!r}")
    return seconds


def positive_int(name: str, value: Any) -> int:
    """`value` as a plain `int` of at least 1. The error calls it `name`."""
    number = as_int(value)
    if number is None or number < 1:
        raise SetupError(f"{name} must be an int of at least 1, got {value!r}")
    return number
