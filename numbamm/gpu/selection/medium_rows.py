"""Rows that stay in the cache: one block makes every pass over its row, in one launch."""

from collections.abc import Callable

import numpy as np

from .. import simt
from ..kernel import Program, kernel
from ..simt import Bytes, Int32, Int64, Int64s, Pointer, Value, Var
from .digits import find_threshold
from .keys import KEY_SIZES, Keys, elements
from .scans import block_scan
from .short_rows import LONGEST_RANKED, count_better

_THREADS = 512
_RUN = 8  # neighbours that a thread collects at a time
_TIE = 1 << 16  # One sum counts the better elements in its low half, and the ties in its high.


@kernel(dict.fromkeys(KEY_SIZES, "ATOMS"))
def select_row(size: int) -> Program:
    """The top k of one slice of a contiguous row. The grid is (rows, slices), as the results are.

    They come in rising order of index or, up to `LONGEST_RANKED` of them, best first. Null
    `indices` count from 0. With null `out_values` the result is only a key that k elements reach.
    """

    def body(
        data: Bytes,
        indices: Int64s,
        out_values: Bytes,
        out: Int64s,
        length: Int32,
        k: Int32,
        best_first: Int32,
        rule: Int64,
    ) -> None:
        keys, row, slices = Keys(rule, size), simt.block_index().to(np.int64), simt.block_count(1)
        first = simt.block_index(1) * (length // slices)
        count = simt.where(simt.block_index(1) == slices - 1, length - first, length // slices)
        start = row * length.to(np.int64) + first.to(np.int64)
        values = elements(data, size).read_only() + start
        threshold, ties = find_threshold(values, count, keys, k, _THREADS)
        with simt.when(out_values.is_null() & (simt.thread_index() == 0)):
            out[row] = threshold
        simt.return_if(out_values.is_null())

        def index_of(place: Value) -> Value:
            given = (indices + start + place).load_if(~indices.is_null())
            return simt.where(indices.is_null(), (first + place).to(np.int64), given)

        earlier = (row * slices.to(np.int64) + simt.block_index(1).to(np.int64)) * k.to(np.int64)
        results = elements(out_values, size) + earlier, out + earlier
        _collect(values, count, keys, threshold, ties, index_of, *results)
        with simt.when(best_first != 0):
            _sort(keys, k, *results)

    return Program(body, _THREADS, resident=2)


def _sort(keys: Keys, k: Value, values: Pointer, indices: Pointer) -> None:
    """In place: each element goes to its rank, which is the number that are better."""
    rivals = simt.shared(keys.dtype, LONGEST_RANKED)
    places = [simt.thread_index() + first for first in range(0, LONGEST_RANKED, _THREADS)]
    held = [[(array + i).load_if(i < k) for array in (values, indices)] for i in places]
    for place, (bits, _) in zip(places, held, strict=True):
        rivals[place] = keys(bits)
    simt.barrier()
    for place, (bits, index) in zip(places, held, strict=True):
        with simt.when(place < k):
            rank = count_better(rivals, k, keys(bits), place)
            values[rank], indices[rank] = bits, index


def _collect(
    values: Pointer,
    length: Value,
    keys: Keys,
    threshold: Value,
    quota: Value,
    index_of: Callable[[Value], Value],
    out_values: Pointer,
    out_indices: Pointer,
) -> None:
    better, tied = Var(simt.constant(0, np.int32)), Var(simt.constant(0, np.int32))
    for start in simt.loop(length, step=_THREADS * _RUN):
        places = [start + simt.thread_index() * _RUN + step for step in range(_RUN)]
        loaded = [values[simt.minimum(place, length - 1)] for place in places]
        marks = [
            simt.where(
                place < length,
                simt.where(key == threshold, _TIE, (key > threshold).to(np.int32)),
                0,
            )
            for place, key in zip(places, map(keys, loaded), strict=True)
        ]
        seen, total = block_scan(sum(marks[1:], marks[0]), _THREADS)
        for place, bits, mark in zip(places, loaded, marks, strict=True):
            ties = tied.value + (seen >> 16)
            with simt.when((mark == 1) | (mark == _TIE) & (ties < quota)):
                slot = better.value + (seen & _TIE - 1) + simt.minimum(ties, quota)
                out_values[slot], out_indices[slot] = bits, index_of(place)
            seen += mark
        better.value += total & _TIE - 1
        tied.value += total >> 16
        simt.barrier()
