"""Quantized products and decoding, for operands on either side of the bus."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..._arrays import BFLOAT16
from ..._integers import ceildiv
from ...formats.matrix import Quantized
from ...formats.panels import PANEL_ROWS, panel_block_bytes
from ..batching import map_rows
from ..context import Context
from ..copying import contiguous, fill
from ..dense import driver as dense
from ..simt import register_dtype
from ..tensor import Array, Tensor
from .product import Epilogue, multiply
from .storage import DeviceStorage, decode, uploaded
from .tiles import add_splits

_SLAB_BYTES = 32 << 20


def multiply_anywhere(
    context: Context, x: Array, matrix: Quantized, out: Array, epilogue: Epilogue, exact: bool
) -> None:
    """For contiguous rows of `x` and `out`. If `x` is on the host, so is `out`."""
    for rows, part in _parts(context, matrix, 0):
        bias = None if epilogue.bias is None else epilogue.bias[rows]
        step, place = _step(context, part, epilogue._replace(bias=bias), exact), out[:, rows]
        if isinstance(x, np.ndarray) or (isinstance(place, Tensor) and place.is_contiguous):
            map_rows(context, step, x, place)
        else:
            step(x, result := context.empty(place.shape, x.dtype))
            fill(context, place, result, add=epilogue.add)


def multiply_backward(
    context: Context, g: Array, matrix: Quantized, out: Array, scale: float
) -> None:
    """`out = scale * (g @ matrix)`, for contiguous rows that lie on the same side.

    Slabs of the weights' rows are decoded, small enough to stay in the cache, and multiplied as
    floats. bfloat16 has the weights' range, so it goes to the tensor cores; float16 does not.
    """
    wide = register_dtype(g.dtype)
    decoded = g.dtype if g.dtype == BFLOAT16 else wide
    room = min(_SLAB_BYTES, context.free_bytes() // 4)
    height = max(room // (matrix.columns * decoded.itemsize * PANEL_ROWS), 1) * PANEL_ROWS
    exact = dense.is_too_small_to_narrow(context, g.shape, matrix.columns)

    def step(rows: Tensor, result: Tensor) -> None:
        slab = context.scratch((min(height, matrix.rows), matrix.columns), decoded)
        sums = result if matrix.rows <= height else context.scratch(result.shape, wide)
        more = sums if matrix.rows <= height else context.scratch(result.shape, wide)
        for top in range(0, matrix.rows, height):
            part = matrix.part(top, min(height, matrix.rows - top))
            decode(context, uploaded(context, part), weights := slab[: part.rows])
            given, product = rows[:, top : top + height], more if top else sums
            dense.multiply(context, given, weights, product, scale=scale, exact=exact)
            if top:
                fill(context, sums, more, add=True)
        if sums is not result:
            fill(context, result, sums)

    map_rows(context, step, g, out)


def decode_anywhere(context: Context, matrix: Quantized, out: Array) -> None:
    """Fill contiguous floats of the matrix's shape."""
    for rows, part in _parts(context, matrix, out.nbytes * isinstance(out, np.ndarray)):
        place: Any = out[rows]
        floats = place if isinstance(place, Tensor) else context.empty(place.shape, place.dtype)
        decode(context, uploaded(context, part), floats)
        if floats is not place:
            context.read(floats, place)


def _parts(
    context: Context, matrix: Quantized, result_bytes: int
) -> Iterator[tuple[slice, Quantized]]:
    """Runs of rows that fit the pool with their share of a result: all at once, if they can."""
    storage, _, rows, columns = matrix
    step = rows
    if not isinstance(storage, DeviceStorage) and context.config.enable_memory_optimization:
        row_bytes = ceildiv(columns, storage.layout.block_size) * panel_block_bytes(storage.layout)
        needed = rows * row_bytes // PANEL_ROWS + result_bytes
        fitting = rows * (context.free_bytes() // 3) // max(needed, 1)
        step = rows if fitting >= rows else max(fitting // PANEL_ROWS, 1) * PANEL_ROWS
    for top in range(0, rows, max(step, 1)):
        yield slice(top, top + step), matrix.part(top, min(step, rows - top))


def _step(
    context: Context, matrix: Quantized, epilogue: Epilogue, exact: bool
) -> Callable[[Tensor, Tensor], None]:
    matrix = uploaded(context, matrix)

    def step(x: Tensor, out: Tensor) -> None:
        if context.fuses or epilogue == Epilogue():
            return multiply(context, x, matrix, out, epilogue, exact)
        x = contiguous(context, x, register_dtype(x.dtype))
        sums = context.scratch(out.shape, x.dtype)
        multiply(context, x, matrix, sums, Epilogue(), exact)
        add_splits(context, sums[None], out, *epilogue)

    return step
