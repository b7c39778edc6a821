"""The encoders of nf4, fp4, fp8, MLX's affine format and HQQ. A block is one group."""

import dataclasses

import numpy as np

from ...formats.layout import Layout
from ...formats.small_floats import e4m3_magnitude
from ..simd import Value, Var, isa, loop, maximum, minimum, nearest_int, where
from ..strips import LANES
from .block import Draft, at
from .ggml import LARGEST_WEIGHT, Encoder, half
from .search import LARGEST_HALF, Best, Group, filled, ratio

_LARGEST_E4M3 = 448
_LARGEST_ZERO_POINT = 1024  # up to here, a float16 tells neighbouring codes apart


def family_encoder(layout: Layout) -> Encoder:
    if layout.dmin:
        # With one bit, the step is the whole range of the weights.
        largest = LARGEST_HALF / (2 if layout.bits == 1 else 1)
        return Encoder(_with_offset, (-largest, largest))
    return Encoder(_table if layout.levels else _fp8, (-LARGEST_WEIGHT, LARGEST_WEIGHT))


def _table(draft: Draft) -> None:
    d, offset = draft.group().fit()
    draft.strip.field("d").store(d)
    draft.set_codes(0, d, offset)
    draft.write_codes()


def _with_offset(draft: Draft) -> None:
    """affine stores `-offset` as its bias, and hqq stores `offset / d` as its zero point."""
    uncentred, is_hqq = dataclasses.replace(draft.layout, zero=0), draft.layout.name == "hqq"
    group = Group(uncentred, draft.weights, draft.importance, draft.group_size)
    best = Best(filled(np.inf), filled(0), filled(0), filled(0))
    for step, offset in group.plain(), group.fit():
        if is_hqq:
            step = maximum(step, abs(offset) / _LARGEST_ZERO_POINT)
        # A subnormal step that is rounded down would clip the weights, so try one rounded up too.
        for d in half(step), half(step + 2.0**-25):
            stored = half(ratio(offset, d) if is_hqq else -offset)
            rounded = d * stored if is_hqq else -stored
            best.offer(group.error(d, rounded), d, rounded, stored)
    d, offset, stored = best.choice
    draft.strip.field("d").store(d)
    draft.strip.field("z" if is_hqq else "m").store(stored)
    for place, _, _, code in group.columns(d, offset, as_codes=True):
        (draft.codes + place).store(code)
    draft.write_codes()


def to_e4m3(value: Value) -> Value:
    """The uint32 code of the nearest e4m3, ties to even. Larger values saturate."""
    size = minimum(abs(value), _LARGEST_E4M3)
    bits = size.view(np.int32)
    normal = (bits - (120 << 23) + 0x7FFFF + (bits >> 20 & 1)) >> 20
    code = where(size < 2.0**-6, nearest_int(size * 512), normal)
    return code.view(np.uint32) | value.view(np.uint32) >> 31 << 7


def _fp8(draft: Draft) -> None:
    """Each scale in the top octave rounds the weights differently, so try a few."""
    peak, best = Var(filled(0)), Best(filled(np.inf), filled(0))
    for column in loop(draft.group_size):
        peak.value = maximum(peak.value, abs(at(draft.weights, column).load(LANES)))
    for trial in loop(8):
        d = peak.value / (_LARGEST_E4M3 - 32 * trial).to(np.float32)
        inverse, error = ratio(1, d), Var(filled(0))
        for column in loop(draft.group_size):
            size = abs(at(draft.weights, column).load(LANES))
            miss = isa.fma(-d, e4m3_magnitude(draft.strip, to_e4m3(size * inverse)), size)
            error.value = isa.fma(
                miss * at(draft.importance, column).load(LANES), miss, error.value
            )
        best.offer(error.value, d)
    (d,) = best.choice
    draft.strip.field("d").store(d)
    inverse = ratio(1, d)
    for column in loop(draft.group_size):
        code = to_e4m3(at(draft.weights, column).load(LANES) * inverse)
        at(draft.codes, column).store(code.view(np.int32))
    draft.write_codes()
