"""Norms, activations, weighted sums and rotations of float32 rows.

Each driver takes the sizes, and then the buffers, of the method of `Device` that it serves.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from ..._integers import ceildiv
from .. import simt
from ..context import Context
from ..kernel import Program, kernel
from ..simt import LOG2_E, Float32, Floats, Int32, Int64, Value
from ..simt.powers import multiplier_for, peak_of
from ..tensor import Tensor
from .ring import partner_of

_THREADS = 256
_AT_ONCE = 4  # loads that a thread has in flight
# Abramowitz and Stegun's formula 7.1.26 for erfc, which is within 1.5e-7.
_ERFC_SLOPE = 0.3275911
_ERFC_TERMS = 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592


def normalise(
    context: Context, rows: int, width: int, eps: float, *buffers: Tensor | None, add: bool = False
) -> None:
    threads = next((n for n in (simt.WARP, _THREADS) if width <= n * _AT_ONCE), 1024)
    norm = _normalise(threads, buffers[2] is not None)
    context.launch(norm, rows, *buffers, math.sqrt(eps), width, add)


def activate(context: Context, count: int, function: str, x: Tensor, out: Tensor) -> None:
    gate(context, 1, count, count, function, x, None, out)


def gate(
    context: Context, rows: int, width: int, pitch: int, function: str, *buffers: Tensor | None
) -> None:
    context.launch(_gate(function), rows * _pieces(width), *buffers, _pieces(width), width, pitch)


def mix(context: Context, rows: int, k: int, width: int, *buffers: Tensor) -> None:
    context.launch(_mix(), rows * _pieces(width), *buffers, _pieces(width), width, k)


def rotate(
    context: Context,
    rows: int,
    tokens: int,
    heads: int,
    size: int,
    interleaved: bool,
    *buffers: Tensor,
) -> None:
    pairs = heads * size // 2
    sizes = _pieces(pairs), pairs, interleaved, tokens, size
    context.launch(_rotate(), rows * _pieces(pairs), *buffers, *sizes)


def _pieces(count: int) -> int:
    return ceildiv(count, _THREADS)


def _place(pieces: Value, width: Value) -> tuple[Value, Value]:
    """This thread's row and column, in int64, where each row has `pieces` blocks; or it ends."""
    column = (simt.block_index() % pieces).to(np.int64) * _THREADS + simt.thread_index().to("i8")
    simt.return_if(column >= width)
    return (simt.block_index() // pieces).to(np.int64), column


@kernel({(1024, False): "SHFL MUFU.RSQ", (simt.WARP, True): ""})
def _normalise(threads: int, centred: bool) -> Program:
    """RMSNorm or, if `centred`, LayerNorm, of contiguous rows, in place or not.

    A block takes a row, scaled by a power of two so that no square overflows or vanishes.
    """

    def body(
        x: Floats,
        weight: Floats,
        bias: Floats,
        out: Floats,
        root_eps: Float32,
        width: Int32,
        add: Int32,
    ) -> None:
        x, out = (
            array + simt.block_index().to(np.int64) * width.to(np.int64) for array in (x, out)
        )

        def columns() -> Iterator[Value]:
            steps = simt.constant([threads * n for n in range(_AT_ONCE)], np.int32)
            for first in simt.loop(width, start=simt.thread_index(), step=threads * _AT_ONCE):
                yield steps + first

        def read(row: simt.Pointer, places: Value) -> Value:
            """Past the end it repeats this thread's first, which no other thread writes."""
            return simt.vector([row[i] for i in simt.where(places < width, places, places[0])])

        def mean_of(term: Callable[[Value], Value]) -> Value:
            total = simt.Var(simt.constant(0, np.float32))
            for places in columns():
                for part in simt.where(places < width, term(read(x, places) * lift), 0):
                    total.value += part
            return simt.block_reduce(total.value) * simt.fast_reciprocal(width.to(np.float32))

        peak = simt.Var(root_eps)
        for places in columns():
            peak.value = peak_of([peak.value, *read(x, places)])
        lift = multiplier_for(simt.block_reduce(peak.value, simt.fmax_nan))
        mean = mean_of(lambda v: v) if centred else simt.constant(0, np.float32)
        variance = mean_of(lambda v: (v - mean) * (v - mean))
        factor = simt.fast_rsqrt(simt.fma(root_eps * lift, root_eps * lift, variance))
        for places in columns():
            values = simt.Var((read(x, places) * lift - mean) * factor * read(weight, places))
            if centred:
                values.value += read(bias, places)
            with simt.when(add != 0):
                values.value += read(out, places)
            for place, value in zip(places, values.value, strict=True):
                with simt.when(place < width):
                    out[place] = value

    return Program(body, threads)


def _sigmoid(x: Value) -> Value:
    return simt.fast_reciprocal(1 + simt.fast_exp2(x * -LOG2_E))


def _normal_cdf(x: Value) -> Value:
    t = simt.fast_reciprocal(simt.fma(abs(x), _ERFC_SLOPE * 0.5**0.5, 1))
    series = simt.constant(0, np.float32)
    for term in _ERFC_TERMS:
        series = (series + term) * t
    tail = 0.5 * series * simt.fast_exp2(x * x * (-LOG2_E / 2))
    return simt.where(x < 0, tail, 1 - tail)


_FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    "none": lambda x: x,
    "elu": lambda x: simt.where(x > 0, x, simt.fast_exp2(x * LOG2_E) - 1),
    "gelu": lambda x: x * _normal_cdf(x),
    "gelu_tanh": lambda x: x * _sigmoid(x * simt.fma(x * x, 0.044715, 1) * math.sqrt(8 / math.pi)),
    "silu": lambda x: x * _sigmoid(x),
}


