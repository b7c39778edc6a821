"""`g @ q` for a quantized q: the packed product, with a packer that decodes a block of q."""

import functools

import numpy as np
from ml_dtypes import bfloat16

from ..._integers import ceildiv
from ...formats.layout import Layout
from ...formats.panels import PANEL_ROWS, panel_block_bytes
from ..copies import plan_permutation
from ..plan import Plan, Workspace, arguments
from ..simd import Pointer, Value, cases, loop, minimum, stack, transpose, when, where
from ..strips import LANES, STRIPS, Strip
from .arithmetic import Arithmetic, DType, Reader, rounded
from .blocking import Path, Shape, choose_blocks
from .driver import product_job
from .finish import Writer, finish
from .matmul import Routines, View, make_loops
from .narrow import choose_narrow
from .packed import multiply_packed
from .packing import pack_lines
from .routine import routine
from .sizes import LINE, TILE_VECTORS

_AHEAD = 2  # panels between the one being decoded and the one being fetched


@functools.lru_cache(1024)
def plan_backward(
    layout: Layout,
    skipped: int,
    shape: tuple[int, int],
    has_order: bool,
    rows: int,
    dtype: DType,
    scale: float,
    threads: int,
) -> Plan:
    """A plan of (panels, order, g, out) for `out = scale * (g @ q)`. `order` is `Storage.order`.

    g and `out` are contiguous floats of one dtype, and q starts at row `skipped` of its panels.
    Where the processor multiplies pairs of bfloat16, such a g meets weights rounded to bfloat16.
    """
    (depth, columns), size = shape, dtype.itemsize
    wide, pairs = Arithmetic.choose(dtype, dtype, dtype), choose_narrow(dtype, dtype, dtype)
    arithmetic = pairs if pairs and not pairs.on_matrix_unit else wide
    for_g = Reader.choose(arithmetic, dtype, dtype, is_b=False)
    routines = Routines(
        arithmetic,
        pack_lines(for_g, False, arithmetic.sum),
        _decode_panels(layout, arithmetic),
        multiply_packed(arithmetic),
        finish(Writer(wide, dtype, dtype)),
        for_g.is_plain(),
    )
    product = Shape(1, rows, columns, depth)
    blocks = choose_blocks(arithmetic, Path.PACKED, product, dtype == arithmetic.sum, threads)
    strides = (
        (depth * size, size),
        (layout.blocks_in(columns) * layout.block_bytes, 0),
        (columns * size, size),
    )
    views = (View(dtype, (), *each) for each in strides)
    loops = make_loops(Path.PACKED, routines, product, blocks, *views)._replace(skipped=skipped)

    (panels, order, g, out), work = arguments(4), Workspace()
    stored = work.take(rows * columns * size) if has_order else out
    jobs = [product_job(loops, (g, panels, None, stored), scale)]
    if has_order:
        jobs += plan_permutation(rows, columns, size, inverse=True).on(stored, order, out)
    return Plan(jobs, work.nbytes)


@routine
def _decode_panels(
    layout: Layout,
    arithmetic: Arithmetic,
    /,
    source: Pointer,
    _column_stride: Value,
    row_bytes: Value,
    columns: Value,
    rows: Value,
    target: Pointer,
    target_stride: Value,
    left: Value,
    skipped: Value,
) -> None:
    """From quantized panels, whose lanes are rows, to panels of B, whose lanes are columns.

    The block starts at column `left` and row `skipped` of `source`. Rows outside it are decoded
    too, into the spare word after each panel of B. A word of bfloat16 holds two rows.
    """
    lanes, block_bytes = arithmetic.lanes, panel_block_bytes(layout)
    piece = min(TILE_VECTORS * lanes, 32)  # columns at a time: it divides `left`, and every block
    piece_bytes = block_bytes * piece // layout.block_size
    by_column = stack(np.float32, piece * PANEL_ROWS)

    def decode(block: Pointer, part: Value) -> None:
        for chosen in cases(part, range(layout.block_size // piece)):
            for index in loop(STRIPS):
                strip = Strip(layout, block, index)
                for column in range(0, piece, 4):
                    weights = layout.weights(strip, (chosen * piece + column) // 4)
                    for place, vector in enumerate(weights, column):
                        (by_column + index * LANES + place * PANEL_ROWS).store(vector)

    def store(panel: Pointer, vectors: list[Value], first: Value) -> None:
        """Neighbouring rows of B, from row `first`, which may be negative."""

        def place(word: Value) -> Pointer:
            spare = arithmetic.words(rows).view(np.uint64)
            return panel + minimum(word.view(np.uint64), spare) * lanes

        if arithmetic.word_depth == 1:
            for n, vector in enumerate(vectors):
                place(first + n).store(vector)
            return
        halves = [
            where(first + n < rows, rounded(vector, np.dtype(bfloat16)).view(np.uint32), 0)
            for n, vector in enumerate(vectors)
        ]
        words = [place((first + n) >> 1).cast(np.uint32) for n in range(0, lanes + 1, 2)]
        with when(first & 1 == 0):
            for word, low, high in zip(words, halves[::2], halves[1::2], strict=False):
                word.store(low >> 16 | high)
        with when(first & 1 == 1):  # the first word was begun by the row before these
            lows = words[0].load(lanes) & 0xFFFF, *(half >> 16 for half in halves[1::2])
            for word, low, high in zip(words, lows, halves[::2], strict=False):
                word.store(low | high)
            words[-1].store(lows[-1])

    for top in loop(skipped + rows, step=PANEL_ROWS):
        for done in loop(columns, step=piece):
            block = source + top * row_bytes + (left + done) // layout.block_size * block_bytes
            part = (left + done) % layout.block_size // piece
            ahead = block + row_bytes * (_AHEAD * PANEL_ROWS) + part * piece_bytes
            for line in range(ceildiv(piece_bytes, LINE)):
                (ahead + line * LINE).prefetch(2)
            decode(block, part)
            for column in loop(piece, step=lanes):
                panel = (target + (done + column) // lanes * target_stride).cast(arithmetic.sum)
                for row in loop(PANEL_ROWS, step=lanes):
                    corner = by_column + column * PANEL_ROWS + row
                    square = [(corner + n * PANEL_ROWS).load(lanes) for n in range(lanes)]
                    store(panel, transpose(square), top - skipped + row)
