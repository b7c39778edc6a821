"""Rows of float32 times weights that were packed once.

Rows may overlap, which makes this a convolution too. A sum goes through fixed blocks in a fixed
order, so its bits depend neither on the number of rows nor on the threads.
"""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from ..._integers import ceildiv, round_up
from ..._memory import aligned_bytes
from ..kernel import Task, kernel
from ..plan import Plan, arguments
from ..simd import Bytes, Pointer, Value, Var, as_address, loop, minimum, where
from . import sizes
from .arithmetic import Arithmetic, DType, Reader
from .blocking import even_step
from .driver import Loops, product_job
from .finish import Writer, finish
from .packing import pack_lines
from .routine import call, routine
from .sizes import LINE, STREAM_BLOCK_DEPTH, STREAM_ROWS, STREAMS
from .tiles import Sums, bands, multiply_tile

_FLOAT32 = np.dtype(np.float32)
_ARITHMETIC = Arithmetic(_FLOAT32, _FLOAT32)
_LANES = _ARITHMETIC.lanes
_GROUP = STREAMS * _LANES  # outputs in a tile
_UNROLL = 4


class PackedMatrix(NamedTuple):
    """Weights of shape (outputs, depth), in their own dtype.

    `streams` is (stream, group, depth, lane). A vector holds one column of adjacent outputs, a tile
    takes a vector from each stream, and each stream runs on through the whole matrix.
    """

    streams: NDArray[Any]
    shape: tuple[int, int]

    def __reduce__(self) -> tuple[Any, ...]:
        """The layout suits this processor alone."""
        outputs, depth = self.shape
        by_output = self.streams[:, :, :depth].transpose(1, 0, 3, 2)
        return pack, (by_output.reshape(round_up(outputs, _GROUP), depth)[:outputs],)


def pack(weight: NDArray[Any]) -> PackedMatrix:
    """Pack a matrix of float32, float16 or bfloat16, with any strides."""
    (outputs, depth), dtype = weight.shape, weight.dtype.newbyteorder("=")
    # With an even depth, a group's size is a whole number of bytes for each of its outputs.
    shape = STREAMS, ceildiv(outputs, _GROUP), round_up(depth, 2), _LANES
    streams = aligned_bytes(int(np.prod(shape)) * dtype.itemsize).view(dtype).reshape(shape)
    packer = pack_lines(Reader(_ARITHMETIC, weight.dtype, None), True, dtype)
    streams[:, -1:] = 0
    strides = *weight.strides, *streams.strides[:2]
    _pack().run(ceildiv(outputs, _LANES), weight, streams, packer, outputs, depth, *strides)
    return PackedMatrix(streams, (outputs, depth))


def plan_packed(matrix: PackedMatrix, rows: int, hop: int, add: bool, threads: int) -> Plan:
    """A plan of (x, bias, out) that sets `out` to `x @ matrix.T + bias`, or adds that to it.

    The rows of x begin `hop` elements apart. The bias is float64 or None, and `out` is contiguous.
    """
    streams = matrix.streams
    plan = _plan(streams.dtype, *matrix.shape, streams.strides[:2], rows, hop, add, threads)
    return plan.given(streams)


@functools.lru_cache(1024)
def _plan(
    dtype: DType,
    outputs: int,
    depth: int,
    strides: tuple[int, int],
    rows: int,
    hop: int,
    add: bool,
    threads: int,
) -> Plan:
    task_rows = even_step(rows, sizes.STREAM_TASK_ROWS, STREAM_ROWS)
    work = (rows + sizes.READING_COST) * round_up(outputs, _GROUP) * depth
    tasks = min(sizes.STREAM_TASKS_PER_THREAD * threads, 2 * work // sizes.THREAD_WORK)
    across = ceildiv(max(tasks, 1), ceildiv(max(rows, 1), task_rows))
    loops = Loops(
        rows=rows,
        columns=outputs,
        depth=depth,
        last_depth=depth,
        a_row=4 * hop,
        a_depth=4,
        b_depth=0,
        b_column=strides[1] // _GROUP,
        out_row=4 * outputs,
        out_column=4,
        task_rows=task_rows,
        task_columns=round_up(ceildiv(max(outputs, 1), across), _GROUP),
        depth_step=max(depth, 1),
        column_step=_GROUP,
        a_stride=4 * hop,
        b_stride=strides[0],
        sums_row=4 * _GROUP,
        sums_column=0,
        multiply=_multiply_streams(dtype),
        finish=finish(Writer(_ARITHMETIC, _FLOAT32, _FLOAT32)),
        adds=add,
    )
    streams, x, bias, out = arguments(4)
    return Plan([product_job(loops, (x, streams, bias, out))])


@kernel
def _pack() -> Task:
    """Each task packs as many rows of `weight` as a vector has lanes, into their stream."""

    @njit
    def task(
        index: int,
        _scratch: Bytes,
        weight: Bytes,
        streams: Bytes,
        packer: int,
        outputs: int,
        depth: int,
        row_stride: int,
        column_stride: int,
        stream_stride: int,
        group_stride: int,
    ) -> None:
        top = index * _LANES
        source = as_address(weight) + top * row_stride, row_stride, column_stride
        target = streams + index % STREAMS * stream_stride + index // STREAMS * group_stride
        call(packer, source, (min(outputs - top, _LANES), depth, as_address(target), 0))

    return task


@routine
def _multiply_streams(
    dtype: DType,
    /,
    a: Pointer,
    a_stride: Value,
    b: Pointer,
    stream_stride: Value,
    rows: Value,
    _columns: Value,
    depth: Value,
    out: Pointer,
    out_stride: Value,
    _fresh: Value,
) -> None:
    """Rows of float32 times one group of a `PackedMatrix`, through the whole depth."""
    step_bytes = _LANES * dtype.itemsize
    unroll = max(LINE // step_bytes, _UNROLL)
    passes = ceildiv(rows, STREAM_ROWS)
    pace = ceildiv(unroll * step_bytes, passes)

    def multiply(
        height: int, top: Pointer, streams: list[Pointer], words: Value
    ) -> list[list[Value]]:
        def load(word: Value, index: int) -> Value:
            return (streams[index].cast(dtype) + word * _LANES).load(_LANES)

        def fetch(_word: Value) -> None:
            for stream, line in itertools.product(streams, range(0, unroll * step_bytes, LINE)):
                (stream + fetched.value + line).prefetch(sizes.FETCH_LEVEL)
            fetched.value += pace

        shape = _ARITHMETIC, height, STREAMS
        return multiply_tile(
            *shape, top, a_stride, load, words, unroll=unroll, fetch=(unroll, fetch)
        )

    for first in loop(where(depth > 0, depth, 1), step=STREAM_BLOCK_DEPTH):
        words = minimum(depth - first, STREAM_BLOCK_DEPTH)
        streams = [b + stream_stride * index + first * step_bytes for index in range(STREAMS)]
        # One pass keeps up with memory. More take longer, in which the next block can come.
        fetched = Var(where(passes == 1, sizes.FETCH_AHEAD, words * step_bytes))
        for row, height in bands(rows, STREAM_ROWS):
            sums = Sums(out, out_stride, first == 0).at(row)
            sums.add(multiply(height, a + row * a_stride + 4 * first, streams, words))
