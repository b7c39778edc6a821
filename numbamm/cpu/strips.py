"""Reading weights in tiles. A strip is as many rows of a panel as a vector has 32-bit lanes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..formats.blocks import Reader
from ..formats.layout import Layout
from ..formats.panels import PANEL_ROWS, offset_in_block
from .simd import Pointer, Value, isa, shuffle, stack, where

LANES = isa.vector_bytes // 4
STRIPS = PANEL_ROWS // LANES
# Processors interleave the first halves of every 16 bytes in one step, and the rest in another.
_STAGED_ORDER = sorted(range(isa.vector_bytes), key=lambda byte: byte % 16 // 8)
_STAGED_AHEAD = 2  # words of indices, so that no look-up waits for its store
_WORDS_AT_ONCE = 4  # of indices, that share a pass over a table


class Strip:
    """One block of each of a strip's rows: the `Block` that a layout's readers take."""

    def __init__(self, layout: Layout, block: Pointer, index: Value | int) -> None:
        self.layout, self._block, self._first_row = layout, block, index * LANES
        self._known: dict[tuple[Reader, int], Any] = {}
        self._entries: dict[tuple[str, int], list[Value]] = {}
        self._staged: dict[tuple[str, int], Pointer] = {}

    def field(self, name: str, index: int = 0) -> Pointer:
        """Where the strip's values of one element of a field lie."""
        start = self._block + offset_in_block(self.layout, name, index)
        return start.cast(self.layout.fields[name].base) + self._first_row

    def word(self, field: str, index: int = 0) -> Value:
        return self.field(field, index).load(LANES).to(np.uint32)

    def number(self, field: str) -> Value:
        return self.field(field).load(LANES)

    def take(self, table: NDArray[Any], indices: Value) -> Value:
        return isa.take(table, indices)

    def entry(
        self, table: NDArray[np.uint32], field: str, index: int, high: Reader | None
    ) -> Value:
        word, byte = divmod(index, 4)
        if isa.permutes_bytes:
            run, place = divmod(index, 4 * _WORDS_AT_ONCE)
            if (field, run) not in self._entries:
                words = range(run * _WORDS_AT_ONCE, (run + 1) * _WORDS_AT_ONCE)
                low = [self.word(field, word) for word in words]
                above = [high(self, word) if high else low[0] & 0 for word in words]
                self._entries[field, run] = isa.look_up(table, low, above)
            return self._entries[field, run][place]
        places = range(byte, 4 * LANES, 4)
        if high is None:
            return isa.gather(table, self.field(field, word).cast(np.uint8), places)
        for coming in range(self.layout.fields[field].shape[0])[word : word + 1 + _STAGED_AHEAD]:
            if (field, coming) not in self._staged:
                self._staged[field, coming] = _stage(self.word(field, coming), high(self, coming))
        return isa.gather(table, self._staged[field, word], [*map(_STAGED_ORDER.index, places)])

    def pick(self, table: NDArray[np.uint8], word: Value) -> Value:
        return isa.pick(table, word.view(np.uint8)).view(np.uint32)

    def half(self, word: Value) -> Value:
        return isa.half_to_float(word.to(np.uint16))

    def once(self, reader: Reader, index: int) -> Any:
        if (reader, index) not in self._known:
            self._known[reader, index] = reader(self, index)
        return self._known[reader, index]

    def where(self, condition: Value, yes: Any, no: Any) -> Value:
        return where(condition, yes, no)


def _stage(low: Value, high: Value) -> Pointer:
    """Pair two vectors' bytes as uint16 in memory, from where single ones are cheapest to read."""
    pairs = [byte + second for byte in _STAGED_ORDER for second in (0, isa.vector_bytes)]
    room = stack(np.uint16, isa.vector_bytes)
    room.store(shuffle(low.view(np.uint8), high.view(np.uint8), pairs).view(np.uint16))
    return room
