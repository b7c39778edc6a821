"""The bytes of a quantized tensor, held once."""

import contextlib
import mmap
import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .layout import Layout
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

    def release(self, first: int, stop: int, *, scattered: bool = False) -> None:
        """Give back the mapped pages of some rows."""
        for array in self.in_order:
            rows = max(self.rows, 1)
            _release_pages(array[first * len(array) // rows : -(-stop * len(array) // rows)])
        for array in self.scattered if scattered else ():
            _release_pages(array)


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
        waiting = -(-source.rows // PANEL_ROWS) if source and source.blocks else 0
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
        if _read_only_map(data) is None:
            storage.panels(0, len(data))
        return storage

    def take(self, rows: NDArray[np.intp]) -> "Storage":
        """A copy of some rows."""
        return self.from_blocks(self.layout, self.blocks(rows), self.group_size, self.order)

    def panels(self, first_row: int, rows: int) -> NDArray[np.void]:
        """The panels that hold these rows. The first may begin with earlier rows."""
        first, stop = first_row // PANEL_ROWS, -(-(first_row + rows) // PANEL_ROWS)
        with _repacking:
            if self._source is not None:
                self._repack(self._source, first, stop)
        assert self._panels is not None
        return self._panels[first:stop]

    def blocks(self, rows: NDArray[np.intp]) -> NDArray[np.uint8]:
        """A copy of some rows as blocks. Nothing is repacked for it."""
        source = self._source
        if source is not None:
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
                    pack(self.layout, source.read(rows), self._panels[start:end])
                    self._is_packed[start:end] = True
                    source.release(rows.start, rows.stop)
            # Reading one step maps its neighbours' pages again, so sweep the whole range too.
            source.release(first * PANEL_ROWS, stop * PANEL_ROWS, scattered=True)
        if self._is_packed.all():
            self._source = None


def _read_only_map(array: NDArray[Any]) -> mmap.mmap | None:
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if not isinstance(owner, mmap.mmap):
        return None
    with memoryview(owner) as view:
        return owner if view.readonly else None


def _release_pages(array: NDArray[Any]) -> None:
    """Drop mapped pages from memory. The map is read-only, so the file still has their bytes."""
    mapping = _read_only_map(array)
    if mapping is None or not array.size or not hasattr(mmap, "MADV_DONTNEED"):
        return
    base = np.frombuffer(mapping, np.uint8).ctypes.data
    low, high = np.lib.array_utils.byte_bounds(array)
    start = (low - base) // mmap.PAGESIZE * mmap.PAGESIZE
    with contextlib.suppress(OSError):  # locked pages can't be dropped, and need not be
        mapping.madvise(mmap.MADV_DONTNEED, start, high - base - start)
