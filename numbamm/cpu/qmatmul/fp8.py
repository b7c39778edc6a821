"""Products with e4m3 weights, which widen through a table or by way of float16.

A few rows are bound by memory, so they have a kernel that decodes in registers. It makes the same
float operations as the one in `exact`, and so gives the same bits.
"""

import ml_dtypes
import numpy as np
from numba import njit

from ..._integers import ceildiv
from ...formats.layout import Layout
from ...formats.panels import PANEL_ROWS, panel_block_bytes
from ..kernel import Task, kernel
from ..simd import (
    Bytes,
    Doubles,
    Floats,
    Pointer,
    Value,
    Var,
    cases,
    constant,
    isa,
    loop,
    minimum,
    tile,
)
from ..strips import LANES, STRIPS, Strip
from .results import store_results
from .sums import STREAMS

FEW_ROWS = max(1, isa.registers // (2 * STREAMS * STRIPS))
_FETCH_AHEAD = 1024  # bytes
_MAGNITUDES = np.arange(128, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
_UNIT = 1 if isa.permutes_bytes else 2**8  # float16's exponent has the greater bias


def decode_block(layout: Layout, block: Pointer, out: Pointer) -> None:
    """One block of a panel to floats of shape (block size, 16)."""
    for index in loop(STRIPS):
        strip = Strip(layout, block, index)
        scale = strip.number("d") * _UNIT
        for word in loop(layout.block_size // 4):
            for place, column in enumerate(_columns(strip, word, scale)):
                (out + index * LANES + (4 * word + place) * PANEL_ROWS).store(column)


def _columns(strip: Strip, word: Value, scale: Value) -> list[Value]:
    """The four columns of weights in a word of each row."""
    codes = (strip.field("qs") + word * PANEL_ROWS).load(LANES)
    if isa.permutes_bytes:
        return [value * scale for value in isa.small_floats(_MAGNITUDES, codes)]
    pairs = codes.view(np.int16)[[*range(0, 2 * LANES, 2), *range(1, 2 * LANES, 2)]]
    even, odd = _as_float16(pairs << 8), _as_float16(pairs & -256)
    halves = even[:LANES], odd[:LANES], even[LANES:], odd[LANES:]
    return [isa.half_to_float(half) * scale for half in halves]


def _as_float16(top_bytes: Value) -> Value:
    """The shift copies the sign into the exponent's top bit, which must be set only for NaN.

    Adding 1 to the magnitude carries into that bit just when the code is NaN's.
    """
    shifted = top_bytes >> 1
    return (shifted ^ shifted + 0x80 & 0x4000).view(np.uint16)


@kernel
def multiply_few(layout: Layout, chunk: int) -> Task:
    """`out = scale * x @ w.T + bias`, for up to `FEW_ROWS` rows whose length is a multiple of 4.

    Each `chunk` columns are summed in float32, and those sums in float64.
    """
    size, packed_size = layout.block_size, panel_block_bytes(layout)

    def add_chunk(
        panels: list[Pointer], rows: list[Pointer], start: Value, stop: Value, totals: Pointer
    ) -> None:
        sums = [[Var(constant(0, np.float32, LANES)) for _ in rows] for _ in panels * STRIPS]
        for first in loop(stop, start=start, step=size):
            blocks = [panel + first // size * packed_size for panel in panels]
            strips = [Strip(layout, block, index) for block in blocks for index in range(STRIPS)]
            scales = [strip.number("d") * _UNIT for strip in strips]
            for word in loop(minimum(stop - first, size) // 4):
                for block in blocks:
                    (block + word * (4 * PANEL_ROWS) + _FETCH_AHEAD).prefetch()
                for strip, scale, partials in zip(strips, scales, sums, strict=True):
                    for place, column in enumerate(_columns(strip, word, scale)):
                        for row, partial in zip(rows, partials, strict=True):
                            partial.value = isa.fma(
                                column, row[first + 4 * word + place], partial.value
                            )
        for strip_index, partials in enumerate(sums):
            for row_index, partial in enumerate(partials):
                total = totals + (row_index * STREAMS * PANEL_ROWS + strip_index * LANES)
                total.store(total.load(LANES) + partial.value.to(np.float64))

    @tile
    def add(
        panel: Pointer,
        gap: Value,
        streams: Value,
        x: Pointer,
        height: Value,
        columns: Value,
        totals: Pointer,
    ) -> None:
        # A stream with no panel left repeats the last one, and is then ignored.
        panels = [panel + minimum(streams - 1, stream) * gap for stream in range(STREAMS)]
        for count in cases(height, range(1, FEW_ROWS + 1)):
            rows = [x + columns * row for row in range(count)]
            for start in loop(columns, step=chunk):
                add_chunk(panels, rows, start, minimum(start + chunk, columns), totals)

    @njit
    def task(
        index: int,
        totals: Doubles,
        panels: Bytes,
        x: Floats,
        bias: Doubles,
        out: Bytes,
        dtype_code: int,
        adds: int,
        rows: int,
        skipped: int,
        width: int,
        columns: int,
        parts: int,
        scale: float,
    ) -> None:
        count = ceildiv(skipped + width, PANEL_ROWS)
        panel_size = ceildiv(columns, size) * packed_size
        first, stop = index * count // parts, (index + 1) * count // parts
        apart = ceildiv(stop - first, STREAMS)
        for lead in range(first, first + apart):
            for cell in range(rows * STREAMS * PANEL_ROWS):
                totals[cell] = 0.0
            streams = ceildiv(stop - lead, apart)
            add(panels + lead * panel_size, apart * panel_size, streams, x, rows, columns, totals)
            for stream in range(streams):
                sums, pitch = totals + stream * PANEL_ROWS, STREAMS * PANEL_ROWS
                left = (lead + stream * apart) * PANEL_ROWS - skipped
                store_results(sums, pitch, scale, bias, out, dtype_code, adds, 0, rows, left, width)

    return task
