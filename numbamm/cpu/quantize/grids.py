"""The encoder of the iq1, iq2 and iq3 formats, whose weights are points of a grid."""

import itertools
from collections.abc import Iterator

import numpy as np

from ...formats.blocks import Reader, Word
from ...formats.layout import Codebook, Layout
from ..simd import Pointer, Value, Var, constant, intrinsic, isa, loop, maximum, where
from ..strips import LANES
from .block import Draft
from .codebooks import FLAG, ToGrid, both_shifts
from .ggml import Encoder, half_beyond
from .rounding import filled, nearest, ratio
from .search import LARGEST_HALF, Best, Group, at

_STRETCHES = 0.8, 1.0, 1.25  # of the step that gives the grid the weights' mean square


def grid_encoder(layout: Layout, codebook: Codebook) -> Encoder:
    largest = LARGEST_HALF * codebook.unit * layout.scale_range[1] * _flat_value(codebook)
    return Encoder(lambda draft: _encode(draft, codebook), (-largest, largest))


def _flat_value(codebook: Codebook) -> int:
    """A value that the grid can give to all of a group's weights at once."""
    return codebook.levels[-1] + 1 if codebook.shift_span else codebook.levels[0]


def _encode(draft: Draft, codebook: Codebook) -> None:
    """Fit each group's step, set `d` by the widest, then try the odd scales near each fit."""
    layout, widest = draft.layout, Var(filled(0))
    draft.rounding = ToGrid(codebook, draft.spare, filled(1))
    for index in loop(layout.groups):
        step = _fit(draft.group(index), codebook)
        at(draft.scales, index).store(step)
        widest.value = maximum(widest.value, step)
    top = layout.scale_range[1]
    stored = half_beyond(widest.value / (top * codebook.unit))
    d, window = stored * codebook.unit, top // 10
    shifts_by_group = codebook.shift_span == layout.group_size
    for index in draft.groups():
        middle = (ratio(at(draft.scales, index).load(LANES), d) - 1) / 2
        middle = nearest(middle, window, top // 2 - window)
        best = Best(filled(np.inf), filled(1), filled(1))
        for nudge in loop(window + 1, start=-window):
            scale = 2 * (middle + nudge.to(np.float32)) + 1
            for shift in both_shifts() if shifts_by_group else [filled(1)]:
                draft.rounding = ToGrid(codebook, draft.spare, shift if shifts_by_group else None)
                best.offer(draft.group(index).error(d * scale, filled(0)), scale, shift)
        scale, shift = best.choice
        draft.rounding = ToGrid(codebook, draft.spare, shift if shifts_by_group else None)
        at(draft.scales, index).store(scale)
        draft.set_codes(index, d * scale, filled(0))
    flags = [_code(draft, column) // FLAG for column in range(layout.block_size)]
    half = isa.float_to_half(stored).to(np.uint32)
    draft.write_bits(itertools.chain(_index_bits(draft, codebook), codebook.write(flags, half)))


def _fit(group: Group, codebook: Codebook) -> Value:
    """The best of a few first steps, each refitted to the points that it gives."""
    squares = Var(filled(0))
    for index in loop(group.size):
        weight = at(group.weights, index).load(LANES)
        squares.value = isa.fma(weight, weight, squares.value)
    grid_square = float(np.square(np.array(codebook.levels)[codebook.points()]).mean())
    usual = intrinsic("sqrt", squares.value / (group.size * grid_square))
    least, most = group.extremes()
    peak = maximum(-least, most)
    starts = [peak / _flat_value(codebook), peak / codebook.levels[-1]]
    starts += [usual * stretch for stretch in _STRETCHES]
    best = Best(filled(np.inf), filled(0), filled(0))
    for trial in loop(len(starts) + 1):
        step = best.choice[0]  # the last trial refits the best so far
        for n, start in enumerate(starts):
            step = where(trial == n, start, step)
        best.offer(*group.refit(step, filled(0)))
    return best.choice[0]


def _code(draft: Draft, column: Value | int) -> Value:
    return at(draft.codes, column).load(LANES).to(np.int32).view(np.uint32)


def _index_bits(draft: Draft, codebook: Codebook) -> Iterator[tuple[Word, Value]]:
    """The bits of the scales, and of the index of each point that the codes spell."""
    layout, points, base = draft.layout, codebook.points(), len(codebook.levels)
    size = points.shape[1]
    indices = np.zeros(base**size, np.uint32)
    indices[points @ base ** np.arange(size)] = np.arange(len(points))
    count = layout.block_size // size
    low, high = draft.spare, at(draft.spare, count)
    for point in loop(count):
        number = constant(0, np.uint32, LANES)
        for n in range(size):
            number += _code(draft, point * size + n) % FLAG * base**n
        index = isa.take(indices, number).view(np.int32)
        at(low, point).store(index & 255)
        at(high, point).store(index >> 8)
    sources: list[tuple[Reader | None, Pointer, int]] = [
        (lambda block, word: block.word("qs", word), low, count),
        (codebook.high, high, count),
        (layout.scales, draft.scales, layout.groups),
    ]
    return draft.bits_for(*((reader, source, n) for reader, source, n in sources if reader))
