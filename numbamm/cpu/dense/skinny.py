"""A few packed rows of A times B where it lies, since packing B would cost as much as using it.

B comes from memory once, and is fetched ahead at an even pace while the sums are worked on.
"""

import numpy as np

from ..simd import Pointer, Value, Var, constant, loop, minimum, transpose, when, where
from .arithmetic import Arithmetic, Reader
from .routine import routine
from .sizes import (
    DOT_COLUMNS,
    DOT_ROWS,
    LINE,
    SKINNY_ROWS,
    SWEEP_DEPTH,
    TILE_ROWS,
    TILE_VECTORS,
    WIDE_ROWS,
    WIDE_SWEEP_DEPTH,
    WIDE_VECTORS,
)
from .tiles import Sums, add_products, clipped, each_height, multiply_tile


@routine
def multiply_dots(
    reader: Reader,
    /,
    a: Pointer,
    a_stride: Value,
    b: Pointer,
    column_stride: Value,
    rows: Value,
    columns: Value,
    depth: Value,
    out: Pointer,
    out_stride: Value,
    fresh: Value,
) -> None:
    """For a B whose columns are contiguous, and at least a vector long.

    Rows of `out` need room for whole tiles, and a vector before `a` must be readable.
    """
    arithmetic, size = reader.arithmetic, reader.stored.itemsize
    step = arithmetic.lanes * arithmetic.word_depth
    turn = step * min(max(LINE // (step * size), 1), 4)
    whole, passes = depth - depth % turn, (rows + (DOT_ROWS - 1)) // DOT_ROWS
    pace = (passes + (turn * size - 1)) // passes
    fetched = Var(constant(0, np.int64))

    def multiply(height: int, top: Pointer, lines: list[Pointer]) -> list[list[Value]]:
        totals = [[Var(arithmetic.zeros()) for _ in lines] for _ in range(height)]

        def add(place: Value, wanted: Value | None = None) -> None:
            def words(factors: Value) -> Value:
                kept = factors if wanted is None else where(wanted, factors, 0)
                return kept.view(arithmetic.sum)

            starts = [(top + a_stride * row).cast(arithmetic.factor) for row in range(height)]
            add_products(
                arithmetic,
                totals,
                lambda row: words((starts[row] + place).load(step)),
                lambda index: words(reader.factors(lines[index] + place * size, step)),
            )

        for place in loop(whole, step=turn):
            for line in lines:
                (line + fetched.value).prefetch(2)
            fetched.value += pace
            for offset in range(0, turn, step):
                add(place + offset)
        for place in loop(depth, start=whole, step=step):  # the last vector overlaps its neighbour
            start = minimum(place, depth - step)
            add(start, constant(range(step), np.int16) >= (place - start).to(np.int16))
        return [_lane_sums(arithmetic, [total.value for total in row]) for row in totals]

    for column in loop(columns, step=DOT_COLUMNS):
        lines = [b + minimum(column + i, columns - 1) * column_stride for i in range(DOT_COLUMNS)]
        fetched.value = column_stride * DOT_COLUMNS
        for row in loop(rows, step=DOT_ROWS):
            sums = Sums(out, out_stride, fresh != 0).at(row, column * arithmetic.word_bytes)
            for height in each_height(minimum(rows - row, DOT_ROWS), range(1, DOT_ROWS + 1)):
                sums.add(multiply(height, a + row * a_stride, lines))


def _lane_sums(arithmetic: Arithmetic, vectors: list[Value]) -> list[Value]:
    """Each vector's sum, side by side in as few vectors as hold them."""
    side = min(arithmetic.lanes, len(vectors))
    while (lanes := vectors[0].lanes) > side:
        vectors = [vector[: lanes // 2] + vector[lanes // 2 :] for vector in vectors]
    squares = [transpose(vectors[i : i + side]) for i in range(0, len(vectors), side)]
    return [sum(square[1:], square[0]) for square in squares]


@routine
def multiply_sweeps(
    reader: Reader,
    /,
    a: Pointer,
    a_stride: Value,
    b: Pointer,
    row_stride: Value,
    rows: Value,
    columns: Value,
    depth: Value,
    out: Pointer,
    out_stride: Value,
    fresh: Value,
) -> None:
    """For a B whose rows are contiguous, and at least a tile long: a few rows at a time."""
    arithmetic, size = reader.arithmetic, reader.stored.itemsize
    lanes, word_depth = arithmetic.lanes, arithmetic.word_depth

    def multiply(
        height: int, vectors: int, top: Pointer, corner: Pointer, count: Value, ahead: Value | None
    ) -> list[list[Value]]:
        def load_b(word: Value, index: int) -> Value:
            offset = index * lanes * size
            halves = [word * word_depth, minimum(word * word_depth + 1, count - 1)]
            places = [corner + half * row_stride + offset for half in halves]
            if ahead is not None and offset % LINE == 0:
                for place in places[:word_depth]:
                    (place + ahead).prefetch(2)
            return reader.across(places[0], places[1], lanes)

        words = arithmetic.words(count)
        return multiply_tile(arithmetic, height, vectors, top, a_stride, load_b, words)

    def sweep(vectors: int, band: int, height: int | None) -> None:
        """`height` is the number of rows, if they are one tile."""
        width = vectors * lanes
        for first in loop(depth, step=band):
            count, top = minimum(depth - first, band), a + first * arithmetic.factor.itemsize
            band_sums = Sums(out, out_stride, (fresh != 0) & (first == 0))
            for column in loop(columns, step=width):
                start = minimum(column, columns - width)  # the last tile overlaps its neighbour
                corner, ahead = b + first * row_stride + start * size, row_stride * band
                with clipped(
                    arithmetic,
                    band_sums.at(0, column * arithmetic.word_bytes),
                    rows=rows,
                    most_rows=height or SKINNY_ROWS,
                    columns=columns - column,
                    width=width,
                    skipped=column - start,
                ) as sums:
                    if height:
                        sums.add(multiply(height, vectors, top, corner, count, ahead))
                        continue
                    for row in loop(rows, step=TILE_ROWS):
                        tile_rows, tile_top = minimum(rows - row, TILE_ROWS), top + row * a_stride
                        for each in each_height(tile_rows, range(1, TILE_ROWS + 1)):
                            lead = where(row == 0, ahead, 0)
                            sums.at(row).add(multiply(each, vectors, tile_top, corner, count, lead))

    for height in each_height(rows, range(1, WIDE_ROWS + 1)):
        sweep(WIDE_VECTORS, WIDE_SWEEP_DEPTH, height)
    with when(rows > WIDE_ROWS):
        sweep(TILE_VECTORS, SWEEP_DEPTH, None)
