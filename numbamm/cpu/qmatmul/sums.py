"""The tiles of the int8 product that are made of dot products.

Each adds some blocks' products to totals: 16 floats for each row of x and each panel. All make the
same float operations from the same exact integer sums, so they agree to the bit.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ..._integers import ceildiv
from ...formats.layout import Layout
from ...formats.panels import PANEL_ROWS, panel_block_bytes
from ..simd import Pointer, Value, Var, constant, isa, loop
from ..strips import LANES, STRIPS
from .operands import Expanded, Packed, expanded_block_bytes
from .pairs import add_pair
from .scheme import SHIFTER, Scheme, scheme_for
from .squares import square_dots

# A core reads memory fastest from several far-apart places, a few lines from each in turn.
STREAMS = 4
TASK_ROWS = 288
# Floats from one panel's totals to the next one's. A task ends on a whole tile, so it may be taller.
TOTALS_STRIDE = (TASK_ROWS + 24) * PANEL_ROWS
_VISIT_BYTES = 512  # read from one stream, before the next
_FETCH_AHEAD = 1024  # bytes, for every four rows

Sums = list[Value]  # by row of x, then by strip; int32, or float32 where the scales are floats


class Stored:
    """A vector in memory, which reads and writes as a `Var` does."""

    def __init__(self, place: Pointer) -> None:
        self._place = place

    @property
    def value(self) -> Value:
        return self._place.load(LANES)

    @value.setter
    def value(self, new: Value) -> None:
        self._place.store(new)


Cells = Sequence[Var | Stored]  # in the order of `Sums`


def cells_of(totals: Pointer, rows: int, strips: int) -> list[Stored]:
    """The totals of some strips, which go on from one panel into the next."""
    starts = [strip // STRIPS * TOTALS_STRIDE + strip % STRIPS * LANES for strip in range(strips)]
    return [Stored(totals + (row * PANEL_ROWS + start)) for row in range(rows) for start in starts]


def add_packed(
    layout: Layout,
    block_of: Callable[[Any], Pointer],
    x: Pointer,
    rows: int,
    totals: Pointer,
    spare: Pointer,
) -> None:
    """For a few rows: take a block from each stream's panel, decoding it in registers."""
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
    ahead = _FETCH_AHEAD * ceildiv(rows, 4)
    for start in range(0, layout.groups, visit):
        stop = min(start + visit, layout.groups)
        for first in range(0, STREAMS, together) if unrolled else loop(STREAMS, step=together):
            blocks = [block_of(first + stream) for stream in range(together)]
            strips = [Packed(layout, block, strip) for block in blocks for strip in range(STRIPS)]
            waiting = _spare_cells(layout, spare + first * (rows * PANEL_ROWS), cells)
            resumes = start % scheme_for(layout).segment_groups
            sums = [cell.value for cell in waiting] if resumes else None
            for group in range(start, stop):
                for line in range(0, 0 if unrolled else group_bytes, 64):
                    for block in blocks:
                        (block + (group * group_bytes + line + ahead)).prefetch()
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
    dots = _group_dots(layout, strips, group, x, rows)
    if layout.groups > 1:
        before = sums or [_zero(layout)] * len(dots)
        dots = [isa.pin(total) for total in _add_dots(layout, strips, group, dots, before)]
    segment, begun = divmod(group + 1, scheme.segment_groups)
    if begun:
        return dots
    add_segment(layout, strips, segment - 1, x, dots, cells_of(totals, rows, len(strips)))
    return None


def add_expanded(
    layout: Layout,
    expanded: Pointer,
    blocks: Value,
    x: Pointer,
    rows: int,
    totals: Pointer,
    spare: Pointer,
    prefetch: Callable[[], None],
) -> None:
    """For many rows: take blocks that are already decoded, of `Shapes.quantized_panels` panels."""
    scheme, panels = scheme_for(layout), isa.shapes.quantized_panels
    size, stored = expanded_block_bytes(layout), cells_of(totals, rows, panels * STRIPS)
    # The sums that change most often stay in registers, if there are enough beside the dots.
    has_room = 2 * len(stored) + panels * STRIPS + 2 <= isa.registers
    held = [Var(cell.value) for cell in stored] if has_room and layout.groups == 1 else []
    for block in loop(blocks):
        starts = [expanded + (block * panels + panel) * size for panel in range(panels)]
        strips = [Expanded(layout, start, strip) for start in starts for strip in range(STRIPS)]
        records = x + block * (rows * scheme.record_size)
        if layout.groups == 1:
            prefetch()
            dots = _group_dots(layout, strips, 0, records, rows)
            add_segment(layout, strips, 0, records, dots, held or stored)
            continue
        for segment in loop(scheme.segments):
            sums: Cells = _spare_cells(layout, spare, len(stored))
            sums = [Var(_zero(layout)) for _ in sums] if has_room else sums
            for cell, strip in zip(sums, strips * rows, strict=True):
                cell.value = strip.start().view(np.int32) if scheme.pairs else _zero(layout)
            first = segment * scheme.segment_groups
            for group in loop(first + scheme.segment_groups, start=first):
                prefetch()
                dots = _group_dots(layout, strips, group, records, rows)
                more = _add_dots(layout, strips, group, dots, (cell.value for cell in sums))
                for cell, value in zip(sums, more, strict=True):
                    cell.value = value
            add_segment(layout, strips, segment, records, [cell.value for cell in sums], stored)
    for cell, total in zip(stored, held, strict=False):
        cell.value = total.value


