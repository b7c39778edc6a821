"""What selection reads: an array's elements, or a gradient plus what is owed from earlier steps."""

from typing import Any, NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from ...codegen.values import from_lanes
from ..simd import Int64s, Pointer, Value, minimum, register_dtype
from .keys import Keys, bits_dtype, lanes_of, word_dtype

_CACHE_LINE = 64
_LINES_AHEAD = 32  # over all of a row's streams; more only queue up behind one another


class Carry(NamedTuple):
    """Contiguous arrays that are added to a flat gradient: float32, or float64 if it is.

    The sums are ranked by magnitude, with NaN first, whatever the rule.
    """

    residual: NDArray[Any] | None = None
    velocity: NDArray[Any] | None = None
    momentum: float = 0.0


class Source(NamedTuple):
    """The part of an input that is fixed when a kernel is compiled."""

    element: np.dtype[Any]
    has_residual: bool = False
    has_velocity: bool = False

    @classmethod
    def of(cls, dtype: np.dtype[Any], carry: Carry) -> "Source":
        if carry.residual is None:  # only the bits matter
            return cls(bits_dtype(dtype))
        return cls(dtype, True, carry.velocity is not None)

    @property
    def word(self) -> np.dtype[Any]:
        return word_dtype(self.element)

    def update(self, element: Pointer, velocity: Pointer, momentum: Value, lanes: int) -> Value:
        """In a tile: what joins the residual. Unfused, so that every processor agrees."""
        value = element.cast(self.element).load(lanes)
        if self.has_velocity:
            value += velocity.load(lanes) * momentum.to(value.dtype)
        return value

    @property
    def total(self) -> np.dtype[Any]:
        """The dtype of the residual and the velocity."""
        return register_dtype(self.element)


class Row:
    """In a tile: the words and keys of one row."""

    def __init__(
        self,
        source: Source,
        data: Pointer,
        residual: Pointer,
        velocity: Pointer,
        rule: Pointer,
        stride: Value,
        momentum: Value,
    ) -> None:
        self._source, self._data, self._stride, self._momentum = source, data, stride, momentum
        self._residual, self._velocity = residual, velocity
        self._keys = Keys(rule, source.word)
        self.is_contiguous = stride == source.element.itemsize

    def keys(self, words: Value) -> Value:
        return words & np.iinfo(words.dtype).max if self._source.has_residual else self._keys(words)

    def words(self, position: Value, lanes: int = 0) -> Value:
        """One word, or a vector of them if the row is contiguous."""
        source = self._source
        element = self._data + position * (source.element.itemsize if lanes else self._stride)
        words = source.update(element, self._velocity + position, self._momentum, lanes)
        if source.has_residual:
            words = (words + (self._residual + position).load(lanes)).view(source.word)
        return words.to(source.word)

    def gather(self, position: Value, last: Value) -> Value:
        """A vector of words at any stride. Lanes past `last` repeat it."""
        lanes = range(lanes_of(self._source.word))
        return from_lanes([self.words(minimum(position + lane, last)) for lane in lanes])

    def prefetch(self, position: Value, count: int) -> None:
        source = self._source
        every = self._data.cast(source.element), self._residual, self._velocity
        streams = every[: 1 + source.has_residual + source.has_velocity]
        ahead = _LINES_AHEAD // len(streams) * _CACHE_LINE
        for stream in streams:
            for line in range(0, count * stream.dtype.itemsize, _CACHE_LINE):
                ((stream + position).cast(np.uint8) + (ahead + line)).prefetch()


@njit
def row_offset(axes: Int64s, row: int) -> int:
    """`axes` holds the length and stride of each outer axis, innermost first."""
    offset = 0
    while row:
        offset += row % axes[0] * axes[1]
        row, axes = row // axes[0], axes + 2
    return offset
