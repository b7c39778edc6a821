"""Correct rounding in every direction, by way of float64."""

import numpy as np

from .instruction import TYPES, unsigned

F16, BF16, F32, F64 = (TYPES[name] for name in ("f16", "bf16", "f32", "f64"))
DIRECTIONS = "rn", "rz", "rm", "rp"
HALVES = {
    dtype: np.arange(1 << 16, dtype=np.uint16).view(dtype).astype(F32) for dtype in (F16, BF16)
}


def widened(value, dtype=F64):
    if value.itemsize == 2:
        value = HALVES[value.dtype].take(value.view(np.uint16))
    return value.astype(dtype, copy=False)


def flushed(value):
    tiny = 2.0**-14 if value.dtype == F16 else 2.0**-126
    return np.where(abs(value) < value.dtype.type(tiny), value * value.dtype.type(0), value)


def canonical(value):
    """The GPU's NaNs have every bit but the sign set, unlike the host's."""
    if value.dtype != F64 and (nan := value != value).any():
        bits = unsigned(value.dtype)
        return np.where(nan, bits.type(np.iinfo(bits).max >> 1), value.view(bits)).view(value.dtype)
    return value


def _stepped(value, outward, inward):
    bits = value.view(unsigned(value.dtype))
    return (bits + outward - inward).view(value.dtype)


def _to_odd(value, error):
    """Leave a trace of the error in the last bit, so that a second rounding does no harm."""
    moves = (abs(error) > 0) & (value.view(unsigned(value.dtype)) & 1 == 0) & np.isfinite(value)
    outward = np.signbit(error) == np.signbit(value)
    return _stepped(value, moves & outward, moves & ~outward)


def _two_sum(a, b):
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def odd_sum(a, b, direction="rn"):
    if direction == "rm":  # Only here do opposites sum to -0.
        return -odd_sum(-a, -b)
    total, error = _two_sum(a, b)
    return _to_odd(total, error) if error.any() else total


def fused_float64(a, b, c):
    """Boldo and Melquiond's emulation. Near overflow, the product is rounded as well."""

    def halves(x):
        scaled = x * (2.0**27 + 1)
        high = scaled - (scaled - x)
        return high, x - high

    (a1, a0), (b1, b0), product = halves(a), halves(b), a * b
    low = a1 * b1 - product + a1 * b0 + a0 * b1 + a0 * b0
    total, error = _two_sum(c, product)
    rest = odd_sum(error, low)
    return np.where(np.isfinite(rest) & (rest != 0), total + rest, total)


def narrowed(value, dtype, direction="rn"):
    """Round float64 once."""
    if dtype == BF16:  # ml_dtypes goes through float32.
        single = value.astype(F32)
        result = _to_odd(single, value - single).astype(dtype)
    else:
        result = value.astype(dtype)
    if direction == "rn":
        return result
    got, negative = abs(widened(result)), np.signbit(value)
    away = {"rz": negative & False, "rm": negative, "rp": ~negative}[direction]
    return _stepped(result, away & (got < abs(value)), ~away & (got > abs(value)))
