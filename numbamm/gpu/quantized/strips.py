"""Reading panels in a kernel. A strip is one block of a few neighbouring rows, held by a thread."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._integers import ceildiv
from ...formats.blocks import Reader
from ...formats.layout import Layout
from ...formats.panels import offset_in_block, panel_block_bytes
from .. import simt
from ..simt import Pointer, Value

QUAD = 4  # rows whose words fill one 128-bit load
_PART = 64  # columns of a quad that a thread has registers for
_FETCHED = 64  # bytes that one prefetch brings


def block_at(layout: Layout, panels: Pointer, panel: Value, blocks: Value, block: Value) -> Pointer:
    place = panel.to(np.int64) * blocks.to(np.int64) + block.to(np.int64)
    return panels.read_only() + place * panel_block_bytes(layout)


def parts_in(layout: Layout) -> int:
    """A long block is cut into parts, which different warps may take."""
    return ceildiv(layout.block_size, _PART)


def groups_of_part(layout: Layout, part: Value) -> Iterator[list[int]]:
    """Use as a `for` loop: the body is emitted for each part's groups, and this part's runs."""
    count = parts_in(layout)
    size = max(layout.groups // count, 1)
    for which in simt.cases(part, range(count)) if count > 1 else [0]:
        yield layout.group_order[which * size : (which + 1) * size]


def words_of(layout: Layout, group: int) -> range:
    """The indices of a group's words of four codes."""
    count = layout.group_size // 4
    return range(group * count, (group + 1) * count)


def prefetch(layout: Layout, block: Pointer, share: Value, shares: int) -> None:
    """Ask for one of `shares` shares of a panel's block, into the second-level cache."""
    size = panel_block_bytes(layout)
    for first in range(0, size, shares * _FETCHED):
        line = block + simt.minimum(share * _FETCHED + first, size - 1)
        simt.ptx_effect("prefetch.global.L2 [$0];", line.address)


def pick(table: NDArray[np.uint8], word: Value) -> Value:
    """For each byte of a word, the entry of a table of up to 16 that its low nibble picks."""
    entries = np.resize(table, 16).view("<u4").tolist()
    threes = word & 0x07070707
    selector = simt.prmt(threes | threes >> 4, 0, 0x20)
    low = simt.prmt(entries[0], entries[1], selector)
    if entries[:2] == entries[2:]:
        return low
    is_high = simt.prmt(word << 4, 0, 0xBA98)
    high = simt.prmt(entries[2], entries[3], selector)
    return simt.lop3(lambda mask, yes, no: mask & yes | ~mask & no, is_high, high, low)


def read_strip(layout: Layout, block: Pointer, first_row: Value, rows: int = QUAD) -> list["Row"]:
    """Rows that share their loads. Use them only within the branch that first reads them."""
    loaded: dict[tuple[str, int], list[Value]] = {}

    def load(field: str, index: int) -> list[Value]:
        if (field, index) not in loaded:
            start = block + offset_in_block(layout, field, index)
            loaded[field, index] = [*(start.cast(layout.fields[field].base) + first_row).load(rows)]
        return loaded[field, index]

    return [Row(layout, load, place) for place in range(rows)]


class Row:
    """One block of one row: the `Block` that a layout's readers take."""

    def __init__(self, layout: Layout, load: Callable[[str, int], list[Value]], place: int) -> None:
        self._layout, self._load, self._place = layout, load, place
        self._known: dict[tuple[Reader, int], Any] = {}

    def word(self, field: str, index: int = 0) -> Value:
        return self._load(field, index)[self._place].to(np.uint32)

    def number(self, field: str) -> Value:
        return self._load(field, 0)[self._place]

    def take(self, table: NDArray[Any], indices: Value) -> Value:
        return simt.table(table)[indices]

    def entry(
        self, table: NDArray[np.uint32], field: str, index: int, high: Reader | None
    ) -> Value:
        word, byte = divmod(index, 4)
        place = self.word(field, word) >> 8 * byte & 255
        if high:
            place |= (self.once(high, word) >> 8 * byte & 255) << 8
        return self.take(table, place)

    def pick(self, table: NDArray[np.uint8], word: Value) -> Value:
        return pick(table, word)

    def half(self, word: Value) -> Value:
        return simt.widen(word)

    def once(self, reader: Reader, index: int) -> Any:
        if (reader, index) not in self._known:
            self._known[reader, index] = reader(self, index)
        return self._known[reader, index]

    def where(self, condition: Value, yes: Any, no: Any) -> Value:
        return simt.where(condition, yes, no)

    def scale(self, group: int, unit: Value | float = 1.0) -> Value:
        """`unit` times what multiplies a group's values."""
        layout = self._layout
        scale: Value = layout.d(self) * unit if layout.d else simt.as_value(unit, np.float32)
        if layout.scales:
            scale *= self._byte(layout.scales, group, layout.scale_range[0])
        if layout.float_scale:
            scale *= layout.float_scale(self, group)
        return scale

    def offset(self, group: int, unit: Value | float = 1.0) -> Value:
        """`unit` times what is then added to them, in a format that has a `dmin`."""
        layout = self._layout
        assert layout.dmin
        offset: Value = layout.dmin(self) * -unit
        return offset * self._byte(layout.minimums, group, 0) if layout.minimums else offset

    def _byte(self, reader: Reader, group: int, start: int) -> Value:
        """A byte put in the mantissa of 2**23 is a float, at eight times a conversion's rate."""
        bits = simt.prmt(self.once(reader, group // 4), 0x4B000000, 0x7440 + group % 4)
        return bits.view(np.float32) + (start - 2**23)
