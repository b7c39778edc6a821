"""The cvt instruction."""

import ml_dtypes
import numpy as np

from .floats import clamping
from .instruction import S32, TYPES, U16, U32, decodes
from .integers import saturated
from .rounding import DIRECTIONS, F32, F64, canonical, flushed, narrowed, widened

TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


@decodes("cvt")
def convert(op):
    if op.take("pack"):
        return _pack_integers(op)
    name, source = op.need(*TYPES), op.dtype()
    if name == "tf32":
        op.need("rna")
        return op.compute(_to_tf32, source)
    target = TYPES[name.removesuffix("x2")]
    if target.kind in "iu" and source.kind in "iu":
        return op.compute(
            (lambda a: saturated(a, target)) if op.take("sat") else lambda a: a.astype(target),
            source,
        )
    flushes, whole = op.take("ftz"), TO_WHOLE.get(op.take(*TO_WHOLE), lambda a: a)

    def exact(a):
        if source.kind in "iu":
            return _from_integer(a, target)
        return whole(widened(flushed(a) if flushes and source == F32 else a))

    if target.kind in "iu":
        op.take("sat")
        return op.compute(lambda a: _to_integer(exact(a), source, target), source)
    direction, clamp = op.take(*DIRECTIONS) or "rn", clamping(op)
    largest = float(ml_dtypes.finfo(target).max) if op.take("satfinite") else None

    def rounded(a):
        value = exact(a).clip(-largest, largest) if largest else exact(a)
        value = narrowed(value, target, direction)
        return canonical(clamp(flushed(value) if flushes and target == F32 else value))

    def paired(high, low):
        return rounded(high).view(U16).astype(U32) << 16 | rounded(low).view(U16)

    return op.compute(paired if name.endswith("x2") else rounded, source)


def _from_integer(a, target):
    if a.itemsize == 8 and target != F64:  # Fold the bits that float64 lacks into one.
        long = abs(a.astype(F64)) >= 2.0**53
        a = np.where(long & (a & 0x7FF != 0), a >> 11 << 11 | 0x800, a)
    return a.astype(F64)


def _to_integer(value, source, target):
    limits, bits = np.iinfo(target), 8 * target.itemsize
    result = np.where(value >= limits.max, limits.max, np.maximum(value, limits.min).astype(target))
    for_nan = (source == F64 or bits == 64) << bits - 1
    return np.where(value != value, np.array(for_nan, np.uint64).astype(target), result)


def _to_tf32(a):
    bits = a.view(U32)
    return np.where(a != a, 0x7FFFFFFF, bits + 0x1000) & 0xFFFFE000


def _pack_integers(op):
    op.need("sat")
    target = op.dtype()
    op.need("s32")
    op.take("b32")
    bits = 8 * target.itemsize

    def packed(a, b, c=0):
        high, low = (saturated(x, target).astype(S32) & (1 << bits) - 1 for x in (a, b))
        return c << 2 * bits | high << bits | low

    return op.compute(packed, S32)
