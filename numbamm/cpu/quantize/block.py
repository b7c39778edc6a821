"""One block of a strip of rows, on its way from floats to bits."""

from collections.abc import Iterable

import numpy as np

from ...formats.blocks import Reader, Word, write_words
from ...formats.panels import PANEL_ROWS
from ..simd import Pointer, Value, constant
from ..strips import LANES, Strip
from .search import Group


class Draft:
    """The weights and their importance, and room for the codes and the groups' numbers.

    Each is float32 with 16 to a column. `work` needs twice the room of `weights`.
    """

    def __init__(self, strip: Strip, weights: Pointer, importance: Pointer, work: Pointer) -> None:
        self.strip, self.layout = strip, strip.layout
        self.weights, self.importance = weights, importance
        self.group_size = self.layout.scale_span
        self.codes = work
        self.scales = self.codes + self.layout.block_size * PANEL_ROWS
        self.minimums = self.scales + self.layout.groups * PANEL_ROWS

    def group(self, index: Value | int = 0) -> Group:
        weights, importance = (
            at(p, index * self.group_size) for p in (self.weights, self.importance)
        )
        return Group(self.layout, weights, importance, self.group_size)

    def set_codes(self, index: Value | int, step: Value, offset: Value) -> None:
        for place, _, _, code in self.group(index).columns(step, offset, as_codes=True):
            (at(self.codes, index * self.group_size) + place).store(code)

    def write(self, *sources: tuple[Reader, Pointer, int]) -> None:
        """Write the words from which each reader will give that many values of its source."""
        self.write_bits(
            pair
            for reader, source, count in sources
            for index in range(count // 4)
            for pair in write_words(self.layout.fields, reader, index, four_bytes(source, index))
        )

    def write_codes(self, *more: tuple[Reader, Pointer, int]) -> None:
        self.write((self.layout.codes, self.codes, self.layout.block_size), *more)

    def write_bits(self, parts: Iterable[tuple[Word, Value]]) -> None:
        words: dict[Word, Value] = {}
        for word, bits in parts:
            words[word] = words.get(word, 0) | bits
        for word, bits in words.items():
            self.strip.field(*word).store(bits)


def at(columns: Pointer, index: Value | int) -> Pointer:
    return columns + index * PANEL_ROWS


def four_bytes(columns: Pointer, index: int) -> Value:
    """Four columns of whole numbers below 256 as the bytes of a word."""
    word = constant(0, np.int32, LANES)
    for byte in range(4):
        word |= at(columns, 4 * index + byte).load(LANES).to(np.int32) << 8 * byte
    return word.view(np.uint32)
