"""Eight registers that each hold a small matrix, as Intel's AMX has, and their emulation."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Literal, Self

import numpy as np

from ...codegen.control import Var, loop
from ...codegen.values import Value, constant, signed_byte, where

if TYPE_CHECKING:
    from .memory import Pointer

Kind = Literal["int8", "bfloat16"]
REGISTERS, MOST_ROWS, ROW_BYTES = 8, 16, 64


class MatrixUnit:
    """The registers, emulated on the stack. They are named by number, and live within one tile.

    Use as `with isa.matrix_unit.configured(shapes) as unit`, around a whole loop nest: on hardware,
    entering and leaving take a few hundred cycles. Strides count bytes.
    """

    def __init__(self, shapes: Sequence[tuple[int, int]]) -> None:
        assert len(shapes) <= REGISTERS
        assert all(
            rows <= MOST_ROWS and size <= ROW_BYTES and not size % 4 for rows, size in shapes
        )
        self.shapes = shapes
        self._rooms = self._make_room()

    @classmethod
    @contextlib.contextmanager
    def configured(cls, shapes: Sequence[tuple[int, int]]) -> Iterator[Self]:
        """Give each register its shape: (rows, bytes in a row)."""
        unit = cls(shapes)
        unit.open()
        yield unit
        unit.close()

    def open(self) -> None:
        """Give the thread's registers these shapes, for this tile and later ones, until `close`."""

    def close(self) -> None:
        """Give the registers up."""

    def zero(self, register: int) -> None:
        rows, size = self.shapes[register]
        for row in loop(rows):
            self._row(register, row).store(constant(0, np.uint32, size // 4))

    def load(self, register: int, source: "Pointer", stride: Value | int) -> None:
        rows, size = self.shapes[register]
        for row in loop(rows):
            words = (source.cast(np.uint8) + row * stride).cast(np.uint32)
            self._row(register, row).store(words.load(size // 4))

    def store(self, register: int, out: "Pointer", stride: Value | int) -> None:
        rows, size = self.shapes[register]
        for row in loop(rows):
            words = (out.cast(np.uint8) + row * stride).cast(np.uint32)
            words.store(self._row(register, row).load(size // 4))

    def multiply(self, total: int, left: int, right: int, kind: Kind) -> None:
        """`total[m, n] += left[m, k] . right[k, n]`, where each element is a 32-bit word.

        A word of `left` or `right` is four int8 or two bfloat16, and one of `total` an int32 or a
        float32. bfloat16 subnormals count as zero. Hardware rounds float sums in its own order.
        """
        (rows, size), depth = self.shapes[total], self.shapes[right][0]
        assert len({total, left, right}) == 3
        assert (self.shapes[left], self.shapes[right]) == ((rows, 4 * depth), (depth, size))
        self._multiply(total, left, right, kind)

    def _multiply(self, total: int, left: int, right: int, kind: Kind) -> None:
        rows, lanes = self.shapes[total][0], self.shapes[total][1] // 4
        for row in loop(rows):
            place = self._row(total, row).cast(np.int32 if kind == "int8" else np.float32)
            sums = Var(place.load(lanes))
            for step in loop(self.shapes[right][0]):
                words = self._row(left, row)[step].splat(lanes), self._row(right, step).load(lanes)
                for a, b in zip(*(_elements(word, kind) for word in words), strict=True):
                    sums.value += a * b
            place.store(sums.value)

    def _make_room(self) -> list["Pointer"]:
        from .memory import stack  # here, because that module needs the chosen instruction set

        return [stack(np.uint32, rows * ROW_BYTES // 4) for rows, _ in self.shapes]

    def _row(self, register: int, row: Value) -> "Pointer":
        return self._rooms[register] + row * (ROW_BYTES // 4)


def _elements(word: Value, kind: Kind) -> list[Value]:
    if kind == "int8":
        return [signed_byte(word, place) for place in range(4)]
    halves = word << 16, word & 0xFFFF0000
    return [where(bits & 0x7F800000 == 0, 0, bits).view(np.float32) for bits in halves]
