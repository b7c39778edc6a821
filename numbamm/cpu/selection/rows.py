"""The top k of every row of an array: how the work is divided, and the order of its steps."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..pool import thread_count
from .collect import BLOCK, MAX_SAMPLES, collect
from .finish import SHARE_WORDS, share_out, write_shares
from .keys import bits_dtype
from .short import SHORT_ROW, select_short_rows
from .sort import sort_rows
from .sources import Carry, Source

_TASK_ELEMENTS = 1 << 16
_CANDIDATE_COST = 16  # in elements scanned
_ROW_COST = 512
_MIN_PART, _MAX_PART = 1 << 16, 1 << 30  # positions within a part must fit 32 bits
_BATCH_CANDIDATES = 1 << 18
_SLACK = 16  # a vector, at least
_SAMPLE_FROM = 512
_NO_CARRY = Carry()

# Each call draws other samples, so no input is slow every time. No result depends on them.
_seeds = itertools.count(0, 0x9E3779B97F4A7C15)


class _Plan(NamedTuple):
    parts: int  # of a row; each has a slot for its candidates
    part_length: int
    capacity: int
    batch: int  # rows whose candidates are held at once
    samples: int
    sample_rank: int


@functools.lru_cache(256)
def _plan(rows: int, length: int, k: int, threads: int) -> _Plan:
    parts = max(1, min(threads // rows, length // _MIN_PART), -(-length // _MAX_PART))
    part_length = -(-length // parts)
    capacity = min(part_length, k + k // 4 + 2 * BLOCK)
    batch = min(rows, threads * max(1, _BATCH_CANDIDATES // (threads * (capacity + _SLACK))))
    # About where the cost of more samples meets that of the candidates they would save.
    samples = min(MAX_SAMPLES, length // 8, int(2 * length**0.5 + (k * length) ** (1 / 3)))
    samples = length // -(-length // max(samples, 1))  # so that the stretches cover the row
    expected = k * samples / length
    rank = min(k, math.ceil(expected + 4 * expected**0.5 + 2))  # too high for 1 row in 20,000
    useful = length >= _SAMPLE_FROM and rank < samples
    return _Plan(parts, part_length, capacity, batch, samples if useful else 0, rank)


def _tasks(count: int, cost: int) -> tuple[int, int]:
    """How many tasks there are for `count` items, and how many items each takes."""
    step = max(1, _TASK_ELEMENTS // (cost + _ROW_COST))
    return -(-count // step), step


def select_rows(
    array: NDArray[Any], k: int, rule: NDArray[np.int64], sort: bool, carry: Carry = _NO_CARRY
) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """The words and positions, both (rows, k), of the top k along the last axis; k and rows > 0."""
    source, length = Source.of(array.dtype, carry), array.shape[-1]
    word, rows = source.word, array.size // length
    axes = np.array([*zip(array.shape[-2::-1], array.strides[-2::-1], strict=True)], np.int64)
    words, positions = np.empty((rows, k), word), np.empty((rows, k), np.int64)
    # Fetched whatever the shape, so that a new shape compiles nothing.
    collector, sharer, writer = collect(source), share_out(word), write_shares(word)
    sorter = sort_rows(word) if sort else None
    ranker = None if source.has_residual else select_short_rows(source.element)
    if ranker and length <= SHORT_ROW:
        tasks, step = _tasks(rows, length * length)
        sizes = array.strides[-1], length, k, int(sort), rows, step
        ranker.run(tasks, array, rule, axes, words, positions, *sizes)
        return words, positions

    parts, part_length, capacity, batch, samples, rank = _plan(rows, length, k, thread_count())
    pitch, result_cost = capacity + _SLACK, k * _CANDIDATE_COST
    candidates = np.empty((batch * parts, 3, pitch), word)
    counts = np.empty(batch * parts, np.int64)
    shares = np.empty((batch * parts, SHARE_WORDS), np.int64)
    inputs = array, carry.residual, carry.velocity, rule, axes, candidates, counts

    def gather_candidates(first: int, count: int, samples: int) -> bool:
        missed = np.zeros(1, np.int64)
        tasks, step = _tasks(count * parts, part_length)
        reading = array.strides[-1], carry.momentum, first, length
        dividing = k, parts, part_length, capacity, pitch
        sampling = samples, rank, next(_seeds) % (1 << 62)
        collector.run(tasks, *inputs, *reading, *dividing, *sampling, count * parts, step)
        tasks, step = _tasks(count, capacity)
        sharer.run(tasks, candidates, counts, shares, missed, k, parts, pitch, count, step)
        return not missed[0]

    for first in range(0, rows, batch):
        count = min(batch, rows - first)
        if not gather_candidates(first, count, samples):
            gather_candidates(first, count, 0)
        results = words[first:], positions[first:]
        tasks, step = _tasks(count * parts, result_cost // parts)
        layout = parts, part_length, pitch, count * parts, step
        writer.run(tasks, candidates, counts, shares, *results, *layout)
        if sorter and k > 1:
            spare = np.empty((count, k), word), np.empty((count, k), np.int64)
            tasks, step = _tasks(count, 4 * result_cost)
            sorter.run(tasks, rule, *results, *spare, k, count, step)
    return words, positions


def from_words(words: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """The elements whose bits these are."""
    return words.astype(bits_dtype(dtype), copy=False).view(dtype)
