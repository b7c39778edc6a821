"""Rounding rows of x to int8, block by block, in the order in which tiles read them.

Rows go in tiles and blocks in chunks, the last of each perhaps shorter. Records are ordered by
chunk, tile, block and row, so a kernel reads one stream.
"""

import operator
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
from numba import njit

from ..._integers import ceildiv
from ...formats.layout import Layout
from ..floats import copy
from ..kernel import Task, kernel
from ..simd import (
    Bytes,
    Doubles,
    Int64s,
    Pointer,
    Value,
    Var,
    address_of,
    constant,
    isa,
    lane_max,
    loop,
    maximum,
    minimum,
    nearest_int,
    pointer_at,
    register_dtype,
    stack,
    tile,
    when,
    where,
)
from .outliers import OUTLIER_BYTES, RUN, list_outliers, magnitude_bits
from .pairs import start_terms
from .scheme import scheme_for

# Rows are scaled to peak near 2**40: no sum can then overflow, and small blocks keep their digits.
_PEAK_EXPONENT = 40


@kernel
def round_rows(layout: Layout, dtype: np.dtype[Any]) -> Task:
    """Round contiguous rows of x to records, which `Scheme` describes.

    Each row also gets its results' factor, with `scale` in it, and a count and a list of outliers.
    """
    size, record_size = layout.block_size, scheme_for(layout).record_size
    batch = max(size, 4 * isa.vector_bytes)  # values whose blocks are rounded side by side

    @tile
    def round_row(
        x: Pointer,
        index: Value,
        rows: Value,
        columns: Value,
        records: Pointer,
        tile_rows: Value,
        chunk: Value,
        outliers: Pointer,
        room: Value,
    ) -> tuple[Value, Value]:
        blocks, whole = ceildiv(columns, size), columns - columns % batch
        row, top = x + index * columns, index - index % tile_rows
        height, start = minimum(tile_rows, rows - top), Var(constant(0, np.intp))
        tail = stack(dtype, batch)  # the last values, padded with zeros
        with when(whole < columns):
            tail.store(constant(0, np.float32, batch))
            copy(row + whole, tail, columns - whole)

        def given(column: Value, count: int) -> Value:
            padded = address_of(tail + (column - whole))
            address = where(column < whole, address_of(row + column), padded)
            return pointer_at(address, dtype).load(count)

        def record_of(block: Value) -> Pointer:
            """Blocks must come in order: `start` follows their chunk, which spares a division."""
            start.value = where(block < start.value + chunk, start.value, block)
            before = start.value * rows + top * minimum(chunk, blocks - start.value)
            return records + (before + (block - start.value) * height + index - top) * record_size

        def scaled(values: Value) -> Value:
            return (values * multiplier).to(np.float32)

        peaks = Var(magnitude_bits(constant(0, register_dtype(dtype), RUN)))
        for column in loop(columns, step=RUN):
            peaks.value = maximum(peaks.value, magnitude_bits(given(column, RUN)))
        multiplier, factor = _row_scaling(lane_max(peaks.value))
        scaled_peaks = magnitude_bits(scaled(peaks.value.view(register_dtype(dtype))))
        segment = size // scheme_for(layout).segments
        count, limit = list_outliers(
            lambda at: scaled(given(at, RUN)), columns, scaled_peaks, segment, outliers, room
        )
        for first in loop(blocks, step=batch // size):
            for line in range(0, batch, 64 // dtype.itemsize):  # the next row
                (row + columns + first * size + line).prefetch(level=2)
            values = scaled(given(first * size, batch))
            fields = _round(layout, where(magnitude_bits(values) > limit, 0, values))
            for block in range(batch // size):
                with when(first + block < blocks):
                    record = record_of(first + block)
                    for offset, field in fields.items():
                        lanes = field.lanes * size // batch
                        place = (record + offset).cast(field.dtype)
                        place.store(field[block * lanes : (block + 1) * lanes])
        return factor, count

    @njit
    def task(
        index: int,
        _scratch: Bytes,
        x: Annotated[Pointer, dtype],
        records: Bytes,
        factors: Doubles,
        counts: Int64s,
        outliers: Bytes,
        scale: float,
        rows: int,
        columns: int,
        room: int,
        tile_rows: int,
        chunk: int,
        step: int,
    ) -> None:
        for row in range(index * step, min((index + 1) * step, rows)):
            listed = outliers + row * room * OUTLIER_BYTES
            factor, counts[row] = round_row(
                x, row, rows, columns, records, tile_rows, chunk, listed, room
            )
            factors[row] = factor * scale

    return task


def _row_scaling(peak_bits: Value) -> tuple[Value, Value]:
    """A power of two to scale a row by, and the float64 that undoes it: NaN if it isn't finite."""
    info = np.finfo(f"f{peak_bits.dtype.itemsize}")
    bias, exponent = info.maxexp - 1, peak_bits >> info.nmant
    power = minimum(2 * bias + _PEAK_EXPONENT - exponent, 2 * bias - 1)
    multiplier = (power << info.nmant).view(info.dtype)
    factor = ((2 * bias - power) << info.nmant).view(info.dtype).to(np.float64)
    return multiplier, where(exponent > 2 * bias, np.nan, factor)


def _round(layout: Layout, values: Value) -> dict[int, Value]:
    """Some blocks' records: for each field's offset, that field of every block in turn."""
    scheme = scheme_for(layout)
    dot, segment = scheme.dot, layout.block_size // scheme.segments
    lanes = np.arange(values.lanes).reshape(-1, layout.groups, layout.group_size)
    values = values[lanes[:, layout.group_order].ravel().tolist()]
    peaks = _reduce(maximum, magnitude_bits(values), segment).view(np.float32)
    inverses = scheme.peak / maximum(peaks, 2.0**-100)
    rounded = nearest_int(values * inverses[[lane // segment for lane in range(values.lanes)]])
    fields = {0: peaks * (1 / scheme.peak), scheme.operands: dot.activations(rounded.to(np.int8))}
    if dot.offset:
        fours = _reduce(operator.add, rounded, dot.span, keep=4)
        halves = _reduce(operator.add, fours, 2)
        fields[scheme.starts] = dot.start(halves[0::2], halves[1::2])
    if scheme.pairs:
        fields[scheme.paired_starts] = _reduce(operator.add, start_terms(scheme, rounded), dot.span)
    if layout.minimums:
        sums = _reduce(operator.add, rounded, layout.group_size)
        places = [layout.group_order.index(_paired_order(group)) for group in range(layout.groups)]
        order = [first + place for first in range(0, sums.lanes, layout.groups) for place in places]
        fields[scheme.sums] = sums[order].to(np.int16)
    elif layout.dmin:
        fields[scheme.sums] = _reduce(operator.add, rounded, layout.block_size).to(np.float32)
    return fields


def _reduce(
    combine: Callable[[Value, Value], Value], values: Value, span: int, keep: int = 1
) -> Value:
    """Fold each span of lanes in half until `keep` are left. All the spans share each step."""
    while span > keep:
        span //= 2
        low = [lane for lane in range(values.lanes) if not lane & span]
        values = combine(values[low], values[[lane + span for lane in low]])
    return values


def _paired_order(group: int) -> int:
    """Groups 0 and 2 lie together, then 1 and 3, as one mask takes them from a word of four."""
    return group & ~3 | (group & 1) << 1 | (group & 2) >> 1
