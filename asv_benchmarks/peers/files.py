"""Opening model files, beside the readers of the formats' own packages."""

import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

import numbamm as nmm
from numbamm.formats.panels import empty_panels, pack

from .timing import print_table


def _write_gguf(path: Path) -> None:
    """150,000 strings and a q8_0 tensor of 1.1 GB, which is a hole in the file."""
    rows, row_bytes = 32768, 34816
    writer = gguf.GGUFWriter(path, "test")
    writer.add_token_list([f"token{n}" for n in range(150_000)])
    kind = gguf.GGMLQuantizationType.Q8_0
    writer.add_tensor_info("w", (rows, row_bytes), np.dtype(np.uint8), rows * row_bytes, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("ab") as file:
        file.truncate(file.tell() + -file.tell() % 32 + rows * row_bytes)


def _best_time(run: Callable[[], object]) -> float:
    """Of those in about a second."""
    times: list[float] = []
    while sum(times) < 1 and len(times) < 20:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def _measure(run: Callable[[], object]) -> tuple[str, str]:
    """The best time, and the peak of allocated memory."""
    seconds = _best_time(run)
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{seconds * 1e3:.2f}", f"{peak / 1e6:.1f}"


def _repacking(path: Path, format: str) -> tuple[str, ...]:
    """GB/s from a cached file to new memory, for eight of Llama 3 8B's largest matrices."""
    kind, rows, columns = nmm.FORMATS[format], 14336, 4096
    shape = rows, columns // kind.block_size * kind.block_bytes
    blocks = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    q = nmm.QuantizedArray.from_blocks(blocks, format)
    nmm.save(path, {f"w{number}": q for number in range(8)})
    layout = q._storage.layout
    runs: list[tuple[Callable[[], object], int]] = [
        (lambda: [w._storage.panels(0, rows) for w in nmm.load(path).values()], 8 * q.nbytes),
        (lambda: np.fromfile(path, np.uint8), 8 * q.nbytes),
        (
            lambda: pack(layout, blocks, empty_panels(layout, rows, layout.blocks_in(columns))),
            q.nbytes,
        ),
    ]
    return format, *(f"{size / 1e9 / _best_time(run):.1f}" for run, size in runs)


def report() -> None:
    with tempfile.TemporaryDirectory() as folder:
        vocabulary, dense = Path(folder, "m.gguf"), Path(folder, "m.safetensors")
        _write_gguf(vocabulary)
        save_file({"w": np.ones((8192, 16384), np.float16)}, dense)
        many, one = "GGUF, 150,000 strings and 1.1 GB", "safetensors, 268 MB"
        readers: dict[tuple[str, str], Callable[[], object]] = {
            (many, "nmm.load"): lambda: nmm.load(vocabulary)["w"],
            (many, "gguf.GGUFReader"): lambda: gguf.GGUFReader(vocabulary).tensors[0],
            (one, "nmm.load"): lambda: nmm.load(dense)["w"],
            (one, "safetensors.safe_open"): lambda: safe_open(dense, "numpy").get_tensor("w"),
        }
        print_table(
            ("file", "reader", "ms", "MB allocated"),
            ((*names, *_measure(run)) for names, run in readers.items()),
        )
        print_table(
            ("format", "repacking, GB/s", "reading the file", "repacking in NumPy"),
            [
                _repacking(Path(folder, f"{name}.gguf"), name)
                for name in ("q4_0", "q4_k", "q6_k", "iq2_xs")
            ],
        )
