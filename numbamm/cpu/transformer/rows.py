"""Norms and rotations of contiguous float32 rows."""

import functools
from collections.abc import Callable

import numpy as np
from numba import njit

from ..copies import share_rows
from ..kernel import Task, kernel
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
    tile,
    when,
)
from .vectors import spans

_SUM_LANES = 16  # whatever the processor, so that the order of a sum is fixed


@functools.lru_cache(256)
def plan_norm(rows: int, width: int, eps: float, add: bool) -> Plan:
    tasks, step = share_rows(rows, width)
    return _normalise(add).plan(tasks, eps, rows, width, step)


@functools.lru_cache(256)
def plan_rotation(rows: int, tokens: int, heads: int, size: int, interleaved: bool) -> Plan:
    tasks, step = share_rows(rows, heads * size)
    return _rotate().plan(tasks, interleaved, tokens, heads, size, rows, step)


def _mean(x: Pointer, width: Value, term: Callable[[Value], Value]) -> Value:
    """In float64, where no square overflows."""
    sums = {lanes: Var(constant(0, np.float64, lanes)) for lanes in (_SUM_LANES, 0)}
    for i, lanes in spans(width, _SUM_LANES):
        sums[lanes].value += term((x + i).load(lanes).to(np.float64))
    return (lane_sum(sums[_SUM_LANES].value) + sums[0].value) / width.to(np.float64)


def normalise_row(
    x: Pointer,
    weight: Pointer,
    bias: Pointer | None,
    out: Pointer,
    eps: Value,
    width: Value,
    add: bool = False,
) -> None:
    """In a tile: RMSNorm or, with a bias, LayerNorm."""
    mean = _mean(x, width, lambda v: v) if bias else constant(0, np.float64)
    variance = _mean(x, width, lambda v: (v - mean) * (v - mean))
    factor = (1 / intrinsic("sqrt", variance + eps)).to(np.float32)
    for i, lanes in spans(width):
        value = ((x + i).load(lanes) - mean.to(np.float32)) * factor * (weight + i).load(lanes)
        if bias:
            value += (bias + i).load(lanes)
        (out + i).store(value + (out + i).load(lanes) if add else value)


@kernel
def _normalise(add: bool) -> Task:
    """RMSNorm of each row or, unless the bias is null, LayerNorm."""

    @tile
    def normalise(
        x: Pointer, weight: Pointer, bias: Pointer, out: Pointer, eps: Value, width: Value
    ) -> None:
        for given in None, bias:
            with when(bias.is_null() == (given is None)):
                normalise_row(x, weight, given, out, eps, width, add)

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
            normalise(x + row * width, weight, bias, out + row * width, eps, width)

    return task


def rotate_head(
    x: Pointer, rotation: Pointer, out: Pointer, interleaved: Value, size: Value
) -> None:
    """In a tile: RoPE, in place or not. `rotation` has `size` cosines, then the signed sines."""

    def rotated(own: Value, partner: Value, i: Value) -> Value:
        cos, sin = (rotation + i).load(own.lanes), (rotation + size + i).load(own.lanes)
        return isa.fma(own, cos, partner * sin)

    half = size // 2
    with when(interleaved != 0):
        for i, lanes in spans(size, tail=2):
            pairs = (x + i).load(lanes)
            (out + i).store(rotated(pairs, pairs[[n ^ 1 for n in range(lanes)]], i))
    with when(interleaved == 0):
        for i, lanes in spans(half):
            low, high = (x + i).load(lanes), (x + half + i).load(lanes)
            (out + i).store(rotated(low, high, i))
            (out + half + i).store(rotated(high, low, half + i))


@kernel
def _rotate() -> Task:
    """RoPE of every head. Row `r` takes entry `r % tokens` of the rotation."""
    rotate = tile(rotate_head)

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
        step: int,
    ) -> None:
        for row in range(index * step, min((index + 1) * step, rows)):
            entry = rotation + row % tokens * 2 * size
            for head in range(row * heads, (row + 1) * heads):
                rotate(x + head * size, entry, out + head * size, interleaved, size)

    return task
