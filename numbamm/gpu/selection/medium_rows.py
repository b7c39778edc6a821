"""Rows that stay in the cache: one block makes every pass over its row, in one launch."""

import numpy as np

from ..kernel import Program, kernel
from ..simt import (
    Bytes,
    Int32,
    Int64,
    Int64s,
    Pointer,
    Value,
    Var,
    barrier,
    block_index,
    constant,
    loop,
    loop_while,
    minimum,
    return_if,
    thread_index,
    when,
    where,
)
from .digits import choose_bin, count_bins
from .keys import EVERY_SIZE, Keys, elements
from .scans import block_scan

_THREADS = 512
_RUN = 8  # neighbours that a thread collects at a time
_TIE = 1 << 16  # One sum counts the better elements in its low half, and the ties in its high.


@kernel(dict.fromkeys(EVERY_SIZE, "ATOMS"))
def select_row(size: int) -> Program:
    """The top k in rising order of index. With null `out_values`, only a key that k reach."""

    def body(
        data: Bytes, out_values: Bytes, out: Int64s, length: Int32, k: Int32, rule: Int64
    ) -> None:
        keys, row = Keys(rule, size), block_index().to(np.int64)
        values = elements(data, size).read_only() + row * length.to(np.int64)
        threshold, ties = _threshold(values, length, keys, k)
        with when(out_values.is_null() & (thread_index() == 0)):
            out[row] = threshold
        return_if(out_values.is_null())
        start = row * k.to(np.int64)
        targets = elements(out_values, size) + start, out + start
        _collect(values, length, keys, threshold, ties, *targets)

    return Program(body, _THREADS, resident=2)


def _threshold(values: Pointer, length: Value, keys: Keys, k: Value) -> tuple[Value, Value]:
    """A key, and a count: the top k are those above it, and at most so many that equal it."""
    prefix, need, level = Var(constant(0, keys.dtype)), Var(k), Var(constant(0, np.int32))
    for _ in loop_while(lambda: level.value < keys.size):
        count = count_bins(values, length, keys, prefix.value, level.value, _THREADS)
        prefix.value, need.value, count = choose_bin(
            count.to(np.int32), keys, prefix.value, need.value, level.value, _THREADS
        )
        level.value = where(count == need.value, keys.size, level.value + 1)
    return prefix.value, need.value


def _collect(
    values: Pointer,
    length: Value,
    keys: Keys,
    threshold: Value,
    quota: Value,
    out_values: Pointer,
    out_indices: Pointer,
) -> None:
    better, tied = Var(constant(0, np.int32)), Var(constant(0, np.int32))
    for start in loop(length, step=_THREADS * _RUN):
        places = [start + thread_index() * _RUN + step for step in range(_RUN)]
        loaded = [values[minimum(place, length - 1)] for place in places]
        marks = [
            where(place < length, where(key == threshold, _TIE, (key > threshold).to(np.int32)), 0)
            for place, key in zip(places, map(keys, loaded), strict=True)
        ]
        seen, total = block_scan(sum(marks[1:], marks[0]), _THREADS)
        for place, bits, mark in zip(places, loaded, marks, strict=True):
            ties = tied.value + (seen >> 16)
            with when((mark == 1) | (mark == _TIE) & (ties < quota)):
                slot = better.value + (seen & _TIE - 1) + minimum(ties, quota)
                out_values[slot], out_indices[slot] = bits, place
            seen += mark
        better.value += total & _TIE - 1
        tied.value += total >> 16
        barrier()
