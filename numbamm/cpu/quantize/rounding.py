"""Rounding weights, already divided by their step, to the values that a format's codes have."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from ...formats.layout import Layout
from ..simd import Value, constant, isa, maximum, minimum, where
from ..strips import LANES

_TINY = 1e-30
_SHIFTER = 1.5 * 2**23  # beside it, float32's last place is 1


def filled(number: float) -> Value:
    return constant(number, np.float32, LANES)


def ratio(a: Value | float, b: Value) -> Value:
    """`a / b`, or 0 where `b` is as good as 0."""
    return where(abs(b) > _TINY, a / b, 0)


def nearest(value: Value, low: float, high: float) -> Value:
    """The nearest whole number from `low` to `high`, as float32."""
    return minimum(maximum(value, low), high) + _SHIFTER - _SHIFTER


def value_range(layout: Layout) -> tuple[float, float]:
    """The values that an encoder uses: fewer than the bits allow where ggml's kernels expect it."""
    if layout.dmin:  # the offset takes the place of any centre
        return 0, (1 << layout.bits) - 1
    lowest, highest = layout.value_range
    return max(lowest, -127), 1 if layout.name == "tq2_0" else highest


class Rounded(NamedTuple):
    value: Value
    code: Value


class Rounding(Protocol):
    width: int  # how many neighbouring columns are rounded together

    def __call__(self, scaled: Sequence[Value], importance: Sequence[Value]) -> list[Rounded]: ...


class ToIntegers:
    width = 1

    def __init__(self, layout: Layout) -> None:
        self._range, self._zero = value_range(layout), 0 if layout.dmin else layout.zero

    def __call__(self, scaled: Sequence[Value], importance: Sequence[Value]) -> list[Rounded]:
        value = nearest(scaled[0], *self._range)
        return [Rounded(value, value + self._zero)]


class ToLevels:
    """A binary search of at most 16 uneven levels. Bit n of `path` is the nth comparison."""

    width = 1

    def __init__(self, levels: Sequence[float]) -> None:
        rising = sorted(set(levels))
        depth = (len(rising) - 1).bit_length()
        rising += rising[-1:] * ((1 << depth) - len(rising))
        bounds = np.array([sum(pair) / 2 for pair in itertools.pairwise(rising)], np.float32)
        self._bounds, ranks = [], np.zeros(1, int)  # the lowest rank that each path can reach
        for span in (1 << bit for bit in reversed(range(depth))):
            self._bounds.append(bounds[ranks + span - 1])
            ranks = np.append(ranks, ranks + span)
        self._values = np.array(rising, np.float32)[ranks]
        self._codes = np.array([levels.index(level) for level in rising], np.float32)[ranks]

    def __call__(self, scaled: Sequence[Value], importance: Sequence[Value]) -> list[Rounded]:
        path = constant(0, np.uint32, LANES)
        for bit, bounds in enumerate(self._bounds):
            bound = isa.take(bounds, path) if bit else float(bounds[0])
            path = where(scaled[0] >= bound, path | 1 << bit, path)
        return [Rounded(isa.take(self._values, path), isa.take(self._codes, path))]


def scalar_rounding(layout: Layout) -> Rounding:
    return ToLevels(layout.levels) if layout.levels else ToIntegers(layout)
