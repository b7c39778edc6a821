"""Moves, logic, comparisons and selections."""

import operator

import numpy as np

from .errors import Unsupported
from .instruction import HELD_AS, PRED, TYPES, decodes, poison, unsigned
from .rounding import flushed

LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
UNARY = {"not": np.invert, "cnot": lambda a: (a == 0).astype(a.dtype)}
# The ordered comparisons are false for NaN, and their forms ending in "u" are true.
RELATIONS = {
    **{name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")},
    **{"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge},
    "ne": lambda a, b: (a < b) | (a > b),
    "neu": operator.ne,
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}


@decodes("mov")
def move(op):
    dtype, (target, source) = op.dtype(), op.operands
    parts = source if isinstance(source, list) else target
    if not isinstance(parts, list):
        return op.compute(lambda a: a, dtype)
    bits = 8 * dtype.itemsize // len(parts)
    part, whole, shifts = HELD_AS[bits], unsigned(dtype), range(0, bits * len(parts), bits)
    if parts is target:
        return op.compute(lambda a: [(a >> shift).astype(part) for shift in shifts], whole)
    return op.compute(
        lambda *values: sum(v.astype(whole) << s for v, s in zip(values, shifts, strict=True)), part
    )


@decodes(*LOGIC, *UNARY)
def bitwise(op):
    return op.compute((LOGIC | UNARY)[op.opcode], op.dtype())


@decodes("selp")
def select(op):
    dtype = op.dtype()
    return op.compute(lambda a, b, which: np.where(which, a, b), dtype, dtype, PRED)


@decodes("setp", "set")
def compare(op):
    relation, combine = RELATIONS[op.need(*RELATIONS)], LOGIC.get(op.take(*LOGIC))
    prepare = flushed if op.take("ftz") else lambda a: a
    if op.take("f16x2", "bf16x2"):
        raise Unsupported("comparisons of pairs")
    result, dtype = PRED if op.opcode == "setp" else op.dtype(), op.dtype()
    true = poison(result) if result.kind in "iu" else np.ones(1, result)
    both = isinstance(op.operands[0], list)

    def outcome(holds, other):
        holds = combine(holds, other) if combine else holds
        return holds if result == PRED else np.where(holds, true, result.type(0))

    def compared(a, b, other=None):
        holds = relation(prepare(a), prepare(b))
        return [outcome(holds, other), outcome(~holds, other)] if both else outcome(holds, other)

    return op.compute(compared, dtype, dtype, TYPES["pred"])
