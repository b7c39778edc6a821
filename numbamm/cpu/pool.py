"""The Python half of the thread pool: how many workers there are, and when they start and stop."""

import ctypes
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from .._interrupts import uninterrupted
from .._memory import HUGE_PAGE, aligned_bytes
from . import scheduler
from .compiler import Entry, entry_address
from .cores import usable_cores

MAX_THREADS = 1024
SCRATCH_BYTES = 4 << 20
WORK_BYTES = 2 << 20  # each calling thread keeps this much for plans' workspaces

_ENTRY_POINT = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_void_p)
# CPython's own locks put workers to sleep: they exist on every system, and need no GIL.
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))
_acquire_lock = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)


def compiled(function: Callable[..., None]) -> int:
    return entry_address(Entry(f"scheduler.{function.__name__}", function))


@functools.cache
def launcher() -> Callable[[bytes, tuple[object, ...]], None]:
    """What runs a packed job. The workers' code loads with it, so no later call compiles any."""
    compiled(scheduler.serve)
    compiled(scheduler.stop)
    return ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.py_object)(compiled(scheduler.launch))


def new_scratch() -> NDArray[np.uint8]:
    """NumPy asks for huge pages at this size. In one, a packed block fills a cache evenly."""
    return aligned_bytes(SCRATCH_BYTES, HUGE_PAGE)


class _Pool:
    def __init__(self, workers: int) -> None:
        size = scheduler.FIRST_WORKER + scheduler.LINE * workers
        self.words = words = aligned_bytes(8 * size).view(np.int64)
        words[:] = 0
        words[scheduler.WORKERS] = workers
        words[scheduler.ACQUIRE] = _address(_acquire_lock)
        words[scheduler.RELEASE] = _address(ctypes.pythonapi.PyThread_release_lock)
        words[scheduler.YIELD] = _address(_yield_function())
        self._serve = _ENTRY_POINT(compiled(scheduler.serve))
        self._stop = _ENTRY_POINT(compiled(scheduler.stop))
        self._threads: list[threading.Thread] = []
        for worker in range(workers):
            words[scheduler.FIRST_WORKER + scheduler.LINE * worker + scheduler.LOCK] = lock = (
                _new_lock()
            )
            _acquire_lock(lock, 1)
            # Freed with the words: a call that is still running may yet wake a stopped worker.
            weakref.finalize(words, _free_lock, lock).atexit = False
            thread = threading.Thread(target=self._work, args=[worker], name="numbamm", daemon=True)
            try:
                thread.start()
            except RuntimeError:  # out of threads, or shutting down: callers do the work
                break
            self._threads.append(thread)

    def _work(self, worker: int) -> None:
        scratch = new_scratch()
        self._serve(self.words.ctypes.data, worker, scratch.ctypes.data)

    def stop(self) -> None:
        self._stop(self.words.ctypes.data, 0, 0)
        for thread in self._threads:
            thread.join()


class _Caller(threading.local):
    def __init__(self) -> None:
        self.scratch = new_scratch()
        self.work = aligned_bytes(WORK_BYTES)
        self.team: NDArray[np.int64] | None = None  # see `openmp`


caller = _Caller()
_changing = threading.RLock()
_pool: _Pool | None = None
generation = np.zeros(1, np.int64)  # of the pool, for compiled code that remembers it
_thread_count = 0  # until it is first needed


def thread_count() -> int:
    global _thread_count
    if not _thread_count:
        _thread_count = _default_thread_count()
    return _thread_count


def set_thread_count(count: int) -> None:
    global _thread_count
    with uninterrupted(), _changing:
        if count != _thread_count:
            _stop_workers()
        _thread_count = count


def pool_words() -> NDArray[np.int64] | None:
    """The running pool, started if need be; None when there is one thread."""
    global _pool
    if caller.team is not None:
        return caller.team
    pool = _pool
    if pool is None:
        if thread_count() == 1:
            return None
        with uninterrupted(), _changing:
            pool = _pool = _pool or _Pool(thread_count() - 1)
    return pool.words


def _stop_workers() -> None:
    global _pool
    pool, _pool = _pool, None
    generation[0] += 1
    if pool:
        pool.stop()


def _default_thread_count() -> int:
    setting = os.environ.get("NUMBAMM_NUM_THREADS", "").strip()
    if not setting:
        return min(usable_cores(), MAX_THREADS)
    if not (setting.isdecimal() and 1 <= int(setting) <= MAX_THREADS):
        raise ValueError(f"NUMBAMM_NUM_THREADS must be 1 to {MAX_THREADS}, got {setting!r}")
    return int(setting)


def _yield_function() -> object:
    if sys.platform == "win32":
        return ctypes.windll.kernel32.SwitchToThread
    return ctypes.CDLL(None).sched_yield


def _address(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def _before_fork() -> None:
    """Threads don't survive a fork, so both sides start new ones when they next need them."""
    _changing.acquire()
    _stop_workers()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_changing.release, after_in_child=_changing.release
    )
