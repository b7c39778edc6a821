"""A softmax that is computed in parts, as the attention kernels' lanes, warps and blocks do."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .. import simt
from ..kernel import Program, kernel
from ..simt import Floats, Int32, Pointer, Value
from .ring import MAX_HEAD_SIZE

LOWEST = float(np.finfo(np.float32).min)  # not infinite, so that two empty shares can be merged
_AT_ONCE = 8  # splits whose loads are in flight


class Share(NamedTuple):
    """Some positions' part of a softmax. In memory, the sums follow the two numbers."""

    peak: Value  # of the scores, which are powers of two
    weight: Value  # the sum of `2 ** (score - peak)`
    sums: Value  # of the values, so weighted

    @staticmethod
    def at(place: Pointer, element: Value) -> "Share":
        return Share(place[0], place[1], place[2 + element])

    def write(
        self,
        shares: Pointer,
        out: Pointer,
        query: Value,
        size: Value,
        first: Value,
        offsets: Sequence[int] = (0,),
    ) -> None:
        """Store a query's result or, if there are splits, its share, at `first + offsets`."""
        split, splits = simt.block_index(1), simt.block_count(1)
        own = shares + (query * splits.to("i8") + split.to("i8")) * (2 + size).to(np.int64)
        with simt.when((splits > 1) & (first == 0)):
            own[0], own[1] = self.peak, self.weight
        whole = out + query * size.to(np.int64)
        to = simt.pointer_at(simt.where(splits > 1, (own + 2).address, whole.address), np.float32)
        factor = simt.where(splits > 1, 1, simt.fast_reciprocal(self.weight))
        for offset, value in zip(offsets, self.sums, strict=True):
            with simt.when(size - first > offset):
                (to + first)[offset] = value * factor


class RunningShare:
    """A `Share` that a loop adds to."""

    def __init__(self, lanes: int) -> None:
        empty = (LOWEST, 0), (0, 0), (0, lanes)
        self._parts = [simt.Var(simt.constant(value, np.float32, n)) for value, n in empty]

    @property
    def value(self) -> Share:
        return Share(*(part.value for part in self._parts))

    def add(self, shares: list[Share]) -> None:
        for part, value in zip(self._parts, merged([self.value, *shares]), strict=True):
            part.value = value


def merged(shares: list[Share]) -> Share:
    peak = functools.reduce(simt.fmax, [share.peak for share in shares])
    factors = [simt.fast_exp2(share.peak - peak) for share in shares]
    weight, sums = shares[0].weight * factors[0], shares[0].sums * factors[0]
    for share, factor in zip(shares[1:], factors[1:], strict=True):
        weight, sums = simt.fma(share.weight, factor, weight), simt.fma(share.sums, factor, sums)
    return Share(peak, weight, sums)


@kernel({(): "MUFU.EX2"})
def merge_splits() -> Program:
    """A block merges one query's shares, of shape (splits, 2 + size), in order."""

    def body(shares: Floats, out: Floats, size: Int32, splits: Int32) -> None:
        query, element = simt.block_index().to(np.int64), simt.thread_index()
        simt.return_if(element >= size)
        first = shares.read_only() + query * (splits * (2 + size)).to("i8")
        running = RunningShare(0)

        def share_of(split: Value) -> Share:
            share = Share.at(first + simt.minimum(split, splits - 1) * (2 + size), element)
            return share._replace(peak=simt.where(split < splits, share.peak, -np.inf))

        for start in simt.loop(splits, step=_AT_ONCE):
            running.add([share_of(start + n) for n in range(_AT_ONCE)])
        total = running.value
        (out + query * size.to(np.int64))[element] = total.sums * simt.fast_reciprocal(total.weight)

    return Program(body, MAX_HEAD_SIZE)
