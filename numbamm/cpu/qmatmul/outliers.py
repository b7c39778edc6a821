"""The few huge values of a row of x, which stay in floats.

Rounded to int8 with their neighbours, they would erase them. So they are left out of the rounded
row and listed, and each is multiplied by its own column of weights afterwards.
"""

from collections.abc import Callable

import numpy as np

from ...formats.layout import Layout
from ...formats.panels import panel_block_bytes
from ..simd import (
    Pointer,
    Value,
    Var,
    cases,
    constant,
    intrinsic,
    isa,
    lane_max,
    lane_sum,
    loop,
    maximum,
    stack,
    when,
    where,
)
from ..strips import LANES, STRIPS, Strip

RUN = 32  # values that are searched at a time
OUTLIER_BYTES = 8  # its column as int32, and its value as float32


def most_outliers(columns: int) -> int:
    """Each costs as much as a hundred other columns, so only the largest are kept."""
    return 4 + columns // 256


def magnitude_bits(values: Value) -> Value:
    """Integers that order as the magnitudes do, with NaN above infinity."""
    return abs(values).view(f"i{values.dtype.itemsize}")


def list_outliers(
    run_at: Callable[[Value], Value],
    columns: Value,
    peaks: Value,
    segment: int,
    out: Pointer,
    room: Value,
) -> tuple[Value, Value]:
    """List up to `room` of a row's outliers. Give their number, and the bits that they exceed.

    `run_at` gives `RUN` values from a column on, and `peaks` each lane's largest magnitude bits.
    `segment` values will share a scale.
    """
    limit, peak = Var(_limit(peaks, segment)), lane_max(peaks)
    count, scans = Var(constant(0, np.intp)), Var((peak > limit.value).to(np.intp))
    for _ in loop(scans):
        count.value = constant(0, np.intp)
        for column in loop(columns, step=RUN):
            values = run_at(column)
            left = Var((magnitude_bits(values) > limit.value).view(np.uint32))
            with when(left.value != 0):
                for _ in loop(intrinsic("ctpop", left.value).to(np.intp)):
                    lane = intrinsic("ctpop", ~left.value & left.value - 1)
                    left.value &= left.value - 1
                    with when(count.value < room):
                        out.cast(np.int32)[2 * count.value] = column + lane.to(np.intp)
                        out.cast(np.float32)[2 * count.value + 1] = values.lane(lane)
                    count.value += 1
        with when(count.value > room):  # halve the distance to the peak, on a logarithmic scale
            limit.value = peak - (peak - limit.value >> 1)
            scans.value += 1
    return count.value, limit.value


def _limit(peaks: Value, segment: int) -> Value:
    """A multiple of the typical peak: greater where a value would harm fewer neighbours.

    The mean of floats' bits is near their geometric mean, which a few outliers hardly move. In a
    trained model, about one value in 4000 is 7 times that.
    """
    occupied = maximum(lane_sum(where(peaks > 0, constant(1, np.int32), 0)), 1)
    typical = (lane_sum(peaks >> 8) // occupied << 8).view(np.float32)
    return magnitude_bits(typical * (7 if segment > 32 else 14))


def add_outlier(layout: Layout, outlier: Pointer, panel: Pointer, totals: Pointer) -> None:
    """Add one outlier times its column of a panel to 16 totals."""
    column, value = outlier.cast(np.uint32)[0], outlier.cast(np.float32)[1]
    block = panel + (column // layout.block_size).to(np.intp) * panel_block_bytes(layout)
    words = layout.group_size // 4
    codes = stack(np.uint32, words * LANES)
    for index in loop(STRIPS):
        scale, offset = (Var(constant(0, np.float32, LANES)) for _ in range(2))
        for group in cases(column // layout.group_size % layout.groups, range(layout.groups)):
            strip = Strip(layout, block, index)
            for word in range(words):
                (codes + word * LANES).store(layout.codes(strip, group * words + word))
            scale.value = constant(1, np.float32, LANES) * layout.scale_of(strip, group)
            if layout.dmin:
                offset.value = layout.offset_of(strip, group)
        code = (codes + column // 4 % words * LANES).load(LANES) >> column % 4 * 8 & 255
        weights = scale.value * layout.value_of(Strip(layout, block, index), code) - offset.value
        total = totals + index * LANES
        total.store(isa.fma(weights, value, total.load(LANES)))
