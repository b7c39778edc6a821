"""Norms, gating, sums and rotations of contiguous float32 rows."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numba import njit
from numpy.typing import NDArray

from ..kernel import Kernel, Task, kernel
from ..plan import Plan
from ..simd import (
    Bytes,
    Floats,
    Pointer,
    Value,
    Var,
    constant,
    intrinsic,
    isa,
    lane_sum,
    loop,
    tile,
    when,
)
from .vectors import exp, spans

Rows: TypeAlias = NDArray[np.float32]
_TASK_ELEMENTS = 1 << 14
_SUM_LANES = 16  # whatever the processor, so that the order of a sum is fixed


def share_rows(rows: int, width: int) -> tuple[int, int]:
    """How many tasks there are, and how many rows each takes."""
    step = _TASK_ELEMENTS // width or 1
    return -(-rows // step), step


def normalise(x: Rows, weight: Rows, bias: Rows | None, eps: float, out: Rows) -> None:
    """RMSNorm or, with a bias, LayerNorm."""
    _job(_normalise, x.size, weight.size, eps)(x, weight, bias, out)


def gate(x: Rows, out: Rows) -> None:
    _job(_gate, out.size, out.shape[-1])(x, out)


def add(x: Rows, out: Rows) -> None:
    _add().run(-(-x.size // _TASK_ELEMENTS), x, out, x.size)


def rotate(x: Rows, width: int, heads: int, rotation: Rows, interleaved: bool, out: Rows) -> None:
    """Turn the first heads of each row, in place or not. Tokens repeat for each sequence."""
    tokens, _, size = rotation.shape
    _job(_rotate, x.size, width, interleaved, tokens, heads, size)(x, rotation, out)


@functools.lru_cache(256)
def _job(make: Callable[[], Kernel], size: int, width: int, *numbers: float) -> Plan:
    tasks, step = share_rows(size // width, width)
    return make().plan(tasks, *numbers, size // width, width, step)


def _mean(x: Pointer, width: Value, term: Callable[[Value], Value]) -> Value:
    """In float64, where no square overflows."""
    sums = {lanes: Var(constant(0, np.float64, lanes)) for lanes in (_SUM_LANES, 0)}
    for i, lanes in spans(width, _SUM_LANES):
        sums[lanes].value += term((x + i).load(lanes).to(np.float64))
    return (lane_sum(sums[_SUM_LANES].value) + sums[0].value) / width.to(np.float64)


@tile
def _normalise_row(
    x: Pointer, weight: Pointer, bias: Pointer, out: Pointer, eps: Value, width: Value
) -> None:
    for centred in False, True:
        with when(bias.is_null() != centred):
            mean = _mean(x, width, lambda v: v) if centred else constant(0, np.float64)
            variance = _mean(x, width, lambda v, mean=mean: (v - mean) * (v - mean))  # type: ignore[misc]
            factor = (1 / intrinsic("sqrt", variance + eps)).to(np.float32)
            for i, lanes in spans(width):
                value = ((x + i).load(lanes) - mean.to(np.float32)) * factor
                value *= (weight + i).load(lanes)
                (out + i).store(value + (bias + i).load(lanes) if centred else value)


@kernel
def _normalise() -> Task:
    @njit
    def task(
        index: int,
        _scratch: Bytes,
        x: Floats,
        weight: Floats,
        bias: Floats,
        out: Floats,
        eps: float,
        rows: int,
        width: int,
        step: int,
    ) -> None:
        for row in range(index * step, min((index + 1) * step, rows)):
            _normalise_row(x + row * width, weight, bias, out + row * width, eps, width)

    return task


@tile
def _gate_row(x: Pointer, out: Pointer, width: Value) -> None:
    for i, lanes in spans(width):
        first = (x + i).load(lanes)
        (out + i).store(first / (1 + exp(-first)) * (x + width + i).load(lanes))


@kernel
def _gate() -> Task:
    @njit
    def task(
        index: int, _scratch: Bytes, x: Floats, out: Floats, rows: int, width: int, step: int
    ) -> None:
        for row in range(index * step, min((index + 1) * step, rows)):
            _gate_row(x + 2 * row * width, out + row * width, width)

    return task


@tile
def _add_run(x: Pointer, out: Pointer, count: Value) -> None:
    for i, lanes in spans(count):
        (out + i).store((out + i).load(lanes) + (x + i).load(lanes))


@kernel
def _add() -> Task:
    @njit
    def task(index: int, _scratch: Bytes, x: Floats, out: Floats, count: int) -> None:
        first = index * _TASK_ELEMENTS
        _add_run(x + first, out + first, min(_TASK_ELEMENTS, count - first))

    return task


@tile
def _rotate_heads(
    x: Pointer, turns: Pointer, out: Pointer, interleaved: Value, heads: Value, size: Value
) -> None:
    def turned(own: Value, partner: Value, i: Value) -> Value:
        cos, sin = (turns + i).load(own.lanes), (turns + size + i).load(own.lanes)
        return isa.fma(own, cos, partner * sin)

    half = size // 2
    for head in loop(heads * size, step=size):
        with when(interleaved != 0):
            for i, lanes in spans(size, tail=2):
                pairs = (x + head + i).load(lanes)
                (out + head + i).store(turned(pairs, pairs[[n ^ 1 for n in range(lanes)]], i))
        with when(interleaved == 0):
            for i, lanes in spans(half):
                low, high = (x + head + i).load(lanes), (x + head + half + i).load(lanes)
                (out + head + i).store(turned(low, high, i))
                (out + head + half + i).store(turned(high, low, half + i))


@kernel
def _rotate() -> Task:
    @njit
    def task(
        index: int,
        _scratch: Bytes,
        x: Floats,
        rotation: Floats,
        out: Floats,
        interleaved: int,
        tokens: int,
        heads: int,
        size: int,
        rows: int,
        width: int,
        step: int,
    ) -> None:
        for row in range(index * step, min((index + 1) * step, rows)):
            turns = rotation + row % tokens * 2 * size
            _rotate_heads(x + row * width, turns, out + row * width, interleaved, heads, size)

    return task
