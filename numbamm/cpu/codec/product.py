"""Rows of float32 times weights that were packed once.

Rows may overlap, which makes this a convolution too. A sum goes through fixed blocks in a fixed
order, so its bits depend neither on the number of rows nor on the threads.
"""

from typing import Any

import numpy as np
from numba import njit

from .. import pool
from ..kernel import Task, kernel
from ..simd import (
    Floats,
    Pointer,
    Value,
    Var,
    cases,
    constant,
    isa,
    loop,
    minimum,
    tile,
    when,
    where,
)
from ..transformer.ring import aligned_zeros
from ..transformer.rows import Rows
from ..transformer.vectors import LANES, spans

_STREAMS = 4  # a core reads memory fastest from several far-apart places
_GROUP = _STREAMS * LANES  # outputs in a tile
_TILE_ROWS = (isa.registers - 1) // (_STREAMS + 1)
_BLOCK_DEPTH = 128  # a block of weights stays in the first cache while rows pass over it
_TASK_ROWS = 96
_LINE = 16  # floats in a cache line
_FETCH_AHEAD = 4 * _LINE
_TASKS_PER_THREAD = 4
_TASK_WORK = 1 << 17  # multiply-adds that pay for a task
_READING_COST = 4  # of a weight, however few rows use it


class Matrix:
    """Weights of shape (outputs, depth), and a bias.

    A vector holds one column of adjacent outputs. A tile takes a vector from each of four streams,
    and each stream runs on through the whole matrix.
    """

    def __init__(self, weight: Rows, bias: Rows | None = None) -> None:
        self.outputs: int = weight.shape[0]
        self.depth: int = weight.shape[1]
        self.groups = -(-self.outputs // _GROUP)
        if spare := -self.outputs % _GROUP:
            weight = np.pad(weight, ((0, spare), (0, 0)))
        self.streams = aligned_zeros((_STREAMS, self.groups, self.depth, LANES), np.float32)
        self._by_output()[...] = weight.reshape(self.groups, _STREAMS, LANES, self.depth)
        self.bias = np.zeros(self.outputs, np.float32)
        if bias is not None:
            self.bias[:] = bias

    def __reduce__(self) -> tuple[Any, ...]:
        """The layout suits this processor alone."""
        return Matrix, (self._by_output().reshape(-1, self.depth)[: self.outputs], self.bias)

    def _by_output(self) -> Rows:
        return self.streams.transpose(1, 0, 3, 2)


@njit
def output_start(streams: Floats, groups: int, depth: int, output: int) -> Floats:
    """Where an output's weights begin. They are `LANES` apart."""
    panel = output // LANES % _STREAMS * groups + output // _GROUP
    return streams + panel * depth * LANES + output % LANES


def multiply(x: Rows, matrix: Matrix, out: Rows, *, hop: int = 0, add: bool = False) -> None:
    """Set or add to each row of `out`. The rows of x begin `hop` apart, or else are adjacent."""
    rows, hop = out.size // matrix.outputs, hop or matrix.depth
    assert x.size >= (rows - 1) * hop + matrix.depth
    work = (rows + _READING_COST) * matrix.streams.size
    wanted = min(_TASKS_PER_THREAD * pool.thread_count(), work // _TASK_WORK) or 1
    down = -(-rows // _TASK_ROWS)
    task_groups = -(-matrix.groups * down // max(wanted, down))
    across = -(-matrix.groups // task_groups)
    sizes = rows, hop, matrix.depth, matrix.outputs, across, task_groups
    _multiply().run(down * across, x, matrix.streams, matrix.bias, out, add, *sizes)


def _tile_sums(
    rows: list[Pointer], streams: list[Pointer], depth: Value, fetched: Var, pace: Value
) -> list[Value]:
    totals = [[Var(constant(0, np.float32, LANES)) for _ in streams] for _ in rows]

    def add(column: Value) -> None:
        factors = [row[column].splat(LANES) for row in rows]
        for n, stream in enumerate(streams):
            weights = (stream + column * LANES).load(LANES)
            for factor, row in zip(factors, totals, strict=True):
                row[n].value = isa.fma(weights, factor, row[n].value)

    turn = _LINE // LANES
    whole = depth - depth % turn
    for column in loop(whole, step=turn):
        for stream in streams:
            (stream + fetched.value).prefetch(2)
        fetched.value += pace
        for offset in range(turn):
            add(column + offset)
    for column in loop(depth, start=whole):
        add(column)
    return [total.value for row in totals for total in row]


@tile
def _sum_group(
    x: Pointer, hop: Value, rows: Value, weights: Pointer, gap: Value, depth: Value, sums: Pointer
) -> None:
    """One group of outputs, into `sums` of shape (rows, _GROUP). Streams are `gap` apart."""
    passes = (rows + (_TILE_ROWS - 1)) // _TILE_ROWS
    pace = (passes + (_LINE - 1)) // passes
    for first in loop(depth, step=_BLOCK_DEPTH):
        block = minimum(depth - first, _BLOCK_DEPTH)
        streams = [weights + gap * n + first * LANES for n in range(_STREAMS)]
        # One pass keeps up with memory. More take longer, in which the next block can come.
        fetched = Var(where(passes == 1, _FETCH_AHEAD, block * LANES))
        for top in loop(rows, step=_TILE_ROWS):
            for height in cases(minimum(rows - top, _TILE_ROWS), range(1, _TILE_ROWS + 1)):
                starts = [x + (top + row) * hop + first for row in range(height)]
                totals = [*map(Var, _tile_sums(starts, streams, block, fetched, pace))]
                corner = sums + top * _GROUP
                with when(first > 0):
                    for n, total in enumerate(totals):
                        total.value += (corner + n * LANES).load(LANES)
                for n, total in enumerate(totals):
                    (corner + n * LANES).store(total.value)


@tile
def _finish(sums: Pointer, bias: Pointer, out: Pointer, count: Value, add: Value) -> None:
    for i, lanes in spans(count):
        total = Var((sums + i).load(lanes) + (bias + i).load(lanes))
        with when(add != 0):
            total.value += (out + i).load(lanes)
        (out + i).store(total.value)


@kernel
def _multiply() -> Task:
    @njit
    def task(
        index: int,
        sums: Floats,
        x: Floats,
        streams: Floats,
        bias: Floats,
        out: Floats,
        add: int,
        rows: int,
        hop: int,
        depth: int,
        outputs: int,
        across: int,
        task_groups: int,
    ) -> None:
        top, first = index // across * _TASK_ROWS, index % across * task_groups
        height, groups = min(rows - top, _TASK_ROWS), -(-outputs // _GROUP)
        for group in range(first, min(first + task_groups, groups)):
            left, weights = group * _GROUP, streams + group * depth * LANES
            _sum_group(x + top * hop, hop, height, weights, groups * depth * LANES, depth, sums)
            count, corner = min(outputs - left, _GROUP), out + top * outputs + left
            for row in range(height):
                _finish(sums + row * _GROUP, bias + left, corner + row * outputs, count, add)

    return task
