"""Chooses and launches the kernels of top-k. The host never waits for them."""

import math
from typing import Any, NamedTuple

import numpy as np

from ..._arrays import native
from ..._integers import ceildiv
from ..batching import map_rows
from ..context import Context
from ..copying import packed
from ..tensor import Tensor
from . import compaction, long_rows, sort
from .digits import BINS, LOADS
from .keys import key_rule
from .medium_rows import select_row
from .scans import scan_lines
from .short_rows import LONGEST_RANKED, rank

_SHORT, _MEDIUM = 128, 1 << 16  # the longest rows for `rank`, and for one block
_VOCABULARY = 1 << 19  # the longest rows of which a few are found in two launches
_LEAST_SLICE = 1 << 12
_ROWS = 65535  # the most that a grid's second axis holds
_SAMPLES, _MARGIN = 1 << 15, 4  # The margin is in standard deviations.
_BLOCKS = 16  # for each multiprocessor


class _Source(NamedTuple):
    """The arguments for a `long_rows.Source`."""

    data: Tensor
    length: int
    shortlist: Tensor | None = None
    room: int = 0
    listed: Tensor | None = None


def select(
    context: Context,
    mode: str,
    best_first: bool,
    nan_first: bool,
    a: Any,
    values: Any,
    indices: Any,
) -> None:
    """Along the last axis of any array. The results are contiguous, and lie where `a` does."""
    dtype, is_on_device = native(a.dtype), isinstance(a, Tensor)
    rule, shape = key_rule(dtype, mode, nan_first), (-1, values.shape[-1])

    def step(rows: Tensor, places: Tensor) -> None:
        found = values.reshape(shape) if is_on_device else context.empty(places.shape, dtype)
        _select_rows(context, rows, rule, best_first, found, places)

    rows = (packed(context, a) if is_on_device else a).reshape((-1, a.shape[-1]))
    map_rows(context, step, rows, indices.reshape(shape))
    if not is_on_device:
        values[...] = np.take_along_axis(a, indices, -1)


def _select_rows(
    context: Context, data: Tensor, rule: int, best_first: bool, values: Tensor, indices: Tensor
) -> None:
    """Fill (rows, k) `values` and int64 `indices` from (rows, length) `data`; all contiguous."""
    length, k = data.shape[1], values.shape[1]
    if length <= _SHORT:
        _rank(context, data, None, rule, best_first, values, indices)
        return
    for first in range(0, data.shape[0], _ROWS):
        rows, *results = (array[first : first + _ROWS] for array in (data, values, indices))
        if length <= _VOCABULARY and k <= LONGEST_RANKED:
            _select_few(context, rows, rule, best_first, *results)
            continue
        method = _select_medium if length <= _MEDIUM else _select_long
        if not best_first or k == 1:
            method(context, rows, rule, *results)
            continue
        spare = [context.empty(array.shape, array.dtype) for array in results]
        if k <= LONGEST_RANKED:
            method(context, rows, rule, *spare)
            _rank(context, spare[0], spare[1], rule, True, *results)
            continue
        # Each byte moves them across, and the last must end in the results.
        here, there = (spare, results) if data.dtype.itemsize % 2 else (results, spare)
        method(context, rows, rule, *here)
        for level in reversed(range(data.dtype.itemsize)):
            _sort_by_byte(context, level, rule, here, there)
            here, there = there, here


