"""A stable radix sort of many results, best first: for each byte, count, sum and scatter.

A warp takes `SPAN` elements. The table has a line for each bin of each row, and a count in it for
each warp.
"""

import numpy as np

from ..._integers import ceildiv
from .. import simt
from ..kernel import Program, kernel
from ..simt import WARP, Bytes, Int32, Int64, Int64s, Pointer, Value
from .digits import BINS, bin_of
from .keys import KEY_SIZES, Keys, elements
from .scans import lanes_before, warp_scan

WARPS, SPAN = 4, 1024
_LOADS = 4  # in flight for each thread


class _Span:
    """In a kernel: a warp's elements. A warp that has none ends here."""

    def __init__(self, length: Value, table: Pointer) -> None:
        row = simt.block_index(1).to(np.int64)
        self._number = (simt.block_index() * WARPS + simt.warp_index()).to(np.int64)
        self._spans = ceildiv(length, SPAN)
        simt.return_if(self._number >= self._spans)
        self.row_start = row * length
        self.start = self.row_start + self._number * SPAN
        self.length = simt.minimum(length - self._number * SPAN, SPAN).to(np.int32)
        self._table = table + row * BINS * (self._spans + 1)

    def count(self, bin: Value) -> Pointer:
        return self._table + bin.to(np.int64) * (self._spans + 1) + self._number

    def total(self, bin: Value) -> Value:
        return self.count(bin)[self._spans - self._number]

    def fetch(self, array: Pointer, first: Value) -> list[Value]:
        places = (first + step * WARP + simt.lane_index() for step in range(_LOADS))
        return [(array + self.start)[simt.minimum(place, self.length - 1)] for place in places]

    def has(self, first: Value, step: int) -> Value:
        return first + step * WARP + simt.lane_index() < self.length


@kernel(dict.fromkeys(KEY_SIZES, "ATOMS"))
def count_spans(size: int) -> Program:
    """A warp counts its span's keys by one byte, into its column of the table."""

    def body(values: Bytes, length: Int64, table: Int64s, level: Int32, rule: Int64) -> None:
        keys, span = Keys(rule, size), _Span(length, table)
        bins = simt.shared(np.uint32, WARPS * BINS) + simt.warp_index() * BINS
        for bin in range(0, BINS, WARP):
            bins[bin + simt.lane_index()] = 0
        simt.warp_barrier()
        for first in simt.loop(span.length, step=WARP * _LOADS):
            for step, bits in enumerate(span.fetch(elements(values, size), first)):
                with simt.when(span.has(first, step)):
                    (bins + bin_of(keys(bits), keys.shift(level))).atomic("add", 1)
        simt.warp_barrier()
        for bin in range(0, BINS, WARP):
            span.count(bin + simt.lane_index())[0] = bins[bin + simt.lane_index()]

    return Program(body, WARPS * WARP)


@kernel(dict.fromkeys(KEY_SIZES, "VOTE"))
def scatter_spans(size: int) -> Program:
    """A warp moves its span's values and indices, in order, to where the summed table says."""

    def body(
        values: Bytes,
        length: Int64,
        table: Int64s,
        level: Int32,
        rule: Int64,
        indices: Int64s,
        out_values: Bytes,
        out_indices: Int64s,
    ) -> None:
        keys, span = Keys(rule, size), _Span(length, table)
        next_slot = simt.shared(np.int64, WARPS * BINS) + simt.warp_index() * BINS
        mine = [simt.lane_index() * (BINS // WARP) + step for step in range(BINS // WARP)]
        totals = [span.total(bin) for bin in mine]
        start = span.row_start + warp_scan(sum(totals[1:], totals[0]))[0]
        for bin, total in zip(mine, totals, strict=True):
            next_slot[bin] = start + span.count(bin)[0]
            start += total
        for first in simt.loop(span.length, step=WARP * _LOADS):
            loaded = span.fetch(elements(values, size), first), span.fetch(indices, first)
            for step, (bits, index) in enumerate(zip(*loaded, strict=True)):
                present, bin = span.has(first, step), bin_of(keys(bits), keys.shift(level))
                alike = _lanes_alike(bin) & simt.ballot(present)
                simt.warp_barrier()
                slot = next_slot[bin] + lanes_before(alike).to(np.int64)
                simt.warp_barrier()
                with simt.when(present):
                    elements(out_values, size)[slot], out_indices[slot] = bits, index
                    with simt.when(lanes_before(alike) == 0):
                        next_slot[bin] = slot + simt.popcount(alike).to(np.int64)

    return Program(body, WARPS * WARP)


def _lanes_alike(bin: Value) -> Value:
    """The lanes with this one's bin, by a ballot for each bit."""
    alike = simt.constant(-1, np.uint32)
    for bit in range(8):
        is_set = bin & 1 << bit != 0
        lanes = simt.ballot(is_set)
        alike &= simt.where(is_set, lanes, ~lanes)
    return alike
