"""A stable sort of each row's top k by falling key."""

from typing import Annotated, Any

import numpy as np
from numba import njit

from ..kernel import Task, kernel
from ..simd import Int64s, Pointer, Value, Var, constant, loop, tile
from .keys import key_at, lane_numbers, lanes_of

_RADIX_FROM = 128
_DIGITS = 256


@tile
def find_ranks(keys: Pointer, count: Value, ranks: Pointer) -> None:
    """How many keys come before each, by comparing every pair. Both need a vector of slack."""
    word, lanes = keys.dtype, lanes_of(keys.dtype)
    for first in loop(count, step=lanes):
        own, places = (keys + first).load(lanes), lane_numbers(word) + first.to(word)
        total = Var(constant(0, word, lanes))
        for place in loop(count):
            other = keys[place]
            total.value += ((own < other) | (own == other) & (places > place.to(word))).to(word)
        (ranks + first).store(total.value)


@njit
def _counts_to_starts(counts: Int64s) -> int:
    """Gives the largest count."""
    start, largest = 0, 0
    for digit in range(_DIGITS):
        count = counts[digit]
        counts[digit], start, largest = start, start + count, max(largest, count)
    return largest


@kernel
def sort_rows(word: np.dtype[Any]) -> Task:
    """Sorts `words` and `positions` in place, with spare arrays of the same size."""
    passes, most = word.itemsize, int(np.iinfo(word).max)

    @njit
    def task(
        index: int,
        starts: Int64s,
        rule: Int64s,
        all_words: Annotated[Pointer, word],
        all_positions: Int64s,
        spare_words: Annotated[Pointer, word],
        spare_positions: Int64s,
        k: int,
        rows: int,
        step: int,
    ) -> None:
        for row in range(index * step, min((index + 1) * step, rows)):
            words, positions = all_words + row * k, all_positions + row * k
            to_words, to_positions = spare_words + row * k, spare_positions + row * k
            in_spare = k < _RADIX_FROM
            if in_spare:
                keys = starts.cast(word)
                ranks = keys + _RADIX_FROM
                for place in range(k):
                    keys[place] = key_at(rule, words, place)
                find_ranks(keys, k, ranks)
                for place in range(k):
                    rank = ranks[place]
                    to_words[rank], to_positions[rank] = words[place], positions[place]
                words, positions, to_words, to_positions = to_words, to_positions, words, positions
            else:
                for digit in range(passes * _DIGITS):
                    starts[digit] = 0
                for place in range(k):
                    rising = key_at(rule, words, place) ^ most
                    for byte in range(passes):
                        starts[byte * _DIGITS + (rising >> 8 * byte & 255)] += 1
                for byte in range(passes):
                    next_place = starts + byte * _DIGITS
                    if _counts_to_starts(next_place) == k:
                        continue
                    for place in range(k):
                        digit = (key_at(rule, words, place) ^ most) >> 8 * byte & 255
                        rank = next_place[digit]
                        next_place[digit] = rank + 1
                        to_words[rank], to_positions[rank] = words[place], positions[place]
                    words, to_words = to_words, words
                    positions, to_positions, in_spare = to_positions, positions, not in_spare
            if in_spare:
                for place in range(k):
                    to_words[place], to_positions[place] = words[place], positions[place]

    return task
