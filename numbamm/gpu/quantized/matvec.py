"""The product for a few rows of x, which is bound by reading the weights.

Each block of threads rounds x to int8 in its shared memory while its first weights are on their
way, so the whole product is one launch. A warp then takes eight blocks of a panel at a time. Each
thread has four rows of one of them, and so uses each word of x four times.
"""

from typing import Annotated, Any

import numpy as np

from ..._arrays import FLOAT32
from ..._integers import ceildiv
from ...formats.layout import Layout
from ...formats.levels import integer_levels
from ...formats.panels import PANEL_ROWS
from ...formats.table import LAYOUTS
from .. import simt
from ..kernel import Program, kernel
from ..routing import Tiles
from ..simt import WARP, Pointer, Value
from ..simt.powers import divide, peak_of
from . import strips
from .activations import RUN, Row, Rows
from .outliers import SPAN, dot_span, limit_of
from .strips import QUAD
from .tiles import Matrix, Results, totals

WARPS = 16
_THREADS = WARPS * WARP
TILE_SIZES = 1, 2, 4
STEP_BLOCKS = WARP * QUAD // PANEL_ROWS
_ROOM = 48 << 10  # for x; the first-level cache has the rest, for loads in flight
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits


def record_bytes(layout: Layout) -> int:
    """A block of x: its codes, and a peak and a sum for each group.

    An odd number of 16 bytes puts neighbouring lanes' records in different banks.
    """
    return (ceildiv(layout.block_size + 8 * layout.groups, 16) | 1) * 16


def fits(layout: Layout, tile_size: int, blocks: int) -> bool:
    return not layout.needs_floats and tile_size * blocks * record_bytes(layout) <= _ROOM


