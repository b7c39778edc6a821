"""Attention on the tensor cores, by the method of FlashAttention-2 (Dao, 2023).

A block takes 64 of the queries that share a head of the ring, ordered by token and then by head,
so grouped heads read K and V once. Each warp keeps 16 of them in registers. Tiles of keys and of
values pass through shared memory, each arriving while the other is multiplied.
"""

import functools
from typing import Any

import numpy as np

from ..._arrays import BFLOAT16, FLOAT16
from .. import simt
from ..kernel import Program, kernel
from ..simt import WARP, Floats, Int32, Int64s, Pointer, Value, Var
from ..simt.powers import divide, multiplier_for, peak_of, undo
from .ring import RUN, Ring
from .softmax import LOWEST, Share

QUERIES, LEAST_SIZE = 64, 32
MOST_COLUMNS = 128  # of the result, for one block
_WARP_QUERIES = 16
_THREADS = QUERIES // _WARP_QUERIES * WARP
_QUAD = 4  # lanes that share a row of a tensor-core product


@kernel(
    {
        (FLOAT16, 128): "HMMA LDSM LDGSTS MUFU.EX2",
        (BFLOAT16, 256): "HMMA.16816.F32.BF16",
        (np.dtype(np.int8), 64): "HMMA LDSM",
    }
)
def attend_tile(dtype: np.dtype[Any], padded: int) -> Program:
    """For heads of up to `padded` elements.

    The grid is (sequences * kv_heads * tiles of queries, splits, parts of the result's columns).
    Queries and softmax weights are rounded to the ring's 16-bit dtype, and sums are in float32.
    int8 is scaled and rounded to bfloat16 on its way to shared memory.
    """
    half = BFLOAT16 if dtype == np.int8 else dtype
    keys = 64 if padded <= MOST_COLUMNS else 32  # in a tile: as many as there are registers for
    widths = padded, min(padded, MOST_COLUMNS)  # of the tiles of keys and of values

    def body(
        queries: Floats,
        rings: Int64s,
        shares: Floats,
        out: Floats,
        tokens: Int32,
        heads: Int32,
        kv_heads: Int32,
        size: Int32,
    ) -> None:
        group = heads // kv_heads
        count = tokens * group
        ring_heads = simt.block_count() // ((count - 1) // QUERIES + 1)
        # The last tiles see the most positions, so they start first.
        top = ((count - 1) // QUERIES - simt.block_index() // ring_heads) * QUERIES
        sequence, head = simt.block_index() % ring_heads // kv_heads, simt.block_index() % kv_heads
        ring = Ring.open(rings + 4 * sequence, dtype, kv_heads, head, size)
        oldest = ring.oldest(top // group)
        newest = (simt.minimum(top + QUERIES, count) - 1) // group

        in_warp, pair = divide(simt.lane_index(), _QUAD)
        warp_top, column = top + simt.warp_index() * _WARP_QUERIES, 2 * pair
        rows = [warp_top + in_warp + offset for offset in (0, 8)]

        def query_of(row: Value) -> Value:
            line = (sequence * tokens + row // group).to(np.int64) * heads.to(np.int64)
            return line + (head * group + row % group).to(np.int64)

        own = [simt.minimum(row, count - 1) for row in rows]
        starts = [queries + query_of(row) * ring.pitch.to(np.int64) + column for row in own]
        fragments, scales = _load_queries(starts, ring.pitch, padded, half)
        own_tokens = [row // group for row in own]

        # Lines are a run longer than their data, so that 8 of them lie in different banks.
        tiles = [simt.shared(half, keys * (width + RUN)) for width in widths]
        lefts = simt.constant(0, np.int32), simt.block_index(2) * MOST_COLUMNS

        def fetch(which: int, first: Value) -> None:
            _fetch(ring, which, (first, lefts[which]), newest, tiles[which], (keys, widths[which]))

        peaks, weights = (Var(simt.constant(value, np.float32, 2)) for value in (LOWEST, 0))
        sums = [Var(simt.constant(0, np.float32, 4)) for _ in range(widths[1] // 8)]
        odds = [Var(simt.constant(0, np.uint32, 4)) for _ in range(keys // 16)]
        start, step = oldest + simt.block_index(1) * keys, simt.block_count(1) * keys
        fetch(0, start)
        for first in simt.loop(newest + 1, start=start, step=step):
            simt.wait_copies(0)
            simt.barrier()
            fetch(1, first)
            with simt.when(warp_top < count):
                scores = [
                    Var(s * scales[[0, 0, 1, 1]]) for s in _scores(fragments, tiles[0], keys, half)
                ]
                with simt.when((first + keys - 1 > top // group) | (first < ring.oldest(newest))):
                    _mask(scores, [token - first - column for token in own_tokens], ring.length)
                _weigh([score.value for score in scores], peaks, weights, sums, odds, half)
            simt.wait_copies(0)
            simt.barrier()
            with simt.when(first + step <= newest):
                fetch(0, first + step)
            with simt.when(warp_top < count):
                _add_values([each.value for each in odds], tiles[1], sums, half)
        simt.wait_copies(0)

        totals = simt.warp_reduce(weights.value, lanes=_QUAD)
        offsets = [eight + place for eight in range(0, widths[1], 8) for place in (0, 1)]
        for side, row in enumerate(rows):
            with simt.when(row < count):
                values = [each.value[2 * side + place] for each in sums for place in (0, 1)]
                share = Share(peaks.value[side], totals[side], simt.vector(values))
                share.write(shares, out, query_of(row), size, lefts[1] + column, offsets)

    return Program(body, _THREADS, resident=2)


def _load_queries(
    starts: list[Pointer], length: Value, padded: int, half: np.dtype[Any]
) -> tuple[list[Value], Value]:
    """Two rows as left operands, and what undoes the scaling that keeps them in float16's range."""
    words, scales = [], []
    for start in starts:
        pairs = [(start + at).load_if(length > at, 2) for at in range(0, padded, 8)]
        lift = simt.constant(1, np.float32)
        if half == FLOAT16:
            peak = peak_of(value for pair in pairs for value in pair)
            lift = multiplier_for(simt.warp_reduce(peak, simt.fmax_nan, _QUAD))
        words.append([simt.pack_halves(pair[0] * lift, pair[1] * lift, half) for pair in pairs])
        scales.append(undo(lift))
    both = [word for pair in zip(*words, strict=True) for word in pair]
    return [simt.vector(both[at : at + 4]) for at in range(0, len(both), 4)], simt.vector(scales)


def _fetch(
    ring: Ring,
    which: int,
    corner: tuple[Value, Value],
    newest: Value,
    tile: Pointer,
    shape: tuple[int, int],
) -> None:
    """Start to copy a tile of keys (0) or of values (1). Past any edge it holds zeros."""
    (first, left), (keys, width) = corner, shape
    line, run = divide(simt.thread_index(), width // RUN)
    array, column = ring.arrays[which], left + run * RUN
    for offset in range(0, keys, _THREADS * RUN // width):
        position = first + line + offset
        is_there, slot = (position <= newest) & (column < ring.pitch), ring.slot(position)
        source = array + simt.where(is_there, slot * ring.pitch + column, 0)
        to = tile + (line + offset) * (width + RUN) + run * RUN
        if array.dtype == np.int8:
            scale = (ring.scales[which] + slot).load_if(is_there)
            to.store(source.load_if(is_there, RUN).to(np.float32) * scale)
        else:
            simt.copy_async(to, source, valid=is_there)
    simt.commit_copies()


def _scores(fragments: list[Value], tile: Pointer, keys: int, half: np.dtype[Any]) -> list[Value]:
    """The products of a warp's queries with each 8 keys of a tile."""
    pitch, (matrix, line) = 16 * len(fragments) + RUN, divide(simt.lane_index(), 8)
    own = tile + ((matrix >> 1) * 8 + line) * pitch + (matrix & 1) * 8
    scores = [simt.constant(0, np.float32, 4)] * (keys // 8)
    for depth, fragment in enumerate(fragments):
        for eight in range(0, len(scores), 2):
            words = simt.load_matrices(own + (8 * eight * pitch + 16 * depth))
            scores[eight] = simt.mma(fragment, words[:2], scores[eight], half)
            scores[eight + 1] = simt.mma(fragment, words[2:], scores[eight + 1], half)
    return scores


def _mask(scores: list[Var], ages: list[Value], length: Value) -> None:
    """Hide the future and what has left the window. `ages` are those of this lane's first key."""
    first = simt.vector([ages[0], ages[0] - 1, ages[1], ages[1] - 1])
    for eight, score in enumerate(scores):
        is_seen = (first - 8 * eight).view(np.uint32) < length.view(np.uint32)
        score.value = simt.where(is_seen, score.value, -np.inf)


def _weigh(
    scores: list[Value],
    peaks: Var,
    weights: Var,
    sums: list[Var],
    odds: list[Var],
    half: np.dtype[Any],
) -> None:
    """Advance both rows' softmax, and leave the tile's weights in `odds` as left operands."""
    highest = functools.reduce(simt.fmax, scores)
    highest = simt.warp_reduce(simt.fmax(highest[[0, 2]], highest[[1, 3]]), simt.fmax, _QUAD)
    highest = simt.fmax(highest, peaks.value)
    fading, peaks.value = simt.fast_exp2(peaks.value - highest), highest
    for each in sums:
        each.value *= fading[[0, 0, 1, 1]]
    powers = [simt.fast_exp2(score - highest[[0, 0, 1, 1]]) for score in scores]
    total = sum(powers[1:], powers[0])
    weights.value = simt.fma(weights.value, fading, total[[0, 2]] + total[[1, 3]])
    words = [simt.pack_halves(power[at], power[at + 1], half) for power in powers for at in (0, 2)]
    for sixteen, each in enumerate(odds):
        each.value = simt.vector(words[4 * sixteen : 4 * sixteen + 4])


def _add_values(odds: list[Value], tile: Pointer, sums: list[Var], half: np.dtype[Any]) -> None:
    pitch, (matrix, line) = 8 * len(sums) + RUN, divide(simt.lane_index(), 8)
    own = tile + ((matrix & 1) * 8 + line) * pitch + (matrix >> 1) * 8
    for sixteen, fragment in enumerate(odds):
        for eight in range(0, len(sums), 2):
            words = simt.load_matrices(own + (16 * sixteen * pitch + 8 * eight), transposed=True)
            sums[eight].value = simt.mma(fragment, words[:2], sums[eight].value, half)
            sums[eight + 1].value = simt.mma(fragment, words[2:], sums[eight + 1].value, half)
