"""Copies of quantized rows: as floats, or still packed."""

from typing import Annotated, Any

import numpy as np

from ..._arrays import FLOAT32
from ...formats.layout import Layout
from ...formats.panels import PANEL_ROWS
from ...formats.table import LAYOUTS
from .. import simt
from ..kernel import Program, kernel
from ..simt import WARP, Bytes, Int32, Int32s, Int64s, Pointer, Value
from ..simt.powers import divide
from . import strips

WARPS = 4
_PITCH = WARP + 1  # rows and columns alike then lie in different banks


@kernel({(LAYOUTS["q4_k"], FLOAT32): "LDS STG"})
def decode_rows(layout: Layout, dtype: np.dtype[Any]) -> Program:
    """Panels to floats. A warp takes one block of 32 rows: a lane reads a row, and writes a column.

    The rows are those of `indices` or, if that is null, all in order.
    """
    wide = simt.register_dtype(dtype)

    def body(
        panels: Bytes,
        order: Int32s,
        indices: Int64s,
        out: Annotated[Pointer, dtype],
        scale: Annotated[Value, wide],
        add: Int32,
        first_row: Int32,
        rows: Int32,
        columns: Int32,
        blocks: Int32,
    ) -> None:
        task, lane = simt.block_index() * WARPS + simt.warp_index(), simt.lane_index()
        top, block = task // blocks * WARP, task % blocks
        simt.return_if(top >= rows)
        own = simt.Var(simt.minimum(top + lane, rows - 1))
        with simt.when(~indices.is_null()):
            own.value = indices[own.value].to(np.int32)
        panel, in_panel = divide(first_row + own.value, PANEL_ROWS)
        start = strips.block_at(layout, panels, panel, blocks, block)
        (row,) = strips.read_strip(layout, start, in_panel, 1)
        square = simt.shared(np.float32, WARPS * WARP * _PITCH) + simt.warp_index() * WARP * _PITCH
        for left in range(0, layout.block_size, WARP):
            for word in range(WARP // 4):
                for place, weight in enumerate(layout.weights(row, left // 4 + word)):
                    square[lane * _PITCH + (4 * word + place)] = weight
            simt.warp_barrier()
            column = simt.Var(block * layout.block_size + left + lane)
            with simt.when(column.value < columns):
                with simt.when(~order.is_null()):
                    column.value = order.read_only()[column.value]
                for line in simt.loop(simt.minimum(rows - top, WARP)):
                    to = out + (top + line).to(np.int64) * columns.to(np.int64) + column.value
                    value = square[line * _PITCH + lane].to(wide) * scale
                    to[0] = simt.where(add != 0, value + to.load_if(add != 0), value)
            simt.warp_barrier()

    return Program(body, WARPS * WARP)


@kernel({(): ""})
def take_rows() -> Program:
    """A block of threads fills one block of a panel, whose spare rows repeat the last."""
    threads = WARPS * WARP

    def body(
        panels: Bytes,
        chosen: Int32s,
        out: Bytes,
        rows: Int32,
        blocks: Int32,
        bytes_: Int32,  # these three count the elements of each size in a row's block
        halves: Int32,
        words: Int32,
    ) -> None:
        panel, block = simt.block_index() // blocks, simt.block_index() % blocks
        first, lane = divide(simt.thread_index(), PANEL_ROWS)
        row = chosen[simt.minimum(panel * PANEL_ROWS + lane, rows - 1)]
        old_panel, old_lane = divide(row, PANEL_ROWS)
        size = ((bytes_ + 2 * halves + 4 * words) * PANEL_ROWS).to(np.int64)
        old = panels + (old_panel.to(np.int64) * blocks.to(np.int64) + block.to(np.int64)) * size
        new = out + simt.block_index().to(np.int64) * size
        for count, dtype in (bytes_, np.uint8), (halves, np.uint16), (words, np.uint32):
            old, new = old.cast(dtype), new.cast(dtype)
            for element in simt.loop(count, start=first, step=threads // PANEL_ROWS):
                new[element * PANEL_ROWS + lane] = old[element * PANEL_ROWS + old_lane]
            old, new = old + count * PANEL_ROWS, new + count * PANEL_ROWS

    return Program(body, threads)
