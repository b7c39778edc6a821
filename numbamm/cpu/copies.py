"""Copies of contiguous floats that change their dtype, or the order of their columns."""

import functools
from typing import Annotated, Any

import numpy as np
from numba import njit

from .._integers import ceildiv
from .floats import DTYPE_CODES, read_floats
from .kernel import Task, kernel
from .plan import Plan
from .simd import Bytes, Int64s, Pointer

TASK_ELEMENTS = 1 << 14


def share_rows(rows: int, width: int) -> tuple[int, int]:
    """How many tasks there are, and how many rows each takes."""
    step = TASK_ELEMENTS // max(width, 1) or 1
    return ceildiv(rows, step), step


@functools.lru_cache(256)
def plan_conversion(count: int, source: np.dtype[Any], target: np.dtype[Any]) -> Plan:
    """A plan of (x, out)."""
    return _convert(target).plan(ceildiv(count, TASK_ELEMENTS), DTYPE_CODES[source], count)


@functools.lru_cache(256)
def plan_permutation(rows: int, columns: int, itemsize: int, *, inverse: bool) -> Plan:
    """A plan of (x, order, out): `out = x[:, order]`, or else `out[:, order] = x`."""
    tasks, step = share_rows(rows, columns)
    return _permute(np.dtype(f"u{itemsize}")).plan(tasks, inverse, rows, columns, step)


@kernel
def _convert(dtype: np.dtype[Any]) -> Task:
    """Floats of any dtype to this one."""

    @njit
    def task(
        index: int, _scratch: Bytes, x: Bytes, out: Annotated[Pointer, dtype], code: int, count: int
    ) -> None:
        first = index * TASK_ELEMENTS
        read_floats(x, code, first, out + first, min(TASK_ELEMENTS, count - first))

    return task


@kernel
def _permute(bits: np.dtype[Any]) -> Task:
    """Gathers or scatters the elements of each row."""

    @njit
    def task(
        index: int,
        _scratch: Bytes,
        x: Annotated[Pointer, bits],
        order: Int64s,
        out: Annotated[Pointer, bits],
        inverse: int,
        rows: int,
        columns: int,
        step: int,
    ) -> None:
        for row in range(index * step, min((index + 1) * step, rows)):
            source, target = x + row * columns, out + row * columns
            if inverse:
                for column in range(columns):
                    target[order[column]] = source[column]
            else:
                for column in range(columns):
                    target[column] = source[order[column]]

    return task
