"""The ring of keys and values: its layout, and the kernel that writes to it.

Keys lie in blocks of 16 positions, element by element, so that a vector of scores needs no sum
across lanes. Values lie row by row, padded to whole vectors.
"""

import math
from typing import Annotated, Any

import numpy as np
from numba import njit
from numpy.typing import DTypeLike, NDArray

from ..kernel import Task, kernel
from ..simd import (
    Floats,
    Int64s,
    Pointer,
    Value,
    Var,
    constant,
    lane_max,
    loop,
    maximum,
    nearest_int,
    tile,
    where,
)
from .vectors import LANES, spans

BLOCK = 16
MAX_LENGTH = 1 << 18  # a task's scores must fit its scratch
MAX_HEAD_SIZE = 1 << 12
_LINE = 64


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Zeros that start on a cache line, and take no memory until they are written."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + _LINE, np.uint8)
    return raw[-raw.ctypes.data % _LINE :][:size].view(dtype).reshape(shape)


class Ring:
    """It has spare slots, so that the last of `tokens` new positions evicts none the first sees."""

    def __init__(
        self, batch: int, heads: int, head_size: int, length: int, dtype: np.dtype[Any], tokens: int
    ) -> None:
        self.batch, self.heads, self.head_size, self.length = batch, heads, head_size, length
        self.dtype = dtype
        blocks = -(-(length + tokens - 1) // BLOCK)
        self.slots = blocks * BLOCK
        self.layout = dtype, batch, heads, head_size, length, self.slots
        self.arrays = (
            aligned_zeros((batch, heads, blocks, head_size, BLOCK), dtype),
            aligned_zeros((batch, heads, self.slots, -(-head_size // LANES) * LANES), dtype),
            aligned_zeros((batch, heads, 2, self.slots if dtype == np.int8 else 0), np.float32),
        )


@tile
def _narrow(x: Pointer, out: Pointer, scale: Pointer, size: Value) -> None:
    """One head in the ring's dtype. A head that isn't finite gets a scale that isn't either."""
    if out.dtype == np.int8:
        peaks = {lanes: Var(constant(0, np.int32, lanes)) for lanes in (LANES, 0)}
        for i, lanes in spans(size):
            peaks[lanes].value = maximum(
                peaks[lanes].value, abs((x + i).load(lanes)).view(np.int32)
            )
        peak = maximum(lane_max(peaks[LANES].value), peaks[0].value).view(np.float32)
        scale[0] = peak / 127
        inverse = where(peak > 2.0**-100, 127 / peak, 0)
    for i, lanes in spans(size):
        value = (x + i).load(lanes)
        if out.dtype == np.int8:
            value = nearest_int(value * inverse)
        elif out.dtype == np.float16:  # one infinity would spoil every later position
            most = float(np.finfo(np.float16).max)
            value = where(value > most, most, where(value < -most, -most, value))
        (out + i).store(value)


@tile
def _scatter(key: Pointer, out: Pointer, size: Value) -> None:
    bits = f"u{out.dtype.itemsize}"
    for i in loop(size):
        out.cast(bits)[i * BLOCK] = key.cast(bits)[i]


@kernel
def append(dtype: np.dtype[Any]) -> Task:
    @njit
    def task(
        index: int,
        key: Annotated[Pointer, dtype],
        new_keys: Floats,
        new_values: Floats,
        _queries: Floats,
        _out: Floats,
        position: Int64s,
        keys: Annotated[Pointer, dtype],
        values: Annotated[Pointer, dtype],
        scales: Floats,
        width: int,
        tokens: int,
        heads: int,
        size: int,
        slots: int,
        all_heads: int,
        step: int,
    ) -> None:
        pitch = -(-size // LANES) * LANES
        for head in range(index * step, min((index + 1) * step, all_heads)):
            for token in range(tokens):
                source = (head // heads * tokens + token) * width + head % heads * size
                slot = (position[0] + token) % slots
                place, scale = head * slots + slot, scales + 2 * head * slots + slot
                _narrow(new_keys + source, key, scale, size)
                _scatter(key, keys + (place - slot % BLOCK) * size + slot % BLOCK, size)
                _narrow(new_values + source, values + place * pitch, scale + slots, size)

    return task
