"""The few huge values of a row of x, which rounding to int8 would let erase their neighbours.

The product for a few rows leaves out each span that holds one, and then multiplies it in floats.
"""

import functools

import numpy as np

from ...formats.layout import Layout
from .. import simt
from ..simt import WARP, Pointer, Value
from . import strips

SPAN = WARP  # columns of x that share a scale
_RATIO = 7


def limit_of(peaks: Pointer, warps: int) -> Value:
    """What an outlier exceeds, given the peak that each thread of the block met in a row.

    It is a multiple of the geometric mean of the lanes' peaks, which a few values can hardly move.
    A float's bits serve as its logarithm.
    """
    own = [peaks[simt.lane_index() + warp * WARP] for warp in range(warps)]
    bits = functools.reduce(simt.fmax, own).view(np.int32)
    logarithms = simt.warp_reduce(bits >> 5).to(np.float32)
    count = simt.maximum(simt.popcount(simt.ballot(bits != 0)), 1).to(np.float32)
    mean = simt.round_to_int(logarithms * simt.fast_reciprocal(count)) << 5
    return mean.view(np.float32) * _RATIO


def dot_span(layout: Layout, block: Pointer, row: Value, span: Value, x: Value) -> Value:
    """A row's weights in one span of a block, times the values that the warp's lanes hold."""
    values = [simt.shuffle_from(x, lane) for lane in range(SPAN)]
    total = simt.Var(simt.constant(0, np.float32))
    for which in simt.cases(span, range(layout.block_size // SPAN)):
        (weights,) = strips.read_strip(layout, block, row, 1)
        words = range(which * SPAN // 4, (which + 1) * SPAN // 4)
        terms = (weight for word in words for weight in layout.weights(weights, word))
        for weight, value in zip(terms, values, strict=True):
            total.value = simt.fma(weight, value, total.value)
    simt.warp_barrier()
    return total.value
