"""A block of weights as the vectors that a tile multiplies by, in its two forms.

`Packed` decodes them from a panel as they are needed. `Expanded` reads them from scratch memory,
where they were decoded once for many rows of x.
"""

from collections.abc import Iterator

import numpy as np

from ...formats.layout import Layout
from ...formats.panels import PANEL_ROWS
from ..simd import Pointer, Value, loop
from ..strips import LANES, STRIPS, Strip
from .activations import record_for


class Packed:
    def __init__(self, layout: Layout, block: Pointer, strip: Value | int) -> None:
        self._layout, self._dot = layout, record_for(layout).dot
        self._strip = Strip(layout, block, strip)

    def operand(self, group: int, step: int) -> Value:
        word, part = divmod(step, self._dot.operands_per_word)
        codes = self._layout.codes(self._strip, group * self._layout.group_size // 4 + word)
        return self._dot.weights(codes)[part]

    def scale(self, group: int) -> Value:
        assert self._layout.scales
        return self._dot.scale(self._layout.scales(self._strip, group // 4), group % 4)

    def minimums(self, pair: int) -> Value:
        """Two groups' minimums as int16, paired as the activations' sums are."""
        assert self._layout.minimums
        return self._layout.minimums(self._strip, pair // 2) >> 8 * (pair % 2) & 0x00FF00FF

    def half(self, field: str) -> Value:
        return self._strip.half(field)


class Expanded:
    """Each group's operands and scale, then the minimums, `d` and `dmin`; a line for each."""

    def __init__(self, layout: Layout, block: Pointer, strip: Value | int) -> None:
        self._layout, self._steps = layout, steps_per_group(layout)
        self._group_lines = self._steps + bool(layout.scales)
        self._first = block.cast(np.uint32) + strip * LANES

    def operand(self, group: Value | int, step: int) -> Value:
        return self._line(group * self._group_lines + step).load(LANES)

    def scale(self, group: Value | int) -> Value:
        return self.operand(group, self._steps)

    def minimums(self, pair: int) -> Value:
        return self.operand(self._layout.groups, pair)

    def half(self, field: str) -> Value:
        return self.minimums(minimum_pairs(self._layout) + (field == "dmin")).view(np.float32)

    def _line(self, index: Value | int) -> Pointer:
        return self._first + index * PANEL_ROWS


def steps_per_group(layout: Layout) -> int:
    return layout.group_size // 4 * record_for(layout).dot.operands_per_word


def minimum_pairs(layout: Layout) -> int:
    return layout.groups // 2 if layout.minimums else 0


def expanded_block_bytes(layout: Layout) -> int:
    group_lines = steps_per_group(layout) + bool(layout.scales)
    return 64 * (layout.groups * group_lines + minimum_pairs(layout) + 1 + bool(layout.minimums))


def expand_block(layout: Layout, block: Pointer, out: Pointer) -> None:
    for strip in loop(STRIPS):
        first = out.cast(np.uint32) + strip * LANES
        for line, vector in enumerate(_lines(layout, Packed(layout, block, strip))):
            (first + line * PANEL_ROWS).store(vector.view(np.uint32))


def _lines(layout: Layout, packed: Packed) -> Iterator[Value]:
    for group in range(layout.groups):
        yield from (packed.operand(group, step) for step in range(steps_per_group(layout)))
        if layout.scales:
            yield packed.scale(group)
    yield from map(packed.minimums, range(minimum_pairs(layout)))
    yield packed.half("d")
    if layout.minimums:
        yield packed.half("dmin")
