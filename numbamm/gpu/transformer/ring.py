"""Rings of keys and values: their layout, and the kernel that writes to them.

A ring is an array of shape (2, heads, slots, pitch): keys and then values, with each head padded
to whole runs. Position `p` lies in slot `p % slots`. In int8, a float32 scale for each head and
slot follows.
"""

import copy
from typing import Any, NamedTuple

import numpy as np

from ..._arrays import FLOAT16
from ..._integers import round_up
from .. import simt
from ..context import Context
from ..copying import ALIGNMENT
from ..kernel import Program, kernel
from ..simt import Float32, Floats, Int32, Int64s, Pointer, Value
from ..simt.powers import multiplier_for, peak_of

RUN = 8  # elements of a head that a lane holds
MAX_HEAD_SIZE = RUN * simt.WARP
_DIGIT = 12  # bits that can follow a slot's in a word


class Rings:
    """`count` rings, each with `tokens - 1` spare slots."""

    def __init__(
        self,
        context: Context,
        count: int,
        heads: int,
        head_size: int,
        length: int,
        dtype: np.dtype[Any],
        tokens: int,
    ) -> None:
        if head_size > MAX_HEAD_SIZE:
            raise ValueError(
                f"attention: on a GPU a head has at most {MAX_HEAD_SIZE} elements, got {head_size}"
            )
        self._context, self._sizes = context, (length + tokens - 1, length)
        head_bytes = round_up(head_size, RUN) * dtype.itemsize + 4 * (dtype == np.int8)
        self._allocate((count, round_up(2 * heads * self._sizes[0] * head_bytes, ALIGNMENT)))

    def copy(self, positions: int) -> "Rings":
        twin = copy.copy(self)
        twin._allocate(self._bytes.shape)
        self._context.copy_bytes(self._bytes, twin._bytes)
        return twin

    def _allocate(self, shape: tuple[int, ...]) -> None:
        self._bytes = self._context.empty(shape, np.uint8)
        self.nbytes = self._bytes.nbytes
        addresses = self._bytes.address + shape[1] * np.arange(shape[0])
        self.table = np.array([(address, *self._sizes) for address in addresses], np.int64)


class Ring(NamedTuple):
    """In a kernel: one head of a sequence's ring. Positions count from the call's first token."""

    arrays: tuple[Pointer, Pointer]  # keys and values
    scales: tuple[Pointer, Pointer]
    pitch: Value
    slots: Value
    length: Value
    past: Value  # how many earlier positions there are, up to `length`
    first_slot: Value

    @staticmethod
    def open(
        entry: Pointer, dtype: np.dtype[Any], heads: Value, head: Value, size: Value
    ) -> "Ring":
        """From a row of the table: the address, slots, length and position."""
        address, slots, length, position = (entry.read_only()[place] for place in range(4))
        start, pitch = simt.pointer_at(address, dtype), size + (RUN - 1) & -RUN
        keys, values, end = (n.to(np.int64) * slots for n in (head, heads + head, 2 * heads))
        arrays = [start + line * pitch.to(np.int64) for line in (keys, values, end)]
        scales = arrays[2].cast(np.float32)
        sizes = slots.to(np.int32), length.to(np.int32), simt.minimum(position, length).to(np.int32)
        first = _slot_of(position, sizes[0])
        return Ring((arrays[0], arrays[1]), (scales + keys, scales + values), pitch, *sizes, first)

    def slot(self, position: Value) -> Value:
        slot = self.first_slot + position
        return slot + simt.where(
            slot < 0, self.slots, simt.where(slot >= self.slots, -self.slots, 0)
        )

    def oldest(self, token: Value) -> Value:
        """The first position that a token sees."""
        return simt.maximum(token + 1 - self.length, -self.past)


def _slot_of(position: Value, slots: Value) -> Value:
    """`position % slots`, in 32-bit steps: a 64-bit division is a call to a long routine."""
    divisor, low = slots.view(np.uint32), position.to(np.uint32)
    rest = (position >> 32).to(np.uint32) % divisor
    for done in range(0, 32, _DIGIT):
        bits = min(_DIGIT, 32 - done)
        rest = (rest << bits | low << done >> 32 - bits) % divisor
    return rest.view(np.int32)


def partner_of(place: Value, size: Value, interleaved: Value) -> Value:
    """The element of a head with which RoPE rotates this one."""
    half = size >> 1
    return simt.where(interleaved != 0, place ^ 1, place + simt.where(place < half, half, -half))


