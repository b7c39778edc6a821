"""Powers of two: dividing by them, and scaling floats by them into a safe range."""

import functools
from collections.abc import Iterable

import numpy as np

from ...codegen.values import Value, minimum, where
from .arithmetic import fmax_nan
from .assembly import ptx

INFINITY_BITS = 0x7F800000
_BIAS, _MANTISSA = 127, 23
_PEAK_EXPONENT = 14  # of the largest value after scaling; float16 reaches 15


def divide(value: Value, power_of_two: int) -> tuple[Value, Value]:
    """`divmod`, without the fix-up for negative values that `//` needs."""
    return value >> power_of_two.bit_length() - 1, value & power_of_two - 1


def peak_of(values: Iterable[Value]) -> Value:
    """The largest magnitude, or NaN if there is one."""
    return functools.reduce(fmax_nan, [ptx("abs.f32 $0, $1;", np.float32, v) for v in values])


def multiplier_for(peak: Value) -> Value:
    """The power of two that brings a peak just inside float16's range; NaN if it isn't finite."""
    bits = peak.view(np.int32) & 0x7FFFFFFF
    return where(bits >= INFINITY_BITS, np.nan, multiplier_for_bits(bits))


def multiplier_for_bits(peak: Value) -> Value:
    """The same from the int32 bits of a peak that is known to be finite."""
    power = minimum(2 * _BIAS + _PEAK_EXPONENT - (peak >> _MANTISSA), 2 * _BIAS - 1)
    return (power << _MANTISSA).view(np.float32)


def undo(multiplier: Value) -> Value:
    """The reciprocal of a power of two."""
    return ((2 * _BIAS << _MANTISSA) - multiplier.view(np.int32)).view(np.float32)
