"""Queries against rings of keys and values, tiled as FlashAttention does it.

Positions are cut into segments at multiples of 256. For each, a query gets a *partial*: its largest
score, the sum of its weights, and its weighted values. Partials are merged from the oldest. So a
query's bits depend neither on the threads, nor on the queries beside it, nor on where a ring wraps.

A prompt's tasks take many queries, and merge as they go. A single token's segments are shared among
tasks instead, and merged by a later job.
"""

import functools
import math
from typing import Any

import numpy as np
from numba import njit

from ..._integers import ceildiv, round_up
from ..._memory import CACHE_LINE
from ...codegen.values import from_lanes
from ..copies import share_rows
from ..kernel import Task, kernel
from ..plan import WORK, Plan, arguments
from ..simd import (
    Floats,
    Int64s,
    Pointer,
    Value,
    Var,
    address_of,
    cases,
    constant,
    isa,
    lane_sum,
    loop,
    maximum,
    minimum,
    pointer_at,
    tile,
    when,
    where,
)
from .ring import BLOCK, LENGTH, PAGE, POSITION, RING_WORDS, append, page_of
from .vectors import LANES, fraction_exp2, largest_lane, spans

_SEGMENT = 4 * PAGE
_SCORES_PITCH = _SEGMENT + 2 * BLOCK  # masks overhang both ends
_TILE_ROWS, _TILE_VECTORS = 6, isa.registers // 8
_TILE_WIDTH = _TILE_VECTORS * LANES
_TASK_ROWS = 96  # queries that share a reading of the ring
_SPLIT_ROWS = 16  # up to so many queries of a KV head, its segments may be shared out
_WRITE_COST = 4  # of an element, since a key is written one element at a time
_TASK_PRODUCTS = 1 << 15
# A partial is these, and then its values from `_VALUES` on.
_PEAK, _MASS, _VALUES = 0, 1, 16


