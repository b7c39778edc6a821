"""float16, bfloat16 and 8-bit products on the tensor cores.

Tiles travel to shared memory by `cp.async`, several stages ahead of their use, and from there to
registers by `ldmatrix`, one step ahead. A stage is a list of 128-byte lines, in each of which the
16-byte chunks are permuted by the line's number, so that neither move has a bank conflict.
"""

from typing import NamedTuple

import numpy as np

from ..._arrays import BFLOAT16, FLOAT32
from .. import simt
from ..kernel import Program, kernel
from ..simt import WARP, Pointer, Value, Var
from .tile import HALVES, Lines, Tile, Types, tiled_program

_LINE, _CHUNK = 128, 16  # bytes
_STEPS = 4  # of one instruction's depth, in a stage
_PANEL = 64  # halves in a line
_INT8, _INT32 = np.dtype(np.int8), np.dtype(np.int32)


class Shape(NamedTuple):
    rows: int
    columns: int
    warps_across: int  # by two down
    stages: int

    @property
    def threads(self) -> int:
        return 2 * self.warps_across * WARP

    @property
    def shared_bytes(self) -> int:
        return self.stages * (self.rows + self.columns) * _LINE

    def __repr__(self) -> str:
        return f"{self.rows}x{self.columns}"


SHAPES = Shape(128, 256, 4, 3), Shape(128, 128, 2, 3), Shape(64, 64, 2, 4), Shape(32, 64, 2, 4)


