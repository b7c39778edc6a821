"""From a row's candidates to exactly its top k, in rising order of position."""

from typing import Annotated, Any

import numpy as np
from numba import njit

from ..kernel import Task, kernel
from ..simd import Bytes, Int64s, Pointer
from .keys import word_dtype
from .threshold import ALL_TIES, count_above, count_equal, end_of_ties, find_threshold, keep_top

# A part's share of its row's result: which candidates, and where they go.
_BAR, _TIES, _OFFSET, SHARE_WORDS = range(4)


@kernel
def share_out(word: np.dtype[Any]) -> Task:
    """Find each row's threshold and its parts' shares. Sets `missed` if a row is short of k."""

    @njit
    def task(
        index: int,
        spare: Annotated[Pointer, word],
        candidates: Annotated[Pointer, word],
        counts: Int64s,
        shares: Int64s,
        missed: Int64s,
        is_retry: int,
        k: int,
        parts: int,
        pitch: int,
        rows: int,
        step: int,
    ) -> None:
        if is_retry and not missed[0]:
            return
        for row in range(index * step, min((index + 1) * step, rows)):
            first, total = row * parts, 0
            for slot in range(first, first + parts):
                total += counts[slot]
            if total < k:
                missed[0] = 1
                return
            keys = candidates + first * 3 * pitch
            bar, ties = find_threshold(keys, counts + first, parts, 3 * pitch, k, spare)
            offset = row * k
            for slot in range(first, first + parts):
                share = shares + slot * SHARE_WORDS
                share[_BAR], share[_TIES], share[_OFFSET] = bar, ties, offset
                if slot + 1 < first + parts:
                    equal = count_equal(keys, counts[slot], bar)
                    if equal <= ties:
                        share[_TIES] = ALL_TIES
                    offset += count_above(keys, counts[slot], bar) + min(equal, ties)
                    keys, ties = keys + 3 * pitch, max(ties - equal, 0)

    return task


@kernel
def write_shares(word: np.dtype[Any]) -> Task:
    """Copy each part's share of the top k from its candidates to the result."""

    @njit
    def task(
        index: int,
        _scratch: Int64s,
        candidates: Annotated[Pointer, word],
        counts: Int64s,
        shares: Int64s,
        words: Annotated[Pointer, word],
        positions: Int64s,
        parts: int,
        part_length: int,
        pitch: int,
        slots: int,
        step: int,
    ) -> None:
        for slot in range(index * step, min((index + 1) * step, slots)):
            keys, share = candidates + slot * 3 * pitch, shares + slot * SHARE_WORDS
            ties_end = end_of_ties(keys, counts[slot], share[_BAR], share[_TIES])
            offset, origin = share[_OFFSET], slot % parts * part_length
            for place in range(keep_top(keys, counts[slot], pitch, share[_BAR], ties_end)):
                words[offset + place] = keys[pitch + place]
                positions[offset + place] = keys[2 * pitch + place] + origin

    return task


@kernel
def narrow_words(element: np.dtype[Any]) -> Task:
    """Words back to the elements whose bits they are."""

    @njit
    def task(
        _index: int,
        _scratch: Bytes,
        words: Annotated[Pointer, word_dtype(element)],
        out: Annotated[Pointer, element],
        count: int,
    ) -> None:
        for place in range(count):
            out[place] = words[place]

    return task
