"""The general product: a packed block of A times a packed block of B."""

from ..simd import Pointer, Value, cases, loop, minimum, when
from .arithmetic import Arithmetic
from .routine import routine
from .sizes import BLOCK_DEPTH, LINE, TILE_ROWS, TILE_VECTORS
from .tiles import Sums, clipped, multiply_tile

_UNROLL = 4


def packed_row_bytes(arithmetic: Arithmetic) -> int:
    """The stride of packed A. The extra line spreads a tile's rows over the cache's sets."""
    return BLOCK_DEPTH[arithmetic.word_bytes] * arithmetic.word_bytes + LINE


@routine
def multiply_packed(
    arithmetic: Arithmetic,
    /,
    a: Pointer,
    a_stride: Value,
    b: Pointer,
    panel_stride: Value,
    rows: Value,
    columns: Value,
    depth: Value,
    out: Pointer,
    out_stride: Value,
    fresh: Value,
) -> None:
    lanes, size = arithmetic.lanes, arithmetic.word_bytes
    width, words = TILE_VECTORS * lanes, arithmetic.words(depth)

    def multiply(height: int, vectors: int, row: Value, column: Value) -> list[list[Value]]:
        panel = (b + column // width * panel_stride).cast(arithmetic.sum)
        # Each of the first tiles in a row fetches one row of A for the tiles below.
        wanted = a + (row + TILE_ROWS + minimum(column // width, TILE_ROWS - 1)) * a_stride
        return multiply_tile(
            arithmetic,
            height,
            vectors,
            a + row * a_stride,
            a_stride,
            lambda word, index: (panel + word * width + index * lanes).load(lanes),
            words,
            unroll=_UNROLL if (height, vectors) == (TILE_ROWS, TILE_VECTORS) else 1,
            fetch=lambda word: (wanted.cast(arithmetic.sum) + word).prefetch(2),
        )

    for row in loop(rows, step=TILE_ROWS):
        tile_rows = minimum(rows - row, TILE_ROWS)
        for column in loop(columns, step=width):
            left = columns - column
            corner = Sums(out, out_stride, fresh != 0).at(row, column * size)
            for index in range(TILE_ROWS):
                for byte in 0, width * size - 1:
                    corner.at(index, byte).start.prefetch()
            with clipped(arithmetic, corner, tile_rows, left) as sums:
                narrow = (left <= lanes) & (tile_rows == TILE_ROWS)
                with when(narrow):
                    sums.add(multiply(TILE_ROWS, 1, row, column))
                with when(~narrow):
                    for height in cases(tile_rows, range(1, TILE_ROWS + 1)):
                        sums.add(multiply(height, TILE_VECTORS, row, column))
