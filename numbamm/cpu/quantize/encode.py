"""Rows of floats to panels."""

from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from ..._integers import ceildiv
from ...formats.feedback import Feedback
from ...formats.layout import Layout
from ...formats.panels import PANEL_ROWS, panel_block_bytes
from ..floats import DTYPE_CODES, read_floats, transpose_floats
from ..kernel import Task, kernel
from ..simd import Bytes, Floats, Int64s, Pointer, Value, Var, constant, loop, tile
from ..strips import LANES, STRIPS, Strip
from .block import Draft
from .compensation import CompensatedDraft, Errors
from .families import family_encoder
from .ggml import Encoder, ggml_encoder
from .grids import grid_encoder

_TASK_WEIGHTS = 1 << 15
_FLOAT32 = DTYPE_CODES[np.dtype(np.float32)]


def encoder_for(layout: Layout) -> Encoder:
    if layout.codebook:
        return grid_encoder(layout, layout.codebook)
    return family_encoder(layout) if layout.ggml_type is None else ggml_encoder(layout)


def encode_panels(
    layout: Layout,
    weights: NDArray[Any],
    importance: NDArray[np.float32],
    panels: NDArray[np.void],
    feedback: Feedback | None = None,
) -> bool:
    """Encode a contiguous matrix; False if a weight is NaN or outside the encoder's limits.

    Each row of `importance`, padded to whole blocks, serves an equal run of the matrix's rows.
    """
    rows, columns = weights.shape
    refused = np.zeros(1, np.int64)
    # With compensation, a panel's blocks depend on each other, so a task takes them all.
    step = panels.shape[1] if feedback else _TASK_WEIGHTS // (PANEL_ROWS * layout.block_size)
    arrays = weights, importance, panels, refused, *(feedback or [refused] * len(Feedback._fields))
    sizes = DTYPE_CODES[weights.dtype], rows, columns, rows // len(importance), step
    _encode(layout, bool(feedback)).run(ceildiv(panels.size, step), *arrays, *sizes)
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
    if top + PANEL_ROWS > rows or left + size > columns:
        for cell in range(PANEL_ROWS * size):
            spare[cell] = np.float32(0)
    for row in range(top, min(top + PANEL_ROWS, rows)):
        start, count = row // repeat * columns + left, min(size, columns - left)
        read_floats(array, dtype_code, start, spare + (row - top) * size, count)
    transpose_floats(spare, out, PANEL_ROWS, size)


@tile
def _spread(row: Pointer, size: Value, out: Pointer) -> None:
    """What `_gather` gives for 16 copies of one row."""
    for column in loop(size):
        (out + column * PANEL_ROWS).store(row[column].splat(PANEL_ROWS))


@kernel
def _encode(layout: Layout, compensated: bool) -> Task:
    """Encodes `step` blocks of 16 rows, from row-major floats to panels.

    `order`, `positions` and `shares` are those of a `Feedback`, and are read only if `compensated`.
    """
    size, block_bytes = layout.block_size, panel_block_bytes(layout)
    cells, (encode_strip, limits) = PANEL_ROWS * size, encoder_for(layout)
    work_cells = PANEL_ROWS * Draft.WORK_COLUMNS

    @tile
    def in_range(weights: Pointer) -> Value:
        outside = Var(constant(0, bool, LANES))
        for cell in loop(cells, step=LANES):
            vector = (weights + cell).load(LANES)
            outside.value |= ~((vector >= limits[0]) & (vector <= limits[1]))
        return outside.value.view(np.uint64) == 0

    @tile
    def encode(
        block: Pointer,
        scratch: Pointer,
        order: Pointer,
        positions: Pointer,
        shares: Pointer,
        position: Value,
        padded: Value,
    ) -> None:
        for index in loop(STRIPS):
            strip, weights = Strip(layout, block, index), scratch + index * LANES
            importance, work = weights + cells, weights + 2 * cells
            if compensated:
                errors = Errors(work + work_cells, order, positions, shares, padded)
                encode_strip(
                    CompensatedDraft(strip, weights, importance, work, errors, position, limits)
                )
            else:
                encode_strip(Draft(strip, weights, importance, work))

    @njit
    def task(
        index: int,
        scratch: Floats,
        weights: Bytes,
        importance: Floats,
        panels: Bytes,
        refused: Int64s,
        order: Int64s,
        positions: Int64s,
        shares: Floats,
        dtype_code: int,
        rows: int,
        columns: int,
        repeat: int,
        step: int,
    ) -> None:
        values, priorities, work = scratch, scratch + cells, scratch + 2 * cells
        blocks = ceildiv(columns, size)
        padded, stop = blocks * size, min((index + 1) * step, ceildiv(rows, PANEL_ROWS) * blocks)
        for number in range(index * step, stop):
            panel, position = number // blocks, number % blocks * size
            top, left = panel * PANEL_ROWS, order[position] & -size if compensated else position
            _gather(weights, dtype_code, top, left, rows, columns, 1, size, values, work)
            if refused[0] or not in_range(values):
                refused[0] = 1
                return
            if top // repeat == (min(top + PANEL_ROWS, rows) - 1) // repeat:
                _spread(importance + top // repeat * padded + left, size, priorities)
            else:
                _gather(
                    importance, _FLOAT32, top, left, rows, padded, repeat, size, priorities, work
                )
            block = panels + (panel * blocks + left // size) * block_bytes
            encode(block, scratch, order, positions, shares, position, padded)

    return task
