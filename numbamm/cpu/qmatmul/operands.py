"""A block of weights as the vectors that a tile multiplies by, in its two forms.

`Packed` decodes them from a panel as they are needed. `Expanded` reads them from scratch memory,
where they were decoded once for many rows of x.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from ...formats.layout import Layout
from ...formats.panels import PANEL_ROWS
from ..simd import Pointer, Value, constant, isa, loop
from ..strips import LANES, STRIPS, Strip
from .pairs import pair_weights
from .scheme import SHIFTER, scheme_for
from .squares import interleave


class Packed:
    def __init__(self, layout: Layout, block: Pointer, strip: Value | int) -> None:
        self._layout, self._scheme = layout, scheme_for(layout)
        self._strip = Strip(layout, block, strip)
        self._decoded: tuple[int, list[Value]] = -1, []

    def operand(self, group: int, step: int) -> Value:
        dot, levels = self._scheme.dot, self._scheme.levels
        group = self._layout.group_order[group]
        word, part = divmod(group * self._scheme.steps + step, dot.operands_per_word)
        if self._decoded[0] != word:
            codes = self._layout.codes(self._strip, word).view(np.uint8)
            if levels:
                codes = isa.take((np.array(levels) + dot.offset).astype(np.uint8), codes)
            else:
                codes += (dot.offset - self._layout.zero) % 256
            self._decoded = word, dot.weights(codes.view(np.uint32))
        return self._decoded[1][part]

    def scale(self, group: int) -> Value:
        """A group's scale, in the form that the dot takes, or else the bits of a float32."""
        group = self._layout.group_order[group]
        if self._layout.float_scale:
            return Value.view(self._layout.float_scale(self._strip, group), np.uint32)
        return self._scheme.dot.scale(
            self._layout.signed_scales(self._strip, group // 4), group % 4
        )

    def minimums(self, pair: int) -> Value:
        """Two groups' minimums as int16, paired as the activations' sums are."""
        assert self._layout.minimums
        word: Value = self._layout.minimums(self._strip, pair // 2)
        return word >> 8 * (pair % 2) & 0x00FF00FF

    def d(self) -> Value:
        d: Value = self._layout.d(self._strip) if self._layout.d else constant(1, np.float32, LANES)
        return d * self._scheme.unit

    def dmin(self) -> Value:
        assert self._layout.dmin
        dmin: Value = self._layout.dmin(self._strip)
        return dmin


class Expanded:
    """Each group's operands and scale, then the minimums, `d`, `dmin` and `start`; a line each.

    For a matrix unit, a group is instead each operand's planes.
    """

    def __init__(self, layout: Layout, block: Pointer, strip: int) -> None:
        self._layout, self._scheme = layout, scheme_for(layout)
        self._first = block.cast(np.uint32) + strip * LANES

    def operand(self, group: Value | int, step: int) -> Value:
        line = group * _group_lines(self._layout) + step
        return (self._first + line * PANEL_ROWS).load(LANES)

    def scale(self, group: Value | int) -> Value:
        return self.operand(group, self._scheme.steps)

    def minimums(self, pair: int) -> Value:
        return self.operand(self._layout.groups, pair)

    def d(self) -> Value:
        return self.minimums(self._scheme.minimum_pairs).view(np.float32)

    def dmin(self) -> Value:
        return self.minimums(self._scheme.minimum_pairs + 1).view(np.float32)

    def start(self) -> Value:
        """What a block's sum starts from, where steps are paired."""
        return self.minimums(self._scheme.minimum_pairs + 1 + bool(self._layout.dmin))


def expanded_block_bytes(layout: Layout) -> int:
    scheme = scheme_for(layout)
    last_lines = scheme.minimum_pairs + 1 + bool(layout.dmin) + bool(scheme.pairs)
    return 4 * PANEL_ROWS * (layout.groups * _group_lines(layout) + last_lines)


def expand_block(layout: Layout, block: Pointer, out: Pointer) -> None:
    for strip in loop(STRIPS):
        first = out.cast(np.uint32) + strip * LANES
        for line, vector in enumerate(_lines(layout, Packed(layout, block, strip))):
            (first + line * PANEL_ROWS).store(vector.view(np.uint32))


def _group_lines(layout: Layout) -> int:
    scheme = scheme_for(layout)
    return scheme.steps * scheme.planes or scheme.steps + bool(layout.scales or layout.float_scale)


def _lines(layout: Layout, packed: Packed) -> Iterator[Value]:
    scheme = scheme_for(layout)
    start = constant(int(SHIFTER.view(np.int32)) * scheme.is_shifted, np.int32, LANES)
    for group in range(layout.groups):
        operands: Iterable[Value] = (packed.operand(group, step) for step in range(scheme.steps))
        if scheme.planes:
            yield from _planes(layout, packed, group)
            continue
        if scheme.dot.by_squares:
            operands = interleave([*operands])
        if scheme.pairs:
            operands, excess = pair_weights(scheme, [*operands])
            start -= scheme.dot.finish(excess, packed.scale(group) if layout.scales else None)
        yield from operands
        if layout.scales or layout.float_scale:
            yield packed.scale(group)
    yield from map(packed.minimums, range(scheme.minimum_pairs))
    yield packed.d()
    if layout.dmin:
        yield packed.dmin()
    if scheme.pairs:
        yield start


def _planes(layout: Layout, packed: Packed, group: int) -> Iterator[Value]:
    """Each weight times its scale, as signed bytes: `low`, or `low + 256 * high`."""
    scheme = scheme_for(layout)
    for step in range(scheme.steps):
        weights = (packed.operand(group, step).view(np.uint8) - scheme.dot.offset).view(np.int16)
        if not layout.scales:
            yield weights
            continue
        scale = packed.scale(group).view(np.int16)[[lane & ~1 for lane in range(2 * LANES)]]
        even, odd = (weights << 8 >> 8) * scale, (weights >> 8) * scale
        yield even & 0xFF | odd << 8
        if scheme.planes == 2:
            yield even + 128 >> 8 & 0xFF | odd + 128 & -256
