"""Copying float32 through an activation."""

import enum
import math

import numpy as np
from numba import njit

from ..kernel import Task, kernel
from ..simd import Bytes, Floats, Pointer, Value, cases, constant, isa, tile, where
from ..transformer.rows import Rows
from ..transformer.vectors import exp, spans

_TASK_ELEMENTS = 1 << 13
# Abramowitz and Stegun's formula 7.1.26, which gives erfc within 1.5e-7.
_ERFC_SLOPE = 0.3275911
_ERFC_TERMS = 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592


class Activation(enum.IntEnum):
    NONE, ELU, GELU = range(3)


def activate(x: Rows, activation: Activation, out: Rows) -> None:
    """`out` may be x itself."""
    assert x.size == out.size
    _activate().run(-(-x.size // _TASK_ELEMENTS), x, out, activation, x.size)


def _elu(x: Value) -> Value:
    return where(x > 0, x, exp(x) - 1)


def _gelu(x: Value) -> Value:
    t = 1 / (1 + abs(x) * (_ERFC_SLOPE / math.sqrt(2)))
    series = constant(_ERFC_TERMS[0] / 2, np.float32)
    for term in _ERFC_TERMS[1:]:
        series = isa.fma(series, t, constant(term / 2, np.float32))
    tail = series * t * exp(x * x * -0.5)
    return x * where(x > 0, 1 - tail, tail)


@tile
def _activate_run(x: Pointer, out: Pointer, activation: Value, count: Value) -> None:
    functions = {Activation.NONE: lambda x: x, Activation.ELU: _elu, Activation.GELU: _gelu}
    for chosen in cases(activation, functions):
        for i, lanes in spans(count):
            (out + i).store(functions[Activation(chosen)]((x + i).load(lanes)))


@kernel
def _activate() -> Task:
    @njit
    def task(
        index: int, _scratch: Bytes, x: Floats, out: Floats, activation: int, count: int
    ) -> None:
        first = index * _TASK_ELEMENTS
        _activate_run(x + first, out + first, activation, min(_TASK_ELEMENTS, count - first))

    return task
