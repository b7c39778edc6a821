"""Quantize a model's matrices, and print each format's size, error and speed beside NumPy."""

import argparse
import functools
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from .._arrays import FLOAT_DTYPES
from ..device.host import isa
from ..formats.table import FORMATS
from ..io import load
from ..io.checkpoint import Checkpoint, entries_of
from ..io.entries import Tensor
from ..io.files import printable
from ..ops.array import QuantizedArray
from ..ops.qmatmul import qmatmul
from ..ops.quantize import choose_layout, quantize
from ..ops.threads import get_num_threads
from .shared import DEFAULT_FORMATS, add_selectors, selectors

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_BATCHES = 1, 8, 64
_MOST_WEIGHTS = 300_000_000  # NumPy's side takes four bytes for each
_SHORTEST_EXPERT_ROW = 32
_RANDOM_SHAPES = [
    (576, 576),
    (192, 576),
    (192, 576),
    (576, 576),
    (1536, 576),
    (1536, 576),
    (576, 1536),
] * 30

Matrix = NDArray[np.float32]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    described = "a file, a folder or a hub id (default: %(default)s)"
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, metavar="MODEL", help=described)
    add_selectors(parser)
    parser.add_argument(
        "--format",
        action="append",
        dest="formats",
        metavar="NAME",
        help=f"a format to time, or 'all'; repeatable (default: {', '.join(DEFAULT_FORMATS)})",
    )


def run(arguments: argparse.Namespace) -> None:
    formats = _formats(arguments.formats or DEFAULT_FORMATS)
    source, matrices = _matrices(arguments)
    weights = sum(matrix.size for matrix in matrices)
    print(f"{source}: {len(matrices)} matrices, {weights / 1e6:.1f} million weights")
    print(f"{get_num_threads()} threads, {isa.name}. A format's first use compiles its kernels.")

    rng = np.random.default_rng(0)
    lengths = sorted({matrix.shape[1] for matrix in matrices})
    inputs = {k: rng.standard_normal((max(_BATCHES), k), np.float32) for k in lengths}
    baseline = _times(lambda x, matrix: x @ matrix.T, inputs, matrices)
    table = [_row("float32", 4 * weights, weights, 0.0, baseline, baseline)]
    total = weights * len(formats)
    with tqdm(total=total, unit=" weights", unit_scale=True, leave=False, disable=None) as bar:
        for name in formats:
            bar.set_description(name)
            packed = []
            for matrix in matrices:
                packed.append(quantize(matrix, name))
                bar.update(matrix.size)
            size, error = sum(q.nbytes for q in packed), _error(inputs, matrices, packed)
            table.append(
                _row(name, size, weights, error, _times(qmatmul, inputs, packed), baseline)
            )

    batches = "".join(f"{f'{rows} row' + 's' * (rows > 1):>21}" for rows in _BATCHES)
    print(f"\n{'format':<8}{'MB':>9}{'bits':>7}{'error':>8}{batches}", *table, sep="\n")
    print(
        "\nTimes are for one product with every matrix, and speeds are multiples of NumPy's."
        "\nBits are per weight, padding included. Error is the products' relative RMS error."
    )


def _formats(given: Sequence[str]) -> list[str]:
    names = [choose_layout(name).name for name in given if name.lower() != "all"]
    if len(names) < len(given):
        return [name for name, format in FORMATS.items() if format.can_quantize]
    return list(dict.fromkeys(names))


def _matrices(arguments: argparse.Namespace) -> tuple[str, list[Matrix]]:
    try:
        tensors = load(arguments.model, **selectors(arguments))
    except ConnectionError as error:
        print(f"No network, so using seeded random weights: {printable(error)}", file=sys.stderr)
        rng = np.random.default_rng(0)
        return "Random weights", [0.1 * rng.standard_normal(s, np.float32) for s in _RANDOM_SHAPES]
    source, matrices, room = printable(arguments.model), [], _MOST_WEIGHTS
    for matrix in _matrices_of(tensors):
        rows = room // matrix.shape[1]
        if rows:
            matrices.append(np.array(matrix[:rows], np.float32))
            room -= matrices[-1].size
        if rows < len(matrix):
            source += " (its first part)"
            break
    if not matrices:
        raise ValueError(f"{source} has no matrices of floats")
    return source, matrices


def _matrices_of(tensors: Checkpoint) -> Iterator[Tensor]:
    """Each expert is one. A convolution has three axes too, but the last is short."""
    for entry in entries_of(tensors).values():
        is_real = entry.supported and (entry.dtype is None or entry.dtype in FLOAT_DTYPES)
        if is_real and 0 not in entry.shape:
            if len(entry.shape) == 2:
                yield entry()
            elif len(entry.shape) == 3 and entry.shape[-1] >= _SHORTEST_EXPERT_ROW:
                yield from entry()


def _times(
    multiply: Callable[[Matrix, Any], object], inputs: dict[int, Matrix], weights: Sequence[Any]
) -> list[float]:
    time.sleep(0.15)  # BLAS's idle workers spin for a while
    return [
        _best_time([functools.partial(multiply, inputs[w.shape[1]][:rows], w) for w in weights])
        for rows in _BATCHES
    ]


def _best_time(calls: Iterable[Callable[[], object]]) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        for call in calls:
            call()
        times.append(time.perf_counter() - start)
    return min(times)


def _error(
    inputs: dict[int, Matrix], matrices: list[Matrix], packed: list[QuantizedArray]
) -> float:
    noise = signal = 0.0
    for matrix, q in zip(matrices, packed, strict=True):
        x = inputs[matrix.shape[1]][:8]
        expected = (x @ matrix.T).astype(np.float64)
        noise += np.square(qmatmul(x, q) - expected).sum()
        signal += np.square(expected).sum()
    return math.sqrt(noise / signal) if signal else 0.0


def _row(
    name: str, size: int, weights: int, error: float, times: list[float], baseline: list[float]
) -> str:
    speeds = "".join(
        f"{1e3 * ours:11.1f} ms {theirs / ours:5.1f}x"
        for ours, theirs in zip(times, baseline, strict=True)
    )
    return f"{name:<8}{size / 1e6:9.1f}{8 * size / weights:7.2f}{error:8.2%}{speeds}"
