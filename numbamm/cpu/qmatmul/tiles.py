"""The tiles of the int8 product.

Each adds one block's products to `totals`, which holds 16 floats for each panel and row of x. All
make the same float operations from the same exact integer sums, so they agree to the bit.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...formats.layout import Layout
from ...formats.panels import PANEL_ROWS, panel_block_bytes
from ..simd import Pointer, Value, constant, isa, loop
from ..strips import LANES, STRIPS
from .operands import Expanded, Packed
from .scheme import scheme_for

# A core reads memory fastest from several far-apart places, a few lines from each in turn.
STREAMS = 4
_TURN_BYTES = 512
_FETCH_AHEAD = 1024  # bytes; only where streams take turns, as it slows the unrolled tile

Sums = list[Value]  # by row of x, then by strip; int32, or float32 where the scales are floats


def add_packed(
    layout: Layout,
    block_of: Callable[[Any], Pointer],
    x: Pointer,
    rows: int,
    totals: Pointer,
    spare: Pointer,
) -> None:
    """For a few rows: take a block from each stream's panel, decoding it in registers."""

    def strips_of(stream: Value | int) -> list[Packed]:
        return [Packed(layout, block_of(stream), strip) for strip in range(STRIPS)]

    scheme, spare = scheme_for(layout), spare.cast(_zero(layout).dtype)
    if layout.groups == rows == 1:  # few enough sums to hold several streams' at once
        together = STREAMS // (scheme.spans * scheme.dot.operands_per_word)
        for first in range(0, STREAMS, together):
            strips = [strip for n in range(first, first + together) for strip in strips_of(n)]
            sums = _add_group(layout, strips, 0, x, rows)
            _add_block(layout, strips, x, sums, totals + first * PANEL_ROWS)
        return
    if layout.from_grid:  # bound by look-ups, not by memory: one strip leaves them the registers
        for stream in loop(STREAMS):
            for strip in loop(STRIPS):
                first_total = totals + stream * (rows * PANEL_ROWS) + strip * LANES
                _add_strip(layout, block_of(stream), strip, x, rows, first_total)
        return
    group_bytes = panel_block_bytes(layout) // layout.groups
    turn = min(max(1, _TURN_BYTES // group_bytes), layout.groups)
    for first in range(0, layout.groups, turn):
        for stream in loop(STREAMS):
            strips, place = strips_of(stream), stream * (rows * PANEL_ROWS)
            for line in range(first * group_bytes, (first + turn) * group_bytes, 64):
                (block_of(stream) + (line + _FETCH_AHEAD)).prefetch()
            sums = _load(spare + place, rows) if first else [_zero(layout)] * (rows * STRIPS)
            for group in layout.group_order[first : first + turn]:
                sums = [*map(isa.pin, _add_group(layout, strips, group, x, rows, sums.__getitem__))]
            if first + turn < layout.groups:
                _store(spare + place, sums)
            else:
                _add_block(layout, strips, x, sums, totals + place)


def add_expanded(
    layout: Layout,
    block: Pointer,
    x: Pointer,
    rows: int,
    totals: Pointer,
    spare: Pointer,
    prefetch: Callable[[], None],
) -> None:
    """For many rows: take a block that is already decoded."""
    strips = [Expanded(layout, block, strip) for strip in range(STRIPS)]
    if layout.groups == 1:
        prefetch()
        _add_block(layout, strips, x, _add_group(layout, strips, 0, x, rows), totals)
        return
    spare = spare.cast(_zero(layout).dtype)
    _store(spare, [_zero(layout)] * (rows * STRIPS))
    for group in loop(layout.groups):
        prefetch()
        _store(
            spare,
            _add_group(
                layout, strips, group, x, rows, lambda cell: (spare + cell * LANES).load(LANES)
            ),
        )
    _add_block(layout, strips, x, _load(spare, rows), totals)


def _add_strip(
    layout: Layout, block: Pointer, index: Value, x: Pointer, rows: int, totals: Pointer
) -> None:
    """One strip's whole block. Meanwhile it prefetches its share of the panel's next block."""
    strip, sums = Packed(layout, block, index), [_zero(layout)] * rows
    share = panel_block_bytes(layout) // STRIPS
    coming = block + (index + STRIPS) * share
    for turn, group in enumerate(layout.group_order):
        for line in range(0, share, 64):
            if line * layout.groups // share == turn:
                (coming + line).prefetch(level=2)
        sums = [*map(isa.pin, _add_group(layout, [strip], group, x, rows, sums.__getitem__))]
    for row, block_sum in enumerate(sums):
        record = x + row * scheme_for(layout).record_size
        _add_block(layout, [strip], record, [block_sum], totals + row * PANEL_ROWS)


def _add_group(
    layout: Layout,
    strips: Sequence[Any],
    group: Value | int,
    x: Pointer,
    rows: int,
    so_far: Callable[[int], Value] | None = None,
) -> Sums:
    """The sums so far plus one group's dot products with each row, times the group's scale."""
    sums = _span_sums(layout, strips, group, 0, x, rows)
    for span in range(1, scheme_for(layout).spans):
        more = _span_sums(layout, strips, group, span, x, rows)
        sums = [isa.pin(a + b) for a, b in zip(sums, more, strict=True)]
    if so_far is None:
        return sums
    if not layout.float_scale:
        return [so_far(cell) + value for cell, value in enumerate(sums)]
    scales = [strip.scale(group).view(np.float32) for strip in strips] * rows
    return [
        isa.fma(value.to(np.float32), scales[cell], so_far(cell)) for cell, value in enumerate(sums)
    ]


def _span_sums(
    layout: Layout, strips: Sequence[Any], group: Value | int, span: int, x: Pointer, rows: int
) -> Sums:
    scheme = scheme_for(layout)
    dot, steps = scheme.dot, scheme.steps // scheme.spans
    records = [x + row * scheme.record_size for row in range(rows)]
    partials, spreads = [], []
    for record in records:
        start = _word(record + scheme.starts, group * scheme.spans + span)
        partials.append([start if dot.offset else constant(0, np.uint32, LANES)] * len(strips))
        first = (record + scheme.operands).cast(np.uint32) + (group * scheme.steps + span * steps)
        spreads.append(isa.spread(first, steps))
    for step in range(span * steps, (span + 1) * steps):
        weights: dict[int, Value] = {}
        for activations, partial in zip(map(next, spreads), partials, strict=True):
            for index, strip in enumerate(strips):
                if index not in weights:  # decoded at the last moment, to spare registers
                    weights[index] = strip.operand(group, step)
                partial[index] = isa.pin(dot.add(partial[index], weights[index], activations))
    scales = [strip.scale(group) if layout.scales else None for strip in strips]
    return [dot.finish(*pair) for partial in partials for pair in zip(partial, scales, strict=True)]


def _add_block(
    layout: Layout, strips: Sequence[Any], x: Pointer, sums: Sums, totals: Pointer
) -> None:
    scheme = scheme_for(layout)
    for index, strip in enumerate(strips):
        d, dmin = strip.d(), strip.dmin() if layout.dmin else _zero(layout)
        minimums = [*map(strip.minimums, range(scheme.minimum_pairs))]
        for cell in range(index, len(sums), len(strips)):
            record = x + cell // len(strips) * scheme.record_size
            value = sums[cell].to(np.float32) * d
            if minimums:
                pairs = isa.spread((record + scheme.sums).cast(np.uint32), len(minimums))
                offset = functools.reduce(operator.add, map(isa.pair_dot, minimums, pairs))
                value = isa.fma(-offset.to(np.float32), dmin, value)
            elif layout.dmin:
                value = isa.fma(-_word(record + scheme.sums, 0).view(np.float32), dmin, value)
            total = totals + cell * LANES
            total.store(isa.fma(value, _word(record, 0).view(np.float32), total.load(LANES)))


def _word(field: Pointer, index: Value | int) -> Value:
    return (field.cast(np.uint32) + index).load().splat(LANES)


def _zero(layout: Layout) -> Value:
    return constant(0, np.float32 if layout.float_scale else np.int32, LANES)


def _load(source: Pointer, rows: int) -> Sums:
    return [(source + cell * LANES).load(LANES) for cell in range(rows * STRIPS)]


def _store(out: Pointer, sums: Sums) -> None:
    for cell, vector in enumerate(sums):
        (out + cell * LANES).store(vector)
