"""What selection reads: the rows of an array, at any strides."""

import numpy as np
from numba import njit

from ..._memory import CACHE_LINE
from ...codegen.values import from_lanes
from ..simd import Int64s, Pointer, Value, minimum
from .keys import Keys, lanes_of, word_dtype

_LINES_AHEAD = 32  # more only queue up behind one another


class Row:
    """In a tile: the words and keys of one row. `stride` counts bytes."""

    def __init__(self, data: Pointer, rule: Pointer, stride: Value) -> None:
        self._data, self._stride, self._word = data, stride, word_dtype(data.dtype)
        self.keys = Keys(rule, self._word)
        self.is_contiguous = stride == data.dtype.itemsize

    def words(self, position: Value, lanes: int = 0) -> Value:
        """One word, or a vector of them if the row is contiguous."""
        dtype = self._data.dtype
        element = self._data.cast(np.uint8) + position * (dtype.itemsize if lanes else self._stride)
        return element.cast(dtype).load(lanes).to(self._word)

    def gather(self, position: Value, last: Value) -> Value:
        """A vector of words at any stride. Lanes past `last` repeat it."""
        lanes = range(lanes_of(self._word))
        return from_lanes([self.words(minimum(position + lane, last)) for lane in lanes])

    def prefetch(self, position: Value, count: int) -> None:
        ahead = (self._data + position).cast(np.uint8) + _LINES_AHEAD * CACHE_LINE
        for line in range(0, count * self._data.dtype.itemsize, CACHE_LINE):
            (ahead + line).prefetch()


@njit
def row_offset(axes: Int64s, row: int) -> int:
    """`axes` holds the length and stride of each outer axis, innermost first."""
    offset = 0
    while row:
        offset += row % axes[0] * axes[1]
        row, axes = row // axes[0], axes + 2
    return offset