@kernel({(FLOAT16,): "STG.E.128", (np.dtype(np.int8),): "SHFL"})
def store_heads(dtype: np.dtype[Any]) -> Program:
    """A warp norms and rotates one head of one row: a query, or else a key and its value.

    Queries go, times `scale`, to float32 of shape (rows, heads, pitch), and the others to the
    ring. A value that isn't finite is stored as zeros, and its key as NaN: that reaches just the
    tokens that see it, even where a mask is a weight of zero.
    """

    def body(
        q: Floats,
        k: Floats,
        v: Floats,
        q_gain: Floats,
        k_gain: Floats,
        rotation: Floats,
        rings: Int64s,
        queries: Floats,
        scale: Float32,
        root_eps: Float32,
        interleaved: Int32,
        q_pitch: Int32,
        k_pitch: Int32,
        v_pitch: Int32,
        tokens: Int32,
        heads: Int32,
        kv_heads: Int32,
        size: Int32,
    ) -> None:
        row, head, first = simt.block_index(), simt.block_index(1), simt.lane_index() * RUN
        is_query, lanes = head < heads, simt.constant(range(RUN), np.int32) + first
        head, places = simt.where(is_query, head, head - heads), simt.minimum(lanes, size - 1)

        def pick(for_query: Pointer, for_key: Pointer) -> Pointer:
            return simt.pointer_at(simt.where(is_query, for_query.address, for_key.address), "f4")

        def own_head(array: Pointer, pitch: Value) -> Pointer:
            return array + row.to(np.int64) * pitch.to(np.int64) + head * size

        def read(array: Pointer, places: Value) -> Value:
            return simt.where(lanes < size, simt.vector([array.read_only()[i] for i in places]), 0)

        source, gain = pick(own_head(q, q_pitch), own_head(k, k_pitch)), pick(q_gain, k_gain)
        partners = simt.minimum(partner_of(places, size, interleaved.splat(RUN)), size - 1)
        own, other = simt.Var(read(source, places)), simt.Var(read(source, partners))
        with simt.when(~gain.is_null()):
            lift = multiplier_for(simt.warp_reduce(peak_of([root_eps, *own.value]), simt.fmax_nan))
            squares = [*(own.value * lift) * (own.value * lift)]
            mean = simt.warp_reduce(sum(squares[1:], squares[0])) * simt.fast_reciprocal(
                size.to("f4")
            )
            factor = simt.fast_rsqrt(simt.fma(root_eps * lift, root_eps * lift, mean))
            own.value = own.value * lift * factor * read(gain, places)
            other.value = other.value * lift * factor * read(gain, partners)
        with simt.when(~rotation.is_null()):
            cosines = rotation + row.to(np.int64) * (2 * size).to(np.int64)
            crossed = other.value * read(cosines + size, places)
            own.value = simt.fma(own.value, read(cosines, places), crossed)

        ring = Ring.open(rings + 4 * (row // tokens), dtype, kv_heads, head, size)
        with simt.when(is_query & (first < size)):
            line = row.to(np.int64) * heads.to(np.int64) + head.to(np.int64)
            (queries + line * ring.pitch.to(np.int64) + first).store(own.value * scale)
        simt.return_if(is_query)

        value, slot = read(own_head(v, v_pitch), places), ring.slot(row % tokens)
        key, value = (
            _within_float16(run) if dtype == FLOAT16 else run for run in (own.value, value)
        )
        is_finite = simt.warp_reduce(peak_of(value), simt.fmax_nan) < np.inf
        runs = simt.where(is_finite, key, np.nan), simt.where(is_finite, value, 0)
        for run, array, scales in zip(runs, ring.arrays, ring.scales, strict=True):
            if dtype == np.int8:
                peak = simt.warp_reduce(peak_of(run), simt.fmax_nan)
                run = simt.round_to_int(run * (127 * simt.fast_reciprocal(peak)))
                with simt.when(first == 0):
                    scales[slot] = peak * (1 / 127)
            with simt.when(first < size):
                (array + slot * ring.pitch + first).store(run)

    return Program(body, simt.WARP)


def _within_float16(run: Value) -> Value:
    """NaN where it would overflow, since an infinite key could hide as a weight of 0."""
    return simt.where(abs(run) > float(np.finfo(np.float16).max), np.nan, run)
