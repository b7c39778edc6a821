"""Kernels: `@njit` task functions, compiled on first use and run across the pool."""

import functools
import inspect
import struct
from collections.abc import Callable
from typing import Any, TypeAlias

from . import compiler, pool
from .plan import Job, Plan, arguments
from .scheduler import BASES, FIRST_SLOT, WORDS
from .simd import Pointer, Value, pointer_at

Task: TypeAlias = Any  # an `@njit` function
_NUMBER_CODES = {int: "q", float: "d"}


def kernel(make_task: Callable[..., Task]) -> Callable[..., "Kernel"]:
    """Turn a function that builds a task into one that gives a `Kernel` for each set of arguments.

    A task is `@njit def task(index, scratch, *arrays, *numbers)`, and its annotations declare what
    it takes: `Annotated[Pointer, dtype]` for an array, `int` or `float` for a number. `scratch`
    points to `pool.SCRATCH_BYTES` that belong to the thread. The builder's arguments are
    compile-time constants, whose reprs name the kernel in the disk cache.
    """

    @functools.cache
    @functools.wraps(make_task)
    def specialise(*constants: Any) -> Kernel:
        module = make_task.__module__.removeprefix(f"{__package__}.")
        name = f"{module}.{make_task.__name__}({', '.join(map(repr, constants))})"
        with compiler.compiling():
            return Kernel(name, make_task(*constants))

    return specialise


class Kernel:
    def __init__(self, name: str, task: Task) -> None:
        _, scratch, *kinds = (p.annotation for p in inspect.signature(task).parameters.values())
        dtypes = [kind.__metadata__[0] for kind in kinds if kind not in _NUMBER_CODES]
        numbers = kinds[len(dtypes) :]
        self._slots = arguments(len(dtypes))
        self._pack = struct.Struct("".join(_NUMBER_CODES[kind] for kind in numbers)).pack
        unpack = functools.partial(_unpack, scratch.__metadata__[0], dtypes, numbers)
        self._entry = compiler.Entry(name, task, unpack)
        self._address = compiler.entry_address(self._entry)
        pool.launcher()  # now, so that no later call compiles anything

    def job(self, tasks: int, *arguments: Any) -> Job:
        """Tasks 0 to `tasks - 1`. Each array is a `Place`, and the numbers follow them."""
        count = len(self._slots)
        return Job(self._address, tasks, arguments[:count], self._pack(*arguments[count:]))

    def plan(self, tasks: int, *numbers: float) -> Plan:
        """A plan of this one job, whose arguments are the task's arrays."""
        return Plan([self.job(tasks, *self._slots, *numbers)])

    def run(self, tasks: int, *arguments: Any) -> None:
        """Plan a job and run it at once, for work that is too rare or too large to keep a plan."""
        count = len(self._slots)
        self.plan(tasks, *arguments[count:])(*arguments[:count])

    def assembly(self) -> str:
        return compiler.assembly(self._entry)


def _unpack(
    scratch_dtype: Any,
    dtypes: list[Any],
    numbers: list[type],
    job: Pointer,
    index: Value,
    scratch: Value,
) -> tuple[Pointer | Value, ...]:
    """A task's arguments, from its job."""
    slots, bases = pointer_at(job[WORDS], int) + FIRST_SLOT, pointer_at(job[BASES], int)
    arrays = [
        pointer_at(bases[slots[2 * place]] + slots[2 * place + 1], dtype)
        for place, dtype in enumerate(dtypes)
    ]
    rest = [slots.cast(kind)[place] for place, kind in enumerate(numbers, 2 * len(dtypes))]
    return index, pointer_at(scratch, scratch_dtype), *arrays, *rest
