"""The ring of keys and values: its layout, and the kernel that writes to it."""

from typing import Annotated, Any

import numpy as np

from .. import simt
from ..context import Context
from ..kernel import Program, kernel
from ..simt import FLOAT16, Floats, Int32, Int64s, Pointer, Value
from ..simt.powers import peak_of
from ..tensor import Tensor

RUN = 8  # elements of a head that a lane holds
MAX_HEAD_SIZE = RUN * simt.WARP
_DIGIT = 12  # bits that can follow a slot's in a word


class Ring:
    """Keys and then values, by head and slot, each padded to whole runs.

    It has spare slots, so that the last of `tokens` new positions evicts none the first sees.
    """

    def __init__(
        self,
        context: Context,
        batch: int,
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
        self.batch, self.heads, self.head_size, self.length = batch, heads, head_size, length
        self.dtype, self.tokens, self.slots = dtype, tokens, length + tokens - 1
        places = 2, batch * heads, self.slots
        self.arrays = (
            context.zeros((*places, -(-head_size // RUN) * RUN), dtype),
            context.zeros(places if dtype == np.int8 else (1,), np.float32),  # scales
        )

    def append(
        self,
        context: Context,
        keys: Tensor,
        values: Tensor,
        width: int,
        tokens: int,
        position: Tensor,
    ) -> None:
        """Store the heads that begin each row of `keys` and `values`; rows are `width` apart."""
        grid = self.batch * self.heads, tokens, 2
        sizes = width, self.heads, self.head_size, self.slots
        context.launch(_append(self.dtype), grid, keys, values, position, *self.arrays, *sizes)


def slot_of(position: Value, slots: Value) -> Value:
    """`position % slots`, in 32-bit steps: a 64-bit division is a call to a long routine."""
    divisor, low = slots.view(np.uint32), position.to(np.uint32)
    rest = (position >> 32).to(np.uint32) % divisor
    for done in range(0, 32, _DIGIT):
        bits = min(_DIGIT, 32 - done)
        rest = (rest << bits | low << done >> 32 - bits) % divisor
    return rest.view(np.int32)


def read_run(head: Pointer, first: Value, size: Value) -> Value:
    """A run of a head's float32, with zeros past its end."""
    places = simt.constant(range(RUN), np.int32) + first
    run = simt.vector([head.read_only()[simt.minimum(place, size - 1)] for place in places])
    return simt.where(places < size, run, 0)


def pitch_of(size: Value) -> Value:
    return size + (RUN - 1) & -RUN


@kernel({(FLOAT16,): "STG.E.128", (np.dtype(np.int8),): "SHFL"})
def _append(dtype: np.dtype[Any]) -> Program:
    """A warp takes one head. If that isn't finite, int8 gets a scale that isn't either."""

    def body(
        keys: Floats,
        values: Floats,
        position: Int64s,
        ring: Annotated[Pointer, dtype],
        scales: Floats,
        width: Int32,
        heads: Int32,
        size: Int32,
        slots: Int32,
    ) -> None:
        head, token, is_value = map(simt.block_index, range(3))
        source = simt.pointer_at(simt.where(is_value != 0, values.address, keys.address), "f4")
        row = source + (head // heads * simt.block_count(1) + token).to(np.int64) * width.to("i8")
        first = simt.lane_index() * RUN
        run = read_run(row + head % heads * size, first, size)
        place = (is_value * simt.block_count() + head).to(np.int64) * slots.to(np.int64)
        place += slot_of(position[0] + token.to(np.int64), slots).to(np.int64)
        if dtype == np.int8:
            peak = simt.warp_reduce(peak_of(run), simt.fmax_nan)
            run = simt.round_to_int(run * (127 * simt.fast_reciprocal(peak)))
            with simt.when(first == 0):
                scales[place] = peak * (1 / 127)
        elif dtype == FLOAT16:  # one infinity would spoil every later position
            most = float(np.finfo(np.float16).max)
            run = simt.where(run > most, most, simt.where(run < -most, -most, run))
        with simt.when(first < size):
            (ring + place * pitch_of(size).to(np.int64) + first).store(run)

    return Program(body, simt.WARP)
