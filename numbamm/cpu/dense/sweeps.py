"""A few packed rows of A times contiguous rows of B, which are read once, where they lie.

A band of B's rows is swept from left to right, so memory sees a few long streams.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from ..simd import Pointer, Value, Var, cases, constant, loop, minimum, stack, when, where
from .arithmetic import Reader
from .packed import packed_row_bytes
from .routine import routine
from .sizes import BAND, FETCH_AHEAD, LINE, SWEEP_ROWS, SWEEP_VECTORS, WIDE_VECTORS
from .tiles import Sums, clipped, multiply_tile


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
    a_stride, band_words = packed_row_bytes(arithmetic), BAND // word_depth
    # The first tile packs what it reads for those below it. B's own rows may share a cache set.
    panel = stack(arithmetic.sum, band_words * SWEEP_VECTORS * lanes)

    def load_b(corner: Pointer, last: Value | int, word: Value, index: int) -> Value:
        run = corner + word * word_depth * row_stride + index * lanes * size
        deeper = run + where(word * word_depth < last, row_stride, 0)
        return reader.across([run, deeper][:word_depth], lanes)

    def add_tile(
        top: Pointer, row: Value, load: Callable[[Value, int], Value], words: Value | int, to: Sums
    ) -> None:
        for height in cases(minimum(rows - row, SWEEP_ROWS), range(1, SWEEP_ROWS + 1)):
            shape = arithmetic, height, SWEEP_VECTORS
            to.add(multiply_tile(*shape, top + row * a_stride, a_stride, load, words))

    def sweep(top: Pointer, band: Pointer, sums: Sums, height: int) -> Value:
        """Whole tiles of a whole band. Gives the number of columns that they cover."""
        tall = height == SWEEP_ROWS
        vectors = SWEEP_VECTORS if tall else WIDE_VECTORS
        width = vectors * lanes

        def kept(word: Value, index: int) -> Pointer:
            return panel + (word * vectors + index) * lanes

        def load_first(corner: Pointer, ahead: Value, word: Value, index: int) -> Value:
            if (offset := index * lanes * size) % LINE == 0:
                for half in range(word_depth):
                    (corner + (word * word_depth + half) * row_stride + offset + ahead).prefetch(2)
            vector = load_b(corner, BAND, word, index)
            if tall:
                kept(word, index).store(vector)
            return vector

        whole = columns - columns % width
        for column in loop(whole, step=width):
            near_end = (columns - column) * size <= FETCH_AHEAD  # go on into the next band
            ahead = where(near_end, BAND * row_stride - columns * size, 0) + FETCH_AHEAD
            load = partial(load_first, band + column * size, ahead)
            to = sums.at(0, column * arithmetic.word_bytes)
            to.add(multiply_tile(arithmetic, height, vectors, top, a_stride, load, band_words))
            if tall:
                for row in loop(rows, start=height, step=height):
                    add_tile(top, row, lambda *at: kept(*at).load(lanes), band_words, to.at(row))
        return whole

    width = SWEEP_VECTORS * lanes
    for first in loop(depth, step=BAND):
        top, band = a + first * arithmetic.factor.itemsize, b + first * row_stride
        count, done = minimum(depth - first, BAND), Var(constant(0, np.int64))
        sums = Sums(out, out_stride, (fresh != 0) & (first == 0))
        with when(count == BAND):
            for height in cases(minimum(rows, SWEEP_ROWS), range(1, SWEEP_ROWS + 1)):
                done.value = sweep(top, band, sums, height)
        # The right edge, and all of a last band that is short.
        for column in loop(columns, start=done.value, step=width):
            start = minimum(column, columns - width)  # the last tile overlaps its neighbour
            load = partial(load_b, band + start * size, count - 1)
            wanted, shape = minimum(columns - column, width), (SWEEP_ROWS, SWEEP_VECTORS)
            for row in loop(rows, step=SWEEP_ROWS):
                corner = sums.at(row, column * arithmetic.word_bytes)
                part = minimum(rows - row, SWEEP_ROWS), wanted, wanted < width, column - start
                with clipped(arithmetic, shape, corner, *part) as to:
                    add_tile(top, row, load, arithmetic.words(count), to)
