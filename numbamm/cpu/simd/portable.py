"""The primitives in which processors differ, as plain LLVM IR that is right on any of them.

An instruction set subclasses `Portable` and replaces what it does better.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...codegen.values import (
    Value,
    builder,
    constant,
    from_lanes,
    intrinsic,
    signed_byte,
    table_address,
    where,
)
from .matrix_unit import MatrixUnit

if TYPE_CHECKING:
    from .memory import Pointer


def _entries(table: NDArray[Any], indices: Sequence[Value]) -> Value:
    emit, address = builder(), table_address(table)
    entries = constant(0, table.dtype, len(indices)).ir
    for lane, index in enumerate(indices):
        entry = emit.load(emit.gep(address, [index.to(np.intp).ir]))
        entries = emit.insert_element(entries, entry, constant(lane, np.int32).ir)
    return Value(entries, table.dtype)


class ByteDot:
    """Sums of products of small integer weights and int8 activations, four to a 32-bit lane.

    A sum over `span` columns is `start`, then `add` for each operand in turn, then `finish`. It is
    exact. Weights are given as bytes with `offset` added. Each step that `pairs` names shares one
    `add` with the next, as `qmatmul.pairs` describes.
    """

    operands_per_word = 1
    by_squares = False  # whether `add_square` beats `add`
    unscaled_unit = 1.0  # what `finish` counts in when it has no scale

    def __init__(self, span: int, offset: int = 0, pairs: Sequence[int] = ()) -> None:
        self.span, self.offset, self.pairs = span, offset, pairs

    def weights(self, words: Value) -> list[Value]:
        """The uint32 operands that words of four weights become."""
        return [words]

    def activations(self, values: Value) -> Value:
        """A run of int8 activations in the form that `add` reads, one uint32 an operand."""
        return values.view(np.uint32)

    def start(self, front: Value, back: Value) -> Value:
        """The uint32 that takes `offset` back out of a sum, if there is one.

        `front` and `back` are int32 sums of the first and the last two activations of each word.
        """
        return ((front + back) * -self.offset).view(np.uint32)

    def add(self, total: Value, weights: Value, activations: Value) -> Value:
        # Each product fits int16, and no step moves a value to another lane.
        codes = weights.view(np.uint16 if self.offset or self.pairs else np.int16)
        x = activations.view(np.int16)
        for shift in 8, 0:
            products = (codes << shift >> 8).view(np.int16) * (x << shift >> 8)
            pairs = products.view(np.int32)
            total += ((pairs << 16 >> 16) + (pairs >> 16)).view(np.uint32)
        return total

    def add_square(self, total: Value, weights: Value, activations: Value) -> Value:
        """Four sums, of two rows by two outputs. The operands have two words for each of theirs."""
        for word in 0, 1:
            outputs, rows = [word, word + 2] * 2, [word, word, word + 2, word + 2]
            total = self.add(total, weights[outputs], activations[rows])
        return total

    def scale(self, word: Value, place: int) -> Value:
        """One signed byte of each word, as the uint32 scale that `finish` takes."""
        return signed_byte(word, place).view(np.uint32)

    def finish(self, total: Value, scale: Value | None) -> Value:
        """The int32 sum, times `scale` if there is one."""
        return (total if scale is None else total * scale).view(np.int32)


class Shapes(NamedTuple):
    """A processor's sizes, and the tiles that fit its registers."""

    vector_bytes: int
    registers: int
    packed_rows: int  # of x, that meet weights as they are decoded in registers
    quantized_rows: int  # of x, that meet weights that were decoded beforehand
    quantized_panels: int = 1  # that those rows meet at once
    expanded_bytes: int = 12 << 10  # of such weights; the rest of the first-level cache is for x
    dense_rows: int = 6
    dense_vectors: int = 2
    second_cache: int = 512 << 10  # bytes for each core, on the smallest of its kind


