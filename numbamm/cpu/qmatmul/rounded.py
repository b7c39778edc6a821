"""x, rounded to int8, times quantized weights: the tasks and their loops.

A task takes some rows of x and `STREAMS` runs of panels. K is never split among tasks, so a
result's bits don't depend on how the work is shared out.
"""

from collections.abc import Callable

import numpy as np
from numba import njit
from numpy.typing import NDArray

from ..._integers import ceildiv
from ...formats.layout import Layout
from ...formats.panels import PANEL_ROWS, panel_block_bytes
from ..floats import DTYPE_CODES
from ..kernel import Task, kernel
from ..plan import WORK, Plan, arguments
from ..simd import Bytes, Doubles, Int64s, Pointer, Value, Var, cases, constant, loop, minimum, tile
from .activations import TILE_ROWS, round_rows
from .operands import expand_block, expanded_block_bytes
from .product import Product
from .results import store_results
from .scheme import scheme_for
from .tiles import STREAMS, add_expanded, add_packed

_PACKED_COLUMNS = 128
_EXPANDED_BYTES = 12 << 10  # leaves most of the first-level cache to x
_TASK_ROWS = 256
_SMALLEST_TASK = 1 << 19  # products: about ten microseconds
_ROUNDED_PER_TASK = 1 << 14


def plan_rounded(product: Product) -> Plan:
    """A plan of (panels, x, bias, out)."""
    layout, dtype, rows, skipped, width, columns, scale, add, threads = product
    blocks, step = layout.blocks_in(columns), ceildiv(_ROUNDED_PER_TASK, columns)
    edges, row_step = _share_out(rows, ceildiv(skipped + width, PANEL_ROWS), columns, threads)
    parts, (panels, x, bias, out) = len(edges) - 1, arguments(4)
    sizes = DTYPE_CODES[dtype], add, rows, skipped, width, blocks, parts, row_step
    tasks = parts * ceildiv(rows, row_step)
    jobs = (
        round_rows(layout, dtype).job(ceildiv(rows, step), x, WORK, rows, columns, step),
        _multiply(layout).job(tasks, WORK, panels, edges, bias, out, scale, *sizes),
    )
    return Plan(jobs, rows * (8 + blocks * scheme_for(layout).record_size))


