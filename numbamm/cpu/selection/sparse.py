"""Dense passes that apply sparse values on the way: committing a step, and averaging packets."""

import itertools
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from ..kernel import Task, kernel
from ..pool import thread_count
from ..simd import Doubles, Int64s, Pointer, Value, loop, pointer_at, tile
from .keys import lanes_of
from .sources import Carry, Source

_SPAN = 1 << 15  # elements to a task of the mean: their sums stay in the second-level cache
_COMMIT_SPANS = 1 << 15, 1 << 18  # the shortest and the longest
_STREAMS, _RUN = 2, 32  # memory is fastest in a few far-apart streams, a few lines at a time


def commit(
    gradient: NDArray[Any], carry: Carry, indices: NDArray[np.int64], unsent: NDArray[Any] | None
) -> None:
    """Add a flat gradient to its carry. At `indices`, leave only `unsent`, or zero."""
    arrays = gradient, carry.residual, carry.velocity, indices, unsent
    (shortest, longest), parts = _COMMIT_SPANS, thread_count()
    span = min(max(gradient.size // (8 * parts) & -shortest, shortest), longest)
    spans = -(-gradient.size // span)
    parts = min(parts, spans)
    spans_a_part = -(-spans // parts)
    sizes = gradient.size, indices.size, span, parts, spans_a_part
    run = _commit(Source.of(gradient.dtype, carry)).run
    run(parts * spans_a_part, *arrays, carry.momentum, *sizes)


def weighted_mean(
    indices: Sequence[NDArray[np.int64] | None],
    values: Sequence[NDArray[Any]],
    weights: NDArray[np.float64],
    divisor: float,
    out: NDArray[Any],
) -> None:
    """Sum in float64, in order. `values` have `out`'s dtype; indices of None mean every place."""
    addresses = [
        (0 if where is None else where.ctypes.data, what.ctypes.data, what.size)
        for where, what in zip(indices, values, strict=True)
    ]
    table = np.array(addresses, np.int64)
    _mean(out.dtype).run(-(-out.size // _SPAN), table, weights, out, divisor, out.size, len(table))


@njit
def _first_from(indices: Int64s, count: int, start: int) -> int:
    """The place of the first index that is at least `start`."""
    low, high = 0, count
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if indices[middle] < start else (low, middle)
    return low


@tile
def _is_null(pointer: Pointer) -> Value:
    return pointer.is_null()


@kernel
def _commit(source: Source) -> Task:
    has_velocity, vector = source.has_velocity, lanes_of(source.total)

    @tile
    def accumulate(
        gradient: Pointer, residual: Pointer, velocity: Pointer, momentum: Value, count: Value
    ) -> None:
        def add(place: Value, lanes: int) -> None:
            update = source.update(gradient + place, velocity + place, momentum, lanes)
            (residual + place).store(update + (residual + place).load(lanes))
            if has_velocity:
                (velocity + place).store(update)

        length = count // _STREAMS & -_RUN
        for run in loop(length, step=_RUN):
            for stream, lane in itertools.product(range(_STREAMS), range(0, _RUN, vector)):
                add(length * stream + run + lane, vector)
        for place in loop(count, start=_STREAMS * length):
            add(place, 0)

    @njit
    def task(
        index: int,
        _scratch: Int64s,
        gradient: Annotated[Pointer, source.element],
        residual: Annotated[Pointer, source.total],
        velocity: Annotated[Pointer, source.total],
        indices: Int64s,
        unsent: Annotated[Pointer, source.total],
        momentum: float,
        size: int,
        count: int,
        span: int,
        parts: int,
        spans_a_part: int,
    ) -> None:
        # Backwards from the end of each thread's part, which selection has left in the cache.
        start = min(((index % parts + 1) * spans_a_part - 1 - index // parts) * span, size)
        stop = min(start + span, size)
        accumulate(gradient + start, residual + start, velocity + start, momentum, stop - start)
        for place in range(_first_from(indices, count, start), _first_from(indices, count, stop)):
            residual[indices[place]] = 0.0 if _is_null(unsent) else unsent[place]
            if has_velocity:
                velocity[indices[place]] = 0.0

    return task


@kernel
def _mean(dtype: np.dtype[Any]) -> Task:
    @tile
    def packet_at(entry: Pointer) -> tuple[Pointer, Pointer, Value]:
        return pointer_at(entry[0], np.int64), pointer_at(entry[1], dtype), entry[2]

    @njit
    def task(
        index: int,
        sums: Doubles,
        table: Int64s,
        weights: Doubles,
        out: Annotated[Pointer, dtype],
        divisor: float,
        size: int,
        packets: int,
    ) -> None:
        start = index * _SPAN
        span = min(_SPAN, size - start)
        for place in range(span):
            sums[place] = 0.0
        for packet in range(packets):
            indices, values, count = packet_at(table + 3 * packet)
            weight = weights[packet]
            if _is_null(indices):
                for place in range(span):
                    sums[place] += weight * values[start + place]
                continue
            for place in range(_first_from(indices, count, start), count):
                offset = indices[place] - start
                if not 0 <= offset < span:
                    break
                sums[offset] += weight * values[place]
        for place in range(span):
            out[start + place] = sums[place] / divisor

    return task
