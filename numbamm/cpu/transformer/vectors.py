"""Pieces of tiles that work along a row of float32."""

import math
from collections.abc import Iterator

import numpy as np

from ..simd import Value, constant, isa, loop, maximum, nearest_int, where

LANES = isa.vector_bytes // 4
_LN2_HIGH = 355 / 512  # so few digits that its multiples are exact
_LEAST, _MOST = -87.0, 89.0


def spans(count: Value, lanes: int = LANES, tail: int = 0) -> Iterator[tuple[Value, int]]:
    """Use as `for i, lanes in spans(count)`: whole vectors, then scalars or `tail` lanes."""
    whole = count - count % lanes
    for index in loop(whole, step=lanes):
        yield index, lanes
    for index in loop(count, start=whole, step=max(tail, 1)):
        yield index, tail


def exp(x: Value) -> Value:
    """Within two units of the last place. It is 0 below -87, and infinite above 88.3."""
    clamped = where(x > _MOST, _MOST, x)
    power = nearest_int(clamped * (1 / math.log(2)))
    rest = isa.fma(power.to(np.float32), constant(-_LN2_HIGH, np.float32), clamped)
    rest = isa.fma(power.to(np.float32), constant(_LN2_HIGH - math.log(2), np.float32), rest)
    series = constant(1 / math.factorial(7), np.float32)
    for degree in reversed(range(7)):
        series = isa.fma(series, rest, constant(1 / math.factorial(degree), np.float32))
    return where(x < _LEAST, 0, series * (power + 127 << 23).view(np.float32))


def largest_lane(vector: Value) -> Value:
    while vector.lanes > 1:
        vector = maximum(vector[: vector.lanes // 2], vector[vector.lanes // 2 :])
    return vector[0]
