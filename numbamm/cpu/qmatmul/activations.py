"""Rounding rows of x to int8, block by block, in the order in which tiles read them.

Rows go in tiles of `TILE_ROWS`, the last perhaps fewer. A tile's records are ordered by block and
then by row, so a kernel reads one stream.
"""

from typing import Annotated, Any

import numpy as np
from numba import njit

from ...formats.layout import Layout
from ..kernel import Task, kernel
from ..simd import (
    Bytes,
    Pointer,
    Value,
    Var,
    address_of,
    constant,
    isa,
    lane_max,
    lane_sum,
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
from .scheme import scheme_for

TILE_ROWS = isa.shapes.quantized_rows
_RUN = 32  # values rounded at a time
# Rows are scaled to peak near 2**40: no sum can then overflow, and small blocks keep their digits.
_PEAK_EXPONENT = 40


@kernel
def round_rows(layout: Layout, dtype: np.dtype[Any]) -> Task:
    """Records for contiguous rows of x, and for each row the factor that its results need."""
    size, record_size = layout.block_size, scheme_for(layout).record_size

    @tile
    def round_row(row: Pointer, columns: Value, records: Pointer, stride: Value) -> Value:
        whole = columns // size
        padded = stack(dtype, size)
        with when(whole * size < columns):
            for i in loop(size, step=_RUN):
                (padded + i).store(constant(0, np.float32, _RUN))
            for i in loop(columns - whole * size):
                padded[i] = row[whole * size + i]

        def block_at(index: Value) -> Pointer:
            return pointer_at(
                where(index < whole, address_of(row + index * size), address_of(padded)), dtype
            )

        blocks = (columns + (size - 1)) // size
        peaks = Var(_magnitude_bits(constant(0, register_dtype(dtype), _RUN)))
        for block in loop(blocks):
            for i in loop(size, step=_RUN):
                peaks.value = maximum(
                    peaks.value, _magnitude_bits((block_at(block) + i).load(_RUN))
                )
        multiplier, factor = _row_scaling(lane_max(peaks.value))
        for block in loop(blocks):
            _round_block(layout, block_at(block), multiplier, records + block * stride)
        return factor

    @njit
    def task(
        index: int,
        _scratch: Bytes,
        x: Annotated[Pointer, dtype],
        work: Bytes,
        rows: int,
        columns: int,
        step: int,
    ) -> None:
        blocks = -(-columns // size)
        factors, records = work.cast(np.float64), work + 8 * rows
        for row in range(index * step, min((index + 1) * step, rows)):
            top = row - row % TILE_ROWS
            first = records + (top * blocks + row - top) * record_size
            stride = min(TILE_ROWS, rows - top) * record_size
            factors[row] = round_row(x + row * columns, columns, first, stride)

    return task


def _magnitude_bits(values: Value) -> Value:
    """Integers that order as the magnitudes do, with NaN above infinity."""
    return abs(values).view(f"i{values.dtype.itemsize}")


def _row_scaling(peak_bits: Value) -> tuple[Value, Value]:
    """A power of two to scale a row by, and the float64 that undoes it: NaN if it isn't finite."""
    info = np.finfo(f"f{peak_bits.dtype.itemsize}")
    bias, exponent = info.maxexp - 1, peak_bits >> info.nmant
    power = minimum(2 * bias + _PEAK_EXPONENT - exponent, 2 * bias - 1)
    multiplier = (power << info.nmant).view(info.dtype)
    factor = ((2 * bias - power) << info.nmant).view(info.dtype).to(np.float64)
    return multiplier, where(exponent > 2 * bias, np.nan, factor)


def _round_block(layout: Layout, source: Pointer, multiplier: Value, out: Pointer) -> None:
    scheme = scheme_for(layout)

    def run_at(index: Value) -> Value:
        return ((source + index * _RUN).load(_RUN) * multiplier).to(np.float32)

    peaks = Var(constant(0, np.int32, _RUN))
    for run in loop(layout.block_size // _RUN):
        peaks.value = maximum(peaks.value, _magnitude_bits(run_at(run)))
    peak = lane_max(peaks.value).view(np.float32)
    out.cast(np.float32)[0] = peak / 127
    inverse = where(peak > 2.0**-100, 127 / peak, 0)
    dot, block_sum = scheme.dot, Var(constant(0, np.int32))
    for run in loop(layout.block_size // _RUN):
        values = nearest_int(run_at(run) * inverse)
        operands = dot.activations(values.to(np.int8))
        ((out + scheme.operands).cast(np.uint32) + run * operands.lanes).store(operands)
        for first in range(0, _RUN * bool(dot.offset), dot.span):
            start = dot.start(*_half_sums(values[first : first + dot.span]))
            (out + scheme.starts).cast(np.uint32)[(run * _RUN + first) // dot.span] = start
        for first in range(0, _RUN * bool(layout.minimums), layout.group_size):
            group = (run * _RUN + first) // layout.group_size
            place = group & ~3 | (group & 1) << 1 | (group & 2) >> 1
            (out + scheme.sums).cast(np.int16)[place] = lane_sum(
                values[first : first + layout.group_size]
            )
        block_sum.value += lane_sum(values)
    if layout.dmin and not layout.minimums:
        (out + scheme.sums).cast(np.float32)[0] = block_sum.value


def _half_sums(values: Value) -> tuple[Value, Value]:
    """The sums of the first two and of the last two of every four lanes."""
    while values.lanes > 4:
        values = values[: values.lanes // 2] + values[values.lanes // 2 :]
    return values[0] + values[1], values[2] + values[3]
