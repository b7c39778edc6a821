"""Reading rows of x, and laying them out for the products that take them as floats."""

from typing import Annotated, Any, NamedTuple

import numpy as np

from ..._arrays import FLOAT16, FLOAT32
from .. import simt
from ..kernel import Program, kernel
from ..routing import NOTHING, Tiles
from ..simt import Elements, Floats, Int32, Int32s, Pointer, Value, Words
from ..simt.powers import divide, multiplier_for, peak_of

RUN = 8  # columns that a thread reads at once
STEP_BLOCKS = 4  # a row's four lanes in a tensor-core product each take a block of their own
_THREADS = 256


class Rows(NamedTuple):
    """Contiguous rows of x. If `order` isn't null, it lists their columns in the weights' order."""

    start: Elements
    order: Int32s
    slots_per_row: Int32
    columns: Int32

    def row(self, slot: Value) -> "Row":
        number = simt.maximum(slot, 0) // self.slots_per_row
        start = self.start.read_only() + number.to(np.int64) * self.columns.to(np.int64)
        return Row(start, simt.where(slot == NOTHING, 0, self.columns), self.order)


class Row(NamedTuple):
    start: Pointer
    length: Value  # 0 for a tile's spare place
    order: Pointer

    def run(self, first: Value) -> Value:
        """`RUN` columns in the weights' order, with zeros past the end."""
        start, length, order = self
        run = simt.Var(simt.constant(0, simt.register_dtype(start.dtype), RUN))
        is_whole = order.is_null() & (start.address & 15 == 0) & (first + RUN <= length)
        for at_once in simt.either(is_whole):
            if at_once:
                run.value = (start + first).load(RUN)
                continue
            for column in simt.loop(first + RUN, start=first):
                run.value = simt.vector([*run.value[1:], self.element(column)])
        return run.value

    def element(self, column: Value) -> Value:
        place = simt.Var(column)
        with simt.when(~self.order.is_null() & (column < self.length)):
            place.value = self.order.read_only()[column]
        return (self.start + place.value).load_if(column < self.length)


@kernel({(FLOAT32, 16): "LDG.E.128 STG.E.128"})
def narrow_rows(dtype: np.dtype[Any], tile_size: int) -> Program:
    """Scale each row of some tiles, and lay it out in float16 as the product's warps load it.

    That is by tile, by four blocks, by run within a block, by row, and then by block.
    """

    def body(
        x: Annotated[Rows, dtype],
        tiles: Tiles,
        halves: Words,
        multipliers: Floats,
        runs: Int32,  # in a padded row
        block_runs: Int32,
    ) -> None:
        token = simt.block_index()
        index, place = divide(token, tile_size)
        row = x.row(tiles.open(index, tile_size).slot(place))
        peak = simt.Var(simt.constant(0, np.float32))
        for run in simt.loop(runs, start=simt.thread_index(), step=_THREADS):
            peak.value = simt.fmax_nan(peak.value, peak_of(row.run(run * RUN)))
        multiplier = multiplier_for(simt.block_reduce(peak.value, simt.fmax_nan))
        with simt.when(simt.thread_index() == 0):
            multipliers[token] = multiplier

        out = halves + index.to(np.int64) * runs.to(np.int64) * (tile_size * RUN // 2)
        for run in simt.loop(runs, start=simt.thread_index(), step=_THREADS):
            four, in_step = divide(run // block_runs, STEP_BLOCKS)
            line = four * block_runs + run % block_runs
            to = out + ((line * tile_size + place) * STEP_BLOCKS + in_step) * (RUN // 2)
            to.cast(np.float16).store(row.run(run * RUN) * multiplier)

    return Program(body, _THREADS)


@kernel({(FLOAT16, 8): "LDG.E.128 STG.E.128"})
def pad_rows(dtype: np.dtype[Any], tile_size: int) -> Program:
    """Copy each row of some tiles without loss, in whole blocks, with their runs interleaved."""
    wide = simt.register_dtype(dtype)

    def body(
        x: Annotated[Rows, dtype], tiles: Tiles, padded: Annotated[Pointer, wide], runs: Int32
    ) -> None:
        index, place = divide(simt.block_index(), tile_size)
        row = x.row(tiles.open(index, tile_size).slot(place))
        out = padded + index.to(np.int64) * runs.to(np.int64) * (tile_size * RUN) + place * RUN
        for run in simt.loop(runs, start=simt.thread_index(), step=_THREADS):
            (out + run * (tile_size * RUN)).store(row.run(run * RUN))

    return Program(body, _THREADS)
