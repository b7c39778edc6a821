"""Choosing a kernel for a quantized product, and cutting the work up for it."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...formats.panels import PANEL_ROWS
from ..context import Context
from ..simt import register_dtype
from ..tensor import Tensor
from . import activations, exact, gemm, matvec
from .activations import RUN
from .storage import Matrix
from .strips import parts_in
from .tiles import NO_SLOT

_SCRATCH_BYTES = 32 << 20  # for x, in the form that a kernel takes
_MOST_TILES = 65535  # on a grid's second axis
_FIXED_TURNS = 2  # what a block's start and finish cost, in turns of its loop


class Routing(NamedTuple):
    """The expert of each row of the result. That many neighbouring slots share a row of x."""

    experts: NDArray[np.intp]
    slots_per_row: int


class Epilogue(NamedTuple):
    """`bias` is contiguous float32, or float64 if x is, with a row for each expert."""

    scale: float = 1.0
    bias: Tensor | None = None
    add: bool = False  # to what is in `out`


def multiply(
    context: Context,
    x: Tensor,
    matrix: Matrix,
    out: Tensor,
    epilogue: Epilogue,
    *,
    is_exact: bool,
    routing: Routing | None = None,
) -> None:
    """`x` and `out` are contiguous rows of one dtype, which don't overlap."""
    if not out.size:
        return
    rows = out.shape[0] // (len(np.unique(routing.experts)) if routing else 1)  # for each expert
    layout, few = matrix.storage.layout, _tile_size(rows, matvec.TILE_SIZES)
    job = functools.partial(_Job, context, x, matrix, out, epilogue, routing)
    if is_exact or x.dtype == np.float64 or (rows <= few and layout.needs_floats):
        job(_tile_size(rows, (*exact.WARPS,))).in_floats()
    elif rows <= few and matvec.fits(layout, few, matrix.blocks):
        job(few).in_bytes()
    else:
        job(_tile_size(rows, (*gemm.WARPS,))).in_halves()


def _tile_size(rows: int, sizes: tuple[int, ...]) -> int:
    return next((size for size in sizes if size >= rows), sizes[-1])


class _Job:
    """A product in tiles of one size. A method for each kernel runs it."""

    def __init__(
        self,
        context: Context,
        x: Tensor,
        matrix: Matrix,
        out: Tensor,
        epilogue: Epilogue,
        routing: Routing | None,
        size: int,
    ) -> None:
        self._context, self._matrix, self._size = context, matrix, size
        self._storage, self._dtype, slots = matrix.storage, x.dtype, out.shape[0]
        self._routes = context.tensor(_routes(routing.experts, size)) if routing else None
        self._tiles = -(-slots // size) if self._routes is None else self._routes.shape[0]
        self._slots = slots
        # Runs of arguments that the kernels share.
        self._x = x, self._storage.device_order, self._routes
        self._x_shape = routing.slots_per_row if routing else 1, matrix.columns
        self._results = out, epilogue.bias, epilogue.scale, epilogue.add

    def in_bytes(self) -> None:
        product = matvec.multiply_few(self._storage.layout, self._dtype, self._size)
        for first, count in self._runs(0):
            grid, shares = self._share(
                first, count, matvec.WARPS, PANEL_ROWS, matvec.BLOCKS_ABREAST
            )
            arguments = *self._x, *self._results, *shares, *self._x_shape
            self._context.launch(product, grid, self._storage.panels, *arguments)

    def in_halves(self) -> None:
        context, storage, abreast = self._context, self._storage, activations.BLOCKS_ABREAST
        narrow = activations.narrow_rows(self._dtype, self._size)
        product = gemm.multiply_many(storage.layout, self._dtype, self._size)
        padded = -(-self._matrix.blocks // abreast) * abreast * storage.layout.block_size
        runs = padded // RUN, storage.layout.block_size // RUN
        for first, count in self._runs(2 * padded):
            rows = count * self._size
            x = context.empty((rows, padded), np.float16), context.empty((rows,), np.float32)
            context.launch(narrow, rows, *self._x, *x, first, self._slots, *self._x_shape, *runs)
            warps = gemm.WARPS[self._size]
            grid, shares = self._share(first, count, warps, gemm.TEAM_ROWS, abreast)
            weights = storage.panels, storage.multipliers
            context.launch(product, grid, *weights, *x, self._routes, *self._results, *shares)

    def in_floats(self) -> None:
        context, storage, wide = self._context, self._storage, register_dtype(self._dtype)
        pad = activations.pad_rows(self._dtype, self._size)
        product = exact.multiply_exactly(storage.layout, self._dtype, self._size)
        padded = self._matrix.blocks * storage.layout.block_size
        for first, count in self._runs(wide.itemsize * padded):
            rows = count * self._size
            x = context.empty((rows, padded), wide)
            sizes = first, self._slots, *self._x_shape, padded // RUN
            context.launch(pad, rows, *self._x, x, *sizes)
            warps = exact.WARPS[self._size]
            grid, shares = self._share(first, count, warps, PANEL_ROWS, exact.BLOCKS_ABREAST)
            context.launch(product, grid, storage.panels, x, self._routes, *self._results, *shares)

    def _runs(self, row_bytes: int) -> Iterator[tuple[int, int]]:
        """The first tile and the count for each launch, given the scratch that a row needs."""
        step = min(max(_SCRATCH_BYTES // max(row_bytes * self._size, 1), 1), _MOST_TILES)
        return ((first, min(step, self._tiles - first)) for first in range(0, self._tiles, step))

    def _share(
        self, first: int, tiles: int, warps: int, team_rows: int, abreast: int
    ) -> tuple[tuple[int, int], tuple[Any, ...]]:
        """A launch's grid, and the arguments from which each of its warps finds its work."""
        matrix = self._matrix
        skipped = matrix.first_row % PANEL_ROWS
        if self._routes is not None and matrix.rows % PANEL_ROWS:  # it differs among the experts
            skipped = PANEL_ROWS - 1
        teams = -(-(skipped + matrix.rows) // team_rows)
        turns = -(-matrix.blocks // abreast) * parts_in(self._storage.layout)
        shift = _team_shift(teams, turns, tiles, warps, self._context.device.multiprocessors)
        shares = matrix.first_row, matrix.rows, matrix.blocks, shift, first, self._slots
        return (-(-(teams << shift) // warps), tiles), shares


@functools.lru_cache(1024)
def _team_shift(teams: int, turns: int, tiles: int, warps: int, multiprocessors: int) -> int:
    """Larger teams fill more of the device, but each block of them has a fixed cost."""

    def cost(shift: int) -> int:
        waves = -(-tiles * -(-(teams << shift) // warps) // multiprocessors)
        return waves * (_FIXED_TURNS + -(-turns >> shift))

    return min(range(warps.bit_length()), key=cost)


def _routes(experts: NDArray[np.intp], size: int) -> NDArray[np.int32]:
    """The table that `Tile` reads."""
    slots = np.argsort(experts, kind="stable")
    grouped = experts[slots]
    places = (np.arange(len(slots)) - np.searchsorted(grouped, grouped)) % size
    tiles = np.cumsum(places == 0) - 1
    table = np.full((tiles[-1] + 1, 1 + size), NO_SLOT, np.int32)
    table[tiles, 0], table[tiles, 1 + places] = grouped, slots
    return table
