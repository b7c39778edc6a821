"""Attention over a ring, which is bound by reading it.

A few neighbouring lanes hold one position's key and value, a run in each. Every such crew keeps a
running softmax over its own positions. Their shares are merged within the warp, then the block,
and then, if a long window was split to fill the device, by a second kernel.
"""

import functools
from typing import Annotated, Any, NamedTuple

import numpy as np

from .. import simt
from ..context import Context
from ..kernel import Program, kernel
from ..simt import FLOAT16, WARP, Float32, Floats, Int32, Int64s, Pointer, Value
from ..simt.powers import divide
from ..tensor import Tensor
from .ring import RUN, Ring, pitch_of, read_run, slot_of
from .rows import LOG2_E

_WARPS = 8  # so that a block has a thread for each element of the longest head
_AT_ONCE = 3  # positions whose loads a crew has in flight; a fourth spills on sm_80
_RESIDENT = 2
_MOST_SPLITS = 16
_LEAST_SPLIT = 256  # positions
_LOWEST = float(np.finfo(np.float32).min)  # not infinite, so that two empty shares can be merged


def attend(
    context: Context,
    queries: Tensor,
    width: int,
    tokens: int,
    ring: Ring,
    position: Tensor,
    scale: float,
    out: Tensor,
) -> None:
    """For the heads that begin each row of `queries`, whose rows are `width` apart."""
    size = ring.head_size
    heads = out.size // (ring.batch * tokens * size)
    to_fill = _RESIDENT * context.device.multiprocessors // (ring.batch * heads)
    splits = max(1, min(to_fill, ring.length // _LEAST_SPLIT, _MOST_SPLITS))
    shares = context.empty((out.size // size, splits, size + 2), np.float32) if splits > 1 else None
    context.launch(
        _attend(ring.dtype, 1 << (-(-size // RUN) - 1).bit_length()),
        (ring.batch * heads, tokens, splits),
        *(queries, position, *ring.arrays, shares, out, scale * LOG2_E),
        *(width, heads, ring.heads, size, ring.length, ring.slots),
    )
    if shares is not None:
        context.launch(_merge_splits(), out.size // size, shares, out, size, splits)


class _Share(NamedTuple):
    """Some positions' part of a softmax. In memory, the sums follow the two numbers."""

    peak: Value  # of the scores, which are powers of two
    weight: Value  # the sum of `2 ** (score - peak)`
    sums: Value  # of the values, so weighted

    @staticmethod
    def at(place: Pointer, element: Value) -> "_Share":
        return _Share(place[0], place[1], place[2 + element])

    def result(self) -> Value:
        return self.sums * simt.fast_reciprocal(self.weight)


def _merged(shares: list[_Share]) -> _Share:
    peak = functools.reduce(simt.fmax, [share.peak for share in shares])
    factors = [simt.fast_exp2(share.peak - peak) for share in shares]
    weight, sums = shares[0].weight * factors[0], shares[0].sums * factors[0]
    for share, factor in zip(shares[1:], factors[1:], strict=True):
        weight, sums = simt.fma(share.weight, factor, weight), simt.fma(share.sums, factor, sums)
    return _Share(peak, weight, sums)


@kernel({(FLOAT16, 16): "LDG.E.128 MUFU.EX2", (np.dtype(np.int8), 8): "LDG.E.64"})
def _attend(dtype: np.dtype[Any], crew_size: int) -> Program:
    crews, share_size = WARP // crew_size, crew_size * RUN + 2

    def body(
        queries: Floats,
        position: Int64s,
        ring: Annotated[Pointer, dtype],
        scales: Floats,
        split_shares: Floats,
        out: Floats,
        scale: Float32,
        width: Int32,
        heads: Int32,
        ring_heads: Int32,
        size: Int32,
        length: Int32,
        slots: Int32,
    ) -> None:
        sequence, head = simt.block_index() // heads, simt.block_index() % heads
        token, split, splits = simt.block_index(1), simt.block_index(2), simt.block_count(2)
        row = (sequence * simt.block_count(1) + token).to(np.int64)
        crew, member = divide(simt.lane_index(), crew_size)
        first = member * RUN
        query = read_run(queries + row * width.to(np.int64) + head * size, first, size) * scale
        now = position[0] + token.to(np.int64)
        newest, seen = slot_of(now, slots), simt.minimum(now + 1, length.to(np.int64)).to(np.int32)
        group, pitch = heads // ring_heads, pitch_of(size)
        key_head = simt.block_index() // group
        starts = [
            ring_head.to(np.int64) * slots.to(np.int64)
            for ring_head in (key_head, key_head + simt.block_count() // group)
        ]
        runs = ring.read_only() + simt.minimum(first, pitch - RUN)  # spare lanes' queries are 0

        def read(start: Value, slot: Value) -> tuple[Value, Value | float]:
            run = (runs + start * pitch.to(np.int64) + slot * pitch).load(RUN).to(np.float32)
            return run, (scales.read_only() + start)[slot] if dtype == np.int8 else 1.0

        def share_of(age: Value) -> _Share:
            slot = newest - simt.where(age < seen, age, 0)
            slot += simt.where(slot < 0, slots, 0)
            (key, key_scale), (value, value_scale) = (read(start, slot) for start in starts)
            score = simt.constant(0, np.float32)
            for pair in zip(query, key, strict=True):
                score = simt.fma(*pair, score)
            score = simt.warp_reduce(score, lanes=crew_size) * key_scale
            one = simt.constant(1, np.float32)
            return _Share(simt.where(age < seen, score, -np.inf), one, value * value_scale)

        empty = (_LOWEST, 0), (0, 0), (0, RUN)
        running = [simt.Var(simt.constant(value, np.float32, lanes)) for value, lanes in empty]
        stride = splits * (_WARPS * crews)
        start = (split * _WARPS + simt.warp_index()) * crews
        for age in simt.loop(seen, start=start, step=stride * _AT_ONCE):
            more = [share_of(age + crew + stride * n) for n in range(_AT_ONCE)]
            merged = _merged([_Share(*(part.value for part in running)), *more])
            for part, value in zip(running, merged, strict=True):
                part.value = value

        share = _Share(*(part.value for part in running))
        for level in range(crews.bit_length() - 1):
            other = _Share(*(simt.shuffle_xor(part, crew_size << level) for part in share))
            share = _merged([share, other])
        room = simt.shared(np.float32, _WARPS * share_size)
        mine = room + simt.warp_index() * share_size
        with simt.when(crew == 0):
            for place, value in enumerate(share.sums):
                mine[first + (2 + place)] = value
        with simt.when(simt.lane_index() == 0):
            mine[0], mine[1] = share.peak, share.weight
        simt.barrier()

        element = simt.thread_index()
        simt.return_if(element >= size)
        share = _merged([_Share.at(room + warp * share_size, element) for warp in range(_WARPS)])
        whole = row * heads.to(np.int64) + head.to(np.int64)
        with simt.when(splits == 1):
            (out + whole * size.to(np.int64))[element] = share.result()
        with simt.when(splits > 1):
            to = split_shares + whole * (splits * (size + 2)).to(np.int64) + split * (size + 2)
            to[2 + element] = share.sums
            with simt.when(element == 0):
                to[0], to[1] = share.peak, share.weight

    return Program(body, _WARPS * WARP, _RESIDENT)


@kernel({(): "MUFU.EX2"})
def _merge_splits() -> Program:
    def body(shares: Floats, out: Floats, size: Int32, splits: Int32) -> None:
        whole, element = simt.block_index().to(np.int64), simt.thread_index()
        simt.return_if(element >= size)
        first = shares.read_only() + whole * (splits * (size + 2)).to(np.int64)

        def share_of(split: int) -> _Share:
            share = _Share.at(first + simt.minimum(splits - 1, split) * (size + 2), element)
            return share._replace(peak=simt.where(splits > split, share.peak, -np.inf))

        merged = _merged([*map(share_of, range(_MOST_SPLITS))])
        (out + whole * size.to(np.int64))[element] = merged.result()

    return Program(body, _WARPS * WARP)
