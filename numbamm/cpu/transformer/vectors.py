"""Pieces of tiles that work along a row of float32."""

import math
from collections.abc import Iterator

import numpy as np

from ..simd import Value, constant, isa, loop, maximum, nearest_int, where

LANES = isa.vector_bytes // 4
_LN2_HIGH = 355 / 512  # so few digits that its multiples are exact
_LEAST, _MOST = -87.0, 89.0
_SHIFTER = 1.5 * 2**23 + 127  # with float32's exponent bias
# A minimax fit of 2 ** x from -1/2 to 1/2, from the highest degree.
_EXP2_TERMS = 0.00132647273, 0.00967151299, 0.0555073358, 0.240222424, 0.693147004, 1.0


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


def fraction_exp2(x: Value) -> Value:
    """`2 ** x` for x <= 0, within 3e-7, in half the work of `exp`. It is 0 below -126."""
    shifted = x + _SHIFTER  # its last bits are now the nearest integer
    rest, series = x - (shifted - _SHIFTER), constant(_EXP2_TERMS[0], np.float32)
    for term in _EXP2_TERMS[1:]:
        series = isa.fma(series, rest, constant(term, np.float32))
    power = (shifted.view(np.int32) << 23).view(np.float32)
    return where(x < -126, 0, series * power)


def largest_lane(vector: Value) -> Value:
    while vector.lanes > 1:
        vector = maximum(vector[: vector.lanes // 2], vector[vector.lanes // 2 :])
    return vector[0]
