"""The encoders of nf4, fp4, fp8, MLX's affine format and HQQ. A block is one group."""

import itertools
from collections.abc import Sequence

import numpy as np

from ...formats.layout import Layout
from ...formats.small_floats import e4m3_magnitude
from ..simd import Value, loop, maximum, minimum, nearest_int, where
from ..strips import Strip
from .block import Draft
from .ggml import LARGEST_WEIGHT, Encoder, half
from .rounding import Rounded, filled, ratio
from .search import LARGEST_HALF, Best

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
    group, is_hqq = draft.group(), draft.layout.name == "hqq"
    best, (fitted, floor) = Best(filled(np.inf), filled(0), filled(0), filled(0)), group.fit()
    choices = group.plain(), (fitted, floor)
    for step, offset in itertools.chain(choices, group.alternatives(fitted, floor)):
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
    draft.set_codes(0, d, offset)
    draft.write_codes()


def to_e4m3(value: Value) -> Value:
    """The uint32 code of the nearest e4m3, ties to even. Larger values saturate."""
    size = minimum(abs(value), _LARGEST_E4M3)
    bits = size.view(np.int32)
    normal = (bits - (120 << 23) + 0x7FFFF + (bits >> 20 & 1)) >> 20
    code = where(size < 2.0**-6, nearest_int(size * 512), normal)
    return code.view(np.uint32) | value.view(np.uint32) >> 31 << 7


class _ToE4m3:
    width = 1

    def __init__(self, strip: Strip) -> None:
        self._strip = strip

    def __call__(self, scaled: Sequence[Value], importance: Sequence[Value]) -> list[Rounded]:
        code = to_e4m3(scaled[0])
        size = e4m3_magnitude(self._strip, code)
        return [Rounded(where(scaled[0] < 0, -size, size), code.view(np.int32))]


def _fp8(draft: Draft) -> None:
    """Each scale in the top octave rounds the weights differently, so try a few."""
    draft.rounding = _ToE4m3(draft.strip)
    group, best = draft.group(), Best(filled(np.inf), filled(0))
    least, most = group.extremes()
    for trial in loop(8):
        d = maximum(abs(least), abs(most)) / (_LARGEST_E4M3 - 32 * trial).to(np.float32)
        best.offer(group.error(d, filled(0)), d)
    (d,) = best.choice
    draft.strip.field("d").store(d)
    draft.set_codes(0, d, filled(0))
    draft.write_codes()
