"""Shifts, fields and permutations of bits."""

import numpy as np

from .instruction import U32, U64, decodes, unsigned

REVERSED = np.packbits(np.unpackbits(np.arange(256, dtype=np.uint8)), bitorder="little")


@decodes("shl", "shr")
def shift(op):
    dtype, function = op.dtype(), np.left_shift if op.opcode == "shl" else np.right_shift
    # NumPy, like PTX, shifts everything out when the count reaches the width.
    if op.operands[2].isdigit():
        count = dtype.type(min(int(op.operands[2]), 64))
        return op.compute(lambda a, _: function(a, count), dtype, U32)
    return op.compute(lambda a, n: function(a, np.minimum(n, 64).astype(dtype)), dtype, U32)


@decodes("shf")
def funnel_shift(op):
    left, clamps = op.need("l", "r") == "l", op.need("clamp", "wrap") == "clamp"

    def funnel(low, high, count):
        count = np.minimum(count, 32) if clamps else count & 31
        both = high.astype(U64) << 32 | low
        return (both << count >> 32 if left else both >> count).astype(U32)

    return op.compute(funnel, op.dtype())


def _ones(count, dtype):
    return ~(~np.zeros(1, dtype) << count.astype(dtype))


@decodes("bfe")
def extract(op):
    dtype = op.dtype()
    width = 8 * dtype.itemsize

    def field(a, position, length):
        length = np.minimum(length & 255, width).astype(dtype)
        spare = width - length
        moved = a >> np.minimum(position & 255, width).astype(dtype)
        return moved << spare >> spare

    return op.compute(field, dtype, U32)


@decodes("bfi")
def insert(op):
    dtype = op.dtype()

    def inserted(a, b, position, length):
        position = (position & 255).astype(dtype)
        mask = _ones(length & 255, dtype) << position
        return a << position & mask | b & ~mask

    return op.compute(inserted, dtype, dtype, U32)


@decodes("bmsk")
def bit_mask(op):
    clamps = op.need("clamp", "wrap") == "clamp"

    def mask(position, length):
        return (
            _ones(length, U32) << position if clamps else _ones(length & 31, U32) << (position & 31)
        )

    return op.compute(mask, op.dtype())


def _bit_length(a):
    for step in 1, 2, 4, 8, 16, 32:
        a = a | a >> step
    return np.bitwise_count(a).astype(U32)


@decodes("popc")
def population(op):
    return op.compute(lambda a: np.bitwise_count(a).astype(U32), op.dtype())


@decodes("clz")
def leading_zeros(op):
    return op.compute(lambda a: 8 * a.itemsize - _bit_length(a), op.dtype())


@decodes("bfind")
def highest_bit(op):
    as_shift, dtype = op.take("shiftamt"), op.dtype()

    def find(a):
        length = _bit_length(np.where(a < 0, ~a, a).view(unsigned(dtype)))
        return np.where(length > 0, 8 * a.itemsize - length, length - 1) if as_shift else length - 1

    return op.compute(find, dtype)


@decodes("brev")
def reverse(op):
    return op.compute(lambda a: REVERSED[a.byteswap().view(np.uint8)].view(a.dtype), op.dtype())


@decodes("prmt")
def permute(op):
    def permuted(a, b, selectors):
        pool, result = b.astype(U64) << 32 | a, 0
        for i in range(4):
            selector = selectors >> 4 * i
            byte = (pool >> 8 * (selector & 7)).astype(np.uint8)
            if (selector & 8).any():
                byte = np.where(selector & 8, (byte >> 7) * np.uint8(255), byte)
            result = result | byte.astype(U32) << 8 * i
        return result

    return op.compute(permuted, op.dtype())


@decodes("lop3")
def three_way_logic(op):
    table = int(op.operands[4], 0)
    op.operands = op.operands[:4]

    def look_up(a, b, c):
        def of_c(pair):
            return (a & 0, ~c, c, ~(a & 0))[table >> 2 * pair & 3]

        return a & (b & of_c(3) | ~b & of_c(2)) | ~a & (b & of_c(1) | ~b & of_c(0))

    return op.compute(look_up, op.dtype())
