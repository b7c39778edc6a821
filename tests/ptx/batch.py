"""Runs some blocks at once, their threads as NumPy lanes.

Lanes at one place in the code form a group. The group that is furthest behind runs next, so that
lanes which parted meet again.
"""

import numpy as np

from .errors import Fault
from .instruction import U32

SPECIAL_REGISTERS = {
    *(f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"),
    *(f"%lanemask_{relation}" for relation in ("eq", "lt", "le", "gt", "ge")),
    *("%laneid", "%warpid", "%dynamic_smem_size", "WARP_SZ"),
}
MAX_BRANCHES = 1_000_000
MAX_POLLS = 10_000


def _join(groups, at, mask):
    groups[at] = groups[at] | mask if at in groups else mask


class Batch:
    def __init__(self, launch, blocks):
        self.launch, self.order = launch, launch.order
        self.blocks, self.size = blocks, len(blocks) * launch.width
        self.threads = np.arange(self.size) + blocks[0] * launch.width  # numbered across the grid
        self.live = self.threads % launch.width < np.prod(launch.block)
        self.registers = launch.program.fresh_registers | launch.symbols | self._special()
        self.private = launch.private_memory(self.threads)
        self.copies, self.committed = [], np.zeros(self.size, int)  # of cp.async
        self.fragments = {}
        # Each maps a place in the code to the mask of its lanes.
        self.ready, self.gathering, self.at_barrier, self.polling = {0: self.live}, {}, {}, {}
        self.polled = False

    def _special(self):
        launch = self.launch
        block, thread = np.divmod(self.threads, launch.width)
        bit = 1 << thread % 32
        values = {"%laneid": thread % 32, "%warpid": thread // 32, "WARP_SZ": [32]}
        values["%dynamic_smem_size"] = [launch.shared_bytes]
        masks = {"eq": bit, "lt": bit - 1, "le": 2 * bit - 1, "gt": -2 * bit, "ge": -bit}
        values |= {f"%lanemask_{relation}": mask for relation, mask in masks.items()}
        for name, index, shape in ("tid", thread, launch.block), ("ctaid", block, launch.grid):
            for axis, extent in zip("xyz", shape, strict=True):
                index, here = np.divmod(index, extent)
                values[f"%{name}.{axis}"] = here if extent > 1 else [0]
                values[f"%n{name}.{axis}"] = [extent]
        return {name: np.array(value).astype(U32) for name, value in values.items()}

    def run(self):
        steps, ready, polls = self.launch.program.steps, self.ready, 0
        for _ in range(MAX_BRANCHES):
            if not ready and self.polling:
                ready.update(self.polling)
                self.polling.clear()
                if (polls := polls + 1) > MAX_POLLS:
                    break
            if not ready:
                for self.pc, mask in (self.gathering | self.at_barrier).items():  # noqa: B020
                    raise Fault("deadlock: waits for threads that never come", self.first(mask))
                return
            self.pc = min(ready)
            self._activate(ready.pop(self.pc))
            while not steps[self.pc](self):  # A step answers True once it has moved the lanes.
                self.pc += 1
                if self.pc in ready:
                    self._activate(self.mask | ready.pop(self.pc))
        raise Fault("hang: the kernel doesn't end")

    def first(self, mask):
        return self.threads[mask.argmax()]

    def _activate(self, mask):
        self.mask, self._lanes = mask, None
        self.alone = not (self.ready or self.gathering or self.at_barrier or self.polling)

    @property
    def lanes(self):
        """An index of the active lanes."""
        if self._lanes is None:
            self._lanes = slice(None) if self.mask.all() else np.flatnonzero(self.mask)
        return self._lanes

    def full(self, value):
        return value if len(value) > 1 else value.repeat(self.size)

    def active(self, value):
        return self.full(value)[self.lanes]

    def where(self, guard, step):
        """Take a step with only the lanes whose guard holds."""
        before = self.mask, self._lanes, self.alone
        self.mask, self._lanes, self.alone = self.mask & guard, None, False
        if self.mask.any():
            step(self)
        self.mask, self._lanes, self.alone = before

    def divert(self, guard):
        """Send lanes whose guard fails past this instruction. Says whether any others remain."""
        staying = self.mask & guard
        passing = self.mask ^ staying
        if passing.any():
            _join(self.ready, self.pc + 1, passing)
            self._activate(staying)
            return staying.any()
        return True

    def jump(self, target):
        # A loop that watches memory lets every other group go first.
        waits = self.polled and target <= self.pc
        _join(self.polling if waits else self.ready, target, self.mask)
        self.polled &= not waits
        return True

    def retire(self):
        self.live = self.live & ~self.mask
        while self.gathering:
            _join(self.ready, *self.gathering.popitem())
        self._open_barriers()
        return True

    def warp_bits(self, mask):
        """For each lane, its warp's 32 bits of the mask."""
        return np.packbits(mask, bitorder="little").view(U32).repeat(32)

    def gather(self, members):
        """Hold lanes back until their warp's live `members` are here. Says whether any go on."""
        if self.alone:
            return True
        here = self.mask | self.gathering.pop(self.pc, False)
        waiting = here & (members & self.warp_bits(self.live & ~here) != 0)
        if waiting.any():
            self.gathering[self.pc] = waiting
        self._activate(here & ~waiting)
        return self.mask.any()

    def wait_at_barrier(self):
        _join(self.at_barrier, self.pc, self.mask)
        self._open_barriers()
        return True

    def _open_barriers(self):
        if not self.at_barrier:
            return
        waiting = np.logical_or.reduce(list(self.at_barrier.values()))
        by_block = len(self.blocks), -1
        opened = (waiting == self.live).reshape(by_block).all(1) & waiting.reshape(by_block).any(1)
        if not opened.any():
            return
        passing = opened.repeat(self.launch.width)
        self.order.barrier(self.blocks[opened])
        if not (self.live & ~passing).any():
            for region in self.private.regions:
                self.order.settle(region)
        for at, mask in list(self.at_barrier.items()):
            going, self.at_barrier[at] = mask & passing, mask & ~passing
            if not self.at_barrier[at].any():
                del self.at_barrier[at]
            if going.any():
                if not np.array_equal(self.warp_bits(going)[going], self.warp_bits(waiting)[going]):
                    raise Fault("one warp waits at different barriers", self.first(going))
                _join(self.ready, at + 1, going)
