"""Attention: store the new keys and values, attend, and merge the splits of a long window."""

import math
from typing import Any

import numpy as np

from ..._integers import ceildiv, round_up
from ..context import Context
from ..simt import LOG2_E
from ..tensor import Tensor
from . import by_query, by_tile
from .ring import RUN, store_heads
from .softmax import merge_splits

_RESIDENT = 2  # blocks that keep a multiprocessor busy
_MOST_SPLITS = 64
_LEAST_SPLIT = 256  # positions
_LEAST_FOR_TILES = 4  # queries that share a head of the ring


def attend(
    context: Context,
    sequences: int,
    tokens: int,
    heads: int,
    kv_heads: int,
    size: int,
    dtype: np.dtype[Any],
    *buffers: Tensor | None,
    pitches: tuple[int, int, int],
    scale: float,
    longest: int,
    eps: float = 0.0,
    interleaved: bool = False,
) -> None:
    """The sizes and the buffers are those of `Device.attention`."""
    *inputs, rings, out = buffers
    rows, sizes = sequences * tokens, (tokens, heads, kv_heads, size)
    queries = context.scratch((rows, heads, round_up(size, RUN)), np.float32)
    numbers = scale * LOG2_E, math.sqrt(eps), interleaved, *pitches, *sizes
    context.launch(store_heads(dtype), (rows, heads + kv_heads), *inputs, rings, queries, *numbers)

    sharers, padded = tokens * heads // kv_heads, 1 << (max(size, RUN) - 1).bit_length()
    if dtype != np.float32 and sharers >= _LEAST_FOR_TILES:
        kernel = by_tile.attend_tile(dtype, max(padded, by_tile.LEAST_SIZE))
        blocks = sequences * kv_heads * ceildiv(sharers, by_tile.QUERIES)
        parts = ceildiv(size, by_tile.MOST_COLUMNS)
    else:
        kernel, blocks, parts = by_query.attend_query(dtype, padded // RUN), rows * heads, 1
    to_fill = _RESIDENT * context.cuda.multiprocessors // (blocks * parts)
    splits = max(1, min(to_fill, longest // _LEAST_SPLIT, _MOST_SPLITS))
    shares = context.scratch((rows * heads, splits, 2 + size), np.float32) if splits > 1 else None
    context.launch(kernel, (blocks, splits, parts), queries, rings, shares, out, *sizes)
    if shares is not None:
        context.launch(merge_splits(), rows * heads, shares, out, size, splits)
