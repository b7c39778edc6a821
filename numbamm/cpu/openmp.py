"""Running jobs on another library's OpenMP threads.

Those spin for milliseconds after each of that library's operations. Our own workers would have to
share the cores with them, which halves the speed of calls that alternate with the library's.
"""

import contextlib
import ctypes
import threading
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from .._memory import aligned_zeros
from . import pool, scheduler


class OpenMp(threading.local):
    """The runtime that a loaded shared library uses, if it has GCC's interface."""

    def __init__(self, library: str) -> None:
        handle = ctypes.CDLL(library)
        functions = (getattr(handle, f"GOMP_parallel_{name}", None) for name in ("start", "end"))
        self._calls = [ctypes.cast(each, ctypes.c_void_p).value or 0 for each in functions if each]
        self._scratch: list[NDArray[np.uint8]] = []

    @contextlib.contextmanager
    def team(self, size: int) -> Iterator[None]:
        """Run this thread's jobs on its team of so many, unless that is fewer than our threads.

        `size` must be the library's own, or the runtime would start and stop threads each time.
        """
        workers, before = pool.thread_count() - 1, pool.caller.team
        try:
            if self._calls and 0 < workers < size:
                if len(self._scratch) != workers:
                    self._prepare(workers)
                self._words[scheduler.TEAM_SIZE] = size
                pool.caller.team = self._words
            yield
        finally:
            pool.caller.team = before

    def _prepare(self, workers: int) -> None:
        scratch = [pool.new_scratch() for _ in range(workers)]
        words = aligned_zeros((scheduler.FIRST_WORKER + workers,), np.int64)
        words[[scheduler.TEAM_START, scheduler.TEAM_END]] = self._calls
        words[scheduler.TEAM_ENTRY] = pool.compiled(scheduler.join)
        words[scheduler.TEAM_WORKERS] = workers
        words[scheduler.FIRST_WORKER :] = [each.ctypes.data for each in scratch]
        self._words, self._scratch = words, scratch
