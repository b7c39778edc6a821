"""Encoding one block: fit each group, round the fits to what the format stores, write the bits."""

import numpy as np

from ...formats.layout import Layout, Word, write_words
from ...formats.panels import PANEL_ROWS
from ..simd import Pointer, Value, Var, constant, isa, loop, maximum, minimum, where
from ..strips import LANES, Strip
from .search import Best, Group, filled, nearest, ratio

_LARGEST_HALF = float(np.finfo(np.float16).max)


def encode_strip(strip: Strip, weights: Pointer, importance: Pointer, work: Pointer) -> None:
    """`weights` and `importance` have shape (block size, 16); `work` has room for two more such."""
    layout = strip.layout
    codes, scales = work, work + layout.block_size * PANEL_ROWS
    minimums = scales + layout.groups * PANEL_ROWS

    def group_at(index: Value | int) -> Group:
        first = index * (layout.group_size * PANEL_ROWS)
        return Group(layout, weights + first, importance + first)

    def store_codes(index: Value | int, step: Value, offset: Value) -> None:
        for place, _, _, code in group_at(index).columns(step, offset):
            (codes + index * (layout.group_size * PANEL_ROWS) + place).store(code + layout.zero)

    if layout.scales is None:
        d = _best_half_step(group_at(0))
        store_codes(0, d, filled(0))
    else:
        widest, deepest = Var(filled(0)), Var(filled(0))
        for index in loop(layout.groups):
            step, offset = group_at(index).fit()
            (scales + index * PANEL_ROWS).store(step)
            (minimums + index * PANEL_ROWS).store(offset)
            widest.value = where(abs(step) > abs(widest.value), step, widest.value)
            deepest.value = maximum(deepest.value, offset)
        farthest = max(layout.scale_range, key=abs)
        d, dmin = _half_beyond(widest.value / farthest), _half_beyond(deepest.value / farthest)
        for index in loop(layout.groups):
            places = scales + index * PANEL_ROWS, minimums + index * PANEL_ROWS
            fit = [place.load(LANES) for place in places]
            scale, least = _best_multiples(layout, group_at(index), *fit, d, dmin)
            places[0].store(scale)
            places[1].store(least)
            store_codes(index, d * scale, dmin * least)
        if layout.minimums:
            strip.field("dmin").store(dmin)
    strip.field("d").store(d)
    _write(strip, codes, scales, minimums)


def _half(value: Value) -> Value:
    return isa.half_to_float(
        isa.float_to_half(minimum(maximum(value, -_LARGEST_HALF), _LARGEST_HALF))
    )


def _half_beyond(value: Value) -> Value:
    """The nearest float16, or the next one out where subnormal rounding would clip the weights."""
    near = _half(value)
    outward = _half(near + where(value < 0, filled(-(2.0**-24)), 2.0**-24))
    return where((abs(near) < abs(value) * 0.999) & (abs(value) > 2.0**-36), outward, near)


def _best_half_step(group: Group) -> Value:
    (plain, offset), (fitted, _) = group.plain(), group.fit()
    first, *others = _half(plain), _half_beyond(plain), _half(fitted), _half(-plain)
    best = Best(group.error(first, offset), first)
    for step in others:
        best.offer(group.error(step, offset), step)
    return best.choice[0]


def _best_multiples(
    layout: Layout, group: Group, step: Value, offset: Value, d: Value, dmin: Value
) -> list[Value]:
    """The multiples of `d` and `dmin`, near a fitted step and offset, with the least error."""
    best = Best(filled(np.inf), filled(0), filled(0))
    for scale_nudge in loop(2, start=-1):
        scale = nearest(ratio(step, d) + scale_nudge.to(np.float32), *layout.scale_range)
        for nudge in loop(2, start=-1) if layout.minimums else [constant(0, np.intp)]:
            least = nearest(ratio(offset, dmin) + nudge.to(np.float32), *layout.scale_range)
            best.offer(group.error(d * scale, dmin * least), scale, least)
    return best.choice


def _write(strip: Strip, codes: Pointer, scales: Pointer, minimums: Pointer) -> None:
    layout = strip.layout
    words: dict[Word, Value] = {}
    for reader, source, count in (
        (layout.codes, codes, layout.block_size),
        (layout.scales, scales, layout.groups),
        (layout.minimums, minimums, layout.groups),
    ):
        for index in range(count // 4 if reader else 0):
            four = constant(0, np.int32, LANES)
            for byte in range(4):
                value = (source + (4 * index + byte) * PANEL_ROWS).load(LANES).to(np.int32)
                four |= (value & 255) << 8 * byte
            for word, bits in write_words(reader, index, four.view(np.uint32)):
                words[word] = words.get(word, 0) | bits
    for word, bits in words.items():
        strip.field(*word).store(bits)
