"""Queries against a ring of keys and values.

A tile takes one token's queries that share a head of the ring. It goes through the window from
the oldest position, so its bits depend neither on the threads, nor on how tokens are cut into
calls, nor on where the ring wraps.
"""

import functools
from typing import Annotated, Any, NamedTuple

import numpy as np
from numba import njit

from .. import pool
from ..kernel import Task, kernel
from ..plan import Plan, arguments
from ..simd import (
    Floats,
    Int64s,
    Pointer,
    Value,
    Var,
    constant,
    isa,
    lane_sum,
    loop,
    maximum,
    minimum,
    tile,
    where,
)
from .ring import BLOCK, Ring, append
from .rows import Rows, share_rows
from .vectors import LANES, exp, spans

_STREAMS = 4  # a core reads memory fastest from several far-apart places
_FETCH_AHEAD = 1024  # bytes
_SUMS = isa.registers * 3 // 4
_MOST_QUERIES = 3
_WRITE_COST = 4  # of an element, since a key is written one element at a time
_TASK_PRODUCTS = 1 << 15


def attend(
    ring: Ring,
    position: Any,
    queries: Rows,
    keys: Rows,
    values: Rows,
    widths: tuple[int, int],
    scale: float,
    out: Rows,
) -> None:
    """Append keys and values, and attend. `out` has shape (..., tokens, heads, head size).

    Heads begin each row. `widths` are the steps between rows of queries, and of the other two.
    """
    jobs = _plan(ring.layout, out.shape, widths, scale, pool.thread_count())
    jobs(keys, values, queries, out, position, *ring.arrays)


