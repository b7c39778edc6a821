"""Running sums across a warp, a block, and the lines of a table."""

import itertools

import numpy as np

from ..kernel import Program, kernel
from ..simt import (
    WARP,
    Int32,
    Int64s,
    Value,
    Var,
    barrier,
    block_index,
    constant,
    lane_index,
    loop,
    popcount,
    ptx,
    shared,
    shuffle_from,
    shuffle_up,
    thread_index,
    warp_index,
    when,
    where,
)


def lanes_before(lanes: Value) -> Value:
    """How many of a ballot's lanes are below this one."""
    return popcount(lanes & ptx("mov.u32 $0, %lanemask_lt;", np.uint32))


def warp_scan(value: Value) -> tuple[Value, Value]:
    """The sum of the lower lanes' values, and that of all."""
    through = value
    for reach in 1, 2, 4, 8, 16:
        through += where(lane_index() >= reach, shuffle_up(through, reach), 0)
    return through - value, shuffle_from(through, WARP - 1)


def block_scan(value: Value, threads: int) -> tuple[Value, Value]:
    """The sum of the lower threads' values, and that of all. In a loop, a barrier must follow."""
    warps = threads // WARP
    totals = shared(value.dtype, warps)
    within, total = warp_scan(value)
    with when(lane_index() == 0):
        totals[warp_index()] = total
    barrier()
    starts, total = warp_scan((totals + lane_index()).load_if(lane_index() < warps))
    return shuffle_from(starts, warp_index()) + within, total


@kernel({(): "SHFL"})
def scan_lines() -> Program:
    """A block turns each count of a line into the sum of those before, and appends the total."""
    threads, run = 256, 8

    def body(table: Int64s, length: Int32) -> None:
        line = table + block_index().to(np.int64) * (length + 1).to(np.int64)
        carried = Var(constant(0, np.int64))
        for start in loop(length + 1, step=threads * run):
            places = [start + thread_index() * run + step for step in range(run)]
            counts = [(line + place).load_if(place < length) for place in places]
            before, total = block_scan(sum(counts[1:], counts[0]), threads)
            sums = itertools.accumulate(counts, initial=carried.value + before)
            for place, running in zip(places, sums, strict=False):
                with when(place <= length):
                    line[place] = running
            carried.value += total
            barrier()

    return Program(body, threads)
