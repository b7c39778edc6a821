"""qmatmul beside the faster of ggml's two layouts."""

import contextlib
import statistics
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

import numbamm as nmm
from numbamm.formats.table import LAYOUTS

from . import ggml
from .timing import memory_read_rate, print_table, race

MAIN_FORMATS = "q4_0", "q4_k", "q6_k", "q8_0"
ROWS = 1, 8, 256
# Moshi 7B's attention and gating matrices, its text head, and its depformer's, as (N, K).
MOSHI_SHAPES = (
    (12288, 4096),
    (22528, 4096),
    (4096, 11264),
    (32000, 4096),
    (3072, 1024),
    (1024, 1024),
    (5632, 1024),
    (1024, 2816),
)
_BEYOND_CACHE = 200e6  # bytes of weights that products of a few rows rotate through


def compare(name: str, shape: tuple[int, int], rows: int) -> tuple[float, float]:
    """The seconds that one product takes here and in ggml."""
    layout, (width, columns), rng = LAYOUTS[name], shape, np.random.default_rng(0)
    assert layout.ggml_type is not None
    # Neither side's speed depends on the values, and ggml takes minutes to make some formats.
    sample = rng.standard_normal((32, columns), np.float32)
    blocks = np.tile(
        ggml.quantize(sample, layout.ggml_type, np.ones(columns, np.float32)), (width // 32, 1)
    )
    copies = int(_BEYOND_CACHE // blocks.nbytes) + 1 if rows <= 8 else 1
    weights = [nmm.QuantizedArray.from_blocks(blocks, name) for _ in range(copies)]
    x = rng.standard_normal((rows, columns), np.float32)
    ours = nmm.qmatmul(x, weights[0])
    with contextlib.ExitStack() as stack:
        peers = {}
        for label, repack in ("plain", False), ("interleaved", True):
            with contextlib.suppress(LookupError):
                peer = ggml.Matmul(
                    [blocks] * copies, layout.ggml_type, x, nmm.get_num_threads(), repack
                )
                peers[label] = stack.enter_context(contextlib.closing(peer))
        times = race({"ours": lambda: [nmm.qmatmul(x, q) for q in weights], **peers})
        for peer in peers.values():
            if not np.linalg.norm(peer.result() - ours) < 0.03 * np.linalg.norm(ours):
                raise RuntimeError(f"numbamm and ggml disagree on {name}")
    return times.pop("ours") / copies, min(times.values()) / copies


def print_formats(names: Iterable[str], shape: tuple[int, int] = (4096, 4096)) -> None:
    """For each format and batch, the multiple of ggml's speed, with both rates."""
    ratios = []

    def cells(name: str) -> Iterator[str]:
        weights = shape[0] * shape[1]
        for rows in ROWS:
            work = (
                weights * (nmm.FORMATS[name].bits_per_weight / 8 if rows == 1 else 2 * rows) / 1e9
            )
            ours, theirs = compare(name, shape, rows)
            ratios.append(theirs / ours)
            yield f"**{theirs / ours:.2f}** ({work / ours:.3g} / {work / theirs:.3g})"

    header = "format", "1 row (GB/s)", "8 rows (GOP/s)", "256 rows (GOP/s)"
    print_table(header, ([name, *cells(name)] for name in names))
    print(f"Geometric mean: {statistics.geometric_mean(ratios):.2f}\n")


def print_shapes(shapes: Sequence[tuple[int, int]]) -> None:
    def cell(name: str, shape: tuple[int, int]) -> str:
        times = (compare(name, shape, rows) for rows in ROWS)
        return " / ".join(f"{theirs / ours:.2f}" for ours, theirs in times)

    lines = (
        [f"{shape[0]} x {shape[1]}", *(cell(name, shape) for name in MAIN_FORMATS)]
        for shape in shapes
    )
    print_table(["N x K", *MAIN_FORMATS], lines)


def report() -> None:
    print(f"Memory read rate: {memory_read_rate() / 1e9:.1f} GB/s\n")
    print_formats(MAIN_FORMATS)
    print_shapes(MOSHI_SHAPES)
