"""The encoders of GGUF's formats: fit the groups, then round the fits to what a block stores."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ...formats.blocks import Word
from ...formats.ggml import trit_place
from ...formats.layout import Layout
from ...formats.small_floats import e4m3_magnitude, half_e8m0
from ..simd import Value, Var, constant, isa, loop, maximum, minimum, nearest_int, where
from ..strips import LANES
from .block import Draft
from .rounding import filled, nearest, ratio, value_range
from .search import LARGEST_HALF, Best, Group, at

LARGEST_WEIGHT = 1e15  # sums of its squares still fit a float32


class Encoder(NamedTuple):
    encode: Callable[[Draft], None]
    limits: tuple[float, float]  # the range of weights that it can hold


def ggml_encoder(layout: Layout) -> Encoder:
    lowest, highest = value_range(layout)
    unit = LARGEST_HALF * layout.scale_range[1]
    largest = unit * max(-lowest, highest)
    limits = (-unit, largest - unit) if layout.dmin else (-largest, largest)
    return {
        "q8_1": Encoder(_q8_1, (-LARGEST_HALF / 33, LARGEST_HALF / 33)),  # it stores the sum too
        "q8_k": Encoder(_q8_k, (-LARGEST_WEIGHT, LARGEST_WEIGHT)),
        "mxfp4": Encoder(_mxfp4, (-LARGEST_WEIGHT, LARGEST_WEIGHT)),
        "nvfp4": Encoder(_nvfp4, (-6 * 448, 6 * 448)),
        "tq1_0": Encoder(_tq1_0, limits),
    }.get(layout.name, Encoder(_two_levels if layout.scales else _one_level, limits))


def half(value: Value) -> Value:
    """The nearest finite float16."""
    return isa.half_to_float(
        isa.float_to_half(minimum(maximum(value, -LARGEST_HALF), LARGEST_HALF))
    )


def half_beyond(value: Value) -> Value:
    """The nearest float16, or the next one out where subnormal rounding would clip the weights."""
    near = half(value)
    outward = half(near + where(value < 0, filled(-(2.0**-24)), 2.0**-24))
    return where((abs(near) < abs(value) * 0.999) & (abs(value) > 2.0**-36), outward, near)


def _choose_halves(draft: Draft) -> Value:
    """Set a block's float16 scale, any offset, and its codes. Returns the scale."""
    group = draft.group()
    (plain, floor), (fitted, fitted_floor) = group.plain(), group.fit()
    choices = [(plain, floor), (half_beyond(plain), floor), (fitted, fitted_floor)]
    best = Best(filled(np.inf), filled(0), filled(0))
    for step, offset in itertools.chain(choices, group.alternatives(fitted, fitted_floor)):
        best.offer(group.error(half(step), half(offset)), half(step), half(offset))
    d, offset = best.choice
    draft.set_codes(0, d, offset)
    draft.strip.field("d").store(d)
    if draft.layout.dmin:
        draft.strip.field("m").store(-offset)
    return d


def _one_level(draft: Draft) -> None:
    _choose_halves(draft)
    draft.write_codes()


def _two_levels(draft: Draft) -> None:
    """Groups' scales and minimums are small multiples of the block's `d` and `dmin`."""
    layout = draft.layout
    widest, deepest = Var(filled(0)), Var(filled(0))
    for index in loop(layout.groups):
        step, offset = draft.group(index).fit()
        at(draft.scales, index).store(step)
        at(draft.minimums, index).store(offset)
        widest.value = where(abs(step) > abs(widest.value), step, widest.value)
        deepest.value = maximum(deepest.value, offset)
    farthest = max(layout.scale_range, key=abs)
    d, dmin = half_beyond(widest.value / farthest), half_beyond(deepest.value / farthest)
    for index in draft.groups():
        group = draft.group(index)
        fitted = [at(numbers, index).load(LANES) for numbers in (draft.scales, draft.minimums)]
        step, offset = group.fit() if draft.moves_weights else fitted
        scale, least = _best_multiples(group, step, offset, d, dmin)
        at(draft.scales, index).store(scale - layout.scale_range[0])
        at(draft.minimums, index).store(least)
        draft.set_codes(index, d * scale, dmin * least)
    draft.strip.field("d").store(d)
    if layout.dmin:
        draft.strip.field("dmin").store(dmin)
    sources = (layout.scales, draft.scales), (layout.minimums, draft.minimums)
    draft.write_codes(*((reader, source, layout.groups) for reader, source in sources if reader))


