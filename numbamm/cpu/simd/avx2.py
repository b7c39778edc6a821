"""x86 with AVX2, FMA and F16C."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from ...codegen.values import Value, builder, call, constant, ir_type, table_address, where
from .native import Native
from .portable import ByteDot, Shapes

if TYPE_CHECKING:
    from .memory import Pointer


def _pair_dot(a: Value, b: Value) -> Value:
    return call("llvm.x86.avx2.pmadd.wd", np.int32, 8, a.view(np.int16), b.view(np.int16))


class _NarrowDot(ByteDot):
    """vpmaddubsw, with a whole span summed in two int16 halves of each lane.

    The halves may wrap on the way, but `start` centres the weights, so they end in range.
    """

    def start(self, front: Value, back: Value) -> Value:
        return ((front * -self.offset) & 0xFFFF | (back * -self.offset) << 16).view(np.uint32)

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
    """vpmaddwd on weights in the top bytes of int16, for those that would saturate vpmaddubsw."""

    operands_per_word = 2
    unscaled_unit = 1 / 256

    def weights(self, words: Value) -> list[Value]:
        return [(words.view(np.uint16) << 8).view(np.uint32), words & 0xFF00FF00]

    def activations(self, values: Value) -> Value:
        order = [word + byte for word in range(0, values.lanes, 4) for byte in (0, 2, 1, 3)]
        return values[order].to(np.int16).view(np.uint32)

    def add(self, total: Value, weights: Value, activations: Value) -> Value:
        return total + _pair_dot(weights, activations).view(np.uint32)

    def finish(self, total: Value, scale: Value | None) -> Value:
        return (
            total.view(np.int32)
            if scale is None
            else (total.view(np.int32) >> 8) * scale.view(np.int32)
        )


class Avx2(Native):
    name = "avx2"
    features: tuple[str, ...] = ("avx2", "fma", "f16c")
    shapes = Shapes(vector_bytes=32, registers=16, packed_rows=4, quantized_rows=4)
    spins_per_microsecond = 40
    _register = "x"

    def byte_dot(self, lowest: int, highest: int, group_size: int) -> ByteDot:
        if 2 * (highest - lowest) * 127 < 1 << 15:
            for span in group_size, 16, 8:
                if span // 2 * max(-lowest, highest) * 127 < 1 << 15:
                    return _NarrowDot(span, -lowest)
        return _WideDot(group_size)

    def take(self, table: NDArray[Any], indices: Value) -> Value:
        if len(table) > 16:
            return super().take(table, indices)
        entries = np.resize(table, 16).tolist()
        if table.itemsize == 1:
            return call(
                "llvm.x86.avx2.pshuf.b",
                table.dtype,
                32,
                constant(entries * 2, table.dtype),
                indices,
            )
        halves = [constant(half, table.dtype).view(np.int32) for half in (entries[:8], entries[8:])]
        low, high = (call("llvm.x86.avx2.permd", np.int32, 8, half, indices) for half in halves)
        return where(indices.view(np.int32) << 28 < 0, high, low).view(table.dtype)

    def gather(self, table: NDArray[np.uint32], indices: "Pointer", places: Sequence[int]) -> Value:
        """Lane by lane, since vpgatherdd is microcoded on AMD and on many Intel processors.

        As assembly, it is one instruction to LLVM, which can then neither take long over it nor
        trade the loads of indices for extractions from the vector that stored them.
        """
        size, lines = indices.dtype.itemsize, []
        for lane, place in enumerate(places):
            half, entry = "${0:x}" if lane < 4 else "%xmm15", "($1,%rax,4)"
            insert = f"vpinsrd $${lane % 4}, {entry}, {half}" if lane % 4 else f"vmovd {entry}"
            lines += [f"movz{'bw'[size - 1]}l {place * size}($2), %eax", f"{insert}, {half}"]
        text = "\n".join([*lines, "vinserti128 $$1, %xmm15, $0, $0"])
        addresses = [table_address(table), indices.ir]
        signature = ir.FunctionType(ir_type(np.uint32, 8), [address.type for address in addresses])
        registers = "=&x,r,r,~{rax},~{xmm15},~{memory}"
        return Value(builder().asm(signature, text, registers, addresses, True), np.uint32)

    def pick(self, table: NDArray[np.uint8], indices: Value) -> Value:
        return self.take(table, indices)  # vpshufb ignores bits 4 to 6

    def pair_dot(self, a: Value, b: Value) -> Value:
        return _pair_dot(a, b)

    def permute(self, words: Value, order: Value) -> Value:
        return call("llvm.x86.avx2.permd", np.int32, 8, words, order)

    def relax(self) -> None:
        builder().asm(ir.FunctionType(ir.VoidType(), []), "pause", "", [], True)
