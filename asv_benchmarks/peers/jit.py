"""What a call costs from `@njit` code, beside the same call from Python, on the least work."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numba import njit

import numbamm as nmm

from .timing import print_table, race

_CALLS = 2000


def repeaters() -> Iterator[tuple[str, Any, tuple[Any, ...]]]:
    """For each function, compiled code that calls it `count` times, and its other arguments."""
    x, q = np.ones((1, 32), np.float32), nmm.quantize(np.ones((16, 32)), "q8_0")
    calls: dict[str, Callable[[Any, Any], Any]] = {
        "qmatmul": lambda x, q: nmm.qmatmul(x, q),
        "matmul": lambda x, q: nmm.matmul(x, x.T),
        "top_k": lambda x, q: nmm.top_k(x, 1),
        "dequantize": lambda x, q: nmm.dequantize(q),
    }
    for name, call in calls.items():
        yield name, _repeater(njit(call)), (x, q)


def _repeater(call: Any) -> Any:
    @njit
    def repeat(count: int, x: Any, q: Any) -> None:
        for _ in range(count):
            call(x, q)

    repeat.call = call.py_func
    return repeat


def _row(name: str, repeat: Any, arguments: tuple[Any, ...]) -> list[str]:
    repeat(3, *arguments)
    times = race(
        {
            "compiled": lambda: repeat(_CALLS, *arguments),
            "python": lambda: [repeat.call(*arguments) for _ in range(_CALLS)],
        }
    )
    return [f"`{name}`", *(f"{1e6 * seconds / _CALLS:.2f}" for seconds in times.values())]


def report() -> None:
    print_table(["call", "from `@njit`, µs", "from Python, µs"], (_row(*r) for r in repeaters()))