def _share_out(rows: int, panels: int, columns: int, threads: int) -> tuple[NDArray[np.int64], int]:
    """The panels at which tasks begin and end, and the number of rows in a task."""
    worthwhile = (rows + 1) * panels * PANEL_ROWS * columns // _SMALLEST_TASK
    each = min(max(1, worthwhile // (8 * threads)), 4 if rows <= 32 else 16)
    wanted, rounds = max(1, min(worthwhile, each * threads)), -(-panels // STREAMS)
    parts = min(wanted, rounds)
    # Long tasks keep the prefetchers going, and short ones at the end let threads finish together.
    power = 2 if 2 * threads <= parts < rounds else 1
    edges = {rounds - rounds * left**power // parts**power for left in range(parts + 1)}
    bands = max(-(-rows // _TASK_ROWS), wanted // parts)
    row_step = -(-rows // (bands * TILE_ROWS)) * TILE_ROWS
    return np.array([min(STREAMS * edge, panels) for edge in sorted(edges)], np.int64), row_step


@tile
def _totals_of(totals: Pointer, stream: Value, row: Value, height: Value) -> Pointer:
    """Totals are ordered by tile of rows, then by stream, then by row."""
    top = row - row % TILE_ROWS
    return (
        totals
        + (top * STREAMS + stream * minimum(height - top, TILE_ROWS) + row - top) * PANEL_ROWS
    )


@tile
def _clear(totals: Pointer, rows: Value) -> None:
    for row in loop(rows):
        (totals + row * PANEL_ROWS).store(constant(0, np.float32, PANEL_ROWS))


def _few_rows(layout: Layout, most_rows: int) -> Callable[..., None]:
    """A tile of rows times some blocks of every stream's panel."""
    record_size, packed_size = scheme_for(layout).record_size, panel_block_bytes(layout)

    @tile
    def few_rows(
        source: Pointer,
        gap: Value,
        streams: Value,
        blocks: Value,
        x: Pointer,
        height: Value,
        totals: Pointer,
        spare: Pointer,
    ) -> None:
        for rows in cases(height, range(1, most_rows + 1)):
            for block in loop(blocks):

                def block_of(stream: Value | int, block: Value = block) -> Pointer:
                    # A stream with no panel left repeats the last one, and is then ignored.
                    return source + minimum(streams - 1, stream) * gap + block * packed_size

                add_packed(layout, block_of, x + block * (rows * record_size), rows, totals, spare)

    return few_rows


def _many_rows(layout: Layout) -> Callable[..., Pointer]:
    """A tile of rows times some expanded blocks. It prefetches, and returns how far that got."""
    record_size, expanded_size = scheme_for(layout).record_size, expanded_block_bytes(layout)
    share = panel_block_bytes(layout) // (layout.groups * STREAMS)  # of each stream, for a group

    @tile
    def many_rows(
        expanded: Pointer,
        blocks: Value,
        x: Pointer,
        height: Value,
        totals: Pointer,
        spare: Pointer,
        coming: Pointer,
        gap: Value,
        passes: Value,
    ) -> Pointer:
        fetched, pace = Var(constant(0, np.intp)), constant(share, np.intp) // passes

        def prefetch() -> None:
            for line in range(max(1, round(share / 64))):
                for stream in range(STREAMS):
                    (coming + fetched.value + gap * stream + 64 * line).prefetch(level=2)
            fetched.value += pace

        for rows in cases(height, range(1, TILE_ROWS + 1)):
            for block in loop(blocks):
                source, records = expanded + block * expanded_size, x + block * (rows * record_size)
                add_expanded(layout, source, records, rows, totals, spare, prefetch)
        return coming + fetched.value

    return many_rows


@kernel
def _multiply(layout: Layout) -> Task:
    record_size = scheme_for(layout).record_size
    packed_size, expanded_size = panel_block_bytes(layout), expanded_block_bytes(layout)
    packed_chunk = -(-_PACKED_COLUMNS // layout.block_size)
    expanded_chunk = max(1, _EXPANDED_BYTES // expanded_size)
    # Up to here, decoding again for each tile costs less than a trip through scratch memory.
    packed_rows = 3 * TILE_ROWS if layout.groups == 1 else min(2, TILE_ROWS)
    few_rows, many_rows = _few_rows(layout, min(packed_rows, TILE_ROWS)), _many_rows(layout)

    @tile
    def expand(source: Pointer, out: Pointer, blocks: Value) -> None:
        for block in loop(blocks):
            expand_block(layout, source + block * packed_size, out + block * expanded_size)

    @njit
    def task(
        index: int,
        expanded: Bytes,
        work: Bytes,
        panels: Bytes,
        edges: Int64s,
        bias: Doubles,
        out: Bytes,
        scale: float,
        dtype_code: int,
        add: int,
        rows: int,
        skipped: int,
        width: int,
        blocks: int,
        parts: int,
        row_step: int,
    ) -> None:
        spare = (expanded + expanded_chunk * expanded_size).cast(np.int32)
        totals = (spare + STREAMS * TILE_ROWS * PANEL_ROWS).cast(np.float32)
        top = index // parts * row_step
        height = min(row_step, rows - top)
        factors, x = work.cast(np.float64) + top, work + 8 * rows + top * blocks * record_size
        first, stop = edges[index % parts], edges[index % parts + 1]
        run, passes = -(-(stop - first) // STREAMS), -(-height // TILE_ROWS)
        gap = run * blocks * packed_size

        for lead in range(first, first + run):
            panel, streams = panels + lead * blocks * packed_size, -(-(stop - lead) // run)
            _clear(totals, STREAMS * height)
            if height <= packed_rows:
                for start in range(0, blocks, packed_chunk):
                    length, source = min(packed_chunk, blocks - start), panel + start * packed_size
                    for row in range(0, height, TILE_ROWS):
                        tall = min(TILE_ROWS, height - row)
                        records = x + (row * blocks + start * tall) * record_size
                        sums = _totals_of(totals, 0, row, height)
                        few_rows(source, gap, streams, length, records, tall, sums, spare)
            else:
                for start in range(0, blocks, expanded_chunk):
                    length, source = (
                        min(expanded_chunk, blocks - start),
                        panel + start * packed_size,
                    )
                    coming = source + expanded_chunk * packed_size
                    for stream in range(streams):
                        expand(source + stream * gap, expanded, length)
                        for row in range(0, height, TILE_ROWS):
                            tall = min(TILE_ROWS, height - row)
                            records = x + (row * blocks + start * tall) * record_size
                            sums = _totals_of(totals, stream, row, height)
                            coming = many_rows(
                                expanded, length, records, tall, sums, spare, coming, gap, passes
                            )
            for row in range(height):
                for stream in range(streams):
                    sums = _totals_of(totals, stream, row, height)
                    left = (lead + stream * run) * PANEL_ROWS - skipped
                    store_results(
                        sums,
                        factors[row] * scale,
                        bias,
                        out,
                        dtype_code,
                        add,
                        top + row,
                        left,
                        width,
                    )

    return task
