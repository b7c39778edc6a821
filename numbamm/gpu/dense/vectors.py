"""Products of a few rows and a large matrix, which is read once, in loads of `lanes` elements."""

import operator
from functools import reduce

from ..._arrays import FLOAT16, FLOAT32
from .. import simt
from ..kernel import Program, kernel
from ..simt import WARP, Value, Var
from .tile import HALVES, Tile, Types, multiply_add, tiled_program

DOT_COLUMNS, FINISH_COLUMNS = 4, 128
_DOT_THREADS = 128
_SWEEP_WARPS, _SWEEP_LOADS = 8, 4


@kernel({(HALVES, 1, 8): "LDG.E.128 SHFL"})
def dots(types: Types, rows: int, lanes: int) -> Program:
    """For operands whose depth is contiguous: the whole block walks along a few lines."""

    def compute(tile: Tile) -> None:
        a, b = (
            [lines.at(simt.minimum(lines.left - 1, line)) for line in range(count)]
            for lines, count in ((tile.a, rows), (tile.b, DOT_COLUMNS))
        )
        sums = [Var(simt.constant(0, types.sums, DOT_COLUMNS)) for _ in a]

        def add(depth: Value, count: int) -> None:
            columns = [[*(line + depth).load(count).to(types.sums)] for line in b]
            for line, total in zip(a, sums, strict=True):
                for x, *weights in zip(
                    (line + depth).load(count).to(types.sums), *columns, strict=True
                ):
                    total.value = multiply_add(simt.vector(weights), x, total.value)

        whole = tile.depth & -lanes
        for depth in simt.loop(whole, start=simt.thread_index() * lanes, step=_DOT_THREADS * lanes):
            add(depth, lanes)
        if lanes > 1:
            with simt.when(whole + simt.thread_index() < tile.depth):
                add(whole + simt.thread_index(), 1)
        totals = simt.block_reduce(simt.vector([lane for total in sums for lane in total.value]))
        with simt.when(simt.thread_index() == 0):
            write = tile.writer(0, DOT_COLUMNS)
            for row in range(rows):
                write(row, totals[row * DOT_COLUMNS : (row + 1) * DOT_COLUMNS])

    return tiled_program(compute, types, (rows, DOT_COLUMNS), _DOT_THREADS, 2)


@kernel({(HALVES, 1, 8): "LDG.E.128"})
def sweeps(types: Types, rows: int, lanes: int) -> Program:
    """For a matrix whose rows are contiguous: warps share them out, and lanes keep columns."""
    columns = WARP * lanes

    def compute(tile: Tile) -> None:
        column = simt.lane_index() * lanes
        a = [simt.minimum(tile.a.left - 1, row) for row in range(rows)]
        sums = [Var(simt.constant(0, types.sums, lanes if lanes > 1 else 0)) for _ in a]

        def add(first: Value, count: int) -> None:
            depths = [first + load * _SWEEP_WARPS for load in range(count)]
            loaded = [tile.b.at(column, depth).load(lanes).to(types.sums) for depth in depths]
            for depth, weights in zip(depths, loaded, strict=True):
                for row, total in zip(a, sums, strict=True):
                    x = tile.a.at(row, depth).load().to(types.sums)
                    total.value = multiply_add(weights, x, total.value)

        stride = _SWEEP_WARPS * _SWEEP_LOADS
        whole = tile.depth & -stride
        with simt.when(column < tile.b.left):
            for depth in simt.loop(whole, start=simt.warp_index(), step=stride):
                add(depth, _SWEEP_LOADS)
            for depth in simt.loop(tile.depth, start=whole + simt.warp_index(), step=_SWEEP_WARPS):
                add(depth, 1)
        parts = simt.shared(types.sums, _SWEEP_WARPS * rows * columns) + column
        for row, total in enumerate(sums):
            (parts + (simt.warp_index() * rows + row) * columns).store(total.value)
        simt.barrier()
        with simt.when(simt.warp_index() < rows):
            mine = parts + simt.warp_index() * columns
            shares = [(mine + warp * rows * columns).load(lanes) for warp in range(_SWEEP_WARPS)]
            tile.writer(column, lanes)(simt.warp_index(), reduce(operator.add, shares))

    return tiled_program(compute, types, (rows, columns), _SWEEP_WARPS * WARP, 1)


@kernel({(Types(FLOAT32, FLOAT32, FLOAT32, FLOAT16, FLOAT16),): ""})
def add_parts(types: Types) -> Program:
    """The epilogue alone. `a` holds rows of sums, and its depth counts the parts of each."""

    def compute(tile: Tile) -> None:
        column, total = simt.thread_index(), Var(simt.constant(0, types.sums))
        with simt.when(column < tile.b.left):
            for part in simt.loop(tile.depth):
                total.value += tile.a.at(0, part)[tile.first_column + column]
            tile.writer(column, 1)(0, total.value)

    return tiled_program(compute, types, (1, FINISH_COLUMNS), FINISH_COLUMNS, 1)
