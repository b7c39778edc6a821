"""Running sums across a warp, a block, and the lines of a table."""

import itertools

import numpy as np

from .. import simt
from ..kernel import Program, kernel
from ..simt import WARP, Int32, Int64s, Value, Var


def lanes_before(lanes: Value) -> Value:
    """How many of a ballot's lanes are below this one."""
    return simt.popcount(lanes & simt.ptx("mov.u32 $0, %lanemask_lt;", np.uint32))


def warp_scan(value: Value) -> tuple[Value, Value]:
    """The sum of the lower lanes' values, and that of all."""
    through = value
    for reach in 1, 2, 4, 8, 16:
        through += simt.where(simt.lane_index() >= reach, simt.shuffle_up(through, reach), 0)
    return through - value, simt.shuffle_from(through, WARP - 1)


def block_scan(value: Value, threads: int) -> tuple[Value, Value]:
    """The sum of the lower threads' values, and that of all. In a loop, a barrier must follow."""
    warps = threads // WARP
    totals = simt.shared(value.dtype, warps)
    within, total = warp_scan(value)
    with simt.when(simt.lane_index() == 0):
        totals[simt.warp_index()] = total
    simt.barrier()
    starts, total = warp_scan((totals + simt.lane_index()).load_if(simt.lane_index() < warps))
    return simt.shuffle_from(starts, simt.warp_index()) + within, total


@kernel({(): "SHFL"})
def scan_lines() -> Program:
    """A block turns each count of a line into the sum of those before, and appends the total."""
    threads, run = 256, 8

    def body(table: Int64s, length: Int32) -> None:
        line = table + simt.block_index().to(np.int64) * (length + 1).to(np.int64)
        carried = Var(simt.constant(0, np.int64))
        for start in simt.loop(length + 1, step=threads * run):
            places = [start + simt.thread_index() * run + step for step in range(run)]
            counts = [(line + place).load_if(place < length) for place in places]
            before, total = block_scan(sum(counts[1:], counts[0]), threads)
            sums = itertools.accumulate(counts, initial=carried.value + before)
            for place, running in zip(places, sums, strict=False):
                with simt.when(place <= length):
                    line[place] = running
            carried.value += total
            simt.barrier()

    return Program(body, threads)
