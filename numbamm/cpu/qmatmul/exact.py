"""x, kept in floats, times quantized weights that are decoded a few blocks at a time."""

from typing import Annotated, Any

import numpy as np
from numba import njit

from ..._integers import ceildiv
from ...formats.layout import Layout
from ...formats.panels import PANEL_ROWS, panel_block_bytes
from ..copies import plan_conversion
from ..dequantize import decode_block
from ..floats import DTYPE_CODES
from ..kernel import Task, kernel
from ..plan import Plan, Workspace, arguments
from ..simd import (
    Bytes,
    Doubles,
    Pointer,
    Value,
    Var,
    cases,
    constant,
    isa,
    loop,
    register_dtype,
    tile,
)
from . import fp8
from .product import Product
from .results import store_results

_CHUNK = 256  # columns summed in x's precision; the chunks' sums are added in float64
_PANELS = isa.shapes.quantized_panels
_WIDTH = _PANELS * PANEL_ROWS  # of a tile
_MOST_TILE_ROWS = 8  # rows a power of two apart share a cache set, which holds no more
_TASK_ROWS = 96
_SERIAL_PRODUCTS = 1 << 16


def plan_exact(product: Product) -> Plan:
    """A plan of (panels, x, bias, out)."""
    layout, dtype, rows, skipped, width, columns, scale, add, threads = product
    (panels, x, bias, out), work, jobs = arguments(4), Workspace(), []
    if dtype.itemsize == 2:
        narrow, x = x, work.take(4 * rows * columns)
        jobs += plan_conversion(rows * columns, dtype, register_dtype(dtype)).on(narrow, x)
    serial = rows * width * columns < _SERIAL_PRODUCTS
    parts = 1 if serial else min(ceildiv(skipped + width, _WIDTH), 4 * threads)
    sizes = DTYPE_CODES[dtype], add, rows, skipped, width, columns, parts, scale
    multiply = _multiply(layout, register_dtype(dtype))
    if layout.small_float and register_dtype(dtype) == np.float32:
        multiply_few = fp8.multiply_few(layout, _CHUNK)  # now, so that no later shape compiles
        multiply = multiply_few if rows <= fp8.FEW_ROWS and not columns % 4 else multiply
    jobs.append(multiply.job(parts * ceildiv(rows, _TASK_ROWS), panels, x, bias, out, *sizes))
    return Plan(jobs, work.nbytes)


def _add_products(weights: Pointer, rows: list[Pointer], columns: Value, totals: Pointer) -> None:
    dtype = rows[0].dtype
    lanes = isa.vector_bytes // dtype.itemsize
    lefts = range(0, _WIDTH, lanes)
    starts = [left // PANEL_ROWS * _CHUNK * PANEL_ROWS + left % PANEL_ROWS for left in lefts]
    sums = [[Var(constant(0, dtype, lanes)) for _ in lefts] for _ in rows]
    for column in loop(columns):
        vectors = [(weights + column * PANEL_ROWS + at).load(lanes).to(dtype) for at in starts]
        for row, partials in zip(rows, sums, strict=True):
            for vector, partial in zip(vectors, partials, strict=True):
                partial.value = isa.fma(vector, row[column], partial.value)
    for index, partials in enumerate(sums):
        for left, partial in zip(lefts, partials, strict=True):
            total = totals + (index * _WIDTH + left)
            total.store(total.load(lanes) + partial.value.to(np.float64))


@kernel
def _multiply(layout: Layout, dtype: np.dtype[Any]) -> Task:
    """`out = scale * x @ w.T + bias`, from panels and contiguous rows of x."""
    size, packed_size = layout.block_size, panel_block_bytes(layout)
    fitting = isa.registers * 3 // 4 * isa.vector_bytes // (_WIDTH * dtype.itemsize)
    tile_rows = min(max(1, fitting), _MOST_TILE_ROWS)
    decoder = fp8.decode_block if layout.small_float else decode_block

    @tile
    def decode(source: Pointer, out: Pointer, columns: Value) -> None:
        for block in loop(ceildiv(columns, size)):
            packed = source + block * packed_size
            for line in loop(packed_size, step=64):
                (packed + _CHUNK // size * packed_size + line).prefetch(level=2)
            decoder(layout, packed, out + block * (size * PANEL_ROWS))

    @tile
    def add(
        weights: Pointer, x: Pointer, stride: Value, columns: Value, totals: Pointer, count: Value
    ) -> None:
        for rows in cases(count, range(1, tile_rows + 1)):
            _add_products(weights, [x + stride * row for row in range(rows)], columns, totals)

    @njit
    def task(
        index: int,
        totals: Doubles,
        panels: Bytes,
        x: Annotated[Pointer, dtype],
        bias: Doubles,
        out: Bytes,
        dtype_code: int,
        adds: int,
        rows: int,
        skipped: int,
        width: int,
        columns: int,
        parts: int,
        scale: float,
    ) -> None:
        weights = (totals + _TASK_ROWS * _WIDTH).cast(np.float32)
        count, blocks = ceildiv(skipped + width, PANEL_ROWS), ceildiv(columns, size)
        top = index // parts * _TASK_ROWS
        height = min(_TASK_ROWS, rows - top)
        part = index % parts
        stop = (part + 1) * count // parts
        for lead in range(part * count // parts, stop, _PANELS):
            for cell in range(height * _WIDTH):
                totals[cell] = 0.0
            for start in range(0, columns, _CHUNK):
                length = min(_CHUNK, columns - start)
                for place in range(_PANELS):  # a missing panel repeats the last, and is ignored
                    block = min(lead + place, stop - 1) * blocks + start // size
                    decoded = weights + place * _CHUNK * PANEL_ROWS
                    decode(panels + block * packed_size, decoded, length)
                for row in range(0, height, tile_rows):
                    first, sums = x + (top + row) * columns + start, totals + row * _WIDTH
                    add(weights, first, columns, length, sums, min(tile_rows, height - row))
            for panel in range(lead, min(lead + _PANELS, stop)):
                sums, left = totals + (panel - lead) * PANEL_ROWS, panel * PANEL_ROWS - skipped
                store_results(
                    sums, _WIDTH, scale, bias, out, dtype_code, adds, top, height, left, width
                )

    return task
