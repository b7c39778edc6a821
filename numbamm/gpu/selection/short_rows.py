"""Rows that fit a block: each element's rank is the number that are better."""

import numpy as np

from .. import simt
from ..kernel import Program, kernel
from ..simt import Bytes, Int32, Int64, Int64s, Pointer, Value, Var
from .keys import KEY_SIZES, Keys, elements
from .scans import block_scan

LONGEST_RANKED = 1024


def count_better(rivals: Pointer, count: Value, key: Value, place: Value) -> Value:
    """How many of some keys come before the one at `place`: the larger, and the earlier ties."""
    better = Var(simt.constant(0, np.int32))
    for other in simt.loop(count):
        better.value += ((rivals[other] > key) | (rivals[other] == key) & (other < place)).to("i4")
    return better.value


@kernel(KEY_SIZES)
def rank(size: int) -> Program:
    """A block takes as many whole rows as it has threads for. Null `indices` count from 0."""

    def body(
        data: Bytes,
        indices: Int64s,
        out_values: Bytes,
        out_indices: Int64s,
        rows: Int64,
        length: Int32,
        k: Int32,
        best_first: Int32,
        rule: Int64,
    ) -> None:
        keys, thread = Keys(rule, size), simt.thread_index()
        rows_here = simt.constant(LONGEST_RANKED, np.int32) // length
        first_row = simt.block_index().to(np.int64) * rows_here.to(np.int64)
        row, column = thread // length, thread % length
        present = (row < rows_here) & (first_row + row.to(np.int64) < rows)
        place = first_row * length.to(np.int64) + thread.to(np.int64)
        bits = (elements(data, size) + place).load_if(present)
        rivals = simt.shared(keys.dtype, LONGEST_RANKED)
        rivals[thread] = key = keys(bits)
        simt.barrier()
        better = count_better(
            rivals + (thread - column), simt.where(present, length, 0), key, column
        )
        chosen = present & (better < k)
        in_order, _ = block_scan(chosen.to(np.int32), LONGEST_RANKED)
        with simt.when(chosen):
            slot = simt.where(best_first != 0, row * k + better, in_order).to(np.int64)
            slot += first_row * k.to(np.int64)
            elements(out_values, size)[slot] = bits
            given = (indices + place).load_if(~indices.is_null())
            out_indices[slot] = simt.where(indices.is_null(), column.to(np.int64), given)

    return Program(body, LONGEST_RANKED)
