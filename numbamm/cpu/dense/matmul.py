"""Planning `a @ b`: from shapes, strides and dtypes to a path and its routines."""

import functools
import math
from typing import NamedTuple, TypeAlias

from ..plan import WORK, Place, Plan, arguments
from . import sizes
from .arithmetic import Arithmetic, DType, Reader
from .blocking import Blocks, Path, Shape, choose_blocks
from .dots import multiply_dots
from .driver import Axis, Loops, product_job
from .finish import Writer, finish
from .matrix_tiles import multiply_matrices
from .narrow import choose_narrow
from .packed import multiply_packed
from .packing import pack_lines
from .slices import add_slices, cut_in_depth
from .sweeps import multiply_sweeps

ArrayLayout: TypeAlias = tuple[DType, tuple[int, ...], tuple[int, ...]]  # dtype, shape, strides
_A, _B, _OUT, _BIAS = arguments(4)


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


class Routines(NamedTuple):
    """What one path needs. An operand with no packer is read where it lies."""

    arithmetic: Arithmetic
    pack_a: int
    pack_b: int
    multiply: int
    finish: int
    is_a_plain: bool  # whether it could be read where it lies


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
    """A plan of (a, b, out, bias) for `out = scale * (a @ b) + bias`, computed as `result`.

    Each array has at least two axes, and `out` overlaps neither itself nor an operand. The bias is
    a float64 for each column, and is left out unless `has_bias`.
    """
    lengths = out_layout[1]
    if 0 in lengths:
        return Plan([])
    a, b, out = (View.of(layout, len(lengths)) for layout in (a_layout, b_layout, out_layout))
    (*batch, rows, columns), depth = lengths, a_layout[1][-1]
    every_axis = map(Axis, batch, a.batch_strides, b.batch_strides, out.batch_strides)
    axes = [axis for axis in every_axis if axis.length > 1][::-1]

    # Matrices that share B and follow each other in memory are more rows of one product.
    while axes and axes[0].b == 0:
        if rows == 1:
            a, out = a._replace(row_stride=axes[0].a), out._replace(row_stride=axes[0].out)
        if (axes[0].a, axes[0].out) != (rows * a.row_stride, rows * out.row_stride):
            break
        rows *= axes.pop(0).length

    # The transposed product may have a better path, a shorter first side, or contiguous rows.
    routines = _routines(a.dtype, b.dtype, result, out.dtype)
    other_routines = _routines(b.dtype, a.dtype, result, out.dtype)
    path = _choose_path(routines, rows, columns, depth, a, b)
    other = _choose_path(other_routines, columns, rows, depth, b.transposed(), a.transposed())
    if Path.TALL in (path, other):
        swapped = other is Path.TALL
    elif Path.PACKED not in (path, other):
        swapped = columns < rows
    elif path is other:
        swapped = abs(out.row_stride) < abs(out.column_stride) and rows > 1
    else:
        swapped = path is Path.PACKED
    if swapped:
        a, b, out = b.transposed(), a.transposed(), out.transposed()
        path, rows, columns, routines = other, columns, rows, other_routines
        axes = [Axis(axis.length, axis.b, axis.a, axis.out) for axis in axes]

    arithmetic = routines[path].arithmetic
    shape = Shape(math.prod(axis.length for axis in axes), rows, columns, depth)
    holds_sums = out.dtype == result == arithmetic.sum and out.column_stride == result.itemsize
    sliced = cut_in_depth(arithmetic, shape, b.dtype.itemsize) if path is Path.SWEEPS else None
    blocks = choose_blocks(arithmetic, path, sliced or shape, holds_sums, threads)
    loops = make_loops(path, routines[path], shape, blocks, a, b, out)
    if swapped and has_bias:
        loops = loops._replace(bias_row=loops.bias_column, bias_column=0)
    arrays = *((_B, _A) if swapped else (_A, _B)), _BIAS if has_bias else None, _OUT
    if sliced:
        return _plan_slices(loops, sliced, add_slices(arithmetic), arrays, scale)
    return Plan([product_job(loops, arrays, scale, axes)])


