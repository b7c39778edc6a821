"""The k-th largest of some keys, exactly, and dropping the candidates below it.

Every buffer here has a vector of slack at its end, which may be read and overwritten.
"""

from collections.abc import Iterator

import numpy as np
from numba import njit

from ..simd import (
    Int64s,
    Pointer,
    Value,
    Var,
    constant,
    lane_max,
    lane_sum,
    loop,
    maximum,
    tile,
    where,
)
from ..simd.compaction import Compaction
from .keys import lane_numbers, lanes_of

ALL_TIES = 1 << 62
SPARE_KEYS = 1 << 17
_NOT_WORTH_NARROWING = 64


def vectors(keys: Pointer, count: Value) -> Iterator[tuple[Value, Value, Value]]:
    """In a tile: each vector of keys, with its place and a mask of the lanes before `count`."""
    lanes = lanes_of(keys.dtype)
    whole = count & -lanes
    for place in loop(whole, step=lanes):
        yield (keys + place).load(lanes), place, constant(True, bool, lanes)
    yield (
        (keys + whole).load(lanes),
        whole,
        lane_numbers(keys.dtype) < (count - whole).to(keys.dtype),
    )


@tile
def _limits(keys: Pointer) -> tuple[Value, Value]:
    limits = np.iinfo(keys.dtype)
    return constant(limits.min, np.int64), constant(limits.max, np.int64)


def _between(vector: Value, low: Value, high: Value) -> Value:
    return (vector >= low.to(vector.dtype)) & (vector <= high.to(vector.dtype))


@tile
def _extremes_between(keys: Pointer, count: Value, low: Value, high: Value) -> tuple[Value, Value]:
    least = int(np.iinfo(keys.dtype).min)
    top, inverted = (Var(constant(least, keys.dtype, lanes_of(keys.dtype))) for _ in range(2))
    for vector, _, valid in vectors(keys, count):
        inside = _between(vector, low, high) & valid
        top.value = maximum(top.value, where(inside, vector, least))
        inverted.value = maximum(inverted.value, where(inside, ~vector, least))
    return (~lane_max(inverted.value)).to(np.int64), lane_max(top.value).to(np.int64)


@tile
def count_above(keys: Pointer, count: Value, bar: Value) -> Value:
    total = Var(constant(0, keys.dtype, lanes_of(keys.dtype)))
    for vector, _, valid in vectors(keys, count):
        total.value += ((vector > bar.to(keys.dtype)) & valid).to(keys.dtype)
    return lane_sum(total.value).to(np.int64)


@tile
def count_equal(keys: Pointer, count: Value, bar: Value) -> Value:
    total = Var(constant(0, keys.dtype, lanes_of(keys.dtype)))
    for vector, _, valid in vectors(keys, count):
        total.value += ((vector == bar.to(keys.dtype)) & valid).to(keys.dtype)
    return lane_sum(total.value).to(np.int64)


@tile
def _copy_between(keys: Pointer, count: Value, low: Value, high: Value, out: Pointer) -> Value:
    copied = Var(constant(0, np.int64))
    for vector, _, valid in vectors(keys, count):
        compact = Compaction(_between(vector, low, high) & valid)
        (out + copied.value).store(compact(vector))
        copied.value += compact.count
    return copied.value


@njit
def find_threshold(
    keys: Pointer, counts: Int64s, runs: int, pitch: int, k: int, spare: Pointer
) -> tuple[int, int]:
    """`bar` and `ties`: the top k are the keys above `bar` and the first `ties` that equal it.

    The keys, at least k, lie in runs that start `pitch` apart. Each pass halves the range that
    holds the answer, so time is linear. When a pass divides nothing, as among many ties, the range
    shrinks to fit its keys. Once few are in it they are copied to `spare`, and only those are read.
    """
    (low, high), held = _limits(keys), 0
    for run in range(runs):
        held += counts[run]
    from_low, above_high, dropped_above, narrowed, loose = held, 0, 0, False, True
    while low < high and from_low > k:
        inside = from_low - above_high
        if held > _NOT_WORTH_NARROWING and inside <= min(held // 4, SPARE_KEYS):
            copied = 0
            for run in range(runs):
                count = held if narrowed else counts[run]
                copied += _copy_between(keys + run * pitch, count, low, high, spare + copied)
            keys, runs, held, dropped_above, narrowed = spare, 1, copied, above_high, True
        if loose:
            new_low, new_high = high, low
            for run in range(runs):
                count = held if narrowed else counts[run]
                least, most = _extremes_between(keys + run * pitch, count, low, high)
                new_low, new_high = min(new_low, least), max(new_high, most)
            low, high, loose = new_low, new_high, False
            continue
        middle = (low & high) + ((low ^ high) >> 1)
        above = dropped_above
        for run in range(runs):
            above += count_above(keys + run * pitch, held if narrowed else counts[run], middle)
        loose = not above_high < above < from_low
        if above >= k:
            low, from_low = middle + 1, above
        else:
            high, above_high = middle, above
    return low, ALL_TIES if from_low == k else k - above_high


@njit
def end_of_ties(keys: Pointer, count: int, bar: int, ties: int) -> int:
    """The place just after the first `ties` keys that equal `bar`."""
    if ties >= count:
        return count
    place = 0
    while ties and place < count:
        ties -= keys[place] == bar
        place += 1
    return place


@tile
def keep_top(keys: Pointer, count: Value, pitch: Value, bar: Value, ties_end: Value) -> Value:
    """Keep, in order, the candidates above `bar` and those before `ties_end` that equal it.

    Their words and their positions follow their keys, `pitch` apart. Gives the number kept.
    """
    kept, word = Var(constant(0, np.int64)), keys.dtype
    for vector, place, valid in vectors(keys, count):
        early = lane_numbers(word) < (ties_end - place).to(word)
        compact = Compaction(((vector > bar.to(word)) | (vector == bar.to(word)) & early) & valid)
        for column in keys, keys + pitch, keys + 2 * pitch:
            (column + kept.value).store(compact((column + place).load(vector.lanes)))
        kept.value += compact.count
    return kept.value
