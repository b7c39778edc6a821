"""Moving the lanes that a mask chooses to the front of a vector."""

import numpy as np

from ...codegen.values import Value, builder, constant, intrinsic, table_address
from .memory import ADDRESS, Pointer
from .select import isa


class Compaction:
    """Call it on vectors of 4- or 8-byte lanes. The first `count` lanes of a result are kept."""

    def __init__(self, mask: Value) -> None:
        bits, words = mask.view(np.intp), isa.vector_bytes // 4
        if mask.lanes <= 8:
            self._order = (_orders(mask.lanes, words) + bits * words).load(words)
        else:  # too many masks for a table, but vectors so wide come with an instruction
            lanes = constant(range(words), np.int32)
            self._order = intrinsic("experimental.vector.compress", lanes, mask, lanes)
        self._words_per_lane = words // mask.lanes
        self.count = intrinsic("ctpop", bits)

    def __call__(self, vector: Value) -> Value:
        return isa.permute(vector.view(np.int32), self._order).view(vector.dtype)

    def lane_numbers(self) -> Value:
        """Where each lane came from."""
        numbers: Value = (
            self._order if self._words_per_lane == 1 else self._order.view(np.int64) >> 33
        )
        return numbers


def _orders(lanes: int, words: int) -> Pointer:
    """A table with a row for each mask: the 32-bit words of its lanes, and then the others."""
    chosen = np.arange(1 << lanes)[:, None] >> np.arange(words) * lanes // words & 1
    table = np.argsort(1 - chosen, kind="stable").astype(np.int32)
    return Pointer(builder().bitcast(table_address(table), ADDRESS), np.int32)
