"""A few packed rows of A times contiguous columns of B, which are read once, where they lie."""

import numpy as np

from ..._integers import ceildiv
from ..simd import Pointer, Value, Var, constant, loop, minimum, transpose, where
from .arithmetic import Arithmetic, Reader
from .routine import routine
from .sizes import DOT_COLUMNS, DOT_ROWS, FETCH_AHEAD, FETCH_LEVEL, LINE, STREAMING_DOT_ROWS
from .tiles import Sums, add_products, bands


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
    """B's columns must be at least a vector long.

    Rows of `out` need room for whole tiles, and the last vector of a row may begin before `a`.
    """
    arithmetic, size = reader.arithmetic, reader.stored.itemsize
    step = arithmetic.lanes * arithmetic.word_depth
    unrolled = step * min(max(LINE // (step * size), 1), 4)
    whole, passes = depth - depth % unrolled, ceildiv(rows, DOT_ROWS)
    pace = ceildiv(unrolled * size, passes)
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

        for place in loop(whole, step=unrolled):
            for line in lines:
                (line + fetched.value).prefetch(FETCH_LEVEL)
            fetched.value += pace
            for offset in range(0, unrolled, step):
                add(place + offset)
        for place in loop(depth, start=whole, step=step):  # the last vector overlaps its neighbour
            start = minimum(place, depth - step)
            add(start, constant(range(step), np.int16) >= (place - start).to(np.int16))
        return [_lane_sums(arithmetic, [total.value for total in row]) for row in totals]

    # A tile's columns are far apart, so that each is the next piece of a long stream.
    gap = ceildiv(columns, DOT_COLUMNS)
    for first in loop(gap):
        chosen = [minimum(first + gap * index, columns - 1) for index in range(DOT_COLUMNS)]
        lines = [b + column * column_stride for column in chosen]
        # Few rows keep up with memory. More take longer, in which the next columns can come.
        fetched.value = where(rows <= STREAMING_DOT_ROWS, FETCH_AHEAD, column_stride)
        for row, height in bands(rows, DOT_ROWS):
            sums = Sums(out, out_stride, fresh != 0).at(row, first * arithmetic.word_bytes)
            sums.add(multiply(height, a + row * a_stride, lines), gap)


def _lane_sums(arithmetic: Arithmetic, vectors: list[Value]) -> list[Value]:
    """Each vector's sum, with the additions done side by side."""
    side = min(arithmetic.lanes, len(vectors))
    while (lanes := vectors[0].lanes) > side:
        vectors = [vector[: lanes // 2] + vector[lanes // 2 :] for vector in vectors]
    squares = [transpose(vectors[i : i + side]) for i in range(0, len(vectors), side)]
    totals = [sum(square[1:], square[0]) for square in squares]
    return [total[lane] for total in totals for lane in range(side)]
