"""Keys: signed integers that order elements of any dtype, the most wanted being the largest.

An element's bits, sign-extended to 32 or 64, are its *word*. Five numbers, a *rule*, turn a word
into a key. They are run-time data, so all dtypes of one size and all modes share their kernels.
"""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..simd import Pointer, Value, constant, isa, tile, where


@functools.cache
def bits_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The signed integer of the same size and byte order."""
    return np.dtype(f"{dtype.byteorder}i{dtype.itemsize}")


def word_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.int64 if dtype.itemsize == 8 else np.int32)


def lanes_of(word: np.dtype[Any]) -> int:
    return isa.vector_bytes // word.itemsize


def lane_numbers(word: np.dtype[Any]) -> Value:
    return constant(range(lanes_of(word)), word)


@functools.cache
def key_rule(dtype: np.dtype[Any], mode: str, nan_first: bool = False) -> NDArray[np.int64]:
    """The rule for a native dtype and "largest", "smallest" or "magnitude"."""
    limits = np.iinfo(word_dtype(dtype))
    reverse = -1 if mode == "smallest" else 0
    never, if_negative = limits.min, 0
    # size_bits, reverse, negate_below, flip, largest_number: see `Keys`
    if dtype.kind in "ub":
        rule = -1, 0, never, limits.min ^ reverse, limits.max
    elif dtype.kind == "i" and mode == "magnitude":  # the absolute value, read as unsigned
        rule = -1, 0, if_negative, limits.min, limits.max
    elif dtype.kind == "i":
        rule = -1, 0, never, reverse, limits.max
    else:
        unsigned = (1 << 8 * dtype.itemsize - 1) - 1
        infinity = int(np.array(np.inf, dtype).view(bits_dtype(dtype)))
        negate = never if mode == "magnitude" else if_negative
        rule = unsigned, reverse, negate, 0, limits.max if nan_first else infinity
    return np.array(rule, np.int64)


class Keys:
    """In a tile: call it on words to get their keys."""

    def __init__(self, rule: Pointer, word: np.dtype[Any]) -> None:
        self._rule = [rule[place].to(word) for place in range(5)]

    def __call__(self, words: Value) -> Value:
        size_bits, reverse, negate_below, flip, largest_number = self._rule
        size = words & size_bits
        negate = -((words ^ reverse) < negate_below).to(words.dtype)
        key = ((size ^ negate) - negate) ^ flip  # -0.0 and 0.0 meet at 0
        return where(size > largest_number, np.iinfo(words.dtype).min, key)


@tile
def key_at(rule: Pointer, words: Pointer, place: Value) -> Value:
    return Keys(rule, words.dtype)(words[place])
