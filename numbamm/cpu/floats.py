"""Tiles that move floats whose dtype is known only at run time, so one kernel serves all four."""

from collections.abc import Iterator

from .._arrays import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from .simd import Pointer, Value, cases, isa, loop, tile, transpose

_DTYPES = FLOAT32, FLOAT16, BFLOAT16, FLOAT64
DTYPE_CODES = {dtype: code for code, dtype in enumerate(_DTYPES)}
_LANES = isa.vector_bytes // 4


def typed(array: Pointer, dtype_code: Value) -> Iterator[Pointer]:
    """Use as `for floats in typed(array, code)`: the body runs once, with the array's dtype."""
    for code in cases(dtype_code, DTYPE_CODES.values()):
        yield array.cast(_DTYPES[code])


def copy(source: Pointer, out: Pointer, count: Value) -> None:
    whole = count - count % _LANES
    for i in loop(whole, step=_LANES):
        (out + i).store((source + i).load(_LANES))
    for i in loop(count, start=whole):
        out[i] = source[i]


@tile
def read_floats(
    array: Pointer, dtype_code: Value, start: Value, out: Pointer, count: Value
) -> None:
    for floats in typed(array, dtype_code):
        copy(floats + start, out, count)


@tile
def write_floats(
    source: Pointer, array: Pointer, dtype_code: Value, start: Value, count: Value
) -> None:
    for floats in typed(array, dtype_code):
        copy(source, floats + start, count)


@tile
def transpose_floats(source: Pointer, out: Pointer, rows: Value, columns: Value) -> None:
    """float32 of shape (rows, columns), both whole vectors, to shape (columns, rows)."""
    for row in loop(rows, step=_LANES):
        for column in loop(columns, step=_LANES):
            square = [(source + (row + i) * columns + column).load(_LANES) for i in range(_LANES)]
            for i, vector in enumerate(transpose(square)):
                (out + (column + i) * rows + row).store(vector)
