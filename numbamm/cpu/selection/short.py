"""The top k of rows so short that ranking every element costs less than finding a threshold."""

from typing import Annotated, Any

import numpy as np
from numba import njit

from ...codegen.values import from_lanes
from ..kernel import Task, kernel
from ..simd import Bytes, Int64s, Pointer, Value, loop, minimum, tile
from .keys import Keys, lanes_of, word_dtype
from .sort import find_ranks
from .sources import row_offset

SHORT_ROW = 40
_ROOM = 48  # for a row, in whole vectors of any width


@kernel
def select_short_rows(element: np.dtype[Any]) -> Task:
    """The words and positions of the top k of `step` rows, whose elements are `stride` bytes apart.

    `axes` says where each row starts. The results are contiguous rows of k.
    """
    word = word_dtype(element)
    lanes = lanes_of(word)

    @tile
    def read(
        data: Pointer, stride: Value, length: Value, rule: Pointer, words: Pointer, keys: Pointer
    ) -> None:
        for first in loop(length, step=lanes):
            places = (minimum(first + lane, length - 1) for lane in range(lanes))
            vector = from_lanes([(data + p * stride).cast(element)[0].to(word) for p in places])
            (words + first).store(vector)
            (keys + first).store(Keys(rule, word)(vector))

    @njit
    def task(
        index: int,
        words: Annotated[Pointer, word],
        data: Bytes,
        rule: Int64s,
        axes: Int64s,
        top_words: Annotated[Pointer, word],
        top_positions: Int64s,
        stride: int,
        length: int,
        k: int,
        sort: int,
        rows: int,
        step: int,
    ) -> None:
        keys, ranks, order = words + _ROOM, words + 2 * _ROOM, words + 3 * _ROOM
        for row in range(index * step, min((index + 1) * step, rows)):
            read(data + row_offset(axes, row), stride, length, rule, words, keys)
            find_ranks(keys, length, ranks)
            kept = 0
            for position in range(length):
                order[ranks[position] if sort else kept] = position
                kept += ranks[position] < k
            for place in range(k):
                top_words[row * k + place] = words[order[place]]
                top_positions[row * k + place] = order[place]

    return task
