"""Rising indices as planes of their low bits, and a mark for the rest of each."""

from typing import Annotated

import numpy as np
from numba import njit
from numpy.typing import NDArray

from ..._integers import ceildiv, round_up
from ..kernel import Task, kernel
from ..simd import Int64s, Pointer, Value, Var, constant, intrinsic, loop, tile
from .keys import lanes_of

_WORD = np.dtype("<u8")


def write_bits(indices: NDArray[np.int64], low: int, bit_count: int) -> NDArray[np.uint8]:
    """`low` planes and then the marks; with no planes, a bitmap."""
    words = np.zeros(bit_count // 64 + 2, _WORD)  # `_insert` may touch one past the last
    _write().run(1, indices, words, indices.size, low)
    return words.view(np.uint8)[: ceildiv(bit_count, 8)]


def read_bits(data: NDArray[np.uint8], low: int, count: int, size: int) -> NDArray[np.int64]:
    """The reverse, for `count` marks. Nothing is checked, but an index past `size` stays so."""
    words, indices = np.zeros(data.size // 8 + 2, _WORD), np.empty(round_up(count, 64), np.int64)
    words.view(np.uint8)[: data.size] = data
    _read().run(1, words, indices, count, low, size)
    return indices[:count]


@tile
def _trailing_zeros(word: Value) -> Value:
    return intrinsic("cttz", word, constant(True, bool)).to(np.int64)


@tile
def _join_planes(words: Pointer, indices: Pointer, first: Value, count: Value, low: Value) -> None:
    """Shift the low bits of 64 indices in below their high ones."""
    lanes = lanes_of(indices.dtype)
    joined = [Var((indices + first + lane).load(lanes)) for lane in range(0, 64, lanes)]
    for done in loop(low):
        position = (low - 1 - done) * count + first
        shift = (position & 63).to(np.uint64)
        bits = words[position >> 6] >> shift | words[(position >> 6) + 1] << 1 << 63 - shift
        for lane, vector in zip(range(0, 64, lanes), joined, strict=True):
            masks = constant([1 << bit for bit in range(lane, lane + lanes)], np.uint64)
            vector.value = vector.value + vector.value + ((masks & bits) != 0).to(np.int64)
    for lane, vector in zip(range(0, 64, lanes), joined, strict=True):
        (indices + first + lane).store(vector.value)


@kernel
def _read() -> Task:
    """`read_bits`. `words` has a spare one at its end, and `indices` has whole runs of 64."""

    @njit
    def task(
        _index: int,
        _scratch: Int64s,
        words: Annotated[Pointer, _WORD],
        indices: Int64s,
        count: int,
        low: int,
        size: int,
    ) -> None:
        offset, too_high = low * count, (size >> low) + 1  # which the shift can't overflow
        word = offset >> 6
        marks = words[word] >> np.uint64(offset & 63) << np.uint64(offset & 63)
        for place in range(count):
            while not marks:
                word += 1
                marks = words[word]
            high = 64 * word + _trailing_zeros(marks) - offset - (place if low else 0)
            indices[place], marks = min(high, too_high), marks & marks - np.uint64(1)
        for first in range(0, count, 64):
            _join_planes(words, indices, first, count, low)

    return task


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
    """`write_bits`, into words that are zero."""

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
