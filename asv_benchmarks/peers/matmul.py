"""`matmul` beside NumPy's OpenBLAS and torch, and the backward product beside float32."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from ml_dtypes import bfloat16
from numpy.typing import NDArray

import numbamm as nmm
from numbamm.device.choice import CPU

from .timing import _read, print_table, race

Array = NDArray[Any]
DTYPES = np.float32, np.float64, np.float16, bfloat16, np.int8
SIZES = 256, 777, 2048
FEW_ROWS = 2, 8, 32, 128
BACKWARD_FORMATS = "q4_0", "q4_k", "q6_k", "q8_0", "nf4"


def operand(rows: int, columns: int, dtype: Any, transposed: bool = False) -> Array:
    """Random, with every element finite and normal in every dtype."""
    codes = np.random.default_rng(rows + columns).integers(-127, 128, 1_000_003, np.int8)
    values = codes if dtype is np.int8 else (codes * np.float32(1 / 128)).astype(dtype)
    return (
        np.resize(values, (columns, rows)).T if transposed else np.resize(values, (rows, columns))
    )


def ours(a: Array, b: Array) -> Callable[[], object]:
    return partial(nmm.matmul, a, b, dtype=np.int32 if a.dtype == np.int8 else None)


def peers(a: Array, b: Array) -> dict[str, Callable[[], object]]:
    """Those with a kernel for this dtype. For float16, that is OpenBLAS on float32 copies."""
    if a.dtype == np.float16:
        return {"OpenBLAS": partial(np.matmul, a.astype(np.float32), b.astype(np.float32))}
    if a.dtype == bfloat16:
        x, y = (torch.from_numpy(each.view(np.int16)).view(torch.bfloat16) for each in (a, b))
        return {"torch": partial(torch.mm, x, y)}
    x, y = torch.from_numpy(a), torch.from_numpy(b)
    if a.dtype == np.int8:
        return {"torch": partial(torch._int_mm, x, y)}
    return {"OpenBLAS": partial(np.matmul, a, b), "torch": partial(torch.mm, x, y)}


def products(dtype: Any, shapes: list[tuple[int, int, int]]) -> Iterator[list[object]]:
    """A row for each peer. A cell has the ratios for A B and for A Bᵀ, and our mean rate."""
    cells: dict[str, list[str]] = {}
    for rows, depth, columns in shapes:
        pairs = [
            (operand(rows, depth, dtype), operand(depth, columns, dtype, t)) for t in (False, True)
        ]
        races = [
            race({"ours": ours(*pair), **peers(*pair)}, rounds=9, seconds=0.02) for pair in pairs
        ]
        rate = 4e-9 * rows * depth * columns / sum(times["ours"] for times in races)
        for peer in [*races[0]][1:]:
            ratios = ", ".join(f"{times[peer] / times['ours']:.2f}" for times in races)
            cells.setdefault(peer, []).append(f"{ratios} ({rate:.0f})")
    return ([np.dtype(dtype).name, peer, *row] for peer, row in cells.items())


def square(dtype: Any) -> Iterator[list[object]]:
    return products(dtype, [(size, size, size) for size in SIZES])


def few_rows(dtype: Any) -> Iterator[list[object]]:
    return products(dtype, [(rows, 4096, 8192) for rows in FEW_ROWS])


def one_row(dtype: Any) -> list[object]:
    tasks, depth = nmm.get_num_threads(), (1 << 15) // np.dtype(dtype).itemsize
    matrix = operand(16384, depth, dtype)
    x, out = operand(1, depth, np.float32), np.empty((1, len(matrix)), np.float32)
    contenders = {
        "x W": ours(operand(1, len(matrix), dtype), matrix),
        "x Wᵀ": ours(x.astype(dtype), matrix.T),
        "packed": partial(CPU.linear(CPU.matrix(matrix), 1), x, None, out),
    }
    for streams in 1, 4, 8:  # memory's rate drifts, so it is measured in the same rounds
        words = matrix.nbytes // (64 * tasks * streams) * 8
        contenders[str(streams)] = partial(_read(streams).run, tasks, matrix, words)
    measured = [matrix.nbytes / seconds for seconds in race(contenders, rounds=9).values()]
    rates, limit = measured[:3], max(measured[3:])
    return [np.dtype(dtype).name, f"{limit / 1e9:.0f}", *(f"{rate / limit:.0%}" for rate in rates)]


def backward() -> Iterator[list[object]]:
    for outputs, columns in (1536, 576), (4096, 4096):
        weights = operand(outputs, columns, np.float32)
        arrays = {
            name: nmm.quantize(weights[:64], name)[np.arange(outputs) % 64]
            for name in BACKWARD_FORMATS
        }
        for rows in 8, 64, 256:
            g = operand(rows, outputs, np.float32)
            dense = {"ours": ours(g, weights), "OpenBLAS": partial(np.matmul, g, weights)}
            packed = {name: partial(nmm.matmul, g, q) for name, q in arrays.items()}
            times = race(dense | packed, rounds=5, seconds=0.02)
            best = min(times[name] for name in dense)
            yield [
                f"{outputs} x {columns}",
                rows,
                *(f"{best / times[name]:.2f}" for name in packed),
            ]


def small() -> Iterator[list[object]]:
    a, b = (operand(160_000, 16, np.float32).reshape(-1, 16, 16) for _ in "ab")
    yield _calls("10,000 of 16 x 16", a, [b])
    a = operand(8, 8, np.float32)
    yield _calls("one 8 x 8", a, [a.copy()] * 1000)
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
    torch.set_num_threads(nmm.get_num_threads())
    print("A cell has the multiples of the peer's speed for A B and for A Bᵀ, then our GOP/s.\n")
    print_table(
        ["square", "peer", *map(str, SIZES)], (row for dtype in DTYPES for row in square(dtype))
    )
    header = ["times 4096 x 8192", "peer", *(f"{rows} rows" for rows in FEW_ROWS)]
    print_table(header, (row for dtype in DTYPES for row in few_rows(dtype)))
    header = ["1 row, times 512 MiB", "memory, GB/s", "x W", "x Wᵀ", "packed once"]
    print_table(header, map(one_row, (np.float32, np.float16, bfloat16)))
    print_table(["g @ q", "rows", *BACKWARD_FORMATS], backward())
    print_table(["small, float32", "µs", "NumPy, µs", "ratio"], small())
