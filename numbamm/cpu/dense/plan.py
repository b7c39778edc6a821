"""From shapes, strides and dtypes to the words that steer the driver."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..kernel import Kernel
from . import sizes
from .arithmetic import Arithmetic, DType, Reader
from .blocking import Path, Shape, choose_blocks
from .dots import multiply_dots
from .driver import Loops, driver
from .finish import Writer, finish
from .packed import multiply_packed
from .packing import pack
from .slices import add_slices, cut_in_depth
from .sweeps import multiply_sweeps


class View(NamedTuple):
    """A stack of matrices without its memory. Strides are in bytes, and 0 where it is broadcast."""

    dtype: DType
    batch_strides: tuple[int, ...]
    row_stride: int
    column_stride: int

    def transposed(self) -> "View":
        return View(self.dtype, self.batch_strides, self.column_stride, self.row_stride)


class Product(NamedTuple):
    kernel: Kernel
    tasks: int
    words: NDArray[np.int64]
    swapped: bool
    slice_bytes: int = 0  # if it is cut in depth: the room for the slices' sums,
    total: NDArray[np.int64] | None = None  # and the words that add them up

    def run(self, a: NDArray[Any], b: NDArray[Any], out: NDArray[Any], scale: float) -> None:
        kernel, tasks, words, swapped, slice_bytes, total = self
        if swapped:
            a, b = b, a
        if total is None:
            kernel.run(tasks, words, a, b, out, scale)
        else:
            slices = np.empty(slice_bytes, np.uint8)
            kernel.run(tasks, words, a, b, slices, 1.0)
            kernel.run(1, total, None, slices, out, scale)


class _Axis(NamedTuple):
    length: int
    a: int
    b: int
    out: int


class _OperandRoutines(NamedTuple):
    pack_rows: int
    pack_panels: int
    dots: int
    sweeps: int


def plan_product(
    batch: tuple[int, ...],
    rows: int,
    columns: int,
    depth: int,
    a: View,
    b: View,
    out: View,
    result: DType,
    threads: int,
) -> Product:
    """Plan `out = a @ b`. `out` must not be empty, nor overlap itself or an operand."""
    arithmetic, for_a, for_b, packed, finisher, adder = _routines(
        a.dtype, b.dtype, result, out.dtype
    )
    every_axis = map(_Axis, batch, a.batch_strides, b.batch_strides, out.batch_strides)
    axes = [axis for axis in every_axis if axis.length > 1][::-1]

    # Matrices that share B and follow each other in memory are more rows of one product.
    while axes and axes[0].b == 0:
        if rows == 1:
            a, out = a._replace(row_stride=axes[0].a), out._replace(row_stride=axes[0].out)
        if (axes[0].a, axes[0].out) != (rows * a.row_stride, rows * out.row_stride):
            break
        rows *= axes.pop(0).length

    # The transposed product puts the short side first, or else makes `out`'s rows contiguous.
    path = _choose_path(arithmetic, rows, columns, depth, b)
    other = _choose_path(arithmetic, columns, rows, depth, a.transposed())
    if Path.PACKED not in (path, other):
        swapped = columns < rows
    elif path is other:
        swapped = abs(out.row_stride) < abs(out.column_stride) and rows > 1
    else:
        swapped = path is Path.PACKED
    if swapped:
        a, b, out = b.transposed(), a.transposed(), out.transposed()
        path, rows, columns, for_a, for_b = other, columns, rows, for_b, for_a
        axes = [_Axis(axis.length, axis.b, axis.a, axis.out) for axis in axes]

    shape = Shape(math.prod(axis.length for axis in axes), rows, columns, depth)
    holds_sums = out.dtype == result == arithmetic.sum and out.column_stride == result.itemsize
    sliced = cut_in_depth(arithmetic, shape, b.dtype.itemsize) if path is Path.SWEEPS else None
    blocks = choose_blocks(arithmetic, path, sliced or shape, holds_sums, threads)
    if path is Path.PACKED:
        pack_b, multiply, b_stride = for_b.pack_panels, packed, blocks.panel_stride
    elif path is Path.DOTS:
        pack_b, multiply, b_stride = 0, for_b.dots, b.column_stride
    else:
        pack_b, multiply, b_stride = 0, for_b.sweeps, b.row_stride
    reads_a = a.dtype == result == arithmetic.factor == arithmetic.sum and _is_best_unpacked(
        a, path, blocks.task
    )
    loops = Loops(
        rows=rows,
        columns=columns,
        depth=depth,
        last_depth=depth,
        batch=shape.batch,
        batch_axes=len(axes),
        a_row=a.row_stride,
        a_depth=a.column_stride,
        b_depth=b.row_stride,
        b_column=b.column_stride,
        out_row=out.row_stride,
        out_column=out.column_stride,
        task_rows=blocks.task.rows,
        task_columns=blocks.task.columns,
        task_batch=blocks.task.batch,
        depth_step=blocks.task.depth,
        column_step=blocks.column_step,
        packed_a=blocks.packed_a,
        a_stride=a.row_stride if reads_a else blocks.packed_a_stride,
        b_stride=b_stride,
        sums=blocks.sums,
        sums_stride=blocks.sums_stride,
        sum_bytes=arithmetic.word_bytes,
        pack_a=0 if reads_a else for_a.pack_rows,
        pack_b=pack_b,
        multiply=multiply,
        finish=finisher,
    )
    if sliced:
        return _sliced_product(loops, sliced, sliced.count(blocks.task), swapped, adder)
    return Product(driver(), shape.count(blocks.task), _words(loops, *axes), swapped)


def _sliced_product(loops: Loops, sliced: Shape, tasks: int, swapped: bool, adder: int) -> Product:
    count, _, columns, depth = sliced
    stride = columns * loops.sum_bytes
    parts = loops._replace(
        depth=depth,
        last_depth=loops.depth - (count - 1) * depth,
        batch=count,
        batch_axes=1,
        out_column=loops.sum_bytes,
        sums_stride=0,
    )
    axis = _Axis(count, depth * loops.a_depth, depth * loops.b_depth, stride)
    total = loops._replace(
        last_depth=count,
        depth_step=count,
        task_columns=columns,
        column_step=columns,
        b_stride=stride,
        sums=0,
        sums_stride=stride,
        pack_a=0,
        multiply=adder,
    )
    return Product(driver(), tasks, _words(parts, axis), swapped, count * stride, _words(total))


def _words(loops: Loops, *axes: _Axis) -> NDArray[np.int64]:
    return np.fromiter(itertools.chain(loops, *axes), np.int64)


def _choose_path(arithmetic: Arithmetic, rows: int, columns: int, depth: int, b: View) -> Path:
    if rows <= sizes.SKINNY_ROWS and depth:
        # Adding up a dot product's lanes costs more than packing B would, unless it is long.
        long = depth >= max(arithmetic.lanes, 4 * rows) * arithmetic.word_depth
        if b.row_stride == b.dtype.itemsize and long:
            return Path.DOTS
        if b.column_stride == b.dtype.itemsize and columns >= sizes.TILE_VECTORS * arithmetic.lanes:
            return Path.SWEEPS
    return Path.PACKED


def _is_best_unpacked(a: View, path: Path, task: Shape) -> bool:
    """Rows that are already words gain little from packing, unless they are read many times."""
    if a.column_stride != a.dtype.itemsize or path is Path.SWEEPS:
        return False
    crowded = path is Path.DOTS or a.row_stride % sizes.CACHE_WAY == 0
    return task.columns <= (sizes.CROWDED_A_COLUMNS if crowded else sizes.UNPACKED_A_COLUMNS)


@functools.cache
def _routines(
    a: DType, b: DType, result: DType, out: DType
) -> tuple[Arithmetic, _OperandRoutines, _OperandRoutines, int, int, int]:
    """All that these dtypes can need, so that no new shape waits for the compiler."""
    arithmetic = Arithmetic.choose(a, b, result)
    for_a, for_b = (
        _OperandRoutines(
            pack(reader, False), pack(reader, True), multiply_dots(reader), multiply_sweeps(reader)
        )
        for reader in (Reader.choose(arithmetic, stored, result) for stored in (a, b))
    )
    finisher = finish(Writer(arithmetic, result, out))
    return arithmetic, for_a, for_b, multiply_packed(arithmetic), finisher, add_slices(arithmetic)
