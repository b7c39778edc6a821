"""Norms, gating, sums and rotations of contiguous float32 rows."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from .. import simt
from ..context import Context
from ..kernel import Program, kernel
from ..simt import Float32, Floats, Int32, Int64, Value
from ..simt.powers import multiplier_for, peak_of
from ..tensor import Tensor

LOG2_E = math.log2(math.e)
_THREADS = 256
_AT_ONCE = 4  # loads that a thread has in flight


def normalise(
    context: Context, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, out: Tensor
) -> None:
    """RMSNorm or, with a bias, LayerNorm."""
    width = weight.size
    threads = next((n for n in (simt.WARP, _THREADS) if width <= n * _AT_ONCE), 1024)
    norm = _normalise(threads, bias is not None)
    context.launch(norm, x.size // width, x, weight, bias, out, math.sqrt(eps), width)


def gate(context: Context, x: Tensor, out: Tensor) -> None:
    width = out.shape[-1]
    context.launch(_gate(), out.size // width * _pieces(width), x, out, width)


def add(context: Context, x: Tensor, out: Tensor) -> None:
    context.launch(_add(), _pieces(x.size), x, out, x.size)


def rotate(
    context: Context,
    x: Tensor,
    width: int,
    heads: int,
    rotation: Tensor,
    interleaved: bool,
    out: Tensor,
) -> None:
    """Turn the first heads of each row, in place or not. Tokens repeat for each sequence."""
    tokens, _, size = rotation.shape
    pairs = heads * size // 2
    blocks = x.size // width * _pieces(pairs)
    context.launch(_rotate(), blocks, x, rotation, out, interleaved, tokens, width, pairs, size)


def _pieces(count: int) -> int:
    return -(-count // _THREADS)


def _place(width: Value) -> tuple[Value, Value]:
    """This thread's row and column, where each row has `_pieces(width)` blocks; or it ends."""
    pieces = (width + (_THREADS - 1)) // _THREADS
    column = simt.block_index() % pieces * _THREADS + simt.thread_index()
    simt.return_if(column >= width)
    return simt.block_index() // pieces, column


@kernel({(1024, False): "SHFL MUFU.RSQ", (simt.WARP, True): ""})
def _normalise(threads: int, centred: bool) -> Program:
    """A block takes a row, scaled by a power of two so that no square overflows or vanishes."""

    def body(
        x: Floats, weight: Floats, bias: Floats, out: Floats, root_eps: Float32, width: Int32
    ) -> None:
        start = simt.block_index().to(np.int64) * width.to(np.int64)

        def columns() -> Iterator[Value]:
            steps = simt.constant([threads * n for n in range(_AT_ONCE)], np.int32)
            for first in simt.loop(width, start=simt.thread_index(), step=threads * _AT_ONCE):
                yield steps + first

        def read(row: simt.Pointer, places: Value) -> Value:
            return simt.vector([row.read_only()[simt.minimum(i, width - 1)] for i in places])

        def mean_of(term: Callable[[Value], Value]) -> Value:
            total = simt.Var(simt.constant(0, np.float32))
            for places in columns():
                for part in simt.where(places < width, term(read(x + start, places) * lift), 0):
                    total.value += part
            return simt.block_reduce(total.value) * simt.fast_reciprocal(width.to(np.float32))

        peak = simt.Var(root_eps)
        for places in columns():
            peak.value = peak_of([peak.value, *read(x + start, places)])
        lift = multiplier_for(simt.block_reduce(peak.value, simt.fmax_nan))
        mean = mean_of(lambda v: v) if centred else simt.constant(0, np.float32)
        variance = mean_of(lambda v: (v - mean) * (v - mean))
        factor = simt.fast_rsqrt(simt.fma(root_eps * lift, root_eps * lift, variance))
        for places in columns():
            values = (read(x + start, places) * lift - mean) * factor * read(weight, places)
            if centred:
                values += read(bias, places)
            for place, value in zip(places, values, strict=True):
                with simt.when(place < width):
                    (out + start)[place] = value

    return Program(body, threads)


@kernel({(): "MUFU.EX2"})
def _gate() -> Program:
    def body(x: Floats, out: Floats, width: Int32) -> None:
        row, column = _place(width)
        start = row.to(np.int64) * width.to(np.int64)
        halves = x.read_only() + 2 * start + column
        sigmoid = simt.fast_reciprocal(1 + simt.fast_exp2(halves[0] * -LOG2_E))
        (out + start)[column] = halves[0] * sigmoid * halves[width]

    return Program(body, _THREADS)


@kernel({(): ""})
def _add() -> Program:
    def body(x: Floats, out: Floats, count: Int64) -> None:
        place = simt.block_index().to(np.int64) * _THREADS + simt.thread_index().to(np.int64)
        with simt.when(place < count):
            out[place] += x[place]

    return Program(body, _THREADS)


@kernel({(): ""})
def _rotate() -> Program:
    def body(
        x: Floats,
        rotation: Floats,
        out: Floats,
        interleaved: Int32,
        tokens: Int32,
        width: Int32,
        pairs: Int32,
        size: Int32,
    ) -> None:
        row, pair = _place(pairs)
        half = size >> 1
        head, within = pair // half, pair % half
        first = simt.where(interleaved != 0, 2 * within, within)
        places = first, first + simt.where(interleaved != 0, 1, half)
        start = row.to(np.int64) * width.to(np.int64) + (head * size).to(np.int64)
        turns = rotation.read_only() + (row % tokens).to(np.int64) * (2 * size).to(np.int64)
        values = [(x + start)[place] for place in places]
        for place, own, partner in zip(places, values, values[::-1], strict=True):
            (out + start)[place] = simt.fma(own, turns[place], partner * turns[size + place])

    return Program(body, _THREADS)
