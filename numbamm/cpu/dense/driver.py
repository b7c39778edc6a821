"""The loops around the routines. They count in bytes, so one kernel serves every dtype.

A task owns a block of the result and goes through the whole depth in steps that don't depend on
the size of that block. So the number of threads changes no bit.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from ..kernel import Task, kernel
from ..simd import Bytes, Int64s, Pointer, Value, address_of, tile
from .routine import call


class Loops(NamedTuple):
    """A plan's first words. Four follow for each batch axis: its length, then its three strides."""

    rows: int
    columns: int
    depth: int
    last_depth: int  # that of the last product in the batch
    batch: int
    batch_axes: int
    # Strides of the arrays.
    a_row: int
    a_depth: int
    b_depth: int
    b_column: int
    out_row: int
    out_column: int
    # A task's share, and the steps that it takes.
    task_rows: int
    task_columns: int
    task_batch: int
    depth_step: int
    column_step: int
    # Offsets into the scratch, and strides there.
    packed_a: int
    a_stride: int  # between packed rows; or in A, if it is not packed
    b_stride: int  # between panels, at the start of the scratch; or in B, if it is not packed
    sums: int
    sums_stride: int  # 0 if the sums are kept in `out`
    sum_bytes: int
    # Addresses of the routines. An operand with no packer is read where it lies.
    pack_a: int
    pack_b: int
    multiply: int
    finish: int


_HEADER = len(Loops._fields)
_UNSCALED = int(np.float64(1).view(np.int64))
_address = tile(address_of)


@tile
def _header(plan: Pointer) -> tuple[Value, ...]:
    return tuple(plan[place] for place in range(_HEADER))


@tile
def _bits(number: Value) -> Value:
    return number.view(np.int64)


@kernel
def driver() -> Task:
    @njit
    def task(
        index: int, scratch: Bytes, plan: Int64s, a: Bytes, b: Bytes, out: Bytes, scale: float
    ) -> None:
        loops = Loops(*_header(plan))
        across = _parts(loops.columns, loops.task_columns)
        down = _parts(loops.rows, loops.task_rows)
        left, top = index % across * loops.task_columns, index // across % down * loops.task_rows
        rows = min(loops.task_rows, loops.rows - top)
        columns = min(loops.task_columns, loops.columns - left)
        first = index // (across * down) * loops.task_batch
        for item in range(first, min(first + loops.task_batch, loops.batch)):
            depth = loops.last_depth if item == loops.batch - 1 else loops.depth
            a_at = _address(a) + top * loops.a_row
            b_at = _address(b) + left * loops.b_column
            out_at = _address(out) + top * loops.out_row + left * loops.out_column
            for axis in range(_HEADER, _HEADER + 4 * loops.batch_axes, 4):
                item, place = divmod(item, plan[axis])
                a_at += place * plan[axis + 1]
                b_at += place * plan[axis + 2]
                out_at += place * plan[axis + 3]
            _block(loops, _address(scratch), a_at, b_at, out_at, rows, columns, depth, _bits(scale))

    return task


@njit
def _block(
    loops: Loops,
    scratch: int,
    a: int,
    b: int,
    out: int,
    rows: int,
    columns: int,
    whole_depth: int,
    scale: int,
) -> None:
    packed_a, a_stride = scratch + loops.packed_a, loops.a_stride
    in_place = loops.sums_stride == 0
    sums = out if in_place else scratch + loops.sums
    sums_stride = loops.out_row if in_place else loops.sums_stride
    for step in range(max(_parts(whole_depth, loops.depth_step), 1)):  # no depth gives zeros
        done = step * loops.depth_step
        depth = min(loops.depth_step, whole_depth - done)
        a_at = a + done * loops.a_depth
        if loops.pack_a:
            call(loops.pack_a, (a_at, loops.a_row, loops.a_depth, rows, depth, packed_a, a_stride))
            a_at = packed_a
        for part in range(_parts(columns, loops.column_step)):
            left = part * loops.column_step
            count = min(loops.column_step, columns - left)
            b_at = b + done * loops.b_depth + left * loops.b_column
            if loops.pack_b:
                source = b_at, loops.b_column, loops.b_depth, count, depth
                call(loops.pack_b, source + (scratch, loops.b_stride))  # noqa: RUF005
                b_at = scratch
            sums_at = sums + left * loops.sum_bytes
            operands = a_at, a_stride, b_at, loops.b_stride, rows, count, depth
            call(loops.multiply, operands + (sums_at, sums_stride, int(done == 0)))  # noqa: RUF005
            if done + depth == whole_depth and (scale != _UNSCALED or not in_place):
                target = out + left * loops.out_column, loops.out_row, loops.out_column
                call(loops.finish, (sums_at, sums_stride, rows, count, scale) + target)  # noqa: RUF005


@njit
def _parts(length: int, part: int) -> int:
    return (length + part - 1) // part
