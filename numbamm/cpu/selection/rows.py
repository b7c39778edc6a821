"""The top k of every row of an array: how the work is divided, and the order of its steps."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from ..._integers import ceildiv
from ..plan import Plan, Workspace, arguments
from .collect import BLOCK, MAX_SAMPLES, begin, collect
from .finish import SHARE_WORDS, narrow_words, share_out, write_shares
from .keys import bits_dtype, key_rule, word_dtype
from .short import SHORT_ROW, select_short_rows
from .sort import sort_rows

_TASK_ELEMENTS = 1 << 16
_CANDIDATE_COST = 16  # in elements scanned
_ROW_COST = 512
_MIN_PART, _MAX_PART = 1 << 16, 1 << 30  # positions within a part must fit 32 bits
_BATCH_CANDIDATES = 1 << 18
_SLACK = 16  # a vector, at least
_SAMPLE_FROM = 512

# Each call draws other samples, so no input is slow every time. No result depends on them.
_seeds = np.zeros(1, np.int64)


class _Division(NamedTuple):
    parts: int  # of a row; each has a slot for its candidates
    part_length: int
    capacity: int
    batch: int  # rows whose candidates are held at once
    samples: int
    sample_rank: int


def _divide(rows: int, length: int, k: int, threads: int) -> _Division:
    parts = max(1, min(threads // rows, length // _MIN_PART), ceildiv(length, _MAX_PART))
    part_length = ceildiv(length, parts)
    capacity = min(part_length, k + k // 4 + 2 * BLOCK)
    batch = min(rows, threads * max(1, _BATCH_CANDIDATES // (threads * (capacity + _SLACK))))
    # About where the cost of more samples meets that of the candidates they would save.
    samples = min(MAX_SAMPLES, length // 8, int(2 * length**0.5 + (k * length) ** (1 / 3)))
    samples = length // ceildiv(length, max(samples, 1))  # so that the stretches cover the row
    expected = k * samples / length
    rank = min(k, math.ceil(expected + 4 * expected**0.5 + 2))  # too high for 1 row in 20,000
    useful = length >= _SAMPLE_FROM and rank < samples
    return _Division(parts, part_length, capacity, batch, samples if useful else 0, rank)


def _tasks(count: int, cost: int) -> tuple[int, int]:
    """How many tasks there are for `count` items, and how many items each takes."""
    step = max(1, _TASK_ELEMENTS // (cost + _ROW_COST))
    return ceildiv(count, step), step


@functools.lru_cache(256)
def plan_top_k(
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    k: int,
    mode: str,
    sort: bool,
    nan_first: bool,
    threads: int,
) -> Plan:
    """`Device.top_k`."""
    element, word, length = bits_dtype(dtype), word_dtype(dtype), shape[-1]
    rule, rows = key_rule(dtype.newbyteorder("="), mode, nan_first), math.prod(shape[:-1])
    axes = np.array([*zip(shape[-2::-1], strides[-2::-1], strict=True)], np.int64)
    (array, values, positions), work, jobs = arguments(3), Workspace(), []
    words = values if element == word else work.take(rows * k * word.itemsize)
    # Fetched whatever the shape, so that a new shape compiles nothing.
    beginner, collector = begin(), collect(element)
    sharer, writer = share_out(word), write_shares(word)
    sorter, ranker = sort_rows(word) if sort else None, select_short_rows(element)
    if length <= SHORT_ROW:
        tasks, step = _tasks(rows, length * length)
        sizes = strides[-1], length, k, int(sort), rows, step
        jobs.append(ranker.job(tasks, array, rule, axes, words, positions, *sizes))
    else:
        parts, part_length, capacity, batch, samples, rank = _divide(rows, length, k, threads)
        pitch, result_cost = capacity + _SLACK, k * _CANDIDATE_COST
        candidates = work.take(batch * parts * 3 * pitch * word.itemsize)
        counts, shares = work.take(8 * batch * parts), work.take(8 * batch * parts * SHARE_WORDS)
        missed, seed = work.take(8), work.take(8)
        spare = [work.take(batch * k * size) for size in (word.itemsize, 8)]
        for first in range(0, rows, batch):
            count = min(batch, rows - first)
            jobs.append(beginner.job(int(samples > 0), missed, seed, _seeds))
            for is_retry in range(1 + bool(samples)):
                tasks, step = _tasks(count * parts, part_length)
                arrays = array, rule, axes, candidates, counts, missed, seed
                dividing = strides[-1], first, length, k, parts, part_length, capacity, pitch
                sampling = is_retry, 0 if is_retry else samples, rank
                jobs.append(
                    collector.job(tasks, *arrays, *dividing, *sampling, count * parts, step)
                )
                tasks, step = _tasks(count, capacity)
                sizes = is_retry, k, parts, pitch, count, step
                jobs.append(sharer.job(tasks, candidates, counts, shares, missed, *sizes))
            results = words.at(first * k * word.itemsize), positions.at(first * k * 8)
            tasks, step = _tasks(count * parts, result_cost // parts)
            layout = parts, part_length, pitch, count * parts, step
            jobs.append(writer.job(tasks, candidates, counts, shares, *results, *layout))
            if sorter and k > 1:
                tasks, step = _tasks(count, 4 * result_cost)
                jobs.append(sorter.job(tasks, rule, *results, *spare, k, count, step))
    if element != word:
        jobs.append(narrow_words(element).job(1, words, values, rows * k))
    return Plan(jobs, work.nbytes)
