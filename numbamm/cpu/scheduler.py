"""The native half of the thread pool: posting a job, claiming its tasks, sleeping and waking.

The caller works on its own job and waits only for tasks that a worker has begun, so a sleeping,
stopped or missing worker costs speed and never blocks it.
"""

import numpy as np
from numba import njit

from .simd import (
    Int64s,
    Pointer,
    Value,
    address_of,
    as_address,
    constant,
    isa,
    loop,
    pointer_at,
    stack,
    tile,
    when,
)
from .simd.system import atomic_add, atomic_load, atomic_swap, call_address, item_fields, relax

# A plan's words are its jobs' in order, and then a 0. A job's words are these, a base and an offset
# for each array, and then its numbers.
LENGTH, ENTRY, TASKS, FIRST_SLOT = range(4)
# The bases are the addresses that a plan runs on.
NULL, POOL, SCRATCH, WORK, FIRST_ARGUMENT = range(5)
MAX_BASES = 32
# A task is given two addresses: of its job's words, and of the bases.
WORDS, BASES = range(2)

# A pool's words. Those that threads contend for have a cache line each.
LINE = 16
WORKERS, ACQUIRE, RELEASE, YIELD, STOP = range(5)
BUSY, UNCLAIMED, FINISHED, FIRST_WORKER = (LINE * line for line in range(1, 5))
JOB, JOINED = UNCLAIMED + 1, UNCLAIMED + 2
# Those of a pool that borrows an OpenMP team, whose scratch areas are listed from FIRST_WORKER.
TEAM_START, TEAM_END, TEAM_ENTRY, TEAM_SIZE, TEAM_WORKERS = range(5, 10)
# A worker's words, one line each from FIRST_WORKER.
ASLEEP, LOCK = range(2)

_SPINS_PER_YIELD = 4 * isa.spins_per_microsecond
_SPINS_BEFORE_SLEEP = 200 * isa.spins_per_microsecond


@tile
def _bases_in(objects: Value) -> Pointer:
    """The data of each ndarray in a tuple whose first item is None, and null for each None.

    These are the reads that C's `PyTuple_GET_ITEM` and `PyArray_DATA` make. Asking for an address
    in Python takes a microsecond an array, which is more than a small kernel does.
    """
    bases, none = stack(np.int64, MAX_BASES), address_of(item_fields(objects, NULL))
    for place in loop(pointer_at(objects + object.__basicsize__, np.intp)[0]):
        bases[place], fields = constant(0, np.intp), item_fields(objects, place)
        with when(address_of(fields) != none):
            bases[place] = fields[0]
    return bases


@tile
def _job(words: Pointer, bases: Pointer) -> Value:
    job = stack(np.intp, 2)
    job[WORDS], job[BASES] = address_of(words), address_of(bases)
    return address_of(job)


@tile
def new_bases() -> Pointer:
    return stack(np.int64, MAX_BASES)


@tile
def words_at(address: Value) -> Pointer:
    return pointer_at(address, np.int64)


@njit
def launch(words: Int64s, objects: int, _scratch: int) -> None:
    """Run a plan on a Python tuple of arrays."""
    run_plan(words, _bases_in(objects))


@njit
def launch_on(words: Int64s, bases: int, _scratch: int) -> None:
    """Run a plan on addresses."""
    run_plan(words, words_at(bases))


@njit
def run_plan(words: Int64s, bases: Int64s) -> None:
    while words[LENGTH]:
        _run(_job(words, bases), words_at(bases[POOL]), bases[SCRATCH])
        words += words[LENGTH]


@njit
def _run(job: int, pool: Int64s, scratch: int) -> None:
    """Run every task of a job. One job at a time has the workers; any other runs alone."""
    words = words_at(words_at(job)[WORDS])
    tasks = words[TASKS]
    if tasks > 1 and as_address(pool) and not atomic_swap(pool + BUSY, 1):
        pool[JOB], pool[FINISHED] = job, 0
        atomic_swap(pool + UNCLAIMED, tasks)
        for worker in range(min(pool[WORKERS], tasks - 1)):
            _wake(pool, pool + FIRST_WORKER + LINE * worker)
        if pool[TEAM_SIZE]:
            pool[JOINED] = 0
            call_address(pool[TEAM_START], pool[TEAM_ENTRY], as_address(pool), pool[TEAM_SIZE])
        _take_tasks(pool, scratch)
        if pool[TEAM_SIZE]:
            call_address(pool[TEAM_END], 0, 0, 0)
        spins = 0
        while atomic_load(pool + FINISHED) < tasks:
            spins = _spin(pool, spins)
        atomic_swap(pool + BUSY, 0)
    else:
        for index in range(tasks):
            call_address(words[ENTRY], job, index, scratch)


@njit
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


@njit
def join(pool: Int64s, _index: int, _scratch: int) -> None:
    """What each thread of a borrowed team does for a job. The team may be larger than the pool."""
    worker = atomic_add(pool + JOINED, 1)
    if worker < pool[TEAM_WORKERS]:
        _take_tasks(pool, pool[FIRST_WORKER + worker])


@njit
def stop(pool: Int64s, _index: int, _scratch: int) -> None:
    atomic_swap(pool + STOP, 1)
    for worker in range(pool[WORKERS]):
        _wake(pool, pool + FIRST_WORKER + LINE * worker)


@njit
def _take_tasks(pool: Int64s, scratch: int) -> int:
    taken = 0
    while atomic_load(pool + UNCLAIMED) > 0:
        unclaimed = atomic_add(pool + UNCLAIMED, -1)
        if unclaimed > 0:
            # Read only now: an unfinished claim is what keeps this job alive.
            words = words_at(words_at(pool[JOB])[WORDS])
            call_address(words[ENTRY], pool[JOB], words[TASKS] - unclaimed, scratch)
            taken += 1
            atomic_add(pool + FINISHED, 1)
    return taken


@njit
def _spin(pool: Int64s, spins: int) -> int:
    """Wait a moment, now and then offering the core to threads with work, such as BLAS's."""
    relax()
    if spins % _SPINS_PER_YIELD == _SPINS_PER_YIELD - 1:
        call_address(pool[YIELD], 0, 0, 0)
    return spins + 1


@njit
def _sleep(pool: Int64s, worker: Int64s) -> None:
    atomic_swap(worker + ASLEEP, 1)
    wanted = atomic_load(pool + UNCLAIMED) > 0 or atomic_load(pool + STOP) != 0
    # Whoever clears the flag decides: a waker who got there first releases the lock.
    if not (wanted and atomic_swap(worker + ASLEEP, 0)):
        call_address(pool[ACQUIRE], worker[LOCK], 1, 0)


@njit
def _wake(pool: Int64s, worker: Int64s) -> None:
    if atomic_load(worker + ASLEEP) and atomic_swap(worker + ASLEEP, 0):
        call_address(pool[RELEASE], worker[LOCK], 0, 0)
