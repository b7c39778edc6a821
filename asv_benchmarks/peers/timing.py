"""Timing contenders in turns, and printing the results."""

import functools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from numbamm import get_num_threads
from numbamm.cpu.kernel import Task, kernel
from numbamm.cpu.simd import Int64s, Pointer, Value, Var, constant, isa, lane_sum, loop, tile

_SETTLE_SECONDS = 0.12  # OpenBLAS's and OpenMP's idle workers spin for about this long


def race(
    contenders: Mapping[str, Callable[[], object]], *, rounds: int = 3, seconds: float = 0.1
) -> dict[str, float]:
    """Each contender's best time. They take turns, so a slow spell of the machine hits them all."""
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(rounds):
        for name, run in contenders.items():
            time.sleep(_SETTLE_SECONDS)
            deadline, calls = time.perf_counter() + seconds, 0
            while calls < 2 or time.perf_counter() < deadline:
                start = time.perf_counter()
                run()
                best[name] = min(best[name], time.perf_counter() - start)
                calls += 1
    return best


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print Markdown, a row at a time as `rows` yields them."""
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()


@kernel
def _read(streams: int) -> Task:
    lanes = isa.vector_bytes // 8

    @tile
    def total(words: Pointer, length: Value) -> Value:
        sums = [Var(constant(0, np.int64, lanes)) for _ in range(streams)]
        for line in loop(length, step=8):
            for stream, partial in enumerate(sums):
                for lane in range(0, 8, lanes):
                    partial.value += (words + stream * length + line + lane).load(lanes)
        return sum((lane_sum(partial.value) for partial in sums), constant(0, np.int64))

    def task(index: int, scratch: Int64s, words: Int64s, length: int) -> None:
        scratch[0] = total(words + index * streams * length, length)

    return task


@functools.cache
def memory_read_rate() -> float:
    """Bytes a second: the best of 1, 4 or 8 streams a core and NumPy's matrix-vector product."""
    matrix, tasks = np.ones((16384, 8192 + 16), np.float32), get_num_threads()
    vector = np.ones(matrix.shape[1], np.float32)
    readers: dict[str, Callable[[], object]] = {"blas": lambda: matrix @ vector}
    for streams in 1, 4, 8:
        length = matrix.nbytes // (64 * tasks * streams) * 8
        readers[str(streams)] = functools.partial(_read(streams).run, tasks, matrix, length)
    return matrix.nbytes / min(race(readers).values())
