"""The loops around the routines. They count in bytes, so one kernel serves every dtype.

A task owns a block of the result and goes through the whole depth in steps that don't depend on
the size of that block. So the number of threads changes no bit.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numba import njit

from ..._integers import ceildiv
from ..kernel import Task, kernel
from ..plan import Job, Place
from ..simd import Bytes, Int64s, Pointer, Value, as_address, tile
from .routine import call


class Loops(NamedTuple):
    """The numbers that steer the driver. Strides and offsets are in bytes."""

    rows: int
    columns: int
    depth: int
    last_depth: int  # that of the last product in the batch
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
    depth_step: int
    column_step: int
    # The operands and the sums, as `multiply` finds them.
    a_stride: int  # between packed rows; or in A, if it is not packed
    b_stride: int  # between panels, at the start of the scratch; or in B, if it is not packed
    sums_row: int  # 0 if the sums are kept in `out`
    sums_column: int  # 0 if each column step is finished before the next begins
    # Addresses of the routines. An operand with no packer is read where it lies.
    multiply: int
    finish: int
    pack_a: int = 0
    pack_b: int = 0
    # Offsets into the scratch.
    packed_a: int = 0
    sums: int = 0
    batch: int = 1
    task_batch: int = 1
    bias_row: int = 0  # the bias runs down the rows where the transposed product is computed
    bias_column: int = 8
    adds: int = 0  # whether the result is added to `out`
    skipped: int = 0  # rows of a quantized B's first panel that are not B's


class Axis(NamedTuple):
    """An axis of the batch: its length, and the three arrays' strides along it."""

    length: int
    a: int
    b: int
    out: int


def product_job(
    loops: Loops, arrays: Sequence[Place], scale: float = 1.0, axes: Sequence[Axis] = ()
) -> Job:
    """The job on (a, b, bias, out). The axes of the batch are given from the innermost."""
    blocks = ceildiv(loops.rows, loops.task_rows) * ceildiv(loops.columns, loops.task_columns)
    tasks = ceildiv(loops.batch, loops.task_batch) * blocks
    words = np.fromiter(itertools.chain(loops, *axes), np.int64)
    return _driver().job(tasks, words, *arrays, len(axes), scale)


_LOOP_WORDS, _AXIS_WORDS = len(Loops._fields), len(Axis._fields)
_UNSCALED = int(np.float64(1).view(np.int64))


@tile
def _loop_words(words: Pointer) -> tuple[Value, ...]:
    return tuple(words[place] for place in range(_LOOP_WORDS))


@tile
def _bits(number: Value) -> Value:
    return number.view(np.int64)


@kernel
def _driver() -> Task:
    """`out = scale * (a @ b) + bias`. `words` holds `Loops`, then an `Axis` for each of `axes`."""

    @njit
    def task(
        index: int,
        scratch: Bytes,
        words: Int64s,
        a: Bytes,
        b: Bytes,
        bias: Bytes,
        out: Bytes,
        axes: int,
        scale: float,
    ) -> None:
        loops = Loops(*_loop_words(words))
        across = ceildiv(loops.columns, loops.task_columns)
        down = ceildiv(loops.rows, loops.task_rows)
        left, top = index % across * loops.task_columns, index // across % down * loops.task_rows
        first = index // (across * down) * loops.task_batch
        for item in range(first, min(first + loops.task_batch, loops.batch)):
            depth = loops.last_depth if item == loops.batch - 1 else loops.depth
            a_at, b_at, out_at = as_address(a), as_address(b), as_address(out)
            for axis in range(_LOOP_WORDS, _LOOP_WORDS + _AXIS_WORDS * axes, _AXIS_WORDS):
                item, place = divmod(item, words[axis])
                a_at += place * words[axis + 1]
                b_at += place * words[axis + 2]
                out_at += place * words[axis + 3]
            arrays = a_at, b_at, as_address(bias), out_at
            _block(loops, as_address(scratch), arrays, top, left, depth, _bits(scale))

    return task


@njit
def _block(
    loops: Loops,
    scratch: int,
    arrays: tuple[int, int, int, int],
    top: int,
    first_column: int,
    whole_depth: int,
    scale: int,
) -> None:
    """The task's block of one product, whose corner is at row `top` and `first_column`."""
    a, b, bias, out = arrays
    rows = min(loops.task_rows, loops.rows - top)
    columns = min(loops.task_columns, loops.columns - first_column)
    in_place = loops.sums_row == 0
    for step in range(max(ceildiv(whole_depth, loops.depth_step), 1)):  # no depth gives zeros
        done = step * loops.depth_step
        depth = min(loops.depth_step, whole_depth - done)
        a_at = a + top * loops.a_row + done * loops.a_depth
        if loops.pack_a:
            source = a_at, loops.a_row, loops.a_depth, rows, depth
            a_at = scratch + loops.packed_a
            call(loops.pack_a, source, (a_at, loops.a_stride))
        for part in range(ceildiv(columns, loops.column_step)):
            offset = part * loops.column_step
            left, count = first_column + offset, min(loops.column_step, columns - offset)
            b_at = b + done * loops.b_depth + left * loops.b_column
            if loops.pack_b:
                source = b_at, loops.b_column, loops.b_depth, count, depth
                b_at = scratch
                call(loops.pack_b, source, (b_at, loops.b_stride, left, loops.skipped))
            out_at = out + top * loops.out_row + left * loops.out_column
            sums_at = scratch + loops.sums + offset * loops.sums_column
            sums = (out_at, loops.out_row) if in_place else (sums_at, loops.sums_row)
            operands = a_at, loops.a_stride, b_at, loops.b_stride, rows, count, depth
            call(loops.multiply, operands, sums, (int(done == 0),))
            if done + depth == whole_depth and (scale != _UNSCALED or bias or not in_place):
                bias_at = bias + top * loops.bias_row + left * loops.bias_column if bias else 0
                terms = scale, bias_at, loops.bias_row, loops.bias_column, loops.adds
                target = out_at, loops.out_row, loops.out_column
                call(loops.finish, sums, (rows, count), terms, target)
