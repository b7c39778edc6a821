"""The one pass over the input, which keeps the candidates for the top k of each part of a row.

A random sample sets a floor, and a vector filter keeps what reaches it. Whenever the buffer fills,
its top k stay and the floor rises to the last of them. That is exact and takes linear time with
no sample at all; the sample only spares work. If it set the floor too high, fewer than k are
left, and a retry runs the pass again without one.
"""

import functools
from typing import Annotated, Any

import numpy as np
from numba import njit

from ..kernel import Task, kernel
from ..simd import (
    Bytes,
    Int64s,
    Pointer,
    Value,
    Var,
    constant,
    intrinsic,
    loop,
    maximum,
    minimum,
    tile,
    where,
)
from ..simd.compaction import Compaction
from .keys import lane_numbers, lanes_of, word_dtype
from .sources import Row, row_offset
from .threshold import SPARE_KEYS, end_of_ties, find_threshold, keep_top

BLOCK = 1024  # elements between checks of the buffer's room
MAX_SAMPLES = 1 << 13  # in a large array each costs a miss in the cache and the TLB
_SEED_STEP = 0x1E3779B97F4A7C15  # odd, with bits that look random
_GROUP = 2  # vectors tested at once


def list_candidates(
    row: Row, origin: Value, start: Value, stop: Value, floor: Value, out: Pointer, pitch: Value
) -> Value:
    """Write the key, word and position less `origin` of all that reach `floor`; give how many."""
    word, lanes = out.dtype, lanes_of(out.dtype)
    floor, count = floor.to(word), Var(constant(0, np.int64))

    def append(words: Value, position: Value, mask: Value) -> None:
        compact = Compaction(mask)
        positions = compact.lane_numbers() + (position - origin).to(word)
        (out + pitch + count.value).store(compact(words))
        (out + 2 * pitch + count.value).store(positions)
        count.value += compact.count

    # Noting the groups with a candidate, and coming back to them, leaves no branch to mispredict.
    group = _GROUP * lanes
    grouped = start + where(row.is_contiguous, (stop - start) & -group, 0)
    for first in loop(grouped, start=start, step=64 * group):
        hits, bit = Var(constant(0, np.int64)), Var(constant(1, np.int64))
        for position in loop(minimum(first + 64 * group, grouped), start=first, step=group):
            row.prefetch(position, group)
            keys = [row.keys(row.words(position + lane, lanes)) for lane in range(0, group, lanes)]
            reached = (functools.reduce(maximum, keys) >= floor).view(np.intp) != 0
            hits.value |= where(reached, bit.value, 0)
            bit.value <<= 1
        for _ in loop(intrinsic("ctpop", hits.value)):
            position = first + intrinsic("cttz", hits.value, constant(True, bool)) * group
            hits.value &= hits.value - 1
            for lane in range(0, group, lanes):
                words = row.words(position + lane, lanes)
                append(words, position + lane, row.keys(words) >= floor)
    for position in loop(stop, start=grouped, step=lanes):
        gathered = row.gather(position, stop - 1)
        valid = lane_numbers(word) < (stop - position).to(word)
        append(gathered, position, (row.keys(gathered) >= floor) & valid)
    for kept in loop(count.value, step=lanes):
        (out + kept).store(row.keys((out + pitch + kept).load(lanes)))
    return count.value


def _sample(row: Row, samples: Value, spacing: Value, seed: Value, out: Pointer) -> None:
    """The key of a random element from each stretch of `spacing`: no period can alias with it."""
    state = Var(seed.to(np.uint64))
    for stretch in loop(samples):
        state.value = state.value * 6364136223846793005 + 1442695040888963407  # Knuth's generator
        offset = ((state.value >> 40) * spacing.to(np.uint64) >> 24).to(np.int64)
        out[stretch] = row.words(stretch * spacing + offset)
    for place in loop(samples, step=lanes_of(out.dtype)):
        (out + place).store(row.keys((out + place).load(lanes_of(out.dtype))))


@kernel
def begin() -> Task:
    """Clears `missed`, and takes the seed that all parts of a row must share from a counter."""

    @njit
    def task(_index: int, _scratch: Bytes, missed: Int64s, seed: Int64s, counter: Int64s) -> None:
        missed[0], seed[0] = 0, counter[0]
        counter[0] += _SEED_STEP

    return task


@kernel
def collect(element: np.dtype[Any]) -> Task:
    """Fills each part's slot with rows of `pitch` keys, words and positions."""
    word = word_dtype(element)
    least, most = int(np.iinfo(word).min), int(np.iinfo(word).max)

    @tile
    def open_and_sample(
        data: Pointer,
        rule: Pointer,
        stride: Value,
        samples: Value,
        spacing: Value,
        seed: Value,
        out: Pointer,
    ) -> None:
        row = Row(data.cast(element), rule, stride)
        _sample(row, samples, spacing, seed, out)

    @tile
    def open_and_filter(
        data: Pointer,
        rule: Pointer,
        stride: Value,
        origin: Value,
        start: Value,
        stop: Value,
        floor: Value,
        out: Pointer,
        pitch: Value,
    ) -> Value:
        row = Row(data.cast(element), rule, stride)
        return list_candidates(row, origin, start, stop, floor, out, pitch)

    @njit
    def task(
        index: int,
        spare: Annotated[Pointer, word],
        data: Bytes,
        rule: Int64s,
        axes: Int64s,
        candidates: Annotated[Pointer, word],
        counts: Int64s,
        missed: Int64s,
        seed: Int64s,
        stride: int,
        first_row: int,
        length: int,
        k: int,
        parts: int,
        part_length: int,
        capacity: int,
        pitch: int,
        is_retry: int,
        samples: int,
        sample_rank: int,
        slots: int,
        step: int,
    ) -> None:
        if is_retry and not missed[0]:
            return
        for slot in range(index * step, min((index + 1) * step, slots)):
            elements = data + row_offset(axes, first_row + slot // parts)
            row = elements, rule, stride
            # Keys that equal the floor count only before `ties_end`, since ties go to the left.
            floor, ties_end = least, length
            if samples:  # the parts of a row draw the same sample
                sampled, spacing = spare + 2 * SPARE_KEYS, length // samples
                open_and_sample(*row, samples, spacing, seed[0] + slot // parts, sampled)
                counts[slot] = samples
                floor, ties = find_threshold(sampled, counts + slot, 1, 0, sample_rank, spare)
                if ties < samples:
                    ties_end = end_of_ties(sampled, samples, floor, ties) * spacing
            keys, origin, count = candidates + slot * 3 * pitch, slot % parts * part_length, 0
            end = min(origin + part_length, length)
            for start in range(origin, end, BLOCK):
                stop = min(start + BLOCK, end)
                if count + stop - start > capacity:
                    counts[slot] = count
                    floor, ties = find_threshold(keys, counts + slot, 1, 0, k, spare)
                    count = keep_top(
                        keys, count, pitch, floor, end_of_ties(keys, count, floor, ties)
                    )
                    ties_end = 0
                if start >= ties_end and floor == most:
                    break
                wanted = floor + (start >= ties_end)
                count += open_and_filter(*row, origin, start, stop, wanted, keys + count, pitch)
            counts[slot] = count

    return task
