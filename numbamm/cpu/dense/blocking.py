"""Cutting a product into tasks that fit the caches and the scratch, and keep every thread busy."""

import enum
from typing import NamedTuple

from ..._integers import ceildiv, round_up
from ..pool import SCRATCH_BYTES
from . import sizes
from .arithmetic import Arithmetic
from .packed import packed_row_bytes
from .sizes import LINE


class Path(enum.Enum):
    PACKED = enum.auto()  # both operands in cache-sized blocks
    TALL = enum.auto()  # the same tiles, on a narrow B and an A that is read once, where it lies
    DOTS = enum.auto()  # a few rows times B's contiguous columns
    SWEEPS = enum.auto()  # a few rows times B's contiguous rows


class Shape(NamedTuple):
    batch: int
    rows: int
    columns: int
    depth: int

    def count(self, task: "Shape") -> int:
        """The number of such tasks that cover this product."""
        down, across = ceildiv(self.rows, task.rows), ceildiv(self.columns, task.columns)
        return ceildiv(self.batch, task.batch) * down * across


class Blocks(NamedTuple):
    """A task's size, whose depth is that of one step, and the layout of its scratch."""

    task: Shape
    column_step: int
    panel_stride: int
    packed_a: int
    packed_a_stride: int
    sums: int
    sums_stride: int


