"""Finds accesses of one address, by two threads, that nothing puts in order.

Every access leaves a stamp, `time << 32 | thread`, and time moves at each synchronization.
"""

import numpy as np

from .errors import Fault
from .memory import WIDEST_ACCESS

THREAD = 0xFFFF_FFFF
IN_FLIGHT = 0x7FFF_FFFF  # the time of an asynchronous copy that nobody has waited for
LONGEST_LOG = 2048


class Order:
    """When each thread and block of a launch last synchronized."""

    def __init__(self, blocks, width):
        self.width, self.now, self.shadows = width, 1, {}
        self.warp_synced, self.fenced = np.zeros((2, blocks * width), np.int64)
        self.synced, self.released, self.signalled, self.listened = np.zeros((4, blocks), np.int64)

    def _tick(self):
        self.now += 1
        return self.now

    def barrier(self, blocks):
        self.synced[blocks] = self._tick()

    def warp_barrier(self, threads):
        self.warp_synced[threads] = self._tick()

    def fence(self, threads):
        """Covers the threads' own accesses, and their blocks' from before the last barrier."""
        self.fenced[threads] = self._tick()
        blocks = threads // self.width
        self.released[blocks] = self.synced[blocks]

    def signal(self, threads):
        self.signalled[threads // self.width] = self._tick()

    def listen(self, threads):
        self.listened[threads // self.width] = self._tick()

    def precedes(self, stamps, threads):
        """Whether each stamped access is sure to come before what its thread does now."""
        time, other = stamps >> 32, stamps & THREAD
        theirs, ours = other // self.width, threads // self.width
        safe = (other == threads) & (time != IN_FLIGHT) | (time == 0)
        safe |= (theirs == ours) & (time < self.synced[ours])
        if not safe.all():
            both = np.minimum(self.warp_synced[other], self.warp_synced[threads])
            safe |= (other >> 5 == threads >> 5) & (time < both)
            released = np.maximum(self.fenced[other], self.released[theirs])
            published = np.minimum(released, self.signalled[theirs])
            safe |= time < np.minimum(published, self.listened[ours])
        return safe

    def shadow(self, region):
        if region not in self.shadows:
            self.shadows[region] = Shadow(self, region.data.size)
        return self.shadows[region]

    def settle(self, region):
        """Every thread that can reach the region has just passed a barrier."""
        if region in self.shadows:
            self.shadows[region].settle()


class Shadow:
    """For each cell of a region: its last write, and the outermost of its readers and atomics.

    Cells are as wide as the narrowest access so far. Reads wait in a log until a write comes.
    """

    def __init__(self, order, size):
        self.order, self.size, self.cell = order, size, WIDEST_ACCESS
        self.stamps, self.logs, self.settled = {}, {"read": [], "atomic": []}, 1

    def settle(self):
        self.stamps = {kind: held for kind, held in self.stamps.items() if kind == "write"}
        self.logs, self.settled = {"read": [], "atomic": []}, self.order.now

    def read(self, offsets, size, threads, strong=False, read_only=False):
        if read_only and self.stamps.keys() - {"read"}:
            cells, owners = self._cells(offsets, size, threads)
            for kind in self.stamps.keys() - {"read"}:
                if (seen := self.stamps[kind][0][cells]).any():
                    raise Fault("a read-only load of what this launch wrote", owners[seen.argmax()])
        self._check("write", offsets, size, threads)
        if not strong:
            self._check("atomic", offsets, size, threads)
            self._log("read", offsets, size, threads)

    def atomic(self, offsets, size, threads):
        self._check("write", offsets, size, threads)
        self._check("read", offsets, size, threads)
        self._log("atomic", offsets, size, threads)

    def write(self, offsets, size, threads, changes=slice(None), time=None):
        """Writes that change nothing may meet other writes."""
        self._check("read", offsets, size, threads)
        self._check("atomic", offsets, size, threads)
        self._check("write", offsets[changes], size, threads[changes])
        self.stamp(offsets, size, threads, time)

    def stamp(self, offsets, size, threads, time=None):
        cells, threads = self._cells(offsets, size, threads)
        (last,) = self._held("write", 1)
        last[cells] = (time or self.order.now) << 32 | threads

    def _held(self, kind, count):
        if kind not in self.stamps:
            self.stamps[kind] = np.zeros((count, self.size // self.cell), np.int64)
        return self.stamps[kind]

    def _cells(self, offsets, size, threads):
        if size < self.cell:
            for kind, held in self.stamps.items():
                self.stamps[kind] = held.repeat(self.cell // size, axis=1)
            self.cell = size
        cells, count = offsets // self.cell, size // self.cell
        if count == 1:
            return cells, threads
        return (cells + np.arange(count)[:, None]).ravel(), np.tile(threads, count)

    def _log(self, kind, offsets, size, threads):
        self.logs[kind].append((offsets, size, threads, self.order.now))
        if len(self.logs[kind]) > LONGEST_LOG:
            self._replay(kind)

    def _replay(self, kind):
        for offsets, size, threads, time in self.logs[kind]:
            cells, threads = self._cells(offsets, size, threads)
            lowest, highest = self._held(kind, 2)
            # Threads rise, and NumPy keeps the last of repeated indices.
            for held, beyond, step in (lowest, np.less, -1), (highest, np.greater, 1):
                old, new = held[cells], time << 32 | threads
                if old.any():
                    stays = beyond(old & THREAD, threads) & ~self.order.precedes(old, threads)
                    new = np.where(stays, old, new)
                held[cells[::step].copy()] = new[::step].copy()
        self.logs[kind].clear()

    def _check(self, kind, offsets, size, threads):
        if self.logs.get(kind):
            self._replay(kind)
        if kind not in self.stamps or not offsets.size:
            return
        cells, threads = self._cells(offsets, size, threads)
        for held in self.stamps[kind]:
            stamps = held[cells]
            if stamps.max() >> 32 < self.settled:
                continue
            safe = self.order.precedes(stamps, threads)
            if not safe.all():
                at = safe.argmin()
                block, thread = divmod(stamps[at] & THREAD, self.order.width)
                what = "a copy in flight" if stamps[at] >> 32 == IN_FLIGHT else f"the {kind}"
                raise Fault(f"race with {what} of block {block}, thread {thread}", threads[at])
