"""Loads, stores, atomics and asynchronous copies."""

import numpy as np

from .control import SCOPES
from .errors import Fault, Unsupported, forbid
from .instruction import PRED, S64, U32, U64, decodes, listed, poison, unsigned
from .memory import WINDOWS
from .races import IN_FLIGHT
from .rounding import flushed
from .serial import apply_in_turn

BYTE = np.dtype(np.uint8)
CACHE_POLICIES = "ca", "cg", "cs", "lu", "cv", "wb", "wt"


def take_space(op):
    op.modifiers = [m for m in op.modifiers if not m.startswith(("L1::", "L2::"))]
    space = op.take(*WINDOWS, "shared::cta")
    return space and space.removesuffix("::cta")


def address_reader(op, operand, space):
    """A function from the batch to the active lanes' generic addresses."""
    if space in ("global", None):
        read, offset = op.reader(operand.base, S64), operand.offset
        return lambda batch: batch.active(read(batch.registers)) + offset
    read, offset = op.reader(operand.base, U32), np.uint32(operand.offset % 2**32)
    return lambda batch: (batch.active(read(batch.registers)) + offset).astype(S64) + WINDOWS[space]


def _locate(batch, space, addresses, threads, size):
    """Yields each region that is reached, which accesses reach it, and their offsets there."""
    if np.bitwise_or.reduce(addresses) % size:
        forbid(addresses % size != 0, threads, f"misaligned access of {size} bytes")
    which = slice(None)
    while True:
        these, who = addresses[which], threads[which]
        lowest = these.argmin()
        address = int(these[lowest])
        private = WINDOWS["shared"] <= address < WINDOWS["const"]
        region = (batch.private if private else batch.launch.memory).find(
            address, size, who[lowest]
        )
        if space not in (None, region.space):
            raise Fault(f"a {region.space} address in a {space} access", who[lowest])
        rest = None
        if these.max() + size > region.end:
            inside, which = these + size <= region.end, np.arange(len(addresses))[which]
            these, who, which, rest = these[inside], who[inside], which[inside], which[~inside]
        offsets = these - region.origin
        if region.sharers:
            offsets += (who - batch.threads[0]) // region.sharers * region.stride
        yield region, which, offsets, who
        if rest is None:
            return
        which = rest


