"""The mean of sparse vectors."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from ..._integers import ceildiv
from ..kernel import Task, kernel
from ..simd import Doubles, Int64s, Pointer, Value, pointer_at, tile

_SPAN = 1 << 15  # elements to a task: their sums stay in the second-level cache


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
def first_from(indices: Int64s, count: int, start: int) -> int:
    """The place of the first index that is at least `start`."""
    low, high = 0, count
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if indices[middle] < start else (low, middle)
    return low


@tile
def is_null(pointer: Pointer) -> Value:
    return pointer.is_null()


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
            if is_null(indices):
                for place in range(span):
                    sums[place] += weight * values[start + place]
                continue
            for place in range(first_from(indices, count, start), count):
                offset = indices[place] - start
                if not 0 <= offset < span:
                    break
                sums[offset] += weight * values[place]
        for place in range(span):
            out[start + place] = sums[place] / divisor

    return task
