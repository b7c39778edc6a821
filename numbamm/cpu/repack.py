"""Repacking a file's rows into panels, at about the speed of a copy.

`panels.pack` defines the result. It only moves a row's bits and combines them with `^`, so showing
it one bit at a time reveals all that it does. That becomes a table of rotations and masks, which
one kernel runs for every format, on 16 rows at once.
"""

import functools
from typing import Annotated

import numpy as np
from numba import njit
from numpy.typing import NDArray

from .._integers import ceildiv
from ..formats.layout import Layout
from ..formats.panels import PANEL_ROWS, empty_panels, offset_in_block, pack
from .kernel import Task, kernel
from .simd import (
    Bytes,
    Pointer,
    Value,
    Var,
    cases,
    concatenate,
    constant,
    intrinsic,
    loop,
    shuffle,
    tile,
)

Words = Annotated[Pointer, np.uint32]

_CHUNK_BYTES = 16  # of each row, which are transposed together
_TASK_BYTES = 2 << 20  # a huge page: threads that first touch the same one would each clear one
_AHEAD_BYTES = 2048  # how far the panels are prefetched


def pack_rows(layout: Layout, data: NDArray[np.uint8], panels: NDArray[np.void]) -> None:
    """`panels.pack`, on all threads. `panels` is contiguous."""
    if not panels.size:
        return
    count, blocks = panels.shape
    rows, panel_bytes = np.ascontiguousarray(data).reshape(-1), panels[0].nbytes
    if data.shape[1] != blocks * layout.block_bytes or ceildiv(len(data), PANEL_ROWS) != count:
        raise ValueError(f"{layout} rows of shape {data.shape} don't fill panels {panels.shape}")
    # The kernel reads whole panels and whole chunks, so the last rows come from a padded copy.
    in_place = max(rows.size - _CHUNK_BYTES, 0) // panel_bytes
    last = np.zeros((count - in_place) * panel_bytes + _CHUNK_BYTES, np.uint8)
    last[: rows.size - in_place * panel_bytes] = rows[in_place * panel_bytes :]
    step = ceildiv(_TASK_BYTES, panel_bytes)
    sizes = layout.block_bytes, blocks, in_place, count, step
    _repack().run(ceildiv(count, step), rows, last, _moves(layout), panels, *sizes)


@functools.cache
def _moves(layout: Layout) -> NDArray[np.uint32]:
    """The number of elements in a block, and for each: its offset, size, term count and terms.

    A term is (word, rotation, mask), and stands for that word of the row's block, rotated left
    and masked. An element is the `^` of its terms.
    """
    bits = 8 * layout.block_bytes
    probes = np.packbits(np.eye(bits, dtype=bool), axis=1, bitorder="little")
    packed = empty_panels(layout, bits, 1)
    pack(layout, probes, packed)
    table = [len(layout.word_order)]
    for field, index in layout.word_order:
        offset, size = offset_in_block(layout, field, index), layout.fields[field].base.itemsize
        lanes = packed.view(np.uint8)[:, offset : offset + PANEL_ROWS * size]
        effects = lanes.view(f"<u{size}").reshape(-1)  # of each bit of the row on this element
        masks: dict[tuple[int, int], int] = {}
        for source in np.flatnonzero(effects).tolist():
            effect = int(effects[source])
            while lowest := effect & -effect:
                term = source // 32, (lowest.bit_length() - 1 - source) % 32
                masks[term] = masks.get(term, 0) | lowest
                effect ^= lowest
        table += offset, size, len(masks)
        table += [number for term, mask in masks.items() for number in (*term, mask)]
    return np.array(table, np.uint32)


@tile
def _transpose_block(block: Pointer, row_bytes: Value, block_bytes: Value, words: Pointer) -> None:
    """A block of each of 16 rows, to uint32 of shape (words in a block, 16)."""
    for start in loop(block_bytes, step=_CHUNK_BYTES):
        chunks = [(block + start + row * row_bytes).cast(np.uint32).load(4) for row in range(16)]
        a, b, c, d = (concatenate(chunks[row::4]) for row in range(4))
        # A transpose of 4 by 4 within each 128 bits, which every processor does cheaply.
        ab, cd = _interleave(a, b, 1), _interleave(c, d, 1)
        for word, vector in enumerate(_interleave(ab[0], cd[0], 2) + _interleave(ab[1], cd[1], 2)):
            (words + (start // 4 + word) * PANEL_ROWS).store(vector)


def _interleave(a: Value, b: Value, run: int) -> list[Value]:
    """Runs from each vector in turn: first of the low half of each four lanes, then the high."""
    low = [0, a.lanes, 1, a.lanes + 1] if run == 1 else [0, 1, a.lanes, a.lanes + 1]
    return [
        shuffle(a, b, [first + lane for first in range(half, a.lanes, 4) for lane in low])
        for half in (0, 2)
    ]


@tile
def _move_bits(words: Pointer, moves: Pointer, out: Pointer, ahead: Pointer) -> None:
    """Run the table of `_moves` on a transposed block, and prefetch as many bytes from `ahead`."""
    place = Var(constant(1, np.intp))
    for _ in loop(moves[0].to(np.intp)):
        entry = moves + place.value
        offset, size, numbers = entry[0], entry[1], 3 * entry[2].to(np.intp)
        (ahead + offset).prefetch(2)
        (out + offset + _AHEAD_BYTES).prefetch()
        element = Var(constant(0, np.uint32, PANEL_ROWS))
        for first in loop(numbers, step=3):
            term = entry + 3 + first
            word = (words + term[0].to(np.intp) * PANEL_ROWS).load(PANEL_ROWS)
            element.value ^= intrinsic("fshl", word, word, term[1].splat(PANEL_ROWS)) & term[2]
        for nbytes in cases(size, (4, 2, 1)):
            (out + offset).cast(f"u{nbytes}").store(element.value)
        place.value += 3 + numbers


@kernel
def _repack() -> Task:
    """Rows of `blocks` blocks to `count` panels. Those from panel `in_place` on are in `last`."""

    @njit
    def task(
        index: int,
        words: Words,
        rows: Bytes,
        last: Bytes,
        moves: Words,
        panels: Bytes,
        block_bytes: int,
        blocks: int,
        in_place: int,
        count: int,
        step: int,
    ) -> None:
        row_bytes, packed_bytes = blocks * block_bytes, PANEL_ROWS * block_bytes
        panel_bytes = PANEL_ROWS * row_bytes
        for panel in range(index * step, min((index + 1) * step, count)):
            source = rows + panel * panel_bytes
            if panel >= in_place:
                source = last + (panel - in_place) * panel_bytes
            for block in range(blocks):
                _transpose_block(source + block * block_bytes, row_bytes, block_bytes, words)
                # Sixteen short rows defeat the processor's prefetcher, so fetch the next in order.
                ahead = source + panel_bytes + block * packed_bytes
                _move_bits(words, moves, panels + (panel * blocks + block) * packed_bytes, ahead)

    return task
