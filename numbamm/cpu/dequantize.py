"""Panels back to rows of floats."""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from ..formats.layout import Layout
from ..formats.panels import PANEL_ROWS, PanelRows
from .kernel import Task, kernel
from .simd import Bytes, Floats, Pointer, Value, loop, tile, transpose
from .strips import LANES, STRIPS, Strip, panel_block_bytes

_TASK_WEIGHTS = 1 << 16


def decode_panels(weights: PanelRows, out: NDArray[Any]) -> None:
    """Fill a contiguous array of any float dtype."""
    layout, panels, skipped, rows, columns = weights
    step = max(1, _TASK_WEIGHTS // (PANEL_ROWS * columns))
    tasks = -(-len(panels) // step)
    _dequantize(layout, out.dtype).run(tasks, panels, out, skipped, rows, columns, step)


def decode_block(layout: Layout, block: Pointer, out: Pointer) -> None:
    """In a tile: one block of a panel to floats of shape (block size, 16)."""
    for index in loop(STRIPS):
        strip = Strip(layout, block, index)
        for word in range(layout.block_size // 4):
            for place, column in enumerate(strip.weights(word)):
                (out + index * LANES + (4 * word + place) * PANEL_ROWS).store(column)


@tile
def _transpose_block(source: Pointer, out: Pointer, size: Value) -> None:
    """Floats of shape (size, 16) to shape (16, size)."""
    for row in loop(PANEL_ROWS, step=LANES):
        for column in loop(size, step=LANES):
            corner = source + column * PANEL_ROWS + row
            square = transpose([(corner + i * PANEL_ROWS).load(LANES) for i in range(LANES)])
            for i, vector in enumerate(square):
                (out + (row + i) * size + column).store(vector)


@tile
def _copy(source: Pointer, out: Pointer, count: Value) -> None:
    whole = count - count % LANES
    for i in loop(whole, step=LANES):
        (out + i).store((source + i).load(LANES))
    for i in loop(count, start=whole):
        out[i] = source[i]


@kernel
def _dequantize(layout: Layout, dtype: np.dtype[Any]) -> Task:
    size, block_bytes = layout.block_size, panel_block_bytes(layout)

    @tile
    def decode(block: Pointer, out: Pointer) -> None:
        decode_block(layout, block, out)

    def task(
        index: int,
        by_column: Floats,
        panels: Bytes,
        out: Annotated[Pointer, dtype],
        skipped: int,
        rows: int,
        columns: int,
        step: int,
    ) -> None:
        by_row = by_column + PANEL_ROWS * size
        blocks = -(-columns // size)
        for panel in range(
            index * step, min((index + 1) * step, -(-(skipped + rows) // PANEL_ROWS))
        ):
            top = panel * PANEL_ROWS - skipped
            for block in range(blocks):
                decode(panels + (panel * blocks + block) * block_bytes, by_column)
                _transpose_block(by_column, by_row, size)
                left = block * size
                for row in range(max(top, 0), min(top + PANEL_ROWS, rows)):
                    count = min(size, columns - left)
                    _copy(by_row + (row - top) * size, out + row * columns + left, count)

    return task
