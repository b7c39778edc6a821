"""Finding a threshold in rows that many blocks share. The grid's second axis is the row."""

from typing import NamedTuple

import numpy as np

from ..._integers import ceildiv
from .. import simt
from ..kernel import Program, kernel
from ..simt import Bytes, Int32, Int64, Int64s, Value, Var
from .digits import BINS, LOADS, choose_bin, count_bins
from .keys import KEY_SIZES, Keys, elements

THREADS = BINS
LEVEL = BINS + 2  # numbers that `narrow` keeps for each byte of a key


class Source(NamedTuple):
    """Rows of `length`. Each may have a shortlist, of `listed` elements in `room` places."""

    data: Bytes
    length: Int64
    shortlist: Bytes
    room: Int64
    listed: Int64s


class Row:
    """In a kernel: a row's shortlist, or the whole row if `listed` is null or 0 for it."""

    def __init__(self, size: int, source: Source) -> None:
        data, length, shortlist, room, listed = source
        self.number = simt.block_index(1).to(np.int64)
        count = (listed + self.number).load_if(~listed.is_null())
        self.is_listed = count > 0
        short = elements(shortlist, size) + self.number * room
        whole = elements(data, size) + self.number * length
        address = simt.where(self.is_listed, short.address, whole.address)
        self.values = simt.pointer_at(address, whole.dtype).read_only()
        self.length = simt.where(self.is_listed, count, length)

    def part(self, number: Value, parts: Value, unit: int) -> tuple[Value, Value]:
        """The start and length, perhaps below 0, of one of equal parts made of whole units."""
        units = ceildiv(self.length, unit).to(np.int32)
        span = ceildiv(units, parts).to(np.int64) * unit
        start = number.to(np.int64) * span
        return start, simt.minimum(self.length - start, span).to(np.int32)


@kernel(KEY_SIZES)
def sample(size: int) -> Program:
    """One element, at a scrambled place, from each `stride`."""

    def body(data: Bytes, length: Int64, out: Bytes, count: Int64, stride: Int64) -> None:
        number = simt.block_index() * THREADS + simt.thread_index()
        row = simt.block_index(1).to(np.int64)
        mixed = number.view(np.uint32) * 0x9E3779B1
        mixed = (mixed ^ mixed >> 15) * 0x85EBCA6B
        number = number.to(np.int64)
        with simt.when(number < count):
            place = row * length + number * stride + (mixed.to(np.int64) * stride >> 32)
            elements(out, size)[row * count + number] = elements(data, size)[place]

    return Program(body, THREADS)


@kernel(dict.fromkeys(KEY_SIZES, "ATOMS"))
def narrow(size: int) -> Program:
    """Choose a byte of the k-th key from the last launch's histogram, and count the next byte.

    A row has, for each level, a histogram that starts as zeros, and then its prefix and need.
    The launch whose level is `size` writes the thresholds.
    """

    def body(
        source: Source, levels: Int64s, thresholds: Int64s, k: Int64, level: Int32, rule: Int64
    ) -> None:
        keys, row, thread = Keys(rule, size), Row(size, source), simt.thread_index()
        start, count = row.part(simt.block_index(), simt.block_count(), THREADS * LOADS)
        simt.return_if(count <= 0)
        histogram = levels + (row.number * size + level.to(np.int64)) * LEVEL
        prefix, need = Var(simt.constant(0, keys.dtype)), Var(k)
        with simt.when(level > 0):
            last = histogram + -LEVEL
            prefix.value, need.value, _ = choose_bin(
                last[thread], keys, last[BINS].to(keys.dtype), last[BINS + 1], level - 1, THREADS
            )
        writes = (thread == 0) & (simt.block_index() == 0)
        with simt.when(writes & (level == size)):
            thresholds[row.number] = prefix.value
        simt.return_if(level == size)
        with simt.when(writes):
            histogram[BINS], histogram[BINS + 1] = prefix.value, need.value
        found = count_bins(row.values + start, count, keys, prefix.value, level, THREADS)
        with simt.when(found != 0):
            (histogram + thread).atomic("add", found.to(np.int64))

    return Program(body, THREADS, resident=4)
