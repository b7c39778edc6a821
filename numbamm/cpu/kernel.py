"""Kernels: `@njit` task functions, compiled on first use and run across the pool."""

import functools
import inspect
import struct
from collections.abc import Callable
from typing import Any, TypeAlias

from . import compiler, pool
from .scheduler import FIRST_ARRAY, FIRST_NUMBER, OBJECTS, WORDS, array_in
from .simd import Pointer, Value, pointer_at

Task: TypeAlias = Callable[..., None]
_NUMBER_CODES = {int: "q", float: "d"}


def kernel(make_task: Callable[..., Task]) -> Callable[..., "Kernel"]:
    """Turn a function that builds a task into one that gives a `Kernel` for each set of arguments.

    A task is `task(index, scratch, *arrays, *numbers)`, and its annotations declare what it takes:
    `Annotated[Pointer, dtype]` for an array, `int` or `float` for a number. `scratch` points to
    `pool.SCRATCH_BYTES` that belong to the thread. The builder's arguments are compile-time
    constants, whose reprs name the kernel in the disk cache.
    """

    @functools.cache
    @functools.wraps(make_task)
    def specialise(*constants: Any) -> Kernel:
        module = make_task.__module__.removeprefix(f"{__package__}.")
        name = f"{module}.{make_task.__name__}({', '.join(map(repr, constants))})"
        return Kernel(name, make_task(*constants))

    return specialise


class Kernel:
    def __init__(self, name: str, task: Task) -> None:
        _, scratch, *kinds = (p.annotation for p in inspect.signature(task).parameters.values())
        dtypes = [kind.__metadata__[0] for kind in kinds if kind not in _NUMBER_CODES]
        numbers = kinds[len(dtypes) :]
        codes = "q" * FIRST_NUMBER + "".join(_NUMBER_CODES[kind] for kind in numbers)
        self._arrays = len(dtypes)
        self._pack = struct.Struct(codes).pack
        unpack = functools.partial(_unpack, scratch.__metadata__[0], dtypes, numbers)
        self._entry = compiler.Entry(name, task, unpack)
        self._address = compiler.entry_address(self._entry)
        pool.launcher()  # now, so that no later call compiles anything

    def run(self, tasks: int, *arguments: Any) -> None:
        """Run tasks 0 to `tasks - 1`, in any order and on any thread, and wait for them all.

        An array must be an ndarray, and is passed as the address of its first element; None
        is a null pointer. Nothing is checked. A single task runs on the calling thread.
        """
        words = self._pack(self._address, tasks, 0, *arguments[self._arrays :])
        launch(words, tasks > 1, arguments)

    def job(self, tasks: int, *numbers: float, followed: bool = False) -> bytes:
        """What `launch` takes. If `followed`, append a later job on the same arrays to it."""
        length = FIRST_NUMBER + len(numbers)
        return self._pack(self._address, tasks, length if followed else 0, *numbers)

    def assembly(self) -> str:
        return compiler.assembly(self._entry)


def launch(job: bytes, threaded: bool, arrays: tuple[Any, ...]) -> None:
    """Run a job, or add it to the `Program` that this thread is recording."""
    caller = pool.caller
    if caller.recording is None:
        workers = pool.pool_words() if threaded else None
        pool.launcher()(job, (None, workers, caller.scratch) + arrays)  # noqa: RUF005
    else:
        caller.recording.append((job, (None, None, None, *arrays)))


def _unpack(
    scratch_dtype: Any,
    dtypes: list[Any],
    numbers: list[type],
    job: Pointer,
    index: Value,
    scratch: Value,
) -> tuple[Pointer | Value, ...]:
    """A task's arguments, from its job."""
    arrays = [
        array_in(job[OBJECTS], place, dtype) for place, dtype in enumerate(dtypes, FIRST_ARRAY)
    ]
    rest = [pointer_at(job[WORDS], kind)[place] for place, kind in enumerate(numbers, FIRST_NUMBER)]
    return index, pointer_at(scratch, scratch_dtype), *arrays, *rest
