"""Keys: unsigned integers of an element's size that order any dtype, the best being the largest.

A *rule* says how bits become a key. It is run-time data, so all dtypes of one size and all modes
share their kernels.
"""

import functools
from typing import Any

import numpy as np

from ..simt import Bytes, Pointer, Value, constant, where

# A rule's low bits. Its high bits are those of infinity, if larger sizes are NaNs that come last.
_STRIP_SIGN, _NEGATE, _FLIP_SIGN, _REVERSE = 1, 2, 4, 8
_FLAGS = 15
# Examples for the kernels that take an element's size: one with keys of 32 bits, and one of 64.
KEY_SIZES: dict[tuple[Any, ...], str] = {(4,): "", (8,): ""}


@functools.cache
def key_rule(dtype: np.dtype[Any], mode: str, nan_first: bool = False) -> int:
    """The rule for a native dtype and "largest", "smallest" or "magnitude"."""
    rule = _REVERSE if mode == "smallest" else 0
    if dtype.kind in "ub":
        return rule
    if dtype.kind == "i":
        return _NEGATE if mode == "magnitude" else rule | _FLIP_SIGN
    rule |= _STRIP_SIGN | _FLIP_SIGN | (0 if mode == "magnitude" else _NEGATE)
    infinity = int(np.array(np.inf, dtype).view(f"u{dtype.itemsize}"))
    return rule if nan_first else rule | infinity << 64 - 8 * dtype.itemsize


def elements(pointer: Bytes, size: int) -> Pointer:
    return pointer.cast(f"u{size}")


class Keys:
    """In a kernel: call it on an element's bits to get its key."""

    def __init__(self, rule: Value, size: int) -> None:
        self.size, self.dtype = size, np.dtype(np.uint64 if size == 8 else np.uint32)
        self._signed = np.dtype(f"i{self.dtype.itemsize}")
        self._width, limits = 8 * self.dtype.itemsize, np.iinfo(self._signed)

        def if_set(flag: int, bits: int) -> Value:
            return where(rule & flag != 0, constant(bits, self._signed), 0)

        self._size_bits = ~if_set(_STRIP_SIGN, limits.min)
        self._negates = if_set(_NEGATE, -1)
        self._flip = if_set(_FLIP_SIGN, limits.min) ^ if_set(_REVERSE, -1)
        infinity = ((rule & ~_FLAGS) >> 64 - self._width).to(self._signed)
        self._largest_number = where(infinity == 0, limits.max, infinity)

    def __call__(self, bits: Value) -> Value:
        spare = self._width - 8 * self.size
        word = bits.to(self._signed) << spare
        size, negate = word & self._size_bits, word >> self._width - 1 & self._negates
        key = ((size ^ negate) - negate) ^ self._flip  # -0.0 and 0.0 meet
        return where(size > self._largest_number, 0, key).view(self.dtype) >> spare

    def shift(self, level: Value) -> Value:
        """Where a key's byte lies, counting from the most significant."""
        return (8 * (self.size - 1 - level)).to(self.dtype)
