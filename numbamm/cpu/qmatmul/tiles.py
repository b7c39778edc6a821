"""The tiles of the int8 product.

Each adds one block's products to `totals`, which holds 16 floats for each panel and row of x. All
make the same float operations from the same exact integer sums, so they agree to the bit.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...formats.layout import Layout
from ...formats.panels import PANEL_ROWS
from ..simd import Pointer, Value, constant, isa, loop
from ..strips import LANES, STRIPS
from .activations import record_for
from .operands import Expanded, Packed, minimum_pairs, steps_per_group

# A core reads memory fastest from several far-apart places, a few lines from each in turn.
STREAMS = 4
_GROUPS_PER_TURN = 2

Sums = list[Value]  # int32 vectors, by row of x and then by strip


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

    if layout.groups == rows == 1:  # few enough sums to hold all streams' at once
        strips = [strip for stream in range(STREAMS) for strip in strips_of(stream)]
        _add_block(layout, strips, x, _group_sums(layout, strips, 0, x, rows), totals)
        return
    for first in range(0, layout.groups, _GROUPS_PER_TURN):
        for stream in loop(STREAMS):
            strips, place = strips_of(stream), stream * (rows * PANEL_ROWS)
            sums = _load(spare + place, rows) if first else _zeros(rows)
            for group in layout.group_order[first : first + _GROUPS_PER_TURN]:
                sums = _plus(sums, _group_sums(layout, strips, group, x, rows))
            if first + _GROUPS_PER_TURN < layout.groups:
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
        sums = _group_sums(layout, strips, 0, x, rows)
    else:
        _store(spare, _zeros(rows))
        for group in loop(layout.groups):
            prefetch()
            new = _group_sums(layout, strips, group, x, rows)
            _store(spare, [a + b for a, b in zip(_load(spare, rows), new, strict=True)])
        sums = _load(spare, rows)
    _add_block(layout, strips, x, sums, totals)


def _group_sums(
    layout: Layout, strips: Sequence[Any], group: Value | int, x: Pointer, rows: int
) -> Sums:
    """The dot products of one group's codes with each row, times the group's scale."""
    record, steps = record_for(layout), steps_per_group(layout)
    dot, zero = record.dot, constant(0, np.uint32, LANES)
    records = [x + row * record.size for row in range(rows)]
    starts = [_word(row + record.starts, group) if dot.has_start else zero for row in records]
    partials = [[start] * len(strips) for start in starts]
    for step in range(steps):
        weights: dict[int, Value] = {}
        for row, partial in zip(records, partials, strict=True):
            activations = _word(row + record.operands, group * steps + step)
            for index, strip in enumerate(strips):
                if index not in weights:  # decoded at the last moment, to spare registers
                    weights[index] = strip.operand(group, step)
                partial[index] = isa.pin(dot.add(partial[index], weights[index], activations))
    scales = [strip.scale(group) if layout.scales else None for strip in strips]
    return [dot.finish(*pair) for partial in partials for pair in zip(partial, scales, strict=True)]


def _add_block(
    layout: Layout, strips: Sequence[Any], x: Pointer, sums: Sums, totals: Pointer
) -> None:
    record, d = record_for(layout), [strip.half("d") for strip in strips]
    for cell, integer in enumerate(sums):
        row, index = x + cell // len(strips) * record.size, cell % len(strips)
        value = integer.to(np.float32) * d[index]
        if layout.minimums:
            offset = constant(0, np.int32, LANES)
            for pair in range(minimum_pairs(layout)):
                offset += isa.pair_dot(strips[index].minimums(pair), _word(row + record.sums, pair))
            value = isa.fma(-offset.to(np.float32), strips[index].half("dmin"), value)
        total = totals + cell * LANES
        total.store(isa.fma(value, _word(row, 0).view(np.float32), total.load(LANES)))


def _word(field: Pointer, index: Value | int) -> Value:
    return (field.cast(np.uint32) + index).load().splat(LANES)


def _zeros(rows: int) -> Sums:
    return [constant(0, np.int32, LANES)] * (rows * STRIPS)


def _plus(sums: Sums, more: Sums) -> Sums:
    return [isa.pin(a + b) for a, b in zip(sums, more, strict=True)]


def _load(source: Pointer, rows: int) -> Sums:
    return [(source + cell * LANES).load(LANES) for cell in range(rows * STRIPS)]


def _store(out: Pointer, sums: Sums) -> None:
    for cell, vector in enumerate(sums):
        (out + cell * LANES).store(vector)
