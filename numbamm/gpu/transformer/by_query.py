"""Attention in float32, a query to a block. It is bound by reading the ring."""

from typing import Any

import numpy as np

from ..._arrays import FLOAT16
from .. import simt
from ..kernel import Program, kernel
from ..simt import WARP, Floats, Int32, Int64s, Value
from ..simt.powers import divide
from .ring import RUN, Ring
from .softmax import RunningShare, Share, merged

_WARPS = 8  # so that a block has a thread for each element of the longest head


@kernel({(FLOAT16, 16): "LDG.E.128 MUFU.EX2", (np.dtype(np.int8), 8): "LDG.E.64"})
def attend_query(dtype: np.dtype[Any], lanes: int) -> Program:
    """A subgroup of `lanes` lanes holds one position's key and value, a run in each lane.

    Every subgroup keeps a running softmax over its own positions. Their shares are merged within
    the warp, and then the block. The grid is (rows * heads, splits).
    """
    at_once = 2 if dtype == np.int8 else 3  # positions in flight; one more spills on sm_80
    subgroups, share_size = WARP // lanes, lanes * RUN + 2

    def body(
        queries: Floats,
        rings: Int64s,
        shares: Floats,
        out: Floats,
        tokens: Int32,
        heads: Int32,
        kv_heads: Int32,
        size: Int32,
    ) -> None:
        number = simt.block_index()
        row, head = number // heads, number % heads // (heads // kv_heads)
        ring = Ring.open(rings + 4 * (row // tokens), dtype, kv_heads, head, size)
        token = row % tokens
        subgroup, member = divide(simt.lane_index(), lanes)
        first, seen = member * RUN, token + 1 - ring.oldest(token)
        own = queries + number.to(np.int64) * ring.pitch.to(np.int64)
        query = (own + first).load_if(first < size, RUN)
        within, newest = simt.minimum(first, ring.pitch - RUN), ring.slot(token)

        def share_of(age: Value) -> Share:
            slot = newest - simt.where(age < seen, age, 0)
            slot += simt.where(slot < 0, ring.slots, 0)
            key, value = (
                (array.read_only() + (slot * ring.pitch + within)).load(RUN).to(np.float32)
                for array in ring.arrays
            )
            score = simt.constant(0, np.float32)
            for pair in zip(query, key, strict=True):
                score = simt.fma(*pair, score)
            score = simt.warp_reduce(score, lanes=lanes)
            if dtype == np.int8:
                score, value = score * ring.scales[0][slot], value * ring.scales[1][slot]
            return Share(simt.where(age < seen, score, -np.inf), simt.constant(1, "f4"), value)

        running, stride = RunningShare(RUN), simt.block_count(1) * (_WARPS * subgroups)
        start = (simt.block_index(1) * _WARPS + simt.warp_index()) * subgroups
        for age in simt.loop(seen, start=start, step=stride * at_once):
            running.add([share_of(age + subgroup + stride * n) for n in range(at_once)])

        share = running.value
        for level in range(subgroups.bit_length() - 1):
            share = merged([share, Share(*(simt.shuffle_xor(p, lanes << level) for p in share))])
        room = simt.shared(np.float32, _WARPS * share_size)
        mine = room + simt.warp_index() * share_size
        with simt.when(subgroup == 0):
            for place, value in enumerate(share.sums):
                mine[first + (2 + place)] = value
        with simt.when(simt.lane_index() == 0):
            mine[0], mine[1] = share.peak, share.weight
        simt.barrier()

        element = simt.thread_index()
        simt.return_if(element >= size)
        share = merged([Share.at(room + warp * share_size, element) for warp in range(_WARPS)])
        share.write(shares, out, number.to(np.int64), size, element)

    return Program(body, _WARPS * WARP, resident=2)
