"""Gradient compression's passes: error feedback, the top k of many tensors, and the mean."""

import itertools
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from ..._integers import ceildiv
from ..kernel import Task, kernel
from ..pool import thread_count
from ..simd import (
    Doubles,
    Int64s,
    Pointer,
    Value,
    Var,
    constant,
    loop,
    pointer_at,
    register_dtype,
    tile,
)
from ..simd.compaction import Compaction
from .keys import bits_dtype, lane_numbers, lanes_of, word_dtype
from .rows import plan_top_k
from .threshold import SPARE_KEYS, end_of_ties, find_threshold, vectors

LONGEST_SEGMENT = 1 << 16  # its keys must fit a thread's scratch
_SPAN = 1 << 15  # elements to a task: a mean's sums stay in the second-level cache
_LONG_SPAN = 1 << 19  # a huge page, which the thread that first writes to it must clear
_STREAMS, _RUN = 2, 32  # memory is fastest in a few far-apart streams, a few lines at a time


def accumulate(
    gradient: NDArray[Any],
    residual: NDArray[Any],
    velocity: NDArray[Any] | None,
    momentum: float,
    loss_scale: float,
) -> tuple[NDArray[Any], NDArray[Any] | None]:
    """The residual and the velocity with a gradient added, as new arrays. All are flat."""
    results = np.empty_like(residual), None if velocity is None else np.empty_like(velocity)
    span = _LONG_SPAN if gradient.size > 16 * _LONG_SPAN else _SPAN
    arguments = gradient, residual, velocity, *results, momentum, loss_scale, gradient.size, span
    _accumulate(gradient.dtype, velocity is not None).run(ceildiv(gradient.size, span), *arguments)
    return results


def select_segments(
    flat: NDArray[Any], starts: NDArray[np.int64], firsts: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[Any]]:
    """The rising indices, and the values, of the largest magnitudes in each segment; NaN first.

    Segment i is `flat[starts[i] : starts[i + 1]]`, and its share of the results is from
    `firsts[i]` to `firsts[i + 1]`. If there are several, none is over `LONGEST_SEGMENT`.
    """
    count = int(firsts[-1])
    indices, values = np.empty(count, np.int64), np.empty(count, flat.dtype)
    if starts.size == 2 and flat.size > LONGEST_SEGMENT:
        layout = flat.dtype, flat.shape, flat.strides
        plan_top_k(*layout, count, "magnitude", False, True, thread_count())(flat, values, indices)
    else:
        arguments = flat, starts, firsts, indices, values, starts.size - 1
        _select_segments(bits_dtype(flat.dtype)).run(ceildiv(flat.size, _SPAN), *arguments)
    return indices, values


def weighted_mean(
    indices: Sequence[NDArray[np.int64] | None],
    values: Sequence[NDArray[Any]],
    weights: NDArray[np.float64],
    divisor: float,
    size: int,
) -> NDArray[Any]:
    """Sum in float64, in order. `values` have one dtype; indices of None mean every place."""
    addresses = [
        (0 if where is None else where.ctypes.data, what.ctypes.data, what.size)
        for where, what in zip(indices, values, strict=True)
    ]
    table, out = np.array(addresses, np.int64), np.empty(size, values[0].dtype)
    _mean(out.dtype).run(ceildiv(size, _SPAN), table, weights, out, divisor, size, len(table))
    return out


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
def _accumulate(dtype: np.dtype[Any], has_velocity: bool) -> Task:
    """`update = gradient / loss_scale + momentum * velocity` and `residual + update`, for a span.

    The arrays are flat. Nothing is fused, so that every processor gives the same bits.
    """
    total = register_dtype(dtype)
    vector = lanes_of(total)

    @tile
    def add_span(
        gradient: Pointer,
        residual: Pointer,
        velocity: Pointer,
        new_residual: Pointer,
        new_velocity: Pointer,
        momentum: Value,
        loss_scale: Value,
        start: Value,
        stop: Value,
    ) -> None:
        def add(place: Value, lanes: int) -> None:
            update = (gradient + place).load(lanes) / loss_scale.to(total)
            if has_velocity:
                update += (velocity + place).load(lanes) * momentum.to(total)
                (new_velocity + place).store(update)
            (new_residual + place).store(update + (residual + place).load(lanes))

        length = (stop - start) // _STREAMS & -_RUN
        for run in loop(start + length, start=start, step=_RUN):
            for stream, lane in itertools.product(range(_STREAMS), range(0, _RUN, vector)):
                add(length * stream + run + lane, vector)
        for place in loop(stop, start=start + _STREAMS * length):
            add(place, 0)

    @njit
    def task(
        index: int,
        _scratch: Int64s,
        gradient: Annotated[Pointer, dtype],
        residual: Annotated[Pointer, total],
        velocity: Annotated[Pointer, total],
        new_residual: Annotated[Pointer, total],
        new_velocity: Annotated[Pointer, total],
        momentum: float,
        loss_scale: float,
        size: int,
        span: int,
    ) -> None:
        arrays, start = (gradient, residual, velocity, new_residual, new_velocity), index * span
        add_span(*arrays, momentum, loss_scale, start, min(start + span, size))

    return task


@tile
def _magnitudes(floats: Pointer, length: Value, keys: Pointer) -> None:
    """The floats' bits without their signs, which order them by magnitude, with NaN first."""
    lanes, unsigned = lanes_of(keys.dtype), int(np.iinfo(floats.dtype).max)
    whole = length & -lanes
    for place in loop(whole, step=lanes):
        (keys + place).store((floats + place).load(lanes) & unsigned)
    for place in loop(length, start=whole):
        keys[place] = floats[place] & unsigned


@tile
def _top_positions(keys: Pointer, length: Value, bar: Value, ties_end: Value, out: Pointer) -> None:
    """Where the keys are above `bar`, or equal it before `ties_end`."""
    word, count = keys.dtype, Var(constant(0, np.int64))
    for vector, place, valid in vectors(keys, length):
        early = lane_numbers(word) < (ties_end - place).to(word)
        compact = Compaction(((vector > bar.to(word)) | (vector == bar.to(word)) & early) & valid)
        (out + count.value).store(compact.lane_numbers() + place.to(word))
        count.value += compact.count


@kernel
def _select_segments(bits: np.dtype[Any]) -> Task:
    """`select_segments` on floats' bits, for the segments that start within a span."""
    word = word_dtype(bits)

    @njit
    def task(
        index: int,
        spare: Annotated[Pointer, word],
        flat: Annotated[Pointer, bits],
        starts: Int64s,
        firsts: Int64s,
        indices: Int64s,
        values: Annotated[Pointer, bits],
        segments: int,
    ) -> None:
        keys = spare + 2 * SPARE_KEYS
        length_of_keys = (keys + 2 * LONGEST_SEGMENT).cast(np.int64)
        stop = _first_from(starts, segments, (index + 1) * _SPAN)
        for segment in range(_first_from(starts, segments, index * _SPAN), stop):
            start, first = starts[segment], firsts[segment]
            length, k = starts[segment + 1] - start, firsts[segment + 1] - first
            if not k:
                continue
            _magnitudes(flat + start, length, keys)
            length_of_keys[0] = length
            bar, ties = find_threshold(keys, length_of_keys, 1, 0, k, spare)
            _top_positions(keys, length, bar, end_of_ties(keys, length, bar, ties), spare)
            for place in range(k):
                indices[first + place] = start + spare[place]
                values[first + place] = flat[start + spare[place]]

    return task


@kernel
def _mean(dtype: np.dtype[Any]) -> Task:
    """A span of the mean. `table` has each packet's addresses of indices and values, and count."""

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