def _best_multiples(group: Group, step: Value, offset: Value, d: Value, dmin: Value) -> list[Value]:
    """The multiples of `d` and `dmin`, near a fitted step and offset, with the least error."""

    def candidates() -> Iterator[tuple[Value, Value]]:
        for scale_nudge in loop(2, start=-1):
            scale = ratio(step, d) + scale_nudge.to(np.float32)
            for nudge in loop(2, start=-1) if group.layout.minimums else [constant(0, np.intp)]:
                yield scale, ratio(offset, dmin) + nudge.to(np.float32)
        for other_step, other_offset in group.alternatives(step, offset):
            yield ratio(other_step, d), ratio(other_offset, dmin)

    best = Best(filled(np.inf), filled(0), filled(0))
    for multiples in candidates():
        scale, least = (nearest(multiple, *group.layout.scale_range) for multiple in multiples)
        best.offer(group.error(d * scale, dmin * least), scale, least)
    return best.choice


def _sum_of_values(draft: Draft, first: int, count: int) -> Value:
    total = Var(filled(-count * draft.layout.zero))
    for column in loop(first + count, start=first):
        total.value += at(draft.codes, column).load(LANES)
    return total.value


def _q8_1(draft: Draft) -> None:
    d = _choose_halves(draft)
    draft.strip.field("s").store(d * _sum_of_values(draft, 0, 32))
    draft.write_codes()


def _q8_k(draft: Draft) -> None:
    """In a block this large, steps differ little in their error, so few are worth trying."""
    group, best = draft.group(), Best(filled(np.inf), filled(0), filled(0))
    plain, zero = group.plain()
    for levels_spared in loop(3):
        best.offer(*group.refit(plain * (127 / (127 - levels_spared).to(np.float32)), zero))
    d, _ = best.choice
    draft.strip.field("d").store(d)
    draft.set_codes(0, d, zero)
    for pair in range(8):
        low, high = (_sum_of_values(draft, 32 * pair + first, 16).to(np.int32) for first in (0, 16))
        draft.strip.field("bsums", pair).store(low & 0xFFFF | high << 16)
    draft.write_codes()


def best_byte(
    group: Group, step_of: Callable[[Value], Value], first: Value, count: int, last: int
) -> list[Value]:
    """Of `count` scale bytes from `first`, the one with the least error, and its step."""
    best = Best(filled(np.inf), constant(0, np.uint32, LANES), filled(0))
    for trial in loop(count):
        byte = minimum(maximum(first + trial.to(np.int32), 0), last).view(np.uint32)
        best.offer(group.error(step_of(byte), filled(0)), byte, step_of(byte))
    return best.choice


def _mxfp4(draft: Draft) -> None:
    group = draft.group()
    exponent = group.plain()[0].view(np.int32) >> 23
    byte, d = best_byte(group, lambda byte: half_e8m0(draft.strip, byte), exponent, 3, 254)
    draft.strip.field("e").store(byte)
    draft.set_codes(0, d, filled(0))
    draft.write_codes()


def _nvfp4(draft: Draft) -> None:
    def step_of(byte: Value) -> Value:
        return Value.__mul__(e4m3_magnitude(draft.strip, byte), 0.5)

    for index in draft.groups():
        group = draft.group(index)
        scale = 2 * group.plain()[0]
        near = where(
            scale < 2.0**-6, nearest_int(scale * 512), (scale.view(np.int32) >> 20) - (120 << 3)
        )
        byte, step = best_byte(group, step_of, near - 2, 10, 126)
        at(draft.scales, index).store(byte.view(np.int32))
        draft.set_codes(index, step, filled(0))
    draft.write_codes((lambda block, _: block.word("scales"), draft.scales, 4))


def _tq1_0(draft: Draft) -> None:
    _choose_halves(draft)
    numbers: dict[tuple[Word, int], Value] = {}
    for column in range(draft.layout.block_size):
        field, word, digit = trit_place(column // 4)
        place, code = ((field, word), column % 4), at(draft.codes, column).load(LANES)
        numbers[place] = code * 3 ** (4 - digit) + numbers.get(place, 0)
    # As 256ths, rounded up so that multiplying by 3 gives back each digit.
    draft.write_bits(
        (word, ((number * 256 + 242) / 243).to(np.int32).view(np.uint32) << 8 * byte)
        for (word, byte), number in numbers.items()
    )
