"""Time and memory when one size is ten times the usual. Top-k's own table has its growth."""

import functools
import tracemalloc
from collections.abc import Callable

import numpy as np

import numbamm as nmm

from .timing import print_table, race

Call = Callable[[], object]


def _weights(rows: int, columns: int) -> np.ndarray:
    return np.tile(np.random.default_rng(0).standard_normal((32, columns), "f4"), (rows // 32, 1))


def _product(rows: int, width: int, columns: int) -> Call:
    q = nmm.quantize(_weights(32, columns), "q4_k")[np.arange(width) % 32]
    return functools.partial(nmm.qmatmul, _weights(rows, columns), q)


CASES: dict[str, Callable[[int], Call]] = {
    "`qmatmul`, 64 rows: more rows": lambda n: _product(64 * n, 4096, 4096),
    "the same: more N": lambda n: _product(64, 4096 * n, 4096),
    "the same: more K": lambda n: _product(64, 4096, 4096 * n),
    "`quantize`, 512 x 4096: more N": lambda n: functools.partial(
        nmm.quantize, _weights(512 * n, 4096), "q4_k"
    ),
    "`matmul`, 1024³: more K": lambda n: functools.partial(
        nmm.matmul, _weights(1024, 1024 * n), _weights(1024 * n, 1024)
    ),
}


def _peak_megabytes(call: Call) -> str:
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{peak / 1e6:.1f}"


def _row(name: str) -> list[str]:
    calls = {"usual": CASES[name](1), "ten": CASES[name](10)}
    usual, ten = race(calls, rounds=5, seconds=0.2).values()
    memory = ", ".join(map(_peak_megabytes, calls.values()))
    return [name, f"{1e3 * usual:.0f}", f"{ten / usual:.1f}", memory]


def report() -> None:
    header = "case", "ms", "times as long at ten times", "MB allocated: usual, ten times"
    print_table(header, map(_row, CASES))
