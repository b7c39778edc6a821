"""`top_k` beside NumPy and torch, and on inputs in awkward orders."""

import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

import numbamm as nmm

from ..suites.selection_inputs import GRADIENTS, ORDERS, Floats, gaussian
from .timing import memory_read_rate, print_table, race

SIZE = 1 << 25
Contenders = dict[str, Callable[[], object]]
Rows = Iterator[tuple[object, ...]]


def _by_magnitude(values: Floats, k: int) -> Callable[[], object]:
    return partial(nmm.top_k, values, k, mode="magnitude", sorted=False)


def _argpartition(values: Floats, k: int) -> object:
    return np.argpartition(np.abs(values), -k)[-k:]


def one_array() -> Rows:
    for name, make in GRADIENTS.items():
        values = make(SIZE)
        for fraction in 0.001, 0.01, 0.1:
            k = int(SIZE * fraction)
            contenders: Contenders = {
                "us": _by_magnitude(values, k),
                "np": partial(_argpartition, values, k),
            }
            ours, theirs = race(contenders, rounds=3).values()
            times = f"{ours * 1e3:.1f}", f"{theirs * 1e3:.0f}", f"{theirs / ours:.1f}"
            yield name, f"{fraction:.1%}", *times, f"{values.nbytes / ours / 1e9:.0f}"


def many_rows() -> Rows:
    torch.set_num_threads(nmm.get_num_threads())
    cases = [(64, 32000, 50), (1, 32000, 50), (64, 128256, 1000), (16384, 128, 8), (1 << 17, 8, 2)]
    for rows, length, k in cases:
        logits = gaussian(rows * length).reshape(rows, length)
        contenders: Contenders = {
            "us": partial(nmm.top_k, logits, k),
            "torch": partial(torch.topk, torch.from_numpy(logits), k),
        }
        ours, theirs = race(contenders, rounds=3).values()
        yield rows, length, k, f"{ours * 1e6:.0f}", f"{theirs * 1e6:.0f}", f"{theirs / ours:.1f}"


def orders(size: int = 10**6) -> Rows:
    inputs = {name: make(size) for name, make in ORDERS.items()}
    for k in 1, 1000, size // 2:
        for sort in False, True:
            calls = {name: partial(nmm.top_k, a, k, sorted=sort) for name, a in inputs.items()}
            random, *others = race(calls, rounds=3, seconds=0.01).values()
            yield k, sort, f"{random * 1e6:.0f}", *(f"{time / random:.1f}" for time in others)


def growth() -> Rows:
    values = np.concatenate([gaussian(SIZE, seed) for seed in range(10)])
    for size, k in (SIZE, SIZE // 100), (10 * SIZE, SIZE // 100), (10 * SIZE, SIZE // 10):
        call = _by_magnitude(values[:size], k)
        seconds = race({"us": call}, rounds=3)["us"]
        tracemalloc.start()
        call()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        yield size, k, f"{seconds * 1e3:.1f}", f"{peak / 1e6:.0f}"


def report() -> None:
    print(f"Memory reads at {memory_read_rate() / 1e9:.0f} GB/s.\n")
    print_table(["data", "kept", "numbamm, ms", "NumPy, ms", "ratio", "GB/s"], one_array())
    print_table(["rows", "length", "k", "numbamm, µs", "torch, µs", "ratio"], many_rows())
    print_table(["k", "sorted", "random, µs", *list(ORDERS)[1:]], orders())
    print_table(["n", "k", "ms", "peak MB, with the results"], growth())
