"""Choosing a kernel for a quantized product, and cutting the work up for it."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..._arrays import FLOAT32, FLOAT64
from ..._integers import ceildiv, round_up
from ...formats.layout import Layout
from ...formats.matrix import Quantized
from ...formats.panels import PANEL_ROWS
from ..context import Context
from ..routing import Routing, tile_size_for
from ..simt import register_dtype
from ..tensor import Tensor
from . import activations, exact, gemm, matvec, tiles
from .activations import RUN
from .strips import parts_in

_SCRATCH_BYTES = 32 << 20  # for x, in the form that a kernel takes
_MOST_TILES = 65535  # on a grid's second axis
_MOST_SPLITS = 16
# Costs, in steps of a kernel's loop: of a block's start and finish, and of adding up the splits.
_FIXED_STEPS, _ADDING_STEPS = 2, 2


class Epilogue(NamedTuple):
    """`bias` is contiguous float32, or float64 if x is, with a row for each expert."""

    bias: Tensor | None = None
    scale: float = 1.0
    add: bool = False  # to what is in `out`


def multiply(
    context: Context,
    x: Tensor,
    matrix: Quantized,
    out: Tensor,
    epilogue: Epilogue,
    is_exact: bool,
    routing: Routing | None = None,
) -> None:
    """`x` and `out` are contiguous, of one dtype, and don't overlap. Further experts follow."""
    storage, slots = matrix.storage, out.size // matrix.rows
    rows = routing.rows_per_expert if routing else slots
    run, size = _method(storage.layout, storage.row_blocks, rows, is_exact or x.dtype == FLOAT64)
    if run is _Job.in_halves and not storage.fits_float16(context):
        run, size = _method(storage.layout, storage.row_blocks, rows, True)
    run(_Job(context, x, matrix, out, epilogue, routing, slots, size))


@functools.lru_cache(1024)
def _method(
    layout: Layout, blocks: int, rows: int, is_exact: bool
) -> tuple[Callable[["_Job"], None], int]:
    """The kernel for so many rows of x, and the size of its tiles."""
    few = tile_size_for(rows, matvec.TILE_SIZES)
    if is_exact or (rows <= few and layout.needs_floats):
        return _Job.in_floats, tile_size_for(rows, exact.WARPS)
    if rows <= few and matvec.fits(layout, few, blocks):
        return _Job.in_bytes, few
    return _Job.in_halves, tile_size_for(rows, gemm.WARPS)