@kernel(
    {
        (LAYOUTS["q4_k"], FLOAT32, 1): "IDP LDG.E.128 LDS.128",
        (LAYOUTS["q4_0"], FLOAT32, 4): "IDP LDG.E.128 LDS.128",
    }
)
def multiply_few(layout: Layout, dtype: np.dtype[Any], tile_size: int) -> Program:
    """A tile of contiguous rows of x times panels. The grid is (rows of weights, tiles)."""
    parts, record = strips.parts_in(layout), record_bytes(layout)

    def body(
        matrix: Matrix,
        tiles: Tiles,
        results: Annotated[Results, dtype],
        x: Annotated[Rows, dtype],
    ) -> None:
        tile, blocks = tiles.open(simt.block_index(1), tile_size), matrix.blocks
        expert = tile.expert()
        teams = matrix.teams(WARPS, PANEL_ROWS, expert)
        in_step, quad = divide(simt.lane_index(), PANEL_ROWS // QUAD)
        panel, records = teams.panel(), simt.shared(np.uint8, _ROOM)

        def locate(step: Value) -> tuple[Value, Value]:
            eight, part = divide(step, parts)
            return eight * STEP_BLOCKS + in_step, part

        def prefetch(step: Value) -> None:
            block, part = locate(step)
            with simt.when(block < blocks):
                start = matrix.block(layout, panel, block)
                strips.prefetch(layout, start, part * QUAD + quad, parts * QUAD)

        prefetch(teams.member())
        peaks = simt.shared(np.float32, tile_size * _THREADS)
        for place in range(tile_size):
            rounded_row = records + blocks * (place * record)
            peak = _round_row(layout, x.row(tile.slot(place)), blocks, rounded_row)
            peaks[simt.thread_index() + place * _THREADS] = peak
        simt.barrier()
        limits = [limit_of(peaks + place * _THREADS, WARPS) for place in range(tile_size)]

        sums = [simt.Var(simt.constant(0, np.float32, QUAD)) for _ in range(tile_size)]
        steps = divide(blocks + (STEP_BLOCKS - 1), STEP_BLOCKS)[0] * parts
        for step in simt.loop(steps, start=teams.member(), step=teams.size):
            prefetch(step + simt.maximum(teams.size, parts))
            block, part = locate(step)
            start = matrix.block(layout, panel, block)
            rounded = [records + (blocks * place + block) * record for place in range(tile_size)]
            with simt.when(block < blocks):
                for groups in strips.groups_of_part(layout, part):
                    rows = strips.read_strip(layout, start, quad * QUAD)
                    for group in groups:
                        _add_group(layout, rows, group, rounded, limits, sums)
        simt.warp_barrier()

        partial = simt.shared(np.float32, WARPS * tile_size * PANEL_ROWS)
        for place, own in enumerate(sums):
            for distance in 4, 8, 16:
                own.value += simt.shuffle_xor(own.value, distance)
            with simt.when(in_step == 0):
                line = simt.warp_index() * tile_size + place
                (partial + line * PANEL_ROWS + quad * QUAD).store(own.value)
        simt.warp_barrier()

        def add_outliers(place: Value) -> None:
            """A team's members share the search for the spans that were left out."""
            lane, block_spans = simt.lane_index(), layout.block_size // SPAN
            row, limit = x.row(tile.slot(place)), limits[0]
            for other in range(1, tile_size):
                limit = simt.where(place == other, limits[other], limit)
            own = partial + (simt.warp_index() * tile_size + place) * PANEL_ROWS + lane
            spans = blocks * block_spans
            for first in simt.loop(spans, start=teams.member() * WARP, step=teams.size * WARP):
                block, span = divide(first + lane, block_spans)
                group = span * (SPAN // layout.group_size)
                summary = _summary(layout, records + (blocks * place + block) * record, group)
                peak = summary.load_if(block < blocks).view(np.float32)
                left = simt.Var(simt.ballot(peak > limit))
                for _ in simt.loop_while(lambda: left.value != 0):  # noqa: B023
                    lowest = first + simt.popcount(left.value - 1 & ~left.value).view(np.int32)
                    left.value &= left.value - 1
                    block, span = divide(lowest, block_spans)
                    value = row.element(lowest * SPAN + lane)
                    start = matrix.block(layout, panel, block)
                    dot = dot_span(layout, start, lane & PANEL_ROWS - 1, span, value)
                    with simt.when(lane < PANEL_ROWS):
                        own[0] += dot

        for each in simt.loop(tile_size):
            add_outliers(each)
        for total in totals(tile, teams, partial, PANEL_ROWS):
            results.write(total.value, expert, total.slot, total.column, matrix.width)

    return Program(body, _THREADS)


def _round_row(layout: Layout, row: Row, blocks: Value, records: Pointer) -> Value:
    """Write a row's records, and give the largest magnitude that this thread met."""
    runs, largest = blocks * (layout.block_size // RUN), simt.Var(simt.constant(0, np.float32))
    for first in simt.loop(runs, start=simt.warp_index() * WARP, step=_THREADS):
        run = first + simt.lane_index()
        values = row.run(run * RUN)
        largest.value = simt.fmax(largest.value, own := peak_of(values))
        peak = simt.warp_reduce(own, simt.fmax_nan, SPAN // RUN)
        lift = simt.where(peak < 1, simt.constant(2.0**32, np.float32), 2.0**-32)  # for any peak
        inverse = 127 * simt.fast_reciprocal(peak * lift)
        codes = [*simt.fma(values * lift, inverse, _ROUNDER).view(np.uint32)]
        pairs = [simt.prmt(codes[i], codes[i + 1], 0x40) for i in range(0, RUN, 2)]
        words = [simt.prmt(pairs[i], pairs[i + 1], 0x5410).view(np.int32) for i in (0, 2)]
        ones = simt.constant(0x01010101, np.int32)
        total = simt.dp4a(words[0], ones, simt.dp4a(words[1], ones, 0))
        total = simt.warp_reduce(total, lanes=layout.group_size // RUN)

        block, column = divide(run * RUN, layout.block_size)
        group, within = divide(column, layout.group_size)
        record = records + block * record_bytes(layout)
        with simt.when(run < runs):
            (record + column).cast(np.int32).store(simt.vector(words))
            with simt.when(within == 0):
                finite_peak = simt.fma(peak, 0, peak).view(np.int32)  # infinity becomes NaN
                _summary(layout, record, group).store(simt.vector([finite_peak, total]))
    return largest.value


def _summary(layout: Layout, record: Pointer, group: Value | int) -> Pointer:
    return (record + layout.block_size).cast(np.int32) + 2 * group


def _add_group(
    layout: Layout,
    rows: list[strips.Row],
    group: int,
    records: list[Pointer],
    limits: list[Value],
    sums: list[simt.Var],
) -> None:
    """The peak comes last, so that x may have any size: nothing overflows unless the sum does."""
    levels, unit = integer_levels(layout.levels) if layout.levels else ([], 1.0)

    def values(row: strips.Row, word: int) -> Value:
        codes: Value = layout.codes(row, word)
        if levels:
            return strips.pick(np.array(levels, np.int8).view(np.uint8), codes).view(np.int32)
        return codes

    weights = [[values(row, word) for word in strips.words_of(layout, group)] for row in rows]
    scales = simt.vector([row.scale(group, unit / 127) for row in rows])
    offsets = [row.offset(group, 1 / 127) for row in rows if layout.dmin]
    for record, limit, own in zip(records, limits, sums, strict=True):
        x = (record + group * layout.group_size).cast(np.int32).load(layout.group_size // 4)
        peak, total = _summary(layout, record, group).load(2)
        dots = [total * -layout.zero] * len(rows)
        for step, four in enumerate(x):
            dots = [simt.dp4a(w[step], four, dot) for w, dot in zip(weights, dots, strict=True)]
        terms = simt.vector([dot.to(np.float32) for dot in dots]) * scales
        if offsets:
            terms = simt.fma(simt.vector(offsets), total.to(np.float32), terms)
        peak = peak.view(np.float32)
        own.value = simt.fma(terms, simt.where(peak > limit, 0, peak), own.value)
