"""How a format meets int8 activations on this processor."""

import functools

from ...formats.layout import Layout
from ...formats.levels import integer_levels
from ..simd import isa


class Scheme:
    """A format's weights as small integers, and the record that holds a block of activations.

    A record is a float32 scale, followed by the fields at the byte offsets named here.
    """

    def __init__(self, layout: Layout) -> None:
        self.levels: list[int]
        self.levels, self.unit = integer_levels(layout.levels) if layout.levels else ([], 1.0)
        lowest, highest = (
            (min(self.levels), max(self.levels)) if self.levels else layout.value_range
        )
        self.dot = dot = isa.byte_dot(int(lowest), int(highest), layout.group_size)
        if not layout.scales:
            self.unit *= dot.unscaled_unit  # the worth of 1 in an integer sum, to go with `d`
        self.spans = layout.group_size // dot.span  # in a group
        self.steps = layout.group_size // 4 * dot.operands_per_word  # in a group
        self.minimum_pairs = layout.groups // 2 if layout.minimums else 0

        self.starts = 4  # a uint32 for each span, if the dot has an offset
        # With minimums, each group's sum as int16, in the order 0 2 1 3; with only `dmin`, the
        # block's as float32.
        self.sums = self.starts + 4 * layout.groups * self.spans * bool(dot.offset)
        self.operands = self.sums + 4 * (self.minimum_pairs or bool(layout.dmin))
        self.record_size = self.operands + 4 * layout.groups * self.steps


scheme_for = functools.cache(Scheme)
