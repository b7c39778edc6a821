"""One launch of a kernel: its checks, and what its batches share."""

import math

import numpy as np

from .batch import Batch
from .errors import Fault
from .instruction import TYPES, U64, unsigned
from .memory import WINDOWS, AddressMap, Region
from .races import Order

LANES = 4096
MAX_GRID, MAX_BLOCK = (2**31 - 1, 65535, 65535), (1024, 1024, 64)
MAX_STATIC_SHARED, MAX_SHARED = 48 << 10, 227 << 10
GAP = 1 << 20  # around each variable, so that an overrun meets no neighbour


def _extents(name, given, limits):
    extents = (*map(int, np.atleast_1d(given)), 1, 1)[:3]
    if not all(0 < extent <= limit for extent, limit in zip(extents, limits, strict=True)):
        raise Fault(f"a {name} of {extents}; each must be from 1 to {limits}")
    return extents


def _argument(name, kind, value):
    dtype = TYPES[kind]
    if isinstance(value, np.generic):
        fits = value.itemsize == dtype.itemsize
        fits &= kind[0] == "b" or (value.dtype.kind == "f") == (kind[0] == "f")
    elif isinstance(value, float):
        fits, value = kind[0] != "u", TYPES["f" + kind[1:]].type(value)
    else:
        bits = 8 * dtype.itemsize
        fits = kind[0] != "f" and -(1 << bits - 1) <= value < 1 << bits
        value = unsigned(dtype).type(value % (1 << bits))
    if not fits:
        raise Fault(f"{value!r} for {name}, which is .{kind}")
    return np.array([value]).view(unsigned(dtype)).astype(U64)


class Launch:
    def __init__(self, kernel, grid, block, shared_bytes, arguments):
        self.program, machine, entry = kernel.program, kernel.machine, kernel.program.entry
        self.memory, self.strict_reads = machine.memory, machine.strict_reads
        self.random, self.shared_bytes = machine.random, shared_bytes
        self.grid = _extents("grid", grid, MAX_GRID)
        self.block = _extents("block", block, MAX_BLOCK)
        if math.prod(self.block) > entry.max_threads:
            raise Fault(f"a block of {self.block}; {entry.name} allows {entry.max_threads} threads")
        if len(arguments) != len(entry.parameters):
            raise Fault(f"{len(arguments)} arguments; {entry.name} takes {len(entry.parameters)}")
        self.width = -(-math.prod(self.block) // 32) * 32
        self.order = Order(math.prod(self.grid), self.width)
        self.private = self._place_variables(entry.variables)
        addresses = kernel.addresses | {name: at for name, (_, at, _) in self.private.items()}
        self.symbols = {name: np.array([at], U64) for name, at in addresses.items()}
        for (name, kind), value in zip(entry.parameters.items(), arguments, strict=True):
            self.symbols[name] = _argument(name, kind, value)

    def _place_variables(self, variables):
        """Name -> space, address, size. None is better aligned than it asked to be."""
        static = sum(v.size or 0 for v in variables if v.space == "shared")
        if static > MAX_STATIC_SHARED or not 0 <= self.shared_bytes <= MAX_SHARED - static:
            raise Fault(f"{static} static and {self.shared_bytes} dynamic bytes of shared memory")
        dynamic = max([16] + [v.alignment for v in variables if v.size is None])
        return {
            v.name: (v.space, GAP + dynamic, self.shared_bytes)
            if v.size is None
            else (v.space, GAP * (i + 2) + v.alignment, v.size)
            for i, v in enumerate(variables)
            if v.space in ("shared", "local")
        }

    def private_memory(self, threads):
        memory = AddressMap()
        for space, address, size in set(self.private.values()):
            sharers = self.width if space == "shared" else 1
            copies = len(threads) // sharers
            memory.add(Region(space, WINDOWS[space] + address, size, copies, sharers))
        return memory

    def run(self):
        blocks, at_once = np.arange(math.prod(self.grid)), LANES // self.width
        for start in blocks[::at_once]:
            batch = Batch(self, blocks[start : start + at_once])
            try:
                with np.errstate(all="ignore"):
                    batch.run()
            except Fault as fault:
                raise Fault(self._describe(fault, batch)) from None
            for region in batch.private.regions:
                self.order.shadows.pop(region, None)
        self.order.shadows.clear()

    def _describe(self, fault, batch):
        entry = self.program.entry
        statement = entry.statements[min(batch.pc, len(entry.statements) - 1)]
        thread = batch.first(batch.mask) if fault.thread is None else fault.thread
        block, thread = divmod(thread, self.width)
        return f"{fault}: block {block}, thread {thread}, at `{statement.text}` in {entry.name}"
