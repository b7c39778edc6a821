"""What the two product kernels share: who does which part of the work, and how it is finished.

A block of threads takes one tile, which is a few rows of x that meet the same matrix. Its warps
form teams. A team has its own rows of weights, and its members divide K among them.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...formats.panels import PANEL_ROWS
from .. import simt
from ..simt import Pointer, Value
from ..simt.powers import divide

NO_SLOT = -1


class Tile(NamedTuple):
    """`routes` has, for each tile, an expert and then `size` slots, which are rows of the result.

    If it is null there is one expert, and the slots count up to `slots`.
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
        slot = simt.Var(simt.where(counted < self.slots, counted, NO_SLOT))
        with simt.when(~self.routes.is_null()):
            slot.value = self._route(1 + place).load()
        return slot.value

    def _route(self, place: Value | int) -> Pointer:
        return self.routes + self.number.to(np.int64) * (1 + self.size) + place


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
        with simt.when(inside & (slot != NO_SLOT)):
            first = sums + ((team << teams.shift) * tile.size + place) * pitch + lane
            total = simt.Var(first.load())
            for member in simt.loop(teams.size, start=1):
                total.value += first[member * (tile.size * pitch)]
            yield Total(total.value, place, slot, row)
