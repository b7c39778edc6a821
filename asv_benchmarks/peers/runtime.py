"""The cost of a small call, of sharing cores with BLAS, and of starting up."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import numbamm as nmm

from .qmatmul import MAIN_FORMATS
from .timing import print_table, race

_FIRST_CALL = """
import sys, time, numpy as np, numbamm as nmm
name = sys.argv[1]
q = nmm.QuantizedArray.from_blocks(np.zeros((16, nmm.FORMATS[name].block_bytes), np.uint8), name)
start = time.perf_counter()
nmm.qmatmul(np.ones(q.shape[1], np.float32), q)
print(time.perf_counter() - start)
"""


def _repeated(*calls: Callable[[], object]) -> Callable[[], object]:
    return lambda: [call() for _ in range(50) for call in calls]


def _first_calls(name: str) -> list[float]:
    """The seconds that a new process's first product takes, with an empty cache and a full one."""
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "NUMBAMM_CACHE_DIR": folder}
        command = [sys.executable, "-c", _FIRST_CALL, name]
        return [float(subprocess.check_output(command, env=environment)) for _ in range(2)]


def _start(*arguments: str) -> Callable[[], object]:
    return lambda: subprocess.check_output([sys.executable, *arguments])


def _warm_start() -> tuple[float, float]:
    """Whole processes: up to a first product, and up to a cached `@njit` function's result."""
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "bare.py")  # Numba caches only what is in a file
        script.write_text("import numba\nnumba.njit(cache=True)(lambda a: a + 1)(1)\n")
        starts = {"ours": _start("-c", _FIRST_CALL, "q4_k"), "bare": _start(str(script))}
        times = race(starts, rounds=5)
    return times["ours"], times["bare"]


def _rows() -> Iterator[tuple[str, str]]:
    small, large = (nmm.quantize(np.ones(shape), "q4_k") for shape in [(64, 256), (2048, 2048)])
    row, rows, square = (np.ones(shape, np.float32) for shape in [256, (2, 2048), (200, 200)])
    seconds = race({"small": _repeated(lambda: nmm.qmatmul(row, small))})["small"] / 50
    yield "one row times 64 x 256, q4_k", f"{1e6 * seconds:.1f} µs"

    ours, blas = (lambda: nmm.qmatmul(rows, large)), (lambda: square @ square)
    times = race({"ours": _repeated(ours), "blas": _repeated(blas), "both": _repeated(ours, blas)})
    yield (
        "calls alternating with NumPy's BLAS, over the two loops apart",
        f"{times['both'] / (times['ours'] + times['blas']):.2f}",
    )
    warm, bare = _warm_start()
    yield "a whole process, to its first product; a bare Numba one", f"{warm:.2f} s; {bare:.2f} s"
    for name in MAIN_FORMATS:
        cold, warm = _first_calls(name)
        yield (
            f"first call in {name}: compiling; from the cache",
            f"{cold:.1f} s; {1e3 * warm:.0f} ms",
        )


def report() -> None:
    print_table(["case", "cost"], _rows())