def _require_written(batch, region, offsets, size, threads):
    if region.written is not None and batch.launch.strict_reads:
        written = region.written.reshape(-1, size).take(offsets // size, axis=0)
        if not written.all():
            forbid(~written.all(1), threads, "a read of uninitialised global memory")


def load(batch, space, addresses, threads, dtype, count, **manner):
    """`count` elements from each address, as rows."""
    size = dtype.itemsize * count
    values = np.empty((len(addresses), count), dtype)
    for region, which, offsets, who in _locate(batch, space, addresses, threads, size):
        _require_written(batch, region, offsets, size, who)
        if region.space in ("global", "shared"):
            batch.order.shadow(region).read(offsets, size, who, **manner)
        values[which] = region.data.view(dtype).reshape(-1, count).take(offsets // size, axis=0)
    return values


def _store(batch, space, addresses, threads, values, strong=False, time=None):
    size = values.itemsize * values.shape[1]
    values = values.view(f"V{size}").ravel()
    for region, which, offsets, who in _locate(batch, space, addresses, threads, size):
        if region.space == "const":
            raise Fault("a store to constant memory", who[0])
        cells, at, new = region.data.view(values.dtype), offsets // size, values[which]
        old, cells[at] = cells[at], new
        if region.written is not None:
            region.written.reshape(-1, size)[at] = True
        if region.space == "local":
            continue
        shadow = batch.order.shadow(region)
        if strong:
            shadow.atomic(offsets, size, who)
            continue
        if cells[at].tobytes() != new.tobytes():
            forbid(cells[at] != new, who, "race with another thread's write in this instruction")
        try:
            shadow.write(offsets, size, who, time=time)
        except Fault:
            if time:
                raise
            shadow.write(offsets, size, who, changes=old != new)
        if time:
            batch.copies.append(
                (shadow, offsets, size, who, batch.committed[who - batch.threads[0]])
            )


def spread(batch, rows):
    """Active lanes' rows, as a register for each column."""
    if len(rows) == batch.size:
        return np.ascontiguousarray(rows.T)
    columns = poison(unsigned(rows.dtype), (rows.shape[1], batch.size)).view(rows.dtype)
    columns[:, batch.lanes] = rows.T
    return columns


def _take_semantics(op):
    op.take(*SCOPES)
    op.take(*CACHE_POLICIES)
    op.take("weak")
    op.take("v2", "v4")
    return op.take("volatile", "relaxed", "acquire", "release", "acq_rel")


@decodes("ld", "ldu")
def decode_load(op):
    target, source = op.operands[:2]
    if op.take("param"):
        dtype = op.dtype()
        write, read = op.writer(target), op.reader(source.base, U64)
        at = slice(source.offset // dtype.itemsize, source.offset // dtype.itemsize + 1)
        return lambda batch: write(batch, read(batch.registers).view(dtype)[at])
    space, strong, read_only = take_space(op), _take_semantics(op), op.take("nc")
    dtype, count = op.dtype(), len(listed(target))
    write, addresses = op.writer(listed(target)), address_reader(op, source, space)
    manner = {"strong": strong, "read_only": read_only}

    def step(batch):
        threads = batch.threads[batch.lanes]
        if strong:
            batch.order.listen(threads)
            batch.polled = True
        rows = load(batch, space, addresses(batch), threads, dtype, count, **manner)
        write(batch, spread(batch, rows))

    return step


def _announce(batch, threads, semantics):
    if semantics in ("release", "acq_rel"):
        batch.order.fence(threads)
    batch.order.signal(threads)


@decodes("st")
def decode_store(op):
    space, strong, dtype = take_space(op), _take_semantics(op), op.dtype()
    addresses = address_reader(op, op.operands[0], space)
    readers = [op.reader(name, dtype) for name in listed(op.operands[1])]

    def step(batch):
        threads = batch.threads[batch.lanes]
        values = np.empty((len(threads), len(readers)), dtype)
        for column, read in enumerate(readers):
            values[:, column] = batch.active(read(batch.registers))
        _store(batch, space, addresses(batch), threads, values, strong)
        if strong:
            _announce(batch, threads, strong)

    return step


# Each gives the new value from the old one and the operands.
ATOMICS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda old, b: b,
    "cas": lambda old, b, c: np.where(old == b, c, old),
    "inc": lambda old, b: np.where(old >= b, 0, old + 1),
    "dec": lambda old, b: np.where((old == 0) | (old > b), b, old - 1),
}


@decodes("atom", "red")
def decode_atomic(op):
    space, semantics, name = take_space(op), _take_semantics(op), op.need(*ATOMICS)
    if op.take("f16x2", "bf16x2"):
        raise Unsupported("atomics on pairs")
    op.take("noftz")
    dtype, update = op.dtype(), ATOMICS[name]
    target, address, *sources = op.operands if op.opcode == "atom" else ["_", *op.operands]
    write, addresses = op.writer([target]), address_reader(op, address, space)
    readers, size = [op.reader(source, dtype) for source in sources], dtype.itemsize
    associative = dtype.kind in "iu" and name not in ("cas", "inc", "dec")

    def step(batch):
        threads = batch.threads[batch.lanes]
        operands = [batch.active(read(batch.registers)) for read in readers]
        old = np.empty((len(threads), 1), dtype)
        for region, which, offsets, who in _locate(batch, space, addresses(batch), threads, size):
            _require_written(batch, region, offsets, size, who)
            batch.order.shadow(region).atomic(offsets, size, who)
            flushes = dtype == np.float32 and region.space == "global" and name == "add"
            old[which, 0] = apply_in_turn(
                (lambda a, b: flushed(flushed(a) + flushed(b))) if flushes else update,
                region.data.view(dtype),
                offsets // size,
                [operand[which] for operand in operands],
                batch.launch.random,
                associative,
            )
            if region.space == "global":
                _announce(batch, who, semantics)
                batch.order.listen(who)
        batch.polled |= name == "cas"
        write(batch, spread(batch, old))

    return step


@decodes("cvta")
def convert_address(op):
    sign, window, dtype = -1 if op.take("to") else 1, WINDOWS[take_space(op)], op.dtype()
    shift = np.array([sign * window]).astype(dtype)
    return op.compute(lambda address: address + shift, dtype)


@decodes("cp")
def copy_asynchronously(op):
    """The bytes move at once, but touching them is a race until their thread has waited."""
    op.need("async")
    if op.take("commit_group"):
        return _commit
    if op.take("wait_all"):
        return lambda batch: _commit(batch) or _wait(batch, 0)
    if op.take("wait_group"):
        return lambda batch, allowed=int(op.operands[0], 0): _wait(batch, allowed)
    op.need("ca", "cg")
    targets = address_reader(op, op.operands[0], take_space(op))
    sources = address_reader(op, op.operands[1], take_space(op))
    size, limit = int(op.operands[2], 0), [*op.operands, op.operands[2]][3]
    ignores = op.program.entry.registers.get(limit.lstrip("!")) == 1
    read_limit = op.reader(limit, PRED if ignores else U32)

    def step(batch):
        threads, addresses = batch.threads[batch.lanes], sources(batch)
        counts = batch.active(read_limit(batch.registers))
        counts = np.where(counts, 0, size) if ignores else counts
        forbid(counts > size, threads, "a source size above the copy's")
        forbid((addresses % size != 0) & (counts > 0), threads, "misaligned source of a copy")
        values = np.zeros((len(threads), size), BYTE)
        if (whole := counts == size).any():
            values[whole] = load(batch, "global", addresses[whole], threads[whole], BYTE, size)
        if (part := np.flatnonzero(~whole & (counts > 0))).size:
            rows, columns = np.nonzero(np.arange(size) < counts[part, None])
            rows = part[rows]
            found = load(batch, "global", addresses[rows] + columns, threads[rows], BYTE, 1)
            values[rows, columns] = found[:, 0]
        _store(batch, "shared", targets(batch), threads, values, time=IN_FLIGHT)

    return step


def _commit(batch):
    batch.committed += batch.mask


def _wait(batch, allowed):
    complete = np.where(batch.mask, batch.committed - allowed, 0)
    copies, batch.copies = batch.copies, []
    for shadow, offsets, size, threads, groups in copies:
        landed = groups < complete[threads - batch.threads[0]]
        if landed.any():
            shadow.stamp(offsets[landed], size, threads[landed])
        if (left := ~landed).any():
            batch.copies.append((shadow, offsets[left], size, threads[left], groups[left]))
