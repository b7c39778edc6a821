"""Products of any real dtypes and strides on the ordinary cores: true float32, float64, integers.

A thread keeps a square of sums in registers. Each stage is loaded into registers while the last
one is multiplied out of shared memory, where the two alternate.
"""

from typing import NamedTuple

import numpy as np

from ..._arrays import FLOAT32, FLOAT64
from ..kernel import Program, kernel
from ..simt import Pointer, Value, Var, barrier, constant, loop, shared, thread_index
from .tile import Lines, Tile, Types, multiply_add, tiled_program

_DEPTH = 8  # of a stage
_RUN = 4  # lines that a thread reads from shared memory at once


class Shape(NamedTuple):
    rows: int
    columns: int
    runs: int  # of lines, for a thread

    @property
    def threads(self) -> int:
        return (self.rows // (_RUN * self.runs)) ** 2

    def __repr__(self) -> str:
        return f"{self.rows}x{self.columns}"


SHAPES = Shape(128, 128, 2), Shape(64, 64, 1), Shape(32, 32, 1)


class _Operand:
    """Neighbouring threads read along whichever axis is the denser in memory."""

    def __init__(self, source: Lines, along_depth: bool, shape: Shape, dtype: np.dtype) -> None:
        self._source, self._shape, self._dtype = source, shape, dtype
        self._pitch = shape.rows + _RUN  # padded against bank conflicts
        self._memory = shared(dtype, 2 * _DEPTH * self._pitch)
        thread, loads = thread_index(), range(shape.rows * _DEPTH // shape.threads)
        if along_depth:
            self._line, self._depth = thread // _DEPTH, thread % _DEPTH
            self._offsets = [(load * shape.threads // _DEPTH, 0) for load in loads]
        else:
            self._line, self._depth = thread % shape.rows, thread // shape.rows
            self._offsets = [(0, load * shape.threads // shape.rows) for load in loads]

    def fetch(self, done: Value | int, total_depth: Value) -> list[Value]:
        first = self._source._replace(start=self._source.at(self._line, self._depth + done))
        lines, depths = first.left - self._line, total_depth - done - self._depth
        return [
            first.at(line, depth).load_if((lines > line) & (depths > depth)).to(self._dtype)
            for line, depth in self._offsets
        ]

    def stage(self, done: Value | int) -> Pointer:
        return self._memory + (done & _DEPTH) * self._pitch

    def put(self, done: Value | int, values: list[Value]) -> None:
        first = self.stage(done) + self._depth * self._pitch + self._line
        for (line, depth), value in zip(self._offsets, values, strict=True):
            first[depth * self._pitch + line] = value

    def runs(self, done: Value, depth: int, first: Value) -> list[Value]:
        start, apart = self.stage(done) + first, self._shape.rows // self._shape.runs
        return [
            (start + depth * self._pitch + run * apart).load(_RUN)
            for run in range(self._shape.runs)
        ]


_EXAMPLES = {
    (Types.all_of(FLOAT32), SHAPES[0], True, False): "FFMA LDS.128",
    (Types.all_of(FLOAT64), SHAPES[1], True, False): "DFMA LDS.128",
}


@kernel(_EXAMPLES)
def multiply(types: Types, shape: Shape, a_along_depth: bool, b_along_depth: bool) -> Program:
    """A block computes one tile. The flags say which axis of each operand is denser in memory."""
    apart = shape.rows // shape.runs

    def compute(tile: Tile) -> None:
        a = _Operand(tile.a, a_along_depth, shape, types.sums)
        b = _Operand(tile.b, b_along_depth, shape, types.sums)
        across = apart // _RUN
        top, left = thread_index() // across * _RUN, thread_index() % across * _RUN
        sums = [
            [Var(constant(0, types.sums, _RUN)) for _ in range(shape.runs)]
            for _ in range(_RUN * shape.runs)
        ]
        for operand in a, b:
            operand.put(0, operand.fetch(0, tile.depth))
        for done in loop(tile.depth, step=_DEPTH):
            barrier()
            coming = [operand.fetch(done + _DEPTH, tile.depth) for operand in (a, b)]
            for depth in range(_DEPTH):
                rows = [value for run in a.runs(done, depth, top) for value in run]
                columns = b.runs(done, depth, left)
                for row, totals in zip(rows, sums, strict=True):
                    for run, total in zip(columns, totals, strict=True):
                        total.value = multiply_add(run, row, total.value)
            for operand, values in zip((a, b), coming, strict=True):
                operand.put(done + _DEPTH, values)
        for j in range(shape.runs):
            write = tile.writer(left + j * apart, _RUN)
            for i, totals in enumerate(sums):
                write(top + i // _RUN * apart + i % _RUN, totals[j].value)

    return tiled_program(compute, types, shape[:2], shape.threads, 2)
