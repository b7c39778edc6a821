"""Writing rising indices as planes of their low bits, and a mark for the rest of each."""

from typing import Annotated

import numpy as np
from numba import njit
from numpy.typing import NDArray

from ..kernel import Task, kernel
from ..simd import Int64s, Pointer, Value, constant, tile
from .keys import lanes_of

_WORD = np.dtype("<u8")


def write_bits(indices: NDArray[np.int64], low: int, bit_count: int) -> NDArray[np.uint8]:
    """`low` planes and then the marks; with no planes, a bitmap."""
    words = np.zeros(bit_count // 64 + 2, _WORD)  # `_insert` may touch one past the last
    _write().run(1, indices, words, indices.size, low)
    return words.view(np.uint8)[: -(-bit_count // 8)]


@tile
def _plane_of_64(indices: Pointer, plane: Value) -> Value:
    lanes, bits = lanes_of(indices.dtype), constant(0, np.uint64)
    for first in range(0, 64, lanes):
        bits |= ((indices + first).load(lanes) << 63 - plane < 0).view(np.uint64) << first
    return bits


@njit
def _insert(words: Pointer, position: int, bits: np.uint64) -> None:
    shift = np.uint64(position & 63)
    words[position >> 6] |= bits << shift
    words[(position >> 6) + 1] |= bits >> np.uint64(1) >> np.uint64(63) - shift


@kernel
def _write() -> Task:
    @njit
    def task(
        _index: int,
        _scratch: Int64s,
        indices: Int64s,
        words: Annotated[Pointer, _WORD],
        count: int,
        low: int,
    ) -> None:
        # The word being filled stays in a register: reading it back would stall each mark.
        marks, previous, offset = 0, 0, low * count
        for place in range(count):
            position = (indices[place] >> low) + offset
            marks = marks * (position >> 6 == previous) | 1 << (position & 63)
            previous, offset = position >> 6, offset + (low > 0)
            words[previous] = marks
        for first in range(0, count - 63, 64):
            for plane in range(low):
                _insert(words, plane * count + first, _plane_of_64(indices + first, plane))
        for place in range(count & -64, count):
            for plane in range(low):
                _insert(words, plane * count + place, np.uint64(indices[place] >> plane & 1))

    return task