class _Operand:
    """One operand's way through shared memory.

    If its depth is contiguous, a stage has a line for each of its own. Otherwise a stage has a
    panel for each 64 of them, with a line for each depth, and is transposed as it is loaded.
    """

    def __init__(
        self,
        source: Lines,
        along_depth: bool,
        lines: int,
        threads: int,
        first: Value,
        is_left: bool,
    ) -> None:
        self._source, self._along_depth, self._lines = source, along_depth, lines
        self._line_stride = threads // 8
        lane = simt.lane_index()
        # The halves of a 16 by 16 square come in the order in which `mma` takes their registers.
        line_half, depth_half = (lane >> 3 & 1, lane >> 4)[:: 1 if is_left else -1]
        if along_depth:
            line, chunk = first + line_half * 8, depth_half
        else:
            line, chunk = (first & -_PANEL) + depth_half * 8, (first % _PANEL >> 3) + line_half
        self._lane_offset = _swizzled(line + (lane & 7), chunk)

    def fetch(self, stage: Pointer, done: Value | int, depth: Value) -> None:
        """Start to copy the stage that begins at depth `done`. Past any edge it holds zeros."""
        source, size = self._source, self._source.start.dtype.itemsize
        line, chunk = simt.thread_index() >> 3, simt.thread_index() & 7
        along = chunk * (_CHUNK // size)
        if self._along_depth:
            start, step = source.at(line) + along + done, source.line_step
            elements, lines = depth - done - along, source.left - line
        else:
            start, step = source.at(0, line + done) + along, source.depth_step
            elements, lines = source.left - along, depth - done - line
        to = stage + _swizzled(line, chunk)
        for first in range(0, self._lines, self._line_stride):
            below = first if self._along_depth else first % _PANEL
            beside = first - below
            count = simt.minimum(simt.maximum(elements - beside, 0), _CHUNK // size) * size
            valid = simt.where(lines > below, count, 0)
            simt.copy_async(to + first * _LINE, start + step * below + beside, valid=valid)

    def square(self, stage: Pointer, index: int, step: int) -> Value:
        """The warp's lines `16 * index` onwards, at one step of the depth."""
        line, chunk = (16 * index, 2 * step) if self._along_depth else (16 * step, 2 * index)
        row = stage + (self._lane_offset ^ chunk * _CHUNK) + line * _LINE
        return simt.load_matrices(row, transposed=not self._along_depth)


def _swizzled(line: Value, chunk: Value) -> Value:
    return line * _LINE + (chunk ^ line & 7) * _CHUNK


_EXAMPLES = {
    (HALVES, SHAPES[0], True, True): "HMMA.16816.F32 LDSM LDGSTS",
    (HALVES, SHAPES[0], True, False): "HMMA.16816.F32 LDSM.16.MT88 LDGSTS",
    (HALVES, SHAPES[1], False, False): "HMMA.16816.F32 LDSM.16.MT88 LDGSTS",
    (Types(BFLOAT16, BFLOAT16, FLOAT32, BFLOAT16, BFLOAT16), SHAPES[3], True, False): "BF16 HMMA",
    (Types(_INT8, _INT8, _INT32, _INT32, _INT32), SHAPES[2], True, True): "IMMA LDSM LDGSTS",
}


@kernel(_EXAMPLES)
def multiply(types: Types, shape: Shape, a_along_depth: bool, b_along_depth: bool) -> Program:
    """A block computes one tile. Each operand has aligned runs, along its depth or across it."""
    height, width = shape.rows // 2, shape.columns // shape.warps_across  # of a warp's share
    stage_depth, stage_bytes = _LINE // types.a.itemsize, shape.shared_bytes // shape.stages

    def compute(tile: Tile) -> None:
        memory = simt.shared(np.uint8, shape.shared_bytes)
        top, left = (simt.warp_index() & 1) * height, (simt.warp_index() >> 1) * width
        a = _Operand(tile.a, a_along_depth, shape.rows, shape.threads, top, True)
        b = _Operand(tile.b, b_along_depth, shape.columns, shape.threads, left, False)
        b_memory = memory + shape.rows * _LINE

        def squares(stage: Value | int, step: int) -> list[Value]:
            rows = [a.square(memory + stage, i, step) for i in range(height // 16)]
            return rows + [b.square(b_memory + stage, j, step) for j in range(width // 16)]

        for stage in range(shape.stages - 1):
            a.fetch(memory + stage * stage_bytes, stage * stage_depth, tile.depth)
            b.fetch(b_memory + stage * stage_bytes, stage * stage_depth, tile.depth)
            simt.commit_copies()
        simt.wait_copies(shape.stages - 2)
        simt.barrier()
        loaded = [Var(square) for square in squares(0, 0)]
        reading, filling = (
            Var(simt.constant(n * stage_bytes, np.int32)) for n in (0, shape.stages - 1)
        )
        sums = {
            (i, j): Var(simt.constant(0, types.sums, 4))
            for i in range(height // 16)
            for j in range(width // 8)
        }
        for done in simt.loop(tile.depth, step=stage_depth):
            for step in range(_STEPS):
                current = [square.value for square in loaded]
                if step == _STEPS - 1:
                    simt.wait_copies(shape.stages - 2)
                    simt.barrier()
                    following = reading.value + stage_bytes
                    filling.value = reading.value
                    reading.value = simt.where(following == shape.shared_bytes, 0, following)
                for square, new in zip(
                    loaded, squares(reading.value, (step + 1) % _STEPS), strict=True
                ):
                    square.value = new
                ahead = done + (shape.stages - 1) * stage_depth
                if step == 0:
                    a.fetch(memory + filling.value, ahead, tile.depth)
                elif step == 1:
                    b.fetch(b_memory + filling.value, ahead, tile.depth)
                    simt.commit_copies()
                for (i, j), total in sums.items():
                    columns = current[height // 16 + j // 2][j % 2 * 2 : j % 2 * 2 + 2]
                    total.value = simt.mma(current[i], columns, total.value, types.a, types.b)
        simt.wait_copies(0)
        simt.barrier()
        _write_by_rows(tile, shape, memory.cast(types.sums), top, left, sums)

    return tiled_program(compute, types, shape[:2], shape.threads, 1)


def _write_by_rows(
    tile: Tile,
    shape: Shape,
    memory: Pointer,
    top: Value,
    left: Value,
    sums: dict[tuple[int, int], Var],
) -> None:
    """The sums pass through shared memory, so that a warp stores whole lines of the result."""
    pitch, lane = shape.columns + 8, simt.lane_index()
    assert shape.rows * pitch * 4 <= shape.shared_bytes
    corner = memory + (top + (lane >> 2)) * pitch + left + (lane & 3) * 2
    for (i, j), total in sums.items():
        (corner + 16 * i * pitch + 8 * j).store(total.value[:2])
        (corner + (16 * i + 8) * pitch + 8 * j).store(total.value[2:])
    simt.barrier()
    across = shape.columns // 4
    column = simt.thread_index() % across * 4
    write = tile.writer(column, 4)
    rows = simt.minimum(tile.a.left, shape.rows)
    for row in simt.loop(rows, start=simt.thread_index() // across, step=shape.threads // across):
        write(row, (memory + row * pitch + column).load(4))
