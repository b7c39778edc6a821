"""Error feedback and the top k for many small tensors, in one job."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from ..._integers import ceildiv
from ..kernel import Task, kernel
from ..simd import (
    Int64s,
    Pointer,
    Value,
    Var,
    constant,
    lane_max,
    loop,
    maximum,
    pointer_at,
    register_dtype,
    tile,
    where,
)
from ..simd.compaction import Compaction
from .arrays import data_address
from .feedback import accumulation
from .keys import bits_dtype, lane_numbers, lanes_of, word_dtype
from .sparse import first_from
from .threshold import SPARE_KEYS, end_of_ties, find_threshold, vectors

LONGEST_SEGMENT = 1 << 16  # its keys must fit a thread's scratch
_PITCH = LONGEST_SEGMENT + 16  # with a vector of slack
_SPAN = 1 << 15  # elements to a task


def select_segments(
    gradients: Sequence[NDArray[Any]],
    starts: NDArray[np.int64],
    firsts: NDArray[np.int64],
    memory: Sequence[NDArray[Any] | None],
    momentum: float,
    loss_scale: float,
) -> tuple[NDArray[np.int64], NDArray[Any]]:
    """The rising indices, and the values, of each gradient's largest magnitudes; NaN first.

    The gradients are contiguous, of one dtype, and none is over `LONGEST_SEGMENT`. Gradient i
    counts as elements `starts[i]` to `starts[i + 1]` of a flat array, and its results are from
    `firsts[i]` to `firsts[i + 1]`. `memory` has the other four arguments of `Device.accumulate`;
    if there is a residual, the selection is from the new one.
    """
    arrays, (residual, velocity, *_) = tuple(gradients), memory
    dtype, count = arrays[0].dtype, int(firsts[-1])
    indices = np.empty(count, np.int64)
    values = np.empty(count, dtype if residual is None else residual.dtype)
    run = _select(dtype, residual is not None, velocity is not None).run
    numbers = momentum, loss_scale, id(arrays), len(arrays)
    run(ceildiv(int(starts[-1]), _SPAN), *memory, starts, firsts, indices, values, *numbers)
    return indices, values


@tile
def _magnitudes(floats: Pointer, length: Value, k: Value, keys: Pointer) -> Value:
    """Store the floats' bits without their signs, which order them by magnitude, with NaN first.

    It gives a floor that k keys reach: the k-th largest of the lanes' maxima, or else 0.
    """
    lanes, unsigned = lanes_of(keys.dtype), int(np.iinfo(floats.dtype).max)
    whole, top = length & -lanes, Var(constant(0, keys.dtype, lanes))
    for place in loop(whole, step=lanes):
        vector = ((floats + place).load(lanes) & unsigned).to(keys.dtype)
        (keys + place).store(vector)
        top.value = maximum(top.value, vector)
    for place in loop(length, start=whole):
        keys[place] = floats[place] & unsigned
    maxima = top.value
    reached_by = sum((maxima[[lane] * lanes] >= maxima).to(keys.dtype) for lane in range(lanes))
    return lane_max(where(k.to(keys.dtype) <= reached_by, maxima, 0)).to(np.int64)


@tile
def _candidates(keys: Pointer, length: Value, floor: Value, positions: Pointer) -> Value:
    """Keep, in order, the keys that reach `floor`, and store where they were. Gives how many."""
    word, count = keys.dtype, Var(constant(0, np.int64))
    for vector, place, valid in vectors(keys, length):
        compact = Compaction((vector >= floor.to(word)) & valid)
        (keys + count.value).store(compact(vector))
        (positions + count.value).store(compact.lane_numbers() + place.to(word))
        count.value += compact.count
    return count.value


@tile
def _keep_top(keys: Pointer, count: Value, bar: Value, ties_end: Value, positions: Pointer) -> None:
    """Keep the positions of the keys that are above `bar`, or equal it before `ties_end`."""
    word, kept = keys.dtype, Var(constant(0, np.int64))
    for vector, place, valid in vectors(keys, count):
        early = lane_numbers(word) < (ties_end - place).to(word)
        compact = Compaction(((vector > bar.to(word)) | (vector == bar.to(word)) & early) & valid)
        (positions + kept.value).store(compact((positions + place).load(vector.lanes)))
        kept.value += compact.count


@kernel
def _select(dtype: np.dtype[Any], has_residual: bool, has_velocity: bool) -> Task:
    """`select_segments` for the gradients that start within a span. `arrays` is a tuple's id."""
    total, accumulate = register_dtype(dtype), accumulation(has_velocity)
    bits = bits_dtype(total if has_residual else dtype)
    word = word_dtype(bits)

    @tile
    def gradient_at(address: Value) -> Pointer:
        return pointer_at(address, dtype)

    @tile
    def ranked(gradient: Pointer, new_residual: Pointer) -> Pointer:
        return (new_residual if has_residual else gradient).cast(bits)

    @njit
    def task(
        index: int,
        spare: Annotated[Pointer, word],
        residual: Annotated[Pointer, total],
        velocity: Annotated[Pointer, total],
        new_residual: Annotated[Pointer, total],
        new_velocity: Annotated[Pointer, total],
        starts: Int64s,
        firsts: Int64s,
        indices: Int64s,
        values: Annotated[Pointer, bits],
        momentum: float,
        loss_scale: float,
        arrays: int,
        segments: int,
    ) -> None:
        keys, positions = spare + 2 * SPARE_KEYS, spare + 2 * SPARE_KEYS + _PITCH
        counts = (positions + _PITCH).cast(np.int64)
        memory = residual, velocity, new_residual, new_velocity
        last = first_from(starts, segments, (index + 1) * _SPAN)
        for segment in range(first_from(starts, segments, index * _SPAN), last):
            start, stop, first = starts[segment], starts[segment + 1], firsts[segment]
            gradient, k = gradient_at(data_address(arrays, segment)), firsts[segment + 1] - first
            if not k:
                continue
            if has_residual:
                accumulate(gradient, *memory, momentum, loss_scale, start, stop)
            floats = ranked(gradient, new_residual + start)
            floor = _magnitudes(floats, stop - start, k, keys)
            counts[0] = count = _candidates(keys, stop - start, floor, positions)
            if count > k:
                bar, ties = find_threshold(keys, counts, 1, 0, k, spare)
                _keep_top(keys, count, bar, end_of_ties(keys, count, bar, ties), positions)
            for place in range(k):
                indices[first + place] = start + positions[place]
                values[first + place] = floats[positions[place]]

    return task
