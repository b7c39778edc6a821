"""The native half of the thread pool: posting a job, claiming its tasks, sleeping and waking.

The caller works on its own job and waits only for tasks that a worker has begun, so a sleeping,
stopped or missing worker costs speed and never blocks it.
"""

import numpy as np

from .simd import Int64s, Pointer, Value, address_of, inlined, isa, pointer_at, tile
from .simd.system import atomic_add, atomic_load, atomic_swap, call_address, relax

# A job's first words; its kernel's arguments follow. Arrays are given by `id`.
ENTRY, TASKS, POOL, SCRATCH, NONE, JOB_HEADER = range(6)

# A pool's words. Those that threads contend for have a cache line each.
LINE = 16
WORKERS, ACQUIRE, RELEASE, YIELD, STOP = range(5)
BUSY, UNCLAIMED, FINISHED, FIRST_WORKER = (LINE * line for line in range(1, 5))
JOB = UNCLAIMED + 1
# A worker's words, one line each from FIRST_WORKER.
ASLEEP, LOCK = range(2)

_SPINS_PER_YIELD = 4 * isa.spins_per_microsecond
_SPINS_BEFORE_SLEEP = 200 * isa.spins_per_microsecond
_OBJECT_HEADER = object.__basicsize__


def array_data(array_id: Value, dtype: np.dtype[np.generic]) -> Pointer:
    """An ndarray's data, the first field after its object header, as `PyArray_DATA` reads it.

    Asking for the address in Python takes a microsecond an array, more than a small kernel does.
    """
    return pointer_at(pointer_at(array_id + _OBJECT_HEADER, np.intp)[0], dtype)


@tile
def _data(array_id: Value) -> Pointer:
    return array_data(array_id, np.dtype(np.int64))


@tile
def _words_at(address: Value) -> Pointer:
    return pointer_at(address, np.int64)


_address = tile(address_of)


def launch(job: Int64s, _index: int, _scratch: int) -> None:
    """Run every task of a job. One job at a time has the workers; any other runs alone."""
    tasks, scratch = job[TASKS], _address(_data(job[SCRATCH]))
    if tasks > 1 and job[POOL] != job[NONE] and not atomic_swap(_data(job[POOL]) + BUSY, 1):
        pool = _data(job[POOL])
        pool[JOB], pool[FINISHED] = _address(job), 0
        atomic_swap(pool + UNCLAIMED, tasks)
        for worker in range(min(pool[WORKERS], tasks - 1)):
            _wake(pool, pool + FIRST_WORKER + LINE * worker)
        _take_tasks(pool, scratch)
        spins = 0
        while atomic_load(pool + FINISHED) < tasks:
            spins = _spin(pool, spins)
        atomic_swap(pool + BUSY, 0)
    else:
        for index in range(tasks):
            call_address(job[ENTRY], _address(job), index, scratch)


def serve(pool: Int64s, worker: int, scratch: int) -> None:
    """A worker's life: take tasks, spin briefly for the next job, then sleep."""
    spins = 0
    while not atomic_load(pool + STOP):
        if _take_tasks(pool, scratch):
            spins = 0
        elif spins < _SPINS_BEFORE_SLEEP:
            spins = _spin(pool, spins)
        else:
            _sleep(pool, pool + FIRST_WORKER + LINE * worker)
            spins = 0


def stop(pool: Int64s, _index: int, _scratch: int) -> None:
    atomic_swap(pool + STOP, 1)
    for worker in range(pool[WORKERS]):
        _wake(pool, pool + FIRST_WORKER + LINE * worker)


@inlined
def _take_tasks(pool: Int64s, scratch: int) -> int:
    taken = 0
    while atomic_load(pool + UNCLAIMED) > 0:
        unclaimed = atomic_add(pool + UNCLAIMED, -1)
        if unclaimed > 0:
            # Read only now: an unfinished claim is what keeps this job alive.
            job = _words_at(pool[JOB])
            call_address(job[ENTRY], pool[JOB], job[TASKS] - unclaimed, scratch)
            taken += 1
            atomic_add(pool + FINISHED, 1)
    return taken


@inlined
def _spin(pool: Int64s, spins: int) -> int:
    """Wait a moment, now and then offering the core to threads with work, such as BLAS's."""
    relax()
    if spins % _SPINS_PER_YIELD == _SPINS_PER_YIELD - 1:
        call_address(pool[YIELD], 0, 0, 0)
    return spins + 1


@inlined
def _sleep(pool: Int64s, worker: Int64s) -> None:
    atomic_swap(worker + ASLEEP, 1)
    wanted = atomic_load(pool + UNCLAIMED) > 0 or atomic_load(pool + STOP) != 0
    # Whoever clears the flag decides: a waker who got there first releases the lock.
    if not (wanted and atomic_swap(worker + ASLEEP, 0)):
        call_address(pool[ACQUIRE], worker[LOCK], 1, 0)


@inlined
def _wake(pool: Int64s, worker: Int64s) -> None:
    if atomic_load(worker + ASLEEP) and atomic_swap(worker + ASLEEP, 0):
        call_address(pool[RELEASE], worker[LOCK], 0, 0)
