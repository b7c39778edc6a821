"""How a format's description reads a block.

A description uses only operators, `view`, `astype` and the methods of `Block`. The same few lines
therefore run on NumPy arrays and, in the kernels, on vector registers.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray


class Block(Protocol):
    """Many blocks side by side. Each method gives a value for each of them."""

    def word(self, field: str, index: int = 0) -> Any:
        """An element of an unsigned field, as uint32."""

    def number(self, field: str) -> Any:
        """A float field, as float32."""

    def take(self, table: NDArray[Any], indices: Any) -> Any:
        """Entries of a table of 32-bit values. The indices must be in range for any bytes."""

    def entry(
        self, table: NDArray[np.uint32], field: str, index: int, high: "Reader | None"
    ) -> Any:
        """The entry of a large table that byte `index` of a field of words picks.

        `high`, if given, reads a second byte for each of the field's, to go above it. The table
        must have an entry for any bytes.
        """

    def pick(self, table: NDArray[np.uint8], word: Any) -> Any:
        """For each byte of a word, the entry that its low nibble picks. Bytes must be below 128."""

    def half(self, word: Any) -> Any:
        """The float16 whose bits are a word's low half, as float32."""

    def once(self, reader: "Reader", index: int) -> Any:
        """`reader(self, index)`, which a kernel works out only the first time that it is asked."""

    def where(self, condition: Any, yes: Any, no: Any) -> Any: ...


Reader: TypeAlias = Callable[[Block, int], Any]
Word: TypeAlias = tuple[str, int]  # a field, and an index into it


def bits(word: Any, first: int, count: int) -> Any:
    """Bits `first` to `first + count - 1` of each byte of a word."""
    return (word >> first) & (((1 << count) - 1) * 0x01010101)


def planes(block: Block, field: str, index: int, width: int, run: int) -> Any:
    """Four values from a field whose runs of words fill their lowest `width` bits first."""
    run_index, place = divmod(index, run)
    runs, plane = divmod(run_index, 8 // width)
    return bits(block.word(field, runs * run + place), plane * width, width)


def fields(**types: int | str | np.dtype[Any]) -> np.dtype[np.void]:
    """A block's fields in order: each a dtype, or a number of bytes to be read as words."""
    return np.dtype(
        [(name, "<u4", t // 4) if isinstance(t, int) else (name, t) for name, t in types.items()]
    )


class NumpyBlocks:
    """A `Block` over a 1-D array of records. It lists what is read from it."""

    def __init__(self, records: NDArray[np.void]) -> None:
        self.records = records
        self.reads: list[Word] = []

    def word(self, field: str, index: int = 0) -> NDArray[np.uint32]:
        return self.column(field, index).astype(np.uint32)

    def number(self, field: str) -> NDArray[np.float32]:
        return self.column(field, 0).astype(np.float32)

    def take(self, table: NDArray[Any], indices: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(table[indices])

    def entry(
        self, table: NDArray[np.uint32], field: str, index: int, high: Reader | None
    ) -> NDArray[np.uint32]:
        word, byte = divmod(index, 4)
        indices = self.word(field, word) >> 8 * byte & 255
        if high:
            indices |= (high(self, word) >> 8 * byte & 255) << 8
        return self.take(table, indices)

    def pick(self, table: NDArray[np.uint8], word: NDArray[np.uint32]) -> NDArray[np.uint32]:
        return self.take(table, word.view(np.uint8) & 0x8F).view(np.uint32)

    def half(self, word: NDArray[np.uint32]) -> NDArray[np.float32]:
        return word.astype(np.uint16).view(np.float16).astype(np.float32)

    def once(self, reader: Reader, index: int) -> Any:
        return reader(self, index)

    def where(self, condition: Any, yes: Any, no: Any) -> NDArray[Any]:
        return np.asarray(np.where(condition, yes, no))

    def column(self, field: str, index: int) -> NDArray[Any]:
        self.reads.append((field, index))
        values: NDArray[Any] = self.records[field]
        return values[:, index] if values.ndim > 1 else values


def write_words(
    record: np.dtype[np.void], reader: Reader, index: int, value: Any
) -> Iterator[tuple[Word, Any]]:
    """The reverse of a reader that only moves and flips bits: what to set so that it gives `value`.

    Setting one bit at a time shows where each goes, so an encoder can't disagree with its decoder.
    """
    empty = NumpyBlocks(np.zeros(1, record))
    blank = int(reader(empty, index)[0])
    for word in dict.fromkeys(empty.reads):
        probe = NumpyBlocks(np.zeros(8 * record[word[0]].base.itemsize, record))
        probe.column(*word)[:] = 1 << np.arange(len(probe.records))
        masks: dict[int, int] = defaultdict(int)
        for bit, moved in enumerate((reader(probe, index) ^ blank).tolist()):
            if moved:
                masks[bit + 1 - moved.bit_length()] |= moved
        for shift, mask in masks.items():
            chosen = (value ^ blank) & mask
            yield word, chosen << shift if shift > 0 else chosen >> -shift


def interleave(words: NDArray[np.uint32], width: int, *, undo: bool = False) -> NDArray[np.uint32]:
    """Spread each word's stream of `width`-bit values over its bytes, as `planes` reads them."""
    tables = _interleave_tables(width, undo)
    moved: NDArray[np.uint32] = np.bitwise_or.reduce(
        [table[words >> 8 * byte & 255] for byte, table in enumerate(tables)]
    )
    return moved


@functools.cache
def _interleave_tables(width: int, undo: bool) -> NDArray[np.uint32]:
    value, bit = np.divmod(np.arange(32), width)
    moves = value % 4 * 8 + value // 4 * width + bit
    if undo:
        moves = np.argsort(moves)
    is_set = np.arange(256) >> np.arange(8)[:, None] & 1
    return np.asarray((1 << moves.reshape(4, 8)) @ is_set, np.uint32)
