"""The bytes of a quantized tensor, held once."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._integers import ceildiv
from .layout import Layout
from .mapped import can_read_later, check_unchanged, release_pages
from .panels import PANEL_ROWS, empty_panels, pack, unpack
from .scaled import scaled

Rows: TypeAlias = slice | NDArray[np.intp]
Packer: TypeAlias = Callable[[Layout, NDArray[np.uint8], NDArray[np.void]], None]

# The most that is held twice, as mapped pages and as panels. It gives every thread some work.
_STEP_BYTES = 32 << 20
_COPIED_STEP_BYTES = 1 << 20  # where rows are converted first, so that they stay in the cache


class RowSource(NamedTuple):
    """Rows that are not yet in panels."""

    rows: int
    blocks: int  # in a row
    read: Callable[[Rows], NDArray[np.uint8]]  # as bytes of shape (rows, bytes per row)
    # What it reads from: arrays whose first axis advances with the rows, and any others.
    in_order: tuple[NDArray[Any], ...]
    scattered: tuple[NDArray[Any], ...] = ()
    is_view: bool = False  # whether `read` of a slice makes no copy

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

    There is no lock: threads that race to repack the same rows write the same bytes.
    """

    # Any function that does what `pack` does. The CPU's backend puts its kernel here.
    packer: ClassVar[Packer] = pack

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
        self._allocated = [] if isinstance(content, RowSource) else [content]  # the panels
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
        source = RowSource(len(data), blocks, data.__getitem__, (data,), is_view=True)
        storage = cls(layout, source, group_size, order)
        if not can_read_later(data):
            storage.panels(0, len(data))
        return storage

    @property
    def is_loaded(self) -> bool:
        """Whether all rows are in panels."""
        return self._source is None

    def take(self, rows: NDArray[np.intp]) -> "Storage":
        """A copy of some rows."""
        return self.from_blocks(self.layout, self.blocks(rows), self.group_size, self.order)

    def times(self, scale: NDArray[np.float32]) -> "Storage":
        """These rows, each times its scale. Those that wait in a file go on waiting there."""
        layout, numbers, waiting = scaled(self.layout), np.arange(len(scale)), self._source

        def read(rows: Rows) -> NDArray[np.uint8]:
            blocks = waiting.read(rows) if waiting else self.blocks(numbers[rows])
            return layout.attach(blocks, scale[rows])

        if waiting:
            return Storage(layout, waiting._replace(read=read, is_view=False))
        storage = Storage(layout, RowSource(len(scale), self.panels(0, 0).shape[1], read, ()))
        storage.panels(0, len(scale))
        return storage

    def panels(self, first_row: int, rows: int) -> NDArray[np.void]:
        """The panels that hold these rows. The first may begin with earlier rows."""
        (first, stop), source = panel_range(first_row, rows), self._source
        if source is not None:
            if not self._allocated:  # of racing threads, all use the first one's
                self._allocated.append(empty_panels(self.layout, source.rows, source.blocks))
            waiting = first + np.flatnonzero(~self._is_packed[first:stop])
            if len(waiting):
                start, end = int(waiting[0]), int(waiting[-1]) + 1
                self._repack(source, start, self._allocated[0][start:end])
                self._is_packed[start:end] = True
            if self._is_packed.all():
                self._source = None
        return self._allocated[0][first:stop]

    def copy_panels(self, first_row: int, rows: int, out: NDArray[np.void]) -> None:
        """`out[:] = self.panels(first_row, rows)`, with nothing repacked into a second place."""
        (first, stop), source = panel_range(first_row, rows), self._source
        if source is None or self._is_packed[first:stop].all():
            out.view(np.uint8)[:] = self.panels(first_row, rows).view(np.uint8)
        else:
            self._repack(source, first, out)

    def blocks(self, rows: NDArray[np.intp]) -> NDArray[np.uint8]:
        """A copy of some rows as blocks. Nothing is repacked for it."""
        source = self._source
        if source is not None:
            source.check()
            return source.read(rows)
        return unpack(self.layout, self._allocated[0], rows)

    def _repack(self, source: RowSource, first: int, out: NDArray[np.void]) -> None:
        """Fill `out` with the panels from number `first` on."""
        step_bytes = _STEP_BYTES if source.is_view else _COPIED_STEP_BYTES
        step, top = ceildiv(step_bytes, out[0].nbytes), first * PANEL_ROWS
        for start in range(0, len(out), step):
            panels, row = out[start : start + step], top + start * PANEL_ROWS
            rows = slice(row, min(row + len(panels) * PANEL_ROWS, source.rows))
            source.check()
            Storage.packer(self.layout, source.read(rows), panels)
            source.check()
            source.release(rows.start, rows.stop)
        # Reading one step maps its neighbours' pages again, so sweep the whole range too.
        source.release(top, top + len(out) * PANEL_ROWS, scattered=True)


def panel_range(first_row: int, rows: int) -> tuple[int, int]:
    """The first panel that holds any of these rows, and the one after the last."""
    return first_row // PANEL_ROWS, ceildiv(first_row + rows, PANEL_ROWS)
