"""x, rounded to int8, times quantized weights: the tasks and their loops.

A task takes some rows of x and a run of panels, `STREAMS` at a time. K is never split among tasks,
so a result's bits don't depend on how the work is shared out.
"""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from ..._integers import ceildiv, round_up
from ...formats.layout import Layout
from ...formats.panels import PANEL_ROWS, panel_block_bytes
from ..floats import DTYPE_CODES
from ..kernel import Task, kernel
from ..plan import Plan, Workspace, arguments
from ..simd import (
    Bytes,
    Doubles,
    Int64s,
    Pointer,
    Value,
    constant,
    isa,
    loop,
    minimum,
    tile,
)
from .activations import round_rows
from .few_rows import few_rows_tile, most_packed_rows
from .many_rows import many_rows_tile
from .matrix_tile import unit_for
from .operands import expand_block, expanded_block_bytes
from .outliers import OUTLIER_BYTES, add_outlier, most_outliers
from .product import Product
from .results import prefetch_results, store_results
from .scheme import scheme_for
from .sums import STREAMS, TASK_ROWS, TOTALS_STRIDE

_PACKED_COLUMNS = 128  # that one tile of rows takes, before the next reads the same weights
_LEAD_BYTES = 1024  # by which prefetches stay more than a chunk ahead
_SMALLEST_TASK = 1 << 19  # products: about ten microseconds
_ROUNDED_PER_TASK = 1 << 14


def plan_rounded(product: Product) -> Plan:
    """A plan of (panels, x, bias, out)."""
    layout, dtype, rows, skipped, width, columns, scale, add, threads = product
    blocks, room, work = layout.blocks_in(columns), most_outliers(columns), Workspace()
    is_packed = rows <= most_packed_rows(layout)
    most_rows = isa.shapes.packed_rows if is_packed else scheme_for(layout).tile_rows
    tile_rows = ceildiv(rows, ceildiv(rows, most_rows))  # a short tile has too few sums in flight
    chunk = _chunk_blocks(layout, rows, blocks)
    panel_count = ceildiv(skipped + width, PANEL_ROWS)
    edges, row_step = _share_out(rows, tile_rows, panel_count, columns, threads)

    panels, x, bias, out = arguments(4)
    record_bytes = (rows * blocks + most_rows) * scheme_for(layout).record_size  # a unit overreads
    rounded = [*map(work.take, (record_bytes, 8 * rows, 8 * rows, rows * room * OUTLIER_BYTES))]
    # Whole tiles, because their rows share cache lines.
    step, parts = round_up(ceildiv(_ROUNDED_PER_TASK, columns), tile_rows), len(edges) - 1
    rounding = round_rows(layout, dtype).job(
        ceildiv(rows, step), x, *rounded, scale, rows, columns, room, tile_rows, chunk, step
    )
    multiplying = _multiply(layout).job(
        parts * ceildiv(rows, row_step),
        *(*rounded, panels, edges, bias, out),
        *(DTYPE_CODES[dtype], add, rows, skipped, width, blocks, room),
        *(is_packed, tile_rows, chunk, parts, row_step),
    )
    return Plan([rounding, multiplying], work.nbytes)


