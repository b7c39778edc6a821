"""A device as its host sees it: memory, and kernels to launch."""

import numpy as np

from .errors import Fault
from .launch import Launch
from .memory import WINDOWS, AddressMap, Region
from .program import decoded

ALIGNMENT = 256
GAP = 1 << 26  # after each allocation, so that an overrun meets no neighbour


class Machine:
    """With `strict_reads`, a kernel that loads global memory which nobody wrote faults."""

    def __init__(self, strict_reads=True):
        self.strict_reads, self.random = strict_reads, np.random.default_rng(0)
        self.memory = AddressMap()
        self._next = {"global": 0x7000_0000_0000 + ALIGNMENT, "const": WINDOWS["const"] + ALIGNMENT}

    def reserve(self, size, space="global"):
        """Addresses that are never given again, and that have no bytes yet."""
        base = self._next[space]
        gap = GAP if space == "global" else ALIGNMENT
        self._next[space] += size + -size % (2 * ALIGNMENT) + gap
        return base

    def map(self, address, size, space="global"):
        """Put bytes of 0xFF, which count as unwritten, in the place of any that are there."""
        self.unmap(address, size)
        self.memory.add(Region(space, address, size))
        return address

    def unmap(self, address, size):
        self.memory.remove(address, address + size)

    def allocate(self, size, space="global"):
        return self.map(self.reserve(int(size), space), int(size), space)

    def _bytes(self, address, size):
        """Views of these bytes, and of whether each was written."""
        if not size:
            return np.empty(0, np.uint8), np.empty(0, bool)
        region = self.memory.find(int(address), int(size))
        span = region.span(int(address), int(size))
        written = np.ones(size, bool) if region.written is None else region.written[span]
        return region.data[span], written

    def write(self, address, source):
        raw = source.tobytes() if isinstance(source, np.ndarray) else bytes(source)
        data, written = self._bytes(address, len(raw))
        data[:], written[:] = np.frombuffer(raw, np.uint8), True

    def read(self, address, size, checked=True):
        data, written = self._bytes(address, size)
        if checked and not written.all():
            raise Fault(f"byte {written.argmin()} of {size} at {address:#x} is uninitialised")
        return data.copy()

    def copy(self, target, source, size):
        for to, origin in zip(self._bytes(target, size), self._bytes(source, size), strict=True):
            to[:] = origin

    def fill(self, address, byte, size):
        data, written = self._bytes(address, size)
        data[:], written[:] = byte, True

    def load(self, ptx, name=None):
        program, addresses = decoded(ptx, name), {}
        for variable in program.entry.variables:
            if variable.space in self._next:
                address = self.allocate(variable.size, variable.space)
                self.write(address, variable.initial.ljust(variable.size, b"\0"))
                addresses[variable.name] = address - WINDOWS[variable.space]
        return Kernel(self, program, addresses)


class Kernel:
    def __init__(self, machine, program, addresses):
        self.machine, self.program, self.addresses = machine, program, addresses
        self.name, self.parameters = program.entry.name, tuple(program.entry.parameters.values())

    def launch(self, grid, block, shared_bytes, arguments):
        Launch(self, grid, block, shared_bytes, arguments).run()
