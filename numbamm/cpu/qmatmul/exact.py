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
from .product import Product
from .results import store_results

_CHUNK = 256  # columns summed in x's precision; the chunks' sums are added in float64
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
    parts = 1 if serial else min(ceildiv(skipped + width, PANEL_ROWS), 4 * threads)
    sizes = DTYPE_CODES[dtype], add, rows, skipped, width, columns, parts, scale
    multiply = _multiply(layout, register_dtype(dtype))
    jobs.append(multiply.job(parts * ceildiv(rows, _TASK_ROWS), panels, x, bias, out, *sizes))
    return Plan(jobs, work.nbytes)


def _add_products(weights: Pointer, rows: list[Pointer], columns: Value, totals: Pointer) -> None:
    dtype = rows[0].dtype
    lanes = isa.vector_bytes // dtype.itemsize
    lefts = range(0, PANEL_ROWS, lanes)
    sums = [[Var(constant(0, dtype, lanes)) for _ in lefts] for _ in rows]
    for column in loop(columns):
        vectors = [(weights + column * PANEL_ROWS + left).load(lanes).to(dtype) for left in lefts]
        for row, partials in zip(rows, sums, strict=True):
            for vector, partial in zip(vectors, partials, strict=True):
                partial.value = isa.fma(vector, row[column], partial.value)
    for index, partials in enumerate(sums):
        for left, partial in zip(lefts, partials, strict=True):
            total = totals + (index * PANEL_ROWS + left)
            total.store(total.load(lanes) + partial.value.to(np.float64))


@kernel
def _multiply(layout: Layout, dtype: np.dtype[Any]) -> Task:
    size, packed_size = layout.block_size, panel_block_bytes(layout)
    tile_rows = max(1, isa.registers * 3 // 4 * isa.vector_bytes // (PANEL_ROWS * dtype.itemsize))

    @tile
    def decode(panel: Pointer, out: Pointer, columns: Value) -> None:
        for block in loop((columns + (size - 1)) // size):
            decode_block(layout, panel + block * packed_size, out + block * (size * PANEL_ROWS))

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
        weights = (totals + _TASK_ROWS * PANEL_ROWS).cast(np.float32)
        count, blocks = -(-(skipped + width) // PANEL_ROWS), -(-columns // size)
        top = index // parts * _TASK_ROWS
        height = min(_TASK_ROWS, rows - top)
        for panel in range(index % parts * count // parts, (index % parts + 1) * count // parts):
            for cell in range(height * PANEL_ROWS):
                totals[cell] = 0.0
            for start in range(0, columns, _CHUNK):
                length = min(_CHUNK, columns - start)
                decode(panels + (panel * blocks + start // size) * packed_size, weights, length)
                for row in range(0, height, tile_rows):
                    first = x + (top + row) * columns + start
                    add(
                        weights,
                        first,
                        columns,
                        length,
                        totals + row * PANEL_ROWS,
                        min(tile_rows, height - row),
                    )
            left = panel * PANEL_ROWS - skipped
            for row in range(height):
                store_results(
                    totals + row * PANEL_ROWS,
                    scale,
                    bias,
                    out,
                    dtype_code,
                    adds,
                    top + row,
                    left,
                    width,
                )

    return task
