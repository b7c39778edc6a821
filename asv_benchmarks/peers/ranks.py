"""What a rank sends and receives in `allreduce`: measured on MPI to 16 ranks, calculated beyond.

The ranks' gradients are independent, which is the worst case: their choices hardly overlap.
"""

import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

import numbamm as nmm
from numbamm.compression.indices import bit_count

from .timing import print_table

SIZE, FRACTION = 1 << 22, 0.01
MEASURED, CALCULATED = (2, 4, 8, 16), (16, 64, 256, 1024)
_CONFIG = nmm.GradientCompressionConfig(True, FRACTION)
_HEADER = ["ranks", "disabled", "gathering the packets", "`allreduce`", "with `global_top_k`"]


def _packet_bytes(size: float, count: float) -> float:
    return 4 * count + bit_count(int(size), int(count)) / 8


def _measured(world: Any) -> Iterator[tuple[object, ...]]:
    gradient = np.random.default_rng(world.rank).standard_normal(SIZE, np.float32)
    packet = len(nmm.GradientCompressor(_CONFIG).compress(gradient, "w").to_bytes())
    for ranks in MEASURED:
        comm, cells = world.Split(0 if world.rank < ranks else 1), []
        if world.rank >= ranks:
            continue
        for config, is_global in (
            (nmm.GradientCompressionConfig(), False),
            (_CONFIG, False),
            (_CONFIG, True),
        ):
            compressor = nmm.GradientCompressor(config, False, global_top_k=is_global)
            compressor.allreduce(gradient, comm)  # from which it learns the overlap
            before = np.array([compressor.bytes_received, compressor.bytes_sent])
            compressor.allreduce(gradient, comm)
            step = [compressor.bytes_received, compressor.bytes_sent] - before
            cells.append("{:.2f} ({:.2f})".format(*np.max(comm.allgather(step), 0) / 1e6))
        cells.insert(1, f"{(ranks - 1) * packet / 1e6:.2f} ({packet / 1e6:.2f})")
        yield ranks, *cells


def _calculated() -> Iterator[tuple[object, ...]]:
    packet = _packet_bytes(SIZE, SIZE * FRACTION)
    for ranks in CALCULATED:
        others, reduced = (
            (ranks - 1) / ranks,
            _packet_bytes(SIZE, SIZE * (1 - (1 - FRACTION) ** ranks)),
        )
        headers = 108 * ranks  # the agreement, the ranges' bounds, and each piece's lengths
        gathered = (ranks - 1) * packet
        exact = min(gathered, others * (packet + reduced)) + headers
        cells = 8 * others * SIZE, gathered, exact, 2 * others * packet + headers
        yield ranks, *(f"{cell / 1e6:.2f}" for cell in cells)


def report() -> None:
    print("MB received (and sent) by the busiest rank in a step\n", flush=True)
    ranks = "mpiexec", "-n", str(max(MEASURED))
    subprocess.run([*ranks, sys.executable, "-m", "mpi4py", "-m", __name__], check=True)
    print("MB received, calculated\n")
    print_table(_HEADER, _calculated())


if __name__ == "__main__":
    from mpi4py import MPI

    nmm.set_num_threads(1)
    rows = list(_measured(MPI.COMM_WORLD))
    if MPI.COMM_WORLD.rank == 0:
        print_table(_HEADER, rows)
