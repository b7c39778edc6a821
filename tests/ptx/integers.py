"""Integer arithmetic."""

import numpy as np

from .errors import forbid
from .instruction import S32, S64, U32, U64, decodes

INTEGERS = {f"{sign}{bits}" for sign in "su" for bits in (16, 32, 64)}
PLAIN = {
    "add": np.add,
    "sub": np.subtract,
    "min": np.minimum,
    "max": np.maximum,
    "neg": np.negative,
    "abs": np.abs,
    "sad": lambda a, b, c: c + np.maximum(a, b) - np.minimum(a, b),
}


def saturated(value, dtype):
    limits, own = np.iinfo(dtype), np.iinfo(value.dtype)
    return value.clip(max(limits.min, own.min), min(limits.max, own.max)).astype(dtype)


@decodes(*PLAIN, types=INTEGERS)
def plain(op):
    function, dtype = PLAIN[op.opcode], op.dtype()
    if op.take("sat"):
        return op.compute(lambda a, b: saturated(function(a.astype(S64), b), dtype), dtype)
    return op.compute(function, dtype)


def _high_64(a, b):
    x, y = a.view(U64), b.view(U64)
    x0, x1, y0, y1 = x & 0xFFFFFFFF, x >> 32, y & 0xFFFFFFFF, y >> 32
    middle = x1 * y0 + (x0 * y0 >> 32)
    high = x1 * y1 + (middle >> 32) + ((middle & 0xFFFFFFFF) + x0 * y1 >> 32)
    return (high - y * (a < 0) - x * (b < 0)).view(a.dtype)


@decodes("mul", "mad", types=INTEGERS)
def multiply(op):
    part, dtype = op.need("lo", "hi", "wide"), op.dtype()
    wide = np.dtype(f"{dtype.kind}{min(8, 2 * dtype.itemsize)}")

    def high(a, b):
        return (a.astype(wide) * b >> 8 * dtype.itemsize).astype(dtype)

    product = {
        "lo": np.multiply,
        "hi": _high_64 if dtype.itemsize == 8 else high,
        "wide": lambda a, b: a.astype(wide) * b,
    }[part]
    if op.opcode == "mul":
        return op.compute(product, dtype)
    total = wide if part == "wide" else dtype
    return op.compute(lambda a, b, c: product(a, b) + c, dtype, dtype, total)


@decodes("mul24", "mad24", types=INTEGERS)
def multiply_24(op):
    op.need("lo")
    return op.compute(lambda a, b, c=0: (a << 8 >> 8) * (b << 8 >> 8) + c, op.dtype())


@decodes("div", "rem", types=INTEGERS)
def divide(op):
    dtype = op.dtype()
    divisor = op.reader(op.operands[2], dtype)
    # Both round toward zero, which NumPy's // and % don't.
    function = np.fmod if op.opcode == "rem" else lambda a, b: (a - np.fmod(a, b)) // b
    compute = op.compute(function, dtype)

    def step(batch):
        forbid(batch.mask & (divisor(batch.registers) == 0), batch.threads, "division by zero")
        compute(batch)

    return step


def _fields(word, bits, positions):
    """Fields of a word, extended as its type says."""
    return [(word << 32 - bits * (i + 1) >> 32 - bits).view(S32) for i in positions]


@decodes("dp4a", "dp2a")
def dot_product(op):
    bits = 8 if op.opcode == "dp4a" else 16
    first = 2 if bits == 16 and op.need("lo", "hi") == "hi" else 0
    count = 32 // bits

    def dot(a, b, c):
        pairs = zip(_fields(a, bits, range(count)), _fields(b, 8, range(first, 4)), strict=False)
        return sum((x * y for x, y in pairs), c.view(S32))

    return op.compute(dot, op.dtype(), op.dtype(), U32)
