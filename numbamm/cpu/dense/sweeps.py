"""A few packed rows of A times contiguous rows of B, which are read once, where they lie.

A band of B's rows is swept from left to right, so memory sees a few long streams.
"""

from functools import partial

import numpy as np

from ..simd import Pointer, Value, cases, constant, loop, minimum, stack, when, where
from .arithmetic import Reader
from .packed import packed_row_bytes
from .routine import routine
from .sizes import (
    BAND,
    DEEP_BAND,
    FETCH_AHEAD,
    LINE,
    SKINNY_ROWS,
    TILE_ROWS,
    TILE_VECTORS,
    WIDE_ROWS,
    WIDE_VECTORS,
)
from .tiles import Sums, clipped, multiply_tile

# Rows are shared evenly between tiles, so none of several is less than half full.
_LOWER_HEIGHTS = range(TILE_ROWS // 2, TILE_ROWS + 1)


@routine
def multiply_sweeps(
    reader: Reader,
    /,
    a: Pointer,
    _a_stride: Value,  # as in the packed product
    b: Pointer,
    row_stride: Value,
    rows: Value,
    columns: Value,
    depth: Value,
    out: Pointer,
    out_stride: Value,
    fresh: Value,
) -> None:
    """B's rows must be at least a tile long."""
    arithmetic, size = reader.arithmetic, reader.stored.itemsize
    lanes, word_depth = arithmetic.lanes, arithmetic.word_depth
    multiply = partial(multiply_tile, arithmetic)
    a_stride = packed_row_bytes(arithmetic)
    band = where(rows > BAND, DEEP_BAND, constant(BAND, np.int64))
    # The first tile packs what it reads for those below it. B's own rows may share a cache set.
    panel = stack(arithmetic.sum, DEEP_BAND * TILE_VECTORS * lanes)

    def load_kept(word: Value, index: int) -> Value:
        return (panel + (word * TILE_VECTORS + index) * lanes).load(lanes)

    def load_b(
        corner: Pointer, count: Value, ahead: Value, keep: bool, word: Value, index: int
    ) -> Value:
        offset = index * lanes * size
        halves = word * word_depth, minimum(word * word_depth + 1, count - 1)
        places = [corner + half * row_stride + offset for half in halves]
        if offset % LINE == 0:
            for place in places[:word_depth]:
                (place + ahead).prefetch(2)
        vector = reader.across(places[0], places[1], lanes)
        if keep:
            (panel + (word * TILE_VECTORS + index) * lanes).store(vector)
        return vector

    def sweep(vectors: int, heights: range, most_rows: int) -> None:
        """`heights` are those that the first tile can have."""
        width, has_more = vectors * lanes, most_rows > heights[-1]
        tiles = (rows + (TILE_ROWS - 1)) // TILE_ROWS
        lead = (rows + tiles - 1) // tiles
        for first in loop(depth, step=band):
            count, top = minimum(depth - first, band), a + first * arithmetic.factor.itemsize
            words = arithmetic.words(count)
            band_sums = Sums(out, out_stride, (fresh != 0) & (first == 0))
            for column in loop(columns, step=width):
                start = minimum(column, columns - width)  # the last tile overlaps its neighbour
                corner = b + first * row_stride + start * size
                near_end = (columns - start) * size <= FETCH_AHEAD  # go on into the next band
                ahead = where(near_end, band * row_stride - columns * size, 0) + FETCH_AHEAD
                load = partial(load_b, corner, count, ahead, has_more)
                with clipped(
                    arithmetic,
                    band_sums.at(0, column * arithmetic.word_bytes),
                    rows=rows,
                    most_rows=most_rows,
                    columns=columns - column,
                    width=width,
                    skipped=column - start,
                ) as sums:
                    for height in cases(lead, heights):
                        sums.add(multiply(height, vectors, top, a_stride, load, words))
                    for row in loop(rows, start=lead, step=lead) if has_more else ():
                        below = top + row * a_stride
                        for height in cases(minimum(rows - row, lead), _LOWER_HEIGHTS):
                            tile = multiply(height, vectors, below, a_stride, load_kept, words)
                            sums.at(row).add(tile)

    for height in cases(rows, range(1, WIDE_ROWS + 1)):
        sweep(WIDE_VECTORS, range(height, height + 1), height)
    with when(rows > WIDE_ROWS):
        sweep(TILE_VECTORS, range(WIDE_ROWS + 1, TILE_ROWS + 1), SKINNY_ROWS)
