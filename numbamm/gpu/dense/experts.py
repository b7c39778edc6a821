"""A mixture of dense experts: rows are gathered into tiles, multiplied as a stack, and put back."""

from typing import Annotated, Any

import numpy as np

from .. import simt
from ..context import Context
from ..kernel import Program, kernel
from ..routing import NOTHING, Routing, Tiles, tile_size_for
from ..simt import Int32, Pointer
from ..simt.powers import divide
from ..tensor import Tensor
from .driver import Epilogue, is_too_small_to_narrow, multiply_lines

_TILE_SIZES = 1, 4, 64
_THREADS = 256


def multiply_experts(
    context: Context,
    x: Tensor,
    weights: Tensor,
    out: Tensor,
    routing: Routing,
    scale: float,
    bias: Tensor | None,
    exact: bool,
) -> None:
    """For contiguous rows of `x` and `out`, weights of shape (E, N, K) and a bias of (E, N)."""
    rows, (slots, width), depth = routing.rows_per_expert, out.shape, x.shape[1]
    size = tile_size_for(rows, _TILE_SIZES)
    routes, tiles = routing.tiles(context, size)
    given, results = (context.scratch((tiles, size, n), x.dtype) for n in (depth, width))
    gather, scatter = (_move_rows(x.dtype.itemsize, size, to_tiles) for to_tiles in (True, False))
    context.launch(gather, tiles * size, x, given, routes, 0, slots, routing.share, depth)
    exact = exact or is_too_small_to_narrow(context, (rows, depth), width)
    epilogue = Epilogue(scale, bias, routes=routes)
    multiply_lines(context, given[None], weights[None], results[None], epilogue, exact)
    context.launch(scatter, tiles * size, out, results, routes, 0, slots, 1, width)


@kernel({(2, 4, True): "", (4, 1, False): ""})
def _move_rows(itemsize: int, tile_size: int, to_tiles: bool) -> Program:
    """A block copies row `slot // share` to its place in the tiles, or back. Spare places get 0."""
    dtype: np.dtype[Any] = np.dtype(f"u{itemsize}")

    def body(
        rows: Annotated[Pointer, dtype],
        tiled: Annotated[Pointer, dtype],
        tiles: Tiles,
        share: Int32,
        width: Int32,
    ) -> None:
        number, place = divide(simt.block_index(), tile_size)
        slot = tiles.open(number, tile_size).slot(place)
        row = rows + (slot // share).to(np.int64) * width.to(np.int64)
        line = tiled + simt.block_index().to(np.int64) * width.to(np.int64)
        for column in simt.loop(width, start=simt.thread_index(), step=_THREADS):
            if to_tiles:
                line[column] = (row + column).load_if(slot != NOTHING)
            else:
                with simt.when(slot != NOTHING):
                    row[column] = line[column]

    return Program(body, _THREADS)
