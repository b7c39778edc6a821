"""Moving the lanes that a mask chooses to the front of a vector."""

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from .memory import ADDRESS, Pointer
from .values import Value, builder, intrinsic


class Compaction:
    """Call it on vectors of 4- or 8-byte lanes. The first `count` lanes of a result are kept."""

    def __init__(self, mask: Value) -> None:
        self._lanes, self._bits = mask.lanes, mask.view(np.intp)
        self.count = intrinsic("ctpop", self._bits)

    def __call__(self, vector: Value) -> Value:
        emit, words = builder(), vector.view(np.int32)
        row = _orders(self._lanes, words.lanes) + self._bits * words.lanes
        order, moved = row.load(words.lanes), words.ir
        for lane in range(words.lanes):  # LLVM makes this one permute where there is one
            word = emit.extract_element(words.ir, order[lane].ir)
            moved = emit.insert_element(moved, word, ir.IntType(32)(lane))
        return Value(moved, np.int32).view(vector.dtype)


def _orders(lanes: int, words: int) -> Pointer:
    """A table with a row for each mask: the 32-bit words of its lanes, and then the others."""
    module, name = builder().module, f"compaction_{lanes}_{words}"
    if name not in module.globals:
        chosen = np.arange(1 << lanes)[:, None] >> np.arange(words) * lanes // words & 1
        table = np.argsort(1 - chosen, kind="stable").astype(np.int32)
        cgutils.global_constant(module, name, cgutils.make_bytearray(table.tobytes())).align = 64
    return Pointer(builder().bitcast(module.globals[name], ADDRESS), np.int32)
