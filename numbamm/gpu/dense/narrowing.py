"""Floats to 16 bits. Each line is first scaled by a power of two, so that none overflows."""

from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

import numpy as np

from ..._arrays import FLOAT16, FLOAT32
from ..._integers import ceildiv
from .. import simt
from ..context import Context
from ..kernel import Program, kernel
from ..simt import WARP, Elements, Floats, Int32, Int32s, Int64, Pointer, Value, Var
from ..simt.powers import INFINITY_BITS, multiplier_for_bits, undo
from ..tensor import Tensor
from .layouts import empty_like_lines, is_along_depth

_WARPS, _ROWS, _LOADS = 4, 16, 4  # a warp takes this many rows, and loads for each


def narrowed(context: Context, lines: Tensor, dtype: np.dtype[Any]) -> tuple[Tensor, Tensor]:
    """A matrix of lines in a 16-bit dtype, and the float32 scales that restore them."""
    by_row = is_along_depth(lines)
    out = empty_like_lines(context, lines.shape, dtype, by_row)
    peaks, scales = context.zeros(len(lines), np.int32), context.empty(len(lines), np.float32)
    source, target = (lines, out) if by_row else (lines.T, out.T)
    rows, columns = source.shape
    blocks = ceildiv(rows, _WARPS * _ROWS) * ceildiv(columns, WARP * _LOADS)
    matrix = source, rows, columns, *source.steps
    context.launch(_find_peaks(lines.dtype, by_row), blocks, *matrix, peaks)
    results = target, scales, target.steps[0]
    context.launch(_narrow(lines.dtype, dtype, by_row), blocks, *matrix, peaks, *results)
    return out, scales


class _Matrix(NamedTuple):
    start: Elements
    rows: Int32
    columns: Int32
    row_step: Int64
    column_step: Int64


class _Patch:
    """A warp's part of the matrix."""

    def __init__(self, matrix: _Matrix) -> None:
        source, rows, columns, self._row_step, column_step = matrix
        across = (columns - 1) // (WARP * _LOADS) + 1
        self._top = (simt.block_index() // across * _WARPS + simt.warp_index()) * _ROWS
        self._bottom = simt.minimum(self._top + _ROWS, rows)
        left = simt.block_index() % across * (WARP * _LOADS) + simt.lane_index()
        self.columns = [left + load * WARP for load in range(_LOADS)]
        self.inside = [column < columns for column in self.columns]
        self._starts = [source.read_only() + c.to(np.int64) * column_step for c in self.columns]

    def rows(self) -> Iterator[tuple[Value, list[Value]]]:
        for row in simt.loop(self._bottom, start=self._top):
            places = (start + row.to(np.int64) * self._row_step for start in self._starts)
            yield row, [*map(Pointer.load_if, places, self.inside)]


@kernel({(FLOAT32, True): "SHFL"})
def _find_peaks(dtype: np.dtype[Any], by_row: bool) -> Program:
    """The bits of each line's largest finite magnitude, which rise as it does."""

    def body(matrix: Annotated[_Matrix, dtype], peaks: Int32s) -> None:
        patch = _Patch(matrix)
        by_column = [Var(simt.constant(0, np.int32)) for _ in patch.columns]
        for row, values in patch.rows():
            peak = simt.constant(0, np.int32)
            for value, column_peak in zip(values, by_column, strict=True):
                bits = abs(value).view(np.int32)
                bits = simt.where(bits < INFINITY_BITS, bits, 0)
                peak, column_peak.value = (
                    simt.maximum(peak, bits),
                    simt.maximum(column_peak.value, bits),
                )
            if by_row:
                peak = simt.warp_reduce(peak, simt.maximum)
                with simt.when(simt.lane_index() == 0):
                    (peaks + row).atomic("max", peak)
        if not by_row:
            for column, is_inside, mine in zip(patch.columns, patch.inside, by_column, strict=True):
                with simt.when(is_inside):
                    (peaks + column).atomic("max", mine.value)

    return Program(body, _WARPS * WARP)


@kernel({(FLOAT32, FLOAT16, False): "F2F"})
def _narrow(old: np.dtype[Any], new: np.dtype[Any], by_row: bool) -> Program:
    """Scale each line by the power of two that its peak asks for, round it, and note its scale."""

    def body(
        matrix: Annotated[_Matrix, old],
        peaks: Int32s,
        out: Annotated[Pointer, new],
        scales: Floats,
        out_step: Int64,
    ) -> None:
        patch = _Patch(matrix)
        for row, values in patch.rows():
            for column, is_inside, value in zip(patch.columns, patch.inside, values, strict=True):
                with simt.when(is_inside):
                    line, place = (row, column) if by_row else (column, row)
                    multiplier = multiplier_for_bits(peaks.read_only()[line])
                    (out + row.to(np.int64) * out_step)[column] = value * multiplier
                    with simt.when(place == 0):
                        scales[line] = undo(multiplier)

    return Program(body, _WARPS * WARP)
