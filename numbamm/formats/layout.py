"""The terms in which a format is described.

A description reads a block through 32-bit words, using only integer operators. The same few lines
therefore run on NumPy arrays, in `Layout.decode`, and on vector registers, in the kernels.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray


class Block(Protocol):
    """Many blocks side by side."""

    def word(self, field: str, index: int) -> Any:
        """Bytes `4 * index` to `4 * index + 3` of a field, as uint32."""


Reader = Callable[[Block, int], Any]
Word = tuple[str, int]  # a field, and an index into it


@dataclass(frozen=True, eq=False, repr=False)
class Layout:
    """A format of integer codes: `weight = d * scale * (code - zero) - dmin * minimum`.

    `d` and `dmin` are float16 fields of the block; `scale` and `minimum` belong to a group within
    it. Each reader takes a block and an index, and gives four values in the bytes of one word.
    """

    name: str
    summary: str
    ggml_type: int
    fields: np.dtype[np.void]
    block_size: int
    group_size: int
    bits: int
    zero: int
    codes: Reader  # unsigned
    scales: Reader | None = None  # signed
    minimums: Reader | None = None  # below 128
    scale_range: tuple[int, int] = (1, 1)  # the minimums' too

    def __repr__(self) -> str:
        return self.name

    @property
    def block_bytes(self) -> int:
        return self.fields.itemsize

    @property
    def groups(self) -> int:
        return self.block_size // self.group_size

    @property
    def limits(self) -> tuple[float, float]:
        """The range of weights for which `d` and `dmin` fit a float16."""
        unit = float(np.finfo(np.float16).max) * self.scale_range[1]
        if self.minimums:
            return -unit, unit * ((1 << self.bits) - 2)
        largest = unit * min(self.zero, 127)
        return -largest, largest

    @cached_property
    def group_order(self) -> list[int]:
        """The groups, with those whose codes share words next to each other."""
        return sorted(range(self.groups), key=lambda group: self._words_of(group)[0])

    @cached_property
    def word_order(self) -> list[Word]:
        """Every word of a block, in the order in which the groups need them."""
        return [*dict.fromkeys(word for g in self.group_order for word in self._words_of(g))]

    def _words_of(self, group: int) -> list[Word]:
        trace, count = _Probe(), self.group_size // 4
        for index in range(group * count, (group + 1) * count):
            self.codes(trace, index)
        for reader in filter(None, (self.scales, self.minimums)):
            reader(trace, group // 4)
        return trace.words_read

    def blocks_in(self, columns: int) -> int:
        """The blocks in a row of this many weights; the last may be padded."""
        return -(-columns // self.block_size)

    def decode(self, data: NDArray[np.uint8]) -> NDArray[np.float32]:
        """The reference decoder: bytes (rows, bytes per row) to weights (rows, padded K)."""
        blocks = _NumpyBlocks(np.ascontiguousarray(data).view(self.fields).reshape(-1))
        codes = blocks.read(self.codes, self.block_size).astype(np.float32) - self.zero
        scale = blocks.half("d")
        if self.scales:
            scale = scale * blocks.read(self.scales, self.groups).view(np.int8)[..., None]
        weights = scale * codes.reshape(-1, self.groups, self.group_size)
        if self.minimums:
            weights -= blocks.half("dmin") * blocks.read(self.minimums, self.groups)[..., None]
        return weights.reshape(len(data), data.shape[1] // self.block_bytes * self.block_size)


def write_words(reader: Reader, index: int, value: Any) -> Iterator[tuple[Word, Any]]:
    """The reverse of a reader: the bits to set in a block's words so that it gives `value`.

    A reader only moves and flips bits, so setting one at a time shows where each goes. An encoder
    therefore can't disagree with its decoder.
    """
    probe = _Probe()
    blank = reader(probe, index)
    for word in dict.fromkeys(probe.words_read):
        masks: dict[int, int] = defaultdict(int)
        for bit in range(32):
            if moved := reader(_Probe({word: 1 << bit}), index) ^ blank:
                masks[bit + 1 - moved.bit_length()] |= moved
        for shift, mask in masks.items():
            bits = (value ^ blank) & mask
            yield word, bits << shift if shift > 0 else bits >> -shift


class _Probe:
    """A block that is zero but for some words, and that lists the words read from it."""

    def __init__(self, words: dict[Word, int] | None = None) -> None:
        self._words = words or {}
        self.words_read: list[Word] = []

    def word(self, field: str, index: int) -> int:
        self.words_read.append((field, index))
        return self._words.get((field, index), 0)


@dataclass
class _NumpyBlocks:
    records: NDArray[np.void]

    def word(self, field: str, index: int) -> NDArray[np.uint32]:
        return self.records[field][:, index]

    def half(self, field: str) -> NDArray[np.float32]:
        return self.records[field].astype(np.float32).reshape(-1, 1, 1)

    def read(self, reader: Reader, count: int) -> NDArray[np.uint8]:
        words = [reader(self, index) for index in range(count // 4)]
        return np.stack(words, axis=1).view(np.uint8)
