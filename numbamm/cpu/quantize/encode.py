"""Rows of floats to panels."""

from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from ...formats.layout import Layout
from ...formats.panels import PANEL_ROWS, panel_block_bytes
from ..floats import DTYPE_CODES, read_floats, transpose_floats
from ..kernel import Task, kernel
from ..simd import Bytes, Floats, Int64s, Pointer, Value, Var, constant, loop, tile
from ..strips import LANES, STRIPS, Strip
from .block import Draft
from .families import family_encoder
from .ggml import Encoder, ggml_encoder

_TASK_WEIGHTS = 1 << 15


def encoder_for(layout: Layout) -> Encoder:
    return family_encoder(layout) if layout.ggml_type is None else ggml_encoder(layout)


def encode_panels(
    layout: Layout, weights: NDArray[Any], importance: NDArray[np.float32], panels: NDArray[np.void]
) -> bool:
    """Encode a contiguous matrix; False if a weight is NaN or outside the encoder's limits.

    Each row of `importance`, padded to whole blocks, serves an equal run of the matrix's rows.
    """
    rows, columns = weights.shape
    refused = np.zeros(1, np.int64)
    step = _TASK_WEIGHTS // (PANEL_ROWS * layout.block_size)
    sizes = DTYPE_CODES[weights.dtype], rows, columns, rows // len(importance), step
    _encode(layout).run(-(-panels.size // step), weights, importance, panels, refused, *sizes)
    return not refused[0]


@njit
def _gather(
    array: Bytes,
    dtype_code: int,
    top: int,
    left: int,
    rows: int,
    columns: int,
    repeat: int,
    size: int,
    out: Floats,
    spare: Floats,
) -> None:
    """One block of 16 rows as floats of shape (size, 16), with zeros beyond the edges."""
    for cell in range(PANEL_ROWS * size):
        spare[cell] = np.float32(0)
    for row in range(top, min(top + PANEL_ROWS, rows)):
        start, count = row // repeat * columns + left, min(size, columns - left)
        read_floats(array, dtype_code, start, spare + (row - top) * size, count)
    transpose_floats(spare, out, PANEL_ROWS, size)


@kernel
def _encode(layout: Layout) -> Task:
    size, block_bytes = layout.block_size, panel_block_bytes(layout)
    cells, (encode_strip, (lowest, highest)) = PANEL_ROWS * size, encoder_for(layout)
    float32_code = DTYPE_CODES[np.dtype(np.float32)]

    @tile
    def in_range(weights: Pointer) -> Value:
        outside = Var(constant(0, bool, LANES))
        for cell in loop(cells, step=LANES):
            vector = (weights + cell).load(LANES)
            outside.value |= ~((vector >= lowest) & (vector <= highest))
        return outside.value.view(np.uint64) == 0

    @tile
    def encode(block: Pointer, weights: Pointer, importance: Pointer, work: Pointer) -> None:
        for strip in loop(STRIPS):
            lane = strip * LANES
            places = weights + lane, importance + lane, work + lane
            encode_strip(Draft(Strip(layout, block, strip), *places))

    @njit
    def task(
        index: int,
        scratch: Floats,
        weights: Bytes,
        importance: Bytes,
        panels: Bytes,
        refused: Int64s,
        dtype_code: int,
        rows: int,
        columns: int,
        repeat: int,
        step: int,
    ) -> None:
        values, priorities, work = scratch, scratch + cells, scratch + 2 * cells
        blocks = -(-columns // size)
        for block in range(index * step, min((index + 1) * step, -(-rows // PANEL_ROWS) * blocks)):
            top, left = block // blocks * PANEL_ROWS, block % blocks * size
            _gather(weights, dtype_code, top, left, rows, columns, 1, size, values, work)
            if refused[0] or not in_range(values):
                refused[0] = 1
                return
            _gather(
                importance,
                float32_code,
                top,
                left,
                rows,
                blocks * size,
                repeat,
                size,
                priorities,
                work,
            )
            encode(panels + block * block_bytes, values, priorities, work)

    return task
