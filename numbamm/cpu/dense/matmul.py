"""Planning `a @ b`: from shapes, strides and dtypes to a path and its routines."""

import functools
import math
from typing import NamedTuple, TypeAlias

from ..plan import WORK, Place, Plan, arguments
from . import sizes
from .arithmetic import Arithmetic, DType, Reader
from .blocking import Path, Shape, choose_blocks
from .dots import multiply_dots
from .driver import Axis, Loops, product_job
from .finish import Writer, finish
from .packed import multiply_packed
from .packing import pack_lines
from .slices import add_slices, cut_in_depth
from .sweeps import multiply_sweeps

ArrayLayout: TypeAlias = tuple[DType, tuple[int, ...], tuple[int, ...]]  # dtype, shape, strides
_A, _B, _BIAS, _OUT = arguments(4)


class View(NamedTuple):
    """A stack of matrices without its memory. Strides are in bytes, and 0 where it is broadcast."""

    dtype: DType
    batch_strides: tuple[int, ...]
    row_stride: int
    column_stride: int

    @classmethod
    def of(cls, layout: ArrayLayout, axes: int) -> "View":
        dtype, shape, given = layout
        strides = [0] * (axes - len(shape))
        strides += [given[axis] if length > 1 else 0 for axis, length in enumerate(shape)]
        return cls(dtype, tuple(strides[:-2]), *strides[-2:])

    def transposed(self) -> "View":
        return View(self.dtype, self.batch_strides, self.column_stride, self.row_stride)


class _OperandRoutines(NamedTuple):
    pack_rows: int
    pack_panels: int
    dots: int
    sweeps: int


@functools.lru_cache(1024)
def plan_matmul(
    a_layout: ArrayLayout,
    b_layout: ArrayLayout,
    out_layout: ArrayLayout,
    result: DType,
    scale: float,
    has_bias: bool,
    threads: int,
) -> Plan:
    """A plan of (a, b, bias, out) for `out = scale * (a @ b) + bias`, computed as `result`.

    Each array has at least two axes, and `out` overlaps neither itself nor an operand. The bias is
    a float64 for each column.
    """
    lengths = out_layout[1]
    if 0 in lengths:
        return Plan([])
    a, b, out = (View.of(layout, len(lengths)) for layout in (a_layout, b_layout, out_layout))
    (*batch, rows, columns), depth = lengths, a_layout[1][-1]
    arithmetic, for_a, for_b, packed, finisher, adder = _routines(
        a.dtype, b.dtype, result, out.dtype
    )
    every_axis = map(Axis, batch, a.batch_strides, b.batch_strides, out.batch_strides)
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
        axes = [Axis(axis.length, axis.b, axis.a, axis.out) for axis in axes]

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
        sums_row=blocks.sums_stride,
        sums_column=arithmetic.word_bytes,
        pack_a=0 if reads_a else for_a.pack_rows,
        pack_b=pack_b,
        multiply=multiply,
        finish=finisher,
        bias_row=8 if swapped else 0,
        bias_column=0 if swapped else 8,
    )
    arrays = *((_B, _A) if swapped else (_A, _B)), _BIAS if has_bias else None, _OUT
    if sliced:
        return _plan_slices(loops, sliced, adder, arrays, scale)
    return Plan([product_job(loops, arrays, scale, axes)])


def _plan_slices(
    loops: Loops, sliced: Shape, adder: int, arrays: tuple[Place, ...], scale: float
) -> Plan:
    """The slices' sums go to the workspace, and a second job adds them up."""
    count, _, columns, depth = sliced
    stride = columns * loops.sums_column
    parts = loops._replace(
        depth=depth,
        last_depth=loops.depth - (count - 1) * depth,
        batch=count,
        out_column=loops.sums_column,
        sums_row=0,
    )
    axis = Axis(count, depth * loops.a_depth, depth * loops.b_depth, stride)
    total = loops._replace(
        last_depth=count,
        depth_step=count,
        task_columns=columns,
        column_step=columns,
        b_stride=stride,
        sums=0,
        sums_row=stride,
        pack_a=0,
        multiply=adder,
    )
    a, b, bias, out = arrays
    jobs = [
        product_job(parts, (a, b, None, WORK), axes=[axis]),
        product_job(total, (None, WORK, bias, out), scale),
    ]
    return Plan(jobs, count * stride)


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
            pack_lines(reader, 0, arithmetic.sum),
            pack_lines(reader, sizes.TILE_VECTORS * arithmetic.lanes, arithmetic.sum),
            multiply_dots(reader),
            multiply_sweeps(reader),
        )
        for reader in (Reader.choose(arithmetic, stored, result) for stored in (a, b))
    )
    finisher = finish(Writer(arithmetic, result, out))
    return arithmetic, for_a, for_b, multiply_packed(arithmetic), finisher, add_slices(arithmetic)
