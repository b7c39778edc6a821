"""x86 with AVX2, FMA and F16C."""

import numpy as np
from llvmlite import ir

from .portable import ByteDot, Portable
from .values import Value, builder, call, constant, intrinsic


def _pair_dot(a: Value, b: Value) -> Value:
    return call("llvm.x86.avx2.pmadd.wd", np.int32, 8, a.view(np.int16), b.view(np.int16))


class _NarrowDot(ByteDot):
    """vpmaddubsw, with a whole group summed in two int16 halves of each lane.

    The halves may wrap on the way, but `start` centres the codes, so they end in range.
    """

    def __init__(self, zero: int) -> None:
        super().__init__(zero)
        self.has_start = zero != 0

    def start(self, front: Value, back: Value) -> Value:
        return ((front * -self.zero) & 0xFFFF | (back * -self.zero) << 16).view(np.uint32)

    def add(self, total: Value, weights: Value, activations: Value) -> Value:
        operands = weights.view(np.uint8), activations.view(np.int8)
        products = call("llvm.x86.avx2.pmadd.ub.sw", np.int16, 16, *operands)
        return (total.view(np.int16) + products).view(np.uint32)

    def scale(self, word: Value, place: int) -> Value:
        spread = word.view(np.int8)[[lane & ~3 | place for lane in range(32)]]
        return (spread.view(np.int16) >> 8).view(np.uint32)

    def finish(self, total: Value, scale: Value | None) -> Value:
        return _pair_dot(total, constant(1, np.int16, 16) if scale is None else scale)


class _WideDot(ByteDot):
    """vpmaddwd on codes widened to int16, for those on which vpmaddubsw would saturate."""

    operands_per_word = 2
    has_start = False

    def weights(self, codes: Value) -> list[Value]:
        pairs = (codes.view(np.uint8) - self.zero).view(np.int16)
        return [(pairs << 8 >> 8).view(np.uint32), (pairs >> 8).view(np.uint32)]

    def activations(self, values: Value) -> Value:
        order = [word + byte for word in range(0, values.lanes, 4) for byte in (0, 2, 1, 3)]
        return values[order].to(np.int16).view(np.uint32)

    def add(self, total: Value, weights: Value, activations: Value) -> Value:
        return total + _pair_dot(weights, activations).view(np.uint32)


class Avx2(Portable):
    name = "avx2"
    vector_bytes = 32
    quantized_tile_rows = 4
    spins_per_microsecond = 40

    def byte_dot(self, bits: int, zero: int, group_size: int) -> ByteDot:
        top = (1 << bits) - 1
        largest_half_sum = group_size // 2 * max(zero, top - zero) * 127
        fits = max(2 * top * 127, largest_half_sum) < 1 << 15
        return _NarrowDot(zero) if fits else _WideDot(zero)

    def pair_dot(self, a: Value, b: Value) -> Value:
        return _pair_dot(a, b)

    def fma(self, a: Value, b: Value, c: Value) -> Value:
        a, b = a.paired_with(b)
        return intrinsic("fma", a, b, c.splat(a.lanes))

    def half_to_float(self, bits: Value) -> Value:
        return bits.view(np.float16).to(np.float32)

    def float_to_half(self, value: Value) -> Value:
        return value.to(np.float16).view(np.uint16)

    def pin(self, vector: Value) -> Value:
        signature = ir.FunctionType(vector.ir.type, [vector.ir.type])
        return Value(builder().asm(signature, "", "=x,0", [vector.ir], True), vector.dtype)

    def relax(self) -> None:
        builder().asm(ir.FunctionType(ir.VoidType(), []), "pause", "", [], True)
