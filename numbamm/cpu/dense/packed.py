"""The general product: a block of A, in rows of words, times a block of B, in panels."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..._integers import ceildiv
from ..simd import (
    Pointer,
    Value,
    address_of,
    cases,
    constant,
    isa,
    loop,
    minimum,
    stack,
    when,
    where,
)
from .arithmetic import Arithmetic
from .narrow import WIDENED_PAIRS, ByteDots, PairDots, flushes_nothing, least_exponent
from .routine import routine
from .sizes import BLOCK_DEPTH, FETCHES_NEXT_BAND, LINE, MOST_TILES_ACROSS, TILE_ROWS, TILE_VECTORS
from .tiles import Sums, clipped, multiply_tile

_UNROLL = 4
_LANES = isa.vector_bytes // 4


def packed_row_bytes(arithmetic: Arithmetic) -> int:
    """The stride of packed A. The extra line spreads a tile's rows over the cache's sets."""
    return BLOCK_DEPTH[arithmetic.word_bytes] * arithmetic.word_bytes + LINE


class Band(NamedTuple):
    """Some rows of A."""

    start: Pointer  # to bytes
    stride: Value
    rows: Value
    words: Value

    def part(self, top: Value, most_rows: int) -> "Band":
        rows = minimum(self.rows - top, most_rows)
        return self._replace(start=self.start + top * self.stride, rows=rows)

    def vectors(self) -> Iterator[list[Value]]:
        for row in loop(self.rows):
            yield from _vectors(self.start + row * self.stride, self.words)


class Panels(NamedTuple):
    """Some columns of B. A panel has one vector of them for each word."""

    start: Pointer  # to bytes
    stride: Value
    columns: Value
    words: Value

    def part(self, left: Value, most_columns: int, lanes: int) -> "Panels":
        columns = minimum(self.columns - left, most_columns)
        return self._replace(start=self.start + left // lanes * self.stride, columns=columns)

    def vectors(self) -> Iterator[list[Value]]:
        for panel in loop(ceildiv(self.columns, _LANES)):
            yield from _vectors(self.start + panel * self.stride, self.words * _LANES)


def _vectors(start: Pointer, count: Value) -> Iterator[list[Value]]:
    """A run of 32-bit words, a few vectors at a time. Each word comes once, among zeros."""
    words, unrolled = start.cast(np.uint32), count - count % (_UNROLL * _LANES)
    for word in loop(unrolled, step=_UNROLL * _LANES):
        yield [(words + word + n * _LANES).load(_LANES) for n in range(_UNROLL)]
    for word in loop(count - count % _LANES, start=unrolled, step=_LANES):
        yield [(words + word).load(_LANES)]
    for word in loop(count, start=count - count % _LANES):
        yield [where(constant(range(_LANES), np.int32) == 0, words[word], 0)]


def tiles(
    arithmetic: Arithmetic, a: Band, b: Panels, sums: Sums, height: int
) -> Iterator[tuple[Band, Panels, Sums]]:
    """Use as `for ... in tiles(...)`, to multiply each band of A by each few panels of B.

    A tile of bfloat16 pairs that might meet a subnormal is multiplied here instead. That depends on
    the tile's own operands alone, and so not on the thread count.
    """
    lanes, width = arithmetic.lanes, TILE_VECTORS * arithmetic.lanes
    if flushes := isinstance(arithmetic, PairDots):
        b_exponents = stack(np.int32, MOST_TILES_ACROSS)
        for left in loop(b.columns, step=width):
            b_exponents[left // width] = least_exponent(b.part(left, width, lanes).vectors())
    for top in loop(a.rows, step=height):
        band = a.part(top, height)
        if flushes:
            a_exponent = least_exponent(band.vectors())
        for left in loop(b.columns, step=width):
            tile = band, b.part(left, width, lanes), sums.at(top, left * arithmetic.word_bytes)
            if flushes:
                is_exact = flushes_nothing(a_exponent, b_exponents[left // width])
                with when(is_exact):
                    yield tile
                with when(~is_exact):
                    _add_widened(*tile)
            else:
                yield tile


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
    """`out` gets, or gains, a block of A in rows of words times a block of B in panels."""
    words = arithmetic.words(depth)
    operands = Band(a, a_stride, rows, words), Panels(b, panel_stride, columns, words)
    starts = stack(arithmetic.sum, TILE_ROWS) if arithmetic.flips_b else None
    block = Sums(out, out_stride, fresh != 0)
    for band, panels, sums in tiles(arithmetic, *operands, block, TILE_ROWS):
        if isinstance(arithmetic, ByteDots) and starts:
            with when(address_of(panels.start) == address_of(b)):  # the band's first tile
                for row in loop(band.rows):
                    starts[row] = arithmetic.start(band.part(row, 1).vectors())
        _add_tile(arithmetic, band, panels, sums, starts)


def _add_widened(a: Band, b: Panels, sums: Sums) -> None:
    """A tile of bfloat16 pairs, of any size, with subnormals kept."""
    lanes = WIDENED_PAIRS.lanes
    for top in loop(a.rows, step=TILE_ROWS):
        for left in loop(b.columns, step=lanes):
            operands = a.part(top, TILE_ROWS), b.part(left, lanes, lanes)
            _add_tile(WIDENED_PAIRS, *operands, sums.at(top, 4 * left), most_vectors=1)


def _add_tile(
    arithmetic: Arithmetic,
    band: Band,
    panels: Panels,
    sums: Sums,
    starts: Pointer | None = None,
    most_vectors: int = TILE_VECTORS,
) -> None:
    """One register tile. Only the usual, full height is unrolled, which keeps compiling quick."""
    columns, lanes, size = panels.columns, arithmetic.lanes, arithmetic.word_bytes

    def load_b(word: Value, index: int) -> Value:
        panel = (panels.start + panels.stride * index).cast(arithmetic.sum)
        return (panel + word * lanes).load(lanes)

    def fetch_next_band(word: Value) -> None:
        for row in range(TILE_ROWS):
            (band.start + band.stride * (TILE_ROWS + row) + word * size).prefetch(2)

    fetch = (LINE // size, fetch_next_band) if FETCHES_NEXT_BAND else None
    row_bytes = most_vectors * lanes * size
    with when(band.words > LINE // size):  # or else they would come too late
        for row in range(TILE_ROWS):
            for byte in *range(0, row_bytes, LINE), row_bytes - 1:
                sums.at(row, byte).start.prefetch()
    largest, is_ragged = (TILE_ROWS, most_vectors), columns % lanes != 0
    with clipped(arithmetic, largest, sums, band.rows, columns, is_ragged) as target:
        for height in cases(band.rows, range(1, TILE_ROWS + 1)):
            for vectors in cases(ceildiv(columns, lanes), range(1, most_vectors + 1)):
                is_usual = height == TILE_ROWS and most_vectors > 1
                totals = multiply_tile(
                    arithmetic,
                    height,
                    vectors,
                    band.start,
                    band.stride,
                    load_b,
                    band.words,
                    starts=starts,
                    unroll=_UNROLL if is_usual else 1,
                    chains=2 if is_usual and vectors == 1 else 1,
                    fetch=fetch if is_usual else None,
                )
                target.add(totals)