class Portable:
    name = "portable"
    features: tuple[str, ...] = ()  # that the processor must have, by LLVM's names
    shapes = Shapes(vector_bytes=16, registers=16, packed_rows=2, quantized_rows=2)
    spins_per_microsecond = 500  # of a loop around `relax`, roughly
    # How few rows prefetch their weights: the bytes ahead, for every four rows, and the level.
    fetch_ahead, fetch_level = 1024, 1
    matrix_unit: type[MatrixUnit] | None = None
    permutes_bytes = False  # whether `look_up` and `small_floats` are fast
    by_default = True  # or else only when `NUMBAMM_ISA` names it

    @property
    def vector_bytes(self) -> int:
        return self.shapes.vector_bytes

    @property
    def registers(self) -> int:
        return self.shapes.registers

    def enable(self) -> None:
        """Ask the system for whatever these instructions need."""

    def byte_dot(self, lowest: int, highest: int, group_size: int) -> ByteDot:
        """The best way to multiply groups of weights that lie in this part of int8's range."""
        return ByteDot(group_size)

    def spread(self, words: "Pointer", count: int) -> Iterator[Value]:
        """Each of some adjacent 32-bit words in every lane, loaded when it is asked for."""
        return (words[index].splat(self.vector_bytes // 4) for index in range(count))

    def take(self, table: NDArray[Any], indices: Value) -> Value:
        """Look each lane up in a table, whose entries are as wide as the lanes."""
        if table.dtype == np.uint8 and len(table) <= 16:
            return Portable.pick(self, np.resize(table, 16), indices)
        return _entries(table, [indices[lane] for lane in range(indices.lanes)])

    def gather(self, table: NDArray[np.uint32], indices: "Pointer", places: Sequence[int]) -> Value:
        """`table[indices[place]]` for each lane's place. The indices are uint8 or uint16."""
        return _entries(table, [indices[place] for place in places])

    def look_up(
        self, table: NDArray[np.uint32], low: list[Value], high: list[Value]
    ) -> list[Value]:
        """The entries that the four bytes of each word pick, with those of `high` above them."""
        return [
            self.take(table, bottom >> shift & 255 | (top >> shift & 255) << 8)
            for bottom, top in zip(low, high, strict=True)
            for shift in range(0, 32, 8)
        ]

    def small_floats(self, magnitudes: NDArray[np.float32], word: Value) -> list[Value]:
        """The lanes' four bytes as floats: each is a sign, and an index to 128 bfloat16 values."""
        codes = [word >> shift for shift in range(0, 32, 8)]
        table = magnitudes.view(np.uint32)
        return [(self.take(table, code & 127) | code >> 7 << 31).view(np.float32) for code in codes]

    def pick(self, table: NDArray[np.uint8], indices: Value) -> Value:
        """Look up the low nibbles of bytes that are below 128, in a table of 16."""
        entries = table.tolist()
        if entries[:8] == entries[8:]:
            entries = entries[:8]
        # A tree of choices stays in vectors, so it compiles sooner than sixteen loads.
        choices = [constant(entry, np.uint8, indices.lanes) for entry in entries]
        for bit in range(len(entries).bit_length() - 1):
            clear = indices & 1 << bit == 0
            choices = [where(clear, *choices[n : n + 2]) for n in range(0, len(choices), 2)]
        return choices[0]

    def pair_dot(self, a: Value, b: Value) -> Value:
        """Multiply int16 lanes, and add each neighbouring pair into an int32 lane."""
        products = a.view(np.int16).to(np.int32) * b.view(np.int16).to(np.int32)
        return products[0::2] + products[1::2]

    def fma(self, a: Value, b: Value, c: Value) -> Value:
        """`a * b + c`, fused where the processor can."""
        a, b = a.paired_with(b)
        return intrinsic("fmuladd", a, b, c.splat(a.lanes))

    def half_to_float(self, bits: Value) -> Value:
        """float16, given as uint16, to float32."""
        wide = bits.to(np.uint32)
        size = (wide & 0x7FFF) << 13
        normal = size + where(size >= 31 << 23, constant(224 << 23, np.uint32), 112 << 23)
        tiny = (wide & 0x3FF).view(np.int32).to(np.float32) * 2.0**-24
        magnitude = where(size < 1 << 23, tiny.view(np.uint32), normal)
        return (magnitude | (wide & 0x8000) << 16).view(np.float32)

    def float_to_half(self, value: Value) -> Value:
        """float32 to the nearest float16, ties to even, given as uint16."""
        bits = value.view(np.uint32)
        size = bits & 0x7FFFFFFF
        normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13
        # Beside 0.5, float32's last place is the step between subnormal float16 values.
        tiny = (size.view(np.float32) + 0.5).view(np.uint32) - 0x3F000000
        special = where(size > 0x7F800000, constant(0x7E00, np.uint32), 0x7C00)
        magnitude = where(size >= 143 << 23, special, where(size < 113 << 23, tiny, normal))
        return (magnitude | bits >> 16 & 0x8000).to(np.uint16)

    def permute(self, words: Value, order: Value) -> Value:
        """The int32 lanes of `words` that the lanes of `order` name."""
        return from_lanes([words.lane(order[lane]) for lane in range(order.lanes)])

    def pin(self, vector: Value) -> Value:
        """The same vector, computed here and held in a register.

        Left alone, LLVM regroups a tile's integer sums and hoists its loads until they spill.
        """
        return vector

    def relax(self) -> None:
        """Tell the processor that this is a waiting loop."""
