"""The product that narrows nothing. A thread decodes a row's block, for a few rows of x."""

from typing import Annotated, Any

import numpy as np

from ..._arrays import FLOAT32, FLOAT64
from ...formats.layout import Layout
from ...formats.panels import PANEL_ROWS
from ...formats.table import LAYOUTS
from .. import simt
from ..kernel import Program, kernel
from ..routing import Tiles
from ..simt import Pointer, Value
from ..simt.powers import divide
from . import strips
from .activations import RUN
from .tiles import Matrix, Results, totals

WARPS = {1: 16, 4: 8, 8: 8}  # for each size of tile; fewer have more registers each
STEP_BLOCKS = simt.WARP // PANEL_ROWS


@kernel(
    {
        (LAYOUTS["q4_k"], FLOAT32, 1): "FFMA LDG.E.128",
        (LAYOUTS["q4_0"], FLOAT64, 8): "DFMA LDG.E.128",
    }
)
def multiply_exactly(layout: Layout, dtype: np.dtype[Any], tile_size: int) -> Program:
    """A tile of x, as `pad_rows` lays it out, times panels. The grid is (weight rows, tiles)."""
    parts, wide = strips.parts_in(layout), simt.register_dtype(dtype)
    warps = WARPS[tile_size]

    def body(
        matrix: Matrix,
        tiles: Tiles,
        results: Annotated[Results, dtype],
        padded: Annotated[Pointer, wide],
    ) -> None:
        tile, blocks = tiles.open(simt.block_index(1), tile_size), matrix.blocks
        expert = tile.expert()
        teams = matrix.teams(warps, PANEL_ROWS, expert)
        in_step, lane = divide(simt.lane_index(), PANEL_ROWS)
        first_block = simt.block_index(1).to(np.int64) * blocks.to(np.int64)

        sums = [simt.Var(simt.constant(0, wide)) for _ in range(tile_size)]
        steps = divide(blocks + (STEP_BLOCKS - 1), STEP_BLOCKS)[0] * parts
        for step in simt.loop(steps, start=teams.member(), step=teams.size):
            pair, part = divide(step, parts)
            block = pair * STEP_BLOCKS + in_step
            start = matrix.block(layout, teams.panel(), block)
            x = padded + (first_block + block.to(np.int64)) * (tile_size * layout.block_size)
            with simt.when(block < blocks):
                for groups in strips.groups_of_part(layout, part):
                    (row,) = strips.read_strip(layout, start, lane, 1)
                    words = [word for group in groups for word in strips.words_of(layout, group)]
                    dots = _dots(layout, row, words, x.read_only(), tile_size)
                    for own, dot in zip(sums, dots, strict=True):
                        own.value += dot
        simt.warp_barrier()

        partial = simt.shared(wide, warps * tile_size * PANEL_ROWS)
        for place, own in enumerate(sums):
            both = own.value + simt.shuffle_xor(own.value, PANEL_ROWS)
            with simt.when(in_step == 0):
                partial[(simt.warp_index() * tile_size + place) * PANEL_ROWS + lane] = both
        for total in totals(tile, teams, partial, PANEL_ROWS):
            results.write(total.value, expert, total.slot, total.column, matrix.width)

    return Program(body, warps * simt.WARP)


def _dots(layout: Layout, row: strips.Row, words: list[int], x: Pointer, rows: int) -> list[Value]:
    dots = [simt.constant(0, x.dtype)] * rows
    for word in words:
        weights = layout.weights(row, word)
        run, column = divmod(4 * word, RUN)
        for place in range(rows):
            values = (x + ((run * rows + place) * RUN + column)).load(4)
            for weight, value in zip(weights, values, strict=True):
                dots[place] = simt.fma(weight.to(x.dtype), value, dots[place])
    return dots
