"""Activation functions of float32, alone and as gates."""

import functools
import math
from collections.abc import Callable

import numpy as np
from numba import njit

from ..._integers import ceildiv
from ..copies import share_rows
from ..kernel import Task, kernel
from ..plan import Plan
from ..simd import Bytes, Floats, Pointer, Value, constant, isa, tile, where
from .vectors import exp, spans

_TASK_ELEMENTS = 1 << 13
# Abramowitz and Stegun's formula 7.1.26, which gives erfc within 1.5e-7.
_ERFC_SLOPE = 0.3275911
_ERFC_TERMS = 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592


@functools.lru_cache(256)
def plan_activation(count: int, function: str) -> Plan:
    return _activate(function).plan(ceildiv(count, _TASK_ELEMENTS), count)


@functools.lru_cache(256)
def plan_gate(rows: int, width: int, pitch: int, function: str) -> Plan:
    tasks, step = share_rows(rows, width)
    return _gate(function).plan(tasks, rows, width, pitch, step)


def _gelu(x: Value) -> Value:
    t = 1 / (1 + abs(x) * (_ERFC_SLOPE / math.sqrt(2)))
    series = constant(_ERFC_TERMS[0] / 2, np.float32)
    for term in _ERFC_TERMS[1:]:
        series = isa.fma(series, t, constant(term / 2, np.float32))
    tail = series * t * exp(x * x * -0.5)
    return x * where(x > 0, 1 - tail, tail)


def _gelu_tanh(x: Value) -> Value:
    """`(1 + tanh(u)) / 2` is the logistic function of `2 * u`."""
    return x / (1 + exp(x * (1 + x * x * 0.044715) * -math.sqrt(8 / math.pi)))


_FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    "none": lambda x: x,
    "elu": lambda x: where(x > 0, x, exp(x) - 1),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "silu": lambda x: x / (1 + exp(-x)),
}


@kernel
def _activate(function: str) -> Task:
    """A function of each element of a contiguous array."""

    @tile
    def activate(x: Pointer, out: Pointer, count: Value) -> None:
        for i, lanes in spans(count):
            (out + i).store(_FUNCTIONS[function]((x + i).load(lanes)))

    @njit
    def task(index: int, _scratch: Bytes, x: Floats, out: Floats, count: int) -> None:
        first = index * _TASK_ELEMENTS
        activate(x + first, out + first, min(_TASK_ELEMENTS, count - first))

    return task


@kernel
def _gate(function: str) -> Task:
    """`function(a) * b`, where rows of a and of b are `pitch` apart."""

    @tile
    def gate(a: Pointer, b: Pointer, out: Pointer, width: Value) -> None:
        for i, lanes in spans(width):
            (out + i).store(_FUNCTIONS[function]((a + i).load(lanes)) * (b + i).load(lanes))

    @njit
    def task(
        index: int,
        _scratch: Bytes,
        a: Floats,
        b: Floats,
        out: Floats,
        rows: int,
        width: int,
        pitch: int,
        step: int,
    ) -> None:
        for row in range(index * step, min((index + 1) * step, rows)):
            gate(a + row * pitch, b + row * pitch, out + row * width, width)

    return task
