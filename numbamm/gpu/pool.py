"""A `Gpu`'s own memory: a CuPy pool, with a cap and a strategy."""

import weakref
from typing import Any

from .config import GpuConfig, MemoryStats, MemoryStrategy
from .cuda import CudaDevice

_UNIT = 512  # CuPy rounds each block up to this


class Pool:
    """Each block that it gives out keeps it alive, and it empties CuPy's pool when it dies."""

    def __init__(self, device: CudaDevice, config: GpuConfig, *, borrows: bool) -> None:
        self._device, self._peak, limit = device, 0, config.memory_pool_size
        self._is_managed = config.memory_strategy is MemoryStrategy.UNIFIED
        reserves = config.memory_strategy is MemoryStrategy.PRE_ALLOCATED
        self._keeps_blocks = config.enable_memory_optimization or reserves
        self._pool = device.default_pool() if borrows else device.new_pool(managed=self._is_managed)
        self._malloc, self._is_own = device.malloc if borrows else self._pool.malloc, not borrows
        if self._is_own:  # a CuPy pool that is merely dropped leaks all that it has kept
            weakref.finalize(self, _empty, device, self._pool).atexit = False
        if self._is_managed:  # more managed memory than the device has can hang it
            free = max(device.free_bytes(), 1)
            limit = min(limit or free, free)
        if limit:
            self._pool.set_limit(size=limit)
            if reserves:
                self.allocate(limit // _UNIT * _UNIT)  # freed at once, into the pool
                self._peak = 0

    @property
    def _limit(self) -> int | None:
        """CuPy also takes one from its user, and from CUPY_GPU_MEMORY_LIMIT."""
        return int(self._pool.get_limit()) or None

    def allocate(self, count: int) -> Any:
        """At its limit, CuPy frees the blocks that it has kept before it gives up."""
        if self._is_managed and count > self._pool.free_bytes() and count > self.free_bytes():
            raise self._exhausted(count)
        try:
            memory = self._malloc(count)
        except (MemoryError, OverflowError):
            raise self._exhausted(count) from None
        if self._is_own and count:
            memory.mem.numbamm_pool = self
            self._peak = max(self._peak, self._pool.used_bytes())
        return memory

    def free_bytes(self) -> int:
        room: int = self._device.free_bytes() + self._pool.free_bytes()
        return min(room, self._limit - self._pool.used_bytes()) if self._limit else room

    def release(self) -> None:
        """Give the device back the blocks that no array uses."""
        if self._is_own:
            _empty(self._device, self._pool)

    def after_call(self) -> None:
        if not self._keeps_blocks:
            self._pool.free_all_blocks()

    def stats(self) -> MemoryStats:
        return MemoryStats(
            self._pool.used_bytes(), self._pool.total_bytes(), self._peak, self._limit
        )

    def _exhausted(self, count: int) -> MemoryError:
        cap = f"its cap is {self._limit:,}" if self._limit else "it has no cap"
        scraps = self._pool.free_bytes()  # CuPy can't give back a block that is partly in use
        pieces = f" ({scraps:,} more are free only in smaller pieces)" if scraps else ""
        return MemoryError(
            f"the GPU needs {count:,} more bytes, but its pool has {self._pool.used_bytes():,} in"
            f" use{pieces} and {cap}; the device has {self._device.free_bytes():,} free"
        )


def _empty(device: CudaDevice, pool: Any) -> None:
    with device.selected():
        pool.free_all_blocks()
