"""The product for many rows of x, on the tensor cores.

Weights are unpacked to float16 in the registers from which they are multiplied. The order of rows
and of columns within a tensor-core product is ours to choose, so the panels serve as they are: a
thread takes four rows of a block in 128-bit loads, and the four lanes that share those rows take
four different blocks. Every lane then runs the same lines of the format's description.
"""

from collections.abc import Callable
from typing import Annotated, Any

import numpy as np

from ..._arrays import FLOAT32
from ..._integers import ceildiv
from ...formats.families import e4m3
from ...formats.layout import Layout
from ...formats.panels import PANEL_ROWS
from ...formats.table import LAYOUTS
from .. import simt
from ..kernel import Program, kernel
from ..routing import Tiles
from ..simt import Bytes, Floats, Int32, Int32s, Pointer, Value, Words
from ..simt.powers import divide, multiplier_for, peak_of, undo
from . import strips
from .activations import RUN, STEP_BLOCKS
from .strips import QUAD
from .tiles import Matrix, Results, totals

WARPS = {16: 16, 32: 8, 64: 8}  # for each size of tile
TEAM_ROWS = 2 * PANEL_ROWS
_TOKENS = 8  # rows of x in one tensor-core product
_PITCH = TEAM_ROWS + QUAD  # so that lanes store their sums in different banks
_LINE = simt.WARP * RUN // 2  # words of x in one load of a warp's
_TWO_256S, _LARGEST_E4M3 = 0x5C005C00, 448
_LEAST_BOUND = 2.0**-8  # of a group's weights, whose scale then keeps 8 bits or more
_TWO_1024S = 0x64006400  # a byte in the mantissa of this float16 counts in ones


