"""Plans: prepared operations, as lists of jobs that the pool runs with no Python between them.

A plan is data. So the same one serves an eager call, a model's replayed step, and a call from a
user's `@njit` function.
"""

import struct
from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn, TypeAlias

from numpy.typing import NDArray

from .._integers import round_up
from .._memory import CACHE_LINE, aligned_bytes
from . import pool, scheduler
from .scheduler import NULL


class Slot(NamedTuple):
    """So many bytes into an array: a constant one, or the one of this number when a plan runs."""

    base: int | NDArray[Any]
    offset: int = 0

    def at(self, offset: int) -> "Slot":
        return Slot(self.base, self.offset + offset)


# What a job can be given for an array. An ndarray is a constant of the plan, and None is null.
Place: TypeAlias = Slot | NDArray[Any] | None

POOL = Slot(scheduler.POOL)
WORK = Slot(scheduler.WORK)


def arguments(count: int) -> tuple[Slot, ...]:
    """The slots of the arrays that a plan is called with."""
    assert scheduler.FIRST_ARGUMENT + count <= scheduler.MAX_BASES
    return tuple(Slot(scheduler.FIRST_ARGUMENT + place) for place in range(count))


class Workspace:
    """Hands out uninitialised memory that lasts for one run of a plan, in whole cache lines."""

    def __init__(self) -> None:
        self.nbytes = 0

    def take(self, nbytes: int) -> Slot:
        start, self.nbytes = self.nbytes, self.nbytes + round_up(nbytes, CACHE_LINE)
        return WORK.at(start)


class Job(NamedTuple):
    """A kernel's tasks, which run in any order and on any thread. `Kernel.job` makes one."""

    entry: int
    tasks: int
    arrays: tuple[Place, ...]
    numbers: bytes
    keeps: object = None  # whatever its arrays hold the addresses of

    def words(self) -> bytes:
        """The job as `scheduler` reads it."""
        length = scheduler.FIRST_SLOT + 2 * len(self.arrays) + len(self.numbers) // 8
        words = [length, self.entry, self.tasks]
        for place in self.arrays:
            base, offset = place if type(place) is Slot else (NULL if place is None else place, 0)
            words += (base, offset) if type(base) is int else (NULL, _address(base) + offset)
        return struct.pack(f"{len(words)}q", *words) + self.numbers


class Plan:
    """Jobs that run one after another. Call it with an ndarray or None for each argument.

    Only an array's address is used, and nothing is checked.
    """

    __slots__ = ("_launch", "given_arrays", "is_threaded", "jobs", "words", "work_bytes")

    def __init__(self, jobs: Iterable[Job], work_bytes: int = 0) -> None:
        self.jobs, self.work_bytes = [job for job in jobs if job.tasks], work_bytes
        self.words = b"".join([*map(Job.words, self.jobs), bytes(8)])
        self.is_threaded = any(job.tasks > 1 or _takes_pool(job) for job in self.jobs)
        self.given_arrays: tuple[NDArray[Any] | None, ...] = ()
        self._launch = pool.launcher()

    def __call__(self, *arrays: NDArray[Any] | None) -> None:
        caller = pool.caller
        work = caller.work if self.work_bytes <= pool.WORK_BYTES else aligned_bytes(self.work_bytes)
        workers = pool.pool_words() if self.is_threaded else None
        bases = (None, workers, caller.scratch, work) + self.given_arrays + arrays  # noqa: RUF005
        self._launch(self.words, bases)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a plan holds raw addresses, so it can't be copied or pickled")

    def given(self, *arrays: NDArray[Any] | None) -> "Plan":
        """This plan with its first arguments fixed, such as weights. It is quick to make."""
        plan = object.__new__(Plan)
        plan.jobs, plan.words, plan.work_bytes = self.jobs, self.words, self.work_bytes
        plan.is_threaded, plan._launch = self.is_threaded, self._launch
        plan.given_arrays = self.given_arrays + arrays
        return plan

    def with_own_workspace(self) -> "Plan":
        """For a plan that is replayed, by one thread at a time: it then allocates nothing."""
        if self.work_bytes <= pool.WORK_BYTES:
            return self
        return Plan(self.on(work=aligned_bytes(self.work_bytes)))

    def on(self, *arrays: Place, work: Place = WORK) -> list[Job]:
        """Its jobs on these arguments, to be part of a larger plan."""
        bases = None, POOL, None, work, *self.given_arrays, *arrays

        def resolved(place: Place) -> Place:
            base, offset = _slot(place)
            if type(base) is not int:
                return place
            return _slot(bases[base]).at(offset) if offset else bases[base]

        return [job._replace(arrays=tuple(map(resolved, job.arrays))) for job in self.jobs]


def _takes_pool(job: Job) -> bool:
    return any(place is POOL for place in job.arrays)


def _slot(place: Place) -> Slot:
    return place if isinstance(place, Slot) else Slot(NULL if place is None else place)


def _address(array: Any) -> int:
    address: int = array.ctypes.data
    return address
