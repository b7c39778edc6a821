"""Branches, barriers and fences."""

import numpy as np

from .errors import Fault, Unsupported
from .instruction import PRED, U32, decodes

SCOPES = "cta", "gpu", "gl", "sys"


@decodes("bra")
def branch(op):
    op.take("uni")
    target = op.program.entry.labels[op.operands[0]]
    return lambda batch: batch.jump(target)


@decodes("ret", "exit")
def finish(op):
    op.take("uni")
    return lambda batch: batch.retire()


@decodes("trap")
def trap(op):
    def step(batch):
        raise Fault("trap", batch.first(batch.mask))

    return step


@decodes("bar", "barrier")
def barrier(op):
    op.take("cta")
    op.take("aligned")
    if op.take("warp"):
        return _warp_barrier(op)
    reduces = op.need("sync", "red") == "red"
    if len(op.operands) != (3 if reduces else 1):
        raise Unsupported("a barrier for part of a block")
    return _reducing_barrier(op) if reduces else lambda batch: batch.wait_at_barrier()


def _warp_barrier(op):
    op.need("sync")
    members = op.reader(op.operands[0], U32)

    def step(batch):
        if not batch.gather(members(batch.registers)):
            return True
        batch.order.warp_barrier(batch.active(batch.threads))

    return step


def _reducing_barrier(op):
    kind, dtype = op.need("popc", "and", "or"), op.dtype()
    write, read = op.writer(op.operands[0]), op.reader(op.operands[2], PRED)

    def step(batch):
        # Each arrival gives the answer so far to all who wait, and the last one's stands.
        here = batch.mask | batch.at_barrier.get(batch.pc, False)
        by_block = len(batch.blocks), -1
        votes = (here & read(batch.registers)).reshape(by_block).sum(1)
        result = votes == here.reshape(by_block).sum(1) if kind == "and" else votes.astype(dtype)
        batch.mask = here
        write(batch, np.repeat(result, batch.launch.width))
        return batch.wait_at_barrier()

    return step


@decodes("membar", "fence")
def fence(op):
    op.take("sc", "acq_rel", "acquire", "release")
    if op.need(*SCOPES) == "cta":
        return lambda batch: None
    return lambda batch: batch.order.fence(batch.active(batch.threads))


@decodes("nanosleep", "prefetch")
def hint(op):
    op.modifiers.clear()
    return lambda batch: None
