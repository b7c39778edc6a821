"""Raising our errors from `prange`, within which Numba drops all exceptions.

A user's `parallel=True` function has an *owner* number. Whichever thread runs one of its calls to
us is marked with that number meanwhile, so a failure is noted under it. If the call returns all the
same, the user has caught that error. The function raises, as it ends, the first of its others.
"""

import contextlib
import copy
import ctypes
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import njit, objmode, types

from .pool import MAX_THREADS
from .simd.lowering import bracket_parallel_calls, clear_python_error
from .simd.system import atomic_add, atomic_load, named_words

# Marks lie in CPython's thread-specific storage, which any thread can use without the GIL.
_new_key = ctypes.PYFUNCTYPE(ctypes.c_ssize_t)(("PyThread_tss_alloc", ctypes.pythonapi))
_create_key, _read_mark = (
    ctypes.PYFUNCTYPE(ctypes.c_ssize_t, ctypes.c_ssize_t)((name, ctypes.pythonapi))
    for name in ("PyThread_tss_create", "PyThread_tss_get")
)
_get_mark = types.ExternalFunction("PyThread_tss_get", types.intp(types.intp))
_set_mark = types.ExternalFunction("PyThread_tss_set", types.intc(types.intp, types.intp))

_KEY, _OWNERS, _FAILURES = range(3)
_state = np.array([_new_key(), 0, 0], np.int64)
_create_key(_state.item(_KEY))
_state_words = named_words("numbamm_prange", _state)


class _Failure(NamedTuple):
    number: int
    owner: int
    thread: int
    error: BaseException  # with no traceback


_failures: deque[_Failure] = deque(maxlen=MAX_THREADS)


def raise_errors_from_prange(may_fail: Callable[[Any], bool]) -> None:
    """Do that for each call in which `may_fail` holds for the type of the callee or an operand."""
    bracket_parallel_calls(may_fail, _enter, _mark, _unmark, _leave)


def note_failure(error: BaseException) -> None:
    if owner := _read_mark(_state.item(_KEY)):
        _state[_FAILURES] += 1
        number, thread = _state.item(_FAILURES), threading.get_ident()
        _failures.append(_Failure(number, owner, thread, copy.copy(error)))


@njit
def _enter() -> tuple[int, int]:
    """The owner, which a function shares with any that called it, and the failures so far."""
    state = _state_words()
    owner = _get_mark(state[_KEY]) or atomic_add(state + _OWNERS, 1) + 1
    return owner, atomic_load(state + _FAILURES)


@njit
def _mark(entered: tuple[int, int]) -> int:
    """It gives the failures so far."""
    _set_mark(_state_words()[_KEY], entered[0])
    return atomic_load(_state_words() + _FAILURES)  # type: ignore[no-any-return]


@njit
def _unmark(before: int) -> None:
    _set_mark(_state_words()[_KEY], 0)
    if atomic_load(_state_words() + _FAILURES) != before:
        clear_python_error()
        with objmode():
            _forget_caught(before)


@njit
def _leave(entered: tuple[int, int]) -> None:
    owner, before = entered
    if _mark(entered) != before:  # the mark is for the rest of any call that this is a part of
        clear_python_error()
        with objmode():
            _raise_first(owner, before)


def _forget_caught(before: int) -> None:
    for failure in _failures.copy():
        if failure.number > before and failure.thread == threading.get_ident():
            with contextlib.suppress(ValueError):  # newer ones have pushed it out
                _failures.remove(failure)


def _raise_first(owner: int, before: int) -> None:
    for failure in _failures.copy():
        if failure.number > before and failure.owner == owner:
            raise copy.copy(failure.error)