def _add_dots(
    layout: Layout, strips: Sequence[Any], group: Value | int, dots: Sums, sums: Iterable[Value]
) -> Iterator[Value]:
    """The sums so far plus a group's dots, which a float scale multiplies if there is one."""
    if not layout.float_scale:
        return map(operator.add, sums, dots)
    scales = itertools.cycle([strip.scale(group).view(np.float32) for strip in strips])
    return map(isa.fma, (dot.to(np.float32) for dot in dots), scales, sums)


def _group_dots(
    layout: Layout, strips: Sequence[Any], group: Value | int, x: Pointer, rows: int
) -> Sums:
    """One group's dot products with each row, times the group's integer scale."""
    dots = _span_dots(layout, strips, group, 0, x, rows)
    for span in range(1, scheme_for(layout).spans):
        more = _span_dots(layout, strips, group, span, x, rows)
        dots = [isa.pin(a + b) for a, b in zip(dots, more, strict=True)]
    return dots


def _span_dots(
    layout: Layout, strips: Sequence[Any], group: Value | int, span: int, x: Pointer, rows: int
) -> Sums:
    scheme, is_expanded = scheme_for(layout), isinstance(strips[0], Expanded)
    dot, steps = scheme.dot, scheme.steps // scheme.spans
    pairs = scheme.pairs * is_expanded
    records = [x + row * scheme.record_size for row in range(rows)]
    starts = [constant(0, np.uint32, LANES)] * rows
    if pairs or dot.offset:
        field = scheme.paired_starts if pairs else scheme.starts
        starts = [_word(record + field, group * scheme.spans + span) for record in records]
    first = group * scheme.steps + span * steps
    words = [(record + scheme.operands).cast(np.uint32) + first for record in records]

    def operand(strip: int, step: int) -> Value:
        found: Value = strips[strip].operand(group, span * steps + step)
        return found

    if dot.by_squares and is_expanded:
        partials = square_dots(dot, starts, words, operand, len(strips))
    else:
        if pairs and layout.groups == 1:
            partials = [[start + strip.start() for strip in strips] for start in starts]
        else:
            shifter = int(SHIFTER.view(np.uint32)) * scheme.is_shifted
            partials = [[start + shifter] * len(strips) for start in starts]
        _add_steps(scheme, partials, [isa.spread(row, steps) for row in words], operand, pairs)
    scales = [strip.scale(group) if layout.scales else None for strip in strips]
    return [dot.finish(*pair) for partial in partials for pair in zip(partial, scales, strict=True)]


def _add_steps(
    scheme: Scheme,
    partials: list[list[Value]],
    rows: list[Iterator[Value]],
    operand: Callable[[int, int], Value],
    pairs: int,
) -> None:
    """Add a span's products to each row's partial sums, the first steps in pairs."""
    operand = functools.cache(operand)  # decoded at the last moment, to spare registers
    for step in range(0, 2 * pairs, 2):
        for row, partial in zip(rows, partials, strict=True):
            x = [next(row), next(row)]
            for strip, total in enumerate(partial):
                weights = [operand(strip, step), operand(strip, step + 1)]
                partial[strip] = add_pair(scheme, total, weights, x)
    for step in range(2 * pairs, scheme.steps // scheme.spans):
        for activations, partial in zip(map(next, rows), partials, strict=True):
            for strip, total in enumerate(partial):
                partial[strip] = isa.pin(scheme.dot.add(total, operand(strip, step), activations))


def add_segment(
    layout: Layout,
    strips: Sequence[Any],
    segment: Value | int,
    x: Pointer,
    sums: Sums,
    totals: Cells,
) -> None:
    """Add a segment's sums to the totals, with the scales and the offsets of both sides."""
    scheme = scheme_for(layout)
    for index, strip in enumerate(strips):
        d, dmin = strip.d(), strip.dmin() if layout.dmin else _zero(layout)
        minimums = [*map(strip.minimums, range(scheme.minimum_pairs))]
        for cell in range(index, len(sums), len(strips)):
            record = x + cell // len(strips) * scheme.record_size
            if scheme.is_shifted:
                value = isa.fma(sums[cell].view(np.float32), d, d * -float(SHIFTER))
            else:
                value = sums[cell].to(np.float32) * d
            if minimums:
                pairs = isa.spread((record + scheme.sums).cast(np.uint32), len(minimums))
                offset = functools.reduce(operator.add, map(isa.pair_dot, minimums, pairs))
                value = isa.fma(-offset.to(np.float32), dmin, value)
            elif layout.dmin:
                value = isa.fma(-_word(record + scheme.sums, 0).view(np.float32), dmin, value)
            scale = _word(record, segment).view(np.float32)
            totals[cell].value = isa.fma(value, scale, totals[cell].value)


def _word(field: Pointer, index: Value | int) -> Value:
    """A word of a record, in every lane."""
    return (field.cast(np.uint32) + index).load().splat(LANES)


def _zero(layout: Layout) -> Value:
    return constant(0, np.float32 if layout.float_scale else np.int32, LANES)


def _spare_cells(layout: Layout, spare: Pointer, count: int) -> list[Stored]:
    return [Stored(spare.cast(_zero(layout).dtype) + cell * LANES) for cell in range(count)]
