"""What the product kernels share: who does which part of the work, and how it is finished.

A block of threads takes one tile, which is a few rows of x that meet the same matrix. Its warps
form teams. A team has its own rows of weights, and its members divide K among them.
"""

from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

import numpy as np

from ..._arrays import FLOAT16
from ..._integers import ceildiv
from ...formats.layout import Layout
from ...formats.panels import PANEL_ROWS
from .. import simt
from ..context import Context
from ..kernel import Program, kernel
from ..routing import NOTHING, Tile
from ..simt import Bytes, Elements, Int32, Pointer, Value, WideElements, WideNumber
from ..simt.powers import divide
from ..tensor import Tensor
from .strips import block_at

_THREADS = 256


class Teams(NamedTuple):
    """Teams of `2 ** shift` warps, each with `rows` of the `width` that start at `first_row`."""

    warps: int
    shift: Value
    rows: int
    first_row: Value
    width: Value

    @property
    def size(self) -> Value:
        return simt.constant(1, np.int32) << self.shift

    @property
    def per_block(self) -> Value:
        return simt.constant(self.warps, np.int32) >> self.shift

    def member(self) -> Value:
        return simt.warp_index() & self.size - 1

    def top(self, team: Value) -> Value:
        """A team's first row. Teams start with the panel that holds the matrix's first row."""
        earlier = simt.block_index() * self.per_block + team
        return (self.first_row & -PANEL_ROWS) + earlier * self.rows

    def panel(self, row: Value | int = 0) -> Value:
        """The panel of a row of this warp's. Past the end it is the last one, to no effect."""
        mine = self.top(simt.warp_index() >> self.shift) + row
        return simt.minimum(mine, self.first_row + self.width - 1) >> PANEL_ROWS.bit_length() - 1


class Matrix(NamedTuple):
    """Each expert has `width` rows of `blocks` blocks, and the first starts at `first_row`."""

    panels: Bytes
    first_row: Int32
    width: Int32
    blocks: Int32
    team_shift: Int32

    def teams(self, warps: int, rows: int, expert: Value) -> Teams:
        return Teams(warps, self.team_shift, rows, self.first_row + expert * self.width, self.width)

    def block(self, layout: Layout, panel: Value, block: Value) -> Pointer:
        return block_at(layout, self.panels, panel, self.blocks, block)


class Results(NamedTuple):
    """`out = scale * product + bias`, plus what was there if `add` isn't 0."""

    out: Elements
    bias: WideElements
    scale: WideNumber
    add: Int32

    def write(
        self, product: Value, expert: Value, slot: Value, column: Value, width: Value
    ) -> None:
        value = simt.Var(product * self.scale)
        with simt.when(~self.bias.is_null()):
            value.value += self.bias[expert * width + column]
        place = self.out + slot.to(np.int64) * width.to(np.int64) + column
        with simt.when(self.add != 0):
            value.value += place.load()
        place.store(value.value)


class Total(NamedTuple):
    value: Value
    place: Value  # in the tile
    slot: Value
    column: Value  # of the result


def totals(tile: Tile, teams: Teams, sums: Pointer, pitch: int) -> Iterator[Total]:
    """Use as a `for` loop, over the sums of what each warp left in (warps, tile size, pitch)."""
    simt.barrier()
    cells = teams.per_block * (tile.size * teams.rows)
    for cell in simt.loop(cells, start=simt.thread_index(), step=teams.warps * simt.WARP):
        line, lane = divide(cell, teams.rows)
        team, place = divide(line, tile.size)
        row, slot = teams.top(team) + lane, tile.slot(place)
        inside = (row >= teams.first_row) & (row - teams.first_row < teams.width)
        with simt.when(inside & (slot != NOTHING)):
            first = sums + ((team << teams.shift) * tile.size + place) * pitch + lane
            total = simt.Var(first.load())
            for member in simt.loop(teams.size, start=1):
                total.value += first[member * (tile.size * pitch)]
            yield Total(total.value, place, slot, row - teams.first_row)


def add_splits(context: Context, sums: Tensor, out: Tensor, *epilogue: Any) -> None:
    """Finish contiguous sums of shape (splits, slots, width), in `out`'s register dtype."""
    splits, slots, width = sums.shape
    blocks = slots * ceildiv(width, _THREADS)
    context.launch(_add_splits(out.dtype), blocks, sums, out, *epilogue, splits, slots, width)


@kernel({(FLOAT16,): ""})
def _add_splits(dtype: np.dtype[Any]) -> Program:
    """A thread adds up one element's splits, always in one order, and writes the result."""
    wide = simt.register_dtype(dtype)

    def body(
        sums: Annotated[Pointer, wide],
        results: Annotated[Results, dtype],
        splits: Int32,
        slots: Int32,
        width: Int32,
    ) -> None:
        slot = simt.block_index() % slots
        column = simt.block_index() // slots * _THREADS + simt.thread_index()
        simt.return_if(column >= width)
        total = simt.Var(simt.constant(0, wide))
        for split in simt.loop(splits):
            line = (split * slots + slot).to(np.int64)
            total.value += (sums.read_only() + line * width.to(np.int64))[column]
        results.write(total.value, simt.constant(0, np.int32), slot, column, width)

    return Program(body, _THREADS)
