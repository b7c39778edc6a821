"""64-bit Arm with the dot-product instructions: Apple silicon, Graviton 2 and later."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from ...codegen.values import Value, builder, call, constant
from .native import Native
from .portable import ByteDot, Shapes

if TYPE_CHECKING:
    from .memory import Pointer


class _SignedDot(ByteDot):
    """sdot."""

    def add(self, total: Value, weights: Value, activations: Value) -> Value:
        operands = weights.view(np.int8), activations.view(np.int8)
        return call("llvm.aarch64.neon.sdot.v4i32.v16i8", np.uint32, 4, total, *operands)


class _SquareDot(_SignedDot):
    """smmla."""

    by_squares = True

    def add_square(self, total: Value, weights: Value, activations: Value) -> Value:
        operands = activations.view(np.int8), weights.view(np.int8)
        return call("llvm.aarch64.neon.smmla.v4i32.v16i8", np.uint32, 4, total, *operands)


def _look_up(tables: list[Value], indices: Value) -> Value:
    """Bytes from one to four vectors laid end to end."""
    operands = [vector.view(np.uint8) for vector in (*tables, indices)]
    return call(f"llvm.aarch64.neon.tbl{len(tables)}.v16i8", np.uint8, 16, *operands)


def _bytes_of(word_indices: Value) -> Value:
    return word_indices.view(np.uint32) * 0x04040404 + 0x03020100


class Neon(Native):
    name = "neon"
    features: tuple[str, ...] = ("dotprod",)
    shapes = Shapes(vector_bytes=16, registers=32, packed_rows=4, quantized_rows=4, dense_vectors=4)
    spins_per_microsecond = 80
    _register = "w"
    _dot = _SignedDot

    def byte_dot(self, lowest: int, highest: int, group_size: int) -> ByteDot:
        # Codes that fit int8 as they are stored need no subtraction.
        return self._dot(group_size, -lowest if highest - lowest < 128 else 0)

    def spread(self, words: "Pointer", count: int) -> Iterator[Value]:
        """Four words to a load: a multiplication can take any lane of a register as its factor."""
        for first in range(0, count, 4):
            four = self.pin((words + first).load(4))
            yield from (four[[lane] * 4] for lane in range(4))

    def take(self, table: NDArray[Any], indices: Value) -> Value:
        if len(table) > 16:
            return super().take(table, indices)
        rows = np.resize(table, 16).reshape(table.itemsize, -1).tolist()
        places = indices if table.itemsize == 1 else _bytes_of(indices)
        return _look_up([constant(row, table.dtype) for row in rows], places).view(table.dtype)

    def pick(self, table: NDArray[np.uint8], indices: Value) -> Value:
        return self.take(table, indices & 15)

    def pair_dot(self, a: Value, b: Value) -> Value:
        """In this form a tile takes its operands apart once, and a product is two smlal."""
        a, b = a.view(np.int16), b.view(np.int16)
        even, odd = (
            call("llvm.aarch64.neon.smull.v4i32", np.int32, 4, a[half::2], b[half::2])
            for half in (0, 1)
        )
        return even + odd

    def permute(self, words: Value, order: Value) -> Value:
        return _look_up([words], _bytes_of(order)).view(np.int32)

    def relax(self) -> None:
        """`yield` takes no time on these cores."""
        builder().asm(ir.FunctionType(ir.VoidType(), []), "isb", "", [], True)


class NeonI8mm(Neon):
    """With products of small matrices too: Graviton 3 and later."""

    name = "neon-i8mm"
    features = (*Neon.features, "i8mm")
    _dot = _SquareDot
