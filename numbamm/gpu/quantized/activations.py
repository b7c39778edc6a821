"""Reading rows of x, and laying them out for the products that take them as floats."""

from typing import Annotated, Any

import numpy as np

from ..._arrays import FLOAT16, FLOAT32
from .. import simt
from ..kernel import Program, kernel
from ..routing import NOTHING, open_tile
from ..simt import Floats, Int32, Int32s, Pointer, Value, Words
from ..simt.powers import divide, multiplier_for, peak_of

RUN = 8  # columns that a thread reads at once
STEP_BLOCKS = 4  # a row's four lanes in a tensor-core product each take a block of their own
_THREADS = 256


def row_of(x: Pointer, slot: Value, slots_per_row: Value, columns: Value) -> tuple[Pointer, Value]:
    """A slot's row and its length, which is 0 if there is no such slot."""
    row = simt.maximum(slot, 0) // slots_per_row
    start = x.read_only() + row.to(np.int64) * columns.to(np.int64)
    return start, simt.where(slot == NOTHING, 0, columns)


def read_run(row: Pointer, length: Value, order: Pointer, first: Value) -> Value:
    """`RUN` columns in the weights' order, with zeros past the end."""
    run = simt.Var(simt.constant(0, simt.register_dtype(row.dtype), RUN))
    for is_plain in simt.either(
        order.is_null() & (row.address & 15 == 0) & (first + RUN <= length)
    ):
        if is_plain:
            run.value = (row + first).load(RUN)
            continue
        for column in simt.loop(first + RUN, start=first):
            place = simt.Var(column)
            with simt.when(~order.is_null() & (column < length)):
                place.value = order.read_only()[column]
            run.value = simt.vector([*run.value[1:], (row + place.value).load_if(column < length)])
    return run.value


@kernel({(FLOAT32, 16): "LDG.E.128 STG.E.128"})
def narrow_rows(dtype: np.dtype[Any], tile_size: int) -> Program:
    """Scale each row of some tiles, and lay it out in float16 as the product's warps load it.

    That is by tile, by four blocks, by run within a block, by row, and then by block.
    """

    def body(
        x: Annotated[Pointer, dtype],
        order: Int32s,
        routes: Int32s,
        halves: Words,
        multipliers: Floats,
        first_tile: Int32,
        slots: Int32,
        slots_per_row: Int32,
        columns: Int32,
        runs: Int32,  # in a padded row
        block_runs: Int32,
    ) -> None:
        token = simt.block_index()
        index, place = divide(token, tile_size)
        slot = open_tile(routes, first_tile + index, tile_size, slots).slot(place)
        row, length = row_of(x, slot, slots_per_row, columns)
        peak = simt.Var(simt.constant(0, np.float32))
        for run in simt.loop(runs, start=simt.thread_index(), step=_THREADS):
            peak.value = simt.fmax_nan(peak.value, peak_of(read_run(row, length, order, run * RUN)))
        multiplier = multiplier_for(simt.block_reduce(peak.value, simt.fmax_nan))
        with simt.when(simt.thread_index() == 0):
            multipliers[token] = multiplier

        out = halves + index.to(np.int64) * runs.to(np.int64) * (tile_size * RUN // 2)
        for run in simt.loop(runs, start=simt.thread_index(), step=_THREADS):
            four, in_step = divide(run // block_runs, STEP_BLOCKS)
            line = four * block_runs + run % block_runs
            to = out + ((line * tile_size + place) * STEP_BLOCKS + in_step) * (RUN // 2)
            to.cast(np.float16).store(read_run(row, length, order, run * RUN) * multiplier)

    return Program(body, _THREADS)


@kernel({(FLOAT16, 8): "LDG.E.128 STG.E.128"})
def pad_rows(dtype: np.dtype[Any], tile_size: int) -> Program:
    """Copy each row of some tiles without loss, in whole blocks, with their runs interleaved."""
    wide = simt.register_dtype(dtype)

    def body(
        x: Annotated[Pointer, dtype],
        order: Int32s,
        routes: Int32s,
        padded: Annotated[Pointer, wide],
        first_tile: Int32,
        slots: Int32,
        slots_per_row: Int32,
        columns: Int32,
        runs: Int32,
    ) -> None:
        index, place = divide(simt.block_index(), tile_size)
        slot = open_tile(routes, first_tile + index, tile_size, slots).slot(place)
        row, length = row_of(x, slot, slots_per_row, columns)
        out = padded + index.to(np.int64) * runs.to(np.int64) * (tile_size * RUN) + place * RUN
        for run in simt.loop(runs, start=simt.thread_index(), step=_THREADS):
            (out + run * (tile_size * RUN)).store(read_run(row, length, order, run * RUN))

    return Program(body, _THREADS)
