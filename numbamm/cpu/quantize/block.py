"""One block of a strip of rows, on its way from floats to bits."""

from collections.abc import Iterable, Iterator

import numpy as np

from ...formats.blocks import Reader, Word, write_words
from ..simd import Pointer, Value, constant, loop
from ..strips import LANES, Strip
from .rounding import Rounding, scalar_rounding
from .search import Group, at


class Draft:
    """The weights and their importance, and room for the codes and the groups' numbers.

    Each is float32 with 16 to a column. `work` needs room for `WORK_COLUMNS` columns.
    """

    WORK_COLUMNS = 640  # the codes, the groups' numbers, and 320 or more that are `spare`
    moves_weights = False  # whether setting a group's codes changes the weights of later groups

    def __init__(self, strip: Strip, weights: Pointer, importance: Pointer, work: Pointer) -> None:
        self.strip, self.layout = strip, strip.layout
        self.weights, self.importance = weights, importance
        self.group_size = self.layout.scale_span
        self.rounding: Rounding = scalar_rounding(self.layout)
        self.codes = work
        self.scales = at(self.codes, self.layout.block_size)
        self.minimums = at(self.scales, self.layout.groups)
        self.spare = at(self.minimums, self.layout.groups)

    def groups(self) -> Iterator[Value]:
        """A loop over the groups' indices, in the order in which their codes must be set."""
        return loop(self.layout.groups)

    def group(self, index: Value | int = 0) -> Group:
        first = index * self.group_size
        return Group(
            self.layout, at(self.weights, first), at(self.importance, first), self.rounding
        )

    def set_codes(self, index: Value | int, step: Value, offset: Value) -> None:
        for column in self.group(index).columns(step, offset):
            at(self.codes, index * self.group_size + column.place).store(column.code)

    def write_codes(self, *more: tuple[Reader, Pointer, int]) -> None:
        self.write_bits(
            self.bits_for((self.layout.codes, self.codes, self.layout.block_size), *more)
        )

    def bits_for(self, *sources: tuple[Reader, Pointer, int]) -> Iterator[tuple[Word, Value]]:
        """The bits from which each reader will give that many values of its source."""
        for reader, source, count in sources:
            for index in range(count // 4):
                yield from write_words(self.layout.fields, reader, index, four_bytes(source, index))

    def write_bits(self, parts: Iterable[tuple[Word, Value]]) -> None:
        words: dict[Word, Value] = {}
        for word, bits in parts:
            words[word] = words.get(word, 0) | bits
        for word, bits in words.items():
            field = self.strip.field(*word)
            field.cast(f"u{field.dtype.itemsize}").store(bits)


def four_bytes(columns: Pointer, index: int) -> Value:
    """Four columns of whole numbers below 256 as the bytes of a word."""
    word = constant(0, np.int32, LANES)
    for byte in range(4):
        word |= at(columns, 4 * index + byte).load(LANES).to(np.int32) << 8 * byte
    return word.view(np.uint32)
