"""Panels: the form in which weights are multiplied.

A panel holds the blocks of 16 rows in exactly their GGUF size. Each number or 32-bit word of a
block is followed by the same one of the other 15 rows, so a vector load gives one row to each
lane and no kernel sums across lanes. The words come in the order in which they are needed, which
lets the processor prefetch them. The form is the same on every processor.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._integers import ceildiv
from .._memory import aligned_bytes
from .blocks import Word, interleave
from .layout import Layout

PANEL_ROWS = 16
_PARTS = {1: "bytes", 2: "halves", 4: "words"}  # the parts of a panel's record, by element size


class PanelRows(NamedTuple):
    """A matrix of `rows` by `columns` weights that starts at row `skipped` of the first panel."""

    layout: Layout
    panels: NDArray[np.void]
    skipped: int
    rows: int
    columns: int


def panel_block_bytes(layout: Layout) -> int:
    return PANEL_ROWS * layout.block_bytes


def empty_panels(layout: Layout, rows: int, blocks: int) -> NDArray[np.void]:
    """Room for `rows` rows, as records of shape (panels, blocks)."""
    record, count = _panel_record(layout), ceildiv(rows, PANEL_ROWS)
    return aligned_bytes(count * blocks * record.itemsize).view(record).reshape(count, blocks)


def pack(layout: Layout, data: NDArray[np.uint8], panels: NDArray[np.void]) -> None:
    """Write GGUF rows (rows, bytes per row) into `panels`; spare rows become zeros."""
    if spare := -len(data) % PANEL_ROWS:
        data = np.concatenate([data, np.zeros((spare, data.shape[1]), np.uint8)])
    if layout.recoding:
        data = layout.recoding.apply(data)
    blocks = np.ascontiguousarray(data).view(layout.fields)
    blocks = blocks.reshape(len(panels), PANEL_ROWS, panels.shape[1])
    for name, (part, places) in _field_places(layout).items():
        values = blocks[name].view(panels.dtype[part].base)
        if name in layout.streams:
            values = interleave(values, layout.streams[name])
        panels[part][:, :, places] = np.moveaxis(values, 1, -1)


def unpack(layout: Layout, panels: NDArray[np.void], rows: NDArray[np.intp]) -> NDArray[np.uint8]:
    """The GGUF bytes of some rows."""
    blocks = np.empty((len(rows), panels.shape[1]), layout.fields)
    panel, lane = np.divmod(rows, PANEL_ROWS)
    gathered = {part: panels[part][panel, ..., lane] for part in _PARTS.values()}
    for name, (part, places) in _field_places(layout).items():
        values = gathered[part][:, :, places]
        if name in layout.streams:
            values = interleave(values, layout.streams[name], undo=True)
        blocks[name] = values.view(layout.fields[name].base)
    data = blocks.view(np.uint8)
    return layout.recoding.apply(data, undo=True) if layout.recoding else data


def offset_in_block(layout: Layout, field: str, index: int = 0) -> int:
    """Where the 16 rows' values of one element of a field start, in bytes."""
    part, places = _field_places(layout)[field]
    record: Any = _panel_record(layout).fields
    place = places[index] if isinstance(places, list) else places
    return int(record[part][1] + place * PANEL_ROWS * layout.fields[field].base.itemsize)


def _of_size(layout: Layout, size: int) -> list[Word]:
    return [word for word in layout.word_order if layout.fields[word[0]].base.itemsize == size]


@functools.cache
def _panel_record(layout: Layout) -> np.dtype[np.void]:
    return np.dtype(
        [
            (part, f"<u{size}", (len(_of_size(layout, size)), PANEL_ROWS))
            for size, part in _PARTS.items()
        ]
    )


@functools.cache
def _field_places(layout: Layout) -> dict[str, tuple[str, Any]]:
    """For each field of a block, the part of a panel's record that holds it, and the places."""
    found = {}
    for name in layout.fields.names or ():
        field = layout.fields[name]
        neighbours = _of_size(layout, field.base.itemsize)
        places = [neighbours.index((name, index)) for index in range(math.prod(field.shape))]
        found[name] = _PARTS[field.base.itemsize], places if field.shape else places[0]
    return found
