"""Looking up rows of a table, as an embedding does."""

import functools
from typing import Any

import numpy as np
from numba import njit

from .._arrays import FLOAT32
from .._integers import ceildiv
from ..formats.layout import Layout
from ..formats.panels import PANEL_ROWS, panel_block_bytes
from .copies import plan_permutation, share_rows
from .dequantize import block_decoder
from .floats import DTYPE_CODES, read_floats, write_floats
from .kernel import Task, kernel
from .plan import Job, Place, Plan, Workspace, arguments
from .simd import Bytes, Doubles, Floats, Int64s, as_address

_RUN = 1024


@functools.lru_cache(256)
def plan_take(
    source: np.dtype[Any], rows: int, columns: int, dtype: np.dtype[Any], scale: float, add: bool
) -> Plan:
    """A plan of (table, indices, out)."""
    table, indices, out = arguments(3)
    return Plan([_taking(table, indices, out, source, rows, columns, dtype, scale, add)])


@functools.lru_cache(256)
def plan_quantized_take(
    layout: Layout,
    skipped: int,
    has_order: bool,
    rows: int,
    columns: int,
    dtype: np.dtype[Any],
    scale: float,
    add: bool,
) -> Plan:
    """A plan of (panels, order, indices, out)."""
    (panels, order, indices, out), work = arguments(4), Workspace()
    floats, (tasks, step) = work.take(4 * rows * columns), share_rows(rows, PANEL_ROWS * columns)
    jobs = [_decode_rows(layout).job(tasks, panels, indices, floats, skipped, rows, columns, step)]
    if has_order:
        stored, floats = floats, work.take(4 * rows * columns)
        jobs += plan_permutation(rows, columns, 4, inverse=True).on(stored, order, floats)
    jobs.append(_taking(floats, None, out, FLOAT32, rows, columns, dtype, scale, add))
    return Plan(jobs, work.nbytes)


def _taking(
    table: Place,
    indices: Place,
    out: Place,
    source: np.dtype[Any],
    rows: int,
    columns: int,
    dtype: np.dtype[Any],
    scale: float,
    add: bool,
) -> Job:
    (tasks, step), codes = share_rows(rows, columns), (DTYPE_CODES[source], DTYPE_CODES[dtype])
    return _take().job(tasks, table, indices, out, scale, add, *codes, rows, columns, step)


@kernel
def _take() -> Task:
    """Scales rows of a contiguous float table, and stores or adds them. Null indices mean all."""

    @njit
    def task(
        index: int,
        run: Doubles,
        table: Bytes,
        indices: Int64s,
        out: Bytes,
        scale: float,
        add: int,
        table_code: int,
        out_code: int,
        rows: int,
        columns: int,
        step: int,
    ) -> None:
        for row in range(index * step, min((index + 1) * step, rows)):
            source = indices[row] if as_address(indices) else row
            for left in range(0, columns, _RUN):
                count = min(_RUN, columns - left)
                read_floats(table, table_code, source * columns + left, run, count)
                for i in range(count):
                    run[i] *= scale
                if add:
                    read_floats(out, out_code, row * columns + left, run + _RUN, count)
                    for i in range(count):
                        run[i] += run[_RUN + i]
                write_floats(run, out, out_code, row * columns + left, count)

    return task


@kernel
def _decode_rows(layout: Layout) -> Task:
    """Chosen rows of panels as float32. It decodes a row's whole panel, and keeps one lane."""
    size, block_bytes = layout.block_size, panel_block_bytes(layout)
    decode = block_decoder(layout)

    @njit
    def task(
        index: int,
        by_column: Floats,
        panels: Bytes,
        indices: Int64s,
        out: Floats,
        skipped: int,
        rows: int,
        columns: int,
        step: int,
    ) -> None:
        blocks = ceildiv(columns, size)
        for row in range(index * step, min((index + 1) * step, rows)):
            panel, lane = divmod(skipped + indices[row], PANEL_ROWS)
            for block in range(blocks):
                decode(panels + (panel * blocks + block) * block_bytes, by_column)
                for i in range(min(size, columns - block * size)):
                    out[row * columns + block * size + i] = by_column[i * PANEL_ROWS + lane]

    return task