def make_loops(
    path: Path, routines: Routines, shape: Shape, blocks: Blocks, a: View, b: View, out: View
) -> Loops:
    in_place = {Path.DOTS: b.column_stride, Path.SWEEPS: b.row_stride}
    b_stride = blocks.panel_stride if routines.pack_b else in_place[path]
    reads_a = _can_read(routines, a, shape.depth) and _is_best_unpacked(a, path, blocks.task)
    return Loops(
        rows=shape.rows,
        columns=shape.columns,
        depth=shape.depth,
        last_depth=shape.depth,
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
        sums_column=routines.arithmetic.word_bytes,
        pack_a=0 if reads_a else routines.pack_a,
        pack_b=routines.pack_b,
        multiply=routines.multiply,
        finish=routines.finish,
    )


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


def _choose_path(
    routines: dict[Path, Routines], rows: int, columns: int, depth: int, a: View, b: View
) -> Path:
    tall = routines[Path.TALL]
    is_tall = columns in sizes.TALL_COLUMNS and rows >= 4 * columns and _can_read(tall, a, depth)
    if is_tall and tall.arithmetic.words(depth) >= sizes.LEAST_TALL_DEPTH:
        return Path.TALL
    if rows <= sizes.SKINNY_ROWS and depth:
        lanes, word_depth = tall.arithmetic.lanes, routines[Path.DOTS].arithmetic.word_depth
        # Adding up a dot product's lanes costs more than packing B would, unless it is long.
        if b.row_stride == b.dtype.itemsize and depth >= max(lanes, 4 * rows) * word_depth:
            return Path.DOTS
        if b.column_stride == b.dtype.itemsize and columns >= sizes.SWEEP_VECTORS * lanes:
            return Path.SWEEPS
    return Path.PACKED


def _can_read(routines: Routines, a: View, depth: int) -> bool:
    """Whether A's rows are whole words as they lie."""
    is_whole = depth % routines.arithmetic.word_depth == 0
    return routines.is_a_plain and is_whole and a.column_stride == a.dtype.itemsize


def _is_best_unpacked(a: View, path: Path, task: Shape) -> bool:
    """Rows that are already words gain little from packing, unless they are read many times."""
    crowded = path is Path.DOTS or a.row_stride % sizes.CACHE_WAY == 0
    most_columns = sizes.CROWDED_A_COLUMNS if crowded else sizes.UNPACKED_A_COLUMNS
    return path is Path.TALL or task.columns <= most_columns


@functools.cache
def _routines(a: DType, b: DType, result: DType, out: DType) -> dict[Path, Routines]:
    """All that these dtypes can need, so that no new shape waits for the compiler."""
    wide, routines = Arithmetic.choose(a, b, result), {}
    finisher = finish(Writer(wide, result, out))
    for path in Path:
        is_skinny = path in (Path.DOTS, Path.SWEEPS)
        arithmetic = wide if is_skinny else choose_narrow(a, b, result) or wide
        for_a = Reader.choose(arithmetic, a, result, is_b=False)
        for_b = Reader.choose(arithmetic, b, result, is_b=True)
        # Sweeps have the stride of packed A built in, and the matrix unit reads whole tiles.
        is_a_plain = for_a.is_plain() and path is not Path.SWEEPS and not arithmetic.on_matrix_unit
        if is_skinny:
            pack_b, multiply = 0, (multiply_dots if path is Path.DOTS else multiply_sweeps)(for_b)
        else:
            pack_b = pack_lines(for_b, True, arithmetic.sum)
            multiplier = multiply_matrices if arithmetic.on_matrix_unit else multiply_packed
            multiply = multiplier(arithmetic)
        pack_a = pack_lines(for_a, False, arithmetic.sum)
        routines[path] = Routines(arithmetic, pack_a, pack_b, multiply, finisher, is_a_plain)
    add_slices(wide)
    return routines
