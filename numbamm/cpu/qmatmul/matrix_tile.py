"""The tile for a matrix unit: 16 rows of x times two expanded panels, a segment at a time.

Expanded lines are already the unit's right operand, and records its left one. Its integer sums are
those of the other tiles, and vectors then finish them in the same way, so the bits agree.
"""

from collections.abc import Callable

import numpy as np

from ...formats.layout import Layout
from ...formats.panels import PANEL_ROWS
from ..simd import Pointer, Value, isa, loop, when
from ..simd.matrix_unit import MOST_ROWS, ROW_BYTES, MatrixUnit
from .operands import Expanded, expanded_block_bytes
from .scheme import scheme_for
from .sums import add_segment, cells_of

# Registers 0 to 3 hold sums, by panel and plane. Two of each operand let loads run ahead.
_X, _WEIGHTS = (4, 5), (6, 7)
_PANELS = 2
_SQUARE = MOST_ROWS * PANEL_ROWS  # sums in a register


def unit_for(layout: Layout) -> MatrixUnit:
    assert isa.matrix_unit
    depth = _depth(layout)
    sums, x, weights = (MOST_ROWS, ROW_BYTES), (MOST_ROWS, depth), (depth // 4, ROW_BYTES)
    return isa.matrix_unit([sums] * 4 + [x] * 2 + [weights] * 2)


def add_by_unit(
    layout: Layout,
    expanded: Pointer,
    blocks: Value,
    x: Pointer,
    rows: Value,
    totals: Pointer,
    spare: Pointer,
    prefetch: Callable[[], None],
) -> None:
    """Add some blocks' products to the totals. The thread must have opened `unit_for(layout)`.

    The unit always reads 16 records, so there must be memory after those of a shorter tile.
    """
    scheme, unit, size = scheme_for(layout), unit_for(layout), expanded_block_bytes(layout)
    planes, depth, sums = scheme.planes, _depth(layout), spare.cast(np.int32)
    length = layout.block_size // scheme.segments

    def operands(index: Value) -> tuple[list[Pointer], Pointer, Value]:
        block = index // scheme.segments
        panels = [expanded + (block * _PANELS + panel) * size for panel in range(_PANELS)]
        return panels, x + block * rows * scheme.record_size, index % scheme.segments

    def multiply(panels: list[Pointer], records: Pointer, segment: Value) -> None:
        for register in range(_PANELS * planes):
            unit.zero(register)
        for step in range(length // depth):
            column, left = segment * length + step * depth, _X[step % 2]
            unit.load(left, records + scheme.operands + column, scheme.record_size)
            for register in range(_PANELS * planes):
                panel, plane = divmod(register, planes)
                lines = panels[panel] + (column // 4 * planes + plane) * ROW_BYTES
                unit.load(_WEIGHTS[register % 2], lines, planes * ROW_BYTES)
                unit.multiply(register, left, _WEIGHTS[register % 2], "int8")

    def finish(panels: list[Pointer], records: Pointer, segment: Value) -> None:
        strips = [Expanded(layout, panel, 0) for panel in panels]
        for row in loop(rows):
            found = [
                (sums + register * _SQUARE + row * PANEL_ROWS).load(PANEL_ROWS)
                for register in range(_PANELS * planes)
            ]
            if planes == 2:
                found = [found[low] + (found[low + 1] << 8) for low in (0, 2)]
            cells = cells_of(totals + row * PANEL_ROWS, 1, _PANELS)
            add_segment(layout, strips, segment, records + row * scheme.record_size, found, cells)

    # Vectors finish one segment while the unit multiplies the next.
    count = blocks * scheme.segments
    for index in loop(count + 1):
        with when(index < count):
            multiply(*operands(index))
            for _ in loop(scheme.segment_groups):
                prefetch()
        with when(index > 0):
            finish(*operands(index - 1))
        with when(index < count):
            for register in range(_PANELS * planes):
                unit.store(register, sums + register * _SQUARE, ROW_BYTES)


def _depth(layout: Layout) -> int:
    """The columns that one multiplication takes."""
    return min(layout.block_size // scheme_for(layout).segments, ROW_BYTES)
