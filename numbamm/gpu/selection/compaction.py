"""Keeping, in order, the elements of long rows that reach a threshold.

`mark` streams through a row, and leaves a bit for each element and two counts for each warp's part.
Once the counts are summed, `gather` fetches only the marked elements.
"""

import numpy as np

from ..._integers import ceildiv
from .. import simt
from ..kernel import Program, kernel
from ..simt import WARP, Bytes, Int64, Int64s, Pointer, Value, Var, Words
from .keys import KEY_SIZES, Keys, elements
from .long_rows import Row, Source
from .scans import lanes_before, warp_scan

WARPS = 8
CHUNK = WARP * WARP  # elements whose marks are one word for each lane


class _Part:
    """In a kernel: what a warp has of a row, of its marks, and of the two lines of counts."""

    def __init__(self, row: Row, length: Value, marks: Pointer, counts: Pointer) -> None:
        number, parts = simt.block_index() * WARPS + simt.warp_index(), simt.block_count() * WARPS
        self.start, self.length = row.part(number, parts, CHUNK)
        self.values = row.values + self.start
        chunks = row.number * ceildiv(length, CHUNK) + self.start // CHUNK
        self.marks = marks + chunks * WARP + simt.lane_index()
        better = counts + row.number * (2 * parts + 2).to(np.int64)
        self.better, self.tied = better + number, better + parts + 1 + number
        self.all_better, self.all_tied = better + parts, better + 2 * parts + 1


@kernel(KEY_SIZES)
def mark(size: int) -> Program:
    """Set a bit for each element that reaches the threshold; count the better and the tied."""

    def body(source: Source, thresholds: Int64s, marks: Words, counts: Int64s, rule: Int64) -> None:
        keys, row = Keys(rule, size), Row(size, source)
        part = _Part(row, source.length, marks, counts)
        threshold = thresholds[row.number].to(keys.dtype)
        better, marked, column = (Var(simt.constant(0, np.uint32)) for _ in range(3))

        def judge(bits: Value, flag: Value) -> None:
            key = keys(bits)
            column.value |= simt.where(key >= threshold, flag, 0)
            better.value += (key > threshold).to(np.uint32)

        for start in simt.loop(part.length, step=CHUNK):
            values = part.values + start + simt.lane_index()
            left = part.length - start
            one = simt.constant(1, np.uint32)
            column.value = simt.constant(0, np.uint32)
            for whole in simt.either(left >= CHUNK):
                if whole:
                    load = Pointer.stream if size >= 4 else Pointer.load
                    loaded = [load(values + at) for at in range(0, CHUNK, WARP)]
                    for step, bits in enumerate(loaded):
                        judge(bits, one << step)
                else:
                    for at in simt.loop(left - simt.lane_index(), step=WARP):
                        judge(values[at], one << (at >> 5).view(np.uint32))
            marked.value += simt.popcount(column.value)
            part.marks[start >> 5] = _transposed(column.value)
        totals = simt.warp_reduce(better.value), simt.warp_reduce(marked.value - better.value)
        with simt.when(simt.lane_index() == 0):
            part.better[0], part.tied[0] = totals

    return Program(body, WARPS * WARP, resident=4 if size < 8 else 2)


def _transposed(word: Value) -> Value:
    """Bit i of lane j becomes bit j of lane i."""
    for step in 1, 2, 4, 8, 16:
        low = sum(1 << bit for bit in range(WARP) if not bit & step)
        other = simt.shuffle_xor(word, step)
        if_high, if_low = word & ~low | other >> step & low, word & low | other << step & ~low
        word = simt.where(simt.lane_index() & step != 0, if_high, if_low)
    return word


@kernel(KEY_SIZES)
def gather(size: int) -> Program:
    """Keep the elements above the threshold, and as many of the first ties as make them up to k.

    A row where those are under k or over `out_room` keeps none. `kept`, unless null, says how many.
    """

    def body(
        source: Source,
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
        keys, row = Keys(rule, size), Row(size, source)
        part = _Part(row, source.length, marks, counts)
        threshold = thresholds[row.number].to(keys.dtype)
        all_better = part.all_better[0]
        fits = (all_better <= out_room) & (all_better + part.all_tied[0] >= k)
        with simt.when(~kept.is_null() & (simt.block_index() == 0) & (simt.thread_index() == 0)):
            kept[row.number] = simt.where(fits, simt.maximum(all_better, k), 0)
        better = Var(part.better[0])
        tied = Var(part.tied[0])
        quota = simt.maximum(k - all_better, 0)
        simt.return_if(~fits | (part.better[1] == better.value) & (tied.value >= quota))
        places = simt.shared(np.uint16, WARPS * CHUNK) + simt.warp_index() * CHUNK
        for start in simt.loop(part.length, step=CHUNK):
            count = _list_marks(part.marks[start >> 5], places)
            for first in simt.loop(count, step=WARP):
                present = first + simt.lane_index() < count
                place = start + places[simt.minimum(first + simt.lane_index(), count - 1)].to(
                    np.int32
                )
                bits = part.values[place]
                is_tie = keys(bits) == threshold
                betters, ties = simt.ballot(present & ~is_tie), simt.ballot(present & is_tie)
                earlier_ties = tied.value + lanes_before(ties).to(np.int64)
                with simt.when(present & (~is_tie | (earlier_ties < quota))):
                    slot = row.number * out_room + better.value + simt.minimum(earlier_ties, quota)
                    slot += lanes_before(betters).to(np.int64)
                    index = part.start + place.to(np.int64)
                    origin = (listed_indices + row.number * source.room + index).load_if(
                        row.is_listed
                    )
                    elements(out_values, size)[slot] = bits
                    out_indices[slot] = simt.where(row.is_listed, origin, index)
                better.value += simt.popcount(betters).to(np.int64)
                tied.value += simt.popcount(ties).to(np.int64)
            simt.warp_barrier()

    return Program(body, WARPS * WARP, resident=4)


def _list_marks(word: Value, places: Pointer) -> Value:
    """Write the places of a chunk's marks in rising order, and give their number."""
    before, count = warp_scan(simt.popcount(word).view(np.int32))
    left, slot = Var(word), Var(before)
    for _ in simt.loop_while(lambda: left.value != 0):
        lowest = simt.popcount(left.value - 1 & ~left.value).view(np.int32)
        places[slot.value] = simt.lane_index() * WARP + lowest
        left.value &= left.value - 1
        slot.value += 1
    simt.warp_barrier()
    return count
