"""The arithmetic that the tiles of the int8 product share.

A tile adds some blocks' products to totals: 16 floats for each row of x and each panel. All make
the same float operations from the same exact integer sums, so they agree to the bit.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ...formats.layout import Layout
from ...formats.panels import PANEL_ROWS
from ..simd import Pointer, Value, Var, constant, isa
from ..strips import LANES, STRIPS
from .operands import Expanded
from .pairs import pair_factors
from .scheme import SHIFTER, Scheme, scheme_for
from .squares import square_dots

# A core reads memory fastest from several far-apart places, a few lines from each in turn.
STREAMS = 4
TASK_ROWS = 288
# Floats from one panel's totals to the next's. A task ends on a whole tile, so it may be taller.
TOTALS_STRIDE = (TASK_ROWS + 24) * PANEL_ROWS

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


def add_dots(
    layout: Layout, strips: Sequence[Any], group: Value | int, dots: Sums, sums: Iterable[Value]
) -> Iterator[Value]:
    """The sums so far plus a group's dots, which a float scale multiplies if there is one."""
    if not layout.float_scale:
        return map(operator.add, sums, dots)
    scales = itertools.cycle([strip.scale(group).view(np.float32) for strip in strips])
    return map(isa.fma, (dot.to(np.float32) for dot in dots), scales, sums)


def group_dots(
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
    pairs = scheme.pairs if is_expanded else ()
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
    pairs: Sequence[int],
) -> None:
    """Add a span's products to each row's partial sums."""
    operand = functools.cache(operand)  # decoded at the last moment, to spare registers
    for first in range(scheme.steps // scheme.spans):
        if first - 1 in pairs:
            continue
        steps = range(first, first + 1 + (first in pairs))
        for row, partial in zip(rows, partials, strict=True):
            x = [next(row) for _ in steps]
            for strip, total in enumerate(partial):
                weights = [operand(strip, step) for step in steps]
                factors = pair_factors(weights, x) if first in pairs else (*weights, *x)
                partial[strip] = isa.pin(scheme.dot.add(total, *factors))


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
        d, dmin = strip.d(), strip.dmin() if layout.dmin else zero_sum(layout)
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


def zero_sum(layout: Layout) -> Value:
    return constant(0, np.float32 if layout.float_scale else np.int32, LANES)


def spare_cells(layout: Layout, spare: Pointer, count: int) -> list[Stored]:
    return [Stored(spare.cast(zero_sum(layout).dtype) + cell * LANES) for cell in range(count)]
