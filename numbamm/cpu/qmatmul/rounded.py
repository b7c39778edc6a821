"""x, rounded to int8, times quantized weights.

Whatever the path, a result is the same chain of float operations on exact integer sums, one link
for each block along K. That is why its bits don't depend on the batch or the threads.
"""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...formats.layout import Layout
from ...formats.panels import PANEL_ROWS, PanelRows
from .. import pool
from ..kernel import Task, kernel
from ..simd import Bytes, Doubles, Pointer, Value, constant, isa, loop, tile, when
from ..strips import LANES, STRIPS, panel_block_bytes
from .activations import TILE_ROWS, record_for, round_rows
from .operands import (
    Expanded,
    Packed,
    expand_block,
    expanded_block_bytes,
    minimum_pairs,
    steps_per_group,
)
from .results import DTYPE_CODES, store_results

TUNE = dict(streams=4, ahead=512, chunk=16384, rows=256, tpt=4)
_SERIAL_PRODUCTS = 1 << 18


def multiply_rounded(
    x: NDArray[Any],
    weights: PanelRows,
    bias: NDArray[np.float64] | None,
    scale: float,
    out: NDArray[Any],
) -> None:
    layout, panels, skipped, width, columns = weights
    rows, (count, blocks) = x.size // columns, panels.shape
    work = np.empty(rows * (8 + blocks * record_for(layout).size), np.uint8)
    step = -(-(1 << 15) // columns)
    round_rows(layout, x.dtype).run(-(-rows // step), x, work, rows, columns, step)
    row_step = TUNE["rows"]
    parts = (
        1
        if rows * width * columns < _SERIAL_PRODUCTS
        else min(count, TUNE["tpt"] * pool.thread_count())
    )
    _multiply(layout, STREAMS, LEVEL).run(
        parts * -(-rows // row_step),
        panels,
        work,
        bias,
        out,
        DTYPE_CODES[out.dtype],
        rows,
        skipped,
        width,
        blocks,
        parts,
        row_step,
        scale,
        TUNE["streams"],
        TUNE["ahead"],
        TUNE["chunk"],
    )


def _add_block(
    layout: Layout,
    strips: Sequence[Any],
    groups: Any,
    x: Pointer,
    rows: int,
    totals: Pointer,
    sums: Pointer,
    each_group=None,
) -> None:
    """Add one block's products to `totals`, float32 of shape (rows, 16)."""
    record, steps = record_for(layout), steps_per_group(layout)
    dot = record.dot
    cells = [(row, strip) for row in range(rows) for strip in range(STRIPS)]

    def word(row: int, field: int, index: Value | int) -> Value:
        return (x + (row * record.size + field)).cast(np.uint32)[index].splat(LANES)

    def place(base: Pointer, row: int, strip: int) -> Pointer:
        return base + (row * PANEL_ROWS + strip * LANES)

    def group_sums(group: Value | int) -> dict[tuple[int, int], Value]:
        zero = constant(0, np.uint32, LANES)
        partial = {
            (r, s): word(r, record.starts, group) if dot.has_start else zero for r, s in cells
        }
        for step in range(steps):
            weights = [strip.operand(group, step) for strip in strips]
            for row in range(rows):
                activations = word(row, record.operands, group * steps + step)
                for s in range(STRIPS):
                    partial[row, s] = isa.pin(dot.add(partial[row, s], weights[s], activations))
        scales = [strip.scale(group) if layout.scales else None for strip in strips]
        return {(r, s): dot.finish(partial[r, s], scales[s]) for r, s in cells}

    if layout.groups == 1:
        each_group(0)
        block_sums = group_sums(0)
    elif rows <= 3:
        held = {cell: Var(constant(0, np.int32, LANES)) for cell in cells}
        for group in groups:
            each_group(group)
            for cell, value in group_sums(group).items():
                held[cell].value = isa.pin(held[cell].value + value)
        block_sums = {cell: held[cell].value for cell in cells}
    else:
        for cell in cells:
            place(sums, *cell).store(constant(0, np.int32, LANES))
        for group in groups:
            each_group(group)
            for cell, value in group_sums(group).items():
                place(sums, *cell).store(place(sums, *cell).load(LANES) + value)
        block_sums = {cell: place(sums, *cell).load(LANES) for cell in cells}
    d = [strip.half("d") for strip in strips]
    for row, s in cells:
        value = block_sums[row, s].to(np.float32) * d[s]
        if layout.minimums:
            offset = sum(
                isa.pair_dot(strips[s].minimums(pair), word(row, record.sums, pair))
                for pair in range(minimum_pairs(layout))
            )
            value = isa.fma(-offset.to(np.float32), strips[s].half("dmin"), value)
        total = place(totals, row, s)
        total.store(isa.fma(value, word(row, 0, 0).view(np.float32), total.load(LANES)))


from ..simd import Var


@tile
def _clear(totals: Pointer, rows: Value) -> None:
    for row in loop(rows):
        (totals + row * PANEL_ROWS).store(constant(0, np.float32, PANEL_ROWS))


STREAMS = int(os.environ.get("S", 4))
LEVEL = int(os.environ.get("L", 1))


@kernel
def _multiply(layout: Layout, *_) -> Task:
    record_size, groups = record_for(layout).size, layout.groups
    packed_size, expanded_size = panel_block_bytes(layout), expanded_block_bytes(layout)
    share = packed_size // (groups * STREAMS)

    def prefetcher(cursor, gap, pace, level):
        def prefetch(group):
            for line in range(round(share / 64)):
                for stream in range(STREAMS):
                    (cursor + gap * stream + (group * pace + 64 * line)).prefetch(level)

        return prefetch

    @tile
    def add_packed(
        block: Pointer, x: Pointer, totals: Pointer, cursor: Pointer, gap: Value
    ) -> None:
        strips = [Packed(layout, block, strip) for strip in range(STRIPS)]
        _add_block(
            layout, strips, range(groups), x, 1, totals, None, prefetcher(cursor, gap, share, LEVEL)
        )

    @tile
    def expand(panel: Pointer, out: Pointer, blocks: Value) -> None:
        for block in loop(blocks):
            expand_block(layout, panel + block * packed_size, out + block * expanded_size)

    @tile
    def add_expanded(
        expanded: Pointer,
        x: Pointer,
        totals: Pointer,
        sums: Pointer,
        blocks: Value,
        count: Value,
        cursor: Pointer,
        gap: Value,
        pace: Value,
    ) -> None:
        for rows in range(1, TILE_ROWS + 1):
            with when(count == rows):
                for block in loop(blocks):
                    prefetch = prefetcher(cursor + block * groups * pace, gap, pace, 2)
                    strips = [
                        Expanded(layout, expanded + block * expanded_size, s) for s in range(STRIPS)
                    ]
                    _add_block(
                        layout,
                        strips,
                        loop(groups),
                        x + block * (rows * record_size),
                        rows,
                        totals,
                        sums,
                        prefetch,
                    )

    def task(
        index: int,
        scratch: Bytes,
        panels: Bytes,
        work: Bytes,
        bias: Doubles,
        out: Bytes,
        dtype_code: int,
        rows: int,
        skipped: int,
        width: int,
        blocks: int,
        parts: int,
        row_step: int,
        scale: float,
        streams: int,
        ahead: int,
        chunk_bytes: int,
    ) -> None:
        factors, records = work.cast(np.float64), work + 8 * rows
        count = -(-(skipped + width) // PANEL_ROWS)
        first, stop = index % parts * count // parts, (index % parts + 1) * count // parts
        expanded, sums, totals = (
            scratch + 1024,
            scratch.cast(np.int32),
            (scratch + (1 << 19)).cast(np.float32),
        )
        top = index // parts * row_step
        height = min(row_step, rows - top)
        span = -(-(stop - first) // STREAMS)
        gap = span * blocks * packed_size
        chunk = max(1, chunk_bytes // expanded_size)
        pace = share // -(-height // TILE_ROWS)
        for lead in range(first, first + span):
            live = -(-(stop - lead) // span)
            _clear(totals, live * height)
            panel = panels + lead * blocks * packed_size
            if rows == 1:
                for block in range(blocks):
                    source = panel + block * packed_size
                    for stream in range(live):
                        cursor = source + max(ahead, packed_size) + stream * groups * share
                        add_packed(
                            source + stream * gap,
                            records + block * record_size,
                            totals + stream * PANEL_ROWS,
                            cursor,
                            gap,
                        )
            else:
                for start in range(0, blocks, chunk):
                    length = min(chunk, blocks - start)
                    source = panel + start * packed_size
                    for stream in range(live):
                        expand(source + stream * gap, expanded, length)
                        cursor = source + chunk * packed_size + stream * length * groups * share
                        for row in range(0, height, TILE_ROWS):
                            tall = min(TILE_ROWS, height - row)
                            x = records + ((top + row) * blocks + start * tall) * record_size
                            add_expanded(
                                expanded,
                                x,
                                totals + (stream * height + row) * PANEL_ROWS,
                                sums,
                                length,
                                tall,
                                cursor,
                                gap,
                                pace,
                            )
                            cursor += pace * length * groups
            for stream in range(live):
                left = (lead + stream * span) * PANEL_ROWS - skipped
                for row in range(height):
                    store_results(
                        totals + (stream * height + row) * PANEL_ROWS,
                        factors[top + row] * scale,
                        bias,
                        out,
                        dtype_code,
                        top + row,
                        left,
                        width,
                    )

    return task
