"""Grouping the rows of a product into tiles that each meet one expert, without asking the host."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from . import simt
from .context import Context
from .kernel import Program, kernel
from .selection.scans import block_scan
from .simt import Int32, Int32s, Int64s, Pointer, Value
from .tensor import Tensor

NOTHING = -1  # in the place of a slot or an expert
_THREADS = 256


def tile_size_for(rows: int, sizes: Collection[int]) -> int:
    """The smallest that holds the rows, or else the largest."""
    return min((size for size in sizes if size >= rows), default=max(sizes))


class Routing(NamedTuple):
    """A slot is a row of the result. `share` neighbouring slots have the same row of x."""

    indices: Tensor  # int64: each slot's expert
    experts: int
    share: int
    rows_per_expert: int  # on average, for those in use

    def tiles(self, context: Context, size: int) -> tuple[Tensor, int]:
        """The table that `Tile` reads, and how many tiles it has."""
        slots = self.indices.size
        if size == 1:
            return self.indices, slots
        table = context.scratch((slots // size + self.experts, 1 + size), np.int32)
        context.launch(_group_slots(), self.experts, self.indices, table, slots, size)
        return table, len(table)


class Tile(NamedTuple):
    """In a kernel: `routes` has, for each tile, an expert and then `size` slots.

    If it is null there is one expert, and the slots count up to `slots`. They count up too in tiles
    of one row, whose table is just the int64 indices.
    """

    routes: Pointer
    number: Value
    size: int
    slots: Value

    def expert(self) -> Value:
        """Reading it again is cheaper than keeping a register for it through a kernel's loop."""
        return self._route(0).load_if(~self.routes.is_null())

    def slot(self, place: Value | int) -> Value:
        counted = self.number * self.size + place
        slot = simt.Var(simt.where(counted < self.slots, counted, NOTHING))
        if self.size > 1:
            with simt.when(~self.routes.is_null()):
                slot.value = self._route(1 + place).load()
        return slot.value

    def _route(self, place: Value | int) -> Pointer:
        return self.routes + self.number.to(np.int64) * (1 + self.size) + place


class Tiles(NamedTuple):
    """In a kernel: the tiles of one launch, from number `first`."""

    routes: Int32s
    first: Int32
    slots: Int32

    def open(self, index: Value, size: int) -> Tile:
        """The block's tile. The block ends here if that is empty."""
        tile = Tile(self.routes, self.first + index, size, self.slots)
        simt.return_if(tile.expert() == NOTHING)
        return tile


@kernel({(): "SHFL"})
def _group_slots() -> Program:
    """A block lists one expert's slots, in order, in the rows of the table that `Tile` reads.

    Expert `e`, with `n` slots before it, starts at tile `n // size + e`. That leaves each expert
    room enough, and no block has to wait for another.
    """

    def body(indices: Int64s, table: Int32s, slots: Int32, size: Int32) -> None:
        expert, thread = simt.block_index(), simt.thread_index()
        counts = simt.Var(simt.constant(0, np.int32, 2))
        for slot in simt.loop(slots, start=thread, step=_THREADS):
            index = indices[slot].to(np.int32)
            counts.value += simt.vector([(index < expert).to("i4"), (index == expert).to("i4")])
        before, own = simt.block_reduce(counts.value)
        first = table + (before // size + expert).to(np.int64) * (1 + size).to(np.int64)

        def cell(place: Value) -> Pointer:
            return first + place + place // size + 1

        tiles = (before + own) // size - before // size + 1
        for tile in simt.loop(tiles, start=thread, step=_THREADS):
            first[tile * (1 + size)] = simt.where(tile * size < own, expert, NOTHING)
        for place in simt.loop(tiles * size, start=own + thread, step=_THREADS):
            cell(place)[0] = NOTHING
        listed = simt.Var(simt.constant(0, np.int32))
        for start in simt.loop(slots, step=_THREADS):
            slot = start + thread
            is_own = (indices + slot).load_if(slot < slots, otherwise=NOTHING).to("i4") == expert
            earlier, total = block_scan(is_own.to(np.int32), _THREADS)
            with simt.when(is_own):
                cell(listed.value + earlier)[0] = slot
            listed.value += total
            simt.barrier()

    return Program(body, _THREADS)