@functools.lru_cache(256)
def _plan(
    layout: tuple[Any, ...],
    shape: tuple[int, ...],
    widths: tuple[int, int],
    scale: float,
    threads: int,
) -> Plan:
    dtype, batch, heads, size, length, slots = layout
    tokens, group = shape[-3], shape[-2] // heads
    writers, each = share_rows(batch * heads, _WRITE_COST * tokens * size)
    sizes = widths[1], tokens, heads, size, slots, batch * heads, each
    writing = append(dtype).job(writers, *arguments(8), *sizes)

    together = max(n for n in range(1, _MOST_QUERIES + 1) if group % n == 0)
    tiles = batch * heads * group // together * tokens
    step = max(1, _TASK_PRODUCTS // (together * size * length), tiles // (16 * threads))
    tasks, numbers = -(-tiles // step), (widths[0], slots, tokens, heads, group, size, length)
    reading = _attend(dtype, together).job(tasks, *arguments(8), scale, *numbers, tiles, step)
    return Plan([writing, reading])


class _Window(NamedTuple):
    """`length` positions of one head, from slot `first`."""

    first: Value
    length: Value
    slots: Value
    size: Value

    def slot(self, offset: Value) -> Value:
        slot = self.first + offset
        return where(slot < self.slots, slot, slot - self.slots)


def _score(
    window: _Window, queries: list[Pointer], keys: Pointer, scales: Pointer, scores: list[Pointer]
) -> None:
    """It goes by whole blocks, so it writes a little before and after each row of scores."""
    lefts, skipped = range(0, BLOCK, LANES), window.first % BLOCK
    streams = min(max(_SUMS // (len(queries) * len(lefts)), 1), _STREAMS)
    blocks = (skipped + window.length + (BLOCK - 1)) // BLOCK
    run = (blocks + (streams - 1)) // streams
    for lead in loop(run):
        offsets = [minimum(lead + run * n, blocks - 1) * BLOCK - skipped for n in range(streams)]
        sources = [keys + window.slot(offset) * window.size for offset in offsets]
        cells = [(n, left) for n in range(streams) for left in lefts]
        sums = [[Var(constant(0, np.float32, LANES)) for _ in queries] for _ in cells]
        for i in loop(window.size):
            for source in sources:
                ((source + i * BLOCK).cast(np.uint8) + _FETCH_AHEAD).prefetch()
            for (n, left), totals in zip(cells, sums, strict=True):
                key = (sources[n] + i * BLOCK + left).load(LANES).to(np.float32)
                for query, total in zip(queries, totals, strict=True):
                    total.value = isa.fma(key, query[i], total.value)
        for (n, left), totals in zip(cells, sums, strict=True):
            for row, total in zip(scores, totals, strict=True):
                if keys.dtype == np.int8:
                    total.value *= (scales + window.slot(offsets[n]) + left).load(LANES)
                (row + offsets[n] + left).store(total.value)


def _exponentiate(scores: Pointer, count: Value, scale: Value) -> Value:
    """Softmax in place, with zeros after the end, but for the division: it returns the divisor."""
    peaks, sums = Var(constant(-np.inf, np.float32, BLOCK)), Var(constant(0, np.float32, BLOCK))
    (scores + count).store(peaks.value)
    for i in loop(count, step=BLOCK):
        peaks.value = maximum(peaks.value, (scores + i).load(BLOCK))
    peak = peaks.value
    while peak.lanes > 1:
        peak = maximum(peak[: peak.lanes // 2], peak[peak.lanes // 2 :])
    for i in loop(count, step=BLOCK):
        weights = exp(((scores + i).load(BLOCK) - peak[0]) * scale)
        (scores + i).store(weights)
        sums.value += weights
    return lane_sum(sums.value)


def _mix(
    window: _Window, weights: list[Pointer], values: Pointer, scales: Pointer, sums: list[Pointer]
) -> None:
    pitch = (window.size + (LANES - 1)) // LANES * LANES
    for i in loop(pitch, step=LANES):
        for row in sums:
            (row + i).store(constant(0, np.float32, LANES))
    run = (window.length + (_STREAMS - 1)) // _STREAMS
    for lead in loop(run):
        offsets = [lead + run * n for n in range(_STREAMS)]
        slots = [window.slot(minimum(offset, window.length - 1)) for offset in offsets]
        sources = [values + slot * pitch for slot in slots]
        factors = [[row[offset] for offset in offsets] for row in weights]
        if values.dtype == np.int8:
            factors = [[f * scales[s] for f, s in zip(row, slots, strict=True)] for row in factors]
        for i in loop(pitch * values.dtype.itemsize, step=64):
            for source in sources:
                (source.cast(np.uint8) + i + _FETCH_AHEAD).prefetch()
        for i in loop(pitch, step=LANES):
            totals = [(row + i).load(LANES) for row in sums]
            for n, source in enumerate(sources):
                value = (source + i).load(LANES).to(np.float32)
                totals = [isa.fma(value, f[n], t) for f, t in zip(factors, totals, strict=True)]
            for row, total in zip(sums, totals, strict=True):
                (row + i).store(total)


@kernel
def _attend(dtype: np.dtype[Any], together: int) -> Task:
    @tile
    def attend_tile(
        scratch: Pointer,
        queries: Pointer,
        keys: Pointer,
        values: Pointer,
        scales: Pointer,
        out: Pointer,
        scale: Value,
        first: Value,
        count: Value,
        slots: Value,
        size: Value,
    ) -> None:
        window, before = _Window(first, count, slots, size), (size // BLOCK + 2) * BLOCK
        room = before + (count // BLOCK + 2) * BLOCK
        sums = [scratch + room * n for n in range(together)]
        scores = [row + before for row in sums]
        _score(window, [queries + size * n for n in range(together)], keys, scales, scores)
        divisors = [_exponentiate(row, count, scale.to(np.float32)) for row in scores]
        _mix(window, scores, values, scales + slots, sums)
        for i, lanes in spans(size):
            for n, (row, divisor) in enumerate(zip(sums, divisors, strict=True)):
                (out + size * n + i).store((row + i).load(lanes) / divisor)

    @njit
    def task(
        index: int,
        scratch: Floats,
        _new_keys: Floats,
        _new_values: Floats,
        queries: Floats,
        out: Floats,
        position: Int64s,
        keys: Annotated[Pointer, dtype],
        values: Annotated[Pointer, dtype],
        scales: Floats,
        scale: float,
        width: int,
        slots: int,
        tokens: int,
        heads: int,
        group: int,
        size: int,
        length: int,
        tiles: int,
        step: int,
    ) -> None:
        pitch, query_heads = -(-size // LANES) * LANES, heads * group
        for number in range(index * step, min((index + 1) * step, tiles)):
            query, token = number // tokens * together, number % tokens
            row, left = query // query_heads * tokens + token, query % query_heads * size
            seen, start = position[0] + token + 1, query // group * slots
            count = min(seen, length)
            attend_tile(
                scratch,
                queries + row * width + left,
                keys + start * size,
                values + start * pitch,
                scales + 2 * start,
                out + row * query_heads * size + left,
                scale,
                (seen - count) % slots,
                count,
                slots,
                size,
            )

    return task
