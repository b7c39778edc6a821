"""What the product kernels share: who does which part of the work, and how it is finished.

A block of threads takes one tile, which is a few rows of x that meet the same matrix. Its warps
form teams. A team has its own rows of weights, and its members divide K among them.
"""

from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

import numpy as np

from ..._arrays import FLOAT16
from ..._integers import ceildiv
from ...formats.panels import PANEL_ROWS
from .. import simt
from ..context import Context
from ..kernel import Program, kernel
from ..routing import NOTHING, Tile
from ..simt import Float32, Floats, Int32, Pointer, Value
from ..simt.powers import divide
from ..tensor import Tensor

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


class Results(NamedTuple):
    """`out = scale * product + bias`, plus what was there if `add` isn't 0."""

    out: Pointer
    bias: Pointer
    scale: Value
    add: Value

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
    row: Value  # of the weights, with all experts' counted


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
            yield Total(total.value, place, slot, row)


def add_splits(context: Context, sums: Tensor, out: Tensor, *epilogue: Any) -> None:
    splits, slots, width = sums.shape
    grid = ceildiv(width, _THREADS), slots
    context.launch(_add_splits(out.dtype), grid, sums, out, *epilogue, splits, width)


@kernel({(FLOAT16,): ""})
def _add_splits(dtype: np.dtype[Any]) -> Program:
    """Add up float32 sums of shape (splits, slots, width), always in one order, and finish them."""

    def body(
        sums: Floats,
        out: Annotated[Pointer, dtype],
        bias: Floats,
        scale: Float32,
        add: Int32,
        splits: Int32,
        width: Int32,
    ) -> None:
        slot, column = simt.block_index(1), simt.block_index() * _THREADS + simt.thread_index()
        simt.return_if(column >= width)
        total = simt.Var(simt.constant(0, np.float32))
        for split in simt.loop(splits):
            line = (split * simt.block_count(1) + slot).to(np.int64)
            total.value += (sums.read_only() + line * width.to(np.int64))[column]
        expert = simt.constant(0, np.int32)
        Results(out, bias, scale, add).write(total.value, expert, slot, column, width)

    return Program(body, _THREADS)
