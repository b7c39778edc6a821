"""What the dense kernels share: their parameters, each block's tile, and the epilogue.

A kernel multiplies the lines of `a` by the lines of `b`, which are the columns of the right-hand
matrix. The grid's first axis counts tiles and then matrices; its second counts parts of the depth.
"""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np

from ..._arrays import FLOAT16, FLOAT32
from .. import simt
from ..copying import ALIGNMENT, in_memory
from ..kernel import Program
from ..routing import NOTHING
from ..simt import Floats, Int32, Int32s, Int64, Pointer, Value

DType: TypeAlias = np.dtype[Any]
_BAND = 8  # rows of tiles that run side by side, so that they share columns in the L2 cache


class Types(NamedTuple):
    a: DType
    b: DType
    sums: DType
    out: DType
    bias: DType
    is_narrowed: bool = False  # whether each line of `a` and of `b` has a scale to undo

    @classmethod
    def all_of(cls, dtype: DType) -> "Types":
        return cls(dtype, dtype, dtype, dtype, dtype)

    def __repr__(self) -> str:
        return " ".join(dtype.name for dtype in self[:5]) + " narrowed" * self.is_narrowed


HALVES = Types(FLOAT16, FLOAT16, FLOAT32, FLOAT16, FLOAT16)


class _Steps(NamedTuple):
    """An operand's, in elements, along the two axes of its stack and the two of a matrix."""

    outer: Int64
    inner: Int64
    line: Int64
    depth: Int64


class Lines(NamedTuple):
    """An operand, from the tile's first line and depth."""

    start: Pointer
    line_step: Value
    depth_step: Value
    left: Value  # lines from here to the matrix's edge

    def at(self, line: Value | int, depth: Value | int = 0) -> Pointer:
        return self.start + self.line_step * _wide(line) + self.depth_step * _wide(depth)


class Tile(NamedTuple):
    types: Types
    a: Lines
    b: Lines
    depth: Value
    first_column: Value
    out: Lines  # its depth runs along a row
    scale: Value
    bias: Pointer
    has_bias: Value
    row_scales: Pointer
    column_scales: Pointer

    def writer(self, column: Value | int, count: int) -> Callable[[Value | int, Value], None]:
        """A function that finishes and stores the sums of `count` neighbouring columns of a row."""
        types, places = self.types, [column + place for place in range(count)]
        inside = [self.b.left > place for place in places]
        pairs = [*zip(places, inside, strict=True)]
        bias = simt.vector([(self.bias + i).load_if(ok & self.has_bias) for i, ok in pairs])
        if types.is_narrowed:
            column_scales = simt.vector([(self.column_scales + i).load_if(ok) for i, ok in pairs])

        def write(row: Value | int, sums: Value) -> None:
            with simt.when(self.a.left > row):
                if types.is_narrowed:  # in this order, only the result can leave float32's range
                    row_scale = self.row_scales[row]
                    sums *= simt.minimum(column_scales, row_scale)
                    sums *= simt.maximum(column_scales, row_scale)
                if types.sums.kind == "f":
                    sums = simt.fma(sums, self.scale, bias.to(types.sums))
                results = sums != 0 if types.out.kind == "b" else sums
                first = self.out.at(row, column)
                is_aligned = first.address & min(count * types.out.itemsize, ALIGNMENT) - 1 == 0
                for at_once in simt.either(inside[-1] & (self.out.depth_step == 1) & is_aligned):
                    if at_once:
                        first.store(results)
                        continue
                    for (place, is_inside), result in zip(pairs, results, strict=True):
                        with simt.when(is_inside):
                            self.out.at(row, place).store(result)

        return write


def multiply_add(a: Value, b: Value, sums: Value) -> Value:
    return simt.fma(a, b, sums) if sums.dtype.kind == "f" else a * b + sums


def tiled_program(
    compute: Callable[[Tile], None],
    types: Types,
    shape: tuple[int, int],
    threads: int,
    resident: int,
) -> Program:
    """A kernel in which each block computes one tile of this shape."""
    a_dtype, b_dtype, sum_dtype, out_dtype, bias_dtype = map(in_memory, types[:5])

    def body(
        a: Annotated[Pointer, a_dtype],
        b: Annotated[Pointer, b_dtype],
        out: Annotated[Pointer, out_dtype],
        bias: Annotated[Pointer, bias_dtype],
        row_scales: Floats,
        column_scales: Floats,
        routes: Int32s,
        scale: Annotated[Value, sum_dtype],
        rows: Int32,
        columns: Int32,
        depth: Int32,
        part_depth: Int32,
        inner_matrices: Int32,
        a_steps: _Steps,
        b_steps: _Steps,
        out_steps: _Steps,
        out_part: Int64,
    ) -> None:
        down, across = (rows - 1) // shape[0] + 1, (columns - 1) // shape[1] + 1
        matrix, number = _divmod(simt.block_index(), down * across)
        outer, inner = map(_wide, _divmod(matrix, inner_matrices))
        band, number = _divmod(number, across * _BAND)
        tile_column, tile_row = _divmod(number, simt.minimum(down - band * _BAND, _BAND))
        row, column = (band * _BAND + tile_row) * shape[0], tile_column * shape[1]
        part = simt.block_index(1)
        skipped = part * part_depth

        def lines(
            start: Pointer,
            steps: _Steps,
            inner: Value | int,
            count: Value,
            line: Value,
            depth: Value,
        ) -> Lines:
            whole = Lines(start + steps.outer * outer + steps.inner * inner, *steps[2:], count)
            return whole._replace(start=whole.at(line, depth), left=count - line)

        # With routes, `inner` is a tile of rows, which names its matrix of `b`.
        expert = (routes + inner * _wide(1 + rows)).load_if(~routes.is_null()).to(np.int64)
        simt.return_if(expert == NOTHING)
        skipped_columns = expert * _wide(columns) + _wide(column)
        b_inner = simt.where(routes.is_null(), inner, expert)
        tile = Tile(
            types,
            lines(a.read_only(), a_steps, inner, rows, row, skipped),
            lines(b.read_only(), b_steps, b_inner, columns, column, skipped),
            simt.minimum(depth - skipped, part_depth),
            column,
            lines(out + out_part * _wide(part), out_steps, inner, rows, row, column),
            scale,
            bias.read_only() + skipped_columns,
            ~bias.is_null(),
            row_scales.read_only() + inner * _wide(rows) + row,
            column_scales.read_only() + skipped_columns,
        )
        compute(tile)

    return Program(body, threads, resident)


def _wide(number: Value | int) -> Value | int:
    return number.to(np.int64) if isinstance(number, Value) else number


def _divmod(number: Value, divisor: Value) -> tuple[Value, Value]:
    quotient = (number.view(np.uint32) // divisor.view(np.uint32)).view(np.int32)
    return quotient, number - quotient * divisor
