"""The register tile that the packed product and the sweep share."""

import itertools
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
    starts: Pointer | None = None,
    unroll: int = 1,
    chains: int = 1,
    fetch: tuple[int, Callable[[Value], None]] | None = None,
) -> list[list[Value]]:
    """Sums of rows of A times B, of which `load_b(word, index)` gives a vector.

    A constant number of words is unrolled in full. Each row's sums begin at `starts`, or else at 0.
    Unrolled words take `chains` sets of sums in rotation, so that a small tile doesn't wait for its
    own additions. `fetch` is a number of words, and what to call before each run of so many.
    """

    def first(chain: int, row: int) -> Value:
        return starts[row].splat(arithmetic.lanes) if starts and not chain else arithmetic.zeros()

    totals = [
        [[Var(first(chain, row)) for _ in range(vectors)] for row in range(rows)]
        for chain in range(chains)
    ]

    def step(word: Value, chain: int = 0) -> None:
        def load_a(row: int) -> Value:
            scalar: Value = (a + a_stride * row).cast(arithmetic.sum)[word]
            vector = scalar.splat(arithmetic.lanes)
            return isa.pin(vector) if isinstance(words, int) else vector

        add_products(arithmetic, totals[chain], load_a, lambda index: load_b(word, index))

    if isinstance(words, int):
        for offset in range(words):
            step(constant(offset, np.int64))
    else:
        run, fetch_ahead = fetch or (unroll, lambda _word: None)
        whole = words - words % run
        for start in loop(whole, step=run):
            fetch_ahead(start)
            for word in loop(start + run, start=start, step=unroll) if run > unroll else [start]:
                for offset in range(unroll):
                    step(word + offset, offset % chains)
        for word in loop(words, start=whole) if run > 1 else ():
            step(word)
    for chain in totals[1:]:
        for total, other in zip(itertools.chain(*totals[0]), itertools.chain(*chain), strict=True):
            total.value += other.value
    return [[total.value for total in row] for row in totals[0]]


def add_products(
    arithmetic: Arithmetic,
    totals: list[list[Var]],
    load_a: Callable[[int], Value],
    load_b: Callable[[int], Value],
) -> None:
    """One step of a tile. The shorter side is held in registers while the longer passes by."""
    rows, vectors = range(len(totals)), range(len(totals[0]))
    if len(rows) < len(vectors):
        held = [load_a(row) for row in rows]
        for index in vectors:
            b = load_b(index)
            for row, a in zip(totals, held, strict=True):
                row[index].value = arithmetic.multiply_add(a, b, row[index].value)
    else:
        held = [load_b(index) for index in vectors]
        for index, row in enumerate(totals):
            a = load_a(index)
            for total, b in zip(row, held, strict=True):
                total.value = arithmetic.multiply_add(a, b, total.value)


@contextmanager
def clipped(
    arithmetic: Arithmetic,
    shape: tuple[int, int],
    sums: Sums,
    rows: Value,
    columns: Value,
    is_ragged: Value,
    skipped: Value | int = 0,
) -> Iterator[Sums]:
    """Where a tile of up to `shape`, in rows and vectors, may write.

    If it is ragged, only `columns` after the first `skipped` count.
    """
    width = shape[1] * arithmetic.lanes
    spare = stack(arithmetic.sum, shape[0] * width)
    start = pointer_at(where(is_ragged, address_of(spare), address_of(sums.start)), np.uint8)
    stride = where(is_ragged, width * arithmetic.word_bytes, sums.stride)
    yield Sums(start, stride, sums.fresh | is_ragged)
    with when(is_ragged):
        add_from(arithmetic, spare + skipped, width, rows, columns, sums)


def add_from(
    arithmetic: Arithmetic, spare: Pointer, width: int, rows: Value, columns: Value, sums: Sums
) -> None:
    """Add a corner of a tile that lies in memory, in rows of `width` sums."""
    whole = columns - columns % arithmetic.lanes
    for row in loop(rows):
        for start, stop, lanes in (0, whole, arithmetic.lanes), (whole, columns, 0):
            for column in loop(stop, start=start, step=lanes or 1):
                value = (spare + row * width + column).load(lanes)
                sums.at(row, column * arithmetic.word_bytes).add([[value]])
