"""Panels back to rows of floats."""

import functools
from typing import Any

import numpy as np
from numba import njit

from .._integers import ceildiv
from ..formats.layout import Layout
from ..formats.panels import PANEL_ROWS, panel_block_bytes
from .floats import DTYPE_CODES, copy, transpose_floats, typed
from .kernel import Task, kernel
from .plan import Plan
from .simd import Bytes, Floats, Int64s, Pointer, Value, loop, maximum, minimum, tile, when
from .strips import LANES, STRIPS, Strip

_TASK_WEIGHTS = 1 << 16


@functools.lru_cache(256)
def plan_dequantize(
    layout: Layout, skipped: int, rows: int, columns: int, dtype: np.dtype[Any]
) -> Plan:
    """A plan of (panels, order, out). `order` is `Storage.order`, and `out` is contiguous."""
    step = max(1, _TASK_WEIGHTS // (PANEL_ROWS * columns))
    tasks = ceildiv(skipped + rows, PANEL_ROWS * step)
    return _dequantize(layout).plan(tasks, DTYPE_CODES[dtype], skipped, rows, columns, step)


def decode_block(layout: Layout, block: Pointer, out: Pointer) -> None:
    """In a tile: one block of a panel to floats of shape (block size, 16)."""
    for index in loop(STRIPS):
        strip = Strip(layout, block, index)
        for word in range(layout.block_size // 4):
            for place, column in enumerate(layout.weights(strip, word)):
                (out + index * LANES + (4 * word + place) * PANEL_ROWS).store(column)


@functools.cache
def block_decoder(layout: Layout) -> Any:
    """`decode_block` for a kernel to call, with (block, out)."""

    @tile
    def decode(block: Pointer, out: Pointer) -> None:
        decode_block(layout, block, out)

    return decode


@kernel
def _dequantize(layout: Layout) -> Task:
    """Decodes each block of a panel, transposes it, and writes its rows, in `order` if not null."""
    size, block_bytes = layout.block_size, panel_block_bytes(layout)
    decode = block_decoder(layout)

    @tile
    def write(
        source: Pointer,
        order: Pointer,
        out: Pointer,
        dtype_code: Value,
        top: Value,
        rows: Value,
        left: Value,
        columns: Value,
    ) -> None:
        """A decoded block, whose corner is at `top` and `left`. It may overhang `out`."""
        first, stop = maximum(top, 0), minimum(top + PANEL_ROWS, rows)
        count = minimum(columns - left, size)
        for floats in typed(out, dtype_code):
            with when(order.is_null()):
                for row in loop(stop, start=first):
                    copy(source + (row - top) * size, floats + row * columns + left, count)
            with when(~order.is_null()):
                for row in loop(stop, start=first):
                    for i in loop(count):
                        floats[row * columns + order[left + i]] = source[(row - top) * size + i]

    @njit
    def task(
        index: int,
        by_column: Floats,
        panels: Bytes,
        order: Int64s,
        out: Bytes,
        dtype_code: int,
        skipped: int,
        rows: int,
        columns: int,
        step: int,
    ) -> None:
        by_row = by_column + PANEL_ROWS * size
        blocks, panel_count = ceildiv(columns, size), ceildiv(skipped + rows, PANEL_ROWS)
        for panel in range(index * step, min((index + 1) * step, panel_count)):
            top = panel * PANEL_ROWS - skipped
            for block in range(blocks):
                decode(panels + (panel * blocks + block) * block_bytes, by_column)
                transpose_floats(by_column, by_row, size, PANEL_ROWS)
                write(by_row, order, out, dtype_code, top, rows, block * size, columns)

    return task