def choose_blocks(
    arithmetic: Arithmetic, path: Path, shape: Shape, holds_sums: bool, threads: int
) -> Blocks:
    """`holds_sums` says whether `out` has the dtype and the layout of sums."""
    batch, rows, columns, depth = shape
    work = batch * (max(rows, sizes.READING_COST) * columns * max(depth, 1) + sizes.PRODUCT_COST)
    threads = max(min(threads, work // sizes.THREAD_WORK), 1)
    task_batch = ceildiv(batch, 2 * sizes.TASKS_PER_THREAD * threads) if threads > 1 else batch
    if path is Path.TALL:
        return _tall_blocks(arithmetic, shape, task_batch, holds_sums, threads)
    if path is Path.PACKED:
        return _packed_blocks(arithmetic, shape, task_batch, holds_sums, threads)
    return _skinny_blocks(arithmetic, path, shape, task_batch, holds_sums, threads)


def _packed_blocks(
    arithmetic: Arithmetic, shape: Shape, task_batch: int, holds_sums: bool, threads: int
) -> Blocks:
    size, width = arithmetic.word_bytes, sizes.TILE_VECTORS * arithmetic.lanes
    height = sizes.MATRIX_ROWS if arithmetic.on_matrix_unit else sizes.TILE_ROWS
    most_words = sizes.BLOCK_DEPTH[size]
    if shape.rows <= sizes.SHALLOW_BLOCK_ROWS:
        most_words //= arithmetic.word_depth
    words = even_step(arithmetic.words(shape.depth), most_words, sizes.DEPTH_UNIT)
    panel_stride = _odd_lines((words + 1) * arithmetic.lanes * size)  # a spare word: see `backward`
    most_step = min(sizes.B_BLOCK_BYTES // (words * width * size), sizes.MOST_TILES_ACROSS) * width
    packed_a, a_stride = most_step // arithmetic.lanes * panel_stride, packed_row_bytes(arithmetic)

    room = SCRATCH_BYTES - packed_a
    most_rows = (room if holds_sums else room // 3) // a_stride
    if shape.columns <= most_step and shape.rows > 4 * sizes.NARROW_BLOCK_ROWS:
        most_rows = min(most_rows, sizes.NARROW_BLOCK_ROWS)
    rows = even_step(shape.rows, most_rows, height)
    most_columns = (room // rows - a_stride - 2 * LINE) // size
    columns = even_step(shape.columns, shape.columns + width if holds_sums else most_columns, width)

    task = Shape(task_batch, rows, columns, words * arithmetic.word_depth)
    if threads > 1:
        task = _shared(shape, task, height, width, threads)
    return Blocks(
        task=task,
        column_step=even_step(task.columns, most_step, width),
        panel_stride=panel_stride,
        packed_a=packed_a,
        packed_a_stride=a_stride,
        sums=packed_a + task.rows * a_stride,
        sums_stride=0 if holds_sums else _odd_lines(task.columns * size),
    )


def _tall_blocks(
    arithmetic: Arithmetic, shape: Shape, task_batch: int, holds_sums: bool, threads: int
) -> Blocks:
    """Steps are as deep as the second cache allows, since each is one run of a row of A."""
    size, lanes = arithmetic.word_bytes, arithmetic.lanes
    columns = round_up(shape.columns, lanes)
    most_words = min(sizes.B_BLOCK_BYTES // (columns * size), sizes.MOST_TALL_DEPTH)
    words = even_step(arithmetic.words(shape.depth), most_words, sizes.DEPTH_UNIT)
    panel_stride, sums_stride = _odd_lines(words * lanes * size), _odd_lines(columns * size)
    sums = columns // lanes * panel_stride
    down = round_up(ceildiv(shape.rows, sizes.MOST_TALL_ROWS), ceildiv(threads, shape.batch))
    rows = round_up(ceildiv(shape.rows, down), sizes.TILE_ROWS)
    return Blocks(
        task=Shape(task_batch, rows, columns, words * arithmetic.word_depth),
        column_step=columns,
        panel_stride=panel_stride,
        packed_a=0,
        packed_a_stride=0,
        sums=sums,
        sums_stride=0 if holds_sums else sums_stride,
    )


def _shared(shape: Shape, largest: Shape, height: int, width: int, threads: int) -> Shape:
    """The task that ends soonest. Smaller ones share out more evenly, but each packs for itself."""

    def time(task: Shape) -> float:
        cost = task.rows * task.columns + sizes.PACKING_COST * (task.rows + task.columns)
        return (ceildiv(shape.count(task), threads) + sizes.STRAGGLING) * cost

    if largest.batch > 1:
        return largest
    least_down = ceildiv(shape.rows, largest.rows)
    least_across = ceildiv(shape.columns, largest.columns)
    tasks = []
    for down in range(least_down, least_down + threads + 1):
        rows = round_up(ceildiv(shape.rows, down), height)
        bands = shape.batch * down
        least_waves = ceildiv(bands * least_across, threads)
        for waves in least_waves, least_waves + 1, 2 * least_waves + 2:
            columns = round_up(ceildiv(shape.columns, waves * threads // bands), width)
            tasks.append(Shape(1, rows, columns, largest.depth))
    return min(tasks, key=time)


def _skinny_blocks(
    arithmetic: Arithmetic,
    path: Path,
    shape: Shape,
    task_batch: int,
    holds_sums: bool,
    threads: int,
) -> Blocks:
    size, width = arithmetic.word_bytes, sizes.WIDE_VECTORS * arithmetic.lanes
    most_words = (
        sizes.SKINNY_A_BYTES // (shape.rows * size)
        if path is Path.DOTS
        else sizes.BLOCK_DEPTH[size]
    )
    words = even_step(arithmetic.words(shape.depth), most_words, 4 * LINE // size)

    # A sweep reads along B's rows, so narrow tasks would break up its streams.
    share = threads * (sizes.TASKS_PER_THREAD if path is Path.DOTS and threads > 1 else 1)
    share = min(share, max(threads, shape.batch * shape.columns // sizes.LEAST_DOT_COLUMNS))
    parts = ceildiv(shape.columns, sizes.SKINNY_SUMS_BYTES // (shape.rows * size))
    if shape.batch < share:
        parts = round_up(parts, ceildiv(share, shape.batch))
    unit = width if path is Path.SWEEPS else sizes.DOT_COLUMNS
    columns = round_up(ceildiv(shape.columns, parts), unit)

    a_stride = _odd_lines(words * size) if path is Path.DOTS else packed_row_bytes(arithmetic)
    in_place = holds_sums and path is Path.SWEEPS and shape.depth <= sizes.IN_PLACE_SWEEP_DEPTH
    return Blocks(
        task=Shape(task_batch, shape.rows, columns, words * arithmetic.word_depth),
        column_step=columns,
        panel_stride=0,
        packed_a=LINE,
        packed_a_stride=a_stride,
        sums=LINE + shape.rows * a_stride,
        sums_stride=0 if in_place else _odd_lines(columns * size),
    )


def even_step(length: int, most: int, unit: int) -> int:
    """A multiple of `unit`, up to `most`, that cuts a length into few and nearly equal parts."""
    length = max(length, 1)
    return round_up(ceildiv(length, ceildiv(length, most - most % unit)), unit)


def _odd_lines(size: int) -> int:
    """A stride for rows of this size that spreads them over all of a cache's sets."""
    return (ceildiv(size, LINE) | 1) * LINE
