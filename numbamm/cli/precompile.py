"""Fill the kernel cache, so that later processes compile nothing."""

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from tqdm import tqdm

from ..codegen import cache
from ..formats.layout import Layout
from ..formats.scaled import scaled
from ..formats.storage import Storage
from ..formats.table import FORMATS, find_layout
from ..io import load
from ..ops.array import QuantizedArray, dequantize
from ..ops.matmul import matmul
from ..ops.qmatmul import qmatmul
from ..ops.quantize import quantize
from ..ops.top_k import top_k
from .shared import DEFAULT_FORMATS

_DTYPES = "float32", "float16", "bfloat16", "float64"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format",
        action="append",
        help=f"repeatable; 'all' for every one (default: {', '.join(DEFAULT_FORMATS)})",
    )
    parser.add_argument(
        "--model", action="append", help="take the formats of a file, a folder or a hub id"
    )
    parser.add_argument(
        "--dtype", action="append", choices=_DTYPES, help="of x; repeatable (default: float32)"
    )


def run(arguments: argparse.Namespace) -> None:
    layouts = dict.fromkeys(_layouts(arguments.format or [], arguments.model or []))
    dtypes = [*map(np.dtype, arguments.dtype or _DTYPES[:1])]
    if not cache.is_writable():
        raise OSError(f"the cache, {cache.folder()}, can't be written: set NUMBAMM_CACHE_DIR")
    steps: list[Callable[[], None]] = [
        *(functools.partial(_use_dtype, dtype) for dtype in dtypes),
        *(functools.partial(_use_format, layout, dtypes) for layout in layouts),
    ]
    for step in tqdm(steps, desc="compiling", leave=False, disable=None):
        step()
    names = ", ".join(dict.fromkeys([*(layout.name for layout in layouts), *map(str, dtypes)]))
    print(f"The kernels for {names} are in {cache.folder()}")
    if shared := cache.share():
        print(f"Other users find them in {shared}")


def _layouts(names: list[str], models: list[str]) -> Iterator[Layout]:
    if "all" in names:
        names = [*FORMATS]
    for name in names if names or models else DEFAULT_FORMATS:
        yield (layout := find_layout("--format", name))
        if layout.name == "nvfp4":  # which mostly comes with a scale for each matrix
            yield scaled(layout)
    for model in models:
        tensors = load(model).values()
        yield from (q._storage.layout for q in tensors if isinstance(q, QuantizedArray))


def _use_dtype(dtype: np.dtype[Any]) -> None:
    """A new shape compiles nothing, so one small call stands for all."""
    square = np.ones((2, 2), dtype)
    top_k(matmul(square, square), 2)


def _use_format(layout: Layout, dtypes: list[np.dtype[Any]]) -> None:
    blocks, shape = np.zeros((1, layout.block_bytes), np.uint8), (1, layout.block_size)
    q = QuantizedArray._over(Storage.from_blocks(layout, blocks), shape)
    dequantize(q)
    for dtype in dtypes:
        for exact in False, True:
            qmatmul(np.ones(shape, dtype), q, exact=exact)
    if layout.encodable:
        sizes = {"bits": q.bits, "group_size": q.group_size}
        quantize(np.ones(shape, np.float32), layout.name, **(sizes if q.group_size >= 32 else {}))
