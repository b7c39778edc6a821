"""Instructions in which a warp's lanes exchange registers."""

import numpy as np

from .errors import forbid
from .instruction import PRED, S32, U32, decodes

LANES = np.arange(32, dtype=S32)
REDUCTIONS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def _among_members(op, function, *dtypes):
    """The step of `function(batch, the bits of each lane's partners, *sources)`."""
    op.need("sync")
    target, *sources, named = op.operands
    write, read_members = op.writer(target), op.reader(named, U32)
    readers = [op.reader(source, dtype) for source, dtype in zip(sources, dtypes, strict=True)]

    def step(batch):
        members = read_members(batch.registers)
        if not batch.gather(members):
            return True
        outside = members & batch.registers["%lanemask_eq"] == 0
        forbid(batch.mask & outside, batch.threads, "a lane outside its own member mask")
        value, *others = (read(batch.registers) for read in readers)
        partners = members & batch.warp_bits(batch.mask)
        write(batch, function(batch, partners, batch.full(value), *others))

    return step


@decodes("shfl")
def shuffle(op):
    mode, tells = op.need("up", "down", "bfly", "idx"), isinstance(op.operands[0], list)

    def shuffled(batch, partners, value, b, c):
        b, c = (x.reshape(-1, 32) if len(x) > 1 else x for x in (b, c))
        lane, b, segment = LANES, b & 31, c >> 8 & 31
        edge = lane & segment | c & 31 & ~segment
        if mode == "idx":
            source = lane & segment | b & ~segment
        else:
            source = {"up": np.subtract, "down": np.add, "bfly": np.bitwise_xor}[mode](lane, b)
        valid = source >= edge if mode == "up" else source <= edge
        source = np.where(valid, source, lane)
        result = value.take(np.arange(0, batch.size, 32)[:, None] + source)
        if partners.min() != 0xFFFFFFFF:  # An absent lane gives poison.
            result |= (partners.reshape(-1, 32) >> source.view(U32) & 1) - 1
        if tells:
            return [result.ravel(), np.broadcast_to(valid, result.shape).ravel()]
        return result.ravel()

    return _among_members(op, shuffled, op.dtype(), S32, S32)


@decodes("vote")
def vote(op):
    mode = op.need("all", "any", "uni", "ballot")
    op.dtype()

    def voted(batch, partners, ayes):
        ayes = batch.warp_bits(ayes) & partners
        every, some = ayes == partners, ayes != 0
        return {"ballot": ayes, "all": every, "any": some, "uni": every | ~some}[mode]

    return _among_members(op, voted, PRED)


@decodes("match")
def match(op):
    mode, tells = op.need("any", "all"), isinstance(op.operands[0], list)

    def matched(batch, partners, value):
        equal = value.reshape(-1, 32, 1) == value.reshape(-1, 1, 32)
        alike = np.packbits(equal, bitorder="little").view(U32) & partners
        if mode == "any":
            return alike
        every = alike == partners
        return [partners * every, every] if tells else partners * every

    return _among_members(op, matched, op.dtype())


@decodes("redux")
def reduce(op):
    function = REDUCTIONS[op.need(*REDUCTIONS)]

    def reduced(batch, partners, value):
        by_warp = value.reshape(-1, 32)
        if (batch.active(partners) == 0xFFFFFFFF).all():
            return function.reduce(by_warp, axis=1, dtype=value.dtype).repeat(32)
        others = partners & ~batch.registers["%lanemask_eq"]
        for lane in range(32):
            value = np.where(
                others >> lane & 1, function(value, by_warp[:, lane].repeat(32)), value
            )
        return value

    return _among_members(op, reduced, op.dtype())


@decodes("activemask")
def active_mask(op):
    op.dtype()
    write = op.writer(op.operands[0])
    return lambda batch: write(batch, batch.warp_bits(batch.mask))
