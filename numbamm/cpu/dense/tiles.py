"""The register tile that the packed product and the sweep share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from ..._integers import ceildiv
from ..simd import (
    Pointer,
    Value,
    Var,
    address_of,
    cases,
    constant,
    isa,
    loop,
    minimum,
    pointer_at,
    stack,
    when,
    where,
)
from .arithmetic import Arithmetic
from .sizes import SKINNY_ROWS, TILE_ROWS, TILE_VECTORS


class Sums(NamedTuple):
    """Rows of sums in memory. They are written and never read when `fresh` holds."""

    start: Pointer  # to bytes
    stride: Value
    fresh: Value

    def at(self, row: Value | int, column_bytes: Value | int = 0) -> "Sums":
        return self._replace(start=self.start + self.stride * row + column_bytes)

    def add(self, rows: list[list[Value]], gap: Value | None = None) -> None:
        """Add rows of values, which are adjacent unless they are `gap` elements apart."""
        places = [
            (
                self.at(row).start.cast(value.dtype)
                + (value.lanes if gap is None else gap) * index,
                Var(value),
            )
            for row, values in enumerate(rows)
            for index, value in enumerate(values)
        ]
        with when(~self.fresh):
            for place, total in places:
                total.value += place.load(total.value.lanes)
        for place, total in places:
            place.store(total.value)


def bands(rows: Value, tallest: int) -> Iterator[tuple[Value, int]]:
    """Use as `for top, height in bands(...)`. They are near equal, since a low tile is slow."""
    count = ceildiv(rows, tallest)
    low, taller = rows // count, rows % count
    for band in loop(count):
        top = band * low + minimum(band, taller)
        for height in cases(where(band < taller, low + 1, low), range(1, tallest + 1)):
            yield top, height


def multiply_tile(
    arithmetic: Arithmetic,
    rows: int,
    vectors: int,
    a: Pointer,
    a_stride: Value | int,
    load_b: Callable[[Value, int], Value],
    words: Value | int,
    *,
    unroll: int = 1,
    fetch: Callable[[Value], None] | None = None,
) -> list[list[Value]]:
    """Sums of rows of A times B, of which `load_b(word, index)` gives a vector.

    A constant number of words is unrolled in full. Otherwise `fetch(word)` starts each step.
    """
    totals = [[Var(arithmetic.zeros()) for _ in range(vectors)] for _ in range(rows)]

    def step(word: Value) -> None:
        def load_a(row: int) -> Value:
            scalar: Value = (a + a_stride * row).cast(arithmetic.sum)[word]
            vector = scalar.splat(arithmetic.lanes)
            return isa.pin(vector) if isinstance(words, int) else vector

        add_products(arithmetic, totals, load_a, lambda index: load_b(word, index))

    if isinstance(words, int):
        for offset in range(words):
            step(constant(offset, np.int64))
    else:
        whole = words - words % unroll
        for word in loop(whole, step=unroll):
            if fetch is not None:
                fetch(word)
            for offset in range(unroll):
                step(word + offset)
        for word in loop(words, start=whole) if unroll > 1 else ():
            step(word)
    return [[total.value for total in row] for row in totals]


def add_products(
    arithmetic: Arithmetic,
    totals: list[list[Var]],
    load_a: Callable[[int], Value],
    load_b: Callable[[int], Value],
) -> None:
    """One step of a tile. The shorter side is held in registers while the longer passes by."""
    if len(totals) < len(totals[0]):
        totals, load_a, load_b = [*map(list, zip(*totals, strict=True))], load_b, load_a
    held = [load_b(index) for index in range(len(totals[0]))]
    for index, row in enumerate(totals):
        passing = load_a(index)
        for total, other in zip(row, held, strict=True):
            total.value = arithmetic.multiply_add(passing, other, total.value)


@contextmanager
def clipped(
    arithmetic: Arithmetic, sums: Sums, rows: Value, columns: Value, skipped: Value | int = 0
) -> Iterator[Sums]:
    """Where tiles may write, when only `columns` after the first `skipped` count."""
    width = TILE_VECTORS * arithmetic.lanes
    spare, ragged = stack(arithmetic.sum, max(SKINNY_ROWS, TILE_ROWS) * width), columns < width
    start = pointer_at(where(ragged, address_of(spare), address_of(sums.start)), np.uint8)
    stride = where(ragged, width * arithmetic.word_bytes, sums.stride)
    yield Sums(start, stride, sums.fresh | ragged)
    with when(ragged):
        for row in loop(rows):
            for column in loop(columns):
                value = spare[row * width + column + skipped]
                sums.at(row, column * arithmetic.word_bytes).add([[value]])
