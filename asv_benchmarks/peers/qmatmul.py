"""qmatmul beside the fastest of ggml's layouts, and beside ONNX Runtime."""

import contextlib
import functools
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

import numbamm as nmm
from numbamm.formats.table import LAYOUTS

from . import ggml, onnx_runtime
from .timing import memory_readers, multiply_each, print_table, race

MAIN_FORMATS = "q4_0", "q4_k", "q6_k", "q8_0"
SQUARE = 4096, 4096
_BEYOND_CACHE = 200e6  # bytes of weights that products of a few rows rotate through

Times = dict[str, float]


def compare(
    name: str, shape: tuple[int, int], batches: Sequence[int], *, all_peers: bool = False
) -> Iterator[Times]:
    """For each number of rows, the seconds that one product takes here and in each peer.

    For one row there is also the time that merely reading takes. `all_peers` adds ONNX Runtime.
    """
    layout, (width, columns), rng = LAYOUTS[name], shape, np.random.default_rng(0)
    kind, threads = layout.ggml_type, nmm.get_num_threads()
    assert kind is not None
    # No side's speed depends on the values, and ggml takes minutes to make some formats.
    sample = rng.standard_normal((32, columns), np.float32)
    blocks = np.tile(ggml.quantize(sample, kind, np.ones(columns, np.float32)), (width // 32, 1))
    q = nmm.QuantizedArray.from_blocks(blocks, name)
    more = int(_BEYOND_CACHE // blocks.nbytes)
    rotation = [nmm.QuantizedArray.from_blocks(blocks, name) for _ in range(more)]
    for rows in batches:
        weights = [q, *rotation] if rows <= 8 else [q]
        x, copies = rng.standard_normal((rows, columns), np.float32), len(weights)
        ours, peers = nmm.qmatmul(x, q), dict[str, Any]()
        with contextlib.ExitStack() as stack:
            for number, ggml_layout in enumerate(ggml.layouts()):
                with contextlib.suppress(LookupError):
                    peer = ggml.Matmul([blocks] * copies, kind, x, threads, ggml_layout)
                    peers[f"ggml {number}"] = stack.enter_context(contextlib.closing(peer))
            if all_peers and (bits := onnx_runtime.BITS.get(name)):
                peers["onnx"] = onnx_runtime.Matmul(blocks, copies, bits, x, threads)
            products = {"ours": functools.partial(multiply_each, x, weights)}
            readers, size = memory_readers() if rows == 1 else ({}, 0)
            times = race(products | peers | readers, rounds=9)
            if readers:
                times["read"] = min(map(times.pop, readers)) * copies * blocks.nbytes / size
            for label, peer in peers.items():
                if not np.linalg.norm(peer.result() - ours) < 0.03 * np.linalg.norm(ours):
                    raise RuntimeError(f"numbamm and {label} disagree on {name}")
        times["ggml"] = min(times.pop(label) for label in peers if label != "onnx")
        yield {label: seconds / copies for label, seconds in times.items()}


def print_formats(names: Iterable[str], batches: Sequence[int], *, all_peers: bool = False) -> None:
    """For each format and batch, the multiple of a peer's speed, with both rates."""
    ratios, shares = [], []

    def cell(name: str, rows: int, ours: float, theirs: float) -> str:
        each = nmm.FORMATS[name].bits_per_weight / 8 if rows == 1 else 2 * rows
        work = each * SQUARE[0] * SQUARE[1] / 1e9
        return f"**{theirs / ours:.2f}** ({work / ours:.0f} / {work / theirs:.0f})"

    def lines(name: str) -> Iterator[list[str]]:
        times = dict(zip(batches, compare(name, SQUARE, batches, all_peers=all_peers), strict=True))
        ratios.extend(t["ggml"] / t["ours"] for t in times.values())
        shares.append(f"{name} {times[1]['read'] / times[1]['ours']:.0%}")
        for key, peer in ("ggml", "ggml"), ("onnx", "ONNX Runtime"):
            if key in times[1]:
                yield [name, peer, *(cell(name, n, t["ours"], t[key]) for n, t in times.items())]

    header = "format", "peer", "1 row (GB/s)", *(f"{rows} rows (GOP/s)" for rows in batches[1:])
    print_table(header, (line for name in names for line in lines(name)))
    mean = statistics.geometric_mean(ratios)
    print(f"Geometric mean beside ggml: {mean:.2f}\n")
    print(f"One row, as a share of the memory read rate: {', '.join(shares)}\n")


def report() -> None:
    print_formats(MAIN_FORMATS, (1, 8, 64, 512), all_peers=True)
