"""Keeping, in order, the elements of long rows that reach a threshold.

`mark` streams through a row, and leaves a bit for each element and two counts for each warp's part.
Once the counts are summed, `gather` fetches only the marked elements.
"""

import numpy as np

from ..kernel import Program, kernel
from ..simt import (
    WARP,
    Bytes,
    Int64,
    Int64s,
    Pointer,
    Value,
    Var,
    Words,
    ballot,
    block_count,
    block_index,
    constant,
    either,
    lane_index,
    loop,
    loop_while,
    maximum,
    minimum,
    popcount,
    return_if,
    shared,
    shuffle_xor,
    thread_index,
    warp_barrier,
    warp_index,
    warp_reduce,
    when,
    where,
)
from .keys import KEY_SIZES, Keys, elements
from .long_rows import Row
from .scans import lanes_before, warp_scan

WARPS = 8
CHUNK = WARP * WARP  # elements whose marks are one word for each lane


class _Part:
    """In a kernel: what a warp has of a row, of its marks, and of the two lines of counts."""

    def __init__(self, row: Row, length: Value, marks: Pointer, counts: Pointer) -> None:
        number, parts = block_index() * WARPS + warp_index(), block_count() * WARPS
        self.start, self.length = row.part(number, parts, CHUNK)
        self.values = row.values + self.start
        chunks = row.number * ((length + CHUNK - 1) // CHUNK) + self.start // CHUNK
        self.marks = marks + chunks * WARP + lane_index()
        better = counts + row.number * (2 * parts + 2).to(np.int64)
        self.better, self.tied = better + number, better + parts + 1 + number
        self.all_better, self.all_tied = better + parts, better + 2 * parts + 1


@kernel(KEY_SIZES)
def mark(size: int) -> Program:
    """Set a bit for each element that reaches the threshold; count the better and the tied."""

    def body(
        data: Bytes,
        length: Int64,
        shortlist: Bytes,
        room: Int64,
        listed: Int64s,
        thresholds: Int64s,
        marks: Words,
        counts: Int64s,
        rule: Int64,
    ) -> None:
        keys, row = Keys(rule, size), Row(size, data, length, shortlist, room, listed)
        part, threshold = _Part(row, length, marks, counts), thresholds[row.number].to(keys.dtype)
        better, marked, column = (Var(constant(0, np.uint32)) for _ in range(3))

        def judge(bits: Value, flag: Value) -> None:
            key = keys(bits)
            column.value |= where(key >= threshold, flag, 0)
            better.value += (key > threshold).to(np.uint32)

        for start in loop(part.length, step=CHUNK):
            values, left, one = (
                part.values + start + lane_index(),
                part.length - start,
                constant(1, np.uint32),
            )
            column.value = constant(0, np.uint32)
            for whole in either(left >= CHUNK):
                if whole:
                    load = Pointer.stream if size >= 4 else Pointer.load
                    for step, bits in enumerate(
                        [load(values + at) for at in range(0, CHUNK, WARP)]
                    ):
                        judge(bits, one << step)
                else:
                    for at in loop(left - lane_index(), step=WARP):
                        judge(values[at], one << (at >> 5).view(np.uint32))
            marked.value += popcount(column.value)
            part.marks[start >> 5] = _transposed(column.value)
        totals = warp_reduce(better.value), warp_reduce(marked.value - better.value)
        with when(lane_index() == 0):
            part.better[0], part.tied[0] = totals

    return Program(body, WARPS * WARP, resident=4 if size < 8 else 2)


def _transposed(word: Value) -> Value:
    """Bit i of lane j becomes bit j of lane i."""
    for step in 1, 2, 4, 8, 16:
        low, other = sum(1 << bit for bit in range(WARP) if not bit & step), shuffle_xor(word, step)
        if_high, if_low = word & ~low | other >> step & low, word & low | other << step & ~low
        word = where(lane_index() & step != 0, if_high, if_low)
    return word


@kernel(KEY_SIZES)
def gather(size: int) -> Program:
    """Keep the elements above the threshold, and as many of the first ties as make them up to k.

    A row where those are under k or over `out_room` keeps none. `kept`, unless null, says how many.
    """

    def body(
        data: Bytes,
        length: Int64,
        shortlist: Bytes,
        room: Int64,
        listed: Int64s,
        thresholds: Int64s,
        marks: Words,
        counts: Int64s,
        rule: Int64,
        listed_indices: Int64s,
        k: Int64,
        out_values: Bytes,
        out_indices: Int64s,
        out_room: Int64,
        kept: Int64s,
    ) -> None:
        keys, row = Keys(rule, size), Row(size, data, length, shortlist, room, listed)
        part, threshold = _Part(row, length, marks, counts), thresholds[row.number].to(keys.dtype)
        all_better = part.all_better[0]
        fits = (all_better <= out_room) & (all_better + part.all_tied[0] >= k)
        with when(~kept.is_null() & (block_index() == 0) & (thread_index() == 0)):
            kept[row.number] = where(fits, maximum(all_better, k), 0)
        better, tied, quota = Var(part.better[0]), Var(part.tied[0]), maximum(k - all_better, 0)
        return_if(~fits | (part.better[1] == better.value) & (tied.value >= quota))
        places = shared(np.uint16, WARPS * CHUNK) + warp_index() * CHUNK
        for start in loop(part.length, step=CHUNK):
            count = _list_marks(part.marks[start >> 5], places)
            for first in loop(count, step=WARP):
                present = first + lane_index() < count
                place = start + places[minimum(first + lane_index(), count - 1)].to(np.int32)
                bits = part.values[place]
                is_tie = keys(bits) == threshold
                betters, ties = ballot(present & ~is_tie), ballot(present & is_tie)
                earlier_ties = tied.value + lanes_before(ties).to(np.int64)
                with when(present & (~is_tie | (earlier_ties < quota))):
                    slot = row.number * out_room + better.value + minimum(earlier_ties, quota)
                    slot += lanes_before(betters).to(np.int64)
                    index = part.start + place.to(np.int64)
                    origin = (listed_indices + row.number * room + index).load_if(row.is_listed)
                    elements(out_values, size)[slot] = bits
                    out_indices[slot] = where(row.is_listed, origin, index)
                better.value += popcount(betters).to(np.int64)
                tied.value += popcount(ties).to(np.int64)
            warp_barrier()

    return Program(body, WARPS * WARP, resident=4)


def _list_marks(word: Value, places: Pointer) -> Value:
    """Write the places of a chunk's marks in rising order, and give their number."""
    before, count = warp_scan(popcount(word).view(np.int32))
    left, slot = Var(word), Var(before)
    for _ in loop_while(lambda: left.value != 0):
        lowest = popcount(left.value - 1 & ~left.value).view(np.int32)
        places[slot.value] = lane_index() * WARP + lowest
        left.value &= left.value - 1
        slot.value += 1
    warp_barrier()
    return count
