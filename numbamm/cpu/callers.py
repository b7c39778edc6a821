"""Running plans from a user's `@njit` code, on any thread and without the GIL.

Such a thread has no Python state, so for the length of a call it borrows a *caller*: scratch, a
workspace, and a hash table of plans. Only a call that isn't in the table goes back to Python.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import njit, objmode

from .._memory import aligned_zeros
from . import pool, prange, scheduler
from .plan import Plan
from .scheduler import FIRST_ARGUMENT, LINE, NULL, POOL, SCRATCH, WORK, new_bases, words_at
from .simd import as_address
from .simd.lowering import clear_python_error
from .simd.system import atomic_swap, call_address, named_words

# The state is a line that has the address of the pool's generation, and then one for each caller.
_CALLERS = pool.MAX_THREADS
_BUSY, _TABLE, _SCRATCH, _WORK, _LAUNCH = range(5)
# A table's entry is free, or has these and then its key.
_PLAN, _POOL, _OWN_WORK, _GENERATION, _KEY = range(5)
_ENTRIES, _ENTRY_WORDS = 512, 64
_LARGEST_KEPT_WORK = 64 << 20  # bytes of workspace in a caller's table
_SPREAD = 0x1E3779B97F4A7C15  # odd, with bits that look random

_state = aligned_zeros((1 + _CALLERS, LINE), np.int64)
_state[0, 0] = pool.generation.ctypes.data
_state_words = named_words("numbamm_callers", _state)


class _Caller:
    def __init__(self, words: Any) -> None:
        self._table = aligned_zeros((_ENTRIES, _ENTRY_WORDS), np.int64)
        self._scratch, self._work = pool.new_scratch(), aligned_zeros((pool.WORK_BYTES,), np.uint8)
        self._kept: list[tuple[Any, ...]] = []
        self._work_bytes = 0
        words[_SCRATCH], words[_WORK] = self._scratch.ctypes.data, self._work.ctypes.data
        words[_LAUNCH], words[_TABLE] = pool.compiled(scheduler.launch_on), self._table.ctypes.data

    def add(self, place: int, key: tuple[int, ...], plan: Plan) -> None:
        """`place` is the free entry at which the search ended, or -1 if there was no table."""
        extra = plan.work_bytes * (plan.work_bytes > pool.WORK_BYTES)
        if place < 0 or extra > _LARGEST_KEPT_WORK or _KEY + len(key) > _ENTRY_WORDS:
            return
        if len(self._kept) == _ENTRIES // 2 or self._work_bytes + extra > _LARGEST_KEPT_WORK:
            self._table[:], self._kept, self._work_bytes = 0, [], 0
            return
        generation = pool.generation[0]
        workers = pool.pool_words() if plan.is_threaded else None
        work = aligned_zeros((extra,), np.uint8) if extra else None
        arrays = np.frombuffer(plan.words, np.uint8), workers, work
        self._kept.append((plan.jobs, arrays))  # but not the weights that it was given
        self._work_bytes += extra
        addresses = [0 if array is None else array.ctypes.data for array in arrays]
        self._table[place, : _KEY + len(key)] = *addresses, generation, *key


_callers: dict[int, _Caller] = {}
_IN_PYTHON: dict[str, Callable[..., Any]] = {}  # by name, which a user's cached function can hold


def native_call(in_python: Callable[..., Any]) -> Any:
    """An `@njit` function of (key, addresses, arguments), which are tuples.

    It runs the plan that it knows by those integers on those addresses. If it knows none, it calls
    `in_python(*arguments)`, which does the work or raises, and gives the plan for next time, if
    one will do. The key must settle both the checks and the plan.
    """

    _IN_PYTHON[name := in_python.__name__] = in_python

    @njit
    def call(key: Any, addresses: Any, arguments: Any) -> None:
        caller, place = _run_if_known(key, addresses)
        if caller >= 0:
            clear_python_error()  # one that `prange` dropped on this thread
            with objmode():
                _miss(name, caller, place, key, arguments)

    return call


def _miss(name: str, caller: int, place: int, key: tuple[int, ...], arguments: Any) -> None:
    try:
        if caller not in _callers:
            _callers[caller] = _Caller(_state[1 + caller])
        if plan := _IN_PYTHON[name](*arguments):
            _callers[caller].add(place, key, plan)
    except BaseException as error:
        prange.note_failure(error)
        raise
    finally:
        _state[1 + caller, _BUSY] = 0


@njit(nogil=True)
def _run_if_known(key: Any, addresses: Any) -> tuple[int, int]:
    """-1 if it ran. Otherwise the caller, still borrowed, and a place for `_Caller.add`."""
    state, bases = _state_words(), new_bases()
    caller = (as_address(bases) >> 20) * _SPREAD >> 32 & 63  # threads' stacks are far apart
    while atomic_swap(state + LINE * (1 + caller) + _BUSY, 1):
        caller = (caller + 1) % _CALLERS
    own, generation, mixed = state + LINE * (1 + caller), words_at(state[0])[0], 0
    if not own[_TABLE]:
        return caller, -1
    for word in key:
        mixed = (mixed ^ word) * _SPREAD + (mixed >> 29)
    place = mixed >> 40
    while True:
        place = (place + 1) & (_ENTRIES - 1)
        entry = words_at(own[_TABLE]) + place * _ENTRY_WORDS
        if not entry[_PLAN]:
            return caller, place
        differences = entry[_GENERATION] ^ generation
        for index in range(min(len(key), _ENTRY_WORDS - _KEY)):
            differences |= entry[_KEY + index] ^ key[index]
        if not differences:
            break
    bases[NULL], bases[POOL], bases[SCRATCH] = 0, entry[_POOL], own[_SCRATCH]
    bases[WORK] = entry[_OWN_WORK] if entry[_OWN_WORK] else own[_WORK]
    for index in range(len(addresses)):
        bases[FIRST_ARGUMENT + index] = addresses[index]
    call_address(own[_LAUNCH], entry[_PLAN], as_address(bases), 0)
    atomic_swap(own + _BUSY, 0)
    return -1, -1