def _chunk_blocks(layout: Layout, rows: int, blocks: int) -> int:
    """How many blocks of a panel all the rows meet, before the next blocks are read."""
    if rows > most_packed_rows(layout):
        size = isa.shapes.quantized_panels * expanded_block_bytes(layout)
        return ceildiv(blocks, ceildiv(blocks, max(1, isa.shapes.expanded_bytes // size)))
    return blocks if rows <= isa.shapes.packed_rows else layout.blocks_in(_PACKED_COLUMNS)


def _share_out(
    rows: int, tile_rows: int, panels: int, columns: int, threads: int
) -> tuple[NDArray[np.int64], int]:
    """The panels at which tasks begin and end, and the number of rows in a task."""
    worthwhile = (rows + 1) * panels * PANEL_ROWS * columns // _SMALLEST_TASK
    tasks_per_thread = min(max(1, worthwhile // (8 * threads)), 4 if rows <= 32 else 16)
    task_count = max(1, min(worthwhile, tasks_per_thread * threads))
    panel_groups = ceildiv(panels, STREAMS)
    parts = min(task_count, panel_groups)
    # Long tasks keep the prefetchers going, and short ones at the end let threads finish together.
    taper = 2 if 2 * threads <= parts < panel_groups else 1
    edges = {panel_groups - panel_groups * left**taper // parts**taper for left in range(parts + 1)}
    bands = max(ceildiv(rows, TASK_ROWS), task_count // parts)
    row_step = round_up(ceildiv(rows, bands), tile_rows)
    return np.array([min(STREAMS * edge, panels) for edge in sorted(edges)], np.int64), row_step


@tile
def _clear(totals: Pointer, rows: Value, panels: Value) -> None:
    for panel in loop(panels):
        for row in loop(rows):
            place = totals + panel * TOTALS_STRIDE + row * PANEL_ROWS
            place.store(constant(0, np.float32, PANEL_ROWS))


@kernel
def _multiply(layout: Layout) -> Task:
    """`out = x @ w.T + bias`, from panels and from what `round_rows` wrote."""
    record_size, tile_panels = scheme_for(layout).record_size, isa.shapes.quantized_panels
    packed_size, expanded_size = panel_block_bytes(layout), expanded_block_bytes(layout)
    few_rows, many_rows = few_rows_tile(layout), many_rows_tile(layout)

    @tile
    def expand(source: Pointer, gap: Value, panels: Value, blocks: Value, out: Pointer) -> None:
        for block in loop(blocks):
            for panel in loop(tile_panels):
                packed = source + minimum(panel, panels - 1) * gap + block * packed_size
                expand_block(layout, packed, out + (block * tile_panels + panel) * expanded_size)

    @tile
    def open_unit() -> None:
        if scheme_for(layout).planes:
            unit_for(layout).open()

    @tile
    def close_unit() -> None:
        if scheme_for(layout).planes:
            unit_for(layout).close()

    @tile
    def add_outliers(
        lists: Pointer,
        room: Value,
        counts: Pointer,
        top: Value,
        rows: Value,
        panel: Pointer,
        totals: Pointer,
    ) -> None:
        for row in loop(top + rows, start=top):
            for index in loop(counts[row]):
                outlier = lists + (row * room + index) * OUTLIER_BYTES
                add_outlier(layout, outlier, panel, totals + (row - top) * PANEL_ROWS)

    @njit
    def task(
        index: int,
        scratch: Bytes,
        records: Bytes,
        factors: Doubles,
        counts: Int64s,
        outliers: Bytes,
        panels: Bytes,
        edges: Int64s,
        bias: Doubles,
        out: Bytes,
        dtype_code: int,
        add: int,
        rows: int,
        skipped: int,
        width: int,
        blocks: int,
        room: int,
        is_packed: int,
        tile_rows: int,
        chunk: int,
        parts: int,
        row_step: int,
    ) -> None:
        totals = scratch.cast(np.float32)
        spare = totals + STREAMS * TOTALS_STRIDE
        expanded = (spare + TOTALS_STRIDE).cast(np.uint8)
        top = index // parts * row_step
        bottom = min(top + row_step, rows)
        passes, panel_size = ceildiv(bottom - top, tile_rows), blocks * packed_size
        first, stop = edges[index % parts], edges[index % parts + 1]
        rounds = ceildiv(stop - first, STREAMS)
        # Few rows want long streams of weights. Many want neighbouring panels, as `out` has them.
        apart, advance = (rounds, 1) if passes <= 3 else (1, STREAMS)
        at_once = STREAMS if is_packed else tile_panels
        gap = apart * panel_size

        if not is_packed:
            open_unit()
        for step in range(rounds):
            lead = first + step * advance
            streams = min(ceildiv(stop - lead, apart), STREAMS)
            for piece in range(ceildiv(blocks, chunk)):
                start = piece * chunk
                length = min(chunk, blocks - start)
                is_last = start + length == blocks
                source = panels + lead * panel_size + start * packed_size
                coming = source + length * packed_size + is_last * (advance - 1) * panel_size
                coming += _LEAD_BYTES * (advance == 1)
                for part in range(ceildiv(streams, at_once)):
                    stream = part * at_once
                    taken = min(at_once, streams - stream)
                    if not is_packed:
                        expand(source + stream * gap, gap, taken, length, expanded)
                    for row_tile in range(passes):
                        row = top + row_tile * tile_rows
                        height = min(tile_rows, bottom - row)
                        x = records + (start * rows + row * length) * record_size
                        sums = totals + stream * TOTALS_STRIDE + (row - top) * PANEL_ROWS
                        if start == 0:
                            _clear(sums, height, at_once)
                        ending = taken * is_last  # the panels whose results are stored now
                        for place in range(ending * (passes > 1)):
                            left = (lead + (stream + place) * apart) * PANEL_ROWS - skipped
                            prefetch_results(out, dtype_code, row, height, left, width)
                        if is_packed:
                            few_rows(source, gap, streams, length, x, height, sums, spare)
                        else:
                            coming = many_rows(
                                expanded, length, x, height, sums, spare, coming, gap, passes
                            )
                        for place in range(ending):
                            panel = lead + (stream + place) * apart
                            cells = sums + place * TOTALS_STRIDE
                            weights, left = (
                                panels + panel * panel_size,
                                panel * PANEL_ROWS - skipped,
                            )
                            add_outliers(outliers, room, counts, row, height, weights, cells)
                            store_results(
                                cells,
                                PANEL_ROWS,
                                factors,
                                bias,
                                out,
                                dtype_code,
                                add,
                                row,
                                height,
                                left,
                                width,
                            )
        if not is_packed:
            close_unit()

    return task
