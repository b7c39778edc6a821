"""How a format meets int8 activations on this processor."""

import functools

import numpy as np

from ...formats.layout import Layout
from ...formats.levels import integer_levels
from ..simd import isa
from ..simd.matrix_unit import MOST_ROWS

SHIFTER = np.float32(1.5 * 2**23)  # beside which a float32 counts in ones
_FINE_SEGMENT = 64


class Scheme:
    """A format's weights as small integers, and the record that holds a block of activations.

    Groups are numbered by their places in `Layout.group_order`, here and in the tiles.
    A segment is the part of a block whose activations share a scale. A record is each segment's
    scale as float32, followed by the fields at the byte offsets named here.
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
        self.pairs = () if layout.float_scale else dot.pairs
        self.peak = (255 - int(highest - lowest)) // 2 if self.pairs else 127  # of rounded x
        # A sum is a float already if it starts from the bits of `SHIFTER`, which spares an adder.
        # Taking `SHIFTER * d` off again is exact only if `d` has fewer digits than a float32.
        kinds = [layout.fields[name] for name in layout.fields.names or ()]
        is_short = self.unit == 1 and np.float32 not in kinds
        self.is_shifted = bool(self.pairs) and layout.groups == 1 and is_short
        # With one scale for 256 activations, x would lose more than weights of 6 bits do.
        is_fine = layout.bits >= 6 and not layout.from_grid and not layout.dmin
        self.segments = layout.block_size // _FINE_SEGMENT if is_fine and layout.scales else 1
        self.segment_groups = layout.groups // self.segments

        # A matrix unit can't scale a group's sums, so it takes each weight times its scale: one
        # byte or two, in planes. Where there are none, many rows take dot products.
        largest = max(-lowest, highest) * max(map(abs, layout.scale_range))
        self.planes = 2 if layout.scales and largest > 127 else 1
        self.planes *= bool(isa.matrix_unit) and not layout.float_scale
        self.tile_rows = MOST_ROWS if self.planes else isa.shapes.quantized_rows

        self.starts = 4 * self.segments  # a uint32 for each span, if the dot has an offset
        self.paired_starts = self.starts + 4 * layout.groups * self.spans * bool(dot.offset)
        # With minimums, each group's sum as int16, in the order 0 2 1 3; with only `dmin`, the
        # block's as float32.
        self.sums = self.paired_starts + 4 * layout.groups * bool(self.pairs)
        self.operands = self.sums + 4 * (self.minimum_pairs or bool(layout.dmin))
        self.record_size = self.operands + 4 * layout.groups * self.steps


scheme_for = functools.cache(Scheme)
