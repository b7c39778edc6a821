"""A sequence of launches, recorded once and then replayed with no Python between them."""

from collections.abc import Callable
from typing import NoReturn

import numpy as np

from . import pool


class Program:
    """The kernels that `step` runs. Nothing else that it does is replayed.

    Their numbers are fixed and their arrays are kept alive, so whatever changes from one replay to
    the next must be read from an array. Recording runs no kernel.
    """

    def __init__(self, step: Callable[[], None]) -> None:
        self._step, self._replay = step, pool.replayer()
        self._record()

    def __call__(self) -> None:
        if self._threads != pool.thread_count():  # tasks were cut for that many
            self._record()
        self._replay(self._address, (None, pool.pool_words(), pool.caller.scratch), len(self._jobs))

    def __reduce__(self) -> NoReturn:
        raise TypeError("a recorded step holds raw addresses, so it can't be copied or pickled")

    def _record(self) -> None:
        threads, caller = pool.thread_count(), pool.caller
        launches = caller.recording = []
        try:
            self._step()
        finally:
            caller.recording = None
        kept = [(np.frombuffer(words, np.int64), objects) for words, objects in launches]
        jobs = np.array([(words.ctypes.data, id(objects)) for words, objects in kept], np.intp)
        self._kept, self._jobs, self._address, self._threads = kept, jobs, jobs.ctypes.data, threads
