"""Where a thread is, and how it works with others. Every lane of a warp must reach each call."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from llvmlite import ir

from ...codegen.control import when
from ...codegen.values import Operand, Value, builder, call
from .arithmetic import by_lane, vector
from .assembly import as_value, ptx, ptx_effect
from .frame import frame
from .memory import shared

WARP = 32
Combine: TypeAlias = Callable[[Value, Value], Value]


def thread_index() -> Value:
    """Within the block, which has one axis."""
    index = _special("tid.x")
    bounds = [ir.IntType(32)(bound) for bound in (0, frame().threads)]
    index.ir.set_metadata("range", builder().module.add_metadata(bounds))
    return index


def lane_index() -> Value:
    return thread_index() & WARP - 1


def warp_index() -> Value:
    return thread_index() >> 5


def block_index(axis: int = 0) -> Value:
    return _special(f"ctaid.{'xyz'[axis]}")


def block_count(axis: int = 0) -> Value:
    return _special(f"nctaid.{'xyz'[axis]}")


def barrier() -> None:
    ptx_effect("bar.sync 0;")


def warp_barrier() -> None:
    ptx_effect("bar.warp.sync -1;")


def _shuffle(mode: str, edge: int) -> Callable[[Value, Operand], Value]:
    def shuffle(value: Value, lane: Operand) -> Value:
        def word(bits: Value) -> Value:
            text = f"shfl.sync.{mode}.b32 $0, $1, $2, {edge}, -1;"
            return ptx(text, np.uint32, bits, as_value(lane), pure=False)

        return by_lane(word, value.view(np.uint32)).view(value.dtype)

    return shuffle


# Each takes a value of 32 or 64 bits, or a vector. Past the warp's edge a lane gets its own.
shuffle_xor, shuffle_from = _shuffle("bfly", 31), _shuffle("idx", 31)
shuffle_up = _shuffle("up", 0)


def ballot(condition: Value) -> Value:
    """A uint32 with a bit for each lane in which the condition holds."""
    text = "{ .reg .pred p; setp.ne.u32 p, $1, 0; vote.sync.ballot.b32 $0, p, -1; }"
    return ptx(text, np.uint32, condition.to(np.uint32), pure=False)


def warp_reduce(value: Value, combine: Combine = Value.__add__, lanes: int = WARP) -> Value:
    """Combine each run of `lanes` lanes. All of them get the same result."""
    for level in range(lanes.bit_length() - 1):
        value = combine(value, shuffle_xor(value, 1 << level))
    return value


def block_reduce(value: Value, combine: Combine = Value.__add__) -> Value:
    """Combine all threads' values, for all of them. In a loop, follow it with a barrier."""
    warps, width = frame().threads // WARP, max(value.lanes, 1)
    value = warp_reduce(value, combine)
    if warps == 1:
        return value
    assert warps.bit_count() == 1
    parts = shared(value.dtype, width * warps)
    with when(lane_index() == 0):
        for place, part in enumerate(value):
            parts[warp_index() + place * warps] = part
    barrier()
    mine = parts + (lane_index() & warps - 1)
    return warp_reduce(vector([mine[place * warps] for place in range(width)]), combine, warps)


def _special(name: str) -> Value:
    return call(f"llvm.nvvm.read.ptx.sreg.{name}", np.int32, 0)