class _Job:
    """A product in tiles of one size. A method for each kernel runs it."""

    def __init__(
        self,
        context: Context,
        x: Tensor,
        matrix: Quantized,
        out: Tensor,
        epilogue: Epilogue,
        routing: Routing | None,
        slots: int,
        size: int,
    ) -> None:
        self._context, self._matrix, self._size, self._slots = context, matrix, size, slots
        self._storage, self._dtype = matrix.storage, x.dtype
        self._routes: Tensor | None
        self._routes, self._tiles = (
            routing.tiles(context, size) if routing else (None, ceildiv(slots, size))
        )
        # The kernels' groups of parameters: `Rows` and `Results`.
        self._x = x, self._storage.device_order, routing.share if routing else 1, matrix.columns
        self._results = out, *epilogue

    def in_bytes(self) -> None:
        product = matvec.multiply_few(self._storage.layout, self._dtype, self._size)
        for run, count in self._runs(0):
            grid, matrix = self._share(count, matvec.WARPS, PANEL_ROWS, matvec.STEP_BLOCKS)
            self._context.launch(product, grid, *matrix, *run, *self._results, *self._x)

    def in_halves(self) -> None:
        context, storage, step = self._context, self._storage, activations.STEP_BLOCKS
        narrow = activations.narrow_rows(self._dtype, self._size)
        padded = round_up(storage.row_blocks, step) * storage.layout.block_size
        runs = padded // RUN, storage.layout.block_size // RUN
        may_split = self._routes is None and self._tiles == 1
        for run, count in self._runs(2 * padded):
            rows, warps = count * self._size, gemm.WARPS[self._size]
            x = context.scratch((rows, padded), np.float16), context.scratch((rows,), FLOAT32)
            context.launch(narrow, rows, *self._x, *run, *x, *runs)
            grid, matrix = self._share(count, warps, gemm.TEAM_ROWS, step, may_split)
            results, splits = self._results, grid[2]
            if splits > 1:
                sums = context.scratch((splits, self._slots, self._matrix.rows), FLOAT32)
                results = sums, *Epilogue()
            product = gemm.multiply_many(storage.layout, results[0].dtype, self._size)
            context.launch(product, grid, *matrix, *run, *results, storage.multipliers, *x)
            if splits > 1:
                tiles.add_splits(context, sums, *self._results)

    def in_floats(self) -> None:
        context, storage, wide = self._context, self._storage, register_dtype(self._dtype)
        pad = activations.pad_rows(self._dtype, self._size)
        product = exact.multiply_exactly(storage.layout, self._dtype, self._size)
        padded = storage.row_blocks * storage.layout.block_size
        for run, count in self._runs(wide.itemsize * padded):
            x = context.scratch((count * self._size, padded), wide)
            context.launch(pad, len(x), *self._x, *run, x, padded // RUN)
            grid, matrix = self._share(
                count, exact.WARPS[self._size], PANEL_ROWS, exact.STEP_BLOCKS
            )
            context.launch(product, grid, *matrix, *run, *self._results, x)

    def _runs(self, row_bytes: int) -> Iterator[tuple[tuple[Any, ...], int]]:
        """Each launch's `Tiles` and their count, given the scratch that a row needs."""
        step = min(_SCRATCH_BYTES // (row_bytes * self._size or 1) or 1, _MOST_TILES)
        for first in range(0, self._tiles, step):
            yield (self._routes, first, self._slots), min(step, self._tiles - first)

    def _share(
        self, count: int, warps: int, team_rows: int, step_blocks: int, may_split: bool = False
    ) -> tuple[tuple[int, int, int], tuple[Any, ...]]:
        """A launch's grid, and the `Matrix` from which each of its warps finds its work."""
        storage, first_row, rows, _ = self._matrix
        skipped = first_row % PANEL_ROWS
        if self._routes is not None and rows % PANEL_ROWS:  # it differs among the experts
            skipped = PANEL_ROWS - 1
        teams = ceildiv(skipped + rows, team_rows)
        steps = ceildiv(storage.row_blocks, step_blocks) * parts_in(storage.layout)
        multiprocessors = self._context.cuda.multiprocessors
        grid, shift = divide_depth(teams, steps, count, warps, multiprocessors, may_split)
        return grid, (storage.panels, first_row, rows, storage.row_blocks, shift)


@functools.lru_cache(1024)
def divide_depth(
    teams: int, steps: int, count: int, warps: int, multiprocessors: int, may_split: bool
) -> tuple[tuple[int, int, int], int]:
    """The grid for `count` tiles, and the shift: K is shared by `2 ** shift` warps in each split.

    Either fills more of the device. But a team's warps each fetch their own part of x, where a
    block's teams share theirs, and splits need a second launch.
    """

    def blocks(shift: int) -> int:
        return ceildiv(teams << shift, warps)

    def cost(choice: tuple[int, int]) -> float:
        splits, shift = choice
        waves = ceildiv(count * splits * blocks(shift), multiprocessors)
        step = 1 + may_split * (1 << shift) / warps
        loop = ceildiv(steps, splits << shift) * step
        return waves * (_FIXED_STEPS + loop) + _ADDING_STEPS * (splits > 1)

    splits = range(1, 1 + (_MOST_SPLITS if may_split else 1))
    best, shift = min(itertools.product(splits, range(warps.bit_length())), key=cost)
    return (blocks(shift), count, best), shift
