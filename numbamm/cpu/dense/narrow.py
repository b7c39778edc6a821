"""Arithmetic on words of four bytes or two bfloat16, for processors that multiply them whole."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np
from llvmlite import ir
from ml_dtypes import bfloat16

from ...codegen.values import builder
from ..simd import Value, Var, constant, isa, lane_max, lane_sum, minimum
from ..simd.avx512 import Avx512
from ..target import has_features
from .arithmetic import Arithmetic, DType

_BYTE_DOT = isa.byte_dot(-128, 127, 32)
# Only AMD has SSE4a. On Intel's processors, vdpbf16ps is slower than the two FMAs that it replaces.
_HAS_PAIR_DOT = isinstance(isa, Avx512) and has_features("avx512bf16", "sse4a")
_INT8, _UINT8, _UINT16 = np.dtype(np.int8), np.dtype(np.uint8), np.dtype(np.uint16)
_INT32, _FLOAT32 = np.dtype(np.int32), np.dtype(np.float32)


def choose_narrow(a: DType, b: DType, result: DType) -> Arithmetic | None:
    """What multiplies these operands without widening them, if anything here does."""
    if a == b == bfloat16 and result in (a, _FLOAT32) and (_HAS_PAIR_DOT or isa.matrix_unit):
        return PairDots(_UINT16, _FLOAT32, on_matrix_unit=bool(isa.matrix_unit))
    if not ({a, b} <= {_INT8, _UINT8} and result.kind in "iu" and result.itemsize <= 4):
        return None
    if a == b == _INT8 and isa.matrix_unit:
        return Arithmetic(_INT8, _INT32, on_matrix_unit=True)
    if _BYTE_DOT.offset:
        return ByteDots(a, _INT32, flips_b=a == b)
    return None


@dataclass(frozen=True)
class ByteDots(Arithmetic):
    """VNNI, which multiplies unsigned bytes by signed ones. `factor` is the dtype of A's.

    If B's are of the same kind, packing flips their top bits. That moves each by 128, and
    `start` takes the effect back out.
    """

    def multiply_add(self, a: Value, b: Value, total: Value) -> Value:
        unsigned, signed = (b, a) if self.factor == _INT8 else (a, b)
        words = (each.view(np.uint32) for each in (total, unsigned, signed))
        return isa.pin(_BYTE_DOT.add(*words)).view(self.sum)

    def start(self, run: Iterator[list[Value]]) -> Value:
        """What a sum starts from, given the words of its row of A."""
        total, zeros = Var(self.zeros()), constant(0x80808080, np.uint32, self.lanes)
        for vectors in run:
            total.value += reduce(
                lambda part, a: self.multiply_add(a, zeros, part), vectors, self.zeros()
            )
        return 0 - lane_sum(total.value)


@dataclass(frozen=True)
class PairDots(Arithmetic):
    """bfloat16 by vdpbf16ps or AMX. Both flush subnormals, so see `flushes_nothing` first."""

    def multiply_add(self, a: Value, b: Value, total: Value) -> Value:
        signature = ir.FunctionType(total.ir.type, [total.ir.type] * 3)
        operands = total.ir, a.ir, b.ir
        return Value(
            builder().asm(signature, "vdpbf16ps $3, $2, $0", "=v,0,v,v", operands, True), self.sum
        )


@dataclass(frozen=True)
class WidenedPairs(Arithmetic):
    """The words of `PairDots` by float32 multiply-adds, which keep subnormals."""

    def multiply_add(self, a: Value, b: Value, total: Value) -> Value:
        a, b = a.view(np.uint32), b.view(np.uint32)
        for x, y in (a & 0xFFFF0000, b & 0xFFFF0000), (a << 16, b << 16):
            total = isa.fma(x.view(np.float32), y.view(np.float32), total)
        return total


WIDENED_PAIRS = WidenedPairs(_UINT16, _FLOAT32)


def least_exponent(run: Iterator[list[Value]]) -> Value:
    """The least exponent field of the nonzero bfloat16 in some words; 256 if there are none."""
    least = Var(constant(0xFFFF, np.uint16, isa.vector_bytes // 2))
    for vectors in run:  # the shift drops the sign, and subtracting 1 wraps zero to the top
        sizes = ((vector.view(np.uint16) << 1) - 1 for vector in vectors)
        least.value = minimum(reduce(minimum, sizes), least.value)
    return (~lane_max(~least.value)).to(np.int32) + 1 >> 8


def flushes_nothing(a_exponent: Value, b_exponent: Value) -> Value:
    """Whether no factor, product or sum can be subnormal, given the factors' least exponents.

    A bfloat16 with the exponent field e is a multiple of 2**(e - 134). So each product and each sum
    is a multiple of 2**(a + b - 268), and float32 is normal from 2**-126.
    """
    return (minimum(a_exponent, b_exponent) > 0) & (a_exponent + b_exponent >= 268 - 126)