def _rank(
    context: Context,
    data: Tensor,
    given: Tensor | None,
    rule: int,
    best_first: bool,
    values: Tensor,
    indices: Tensor,
) -> None:
    (rows, length), k = data.shape, values.shape[1]
    blocks = ceildiv(rows, LONGEST_RANKED // length)
    arguments = data, given, values, indices, rows, length, k, int(best_first), rule
    context.launch(rank(data.dtype.itemsize), blocks, *arguments)


def _select_few(
    context: Context, data: Tensor, rule: int, best_first: bool, values: Tensor, indices: Tensor
) -> None:
    """Blocks find the top k of slices of a row, and then one block the top k of those."""
    (rows, length), k, given = data.shape, values.shape[1], None
    kernel = select_row(data.dtype.itemsize)
    slices = min(math.isqrt(length // k), length // _LEAST_SLICE)  # which evens the two out
    if slices > 2:
        found, given = (context.scratch((rows, slices * k), t) for t in (data.dtype, np.int64))
        context.launch(kernel, (rows, slices), data, None, found, given, length, k, False, rule)
        data, length = found, slices * k
    context.launch(kernel, rows, data, given, values, indices, length, k, best_first, rule)


def _select_medium(
    context: Context, data: Tensor, rule: int, values: Tensor, indices: Tensor
) -> None:
    (rows, length), k = data.shape, values.shape[1]
    kernel = select_row(data.dtype.itemsize)
    context.launch(kernel, rows, data, None, values, indices, length, k, False, rule)


def _select_long(
    context: Context, data: Tensor, rule: int, values: Tensor, indices: Tensor
) -> None:
    rows, k, size = data.shape[0], values.shape[1], data.dtype.itemsize
    source, listed_indices = _shortlisted(context, data, k, rule)
    levels = context.zeros((rows, size, long_rows.LEVEL), np.int64)
    thresholds = context.empty((rows,), np.int64)
    blocks = _blocks(context, data, long_rows.THREADS * LOADS)
    for level in range(size + 1):
        grid = blocks if level < size else 1, rows
        context.launch(long_rows.narrow(size), grid, *source, levels, thresholds, k, level, rule)
    _compact(context, source, listed_indices, thresholds, k, rule, values, indices, None)


def _sampling(length: int, k: int) -> tuple[int, int, int]:
    """How many to sample, the rank among them of a floor that k nearly always reach, and room."""
    count = min(_SAMPLES, length // 16)
    expected = count * k / length
    floor = math.ceil(expected + _MARGIN * (math.sqrt(expected) + 1))
    return count, floor, math.ceil((floor + _MARGIN * (math.sqrt(floor) + 1)) * length / count)


def _shortlisted(
    context: Context, data: Tensor, k: int, rule: int
) -> tuple[_Source, Tensor | None]:
    """In one pass, list the elements that reach a sampled floor, and their indices.

    If the sample misleads, a row gets no list, and the later kernels read all of it.
    """
    (rows, length), size = data.shape, data.dtype.itemsize
    whole, (count, floor, room) = _Source(data, length), _sampling(length, k)
    if room > length // 4:
        return whole, None
    samples, floors = context.empty((rows, count), data.dtype), context.empty((rows,), np.int64)
    grid = ceildiv(count, long_rows.THREADS), rows
    context.launch(long_rows.sample(size), grid, data, length, samples, count, length // count)
    context.launch(select_row(size), rows, samples, None, None, floors, count, floor, False, rule)
    values, indices = (context.empty((rows, room), dtype) for dtype in (data.dtype, np.int64))
    listed = context.empty((rows,), np.int64)
    _compact(context, whole, None, floors, k, rule, values, indices, listed)
    return _Source(data, length, values, room, listed), indices


def _compact(
    context: Context,
    source: _Source,
    listed_indices: Tensor | None,
    thresholds: Tensor,
    k: int,
    rule: int,
    values: Tensor,
    indices: Tensor,
    kept: Tensor | None,
) -> None:
    (rows, length), size = source.data.shape, source.data.dtype.itemsize
    blocks = _blocks(context, source.data, compaction.WARPS * compaction.CHUNK)
    parts, chunks = blocks * compaction.WARPS, ceildiv(length, compaction.CHUNK)
    marks = context.empty((rows, chunks, compaction.CHUNK // 8), np.uint8)
    counts = context.empty((rows, 2, parts + 1), np.int64)
    common = *source, thresholds, marks, counts, rule
    context.launch(compaction.mark(size), (blocks, rows), *common)
    context.launch(scan_lines(), 2 * rows, counts, parts)
    results = values, indices, values.shape[1], kept
    context.launch(compaction.gather(size), (blocks, rows), *common, listed_indices, k, *results)


def _blocks(context: Context, data: Tensor, least: int) -> int:
    """Blocks for each row: enough to fill the device, each with `least` elements or more."""
    rows, length = data.shape
    filling = ceildiv(_BLOCKS * context.cuda.multiprocessors, rows)
    return min(max(filling, (length >> 30) + 1), ceildiv(length, least))


def _sort_by_byte(
    context: Context, level: int, rule: int, given: list[Tensor], out: list[Tensor]
) -> None:
    values, indices = given
    (rows, length), size = values.shape, values.dtype.itemsize
    spans = ceildiv(length, sort.SPAN)
    table = context.empty((rows, BINS, spans + 1), np.int64)
    grid, common = (ceildiv(spans, sort.WARPS), rows), (values, length, table, level, rule)
    context.launch(sort.count_spans(size), grid, *common)
    context.launch(scan_lines(), rows * BINS, table, spans)
    context.launch(sort.scatter_spans(size), grid, *common, indices, *out)
