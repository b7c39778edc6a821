"""Quantized weights as devices take them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._integers import round_up
from .._memory import CACHE_LINE, aligned_bytes
from .panels import PANEL_ROWS, PanelRows, empty_panels
from .storage import Storage, panel_range

_ARENA_BYTES = 256 << 20  # what is left unused takes no memory


class Quantized(NamedTuple):
    """`rows` by `columns` weights, from `first_row` of a `Storage` or of a device's own kind."""

    storage: Any
    first_row: int
    rows: int
    columns: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    def part(self, first: int, rows: int) -> "Quantized":
        return Quantized(self.storage, self.first_row + first, rows, self.columns)

    def panel_rows(self) -> PanelRows:
        """As the CPU's kernels read it, with columns in `storage.order`. First use repacks it."""
        storage, first_row, rows, columns = self
        panels = storage.panels(first_row, rows)
        return PanelRows(storage.layout, panels, first_row % PANEL_ROWS, rows, columns)


class Arena:
    """A model's panels, side by side in large arrays, which get huge pages and so read faster."""

    def __init__(self) -> None:
        self._free = aligned_bytes(0)

    def join(self, parts: Sequence[Quantized]) -> Quantized:
        """A copy of the parts' rows as one matrix. Each `can_follow` the one before."""
        first, like = parts[0], parts[0].storage
        counts = [stop - start for start, stop in (panel_range(p.first_row, p.rows) for p in parts)]
        record, blocks = empty_panels(like.layout, 0, 0).dtype, like.layout.blocks_in(first.columns)
        room = self._take(sum(counts) * blocks * record.itemsize)
        panels = room.view(record).reshape(sum(counts), blocks)
        for part, place in zip(
            parts, np.split(panels, np.cumsum(counts[:-1], dtype=int)), strict=True
        ):
            part.storage.copy_panels(part.first_row, part.rows, place)
        storage = Storage(like.layout, panels, like.group_size, like.order)
        rows = sum(part.rows for part in parts)
        return Quantized(storage, first.first_row % PANEL_ROWS, rows, first.columns)

    def _take(self, nbytes: int) -> NDArray[np.uint8]:
        step = round_up(nbytes, CACHE_LINE)
        if step > len(self._free):
            self._free = aligned_bytes(max(step, _ARENA_BYTES))
        room, self._free = self._free[:nbytes], self._free[step:]
        return room


def can_follow(before: Quantized, after: Quantized) -> bool:
    """Whether the panels of one, and then those of the other, make a matrix of both."""
    a, b = before.storage, after.storage
    meet = (before.first_row + before.rows) % PANEL_ROWS == after.first_row % PANEL_ROWS == 0
    return meet and a.layout is b.layout and np.array_equal(a.order, b.order)
