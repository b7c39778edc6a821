"""Panels back to rows of floats."""

from typing import Any

from numba import njit
from numpy.typing import NDArray

from ..formats.layout import Layout
from ..formats.panels import PANEL_ROWS, PanelRows, panel_block_bytes
from .floats import DTYPE_CODES, transpose_floats, write_floats
from .kernel import Task, kernel
from .simd import Bytes, Floats, Pointer, loop, tile
from .strips import LANES, STRIPS, Strip

_TASK_WEIGHTS = 1 << 16


def decode_panels(weights: PanelRows, out: NDArray[Any]) -> None:
    """Fill a contiguous array of any float dtype."""
    layout, panels, skipped, rows, columns = weights
    step = max(1, _TASK_WEIGHTS // (PANEL_ROWS * columns))
    tasks = -(-len(panels) // step)
    _dequantize(layout).run(
        tasks, panels, out, DTYPE_CODES[out.dtype], skipped, rows, columns, step
    )


def decode_block(layout: Layout, block: Pointer, out: Pointer) -> None:
    """In a tile: one block of a panel to floats of shape (block size, 16)."""
    for index in loop(STRIPS):
        strip = Strip(layout, block, index)
        for word in range(layout.block_size // 4):
            for place, column in enumerate(layout.weights(strip, word)):
                (out + index * LANES + (4 * word + place) * PANEL_ROWS).store(column)


@kernel
def _dequantize(layout: Layout) -> Task:
    size, block_bytes = layout.block_size, panel_block_bytes(layout)

    @tile
    def decode(block: Pointer, out: Pointer) -> None:
        decode_block(layout, block, out)

    @njit
    def task(
        index: int,
        by_column: Floats,
        panels: Bytes,
        out: Bytes,
        dtype_code: int,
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
                transpose_floats(by_column, by_row, size, PANEL_ROWS)
                left = block * size
                for row in range(max(top, 0), min(top + PANEL_ROWS, rows)):
                    count = min(size, columns - left)
                    write_floats(
                        by_row + (row - top) * size, out, dtype_code, row * columns + left, count
                    )

    return task
