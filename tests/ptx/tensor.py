"""Tensor-core instructions.

Across a warp, each register of a fragment holds a matrix of 8 rows: lanes 4r to 4r + 3 hold row r.
"""

import re

import numpy as np

from .accesses import address_reader, load, spread, take_space
from .errors import Unsupported, forbid
from .instruction import S64, TYPES, U16, U32, decodes, listed
from .integers import saturated
from .rounding import F16, F32, F64, canonical, widened

EVERY_LANE = np.uint32(0xFFFFFFFF)
SHAPES = "m8n8k4", "m8n8k16", "m16n8k4", "m16n8k8", "m16n8k16", "m16n8k32"
REMEMBERED_FRAGMENTS = 64


def _by_whole_warps(op, action):
    op.need("sync")
    op.need("aligned")

    def step(batch):
        if not batch.gather(EVERY_LANE):
            return True
        if not isinstance(batch.lanes, slice):
            partial = batch.mask & (batch.warp_bits(batch.mask) != EVERY_LANE)
            forbid(partial, batch.threads, "only part of the warp is here")
        action(batch)

    return step


def _transposed(register):
    tiles = np.ascontiguousarray(register).view(U16).reshape(-1, 8, 8)
    return tiles.transpose(0, 2, 1).ravel().view(U32)


@decodes("ldmatrix")
def load_matrices(op):
    op.need("m8n8")
    op.need("b16")
    count, transposes, space = int(op.need("x1", "x2", "x4")[1]), op.take("trans"), take_space(op)
    write = op.writer(listed(op.operands[0]))
    addresses = address_reader(op, op.operands[1], space)

    def action(batch):
        # Lanes 8i to 8i + 7 give the addresses of matrix i's rows.
        given = (
            a.reshape(-1, 32)[:, : 8 * count].ravel()
            for a in (addresses(batch), batch.threads[batch.lanes])
        )
        rows = load(batch, "shared", *given, U32, 4)
        registers = spread(batch, rows.reshape(-1, count, 32).transpose(0, 2, 1).reshape(-1, count))
        write(batch, map(_transposed, registers) if transposes else registers)

    return _by_whole_warps(op, action)


@decodes("movmatrix")
def transpose_matrix(op):
    for modifier in "m8n8", "trans", "b16":
        op.need(modifier)
    write, read = op.writer(op.operands[0]), op.reader(op.operands[1], U32)
    return _by_whole_warps(
        op, lambda batch: write(batch, _transposed(batch.full(read(batch.registers))))
    )


def _matrix_reader(op, names, kind, rows, depth):
    """A function from the batch to each warp's (rows, depth) operand."""
    readers = [op.reader(name, TYPES["u64" if kind == "f64" else "u32"]) for name in names]
    if len(names) * 32 * max(1, 4 // TYPES[kind].itemsize) != rows * depth:
        raise Unsupported("a fragment of this size")

    def read(batch):
        registers = [read(batch.registers) for read in readers]
        key = (kind, rows, *map(id, registers))
        if key not in batch.fragments:
            if len(batch.fragments) > REMEMBERED_FRAGMENTS:
                batch.fragments.clear()
            bits = np.stack([batch.full(register) for register in registers])
            values = (bits & 0xFFFFE000).view(F32) if kind == "tf32" else bits.view(TYPES[kind])
            # Registers go down the rows first, then along K. Sums of 8-bit products fit float32.
            tiles = widened(values, F64 if kind == "f64" else F32)
            tiles = tiles.reshape(
                -1, rows // 8, batch.size // 32, 8, values.shape[1] * 4 // batch.size
            )
            matrix = tiles.transpose(2, 1, 3, 0, 4).reshape(-1, rows, depth)
            batch.fragments[key] = matrix, registers  # Holding them keeps their ids unique.
        return batch.fragments[key][0]

    return read


@decodes("mma")
def multiply_matrices(op):
    rows, _, depth = map(int, re.findall(r"\d+", op.need(*SHAPES)))
    op.need("row")
    op.need("col")
    saturates, result = op.take("satfinite"), op.dtype()
    left = _matrix_reader(op, op.operands[1], op.need(*TYPES), rows, depth)
    right = _matrix_reader(op, op.operands[2], op.need(*TYPES), 8, depth)
    if op.dtype() != result:
        raise Unsupported("an accumulator of another type than the result")
    write = op.writer(op.operands[0])
    addends = [op.reader(name, U32 if result == F16 else result) for name in op.operands[3]]

    def add(product, addend):
        if result.kind == "i":
            total = product.astype(S64) + addend
            return saturated(total, result) if saturates else total.astype(result)
        return canonical((product + addend).astype(result, copy=False))

    def action(batch):
        product = left(batch) @ right(batch).transpose(0, 2, 1)
        # Each lane holds two neighbours in every eighth row.
        pairs = product.reshape(-1, rows // 8, 32, 2)
        olds = np.stack([batch.full(read(batch.registers)) for read in addends])
        if result == F16:
            products = pairs.transpose(1, 0, 2, 3).reshape(rows // 8, -1)
            write(batch, add(products, olds.view(F16)).view(U32))
        else:
            write(batch, add(pairs.transpose(1, 3, 0, 2).reshape(rows // 4, -1), olds))

    return _by_whole_warps(op, action)
