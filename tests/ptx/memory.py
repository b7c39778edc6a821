"""Regions of memory, and the map from addresses to them."""

import bisect

import numpy as np

from .errors import Fault

# Where each state space lies among generic addresses.
WINDOWS = {"global": 0, "shared": 1 << 56, "local": 2 << 56, "const": 3 << 56}
WIDEST_ACCESS = 16


class Region:
    """An allocation or a variable. A private one has a copy for every `sharers` threads."""

    def __init__(self, space, base, size, copies=1, sharers=None):
        self.space, self.base, self.end, self.sharers = space, base, base + size, sharers
        self.origin = base - base % WIDEST_ACCESS  # so that offsets are aligned as addresses are
        self.stride = -(-(self.end - self.origin) // WIDEST_ACCESS) * WIDEST_ACCESS
        self.data = np.full(copies * self.stride, 0xFF, np.uint8)
        self.written = np.zeros(self.stride, bool) if space == "global" else None

    def span(self, address, size):
        return slice(address - self.origin, address - self.origin + size)


class AddressMap:
    def __init__(self):
        self.bases, self.regions = [], []

    def add(self, region):
        at = bisect.bisect(self.bases, region.base)
        self.bases.insert(at, region.base)
        self.regions.insert(at, region)

    def remove(self, start, end):
        """Forget each region that has any of these addresses."""
        first, last = (bisect.bisect_left(self.bases, at) for at in (start, end))
        first -= bool(first) and self.regions[first - 1].end > start
        del self.bases[first:last], self.regions[first:last]

    def find(self, address, size, thread=None):
        at = bisect.bisect(self.bases, address) - 1
        if at >= 0 and address + size <= self.regions[at].end:
            return self.regions[at]
        message = f"out of bounds or freed: {size} bytes at {address:#x}"
        if at >= 0:
            near = self.regions[at]
            message += f", {address - near.base} into a {near.space} region of"
            message += f" {near.end - near.base}"
        raise Fault(message, thread)
