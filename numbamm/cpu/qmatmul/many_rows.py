"""The tile for many rows, which are bound by arithmetic: it reads weights decoded beforehand."""

import itertools
from collections.abc import Callable

import numpy as np

from ..._integers import ceildiv
from ...formats.layout import Layout
from ...formats.panels import PANEL_ROWS, panel_block_bytes
from ..simd import Pointer, Value, Var, cases, constant, isa, loop, tile
from ..strips import STRIPS
from .few_rows import most_packed_rows
from .matrix_tile import add_by_unit
from .operands import Expanded, expanded_block_bytes
from .scheme import scheme_for
from .sums import (
    STREAMS,
    TOTALS_STRIDE,
    Cells,
    Sums,
    add_dots,
    add_segment,
    cells_of,
    group_dots,
    spare_cells,
    zero_sum,
)

_X_AHEAD = 2560  # bytes: more than a tile's records for any block


def many_rows_tile(layout: Layout) -> Callable[..., Pointer]:
    """A tile of rows times some expanded blocks. It prefetches, and returns how far that got."""
    # Of each stream, for a group: all the passes over one chunk then fetch the whole of the next.
    share = panel_block_bytes(layout) * isa.shapes.quantized_panels // (layout.groups * STREAMS)
    fewest_passes = most_packed_rows(layout) // scheme_for(layout).tile_rows + 1
    needs_loop = share > 96 * fewest_passes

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
        fetched, pace = Var(constant(0, np.intp)), ceildiv(constant(share, np.intp), passes)

        def prefetch() -> None:
            for line in loop(pace, step=64) if needs_loop else [0]:
                for stream in range(STREAMS):
                    (coming + fetched.value + gap * stream + line).prefetch(level=2)
            fetched.value += pace

        if scheme_for(layout).planes:
            add_by_unit(layout, expanded, blocks, x, height, totals, spare, prefetch)
        else:
            for rows in cases(height, range(1, isa.shapes.quantized_rows + 1)):
                _add_blocks(layout, expanded, blocks, x, rows, totals, spare, prefetch)
        return coming + fetched.value

    return many_rows


def _add_blocks(
    layout: Layout,
    expanded: Pointer,
    blocks: Value,
    x: Pointer,
    rows: int,
    totals: Pointer,
    spare: Pointer,
    prefetch: Callable[[], None],
) -> None:
    """Take blocks of `Shapes.quantized_panels` panels, by dot products."""
    scheme, panels = scheme_for(layout), isa.shapes.quantized_panels
    size, stored = expanded_block_bytes(layout), cells_of(totals, rows, panels * STRIPS)
    # The sums that change most often stay in registers, if there are enough beside the dots.
    has_room = 2 * len(stored) + panels * STRIPS + 2 <= isa.registers
    held = [Var(cell.value) for cell in stored] if has_room and layout.groups == 1 else []
    # Otherwise a short segment is unrolled, so that its sums are neither cleared nor stored last.
    is_unrolled = not has_room and scheme.segments > 1
    for row, panel in itertools.product(range(rows, 2 * rows), range(panels)):  # the next tile's
        (totals + (panel * TOTALS_STRIDE + row * PANEL_ROWS)).prefetch()
    share = ceildiv(rows * scheme.record_size, layout.groups)

    def dots_of(strips: list[Expanded], group: Value | int, records: Pointer) -> Sums:
        for line in range(0, share, 64):
            (records + group * share + (_X_AHEAD + line)).prefetch()
        prefetch()
        return group_dots(layout, strips, group, records, rows)

    for block in loop(blocks):
        starts = [expanded + (block * panels + panel) * size for panel in range(panels)]
        strips = [Expanded(layout, start, strip) for start in starts for strip in range(STRIPS)]
        records = x + block * (rows * scheme.record_size)
        if layout.groups == 1:
            add_segment(layout, strips, 0, records, dots_of(strips, 0, records), held or stored)
            continue
        for segment in loop(scheme.segments):
            sums: Cells = spare_cells(layout, spare, len(stored))
            sums = [Var(zero_sum(layout)) for _ in sums] if has_room or is_unrolled else sums
            for cell, strip in zip(sums, strips * rows, strict=True):
                cell.value = strip.start().view(np.int32) if scheme.pairs else zero_sum(layout)
            first, count = segment * scheme.segment_groups, scheme.segment_groups
            for group in range(count) if is_unrolled else loop(count):
                dots = dots_of(strips, first + group, records)
                more = add_dots(layout, strips, first + group, dots, (cell.value for cell in sums))
                for cell, value in zip(sums, more, strict=True):
                    cell.value = isa.pin(value)
            add_segment(layout, strips, segment, records, [cell.value for cell in sums], stored)
    for cell, total in zip(stored, held, strict=False):
        cell.value = total.value
