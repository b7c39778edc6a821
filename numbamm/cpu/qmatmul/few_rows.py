"""The tile for a few rows, which are bound by memory: it decodes weights in registers."""

from collections.abc import Callable, Sequence
from typing import Any

from ..._integers import ceildiv
from ...formats.layout import Layout
from ...formats.panels import PANEL_ROWS, panel_block_bytes
from ..simd import Pointer, Value, cases, isa, loop, minimum, tile
from ..strips import LANES, STRIPS
from .operands import Packed
from .scheme import scheme_for
from .sums import (
    STREAMS,
    TOTALS_STRIDE,
    Sums,
    add_dots,
    add_segment,
    cells_of,
    group_dots,
    spare_cells,
    zero_sum,
)

_VISIT_BYTES = 512  # read from one stream, before the next


def most_packed_rows(layout: Layout) -> int:
    """Up to here, decoding again for each tile costs less than a trip through scratch memory."""
    if layout.groups > 1:
        return 2
    return isa.shapes.packed_rows * (1 if scheme_for(layout).planes else 3)


def few_rows_tile(layout: Layout) -> Callable[..., None]:
    """A tile of rows times some blocks of every stream's panel."""
    record_size, packed_size = scheme_for(layout).record_size, panel_block_bytes(layout)
    most_rows = min(most_packed_rows(layout), isa.shapes.packed_rows)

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

                _add_blocks(layout, block_of, x + block * (rows * record_size), rows, totals, spare)

    return few_rows


def _add_blocks(
    layout: Layout,
    block_of: Callable[[Any], Pointer],
    x: Pointer,
    rows: int,
    totals: Pointer,
    spare: Pointer,
) -> None:
    """Take a block from each stream's panel, decoding it in registers."""
    if layout.from_grid:  # bound by look-ups, not by memory: one strip leaves them the registers
        for stream in loop(STREAMS):
            for strip in loop(STRIPS):
                first_total = totals + stream * TOTALS_STRIDE + strip * LANES
                _add_strip(layout, block_of(stream), strip, x, rows, first_total)
        return
    together = _streams_at_once(layout, rows)
    cells = rows * together * STRIPS
    group_bytes = panel_block_bytes(layout) // layout.groups
    visit = layout.groups if together == STREAMS else max(1, _VISIT_BYTES // group_bytes)
    # On few registers, prefetching slows the one tile that is unrolled over its streams.
    unrolled = layout.groups == rows == 1 and isa.registers < 32
    ahead = isa.fetch_ahead * ceildiv(rows, 4)
    for start in range(0, layout.groups, visit):
        stop = min(start + visit, layout.groups)
        for first in range(0, STREAMS, together) if unrolled else loop(STREAMS, step=together):
            blocks = [block_of(first + stream) for stream in range(together)]
            strips = [Packed(layout, block, strip) for block in blocks for strip in range(STRIPS)]
            waiting = spare_cells(layout, spare + first * (rows * PANEL_ROWS), cells)
            resumes = start % scheme_for(layout).segment_groups
            sums = [cell.value for cell in waiting] if resumes else None
            for group in range(start, stop):
                for line in range(0, 0 if unrolled else group_bytes, 64):
                    for block in blocks:
                        (block + (group * group_bytes + line + ahead)).prefetch(isa.fetch_level)
                out = totals + first * TOTALS_STRIDE
                sums = _add_group(layout, strips, group, x, rows, sums, out)
            for cell, value in zip(waiting, sums or (), strict=False):
                cell.value = value


def _streams_at_once(layout: Layout, rows: int) -> int:
    """As many as the registers have room for."""
    scheme = scheme_for(layout)
    if layout.groups == rows == 1:
        return STREAMS // (scheme.spans * scheme.dot.operands_per_word)
    vectors = rows * STRIPS * (4 if layout.groups > 1 else 1)  # groups need room to decode, too
    return next(n for n in (STREAMS, 2, 1) if n == 1 or n * vectors <= isa.registers - 16)


def _add_strip(
    layout: Layout, block: Pointer, index: Value, x: Pointer, rows: int, totals: Pointer
) -> None:
    """One strip's whole block. Meanwhile it prefetches its share of the panel's next block."""
    strip, sums = Packed(layout, block, index), None
    share = panel_block_bytes(layout) // STRIPS
    coming = block + (index + STRIPS) * share
    for group in range(layout.groups):
        for line in range(0, share, 64):
            if line * layout.groups // share == group:
                (coming + line).prefetch(level=2)
        sums = _add_group(layout, [strip], group, x, rows, sums, totals)


def _add_group(
    layout: Layout,
    strips: Sequence[Packed],
    group: int,
    x: Pointer,
    rows: int,
    sums: Sums | None,
    totals: Pointer,
) -> Sums | None:
    """Add a group to the sums. A segment's end adds those to totals."""
    scheme = scheme_for(layout)
    dots = group_dots(layout, strips, group, x, rows)
    if layout.groups > 1:
        before = sums or [zero_sum(layout)] * len(dots)
        dots = [isa.pin(total) for total in add_dots(layout, strips, group, dots, before)]
    segment, begun = divmod(group + 1, scheme.segment_groups)
    if begun:
        return dots
    add_segment(layout, strips, segment - 1, x, dots, cells_of(totals, rows, len(strips)))
    return None
