"""From the makers' streams of codes to a layout's blocks, in NumPy."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._integers import ceildiv
from .families import code_planes
from .layout import Layout

_GGUF_RUNS = {"mxfp4": 4, "nvfp4": 2}  # the `run` with which `planes` reads them; ours use 1


def read_stream(words: NDArray[Any], bits: int, count: int) -> NDArray[np.uint8]:
    """The first `count` codes of each row, a string of bits that starts with the lowest."""
    data = np.ascontiguousarray(words).view(np.uint8)
    per_word = 8 // math.gcd(bits, 8)  # the fewest codes that fill whole bytes
    size = per_word * bits // 8
    if size == 1:
        spread = data.astype(f"<u{per_word}")
    else:  # overlapping words, each of which starts on its own codes
        runs = ceildiv(data.shape[1], size)
        padded = np.zeros((len(data), runs * size + per_word), np.uint8)
        padded[:, : data.shape[1]] = data
        strides = padded.strides[0], size
        overlapping = np.ndarray((len(data), runs), f"<u{per_word}", padded, 0, strides)
        spread = overlapping & (1 << 8 * size) - 1
    half = per_word
    while half := half // 2:  # move each upper half of the codes to its own bytes
        low = sum((1 << half * bits) - 1 << at for at in range(0, 8 * per_word, 16 * half))
        spread = spread & low | (spread >> half * bits & low) << 8 * half
    return spread.view(np.uint8)[:, :count]


def write_blocks(
    layout: Layout, codes: NDArray[np.uint8], numbers: Mapping[str, NDArray[Any]]
) -> NDArray[np.uint8]:
    """Rows of blocks. Each of `numbers` is shared among a row's blocks, from that field on."""
    rows, columns = codes.shape
    count, run = layout.blocks_in(columns), _GGUF_RUNS.get(layout.name, 1)
    if spare := count * layout.block_size - columns:
        codes = np.pad(codes, ((0, 0), (0, spare)))
    words, parts = np.ascontiguousarray(codes).view("<u4"), dict(numbers)
    for field, first, width in code_planes(layout.bits):
        plane = words if width == layout.bits else words >> first & ((1 << width) - 1) * 0x01010101
        shifts = plane.reshape(rows, -1, 8 // width, run)
        parts[field] = shifts[:, :, 0].copy()
        for step in range(1, 8 // width):
            parts[field] |= shifts[:, :, step] << step * width
    blocks = np.empty((rows * count, layout.block_bytes), np.uint8)
    places: Any = layout.fields.fields
    for field, values in parts.items():
        data = np.ascontiguousarray(values).view(np.uint8).reshape(len(blocks), -1)
        start, whole = places[field][1], f"V{data.shape[1]}"
        blocks[:, start : start + data.shape[1]].view(whole)[...] = data.view(whole)
    return blocks.reshape(rows, -1)
