"""Rings of keys and values: their layout, and the kernel that writes to them.

A ring is a circle of pages of 64 positions, so it takes memory only as it fills. A page has, for
each head: the keys in blocks of 16 positions, element by element, so that a vector of scores needs
no sum across lanes; the values row by row, padded to whole vectors; and for int8, a float32 scale
for each key and then for each value.
"""

from typing import Any

import numpy as np
from numba import njit

from ..._integers import ceildiv, round_up
from ..._memory import aligned_zeros
from ..kernel import Task, kernel
from ..simd import (
    Bytes,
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
    pointer_at,
    tile,
    when,
    where,
)
from .rows import normalise_row, rotate_head
from .vectors import LANES, spans

BLOCK, PAGE = 16, 64
ADDRESS, SLOTS, LENGTH, POSITION, RING_WORDS = range(5)  # of a sequence, as kernels are given it


class Rings:
    def __init__(
        self, count: int, heads: int, head_size: int, length: int, dtype: np.dtype[Any], tokens: int
    ) -> None:
        self._arguments = count, heads, head_size, length, dtype, tokens
        pages = ceildiv(length + tokens - 1, PAGE)
        self._pages = aligned_zeros((count, pages, heads * _head_bytes(head_size, dtype)), np.uint8)
        self.nbytes = self._pages.nbytes
        self.table = np.full((count, 3), (0, pages * PAGE, length), np.int64)
        self.table[:, ADDRESS] = self._pages.ctypes.data + self._pages[0].nbytes * np.arange(count)

    def copy(self, positions: int) -> "Rings":
        twin, used = Rings(*self._arguments), ceildiv(positions, PAGE)
        twin._pages[:, :used] = self._pages[:, :used]
        return twin


def _head_bytes(size: Any, dtype: np.dtype[Any]) -> Any:
    return PAGE * ((size + round_up(size, LANES)) * dtype.itemsize + 8 * (dtype == np.int8))


def page_of(
    dtype: np.dtype[Any], ring: Pointer, position: Value, head: Value, heads: Value, size: Value
) -> tuple[Pointer, Pointer, Pointer]:
    """In a tile: a head's keys, values and scales in the page that holds a position."""
    place = position % ring[SLOTS] // PAGE * heads + head
    keys = pointer_at(ring[ADDRESS] + place * _head_bytes(size, dtype), dtype)
    values = keys + size * PAGE
    return keys, values, (values + round_up(size, LANES) * PAGE).cast(np.float32)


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
        elif out.dtype == np.float16:  # an infinite key could hide, as a weight of 0
            value = where(abs(value) > float(np.finfo(np.float16).max), np.nan, value)
        (out + i).store(value)


@tile
def _prepare_head(
    head: Pointer,
    gain: Pointer,
    rotation: Pointer,
    row: Value,
    eps: Value,
    pairs: Value,
    size: Value,
) -> None:
    with when(~gain.is_null()):
        normalise_row(head, gain, None, head, eps, size)
    with when(~rotation.is_null()):
        rotate_head(head, rotation + row * 2 * size, head, pairs, size)


@kernel
def append(dtype: np.dtype[Any]) -> Task:
    """Normalises and rotates the heads of q and k in place, and stores those of k and v.

    A unit of work is one token's KV head and the query heads that share it. Units go token by
    token within a head, so that threads write to different blocks of keys.
    """

    @tile
    def store(
        key: Pointer,
        value: Pointer,
        spare: Pointer,
        ring: Pointer,
        position: Value,
        head: Value,
        heads: Value,
        size: Value,
    ) -> None:
        keys, values, scales = page_of(dtype, ring, position, head, heads, size)
        slot, bits = position % PAGE, f"u{dtype.itemsize}"
        _narrow(key, spare.cast(dtype), scales + slot, size)
        column = (keys + slot // BLOCK * BLOCK * size + slot % BLOCK).cast(bits)
        for i in loop(size):
            column[i * BLOCK] = spare.cast(bits)[i]
        _narrow(value, values + slot * round_up(size, LANES), scales + PAGE + slot, size)

    @njit
    def task(
        index: int,
        spare: Bytes,
        q: Floats,
        k: Floats,
        v: Floats,
        q_gain: Floats,
        k_gain: Floats,
        rotation: Floats,
        rings: Int64s,
        eps: float,
        interleaved: int,
        q_pitch: int,
        k_pitch: int,
        v_pitch: int,
        tokens: int,
        heads: int,
        group: int,
        size: int,
        units: int,
        step: int,
    ) -> None:
        for unit in range(index * step, min((index + 1) * step, units)):
            sequence, head, token = unit // (tokens * heads), unit // tokens % heads, unit % tokens
            row, ring = sequence * tokens + token, rings + sequence * RING_WORDS
            key, value = k + row * k_pitch + head * size, v + row * v_pitch + head * size
            for member in range(group + 1):
                query = q + row * q_pitch + (head * group + member) * size
                own, gain = (query, q_gain) if member < group else (key, k_gain)
                _prepare_head(own, gain, rotation, row, eps, interleaved, size)
            store(key, value, spare, ring, ring[POSITION] + token, head, heads, size)

    return task
