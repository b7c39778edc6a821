"""`matmul` beside NumPy's OpenBLAS."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray

import numbamm as nmm

from .timing import _read, print_table, race

Array = NDArray[Any]
SIZES = 256, 383, 512, 1024, 1531, 2048, 4096
FORMS = {"A B": (False, False), "A Bᵀ": (False, True), "Aᵀ B": (True, False)}
NARROW = np.float16, bfloat16, np.int8


def operand(rows: int, columns: int, dtype: Any, transposed: bool = False) -> Array:
    """Random, with every element finite and normal in every dtype."""
    shape = (columns, rows) if transposed else (rows, columns)
    codes = np.random.default_rng(rows + columns).integers(-127, 128, shape, np.int8)
    values = codes if dtype is np.int8 else (codes * np.float32(1 / 128)).astype(dtype)
    return values.T if transposed else values


def ours(a: Array, b: Array) -> Callable[[], object]:
    dtype = np.int32 if a.dtype == np.int8 else None
    return lambda: nmm.matmul(a, b, dtype=dtype)


def times(a: Array, b: Array) -> tuple[float, float]:
    """Our time and OpenBLAS's, which gets float32 where it lacks the dtype."""
    x, y = (each if each.itemsize >= 4 else each.astype(np.float32) for each in (a, b))
    rounds = 5 if a.size * b.shape[-1] > 1e10 else 7  # such a call takes a second or two
    best = race({"ours": ours(a, b), "blas": lambda: np.matmul(x, y)}, rounds=rounds)
    return best["ours"], best["blas"]


def square(dtype: Any) -> Iterator[list[object]]:
    ratios = []
    for n in SIZES:
        pairs = [times(*(operand(n, n, dtype, flip) for flip in form)) for form in FORMS.values()]
        ratios.append([blas / mine for mine, blas in pairs])
        rates = (f"{2e-9 * n**3 / seconds:.0f}" for seconds in pairs[0])
        yield [n, *rates, *(f"{ratio:.2f}" for ratio in ratios[-1])]
    means = (statistics.geometric_mean(column) for column in zip(*ratios, strict=True))
    yield ["geometric mean", "", "", *(f"{mean:.2f}" for mean in means)]


def narrow() -> Iterator[list[object]]:
    for n in 256, 777, 1024:
        yield [n, *(_ratios(n, n, n, dtype) for dtype in NARROW)]


def skinny() -> Iterator[list[object]]:
    for rows in 2, 8, 16:
        yield [
            rows,
            *(_ratios(rows, 4096, 8192, dtype) for dtype in (np.float32, np.float64, *NARROW)),
        ]


def _ratios(rows: int, depth: int, columns: int, dtype: Any) -> str:
    a = operand(rows, depth, dtype)
    pairs = (times(a, operand(depth, columns, dtype, flip)) for flip in (False, True))
    return ", ".join(f"{blas / mine:.2f}" for mine, blas in pairs)


def one_row() -> Iterator[list[object]]:
    tasks = nmm.get_num_threads()
    for dtype in np.float16, bfloat16:
        x, matrix = operand(1, 16384, dtype), np.tile(operand(128, 16384, dtype), (128, 1))
        contenders = {"x W": ours(x, matrix), "x Wᵀ": ours(x, matrix.T)}
        for streams in 1, 4, 8:  # memory's rate drifts, so it is measured in the same rounds
            words = matrix.nbytes // (64 * tasks * streams) * 8
            contenders[str(streams)] = partial(_read(streams).run, tasks, matrix, words)
        measured = [matrix.nbytes / seconds for seconds in race(contenders, rounds=15).values()]
        rates, limit = measured[:2], max(measured[2:])
        cells = (f"{rate / 1e9:.1f} ({rate / limit:.0%})" for rate in rates)
        yield [np.dtype(dtype).name, f"{limit / 1e9:.1f}", *cells]


def small() -> Iterator[list[object]]:
    for dtype in np.float32, np.float64:
        a, b = (operand(160_000, 16, dtype).reshape(-1, 16, 16) for _ in "ab")
        yield _calls(f"10,000 of 16 x 16, {a.dtype}", a, [b])
    a = operand(8, 8, np.float32)
    yield _calls("one 8 x 8, float32", a, [a.copy()] * 1000)
    # More shapes than plans are kept for, as when a KV cache grows.
    keys = operand(2048, 8, np.float32)
    yield _calls("a new shape each call", a[:1], [keys[:n].T for n in range(1, len(keys))])


def _calls(name: str, a: Array, others: list[Array]) -> list[object]:
    def run(multiply: Callable[[Array, Array], object]) -> None:
        for b in others:
            multiply(a, b)

    best = race({"ours": partial(run, nmm.matmul), "blas": partial(run, np.matmul)})
    mine, blas = (seconds / len(others) * 1e6 for seconds in best.values())
    return [name, f"{mine:.1f}", f"{blas:.1f}", f"{blas / mine:.2f}"]


def report() -> None:
    print("A ratio is OpenBLAS's time over ours. A pair is for A B and for A Bᵀ.\n")
    for dtype in np.float32, np.float64:
        print_table([f"{np.dtype(dtype)}, size", "GFLOP/s", "OpenBLAS", *FORMS], square(dtype))
    names = [np.dtype(dtype).name for dtype in NARROW]
    print_table(["size", *names], narrow())
    print_table(["rows, times 4096 x 8192", "float32", "float64", *names], skinny())
    print_table(["1 row, times 512 MiB", "memory, GB/s", "x W", "x Wᵀ"], one_row())
    print_table(["small", "µs", "NumPy, µs", "ratio"], small())