@kernel(
    {
        (LAYOUTS["q4_k"], FLOAT32, 16): "HMMA HFMA2 LDG.E.128",
        (LAYOUTS["q4_0"], FLOAT32, 64): "HMMA LDG.E.128",
    }
)
def multiply_many(layout: Layout, dtype: np.dtype[Any], tile_size: int) -> Program:
    """A tile of x, as `narrow_rows` lays it out, times panels.

    The grid is (rows of weights, tiles, splits of K). Each split writes a matrix of its own.
    """
    parts, warps = strips.parts_in(layout), WARPS[tile_size]
    eights, block_runs = tile_size // _TOKENS, layout.block_size // RUN

    def body(
        matrix: Matrix,
        tiles: Tiles,
        results: Annotated[Results, dtype],
        row_multipliers: Floats,
        halves: Words,
        x_multipliers: Floats,
    ) -> None:
        tile, blocks = tiles.open(simt.block_index(1), tile_size), matrix.blocks
        teams = matrix.teams(warps, TEAM_ROWS, tile.expert())
        quad, in_step = divide(simt.lane_index(), STEP_BLOCKS)
        panel, in_panel = teams.panel(quad * QUAD & PANEL_ROWS), quad * QUAD & PANEL_ROWS - 1
        multipliers = (row_multipliers.read_only() + panel * PANEL_ROWS + in_panel).load(QUAD)
        fours = divide(blocks + (STEP_BLOCKS - 1), STEP_BLOCKS)[0]
        four_words = block_runs * eights * _LINE
        x = halves.read_only() + simt.block_index(1).to(np.int64) * fours.to(np.int64) * four_words

        def block_for(step: Value) -> Pointer:
            """Past the end it is the last block, which meets zeros."""
            block = simt.minimum(divide(step, parts)[0] * STEP_BLOCKS + in_step, blocks - 1)
            return matrix.block(layout, panel, block)

        zeros = simt.constant(0, np.float32, 4)
        sums = [(simt.Var(zeros), simt.Var(zeros)) for _ in range(eights)]
        span = ceildiv(fours * parts, simt.block_count(2))
        skipped = simt.block_index(2) * span
        stop = simt.minimum(skipped + span, fours * parts)
        for step in simt.loop(stop, start=skipped + teams.member(), step=teams.size):
            coming = step + simt.maximum(teams.size, parts)
            share = divide(coming, parts)[1] * QUAD + (quad & QUAD - 1)
            strips.prefetch(layout, block_for(coming), share, parts * QUAD)
            start, (four, part) = block_for(step), divide(step, parts)
            first = x + (four * four_words + simt.lane_index() * (RUN // 2))
            for groups in strips.groups_of_part(layout, part):
                rows = strips.read_strip(layout, start, in_panel)
                for group in groups:
                    _add_group(layout, rows, multipliers, group, first, sums)

        partial = simt.shared(np.float32, warps * tile_size * _PITCH)
        mine = partial + (simt.warp_index() * tile_size + 2 * in_step) * _PITCH + quad * QUAD
        for eight, halves_of_quad in enumerate(sums):
            for token in 0, 1:
                quad_sums = [own.value[token + row] for own in halves_of_quad for row in (0, 2)]
                place = mine + (eight * _TOKENS + token) * _PITCH
                place.store(simt.vector(quad_sums) * undo(multipliers))
        earlier = (simt.block_index(2) * tiles.slots).to(np.int64) * matrix.width.to(np.int64)
        results, expert = results._replace(out=results.out + earlier), tile.expert()
        for total in totals(tile, matrix.teams(warps, TEAM_ROWS, expert), partial, _PITCH):
            value = total.value * undo(x_multipliers[simt.block_index(1) * tile_size + total.place])
            results.write(value, expert, total.slot, total.column, matrix.width)

    return Program(body, warps * simt.WARP)


def _add_group(
    layout: Layout,
    rows: list[strips.Row],
    multipliers: Value,
    group: int,
    x: Pointer,
    sums: list[tuple[simt.Var, simt.Var]],
) -> None:
    unpackers = [_unpacker(layout, *pair, group) for pair in zip(rows, multipliers, strict=True)]
    for first in strips.words_of(layout, group)[::2]:
        lines = range(first // 2 * len(sums), (first // 2 + 1) * len(sums))
        runs = [(x + line * _LINE).load(RUN // 2) for line in lines]
        for step in 0, 1:
            for half in 0, 1:
                upper, lower = (unpackers[2 * half + row](first + step) for row in (0, 1))
                weights = simt.vector([upper[0], lower[0], upper[1], lower[1]])
                for run, own in zip(runs, sums, strict=True):
                    pairs = run[2 * step : 2 * step + 2]
                    own[half].value = simt.mma(weights, pairs, own[half].value, np.float16)


def _unpacker(
    layout: Layout, row: strips.Row, multiplier: Value, group: int
) -> Callable[[int], list[Value]]:
    """From the index of four of a group's columns to their weights, as two pairs of float16."""

    def through_float32(word: int) -> list[Value]:
        weights = [weight * multiplier for weight in layout.weights(row, word)]
        return [simt.pack_halves(weights[i], weights[i + 1]) for i in (0, 2)]

    if layout.needs_floats and layout.small_float is not e4m3:
        return through_float32
    scale = _twice(row.scale(group, multiplier))
    offset = _twice(row.offset(group, multiplier)) if layout.dmin else 0
    return lambda word: [
        simt.half2("fma", pair, scale, offset) for pair in _values(layout, layout.codes(row, word))
    ]


def _values(layout: Layout, codes: Value) -> list[Value]:
    if layout.levels:
        low, high = np.array(layout.levels, "<f2").view(np.uint8).reshape(-1, 2).T
        picked = strips.pick(low, codes), strips.pick(high, codes)
        return [simt.prmt(*picked, selector) for selector in (0x5140, 0x7362)]
    if layout.small_float:  # e4m3 is a float16's top bits, but for one more of exponent
        tops = [simt.prmt(codes, 0, selector) for selector in (0x1404, 0x3424)]
        moved = (top & 0x80008000 | top >> 1 & 0x3F803F80 for top in tops)
        return [simt.half2("mul", pair, _TWO_256S) for pair in moved]
    zeros = _TWO_1024S + 0x00010001 * layout.zero
    pairs = (simt.prmt(codes, _TWO_1024S, selector) for selector in (0x5150, 0x5352))
    return [simt.half2("sub", pair, zeros) for pair in pairs]


def _twice(value: Value) -> Value:
    return simt.pack_halves(value, value)


@kernel({(LAYOUTS["q4_k"],): ""})
def find_multipliers(layout: Layout) -> Program:
    """For each row of a panel, a power of two under which all of `_unpacker`'s numbers fit.

    It sets `too_wide` if some of them are then too small for float16 to hold their digits.
    """

    def body(panels: Bytes, multipliers: Floats, too_wide: Int32s, blocks: Int32) -> None:
        in_step, lane = divide(simt.lane_index(), PANEL_ROWS)
        peak, least = (simt.Var(simt.constant(value, np.float32)) for value in (0, np.inf))
        for block in simt.loop(blocks, start=in_step, step=simt.WARP // PANEL_ROWS):
            start = strips.block_at(layout, panels, simt.block_index(), blocks, block)
            (row,) = strips.read_strip(layout, start, lane, 1)
            bounds = _bounds(layout, row)
            peak.value = peak_of([peak.value, *bounds])
            # Where the bounds are weights, any one may be near 0, so a scale's largest counts.
            span = layout.scale_span if layout.needs_floats else 1
            span = len(bounds) if layout.small_float else span
            for size in (peak_of(bounds[n : n + span]) for n in range(0, len(bounds), span)):
                least.value = simt.where((size > 0) & (size < least.value), size, least.value)
        simt.warp_barrier()
        multiplier = multiplier_for(peak_of([peak.value, simt.shuffle_xor(peak.value, PANEL_ROWS)]))
        with simt.when(in_step == 0):
            multipliers[simt.block_index() * PANEL_ROWS + lane] = multiplier
        with simt.when(least.value * multiplier < _LEAST_BOUND):
            too_wide.atomic("or", 1)

    return Program(body, simt.WARP)


def _bounds(layout: Layout, row: strips.Row) -> list[Value]:
    if layout.needs_floats:  # only here is a code for NaN noticed
        weights = [w for word in range(layout.block_size // 4) for w in layout.weights(row, word)]
        return [*weights, row.scale(0, _LARGEST_E4M3)] if layout.small_float else weights
    largest, groups = max(map(abs, layout.value_range)), range(layout.groups)
    bounds = [abs(row.scale(group, largest)) for group in groups]
    return [bounds[g] + abs(row.offset(g)) for g in groups] if layout.dmin else bounds
