"""Checks of plain arguments. A message names the call, what it got and what is allowed."""

import math
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np

from ._arrays import BFLOAT16


def real_number(call: str, name: str, value: Any) -> float:
    if type(value) is float:
        return value
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if isinstance(value, bool) or not isinstance(value, numbers.Real | BFLOAT16.type):
        raise TypeError(f"{call}: {name} must be a real number, got {type(value).__name__}")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{call}: {name} is too large for a float64") from None


def integer(call: str, name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{call}: {name} must be an integer, got {type(value).__name__}")
    return int(value)


def integer_within(call: str, name: str, value: Any, least: int, most: float = math.inf) -> int:
    number = value if type(value) is int else integer(call, name, value)
    if not least <= number <= most:
        allowed = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{call}: {name} must be {allowed}, got {number}")
    return number


def number_within(call: str, name: str, value: Any, least: float, most: float = math.inf) -> float:
    """It is finite."""
    number = real_number(call, name, value)
    if not least <= number <= most or number == math.inf:
        allowed = "finite and at least {:g}" if most == math.inf else "from {:g} to {:g}"
        raise ValueError(f"{call}: {name} must be {allowed.format(least, most)}, got {number}")
    return number


def flag(call: str, name: str, value: Any) -> bool:
    if type(value) is not bool and type(value) is not np.bool_:
        raise TypeError(f"{call}: {name} must be True or False, got {type(value).__name__}")
    return bool(value)


def as_columns(call: str, given: dict[str, Any]) -> list[list[Any]]:
    """Arguments by name, which each have an item for each member of a batch, as lists."""
    for name, value in given.items():
        if not isinstance(value, Iterable):
            raise TypeError(f"{call}: {name} must be a sequence, got {type(value).__name__}")
    columns = [list(value) for value in given.values()]
    if len({*map(len, columns)}) > 1:
        raise ValueError(
            f"{call}: {', '.join(given)} must be equally long, got {[*map(len, columns)]}"
        )
    return columns


def check_type(call: str, name: str, value: Any, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{call}: {name} must be a {kind.__name__}, got {type(value).__name__}")
