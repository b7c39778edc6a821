"""The overhead of a call from a user's `@njit` function."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numba import njit

import numbamm as nmm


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


class CallsFromNjit:
    params = (("qmatmul", "top_k"),)
    param_names = ("function",)

    def setup(self, function: str) -> None:
        found: dict[str, Any] = {name: rest for name, *rest in repeaters()}
        self.repeat_calls, self.arguments = found[function]
        self.repeat_calls(3, *self.arguments)

    def time_1000_calls(self, function: str) -> None:
        self.repeat_calls(1000, *self.arguments)
