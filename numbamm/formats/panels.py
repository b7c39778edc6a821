"""Panels: the form in which weights are multiplied.

A panel holds the blocks of 16 rows in exactly their GGUF size. Each float16 or 32-bit word of a
block is followed by the same one of the other 15 rows, so a vector load gives one row to each
lane and no kernel sums across lanes. The words come in the order in which they are needed, which
lets the processor prefetch them. The form is the same on every processor.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .layout import Layout

PANEL_ROWS = 16
_CACHE_LINE = 64


class PanelRows(NamedTuple):
    """A matrix of `rows` by `columns` weights that starts at row `skipped` of the first panel."""

    layout: Layout
    panels: NDArray[np.void]
    skipped: int
    rows: int
    columns: int


def aligned_bytes(count: int) -> NDArray[np.uint8]:
    """Uninitialised bytes that start on a cache line."""
    raw = np.empty(count + _CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % _CACHE_LINE
    return raw[start : start + count]


def empty_panels(layout: Layout, rows: int, blocks: int) -> NDArray[np.void]:
    """Room for `rows` rows, as records of shape (panels, blocks)."""
    record, count = _panel_record(layout), -(-rows // PANEL_ROWS)
    return aligned_bytes(count * blocks * record.itemsize).view(record).reshape(count, blocks)


def pack(layout: Layout, data: NDArray[np.uint8], panels: NDArray[np.void]) -> None:
    """Write GGUF rows (rows, bytes per row) into `panels`; spare rows become zeros."""
    if spare := -len(data) % PANEL_ROWS:
        data = np.concatenate([data, np.zeros((spare, data.shape[1]), np.uint8)])
    blocks = np.ascontiguousarray(data).view(layout.fields)
    blocks = blocks.reshape(len(panels), PANEL_ROWS, panels.shape[1])
    for name, (home, places) in _homes(layout).items():
        panels[home][:, :, places] = np.moveaxis(blocks[name], 1, -1)


def unpack(layout: Layout, panels: NDArray[np.void], rows: NDArray[np.intp]) -> NDArray[np.uint8]:
    """The GGUF bytes of some rows."""
    blocks = np.empty((len(rows), panels.shape[1]), layout.fields)
    panel, lane = np.divmod(rows, PANEL_ROWS)
    gathered = {home: panels[home][panel, ..., lane] for home in ("halves", "words")}
    for name, (home, places) in _homes(layout).items():
        blocks[name] = gathered[home][:, :, places]
    return blocks.view(np.uint8)


def offset_in_block(layout: Layout, field: str, index: int = 0) -> int:
    """Where the 16 values of a float16 field, or of one word of another, start. In bytes."""
    halves = _half_fields(layout)
    if field in halves:
        return 2 * PANEL_ROWS * halves.index(field)
    return PANEL_ROWS * (2 * len(halves) + 4 * layout.word_order.index((field, index)))


def _half_fields(layout: Layout) -> list[str]:
    return [name for name in layout.fields.names or () if layout.fields[name] == np.float16]


@functools.cache
def _panel_record(layout: Layout) -> np.dtype[np.void]:
    halves, words = (len(_half_fields(layout)), PANEL_ROWS), (len(layout.word_order), PANEL_ROWS)
    return np.dtype([("halves", "<f2", halves), ("words", "<u4", words)])


@functools.cache
def _homes(layout: Layout) -> dict[str, tuple[str, Any]]:
    """For each field of a GGUF block, the part of a panel's record that holds it, and where."""
    homes: dict[str, tuple[str, Any]] = {}
    for name in layout.fields.names or ():
        if shape := layout.fields[name].shape:
            homes[name] = "words", [layout.word_order.index((name, i)) for i in range(shape[0])]
        else:
            homes[name] = "halves", _half_fields(layout).index(name)
    return homes