@functools.lru_cache(256)
def plan_attention(
    sequences: int,
    tokens: int,
    heads: int,
    kv_heads: int,
    size: int,
    dtype: np.dtype[Any],
    pitches: tuple[int, int, int],
    scale: float,
    longest: int,
    eps: float,
    interleaved: bool,
    threads: int,
) -> Plan:
    """`Device.attention`."""
    q, k, v, q_gain, k_gain, rotation, rings, out = arguments(8)
    group, units = heads // kv_heads, sequences * kv_heads * tokens
    sizes = tokens, kv_heads, group, size
    tasks, step = share_rows(units, (_WRITE_COST + group) * size)
    inputs = q, k, v, q_gain, k_gain, rotation, rings
    jobs = [append(dtype).job(tasks, *inputs, eps, interleaved, *pitches, *sizes, units, step)]

    scale *= math.log2(math.e)  # weights are powers of 2
    queries, bands = tokens * group, sequences * kv_heads
    chunks = max(ceildiv(queries, _TASK_ROWS), min(ceildiv(threads, bands), queries // _SPLIT_ROWS))
    chunk_rows = round_up(ceildiv(queries, chunks), _TILE_ROWS)
    is_split = queries <= _SPLIT_ROWS and longest > _SEGMENT and bands < 4 * threads
    splits = threads // math.gcd(bands, threads) if is_split else 1
    segments = ceildiv(longest + tokens, _SEGMENT) + 1
    units = bands * ceildiv(queries, chunk_rows) * splits
    step = max(1, _TASK_PRODUCTS // (queries * size * longest), units // (64 * threads))
    numbers = scale, pitches[0], *sizes, bands, chunk_rows, splits, segments, units, step
    jobs.append(_attend(dtype).job(ceildiv(units, step), q, rings, WORK, out, *numbers))
    merging = _merge_splits().job(int(splits > 1), rings, WORK, out, scale, *sizes, bands, segments)
    partials = bands * segments * queries if splits > 1 else 0
    return Plan([*jobs, merging], 4 * partials * (_VALUES + round_up(size, LANES)))


def _accumulate(
    sums: list[list[Var]], factors: list[Value], sources: list[Pointer], coming: Pointer
) -> None:
    """One step of a small matrix product: a factor for each row times a vector for each column."""
    for line in range(0, _TILE_WIDTH * coming.dtype.itemsize, CACHE_LINE):
        (coming.cast(np.uint8) + line).prefetch(level=2)
    vectors = [source.load(LANES).to(np.float32) for source in sources]
    for factor, totals in zip(factors, sums, strict=True):
        for vector, total in zip(vectors, totals, strict=True):
            total.value = isa.fma(vector, factor, total.value)


def _either(condition: Value, yes: Pointer, no: Pointer) -> Pointer:
    return pointer_at(where(condition, address_of(yes), address_of(no)), yes.dtype)


@tile
def _exponentiate(
    scores: Pointer, start: Value, stop: Value, scale: Value, partial: Pointer
) -> None:
    """Turn the scores from `start` to `stop` into weights, and note their peak and their sum."""
    peaks, sums = Var(constant(-np.inf, np.float32, BLOCK)), Var(constant(0, np.float32, BLOCK))
    (scores + (start - BLOCK)).store(peaks.value)
    (scores + stop).store(peaks.value)
    first = where(start < stop, start & -BLOCK, stop)
    for i in loop(stop, start=first, step=BLOCK):
        peaks.value = maximum(peaks.value, (scores + i).load(BLOCK))
    peak = largest_lane(peaks.value)
    for i in loop(stop, start=first, step=BLOCK):
        weights = fraction_exp2(((scores + i).load(BLOCK) - peak) * scale.to(np.float32))
        (scores + i).store(weights)
        sums.value += weights
    partial[_PEAK], partial[_MASS] = peak, lane_sum(sums.value)


@tile
def _clear(partial: Pointer, size: Value) -> None:
    partial[_PEAK], partial[_MASS] = constant(-np.inf, np.float32), constant(0, np.float32)
    for i in loop(size, step=LANES):
        (partial + _VALUES + i).store(constant(0, np.float32, LANES))


@tile
def _merge(total: Pointer, partial: Pointer, scale: Value, size: Value) -> None:
    with when(partial[_MASS] != 0):  # or else the query saw nothing of that segment
        peak = maximum(total[_PEAK], partial[_PEAK])
        old, new = fraction_exp2(
            (from_lanes([total[_PEAK], partial[_PEAK]]) - peak) * scale.to(np.float32)
        )
        total[_PEAK], total[_MASS] = peak, isa.fma(total[_MASS], old, partial[_MASS] * new)
        for i in loop(size, step=LANES):
            sums, more = total + _VALUES + i, partial + _VALUES + i
            sums.store(isa.fma(sums.load(LANES), old, more.load(LANES) * new))


@tile
def _finish(total: Pointer, out: Pointer, size: Value) -> None:
    mass = total[_MASS]
    for i, lanes in spans(size):
        (out + i).store((total + _VALUES + i).load(lanes) / mass)


@njit
def _segments(ring: Int64s, first_token: int, last_token: int) -> tuple[int, int]:
    """The first segment that these tokens see, and the one after the last."""
    oldest = max(ring[POSITION] + first_token + 1 - ring[LENGTH], 0)
    return oldest // _SEGMENT, (ring[POSITION] + last_token) // _SEGMENT + 1


@njit
def _visible(newest: int, length: int) -> tuple[int, int]:
    """The part of a segment that a query sees, given its own position within that segment."""
    return min(max(newest + 1 - length, 0), _SEGMENT), min(max(newest + 1, 0), _SEGMENT)


@kernel
def _attend(dtype: np.dtype[Any]) -> Task:
    """A unit of work is some queries that share a sequence's KV head (a band), or a split of them.

    Scoring prefetches the values that mixing needs next, and mixing the next segment's keys.
    """

    @tile
    def score(
        queries: Pointer,
        scores: Pointer,
        count: Value,
        ring: Pointer,
        position: Value,
        left: Value,
        head: Value,
        heads: Value,
        size: Value,
    ) -> None:
        """`count` queries against `_TILE_WIDTH` keys, of which only the first `left` matter."""
        keys, values, scales = page_of(dtype, ring, position, head, heads, size)
        slot = position % PAGE
        lefts = [slot + minimum(left - 1, n * LANES) // LANES * LANES for n in range(_TILE_VECTORS)]
        columns = [keys + place // BLOCK * BLOCK * size + place % BLOCK for place in lefts]
        coming = _either(left >= _TILE_WIDTH, values + slot * round_up(size, LANES), keys)
        pace = where(left >= _TILE_WIDTH, constant(_TILE_WIDTH, np.intp), 0)
        for rows in cases(count, range(1, _TILE_ROWS + 1)):
            sums = [[Var(constant(0, np.float32, LANES)) for _ in lefts] for _ in range(rows)]
            for i in loop(size):
                factors = [queries[i * _TILE_ROWS + row] for row in range(rows)]
                _accumulate(
                    sums, factors, [each + i * BLOCK for each in columns], coming + i * pace
                )
            for row, totals in enumerate(sums):
                for n, (place, total) in enumerate(zip(lefts, totals, strict=True)):
                    if dtype == np.int8:
                        total.value *= (scales + place).load(LANES)
                    (scores + (row * _SCORES_PITCH + n * LANES)).store(total.value)

    @tile
    def mix(
        weights: Pointer,
        partials: Pointer,
        count: Value,
        ring: Pointer,
        position: Value,
        length: Value,
        last: Value,
        head: Value,
        heads: Value,
        size: Value,
    ) -> None:
        """Add `length` weighted values of one page to `count` partials. `last` ends the reading."""
        _, values, scales = page_of(dtype, ring, position, head, heads, size)
        slot, pitch = position % PAGE, round_up(size, LANES)
        later, _, _ = page_of(dtype, ring, position + _SEGMENT, head, heads, size)
        coming = _either(position + _SEGMENT <= last, later, values) + slot * pitch
        values += slot * pitch
        for left in loop(pitch, step=_TILE_WIDTH):
            # Past the end of a row, vectors repeat the last one.
            lefts = [minimum(left + n * LANES, pitch - LANES) for n in range(_TILE_VECTORS)]
            for rows in cases(count, range(1, _TILE_ROWS + 1)):
                starts = [partials + (pitch + _VALUES) * row + _VALUES for row in range(rows)]
                sums = [[Var((start + place).load(LANES)) for place in lefts] for start in starts]
                for i in loop(length):
                    factors = [weights[i + row * _SCORES_PITCH] for row in range(rows)]
                    if dtype == np.int8:
                        factors = [factor * scales[PAGE + slot + i] for factor in factors]
                    sources = [values + i * pitch + place for place in lefts]
                    _accumulate(sums, factors, sources, coming + left * length + i * _TILE_WIDTH)
                for start, totals in zip(starts, sums, strict=True):
                    for place, total in zip(lefts, totals, strict=True):
                        (start + place).store(total.value)

    @njit
    def attend_segment(
        queries: Floats,
        positions: Int64s,
        count: int,
        scores: Floats,
        partials: Floats,
        ring: Int64s,
        origin: int,
        scale: float,
        head: int,
        heads: int,
        size: int,
    ) -> None:
        """A tile of queries' partials for the segment that begins at position `origin`."""
        record, length, last = _VALUES + round_up(size, LANES), ring[LENGTH], positions[count - 1]
        start, shared_stop = _visible(positions[0] - origin, length)
        shared_start, stop = _visible(last - origin, length)
        for left in range(start & -_TILE_WIDTH, stop, _TILE_WIDTH):
            score(
                queries, scores + left, count, ring, origin + left, stop - left, head, heads, size
            )
        for row in range(count):
            low, high = _visible(positions[row] - origin, length)
            _clear(partials + row * record, size)
            _exponentiate(scores + row * _SCORES_PITCH, low, high, scale, partials + row * record)
        # In order: each query's own oldest positions, those that all see, and each one's newest.
        shared_stop = max(shared_stop, shared_start)
        own = count * (start < shared_start or shared_stop < stop)
        for part in range(-own, own + 1):
            row, rows = max(abs(part) - 1, 0), 1 if part else count
            low, high = _visible(positions[row] - origin, length)
            if part < 0:
                high = min(high, shared_start)
            elif part > 0:
                low = max(low, shared_stop)
            else:
                low, high = shared_start, shared_stop
            while low < high:
                run = min(high, (low // PAGE + 1) * PAGE) - low
                weights, sums = scores + row * _SCORES_PITCH + low, partials + row * record
                mix(weights, sums, rows, ring, origin + low, run, last, head, heads, size)
                low += run

    @njit
    def task(
        index: int,
        positions: Int64s,
        q: Floats,
        rings: Int64s,
        shared: Floats,
        out: Floats,
        scale: float,
        q_pitch: int,
        tokens: int,
        heads: int,
        group: int,
        size: int,
        bands: int,
        chunk_rows: int,
        splits: int,
        segments: int,
        units: int,
        step: int,
    ) -> None:
        record = _VALUES + round_up(size, LANES)
        scores = (positions + _TASK_ROWS).cast(np.float32) + BLOCK
        partials = scores + _TILE_ROWS * _SCORES_PITCH
        totals = partials + _TILE_ROWS * record
        queries = totals + _TASK_ROWS * record  # tile by tile, and element by element within one
        # The last queries see the most, so they go first.
        for unit in range(units - 1 - index * step, max(units - 1 - (index + 1) * step, -1), -1):
            band, split = unit % bands, unit // bands % splits
            top = unit // (bands * splits) * chunk_rows
            sequence, head, count = (
                band // heads,
                band % heads,
                min(chunk_rows, tokens * group - top),
            )
            ring = rings + sequence * RING_WORDS
            for row in range(count):
                token, member = divmod(top + row, group)
                positions[row] = ring[POSITION] + token
                query = q + (sequence * tokens + token) * q_pitch + (head * group + member) * size
                column = queries + row // _TILE_ROWS * _TILE_ROWS * size + row % _TILE_ROWS
                for i in range(size):
                    column[i * _TILE_ROWS] = query[i]
                _clear(totals + row * record, size)
            first, stop = _segments(ring, top // group, (top + count - 1) // group)
            share = ceildiv(stop - first, splits)
            for segment in range(first + split * share, min(first + (split + 1) * share, stop)):
                for row in range(0, count, _TILE_ROWS):
                    rows, place = min(_TILE_ROWS, count - row), band * segments + segment - first
                    sums = shared + (place * count + row) * record if splits > 1 else partials
                    work = queries + row * size, positions + row, rows, scores, sums
                    attend_segment(*work, ring, segment * _SEGMENT, scale, head, heads, size)
                    for merged in range(rows if splits == 1 else 0):
                        _merge(
                            totals + (row + merged) * record, sums + merged * record, scale, size
                        )
            for row in range(count if splits == 1 else 0):
                token, member = divmod(top + row, group)
                place = ((sequence * tokens + token) * heads + head) * group + member
                _finish(totals + row * record, out + place * size, size)

    return task


@kernel
def _merge_splits() -> Task:
    """Merges partials that lie by band, by segment and by query."""

    @njit
    def task(
        _index: int,
        total: Floats,
        rings: Int64s,
        partials: Floats,
        out: Floats,
        scale: float,
        tokens: int,
        heads: int,
        group: int,
        size: int,
        bands: int,
        segments: int,
    ) -> None:
        record, count = _VALUES + round_up(size, LANES), tokens * group
        for band in range(bands):
            sequence, head = divmod(band, heads)
            first, stop = _segments(rings + sequence * RING_WORDS, 0, tokens - 1)
            for row in range(count):
                _clear(total, size)
                for place in range(band * segments, band * segments + stop - first):
                    _merge(total, partials + (place * count + row) * record, scale, size)
                token, member = divmod(row, group)
                place = ((sequence * tokens + token) * heads + head) * group + member
                _finish(total, out + place * size, size)

    return task
