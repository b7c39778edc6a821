"""Timing contenders in turns, and printing the results."""

import functools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from numbamm import QuantizedArray, get_num_threads, qmatmul
from numbamm.cpu.kernel import Task, kernel
from numbamm.cpu.simd import Int64s, Pointer, Value, Var, constant, isa, lane_sum, loop, tile


def race(
    contenders: Mapping[str, Callable[[], object]], *, rounds: int = 7, seconds: float = 0.03
) -> dict[str, float]:
    """Each contender's typical time.

    They take short turns, and a turn's time is that of its best call. A shared host runs fast and
    slow by spells, so turns are compared within a round before the median over rounds is taken.
    """
    times = np.array([[_turn(run, seconds) for run in contenders.values()] for _ in range(rounds)])
    pace = np.exp(np.log(times).mean(axis=1, keepdims=True))
    typical = np.median(times / pace, axis=0) * np.median(pace)
    return dict(zip(contenders, typical.tolist(), strict=True))


def _turn(run: Callable[[], object], seconds: float) -> float:
    _wait_for_idle_threads()
    times: list[float] = []
    # A short call is repeated, so that waking its threads is not held against it.
    while sum(times) < seconds or (len(times) < 2 and times[0] < 0.1):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def _wait_for_idle_threads() -> None:
    """OpenBLAS's and OpenMP's workers spin for a while after a call, and would slow the next."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return


def multiply_each(x: NDArray[Any], weights: Iterable[QuantizedArray], exact: bool = False) -> None:
    """Results are dropped, as a model's are: keeping them would time fresh pages."""
    for q in weights:
        qmatmul(x, q, exact=exact)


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

    @njit
    def task(index: int, scratch: Int64s, words: Int64s, length: int) -> None:
        scratch[0] = total(words + index * streams * length, length)

    return task


@functools.cache
def memory_readers() -> tuple[dict[str, Callable[[], object]], int]:
    """1, 4 or 8 streams a core and NumPy's matrix-vector product, and the bytes that each reads."""
    matrix, tasks = np.ones((16384, 8192 + 16), np.float32), get_num_threads()
    vector = np.ones(matrix.shape[1], np.float32)
    readers: dict[str, Callable[[], object]] = {"blas": lambda: matrix @ vector}
    for streams in 1, 4, 8:
        length = matrix.nbytes // (64 * tasks * streams) * 8
        readers[str(streams)] = functools.partial(_read(streams).run, tasks, matrix, length)
    return readers, matrix.nbytes


@functools.cache
def memory_read_rate() -> float:
    """Bytes a second, by the best reader."""
    readers, size = memory_readers()
    return size / min(race(readers).values())
