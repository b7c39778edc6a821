"""The bytes of a quantized tensor, held once."""

import contextlib
import mmap
import os
import threading

import numpy as np
from numpy.typing import NDArray

from .layout import Layout
from .panels import PANEL_ROWS, empty_panels, pack, unpack

_STEP_BYTES = 1 << 20  # repacking goes in steps that fit the cache and bound its temporaries
_repacking = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_repacking.acquire,
        after_in_parent=_repacking.release,
        after_in_child=_repacking.release,
    )


class Storage:
    """All rows of a tensor, its leading axes flattened.

    Rows in a read-only file map stay there until they are first used. They are then repacked
    into panels, and their mapped pages are given back. Any other rows are repacked at once,
    which is also the copy that makes the tensor immutable.
    """

    def __init__(self, layout: Layout, panels: NDArray[np.void] | None) -> None:
        self.layout = layout
        self._panels = panels
        self._source: NDArray[np.uint8] | None = None
        self._is_packed = np.ones(0, bool)

    @classmethod
    def from_blocks(cls, layout: Layout, data: NDArray[np.uint8]) -> "Storage":
        """Hold GGUF rows, given as uint8 (rows, bytes per row)."""
        storage = cls(layout, None)
        storage._source = data
        storage._is_packed = np.zeros(-(-len(data) // PANEL_ROWS) if data.size else 0, bool)
        if _read_only_map(data) is None:
            storage.panels(0, len(data))
        return storage

    def panels(self, first_row: int, rows: int) -> NDArray[np.void]:
        """The panels that hold these rows. The first may begin with earlier rows."""
        first, stop = first_row // PANEL_ROWS, -(-(first_row + rows) // PANEL_ROWS)
        with _repacking:
            if self._source is not None:
                self._repack(self._source, first, stop)
        assert self._panels is not None
        return self._panels[first:stop]

    def blocks(self, rows: NDArray[np.intp]) -> NDArray[np.uint8]:
        """A copy of some rows as GGUF bytes. Nothing is repacked for it."""
        source = self._source
        if source is not None:
            return source[rows]
        assert self._panels is not None
        return unpack(self.layout, self._panels, rows)

    def _repack(self, source: NDArray[np.uint8], first: int, stop: int) -> None:
        if self._panels is None:
            blocks = source.shape[1] // self.layout.block_bytes
            self._panels = empty_panels(self.layout, len(source), blocks)
        step = max(1, _STEP_BYTES // max(1, PANEL_ROWS * source.shape[1]))
        for start in range(first, min(stop, len(self._is_packed)), step):
            end = min(start + step, stop)
            if not self._is_packed[start:end].all():
                rows = source[start * PANEL_ROWS : end * PANEL_ROWS]
                pack(self.layout, rows, self._panels[start:end])
                self._is_packed[start:end] = True
                _release_pages(rows)
        # Reading one step maps its neighbours' pages again, so sweep the whole range too.
        _release_pages(source[first * PANEL_ROWS : stop * PANEL_ROWS])
        if self._is_packed.all():
            self._source = None


def _read_only_map(array: NDArray[np.uint8]) -> mmap.mmap | None:
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if not isinstance(owner, mmap.mmap):
        return None
    with memoryview(owner) as view:
        return owner if view.readonly else None


def _release_pages(array: NDArray[np.uint8]) -> None:
    """Drop mapped pages from memory. The map is read-only, so the file still has their bytes."""
    mapping = _read_only_map(array)
    if mapping is None or not array.size or not hasattr(mmap, "MADV_DONTNEED"):
        return
    base = np.frombuffer(mapping, np.uint8).ctypes.data
    low, high = np.lib.array_utils.byte_bounds(array)
    start = (low - base) // mmap.PAGESIZE * mmap.PAGESIZE
    with contextlib.suppress(OSError):  # locked pages can't be dropped, and need not be
        mapping.madvise(mmap.MADV_DONTNEED, start, high - base - start)
