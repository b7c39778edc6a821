"""Measuring how much of a change to weights is left once they are rounded."""

from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from ..._integers import ceildiv
from ..kernel import Task, kernel
from ..simd import Bytes, Doubles, Pointer, Value, Var, constant, lane_sum, tile
from ..transformer.vectors import LANES, spans

_TASK_ELEMENTS = 1 << 15


def survival_sums(rounded: NDArray[Any], goal: NDArray[Any], change: NDArray[Any]) -> NDArray[Any]:
    """The sums of `change ** 2`, `error * change` and `error ** 2`, where `error = rounded - goal`.

    The arrays are contiguous floats, none smaller than `goal`. The sums are float64.
    """
    arrays, sums = (rounded, goal, change), np.zeros((ceildiv(goal.size, _TASK_ELEMENTS), 3))
    _sum_products(*(array.dtype for array in arrays)).run(len(sums), *arrays, sums, goal.size)
    return sums.sum(0)  # type: ignore[no-any-return]


@kernel
def _sum_products(*dtypes: np.dtype[Any]) -> Task:
    """Each task writes the three sums over its elements to its own row of `sums`."""

    @tile
    def add_up(
        rounded: Pointer, goal: Pointer, change: Pointer, start: Value, count: Value, sums: Pointer
    ) -> None:
        arrays = [p.cast(t) + start for p, t in zip((rounded, goal, change), dtypes, strict=True)]
        totals = {n: [Var(constant(0, np.float64, n)) for _ in range(3)] for n in (LANES, 0)}
        for i, lanes in spans(count):
            after, exact, wanted = ((array + i).load(lanes).to(np.float64) for array in arrays)
            factors = (wanted, wanted), (after - exact, wanted), (after - exact, after - exact)
            for total, (a, b) in zip(totals[lanes], factors, strict=True):
                total.value += a * b
        for place, (vector, rest) in enumerate(zip(*totals.values(), strict=True)):
            sums[place] = lane_sum(vector.value) + rest.value

    @njit
    def task(
        index: int,
        _scratch: Bytes,
        new: Bytes,
        goal: Bytes,
        change: Bytes,
        sums: Doubles,
        size: int,
    ) -> None:
        start = index * _TASK_ELEMENTS
        add_up(new, goal, change, start, min(_TASK_ELEMENTS, size - start), sums + 3 * index)

    return task
