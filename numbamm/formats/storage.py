"""The bytes of a quantized tensor, held once."""

import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._integers import ceildiv
from .layout import Layout
from .mapped import can_read_later, check_unchanged, release_pages
from .panels import PANEL_ROWS, empty_panels, pack, unpack

Rows: TypeAlias = slice | NDArray[np.intp]

_STEP_BYTES = 1 << 20  # repacking goes in steps that fit the cache and bound its temporaries
_repacking = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_repacking.acquire,
        after_in_parent=_repacking.release,
        after_in_child=_repacking.release,
    )


class RowSource(NamedTuple):
    """Rows that are not yet in panels."""

    rows: int
    blocks: int  # in a row
    read: Callable[[Rows], NDArray[np.uint8]]  # as bytes of shape (rows, bytes per row)
    # What it reads from: arrays whose first axis advances with the rows, and any others.
    in_order: tuple[NDArray[Any], ...]
    scattered: tuple[NDArray[Any], ...] = ()

    def check(self) -> None:
        """Raise FormatError if a file that the rows lie in has been overwritten."""
        for array in *self.in_order, *self.scattered:
            check_unchanged(array)

    def release(self, first: int, stop: int, *, scattered: bool = False) -> None:
        """Give back the mapped pages of some rows."""
        for array in self.in_order:
            rows = max(self.rows, 1)
            release_pages(array[first * len(array) // rows : ceildiv(stop * len(array), rows)])
        for array in self.scattered if scattered else ():
            release_pages(array)


class Storage:
    """All rows of a tensor, its leading axes flattened.

    Rows in a read-only file map stay there until they are first used. They are then repacked
    into panels, and their mapped pages are given back. Any other rows are repacked at once,
    which is also the copy that makes the tensor immutable.
    """

    def __init__(
        self,
        layout: Layout,
        content: NDArray[np.void] | RowSource,
        group_size: int | None = None,
        order: NDArray[np.intp] | None = None,
    ) -> None:
        self.layout = layout
        self.group_size = group_size or layout.scale_span  # the maker's, which blocks may cut up
        self.order = order  # if not None, stored column `i` is the tensor's column `order[i]`
        self._panels = None if isinstance(content, RowSource) else content
        self._source = source = content if isinstance(content, RowSource) else None
        waiting = ceildiv(source.rows, PANEL_ROWS) if source and source.blocks else 0
        self._is_packed = np.zeros(waiting, bool)

    @classmethod
    def from_blocks(
        cls,
        layout: Layout,
        data: NDArray[np.uint8],
        group_size: int | None = None,
        order: NDArray[np.intp] | None = None,
    ) -> "Storage":
        """Hold rows of blocks, given as uint8 (rows, bytes per row)."""
        blocks = data.shape[1] // layout.block_bytes
        source = RowSource(len(data), blocks, data.__getitem__, (data,))
        storage = cls(layout, source, group_size, order)
        if not can_read_later(data):
            storage.panels(0, len(data))
        return storage

    def take(self, rows: NDArray[np.intp]) -> "Storage":
        """A copy of some rows."""
        return self.from_blocks(self.layout, self.blocks(rows), self.group_size, self.order)

    def panels(self, first_row: int, rows: int) -> NDArray[np.void]:
        """The panels that hold these rows. The first may begin with earlier rows."""
        first, stop = first_row // PANEL_ROWS, ceildiv(first_row + rows, PANEL_ROWS)
        with _repacking:
            if self._source is not None:
                self._repack(self._source, first, stop)
        assert self._panels is not None
        return self._panels[first:stop]

    def blocks(self, rows: NDArray[np.intp]) -> NDArray[np.uint8]:
        """A copy of some rows as blocks. Nothing is repacked for it."""
        source = self._source
        if source is not None:
            source.check()
            return source.read(rows)
        assert self._panels is not None
        return unpack(self.layout, self._panels, rows)

    def _repack(self, source: RowSource, first: int, stop: int) -> None:
        if self._panels is None:
            self._panels = empty_panels(self.layout, source.rows, source.blocks)
        if not self._is_packed[first:stop].all():
            step = max(1, _STEP_BYTES // (PANEL_ROWS * source.blocks * self.layout.block_bytes))
            for start in range(first, stop, step):
                end = min(start + step, stop)
                if not self._is_packed[start:end].all():
                    rows = slice(start * PANEL_ROWS, min(end * PANEL_ROWS, source.rows))
                    source.check()
                    pack(self.layout, source.read(rows), self._panels[start:end])
                    source.check()
                    self._is_packed[start:end] = True
                    source.release(rows.start, rows.stop)
            # Reading one step maps its neighbours' pages again, so sweep the whole range too.
            source.release(first * PANEL_ROWS, stop * PANEL_ROWS, scattered=True)
        if self._is_packed.all():
            self._source = None