@kernel({("silu",): "MUFU.EX2", ("gelu",): "MUFU.EX2"})
def _gate(function: str) -> Program:
    """`function(a) * b`, or just `function(a)` if b is null. Their rows are `pitch` apart."""

    def body(a: Floats, b: Floats, out: Floats, pieces: Int32, width: Int64, pitch: Int64) -> None:
        row, column = _place(pieces, width)
        factor = (b + row * pitch + column).load_if(~b.is_null(), otherwise=1)
        out[row * width + column] = _FUNCTIONS[function](a[row * pitch + column]) * factor

    return Program(body, _THREADS)


@kernel({(): "FFMA"})
def _mix() -> Program:
    """Add to each row of `out` its k neighbouring rows of x, weighted."""

    def body(
        x: Floats, weights: Floats, out: Floats, pieces: Int32, width: Int64, k: Int64
    ) -> None:
        row, column = _place(pieces, width)
        total = simt.Var(simt.constant(0, np.float32))
        for slot in simt.loop((row + 1) * k, start=row * k):
            total.value = simt.fma(weights[slot], x[slot * width + column], total.value)
        out[row * width + column] += total.value

    return Program(body, _THREADS)


@kernel({(): ""})
def _rotate() -> Program:
    """RoPE of contiguous rows of heads. A thread rotates one pair, so `out` may be x."""

    def body(
        x: Floats,
        rotation: Floats,
        out: Floats,
        pieces: Int32,
        pairs: Int64,
        interleaved: Int32,
        tokens: Int32,
        size: Int32,
    ) -> None:
        row, pair = _place(pieces, pairs)
        head, within = pair.to(np.int32) // (size >> 1), pair.to(np.int32) % (size >> 1)
        first = simt.where(interleaved != 0, 2 * within, within)
        places = first, partner_of(first, size, interleaved)
        start = 2 * row * pairs + head.to(np.int64) * size.to(np.int64)
        table = rotation + (row.to(np.int32) % tokens).to(np.int64) * (2 * size).to(np.int64)
        values = [(x + start)[place] for place in places]
        for place, own, partner in zip(places, values, values[::-1], strict=True):
            (out + start)[place] = simt.fma(own, table[place], partner * table[size + place])

    return Program(body, _THREADS)
